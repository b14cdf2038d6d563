"""The two grouped main loops for 16-bit operands on Hopper, with the interface of `kernels/main_loops.py`.

A persistent block works on 128x256 tiles, with its warps in three roles. Loaders fill a ring of stages by TMA
or, to gather rows, by cp.async. Two warp groups multiply, 64 rows each, and leave the result in shared
memory. Finishers run the epilogue from there (`finish.py`), while the others are already on the next tile.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.kernels.epilogues import Buffers, Epilogue
from moe_gg.kernels.hopper import pipeline
from moe_gg.kernels.hopper.finish import finish, finish_gradient
from moe_gg.kernels.hopper.pipeline import (
    FIRST,
    HALF,
    ROWS,
    SECOND,
    SMEM_16BIT,
    add_bias,
    advance,
    barriers,
    copy_in,
    half_columns,
    halves,
    load_box,
    pass_by,
    ragged,
    sync_threads,
    view,
)  # fmt: skip
from moe_gg.kernels.hopper.schedule import contraction_schedule, mailbox, receive, rows_schedule, run_loader
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import gpu, launch

_K = gl.constexpr(64)
_STAGES = gl.constexpr(3)  # 48 KiB each, beside 64 KiB for the finished tile
# Two warps finish a tile of the backward epilogue in the time that an H100 takes to contract about this much.
_HIDES_BACKWARD = 5120


class Source(NamedTuple):
    """Rows to gather, where an operand has no TMA descriptor."""

    data: Tensor
    stride: int
    width: int | None  # None if it is whole tiles
    tokens: Tensor


@gluon.constexpr_function
def _copy_layout(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _tokens(source, first, end, COUNT: gl.constexpr):
    """Past the end the last row repeats, since masks would triple a loader's instructions.

    Its products are dropped, or meet the zeros that TMA gives the other operand.
    """
    rows = first + gl.arange(0, COUNT, gl.SliceLayout(1, _copy_layout(gl.num_warps())))
    return gl.load(source.tokens + gl.minimum(rows, end - 1), end > 0, 0)


@gluon.jit
def _gather(source, tokens, column, smem):
    """Hopper's TMA cannot gather."""
    columns = column + gl.arange(0, smem.shape[1], gl.SliceLayout(0, _copy_layout(gl.num_warps())))[None, :]
    pointers = source.data + tokens[:, None].to(gl.int64) * source.stride + columns
    copy_in(smem, pointers, None if source.width is None else columns < source.width)


@gluon.jit
def _load_rows(job, stage, phase, a, source, w, ring, width, APART: gl.constexpr):
    group, row, end, n, _, stop = job
    a_smem, w_smem, full, free = ring
    if a is None:
        tokens = _tokens(source, row, end, ROWS)
    columns = half_columns(n, width, APART)
    for k in range(0, stop, _K):
        landed = full.index(stage)
        mbarrier.wait(free.index(stage), phase)
        mbarrier.expect(landed, 2 * _K * (2 * HALF + (0 if a is None else ROWS)))
        for half in gl.static_range(2):
            at = (group, k, columns[half]) if w_smem.shape[1] == _K else (group, columns[half], k)
            load_box(w, at, landed, w_smem.index(2 * stage + half))
        if a is not None:
            load_box(a, (row, k), landed, a_smem.index(stage))
        else:
            _gather(source, tokens, k, a_smem.index(stage))
            async_copy.mbarrier_arrive(landed, increment_count=False)
        stage, phase = advance(stage, phase, _STAGES)
    return stage, phase


@gluon.jit
def _load_contraction(job, stage, phase, a, source, b, ring):
    _, row, _, n, start, stop = job
    a_smem, b_smem, full, free = ring
    if a is None:
        tokens = _tokens(source, start, stop, _K)
    for k in range(start, stop, _K):
        if a is None:
            next_tokens = _tokens(source, k + _K, stop, _K)
        landed = full.index(stage)
        mbarrier.wait(free.index(stage), phase)
        mbarrier.expect(landed, 2 * _K * (2 * HALF + (0 if a is None else ROWS)))
        for half in gl.static_range(2):
            load_box(b, ragged(k, stop, (2 * n + half) * HALF), landed, b_smem.index(2 * stage + half))
        if a is not None:
            load_box(a, ragged(k, stop, row), landed, a_smem.index(stage))
        else:
            _gather(source, tokens, row, a_smem.index(stage))
            async_copy.mbarrier_arrive(landed, increment_count=False)
            tokens = next_tokens
        stage, phase = advance(stage, phase, _STAGES)
    return stage, phase


