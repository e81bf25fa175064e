"""What verl's workers call to hand over weights and device memory."""

from collections.abc import Iterable
from typing import Any

import torch
from verl.workers.rollout.base import BaseRollout

from ..client import Client
from ..models import without_peft_wrappers
from .checkpoint_engine import PushCheckpointEngine
from .settings import ADAPTER, Labels, client_options


class Rollout(BaseRollout):
    """Every rank has one. The client blocks, since verl calls these on more than one event loop."""

    def __init__(self, *args: Any, replica_rank: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.client = Client(**client_options(self.config))
        self.replica_rank = replica_rank
        self.base_labels = Labels()
        self.adapter_labels = Labels()

    @property
    def is_leader_rank(self) -> bool:
        return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    async def resume(self, tags: list[str]) -> None:
        # Weights are updated asleep, so the pool wakes only when the trainer has made room for the cache.
        if "kv_cache" in tags and self.is_leader_rank:
            self.client.wake()

    async def release(self) -> None:
        if self.config.free_cache_engine and self.is_leader_rank:
            self.client.sleep()

    async def update_weights(self, weights: Any, wire_format: str = "named_tensors", **kwargs: Any) -> None:
        if wire_format == PushCheckpointEngine.wire_format:
            return
        if not isinstance(weights, Iterable):
            raise ValueError("Set rollout.checkpoint_engine.backend to naive or tokenwire.")
        step, peft_config = kwargs.get("global_steps"), kwargs.get("peft_config")
        if peft_config and kwargs.get("base_sync_done"):
            self.client.push_adapter(ADAPTER, weights, config=peft_config, version=self.adapter_labels.next(step))
        else:
            named = ((without_peft_wrappers(name), value) for name, value in weights)
            self.client.push_weights(named, version=self.base_labels.next(step))
