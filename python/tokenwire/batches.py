"""Turns exported sessions into the tensors that a training step reads."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .errors import LostSessionsError, TokenwireError
from .images import PlacedImage, before_stray_token, image_inputs, placed_images
from .packed import unpack
from .records import LogprobsMode, adjustment_in
from .replay import Masks

_COLUMNS = {"tempered": "tempered_logprobs", "processed": "logprobs", "raw": "raw_logprobs"}
_WEIGHTS = ("version", "adapter", "base_version", "model")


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
    loose: torch.Tensor
    """Whether the agent changed a reply before sending it back. The row still has what the model read and sampled."""
    sessions: list[str]
    weight_versions: list[list[dict[str, Any]]]
    empty: list[str]
    """The sessions that have no row, since they have no turn."""
    lost: list[str]
    """The sessions that `skip_lost` left out."""
    foreign: list[str]
    """The sessions from which trajectories of another model or a snapshot were left out."""
    logprobs_mode: LogprobsMode
    adjusted_by: str | None
    """A penalty, bias or plug-in of some turn. Processed logprobs then differ from a trainer's, even under masks."""
    sampling_mask: Masks | None
    """Empty wherever there is no loss. This and the rest are None if any trajectory lacks them."""
    routed_experts: torch.Tensor | None
    """[rows, positions, layers, k] in int16: the experts that each token went to. -1 for the last, and for padding."""
    top_ids: torch.Tensor | None
    """[rows, positions, k], best first, and -1 where there is none."""
    top_logprobs: torch.Tensor | None
    """In each turn's own `logprobs_mode`, and -inf where there is none."""
    images: list[list[PlacedImage]]
    """Each row's, in order."""
    named_rewards: dict[str, torch.Tensor]
    """One for each row, and NaN where a session has none of that name."""
    turns: list[list[dict[str, Any]]]
    """Each row's, as exported: with `id`, `start`, `end`, `finish_reason` and the settings in `sampling`."""
    turn_index: torch.Tensor
    """For each sampled token, its turn's place in the row. -1 for the others."""
    turn_rewards: torch.Tensor
    """[rows, turns], and 0 where a turn has none."""
    versions: list[dict[str, str]]
    """The weights that sampled the batch: each has a `version`, and any `adapter`, `base_version` and `model`."""
    version_index: torch.Tensor
    """For each sampled token, the place of its weights in `versions`. -1 for the others."""
    group_names: list[str | int | None]
    """By their numbers in `groups`."""
    staleness: list[int] | None = None
    """From `take_batches`: for each group, how many updates ago its oldest token was sampled."""
    stale_groups: int = 0
    """From `take_batches`: how many groups it has left out so far."""

    def image_inputs(
        self, processor: Any, rows: slice | list[int] | torch.Tensor = slice(None)
    ) -> dict[str, torch.Tensor]:
        """What a vision model takes beside these rows' `input_ids` and `attention_mask`, such as `pixel_values`."""
        chosen = torch.arange(len(self.images))[rows].tolist()
        return image_inputs(processor, self.input_ids[chosen], [self.images[row] for row in chosen])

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
        sampler: str | None = None,
    ) -> "Batch":
        if logprobs_mode not in _COLUMNS:
            raise ValueError(f"logprobs_mode must be one of {', '.join(_COLUMNS)}.")
        lost = [session["id"] for session in exports if session["lost"]]
        if lost and not skip_lost:
            raise LostSessionsError(lost)
        whole = [session for session in exports if not session["lost"]]
        kept = [_sampled_by(session, sampler) for session in whole]
        owners = [session for session in kept for _ in session["trajectories"]]
        rows = [row for session in kept for row in session["trajectories"]]
        images = placed_images(kept)
        if any(images):
            rows = [before_stray_token(row) for row in rows]
        fields = {name for row in rows[:1] for name in row if all(name in other for other in rows)}
        # Those that come with a mask are processed, whatever mode a turn's reply had.
        masked = logprobs_mode == "processed" and "sampling_logprobs" in fields
        column = "sampling_logprobs" if masked else _COLUMNS[logprobs_mode]
        for session in kept:
            if fault := _fault(session, column, default_reward is None, allow_ambiguous):
                raise TokenwireError(f"The session {session['id']!r} {fault}")
        if not rows:
            raise TokenwireError(f"There is no trajectory in the {len(exports)} sessions with this prefix.")

        def padded(field: str, dtype: torch.dtype = torch.float32, fill: int = 0) -> torch.Tensor:
            values = [torch.tensor(row[field], dtype=dtype) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=fill)

        input_ids = padded("token_ids", torch.long, pad_token_id)
        lengths = torch.tensor([len(row["token_ids"]) for row in rows])
        columns = {name: padded(name) for name in fields & {column, "tempered_logprobs", "raw_logprobs"}}
        temperatures = torch.ones(input_ids.shape)
        turn_index = torch.full(input_ids.shape, -1)
        turn_rewards = torch.zeros(len(rows), max(len(row["turns"]) for row in rows))
        for index, row in enumerate(rows):
            for place, turn in enumerate(row["turns"]):
                temperatures[index, turn["start"] : turn["end"]] = turn["sampling"]["temperature"] or 1
                turn_index[index, turn["start"] : min(turn["end"], len(row["token_ids"]))] = place
                turn_rewards[index, place] = turn.get("reward", 0)
        versions, version_index = _versions(rows, input_ids.shape)
        named = [session.get("rewards", {}) for session in owners]
        rewards = [default_reward if session.get("reward") is None else session["reward"] for session in owners]
        adjustments = (adjustment_in(turn["sampling"]) for row in rows for turn in row["turns"])
        tops = [row["top_logprobs"] for row in rows] if "top_logprobs" in fields else None
        numbers: dict[tuple[str, str], int] = {}
        return cls(
            input_ids=input_ids,
            attention_mask=(torch.arange(input_ids.shape[1]) < lengths[:, None]).long(),
            loss_mask=padded("loss_mask", torch.bool),
            logprobs=columns[column],
            tempered_logprobs=columns.get("tempered_logprobs"),
            raw_logprobs=columns.get("raw_logprobs"),
            temperatures=temperatures,
            rewards=torch.tensor(rewards, dtype=torch.float32),
            groups=torch.tensor([numbers.setdefault(_group_of(session), len(numbers)) for session in owners]),
            loose=torch.tensor([any(turn.get("loose") for turn in row["turns"]) for row in rows]),
            sessions=[session["id"] for session in owners],
            weight_versions=[row["weight_versions"] for row in rows],
            empty=[session["id"] for session in kept if not session["trajectories"]],
            lost=lost,
            foreign=[own["id"] for own, session in zip(kept, whole, strict=True) if own is not session],
            logprobs_mode=logprobs_mode,
            adjusted_by=next(filter(None, adjustments), None),
            sampling_mask=Masks.from_lists([row["sampling_mask"] for row in rows])
            if "sampling_mask" in fields
            else None,
            routed_experts=_experts(rows, input_ids.shape) if "routed_experts" in fields else None,
            top_ids=_filled([top["ids"] for top in tops], input_ids.shape, np.int64(-1)) if tops else None,
            top_logprobs=_filled([top["logprobs"] for top in tops], input_ids.shape, np.float32(-math.inf))
            if tops
            else None,
            images=images,
            named_rewards={
                name: torch.tensor([each.get(name, math.nan) for each in named], dtype=torch.float32)
                for name in sorted(set().union(*named))
            },
            turns=[row["turns"] for row in rows],
            turn_index=turn_index,
            turn_rewards=turn_rewards,
            versions=versions,
            version_index=version_index,
            group_names=list({_group_of(session): session.get("group") for session in owners}.values()),
        )


