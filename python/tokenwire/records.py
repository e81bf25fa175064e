"""What generation and scoring return, and what goes with a push."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .packed import unpack

LogprobsMode = Literal["tempered", "processed", "raw"]

_NEUTRAL = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logits_processors": [],
}


def adjustment_in(sampling: Mapping[str, Any]) -> str | None:
    """A setting that may change the logits of the tokens that it leaves, which a mask says nothing of."""
    return next((name for name, neutral in _NEUTRAL.items() if sampling.get(name) not in (None, neutral)), None)


@dataclass(frozen=True)
class Probe:
    """A trainer's own logprobs of `token_ids[1:]`, and the type that it computed them in."""

    token_ids: list[int]
    logprobs: list[float]
    dtype: str | None = None


@dataclass(frozen=True)
class Span:
    """The weights that sampled `token_ids[start:end]`. Under an adapter, `version` is the adapter's.

    A context version is set where the tokens read keys and values that older weights had computed.
    """

    version: str
    start: int
    end: int
    adapter: str | None = None
    base_version: str | None = None
    context_version: str | None = None
    base_context_version: str | None = None
    model: str | None = None
    """A snapshot, or a model other than the gateway's first."""


@dataclass(frozen=True)
class Sample:
    """One output. Each token has one logprob, and the token that stopped it is included."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    """Tempered, as a trainer computes them, unless `logprobs_mode` asked for others."""
    loss_mask: list[int]
    """0 for each token that the policy had no choice in."""
    text: str
    finish_reason: Literal["stop", "length", "abort"]
    weight_versions: list[Span]
    sampling_mask: list[list[int]] | None = None
    """With `return_sampling_mask`: for each token, the IDs that it was drawn among."""
    sampling_logprobs: list[float] | None = None
    """With a mask: each token's logprob among those IDs."""
    routed_experts: NDArray[np.int16] | None = field(default=None, compare=False)
    """With `return_routed_experts`: [positions, layers, k], for the prompt and every output token but the last."""

    @classmethod
    def from_result(cls, result: dict[str, Any]) -> "Sample":
        """Reads one result of `/generate`."""
        info = result["meta_info"]
        experts = {"data": info.get("routed_experts"), "shape": info.get("routed_experts_shape"), "dtype": "int32"}
        return cls(
            prompt_ids=result["prompt_token_ids"],
            token_ids=result["output_ids"],
            logprobs=[float(entry[0]) for entry in info["output_token_logprobs"]],
            loss_mask=info["loss_mask"],
            text=result["text"],
            finish_reason=info["finish_reason"]["type"],
            weight_versions=[
                Span(**{each.name: span.get(each.name) for each in fields(Span)}) for span in info["weight_versions"]
            ],
            sampling_mask=info.get("output_token_sampling_mask"),
            sampling_logprobs=info.get("output_token_sampling_logprobs"),
            routed_experts=None if experts["data"] is None else unpack(experts).astype(np.int16),
        )


class Scores(list[float]):
    """The logprobs of one sequence's scored tokens, as a list. Each array has a row for each of them."""

    version: str
    """The label of the weights behind all of it. Under an adapter it is the adapter's."""
    base_version: str | None
    top_ids: NDArray[np.int32] | None
    """With `top_k`: the likeliest tokens, best first."""
    top_logprobs: NDArray[np.float32] | None
    candidate_logprobs: NDArray[np.float32] | None
    """With `candidates`: in their order, and -inf where a row had no ID."""

    @classmethod
    def from_result(cls, result: dict[str, Any]) -> "Scores":
        """Reads one result of `/score`."""
        scores = cls(unpack(result["logprobs"]).tolist())
        scores.version, scores.base_version = result["weight_version"], result.get("base_version")
        for name in ("top_ids", "top_logprobs", "candidate_logprobs"):
            setattr(scores, name, unpack(result[name]) if name in result else None)
        return scores