@gluon.jit
def _release(free, stage, pred):
    """The stage before this one. Triton 3.6 does not see that a loop changes a plain copy of `stage`."""
    mbarrier.arrive(free.index(gl.where(stage == 0, _STAGES, stage) - 1), pred=pred)


@gluon.jit
def _contract(ring, stage, phase, start, stop, GROUP: gl.constexpr, GATHERED: gl.constexpr, N: gl.constexpr):
    """A warp group's 64 rows of a tile, by instructions N wide. A stage with _K rows is transposed."""
    a_smem, b_halves, full, free = ring
    B_TRANSPOSED: gl.constexpr = b_halves.shape[1] == _K
    b_smem = view(
        b_halves, b_halves.dtype, [_STAGES, _K, 256] if B_TRANSPOSED else [_STAGES, 256, _K], SMEM_16BIT
    )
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
    ring, staging, mail, scale, bias, width, GROUP: gl.constexpr, GATHERED: gl.constexpr, N: gl.constexpr,
    PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    staged, ready, drained = staging
    stage, phase, drained_phase, turn = 0, 0, 1, 0
    group, row, end, n, start, stop = receive(mail, turn)
    while group >= 0:
        if row + 64 * GROUP < end:
            value, stage, phase = _contract(ring, stage, phase, start, stop, GROUP, GATHERED, N)
            if scale is not None:
                value *= gl.load(scale + group, stop > start, 0.0)
            mbarrier.wait(drained.index(GROUP), drained_phase)
            if staged.shape[1] == 2 * HALF:
                staged.index(GROUP).store(value.to(staged.dtype).permute(1, 0))
            else:
                INTERLEAVED: gl.constexpr = PAIRED and ACT.interleaved
                parts = value.reshape(64, HALF, 2).split() if INTERLEAVED else halves(value)
                for i in gl.static_range(2):
                    half = add_bias(parts[i], bias, group, n, width, i, PAIRED, ACT)
                    staged.index(2 * GROUP + i).store(half.to(staged.dtype))
            sync_threads()
            mbarrier.arrive(ready.index(GROUP))
            drained_phase ^= 1
        else:
            stage, phase = pass_by(ring[2], ring[3], stage, phase, gl.cdiv(stop - start, _K))
        turn += 1
        group, row, end, n, start, stop = receive(mail, turn)


@gluon.jit
def _allocate(
    dtype: gl.constexpr,
    A_ROWS: gl.constexpr,
    B_ROWS: gl.constexpr,
    COPIERS: gl.constexpr,
    TRANSPOSE: gl.constexpr,
):
    """A stage is full after the TMA and the copies of each of COPIERS threads."""
    a_smem = gl.allocate_shared_memory(dtype, [_STAGES, A_ROWS, ROWS * _K // A_ROWS], SMEM_16BIT)
    b_smem = gl.allocate_shared_memory(dtype, [2 * _STAGES, B_ROWS, HALF * _K // B_ROWS], SMEM_16BIT)
    staged = gl.allocate_shared_memory(
        dtype, [2, 2 * HALF, 64] if TRANSPOSE else [4, 64, HALF], gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    )
    ring = a_smem, b_smem, barriers(_STAGES, 1 + COPIERS), barriers(_STAGES, 2)
    return ring, (staged, barriers(2, 1), barriers(2, 1)), mailbox(3)


@gluon.jit
def _rows_kernel(
    a, source, w, schedule, scale, bias, io, EPILOGUE: gl.constexpr, ACT: gl.constexpr, PAIRED: gl.constexpr,
    WARPS: gl.constexpr,
):  # fmt: skip
    GATHERED: gl.constexpr = a is None
    APART: gl.constexpr = PAIRED and not ACT.interleaved
    N: gl.constexpr = 256 if WARPS == 2 else 128  # ptxas refuses the wide instruction to a block of 16 warps
    ring, staging, mail = _allocate(
        w.dtype, ROWS, w.block_type.shape[1], 32 * WARPS if GATHERED else 0, False
    )
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, mail, scale, bias, io.width, FIRST, GATHERED, N, PAIRED, ACT)),
            (_multiply, (ring, staging, mail, scale, bias, io.width, SECOND, GATHERED, N, PAIRED, ACT)),
            (finish, (staging, mail, io, EPILOGUE, PAIRED, ACT)),
            (
                run_loader,
                (schedule, mail, gl.constexpr(_load_rows), (a, source, w, ring, io.width, APART), False),
            ),
        ],
        [4, WARPS, WARPS],
        [168, 168, 168] if WARPS == 2 else [160, 144, 48],
    )


