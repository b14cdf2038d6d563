"""The two grouped main loops for 16-bit operands on Hopper, with the interface of `kernels/main_loops.py`.

A persistent block works on 128x256 tiles, with its warps in three roles. Loaders fill a ring of stages by TMA or,
to gather rows, by cp.async. Two warp groups multiply, 64 rows each, and leave the result in shared memory.
Finishers run the epilogue from there (`finish.py`), while the others are already on the next tile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.kernels import epilogues
from moe_gg.kernels.epilogues import Buffers, Epilogue
from moe_gg.kernels.hopper import pipeline
from moe_gg.kernels.hopper.finish import finish
from moe_gg.kernels.hopper.pipeline import (
    FIRST, SECOND, HALF, ROWS, SMEM_16BIT, add_bias, advance, barriers, copy_in, half_columns, halves, load_box, locate, pass_by, ragged,
    sync_threads, tile_count, view,
)  # fmt: skip
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import cdiv, gpu, launch

_K = gl.constexpr(64)
_STAGES = gl.constexpr(3)  # 48 KiB each, beside 64 KiB for the finished tile
BACKWARD_WARPS = 2


class Source(NamedTuple):
    """Rows to gather, where an operand has no TMA descriptor."""

    data: Tensor
    stride: int
    width: int
    tokens: Tensor


@gluon.constexpr_function
def _copy_layout(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _tokens(source, first, end, COUNT: gl.constexpr):
    rows = first + gl.arange(0, COUNT, gl.SliceLayout(1, _copy_layout(gl.num_warps())))
    return gl.load(source.tokens + rows, rows < end, -1)


@gluon.jit
def _gather(source, tokens, column, smem):
    """Hopper's TMA cannot gather. What is masked is filled with zeros."""
    columns = column + gl.arange(0, smem.shape[1], gl.SliceLayout(0, _copy_layout(gl.num_warps())))[None, :]
    pointers = source.data + tokens[:, None].to(gl.int64) * source.stride + columns
    copy_in(smem, pointers, (tokens[:, None] >= 0) & (columns < source.width))


@gluon.jit
def _load_rows(a, source, w, ring, schedule, width, APART: gl.constexpr):
    a_smem, w_smem, full, free = ring
    stage, phase, count = 0, 1, tile_count(schedule)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, _, stop = locate(schedule, tile, count)
        if source is not None:
            tokens = _tokens(source, row, end, ROWS)
        columns = half_columns(n, width, APART)
        for k in range(0, stop, _K):
            landed = full.index(stage)
            mbarrier.wait(free.index(stage), phase)
            mbarrier.expect(landed, 2 * _K * (2 * HALF + (ROWS if source is None else 0)))
            for half in gl.static_range(2):
                at = (group, k, columns[half]) if w_smem.shape[1] == _K else (group, columns[half], k)
                load_box(w, at, landed, w_smem.index(2 * stage + half))
            if source is None:
                load_box(a, (row, k), landed, a_smem.index(stage))
            else:
                _gather(source, tokens, k, a_smem.index(stage))
                async_copy.mbarrier_arrive(landed, increment_count=False)
            stage, phase = advance(stage, phase, _STAGES)


@gluon.jit
def _load_contraction(dy, x, source, ring, schedule):
    """`source` stands in for whichever of `dy` and `x` is None."""
    dy_smem, x_smem, full, free = ring
    stage, phase, count = 0, 1, tile_count(schedule)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        _, row, _, n, start, stop = locate(schedule, tile, count)
        if source is not None:
            tokens = _tokens(source, start, stop, _K)
        for k in range(start, stop, _K):
            if source is not None:
                next_tokens = _tokens(source, k + _K, stop, _K)
            landed = full.index(stage)
            mbarrier.wait(free.index(stage), phase)
            mbarrier.expect(landed, 2 * _K * ((0 if dy is None else ROWS) + (0 if x is None else 2 * HALF)))
            if dy is not None:
                load_box(dy, ragged(k, stop, row), landed, dy_smem.index(stage))
            for half in gl.static_range(2):
                if x is not None:
                    load_box(x, ragged(k, stop, (2 * n + half) * HALF), landed, x_smem.index(2 * stage + half))
                else:
                    _gather(source, tokens, (2 * n + half) * HALF, x_smem.index(2 * stage + half))
            if dy is None:
                _gather(source, tokens, row, dy_smem.index(stage))
            if source is not None:
                async_copy.mbarrier_arrive(landed, increment_count=False)
                tokens = next_tokens
            stage, phase = advance(stage, phase, _STAGES)


