"""Turns exported sessions into the tensors that a training step reads."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .errors import LostSessionsError, TokenwireError


@dataclass(frozen=True)
class Batch:
    """One row for each trajectory, padded on the right. A session that branched has several.

    The per-token tensors share one shape, and position i describes `input_ids[:, i]`, which a model predicts at i - 1.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    loss_mask: torch.Tensor
    logprobs: torch.Tensor
    """Of the distribution that each token was drawn from."""
    raw_logprobs: torch.Tensor | None
    """The model's own, or None if any trajectory lacks them."""
    rewards: torch.Tensor
    """NaN where none was set."""
    groups: torch.Tensor
    """Numbered from 0. A session without a group is a group of its own."""
    sessions: list[str]
    weight_versions: list[list[dict[str, Any]]]
    empty: list[str]
    """The sessions that have no row, since they have no turn."""
    lost: list[str]
    """The evicted sessions, which `skip_lost` left out."""

    @classmethod
    def from_exports(cls, exports: list[dict[str, Any]], pad_token_id: int, skip_lost: bool) -> "Batch":
        lost = [session["id"] for session in exports if session["lost"]]
        if lost and not skip_lost:
            raise LostSessionsError(lost)
        kept = [session for session in exports if not session["lost"]]
        if running := [session["id"] for session in kept if session["running"]]:
            raise TokenwireError(f"A turn of {running[0]!r} is still running. Wait for it, or close the session.")
        owners = [session for session in kept for _ in session["trajectories"]]
        rows = [row for session in kept for row in session["trajectories"]]
        if not rows:
            raise TokenwireError(f"There is no trajectory in the {len(exports)} sessions with this prefix.")

        def padded(field: str, dtype: torch.dtype, fill: int = 0) -> torch.Tensor:
            values = [torch.tensor(row[field], dtype=dtype) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=fill)

        input_ids = padded("token_ids", torch.long, pad_token_id)
        lengths = torch.tensor([len(row["token_ids"]) for row in rows])
        rewards = [session.get("reward") for session in owners]
        numbers: dict[tuple[str, str], int] = {}
        return cls(
            input_ids=input_ids,
            attention_mask=(torch.arange(input_ids.shape[1]) < lengths[:, None]).long(),
            loss_mask=padded("loss_mask", torch.bool),
            logprobs=padded("logprobs", torch.float32),
            raw_logprobs=padded("raw_logprobs", torch.float32) if all("raw_logprobs" in row for row in rows) else None,
            rewards=torch.tensor([math.nan if reward is None else reward for reward in rewards], dtype=torch.float32),
            groups=torch.tensor([numbers.setdefault(_group_of(session), len(numbers)) for session in owners]),
            sessions=[session["id"] for session in owners],
            weight_versions=[row["weight_versions"] for row in rows],
            empty=[session["id"] for session in kept if not session["trajectories"]],
            lost=lost,
        )


def _group_of(session: dict[str, Any]) -> tuple[str, str]:
    return ("session", session["id"]) if session.get("group") is None else ("group", session["group"])
