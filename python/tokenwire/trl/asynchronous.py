"""The three parts of TRL's AsyncGRPOTrainer that talk to the server: control calls, weight transfer and sampling."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, AsyncRolloutWorker

from ..client import Client
from ..connection import key_headers
from ..errors import ServerError


class Control(AsyncVLLMClient):
    """TRL's own client sends no key. Only rank 0 has one of these."""

    def __init__(self, *args: Any, weights_root: str | os.PathLike[str] | None, key: str | None) -> None:
        super().__init__(*args)
        self.client = Client(self.server_url, key=key, weights_root=weights_root)

    def get_server_info(self) -> dict[str, Any]:
        return dict(self.client.server_info()["vllm_config"])

    def get_max_model_len(self) -> int:
        return self.client.context_length()

    def pause(self) -> None:
        # Each adapter comes under a new name, so what is running keeps both its weights and its cache.
        self.client.pause("in_place")

    def resume(self) -> None:
        self.client.resume()

    def load_lora_adapter(self, lora_name: str, lora_path: str) -> None:
        self.client.load_adapter(lora_name, lora_path)

    def unload_lora_adapter(self, lora_name: str) -> None:
        try:
            self.client.unload_adapter(lora_name)
        except ServerError as error:
            # A resumed run also unloads versions that it has not loaded.
            if error.status != 404:
                raise


class WeightTransfer:
    """Stands in for NCCL. Only rank 0 has one, and TRL makes the other ranks read their tensors alongside."""

    def __init__(self, *, vllm_client: Control, **_: object) -> None:
        self.control = vllm_client
        self.client = vllm_client.client

    def init_weight_transfer(self) -> None:
        self.control.wait_for_server_ready()

    def pause(self) -> None:
        # TRL labels a rollout by when it was sent, so none may start on the old weights once the label has moved.
        self.client.pause()

    def send_weights(self, iterator: Iterator[tuple[str, torch.Tensor]]) -> None:
        self.client.push_weights(iterator, collective=False)

    def resume(self) -> None:
        self.client.resume()

    def destroy(self) -> None:
        """There is no group to leave."""


def rollout_worker(config: Any, *, key: str | None, loop_cls: type = AsyncRolloutLoop, **options: Any) -> Any:
    # The loop is built in a spawned process, where nothing is patched. A partial can be pickled and sent there.
    return AsyncRolloutWorker(config, loop_cls=functools.partial(_rollout_loop, loop_cls, key), **options)


def _rollout_loop(base: Any, key: str | None, **options: Any) -> Any:
    class Loop(base):  # type: ignore[misc]
        async def _check_sampling_replay(self) -> None:
            """The session's first use. Tempered logprobs are the trainer's own, so it needs no candidate sets."""
            self.session.headers.update(key_headers(key))
            self.sampling_replay = False

        async def _post(self, path: str, payload: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            return await super()._post(path, {"logprobs_mode": "tempered", **payload}, *args, **kwargs)

    return Loop(**options)
