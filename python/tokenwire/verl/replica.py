"""verl's side of generation: a replica, and the Ray actor to which its agent loops send requests."""

from typing import Any
from urllib.parse import urlsplit

import ray
from verl.workers.config import RolloutConfig
from verl.workers.rollout.replica import RolloutMode, RolloutReplica, TokenOutput

from ..client import AsyncClient
from ..errors import TokenwireError
from .settings import adapter_name, client_options, step_of


class Relay:
    """Holds no model. It passes verl's calls to the pool."""

    def __init__(self, config: RolloutConfig, adapter: str | None, shares_devices: bool) -> None:
        self.client = AsyncClient(**client_options(config))
        self.config = config
        self.adapter = adapter
        self.sleeps = shares_devices and config.free_cache_engine
        self.context_length = 0
        self.rejecting = False

    async def connect(self) -> None:
        served = await self.client.context_length()
        self.context_length = min(served, self.config.max_model_len or served)

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **inputs: Any
    ) -> TokenOutput:
        unsupported = [name for name in ("video_data", "audio_data", "mm_processor_kwargs") if inputs.get(name)]
        unsupported += ["full_determinism"] if self.config["full_determinism"] else []
        if unsupported:
            raise TokenwireError(f"Tokenwire does not support {unsupported[0]}.")
        if self.rejecting:
            return TokenOutput(token_ids=[], stop_reason="aborted")

        config = self.config
        sampling = {
            "repetition_penalty": config.repetition_penalty,
            "ignore_eos": config.ignore_eos,
            # verl asks vLLM for processed logprobs as the nearest to its own, which are tempered.
            "logprobs_mode": "tempered" if config.logprobs_mode == "processed_logprobs" else config.logprobs_mode,
            **sampling_params,
        }
        if config.enable_rollout_routing_replay:
            sampling["return_routed_experts"] = True
        wants_logprobs = sampling.pop("logprobs", False)
        left = min(config.response_length, config.prompt_length + config.response_length - len(prompt_ids))
        budget = sampling.pop("max_tokens", sampling.pop("max_new_tokens", left))
        # At least one token, as on verl's own backends, so a prompt that fills the context is an error.
        budget = max(1, min(budget, self.context_length - len(prompt_ids)))
        images = [inputs.get("image_data")]
        [sample] = await self.client.generate(
            [prompt_ids], images=images, adapter=self.adapter, max_tokens=budget, **sampling
        )

        # Pushes are labelled with the trainer's step, so the steps are those that really sampled.
        steps = [step_of(span.version) for span in sample.weight_versions if span.end > span.start]
        first, last = (steps[0], steps[-1]) if steps else (None, None)
        return TokenOutput(
            token_ids=sample.token_ids,
            log_probs=sample.logprobs if wants_logprobs else None,
            routed_experts=sample.routed_experts,
            stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
            extra_fields={"global_steps": last, "min_global_steps": first, "max_global_steps": last},
        )

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        self.rejecting = reject_request
        await self.client.pause("abort")

    async def resume_generation(self) -> None:
        await self.client.resume()
        self.rejecting = False

    async def sleep(self) -> None:
        if self.sleeps:
            await self.client.sleep()

    async def wake_up(self) -> None:
        if self.sleeps:
            await self.client.wake()

    async def clear_kv_cache(self) -> None:
        await self.client.flush_cache()


class Replica(RolloutReplica):
    """Launches no engine: all replicas stand for the one pool, which balances its own workers."""

    async def launch_servers(self) -> None:
        shares_devices = self.rollout_mode != RolloutMode.STANDALONE
        actor = ray.remote(Relay).options(max_concurrency=self.max_concurrency)
        relay = actor.remote(self.config, adapter_name(self.model_config), shares_devices)
        await relay.connect.remote()
        self.servers = [relay]
        self._server_handle = relay
        self._server_address = urlsplit(client_options(self.config)["url"]).netloc

    async def release_kv_cache(self) -> None:
        """verl makes room for NCCL's buffers here. Weights that come from disk need none."""

    async def resume_kv_cache(self) -> None:
        """Nothing was released."""

    async def start_profile(self, **kwargs: Any) -> None:
        """The pool runs outside verl's profiler."""

    async def stop_profile(self) -> None:
        """Nothing was started."""
