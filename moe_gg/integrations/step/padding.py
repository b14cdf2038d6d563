"""Lay a batch's real tokens out in one row, so that padding costs nothing and few shapes occur."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # tokens in a tile of attention
_SIZES_PER_DOUBLING = 16  # so at most a sixteenth of a large batch is filler


class Row(NamedTuple):
    """The tokens of a batch [B, L] that are kept, in one sequence."""

    batch: tuple[int, int]
    kept: int  # any tokens after so many are filler
    source: Tensor  # each token's place in the flattened batch
    first: Tensor  # the first token in the row that each one attends to

    def filled(self, length: int, device: torch.device) -> "Row":
        """Bring the row to a length, and move it to the device.

        Filler repeats the row, so that it spreads over the experts. Each token of it attends only to itself.
        """
        places = torch.arange(length, device="cpu")
        source, first = self.source[places % self.kept], torch.cat([self.first[:length], places[self.kept :]])
        return Row(self.batch, self.kept, *torch.stack([source, first]).to(device))

    def real(self) -> Tensor:
        """Mark the tokens that are neither padding nor filler."""
        places = torch.arange(len(self.first), device=self.first.device)
        return (places < self.kept) & (self.first <= places)

    def gather(self, t: Tensor) -> Tensor:
        """Turn [B, L, ...], or [1, L] that stands for every sequence, into [1, T, ...]."""
        return t.expand(*self.batch, *t.shape[2:]).flatten(0, 1)[self.source][None]

    def scatter(self, t: Tensor) -> Tensor:
        """Turn [1, T, ...] into [B, L, ...], and [T, ...] into [B * L, ...]. Padding gets zeros."""
        batched = t.shape[:2] == (1, len(self.source))
        kept = (t[0] if batched else t)[: self.kept]
        whole = kept.new_zeros(self.batch[0] * self.batch[1], *kept.shape[1:])
        whole = whole.index_copy(0, self.source[: self.kept], kept)
        return whole.unflatten(0, self.batch) if batched else whole


def rounded_up(tokens: int) -> int:
    step = max(BLOCK, 2 ** tokens.bit_length() // (2 * _SIZES_PER_DOUBLING))
    return tokens + -tokens % step


def document_starts(position_ids: Tensor) -> Tensor:
    """Mark where a packed document starts: as for transformers, wherever the position does not grow by 1."""
    return position_ids.diff(prepend=position_ids[:, :1]) != 1


def real_starts(real: Tensor) -> Tensor:
    """Mark each token that is real and follows none that is."""
    return real & ~F.pad(real, (1, -1))


def kept_tokens(real: Tensor) -> Tensor:
    """Keep the real tokens, and the padding just before a sequence, which predicts its first token."""
    return real | F.pad(real_starts(real), (-1, 1))


def row_of(real: Tensor, starts: Tensor) -> Row:
    """Make the row on the host, given which tokens [B, L] are real and which start a document."""
    source = kept_tokens(real).flatten().nonzero()[:, 0]
    places = torch.arange(len(source), device="cpu")
    first = places.where(starts.flatten()[source], 0).cummax(0).values
    first = first.where(real.flatten()[source], places + 1)  # padding attends to nothing
    return Row((real.shape[0], real.shape[1]), len(source), source, first)
