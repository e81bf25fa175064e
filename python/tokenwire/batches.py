"""Turns exported sessions into the tensors that a training step reads."""

from dataclasses import dataclass
from typing import Any

import torch

from .errors import LostSessionsError, TokenwireError
from .records import LogprobsMode

_COLUMNS = {"tempered": "tempered_logprobs", "processed": "logprobs", "raw": "raw_logprobs"}


@dataclass(frozen=True)
class Batch:
    """One row for each trajectory, padded on the right. A session that branched has several.

    The per-token tensors share one shape, and position i describes `input_ids[:, i]`, which a model predicts at i - 1.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    loss_mask: torch.Tensor
    logprobs: torch.Tensor
    """Of the mode that was asked for, which by default is `tempered_logprobs`."""
    tempered_logprobs: torch.Tensor | None
    """The log-softmax of the logits divided by `temperatures`, or None if any trajectory lacks them."""
    raw_logprobs: torch.Tensor | None
    """The model's own, or None if any trajectory lacks them."""
    temperatures: torch.Tensor
    """1 where nothing was sampled, or the draw was greedy."""
    rewards: torch.Tensor
    groups: torch.Tensor
    """Numbered from 0. A session without a group is a group of its own."""
    sessions: list[str]
    weight_versions: list[list[dict[str, Any]]]
    empty: list[str]
    """The sessions that have no row, since they have no turn."""
    lost: list[str]
    """The sessions that `skip_lost` left out."""

    @classmethod
    def from_exports(
        cls,
        exports: list[dict[str, Any]],
        *,
        pad_token_id: int,
        logprobs_mode: LogprobsMode,
        default_reward: float | None,
        skip_lost: bool,
        allow_ambiguous: bool,
    ) -> "Batch":
        if logprobs_mode not in _COLUMNS:
            raise ValueError(f"logprobs_mode must be one of {', '.join(_COLUMNS)}.")
        lost = [session["id"] for session in exports if session["lost"]]
        if lost and not skip_lost:
            raise LostSessionsError(lost)
        kept = [session for session in exports if not session["lost"]]
        for session in kept:
            if fault := _fault(session, _COLUMNS[logprobs_mode], default_reward is None, allow_ambiguous):
                raise TokenwireError(f"The session {session['id']!r} {fault}")
        owners = [session for session in kept for _ in session["trajectories"]]
        rows = [row for session in kept for row in session["trajectories"]]
        if not rows:
            raise TokenwireError(f"There is no trajectory in the {len(exports)} sessions with this prefix.")

        def padded(field: str, dtype: torch.dtype = torch.float32, fill: int = 0) -> torch.Tensor:
            values = [torch.tensor(row[field], dtype=dtype) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=fill)

        input_ids = padded("token_ids", torch.long, pad_token_id)
        lengths = torch.tensor([len(row["token_ids"]) for row in rows])
        columns = {name: padded(name) for name in _COLUMNS.values() if all(name in row for row in rows)}
        temperatures = torch.ones(input_ids.shape)
        for index, row in enumerate(rows):
            for turn in row["turns"]:
                temperatures[index, turn["start"] : turn["end"]] = turn["sampling"]["temperature"] or 1
        rewards = [default_reward if session.get("reward") is None else session["reward"] for session in owners]
        numbers: dict[tuple[str, str], int] = {}
        return cls(
            input_ids=input_ids,
            attention_mask=(torch.arange(input_ids.shape[1]) < lengths[:, None]).long(),
            loss_mask=padded("loss_mask", torch.bool),
            logprobs=columns[_COLUMNS[logprobs_mode]],
            tempered_logprobs=columns.get("tempered_logprobs"),
            raw_logprobs=columns.get("raw_logprobs"),
            temperatures=temperatures,
            rewards=torch.tensor(rewards, dtype=torch.float32),
            groups=torch.tensor([numbers.setdefault(_group_of(session), len(numbers)) for session in owners]),
            sessions=[session["id"] for session in owners],
            weight_versions=[row["weight_versions"] for row in rows],
            empty=[session["id"] for session in kept if not session["trajectories"]],
            lost=lost,
        )


def _fault(session: dict[str, Any], column: str, needs_reward: bool, allow_ambiguous: bool) -> str | None:
    """Why a session cannot be trained on, and what to do."""
    rows = session["trajectories"]
    if session["running"]:
        return "has a turn that is still running. Wait for it, or close the session."
    # An open session without a turn may be an episode that is yet to begin.
    if needs_reward and session.get("reward") is None and (rows or not session["closed"]):
        return "has no reward, so its episode may not be over. Set one, or give a default_reward."
    if not allow_ambiguous and any(turn["ambiguous"] for row in rows for turn in row["turns"]):
        return (
            "has a turn that could have followed either of two samples with the same text. "
            "Give each episode its own session, or take the newer sample with allow_ambiguous=True."
        )
    modes = {turn["sampling"].get("logprobs_mode", "processed") for row in rows for turn in row["turns"]}
    if column == "logprobs" and modes - {"processed"}:
        return "has a turn whose request chose another logprobs_mode. Pin it to processed, or use the tempered ones."
    if any(column not in row for row in rows):
        return f"has no {column}. Choose another logprobs_mode, and compute the trainer's logprobs to match."
    return None


def _group_of(session: dict[str, Any]) -> tuple[str, str]:
    return ("session", session["id"]) if session.get("group") is None else ("group", session["group"])
