"""Stands in for the NCCL transfer of TRL's AsyncGRPOTrainer, which samples with an HTTP client of its own."""

import os
from collections.abc import Iterator

import torch
from trl.generation.async_vllm_client import AsyncVLLMClient

from ..client import Client


class WeightTransfer:
    """Only rank 0 has one. TRL makes the other ranks read their tensors alongside."""

    def __init__(
        self, *, weights_root: str | os.PathLike[str], key: str | None, vllm_client: AsyncVLLMClient, **_: object
    ) -> None:
        self.probe = vllm_client
        self.client = Client(vllm_client.server_url, key=key, weights_root=weights_root)

    def init_weight_transfer(self) -> None:
        self.probe.wait_for_server_ready()

    def pause(self) -> None:
        # TRL labels a rollout by when it was sent, so none may start on the old weights once the label has moved.
        self.client.pause()

    def send_weights(self, iterator: Iterator[tuple[str, torch.Tensor]]) -> None:
        self.client.push_weights(iterator, collective=False)

    def resume(self) -> None:
        self.client.resume()

    def destroy(self) -> None:
        self.client.close()
