"""What the Hopper kernels share: shared-memory layouts, barriers, TMA descriptors and the tile schedule."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe_gg.kernels.epilogues import gate_offsets
from moe_gg.kernels.main_loops import tile_coordinates
from moe_gg.kernels.plan import TILE_ROWS

ROWS = gl.constexpr(TILE_ROWS)
HALF = gl.constexpr(128)  # a tile is two halves of this many columns
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the multiplying warp groups
# 128-byte swizzles: the layouts that TMA writes and wgmma reads.
SMEM_8BIT = gl.constexpr(gl.NVMMASharedLayout(128, 8, 2))
SMEM_16BIT = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_EDGE = gl.constexpr(2**30)

# Renamed between the Triton releases that are supported.
view = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
copy_in = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(bars.index(i), count=ARRIVALS)
    return bars


@gluon.jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def pass_by(full, free, stage, phase, steps):
    """For a warp group with no rows in this tile: release its stages, and leave the tensor cores to the other."""
    for _ in range(steps):
        mbarrier.wait(full.index(stage), phase)
        mbarrier.arrive(free.index(stage))
        stage, phase = advance(stage, phase, full.shape[0])
    return stage, phase


@gluon.jit
def load_box(descriptor, coordinates, landed, smem):
    tma_load(descriptor, coordinates, landed, view(smem, smem.dtype, descriptor.block_type.shape, descriptor.layout))


@gluon.jit
def halves(value):
    return value.reshape(value.shape[0], 2, value.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def half_columns(n, width, APART: gl.constexpr):
    """Where the two halves of column tile n start: side by side, or as gates and their partners."""
    if APART:
        return n * HALF, width + n * HALF
    else:
        return 2 * n * HALF, (2 * n + 1) * HALF


@gluon.jit
def add_bias(value, bias, group, n, width, SECOND: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr):
    """To one half of a tile, before it is rounded, which keeps a ReLU's sign right."""
    if bias is not None:
        columns = (n if PAIRED else 2 * n + SECOND) * HALF + gl.arange(0, HALF, gl.SliceLayout(0, value.type.layout))
        if PAIRED:
            at, gap = gate_offsets(group, columns, width, ACT)
            at += SECOND * gap
        else:
            at = group.to(gl.int64) * width + columns
        value += gl.load(bias + at, columns < width, 0.0).to(gl.float32)[None, :]
    return value


def fits_tma(t: Tensor) -> bool:
    """Contiguous along the last axis, with the start and every other stride a multiple of 16 bytes."""
    *outer, inner = t.stride()
    step = 16 // t.element_size()
    return inner == 1 and t.data_ptr() % 16 == 0 and t.numel() > 0 and all(s and s % step == 0 for s in outer)


_layouts: dict[tuple[int, int, int], Any] = {}


def _layout(t: Tensor, box: list[int], swizzled: bool = True) -> Any:
    key = swizzled * min(128, box[-1] * t.element_size()), 8 * t.element_size(), len(box)
    return _layouts.get(key) or _layouts.setdefault(key, gl.NVMMASharedLayout(*key))


def describe(t: Tensor, *box: int, swizzled: bool = True) -> TensorDescriptor:
    """For boxes over the last two axes of t. Loads past its edges give zeros, and stores there are dropped."""
    shape = [1] * (t.ndim - 2) + list(box)
    return TensorDescriptor(t, list(t.shape), list(t.stride()), shape, _layout(t, shape, swizzled))


def describe_ragged(t: Tensor, *box: int) -> TensorDescriptor:
    """Like `describe` for a matrix, but `ragged` can put the edge after any row.

    The rows are declared 2^30 long, and two more axes slide the matrix along them: a step on the second is one
    row, and 2^30 steps on the first wrap around 2^64 to go 2^30 rows back.
    """
    stride, shape = t.stride(0), [1, 1, *box]
    extents = [2**31 - 2**16, 2**31 - 2**16, 2**30, t.shape[1]]
    return TensorDescriptor(t, extents, [2**34 - stride, stride, stride, 1], shape, _layout(t, shape))


@gluon.jit
def ragged(row, end, column):
    return _EDGE, end, _EDGE - (end - row), column


class Schedule(NamedTuple):
    """Output tiles of ROWS rows. With `tiles` they follow the plan's rows; without, each group has `height` rows."""

    groups: Tensor
    tiles: Tensor | None
    last_group: Tensor
    column_tiles: int
    length: int  # of the contraction, or else the number of tiles
    height: int


def rows_schedule(plan: Any, column_tiles: int, length: int) -> Schedule:
    return Schedule(plan.groups, plan.tiles, plan.groups[-1], column_tiles, length, 0)


def contraction_schedule(plan: Any, column_tiles: int, height: int) -> Schedule:
    count = len(plan.groups) * column_tiles * -(-height // TILE_ROWS)
    return Schedule(plan.groups, None, plan.groups, column_tiles, count, height)


@gluon.jit
def tile_count(schedule):
    if schedule.tiles is None:
        return gl.to_tensor(schedule.length)
    else:
        return gl.load(schedule.last_group + 3) * schedule.column_tiles


@gluon.jit
def locate(schedule, tile, count, PADDED: gl.constexpr = False):
    """A tile's group, first and end row, column tile, and the start and stop of its contraction.

    A tile past the last stands for the last, so that a warp can look one ahead. Triton 3.6 drops a
    loop-carried value that serves only as an inner loop's bound, so loaders must not.
    """
    tile = gl.maximum(gl.minimum(tile, count - 1), 0)
    if schedule.tiles is None:
        row_tiles = gl.cdiv(schedule.height, ROWS)
        group = tile // (row_tiles * schedule.column_tiles)
        m, n = tile_coordinates(tile % (row_tiles * schedule.column_tiles), row_tiles, schedule.column_tiles)
        bounds, unit = schedule.groups + 4 * group + 2 * PADDED, ROWS if PADDED else 1
        return group, m * ROWS, gl.to_tensor(schedule.height), n, gl.load(bounds) * unit, gl.load(bounds + 1) * unit
    else:
        m, n = tile_coordinates(tile, gl.maximum(count // schedule.column_tiles, 1), schedule.column_tiles)
        entry = schedule.tiles + 4 * m
        return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2), n, gl.to_tensor(0), gl.to_tensor(schedule.length)
