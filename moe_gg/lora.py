"""A low-rank update of a stack of weights."""

from typing import NamedTuple

from torch import Tensor

# Of one update. Several adapters' ranks add up, and peft's "all-linear" doubles gate_up_proj's.
MAX_RANK = 512


class LoRA(NamedTuple):
    """The weight [E, out, in] acts as `w + scale * b @ a`, and that sum is never formed.

    `a` is [E, r, in] and `b` is [E, out, r], with any strides, in fp32 or in the dtype of the GEMMs.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
