"""Carries each sample's experts and masks through a trainer, to every forward pass that reads it.

TRL has no place for experts. It has one for masks, but pads all of a generation's to the largest, on the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import TokenwireError
from ..records import Sample
from ..replay import Masks, use_experts


@dataclass(frozen=True)
class Row:
    """A prompt and its completion, with what is replayed of each token."""

    token_ids: torch.Tensor
    experts: torch.Tensor | None
    masks: Masks | None

    @classmethod
    def join(cls, prompt_ids: list[int], completion_ids: list[int], entries: Sequence[object]) -> "Row":
        """Of `entries`, one for each token of the completion, that of a turn's first token is its `Sample`."""
        token_ids = prompt_ids + completion_ids
        samples = [entry for entry in entries if isinstance(entry, Sample)]
        return cls(torch.tensor(token_ids), _experts(samples, len(token_ids)), _masks(samples, token_ids, prompt_ids))


def _experts(samples: list[Sample], length: int) -> torch.Tensor | None:
    turns = [torch.tensor(each.routed_experts[:length]) for each in samples if each.routed_experts is not None]
    if not turns:
        return None
    experts = turns[0].new_full((length, *turns[0].shape[1:]), -1)
    # Each turn covers all before it, and a position keeps the experts that it had first.
    for turn in reversed(turns):
        experts[: len(turn)] = turn
    return experts


def _masks(samples: list[Sample], token_ids: list[int], prompt_ids: list[int]) -> Masks | None:
    if all(sample.sampling_mask is None for sample in samples):
        return None
    # As in TRL, a tool's token is its own mask, which keeps its logprob finite.
    masks = [[] if at < len(prompt_ids) else [token] for at, token in enumerate(token_ids)]
    for sample in samples:
        for at, mask in zip(range(len(sample.prompt_ids), len(masks)), sample.sampling_mask or [], strict=False):
            masks[at] = mask or masks[at]
    return Masks.from_lists([masks])[0]


def replaying(model: torch.nn.Module, rows: Sequence[Row], *, experts: bool) -> Callable[..., Any]:
    """Stands for the model while TRL takes these rows through it, in order and a few at a time."""
    remaining = iter(rows)

    def forward(*, input_ids: torch.Tensor, attention_mask: torch.Tensor, **inputs: Any) -> Any:
        places = attention_mask.bool()
        chunk = [_expect(next(remaining, None), ids[place]) for ids, place in zip(input_ids, places, strict=True)]
        masks = _spread([None if row.masks is None else row.masks.padded().long() for row in chunk], places)
        if masks is not None:
            inputs["support_ids"] = masks
        with use_experts(model, _spread([row.experts for row in chunk], places) if experts else None):
            return model(input_ids=input_ids, attention_mask=attention_mask, **inputs)

    return forward


def _expect(row: Row | None, token_ids: torch.Tensor) -> Row:
    # TRL may have masked a truncated completion out.
    if row is None or not row.token_ids[: len(token_ids)].equal(token_ids.cpu()):
        raise TokenwireError("The trainer reads other tokens than it sampled. Pass replay=False to use_tokenwire.")
    return row


def _spread(values: list[torch.Tensor | None], places: torch.Tensor) -> torch.Tensor | None:
    """Puts each row's values where its tokens stand in the padded batch, with -1 everywhere else."""
    given = [(index, value) for index, value in enumerate(values) if value is not None]
    if not given:
        return None
    widest = max((value for _, value in given), key=lambda value: value.shape[1])
    spread = widest.new_full((*places.shape, *widest.shape[1:]), -1, device=places.device)
    for index, value in given:
        positions = places[index].nonzero()[:, 0]
        spread[index, positions, : value.shape[1]] = value[: len(positions)].to(spread.device)
    return spread