def _versions(rows: list[dict[str, Any]], shape: torch.Size) -> tuple[list[dict[str, str]], torch.Tensor]:
    places: dict[tuple[tuple[str, str], ...], int] = {}
    version_index = torch.full(shape, -1)
    for index, row in enumerate(rows):
        for span in row["weight_versions"]:
            # A row that ends before a stray image token is shorter than its spans.
            end = min(span["end"], len(row["token_ids"]))
            if end > span["start"]:
                weights = tuple((name, span[name]) for name in _WEIGHTS if name in span)
                version_index[index, span["start"] : end] = places.setdefault(weights, len(places))
    return [dict(weights) for weights in places], version_index


def _experts(rows: list[dict[str, Any]], shape: torch.Size) -> torch.Tensor:
    experts = np.full((*shape, *rows[0]["routed_experts"]["shape"][1:]), -1, np.int16)
    for filled, row in zip(experts, rows, strict=True):
        routes = unpack(row["routed_experts"])[: len(row["token_ids"]) - 1]
        filled[: len(routes)] = routes
    return torch.from_numpy(experts)


def _filled(rows: list[list[list[float]]], shape: torch.Size, fill: np.generic) -> torch.Tensor:
    """A list for each position of each row, padded to the longest."""
    filled = np.full((*shape, max(len(values) for row in rows for values in row)), fill)
    for index, row in enumerate(rows):
        for position, values in enumerate(row):
            filled[index, position, : len(values)] = values
    return torch.from_numpy(filled)


def _sampled_by(session: dict[str, Any], sampler: str | None) -> dict[str, Any]:
    """Without what other models wrote in it, such as a judge. Spans of the gateway's first model name none."""
    rows = session["trajectories"]
    own = [row for row in rows if all(span.get("model") == sampler for span in row["weight_versions"])]
    if rows and not own:
        other = rows[0]["weight_versions"][0].get("model", "default")
        raise TokenwireError(
            f"The session {session['id']!r} was sampled by {other!r}, and this client is for {sampler or 'default'!r}. "
            "Give each model's sessions a prefix of their own, and fetch them with a Client(model=...)."
        )
    return session if len(own) == len(rows) else {**session, "trajectories": own}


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
    return ("session", session["id"]) if session.get("group") is None else ("group", str(session["group"]))
