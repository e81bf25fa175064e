"""Has a live model score a fixed sequence, by which the server can tell whether the same weights have reached it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .models import first_with, input_device
from .records import Probe


def measure(model: torch.nn.Module, *, without_adapter: bool = False) -> Probe | None:
    """One forward pass that leaves the model as it was. Where it is sharded, every rank must call this.

    Returns None for a model that cannot be run from here, or whose numbers would not be the server's.
    """
    owner = first_with(model, "config_class")
    if owner is None or not _can_probe(model, without_adapter):
        return None
    model = getattr(model, "_orig_mod", model)
    # DDP's own forward pass would synchronize buffers between the ranks.
    model = model.module if isinstance(model, DistributedDataParallel) else model
    token_ids = _token_ids(owner.config.get_text_config())
    tokens = torch.tensor([token_ids], device=input_device(model))
    with _undisturbed(model, tokens.device, without_adapter), _types_used(model) as types:
        logits = model(input_ids=tokens, use_cache=False).logits
        logits = logits.full_tensor() if isinstance(logits, DTensor) else logits
        logprobs = logits[0, :-1].float().log_softmax(-1).gather(-1, tokens[0, 1:, None].to(logits.device))
    # A GPU may multiply in TF32, which has as many bits of fraction as float16.
    if tokens.is_cuda:
        types.add(torch.float16)
    coarsest = next((name for name in ("bfloat16", "float16") if getattr(torch, name) in types), "float32")
    return Probe(token_ids, logprobs[:, 0].tolist(), coarsest)


def _token_ids(config: Any) -> list[int]:
    """A phrase four times over. Once the model expects its tokens, rounding moves them less, but faults do not."""
    draw = random.Random(0)
    # A vocabulary ends in rare tokens and padding.
    phrase = [draw.randrange(config.vocab_size // 2) for _ in range(32)]
    return (phrase * 4)[: getattr(config, "max_position_embeddings", None)]


def _can_probe(model: torch.nn.Module, without_adapter: bool) -> bool:
    quantized = first_with(model, "is_quantized") is not None
    under_zero3 = any(hasattr(weight, "ds_id") for weight in model.parameters())
    # FSDP1 gathers the outermost weights only for a call through its outermost wrapper.
    flattened = any(
        hasattr(weight, "_fsdp_flattened") or hasattr(weight, "_is_flat_param") for weight in model.parameters()
    )
    inside_fsdp1 = flattened and not isinstance(getattr(model, "_orig_mod", model), FullyShardedDataParallel)
    has_adapter = first_with(model, "peft_config") is not None
    stuck_adapter = without_adapter and has_adapter and first_with(model, "disable_adapter") is None
    return not (quantized or under_zero3 or inside_fsdp1 or stuck_adapter)


@contextmanager
def _undisturbed(model: torch.nn.Module, device: torch.device, without_adapter: bool) -> Iterator[None]:
    """Evaluates with no gradient, no compilation and no trace in the random state, and then puts all back."""
    modes = [(module, module.training) for module in model.modules()]
    trained = [(weight, weight.requires_grad) for weight in model.parameters()]

    def restore_trained() -> None:
        for weight, requires_grad in trained:
            weight.requires_grad_(requires_grad)

    with ExitStack() as stack:
        stack.callback(restore_trained)
        for module, training in modes:
            stack.callback(setattr, module, "training", training)
        if without_adapter and (adapted := first_with(model, "disable_adapter")) is not None:
            stack.enter_context(adapted.disable_adapter())
            # PEFT has frozen the adapter, and FSDP would remember that if this is its first pass.
            restore_trained()
        for module, _ in modes:
            module.training = False
            if isinstance(module, FSDPModule):
                # Only a backward pass would free the outermost module's gathered weights.
                stack.callback(module.reshard)
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        yield


@contextmanager
def _types_used(model: torch.nn.Module) -> Iterator[set[torch.dtype]]:
    """Collects the types that the layers compute in, which autocast and FSDP may choose apart from the weights'."""
    types: set[torch.dtype] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: types.add(output.dtype)))
        yield types
