"""What generation returns, and what goes with a push."""

from dataclasses import dataclass, fields
from typing import Any, Literal

LogprobsMode = Literal["tempered", "processed", "raw"]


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

    @classmethod
    def from_result(cls, result: dict[str, Any]) -> "Sample":
        """Reads one result of `/generate`."""
        info = result["meta_info"]
        return cls(
            prompt_ids=result["prompt_token_ids"],
            token_ids=result["output_ids"],
            logprobs=[float(entry[0]) for entry in info["output_token_logprobs"]],
            loss_mask=info["loss_mask"],
            text=result["text"],
            finish_reason=info["finish_reason"]["type"],
            weight_versions=[
                Span(**{field.name: span.get(field.name) for field in fields(Span)}) for span in info["weight_versions"]
            ],
        )
