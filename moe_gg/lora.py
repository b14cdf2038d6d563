"""A low-rank update of a stack of weights."""

from typing import NamedTuple

from torch import Tensor

MAX_RANK = 256  # of one update; several adapters count with their summed rank


class LoRA(NamedTuple):
    """The weight [E, out, in] acts as `w + scale * b @ a`, and that sum is never formed.

    `a` is [E, r, in] and `b` is [E, out, r], with any strides, in fp32 or in the dtype of the GEMMs.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
