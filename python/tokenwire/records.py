"""What generation returns."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Span:
    """The weights that sampled `token_ids[start:end]`. Under an adapter, `version` is the adapter's."""

    version: str
    start: int
    end: int
    adapter: str | None = None
    base_version: str | None = None


@dataclass(frozen=True)
class Sample:
    """One output. Each token has one logprob, and the token that stopped it is included."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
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
            text=result["text"],
            finish_reason=info["finish_reason"]["type"],
            weight_versions=[
                Span(span["version"], span["start"], span["end"], span.get("adapter"), span.get("base_version"))
                for span in info["weight_versions"]
            ],
        )