@gluon.jit
def _release(free, stage, pred):
    """The stage before this one. Triton 3.6 does not see that a loop changes a plain copy of `stage`."""
    mbarrier.arrive(free.index(gl.where(stage == 0, _STAGES, stage) - 1), pred=pred)


@gluon.jit
def _contract(ring, stage, phase, start, stop, GROUP: gl.constexpr, GATHERED: gl.constexpr, N: gl.constexpr):
    """A warp group's 64 rows of one tile, by instructions N wide. A stage is transposed if its rows run along K."""
    a_smem, b_halves, full, free = ring
    B_TRANSPOSED: gl.constexpr = b_halves.shape[1] == _K
    b_smem = view(b_halves, b_halves.dtype, [_STAGES, _K, 256] if B_TRANSPOSED else [_STAGES, 256, _K], SMEM_16BIT)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    acc = hopper.warpgroup_mma_init(gl.zeros([64, 2 * HALF], gl.float32, MMA))
    for k in range(start, stop, _K):
        mbarrier.wait(full.index(stage), phase)
        if GATHERED:
            hopper.fence_async_shared()
        a, b = a_smem.index(stage), b_smem.index(stage)
        a = a.slice(64 * GROUP, 64, 1).permute((1, 0)) if a.shape[0] == _K else a.slice(64 * GROUP, 64)
        acc = hopper.warpgroup_mma(a, b if B_TRANSPOSED else b.permute((1, 0)), acc, is_async=True)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
        _release(free, stage, k > start)
        stage, phase = advance(stage, phase, _STAGES)
    value = hopper.warpgroup_mma_wait(0, (acc,))
    _release(free, stage, stop > start)
    return value, stage, phase


@gluon.jit
def _multiply(
    ring, staging, schedule, scale, bias, width, GROUP: gl.constexpr, GATHERED: gl.constexpr, N: gl.constexpr,
    PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    staged, ready, drained = staging
    stage, phase, drained_phase, count = 0, 0, 1, tile_count(schedule)
    job = locate(schedule, gl.program_id(0), count)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, start, stop = job
        job = locate(schedule, tile + gl.num_programs(0), count)
        if row + 64 * GROUP < end:
            value, stage, phase = _contract(ring, stage, phase, start, stop, GROUP, GATHERED, N)
            if scale is not None:
                value *= gl.load(scale + group, stop > start, 0.0)
            if PAIRED and ACT.interleaved:
                left, right = value.reshape(64, HALF, 2).split()
            else:
                left, right = halves(value)
            mbarrier.wait(drained.index(GROUP), drained_phase)
            staged.index(2 * GROUP).store(add_bias(left, bias, group, n, width, 0, PAIRED, ACT).to(staged.dtype))
            staged.index(2 * GROUP + 1).store(add_bias(right, bias, group, n, width, 1, PAIRED, ACT).to(staged.dtype))
            sync_threads()
            mbarrier.arrive(ready.index(GROUP))
            drained_phase ^= 1
        else:
            stage, phase = pass_by(ring[2], ring[3], stage, phase, gl.cdiv(stop - start, _K))


@gluon.jit
def _allocate(dtype: gl.constexpr, A_ROWS: gl.constexpr, B_ROWS: gl.constexpr, COPIERS: gl.constexpr):
    """A stage is full after the TMA and the copies of each of COPIERS threads."""
    a_smem = gl.allocate_shared_memory(dtype, [_STAGES, A_ROWS, ROWS * _K // A_ROWS], SMEM_16BIT)
    b_smem = gl.allocate_shared_memory(dtype, [2 * _STAGES, B_ROWS, HALF * _K // B_ROWS], SMEM_16BIT)
    staged = gl.allocate_shared_memory(dtype, [4, 64, HALF], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    ring = a_smem, b_smem, barriers(_STAGES, 1 + COPIERS), barriers(_STAGES, 2)
    return ring, (staged, barriers(2, 1), barriers(2, 1))


@gluon.jit
def _rows_kernel(
    a, source, w, schedule, scale, bias, io, EPILOGUE: gl.constexpr, ACT: gl.constexpr, PAIRED: gl.constexpr,
    WARPS: gl.constexpr,
):  # fmt: skip
    GATHERED: gl.constexpr = source is not None
    APART: gl.constexpr = PAIRED and not ACT.interleaved
    N: gl.constexpr = 256 if WARPS == 2 else 128  # ptxas refuses the wide instruction to a block of 16 warps
    ring, staging = _allocate(w.dtype, ROWS, w.block_type.shape[1], 32 * WARPS if GATHERED else 0)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, schedule, scale, bias, io.width, FIRST, GATHERED, N, PAIRED, ACT)),
            (_multiply, (ring, staging, schedule, scale, bias, io.width, SECOND, GATHERED, N, PAIRED, ACT)),
            (finish, (staging, schedule, io, EPILOGUE, PAIRED, ACT)),
            (_load_rows, (a, source, w, ring, schedule, io.width, APART)),
        ],
        [4, WARPS, WARPS],
        [168, 168, 168] if WARPS == 2 else [160, 144, 48],
    )


@gluon.jit
def _contraction_kernel(dy, x, source, schedule, scale, io, EPILOGUE: gl.constexpr):
    GATHERED: gl.constexpr = source is not None
    ring, staging = _allocate(dy.dtype if x is None else x.dtype, _K, _K, 64 if GATHERED else 0)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, schedule, scale, None, 0, FIRST, GATHERED, 256, False, None)),
            (_multiply, (ring, staging, schedule, scale, None, 0, SECOND, GATHERED, 256, False, None)),
            (finish, (staging, schedule, io, EPILOGUE, False, None)),
            (_load_contraction, (dy, x, source, ring, schedule)),
        ],
        [4, 2, 2],
        [168, 168, 168],
    )


