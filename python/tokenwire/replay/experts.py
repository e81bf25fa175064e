"""Sends each token of a transformers model to the experts that it had on the server.

A router chooses with `torch.topk`, and makes its weights from the scores of what it chose. Only the choice is replaced,
so every family keeps its own arithmetic, and the gradient still reaches the router.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from ..errors import TokenwireError
from ..models import first_with

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Where transformers' layers and torch's CheckpointWrapper keep the function that checkpoints.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")


@dataclass(frozen=True)
class Mixture:
    """A model's blocks of experts, each with the number of its layer. Dense layers count, and have no block."""

    blocks: dict[torch.nn.Module, int]
    layers: int
    experts: int


def mixture_of(model: torch.nn.Module) -> Mixture | None:
    """None for a model without experts."""
    owner = first_with(model, "config_class")
    layers = [] if owner is None else getattr(owner.get_decoder(), "layers", [])
    blocks = {
        block: number
        for number, layer in enumerate(layers)
        for block in layer.modules()
        if "experts" in dict(block.named_children())
    }
    if not blocks:
        return None
    config = owner.config.get_text_config()
    return Mixture(blocks, len(layers), next(filter(None, (getattr(config, name, 0) for name in _EXPERT_COUNTS)), 0))


@contextmanager
def use_experts(model: torch.nn.Module, routed_experts: torch.Tensor | None) -> Iterator[None]:
    """Routes the model's forward passes by `routed_experts`, [rows, positions, layers, k] as in a batch.

    Where it has -1, or is None, the model chooses. A layer that transformers or torch's `checkpoint_wrapper` computes
    again has the same experts, even if the backward pass comes later. Any other checkpointing needs that pass inside.
    """
    if routed_experts is None:
        yield
        return
    mixture = _checked(model, routed_experts)
    routes = {block: routed_experts[:, :, layer] for block, layer in mixture.blocks.items()}

    @contextmanager
    def routing(within: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as changes:
            for module in within.modules():
                if module in routes:
                    forward = _routed(_original(module.forward), routes[module], mixture.experts)
                    changes.enter_context(_replaced(module, "forward", forward))
                for name in _CHECKPOINTERS:
                    if name in vars(module):
                        changes.enter_context(_replaced(module, name, remembering(module, name)))
            yield

    def remembering(module: torch.nn.Module, name: str) -> Callable[..., Any]:
        checkpoint = _original(getattr(module, name))
        return lambda function, *args, **kwargs: checkpoint(routing(module)(function), *args, **kwargs)

    with routing(model):
        yield


def _checked(model: torch.nn.Module, routed_experts: torch.Tensor) -> Mixture:
    mixture = mixture_of(model)
    if mixture is None or not mixture.experts:
        raise TokenwireError("This model has no blocks of experts whose routing can be replayed.")
    if routed_experts.ndim != 4 or routed_experts.shape[2] != mixture.layers:
        shape = list(routed_experts.shape)
        raise ValueError(f"routed_experts must be [rows, positions, {mixture.layers} layers, k], not {shape}.")
    if (highest := int(routed_experts.max())) >= mixture.experts:
        raise ValueError(f"routed_experts names expert {highest}, but this model has {mixture.experts}.")
    return mixture


@contextmanager
def _replaced(module: torch.nn.Module, name: str, function: Any) -> Iterator[None]:
    before = vars(module).get(name)
    function.before_replay = _original(getattr(module, name))
    vars(module)[name] = function
    try:
        yield
    finally:
        if before is None:
            del vars(module)[name]
        else:
            vars(module)[name] = before


def _original(function: Callable[..., Any]) -> Callable[..., Any]:
    """One batch's backward pass may run inside the replay of another, which must then have no say."""
    return getattr(function, "before_replay", function)


def _routed(forward: Callable[..., Any], routes: torch.Tensor, experts: int) -> Callable[..., Any]:
    def routed(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        tokens, known = hidden_states.shape[:-1], routes.shape[:2]
        if tokens not in (known, (known.numel(),)):
            raise ValueError(f"The model was given {list(tokens)} tokens, and the experts of {list(known)}.")
        with (choice := _Choice(routes.flatten(0, 1), experts)):
            output = forward(hidden_states, *args, **kwargs)
        if choice.made != 1:
            raise TokenwireError("This model's routing cannot be replayed: it does not choose by one torch.topk.")
        return output

    return cast(Callable[..., Any], torch.compiler.disable(routed))


class _Choice(TorchFunctionMode):
    """Answers a router's `topk` with `routes`, [tokens, k]."""

    def __init__(self, routes: torch.Tensor, experts: int) -> None:
        super().__init__()
        self.routes = routes
        self.experts = experts
        self.made = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk) or args[0].shape[:-1].numel() != len(self.routes):
            return result
        scores, own = args[0], result.indices
        routes = self.routes.to(own).view(*own.shape[:-1], -1)
        if scores.shape[-1] < self.experts:
            # DeepSeek's routers first choose groups, and blank the scores of the rest. The routes' groups must stay.
            groups = routes // (self.experts // scores.shape[-1])
            chosen = torch.cat([own, torch.where(routes < 0, own[..., :1], groups)], -1)
        elif routes.shape != own.shape:
            raise ValueError(f"This model gives a token {own.shape[-1]} experts, not {routes.shape[-1]}.")
        else:
            chosen = torch.where(routes < 0, own, routes)
            self.made += 1
        return type(result)((scores.gather(-1, chosen), chosen))
