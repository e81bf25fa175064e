"""Weight transfer for verl's standalone rollouts: the trainer's ranks push, and the rollout workers get nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine

from ..client import Client
from .settings import Labels


class PushCheckpointEngine(CheckpointEngine):
    wire_format = "tokenwire"

    def __init__(self, bucket_size: int, is_master: bool = False, **client_options: Any) -> None:
        self.client = Client(**client_options)
        self.labels = Labels()

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        self.client.push_weights(weights, version=self.labels.next(global_steps))

    # verl does not await this: its own engines are asynchronous generators, whatever the base class declares.
    def receive_weights(self, global_steps: int | None = None) -> Any:
        return iter(())

    def prepare(self) -> dict[str, Any]:
        return {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        return {}, {}

    def init_process_group(self, **kwargs: Any) -> None:
        """A push needs no group."""

    def finalize(self) -> None:
        """There is no group to leave."""
