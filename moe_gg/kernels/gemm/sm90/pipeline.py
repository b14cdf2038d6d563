"""What the Hopper kernels share: shared-memory layouts, barriers and TMA descriptors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe_gg.kernels.epilogue.tiles import gate_offsets
from moe_gg.kernels.plan import TILE_ROWS
from moe_gg.runtime import Descriptor
from moe_gg.runtime.triton_private import changed_descriptor, gluon_names

ROWS = gl.constexpr(TILE_ROWS)
HALF = gl.constexpr(128)  # a tile is two halves of this many columns
STAGES = gl.constexpr(3)  # of 48 KiB, beside 64 KiB for a finished tile
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the multiplying warp groups
# 128-byte swizzles: the layouts that TMA writes and wgmma reads.
SMEM_8BIT = gl.constexpr(gl.NVMMASharedLayout(128, 8, 2))
SMEM_16BIT = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_EDGE = gl.constexpr(2**30)

_names = gluon_names()
view, keep_alive, sync_threads = _names.view, _names.keep_alive, _names.sync_threads
copy_in, tma_load, tma_store, tma_add = _names.copy_in, _names.tma_load, _names.tma_store, _names.tma_add


@gluon.constexpr_function
def by_thread(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def threads():
    return gl.arange(0, 32 * gl.num_warps(), by_thread(gl.num_warps()))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(bars.index(i), count=ARRIVALS)
    return bars


@gluon.jit
def advance(stage, phase):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.constexpr_function
def _turn(action, group):
    return f"bar.{action} {14 + group}, 256; mov.b32 $0, 0;"


@gluon.jit
def take_turn(GROUP: gl.constexpr):
    """The two warp groups issue their MMAs in turn, so that one's pauses fall in the other's work.

    SECOND passes the first turn, and FIRST takes the last. Triton's own named barriers have lower numbers.
    """
    gl.inline_asm_elementwise(_turn("sync", GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr):
    gl.inline_asm_elementwise(_turn("arrive", 1 - GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def load_box(descriptor, coordinates, landed, smem):
    box = view(smem, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)
    tma_load(descriptor, coordinates, landed, box)


@gluon.jit
def halves(value):
    return value.reshape(value.shape[0], 2, value.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def side_by_side(left, right):
    """The inverse of `halves`."""
    return gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@gluon.jit
def half_columns(n, width, APART: gl.constexpr):
    """Returns where the two halves of column tile n start: side by side, or APART as gate and up."""
    if APART:
        return n * HALF, width + n * HALF
    else:
        return 2 * n * HALF, (2 * n + 1) * HALF


@gluon.jit
def add_bias(value, bias, group, n, width, SECOND: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr):
    """Adds the bias to one half of a tile before it is rounded, which keeps a ReLU's sign right."""
    if bias is not None:
        first = (n if PAIRED else 2 * n + SECOND) * HALF
        columns = first + gl.arange(0, HALF, gl.SliceLayout(0, value.type.layout))
        if PAIRED:
            at, gap = gate_offsets(group, columns, width, ACT)
            at += SECOND * gap
        else:
            at = group.to(gl.int64) * width + columns
        value += gl.load(bias + at, columns < width, 0.0).to(gl.float32)[None, :]
    return value


@functools.cache
def _blank(dtype: torch.dtype, box: tuple[int, ...], swizzled: bool) -> Descriptor:
    layout = gl.NVMMASharedLayout(min(box[-1] * dtype.itemsize, 128) * swizzled, 8 * dtype.itemsize, len(box))
    return TensorDescriptor.from_tensor(torch.empty(box, dtype=dtype, device="cpu"), list(box), layout)


def _descriptor(
    t: Tensor, shape: Sequence[int], strides: Sequence[int], box: tuple[int, ...], swizzled: bool = True
) -> Descriptor:
    return changed_descriptor(_blank(t.dtype, box, swizzled), base=t, shape=[*shape], strides=[*strides])


def describe(t: Tensor, *box: int, swizzled: bool = True) -> Descriptor:
    """Describes boxes over the last axes of t. Past its edges loads give zeros and stores vanish."""
    return _descriptor(t, t.shape, t.stride(), (1,) * (t.ndim - len(box)) + box, swizzled)


def _sliding(t: Tensor, shape: tuple[int, int], step: int, box: tuple[int, ...]) -> Descriptor:
    """Describes a matrix whose `shape` declares one axis 2^30 long. Two more axes slide it along that one.

    A step on the second is `step` elements, and 2^30 steps on the first wrap around 2^64 to undo as many.
    """
    extents = 2**31 - 2**16, 2**31 - 2**16, *shape
    return _descriptor(t, extents, (2**34 - step, step, t.stride(0), 1), (1, 1, *box))


def describe_ragged(t: Tensor, *box: int) -> Descriptor:
    """Like `describe` for a matrix, but `ragged` can put the edge after any row."""
    return _sliding(t, (2**30, t.shape[1]), t.stride(0), box)


@gluon.jit
def ragged(row, end, column):
    return _EDGE, end, _EDGE - (end - row), column


def describe_ragged_columns(t: Tensor, *box: int) -> Descriptor:
    """Like `describe_ragged` for a matrix of bytes, but the edge can follow any 16th column."""
    return _sliding(t, (t.shape[0], 2**30), 16, box)


@gluon.jit
def ragged_columns(row, remaining, end):
    """Returns the coordinates of the box that starts `remaining` bytes before the edge `end`."""
    return _EDGE, end // 16 + (_EDGE - _EDGE // 16), row, _EDGE - remaining
