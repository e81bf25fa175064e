"""Turns a live model into files that the server loads."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save, save_file
from torch.distributed.tensor import DTensor

from . import models, probes
from .records import Probe

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

# Bounds the host memory that a full push takes.
SHARD_BYTES = 512 << 20
_METADATA = {"format": "pt"}
# transformers fuses these families' experts in memory. SGLang reads only their published form, a tensor for each.
_PUBLISHED_SPLIT = ("qwen2_moe", "qwen3_moe", "qwen3_next")
_FUSED_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass
class Checkpoint:
    """`tensors` gathers each tensor as it is read, and can be read once."""

    tensors: Iterator[tuple[str, torch.Tensor]]
    config: Mapping[str, Any] | None
    is_adapter: bool
    probe: Probe | None

    @contextmanager
    def saved_under(self, root: Path) -> Iterator[Path]:
        # Not a temporary directory, which only its owner can read: the gateway may run as another user.
        folder = root / f"push-{uuid.uuid4().hex}"
        folder.mkdir(parents=True)
        try:
            self._save(folder)
            yield folder
        finally:
            shutil.rmtree(folder)

    def files(self, prefix: str = "model") -> Iterator[tuple[str, bytes]]:
        """Each file's name and content, made as it is asked for."""
        for name, shard in self._named_shards(prefix):
            yield name, save(shard, metadata=_METADATA)
        yield from self._config_files()

    def _save(self, folder: Path) -> None:
        for name, shard in self._named_shards("model"):
            save_file(shard, folder / name, metadata=_METADATA)
            # safetensors ignores the umask.
            (folder / name).chmod(folder.stat().st_mode & 0o666)
        for name, content in self._config_files():
            (folder / name).write_bytes(content)

    def _named_shards(self, prefix: str) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        for index, shard in enumerate(self._shards()):
            yield "adapter_model.safetensors" if self.is_adapter else f"{prefix}-{index:05}.safetensors", shard
            shard.clear()

    def _config_files(self) -> Iterator[tuple[str, bytes]]:
        if self.config is not None:
            # PEFT keeps its target modules in a set.
            text = json.dumps(dict(self.config), default=sorted)
            yield "adapter_config.json" if self.is_adapter else "config.json", text.encode()

    def _shards(self) -> Iterator[dict[str, torch.Tensor]]:
        shard: dict[str, torch.Tensor] = {}
        size = 0
        for name, tensor in self.tensors:
            # A copy, since the source may reuse its buffer, and safetensors refuses tensors that share memory.
            shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
            size += tensor.nbytes
            if size >= SHARD_BYTES and not self.is_adapter:
                yield shard
                shard, size = {}, 0
        if shard:
            yield shard


def full_checkpoint(
    weights: Weights, config: Mapping[str, Any] | None, without_adapter: bool, probe: Probe | bool
) -> Checkpoint:
    if isinstance(weights, torch.nn.Module):
        models.expect_base(weights, without_adapter)
        if probe is True:
            probe = probes.measure(weights, without_adapter=without_adapter) or False
        config = config or models.config_of(weights)
        weights = models.base_tensors(weights)
    tensors = _gathered(weights)
    if config is not None and config.get("model_type") in _PUBLISHED_SPLIT:
        tensors = _split_experts(tensors)
    return Checkpoint(tensors, config, is_adapter=False, probe=probe if isinstance(probe, Probe) else None)


def adapter_checkpoint(weights: Weights, config: Mapping[str, Any] | None, probe: Probe | bool) -> Checkpoint:
    if isinstance(weights, torch.nn.Module):
        if probe is True:
            probe = probes.measure(weights) or False
        weights, own_config = models.active_adapter(weights)
        config = config or own_config
    if config is None:
        raise ValueError("An adapter's tensors need its PEFT config, which holds their scale.")
    return Checkpoint(_gathered(weights), config, is_adapter=True, probe=probe if isinstance(probe, Probe) else None)


def _split_experts(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        module, _, parameter = name.rpartition(".")
        parts = _FUSED_PARTS.get(parameter)
        if parts is None:
            yield name, tensor
            continue
        for expert, fused in enumerate(tensor):
            for part, matrix in zip(parts, fused.chunk(len(parts)), strict=True):
                yield f"{module}.{expert}.{part}.weight", matrix


def _gathered(
    tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if isinstance(tensor, DTensor):
            # A shard that was offloaded to the host has to be on its device to be gathered.
            tensor = cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
        yield name, tensor
