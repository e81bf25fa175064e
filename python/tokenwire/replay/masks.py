"""Sampling masks as tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Masks:
    """The IDs that each token was drawn among. Most masks are tiny and a few are huge, so they are not padded.

    `starts` and `counts` have a batch's shape, and say where in `ids` each mask lies. Index this as you would them.
    """

    ids: torch.Tensor
    starts: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[Sequence[int]]]) -> "Masks":
        """Takes a list of IDs for each position of each row. Short rows end in empty masks."""
        lengths = [torch.tensor([len(mask) for mask in row], dtype=torch.long) for row in rows]
        counts = torch.nn.utils.rnn.pad_sequence(lengths, batch_first=True)
        ids = np.fromiter(itertools.chain.from_iterable(mask for row in rows for mask in row), np.int32)
        return cls(torch.from_numpy(ids), counts.flatten().cumsum(0).view_as(counts) - counts, counts)

    def __getitem__(self, index: Any) -> "Masks":
        return Masks(self.ids, self.starts[index], self.counts[index])

    def padded(self) -> torch.Tensor:
        """With one more dimension, as wide as the largest mask and filled with -1."""
        owners, ranks, ids = self._entries()
        padded = ids.new_full((self.counts.numel(), int(self.counts.max())), -1)
        padded[owners, ranks] = ids
        return padded.view(*self.counts.shape, padded.shape[1])

    def logsumexp(self, logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        """Over each mask, of [rows, positions, vocabulary] logits divided by their temperatures. 0 if it is empty."""
        owners, _, ids = (part.to(logits.device) for part in self._entries())
        rows, positions = torch.unravel_index(owners, self.counts.shape)
        kept = logits[rows, positions, ids].float() / temperatures[rows, positions]
        zeros = kept.new_zeros(self.counts.numel())
        peaks = zeros.scatter_reduce(0, owners, kept.detach(), "amax", include_self=False)
        sums = zeros.index_add(0, owners, (kept - peaks[owners]).exp())
        return (peaks + sums.where(sums > 0, 1).log()).view(self.counts.shape)

    def _entries(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each ID of each mask: the mask's flat index, the ID's place in it, and the ID."""
        counts = self.counts.flatten()
        owners = torch.repeat_interleave(counts)
        ranks = torch.arange(len(owners)) - (counts.cumsum(0) - counts)[owners]
        return owners, ranks, self.ids[self.starts.flatten()[owners] + ranks]
