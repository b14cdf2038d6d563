"""Loading an operand's rows by token. Hopper's TMA cannot gather, so the loaders use cp.async."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.kernels.gemm.sm90.pipeline import copy_in


class Source(NamedTuple):
    """Rows to gather, where an operand has no TMA descriptor."""

    data: Tensor
    stride: int
    width: int | None  # None if it is whole tiles
    tokens: Tensor


def source_of(t: Tensor, tokens: Tensor | None) -> Source | None:
    if tokens is None:
        return None
    if t.shape[0] * t.stride(0) >= 2**35:
        raise ValueError(f"a call takes tokens of fewer than 2**35 elements in all; got {list(t.shape)}")
    return Source(t, t.stride(0), t.shape[1] if t.shape[1] % 256 else None, tokens)


@gluon.constexpr_function
def copy_layout(axis, dtype, warps):
    """Returns the layout of a copy's rows (axis 0) or columns (axis 1). Eight lanes cover a cache line."""
    tile = gl.BlockedLayout([1, 16] if dtype.primitive_bitwidth == 8 else [1, 8], [4, 8], [warps, 1], [1, 0])
    return gl.SliceLayout(1 - axis, tile)


@gluon.jit
def gather(source, tokens, column, smem):
    """Copies the tokens' rows. A loader is short of issue slots, so offsets are 32-bit, in units of 16."""
    column = column >> 6 << 6  # no change, but it tells Triton that the copies are aligned
    columns = column + gl.arange(0, smem.shape[1], copy_layout(1, smem.dtype, gl.num_warps()))[None, :]
    pointers = source.data + columns + (tokens * (source.stride // 16))[:, None].to(gl.int64) * 16
    copy_in(smem, pointers, None if source.width is None else columns < source.width)
