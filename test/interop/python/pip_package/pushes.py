"""Pushes from live models. Each reports the server's logprobs, and those of the model before it was wrapped."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from peft import LoraConfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import tokenwire

from .client import failure
from .probes import losses_with_and_without_probes
from .ranks import on_two_ranks
from .reference import changed, logprobs

IDS = list(range(20, 40))


def _compiled(model):
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, LlamaDecoderLayer))
    return torch.compile(model, backend="eager")


def _fsdp1(model):
    policy = ModuleWrapPolicy([LlamaDecoderLayer])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


def _fsdp2(model):
    layers = [module for module in model.modules() if isinstance(module, LlamaDecoderLayer)]
    for module in [*layers, model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def _push_wrapped(server, model, wrappers):
    client = tokenwire.Client(**server)
    reports = {}
    for name, (seed, wrap) in wrappers.items():
        full, adapted = changed(model, seed), changed(model, seed + 1, lora=True)
        wanted = [logprobs(full, IDS), logprobs(changed(model, seed + 1), IDS), logprobs(adapted, IDS)]
        full, adapted = wrap(full), wrap(adapted)
        labels = [client.push_weights(full, version=name)]
        found = client.score([IDS])
        client.push_weights(adapted, without_adapter=True)
        labels.append(client.push_adapter("pushed", adapted, version=seed))
        found += client.score([IDS]) + client.score([IDS], adapter="pushed")
        reports[name] = {"labels": labels, "found": found, "wanted": wanted}
        if wrap is not _compiled:
            reports[name]["losses"] = losses_with_and_without_probes(model, wrap)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    return reports


def push_alone(server, model):
    return _push_wrapped(server, model, {"plain": (10, lambda model: model), "compiled": (20, _compiled)})


def _push_as_rank(server, model):
    wrappers = {"DDP": (30, DistributedDataParallel), "FSDP1": (40, _fsdp1), "FSDP2": (50, _fsdp2)}
    reports = _push_wrapped(server, model, wrappers)
    failures = []
    # The server refuses the first. The second cannot be written, since its root is a file.
    for root in (model, f"{model}/config.json"):
        try:
            tokenwire.Client(**server | {"weights_root": root}).push_weights(_fsdp2(changed(model, 60)))
        except (tokenwire.ServerError, OSError) as error:
            failures.append(failure(error))
    return {"reports": reports, "failures": failures}


def push_from_ranks(server, model):
    return on_two_ranks(_push_as_rank, server, model)


def push_shards(server, model):
    """Named tensors that all come in one reused buffer, as from a bucket, with the tied matrix under both names."""
    source = changed(model, 70)
    bucket = torch.empty(max(weight.numel() for weight in source.parameters()))
    tensors = (
        (name, bucket[: value.numel()].view_as(value).copy_(value)) for name, value in source.state_dict().items()
    )
    client = tokenwire.Client(**server)
    with mock.patch("tokenwire.checkpoints.SHARD_BYTES", 100_000):
        client.push_weights(tensors)
    return {"found": client.score([IDS])[0], "wanted": logprobs(source, IDS)}


def push_second_adapter(server, model):
    source = changed(model, 80, lora=True)
    source.add_adapter("other", LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    source.set_adapter("other")
    client = tokenwire.Client(**server)
    client.push_weights(source, without_adapter=True)
    client.push_adapter("pushed", source)
    return {"found": client.score([IDS], adapter="pushed")[0], "wanted": logprobs(source, IDS)}


def load_saved_adapter(server, model, folder):
    source = changed(model, 85, lora=True)
    source.save_pretrained(folder)
    client = tokenwire.Client(**server)
    client.push_weights(source, without_adapter=True)
    client.load_adapter("pushed", folder)
    return {"found": client.score([IDS], adapter="pushed")[0], "wanted": logprobs(source, IDS)}


def upload_in_parts(server, model):
    source = changed(model, 90)
    tensors = list(source.named_parameters())
    client = tokenwire.Client(**server)
    upload = client.open_upload()
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda rank: client.upload_tensors(upload, f"rank{rank}", tensors[rank::3]), range(3)))
    client.commit_upload(upload)
    return {"found": client.score([IDS])[0], "wanted": logprobs(source, IDS)}


async def push_beside_a_step(server, model):
    """Another task changes the weights as soon as it gets to run."""
    source = changed(model, 95)
    wanted = logprobs(source, IDS)

    async def step():
        for weight in source.parameters():
            weight.data.mul_(1.5)

    async with tokenwire.AsyncClient(**server) as client:
        with mock.patch("tokenwire.checkpoints.SHARD_BYTES", 100_000):
            await asyncio.gather(client.push_weights(source, probe=False), step())
        return {"found": (await client.score([IDS]))[0], "wanted": wanted}


def bad_pushes(server, model):
    client = tokenwire.Client(**server)
    plain, other_rope, merged = changed(model, 1), changed(model, 1), changed(model, 1, lora=True)
    other_rope.config.rope_parameters["rope_theta"] *= 2
    merged.merge_adapter()
    attempts = {
        "other_rope": lambda: client.push_weights(other_rope),
        "adapter_dropped": lambda: client.push_weights(changed(model, 1, lora=True)),
        "merged": lambda: client.push_weights(merged, without_adapter=True),
        "no_adapter": lambda: client.push_adapter("pushed", plain),
    }
    failures = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except (tokenwire.ServerError, ValueError) as error:
            failures[name] = str(error)
    return failures
