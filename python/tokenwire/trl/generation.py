"""TRL's generation backend. Its own code still gathers the ranks' prompts and hands out the samples."""

import functools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_generation import VLLMGeneration

from ..client import Client
from ..errors import ServerError, TokenwireError
from ..images import Images
from ..models import config_of
from ..probes import measure
from ..records import Probe, Sample, adjustment_in
from ..replay.experts import mixture_of
from .replay import Row

_MASKS = "return_sampling_mask"
_EXPERTS = "return_routed_experts"
_SAMPLES_A_REQUEST = 16


class Forced(float):
    """The logprob of a token that the policy had no choice in. TRL passes nothing else on from a sample's tokens."""


class Sampler:
    """What TRL calls on its vLLM client. The versions are the labels of the trainer's latest pushes."""

    def __init__(self, client: Client, adapter: str | None, replayed: set[str]) -> None:
        self.client = client
        self.replayed = replayed
        """The request fields for what the trainer can replay, less those that the server has refused."""
        self.corrected = False
        """Whether the trainer compares its logprobs with the sampler's. Only then does TRL use masks."""
        self.adapter = adapter
        self.version: str | None = None
        self.base_version: str | None = None

    def get_server_info(self) -> dict[str, Any]:
        """The answer with which TRL accepts filters and grammars.

        Given no masks, it normalizes over the whole vocabulary, and so do the tempered logprobs that it then gets.
        """
        return {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}}

    def image_features(self, images: Images) -> Images:
        """The server takes the images themselves beside the IDs."""
        return images

    def generate(
        self,
        prompts: list[list[int]],
        features: Images | None,
        logprobs: int | None,
        structured_outputs_regex: str | None,
        generation_kwargs: dict[str, Any],
        return_sampling_mask: bool,
        **sampling: Any,
    ) -> dict[str, Any]:
        if structured_outputs_regex is not None:
            sampling["structured_outputs"] = {"regex": structured_outputs_regex}
        samples = self._sample(prompts, features, sampling | generation_kwargs)
        # TRL takes every sample for a whole one from its current policy, and has no place for either exception.
        for sample in samples:
            if sample.finish_reason == "abort":
                raise TokenwireError("A sample was aborted.")
            for span in sample.weight_versions:
                _expect(span.version, self.version)
                if self.base_version is not None:
                    _expect(span.base_version, self.base_version)
        return {
            "prompt_ids": prompts,
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [_marked_logprobs(sample) for sample in samples],
            # TRL hands these lists to the ranks and joins those of an episode's turns, without reading them.
            "sampling_mask": [[sample] + [None] * (len(sample.token_ids) - 1) for sample in samples]
            if any(sample.sampling_mask or sample.routed_experts is not None for sample in samples)
            else None,
        }

    def _sample(self, prompts: list[list[int]], images: Images | None, sampling: dict[str, Any]) -> list[Sample]:
        filtered = sampling["top_p"] < 1 or (sampling["top_k"] or 0) > 0 or sampling["min_p"] > 0
        masked = self.corrected and filtered and sampling["temperature"] > 0 and not adjustment_in(sampling)
        asked = {field: True for field in self.replayed if masked or field != _MASKS}
        if not asked:
            return self.client.generate(prompts, images=images, adapter=self.adapter, **sampling)
        try:
            return self._in_parts(prompts, images, sampling | asked)
        except ServerError as error:
            # Other settings are refused too if no mask can go with them, such as a huge top_k.
            refused = _EXPERTS if error.param == _EXPERTS else _MASKS
            if error.status != 400 or refused not in asked:
                raise
            self.replayed.remove(refused)
            samples = self._sample(prompts, images, sampling)
            warnings.warn(f"Training goes on without {refused}. {error.message}", stacklevel=1)
            return samples

    def _in_parts(self, prompts: list[list[int]], images: Images | None, sampling: dict[str, Any]) -> list[Sample]:
        """The experts of a whole generation can be gigabytes, which is more than one request may have."""
        size, seed = max(_SAMPLES_A_REQUEST // sampling["n"], 1), sampling.get("seed")

        def part(start: int) -> list[Sample]:
            seeded = {} if seed in (None, -1) else {"seed": seed + start}
            shown = images and images[start : start + size]
            return self.client.generate(
                prompts[start : start + size], images=shown, adapter=self.adapter, **sampling | seeded
            )

        starts = range(0, len(prompts), size)
        with ThreadPoolExecutor(len(starts)) as requests:
            return [sample for samples in requests.map(part, starts) for sample in samples]


def _marked_logprobs(sample: Sample) -> list[list[float]]:
    pairs = zip(sample.sampling_logprobs or sample.logprobs, sample.loss_mask, strict=True)
    return [[logprob if chosen else Forced(logprob)] for logprob, chosen in pairs]


def _expect(sampled: str | None, pushed: str | None) -> None:
    if sampled != pushed:
        raise TokenwireError(
            f"The trainer pushed version {pushed}, but version {sampled} sampled. "
            "The server was restarted, or another trainer uses it."
        )


class Generation(VLLMGeneration):
    def __init__(
        self,
        *,
        weights_root: str | os.PathLike[str] | None,
        adapter: str | None,
        key: str | None,
        probe: bool,
        tolerance: float | None,
        replay: bool,
        **options: Any,
    ) -> None:
        if options["mode"] != "server":
            raise ValueError('Tokenwire is a server: set vllm_mode="server" in the config.')
        super().__init__(**options)
        # See `get_server_info`.
        self.return_sampling_mask = True
        url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
        if self.accelerator.is_main_process:
            AsyncVLLMClient(url, self.server_timeout).wait_for_server_ready()
        self.accelerator.wait_for_everyone()
        # Every sample is held to the very label that was pushed, which is stricter than the guard.
        client = Client(url, key=key, weights_root=weights_root, guard=False)
        replayed = {_MASKS, _EXPERTS} if mixture_of(self.model) else {_MASKS}
        adapter = adapter if hasattr(self.model, "peft_config") else None
        self.sampler = Sampler(client, adapter, replayed if replay else set())
        self.entries: list[list[Sample | None]] | None = None
        """This rank's latest samples, as `Row.join` takes them."""
        self.rows: list[Row] | None = None
        """Those of the batch that the trainer is at."""
        self.probes = probe
        self.tolerance = tolerance
        self.vllm_client: Any = self.sampler

    def _place_features(self, features: Any, prompt_ids: list[int]) -> Any:
        """The server finds each image's tokens."""
        return features

    def _init_vllm(self) -> None:
        """There is no NCCL group to join."""

    def generate(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        *output, self.entries = super().generate(*args, **kwargs)
        return *output, self.entries

    def sync_weights(self) -> None:
        client, adapter = self.sampler.client, self.sampler.adapter
        # TRL names its stop tokens in each request, so it need not have the server's.
        config = {name: value for name, value in (config_of(self.model) or {}).items() if name != "eos_token_id"}
        push_base = functools.partial(client.push_weights, config=config, tolerance=self.tolerance)
        if adapter is None:
            self.sampler.version = push_base(self._iter_named_params(), probe=self._probe())
            return
        # The server may hold the base of an earlier run. A quantized base cannot be sent, so there it is trusted.
        with_base = self.sampler.version is None and not getattr(self.model, "is_quantized", False)
        probe = self._probe()
        with self._dist.gather_params(list(self.model.parameters())):
            if with_base:
                # The adapter's probe, which follows, checks the base too.
                self.sampler.base_version = push_base(self.model, without_adapter=True, probe=False)
            self.sampler.version = client.push_adapter(adapter, self.model, probe=probe, tolerance=self.tolerance)

    def _probe(self) -> Probe | bool:
        with self.accelerator.autocast():
            return (self.probes and measure(self.model)) or False