@gluon.jit
def _contraction_kernel(a, source, b, schedule, scale, io, height, TRANSPOSE: gl.constexpr):
    GATHERED: gl.constexpr = a is None
    ring, staging, mail = _allocate(b.dtype, _K, _K, 64 if GATHERED else 0, TRANSPOSE)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, mail, scale, None, 0, FIRST, GATHERED, 256, False, None)),
            (_multiply, (ring, staging, mail, scale, None, 0, SECOND, GATHERED, 256, False, None)),
            (finish_gradient, (staging, mail, io, height, TRANSPOSE)),
            (run_loader, (schedule, mail, gl.constexpr(_load_contraction), (a, source, b, ring), False)),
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
    aligned = math.gcd(a.shape[1], a.stride(0), b.shape[-1], b.stride(-2)) % 16 == 0
    return aligned and pipeline.fits_tma(a) and pipeline.fits_tma(b)


def backward_columns(a: Tensor, width: int) -> int:
    return HALF.value


def _launch(kernel: Any, device: torch.device, most_tiles: int, warps: int, *args: Any) -> None:
    grid = (min(gpu(device).sms, most_tiles),)
    launch(kernel, grid, device, *args, num_warps=4, maxnreg=168 if warps == 2 else 128)


def _source(t: Tensor, tokens: Tensor | None) -> Source | None:
    return (
        None if tokens is None else Source(t, t.stride(0), t.shape[1] if t.shape[1] % 256 else None, tokens)
    )


def ragged_rows(
    a: Tensor, tokens: Tensor | None, w: Tensor, scale: Tensor | None, plan: Plan, epilogue: Epilogue
) -> None:
    io = epilogue.buffers
    warps = 4 if io.h is not None and w.shape[2] < _HIDES_BACKWARD else 2
    schedule, tiles = rows_schedule(plan, w.shape[1], w.shape[2])
    _launch(
        _rows_kernel, a.device, tiles, warps,
        pipeline.describe(a, 128, 64) if tokens is None else None, _source(a, tokens),
        pipeline.describe(w.mT, 64, 128) if _is_transposed(w) else pipeline.describe(w, 128, 64),
        schedule, scale, io.bias, io._replace(bias=None), epilogue.function, epilogue.activation,
        epilogue.paired, warps,
    )  # fmt: skip


def ragged_contraction(
    dy: Tensor, x: Tensor, scale: Tensor | None, plan: Plan, dw: Tensor, gather: tuple[bool, bool]
) -> None:
    # cp.async competes with the tensor cores for shared memory, so gathered rows take the tile's short side.
    a, b = (x, dy) if gather[1] else (dy, x)
    source = _source(a, plan.tokens if any(gather) else None)
    schedule, tiles = contraction_schedule(plan, a.shape[1], b.shape[1])
    _launch(
        _contraction_kernel, dw.device, tiles, 2,
        pipeline.describe_ragged(a, 64, 128) if source is None else None, source,
        pipeline.describe_ragged(b, 64, 128), schedule, scale, Buffers(dw.shape[2], dw), dw.shape[1],
        gather[1],
    )  # fmt: skip