def _is_transposed(w: Tensor) -> bool:
    return w.ndim == 3 and w.stride(2) != 1


def accepts(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> bool:
    """Triton sees that a width is aligned only from 16 elements on, and cp.async needs it to."""
    if a.dtype != out_dtype or a.element_size() != 2 or (b.ndim == 3 and b.shape[1] % 16):
        return False
    b = b.mT if _is_transposed(b) else b
    return all(pipeline.fits_tma(t) and t.shape[-1] % 16 == 0 and t.stride(-2) % 16 == 0 for t in (a, b))


def backward_columns(a: Tensor, width: int) -> int:
    return HALF.value


def _launch(kernel: Any, device: torch.device, most_tiles: int, warps: int, *args: Any) -> None:
    grid = (min(gpu(device).sms, most_tiles),)
    launch(kernel, grid, device, *args, num_warps=4, maxnreg=168 if warps == 2 else 128)


def _source(t: Tensor, tokens: Tensor | None) -> Source | None:
    return None if tokens is None else Source(t, t.stride(0), t.shape[1], tokens)


def ragged_rows(
    a: Tensor, tokens: Tensor | None, w: Tensor, scale: Tensor | None, plan: Plan, epilogue: Epilogue
) -> None:
    io = epilogue.buffers
    warps = BACKWARD_WARPS if io.h is not None else 2
    schedule = pipeline.rows_schedule(plan, cdiv(w.shape[1], 256), w.shape[2])
    _launch(
        _rows_kernel, a.device, plan.tiles.shape[0] * schedule.column_tiles, warps,
        pipeline.describe(a, 128, 64) if tokens is None else None, _source(a, tokens),
        pipeline.describe(w.mT, 64, 128) if _is_transposed(w) else pipeline.describe(w, 128, 64),
        schedule, scale, io.bias, io._replace(bias=None), epilogue.function, epilogue.activation, epilogue.paired,
        warps,
    )  # fmt: skip


def ragged_contraction(
    dy: Tensor, x: Tensor, scale: Tensor | None, plan: Plan, dw: Tensor, gather: tuple[bool, bool]
) -> None:
    boxes = [None if gathered else pipeline.describe_ragged(t, 64, 128) for t, gathered in zip((dy, x), gather, strict=True)]
    source = _source(dy if gather[0] else x, plan.tokens) if any(gather) else None
    schedule = pipeline.contraction_schedule(plan, cdiv(dw.shape[2], 256), dw.shape[1])
    io = Buffers(dw.shape[2], dw)
    _launch(_contraction_kernel, dw.device, schedule.length, 2, *boxes, source, schedule, scale, io, epilogues.store)
