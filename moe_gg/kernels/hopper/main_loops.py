"""The two grouped main loops for 16-bit operands on Hopper, with the interface of `kernels/main_loops.py`.

A persistent block works on 128x256 tiles with four warp groups. One loads, by TMA or, to gather rows, by cp.async.
Two multiply, 64 rows each, and leave the result in shared memory. The last runs the epilogue from there, while
the others are already on the next tile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.kernels import epilogues
from moe_gg.kernels.epilogues import Buffers, Epilogue, gate_offsets
from moe_gg.kernels.hopper import pipeline
from moe_gg.kernels.hopper.pipeline import HALF, ROWS, add_bias, half_columns, halves, advance, barriers, load_box, locate, ragged, sync_threads, tile_count, view
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import cdiv, gpu, launch

BLOCK_K, STAGES, HELPERS = 64, 3, 2
FENCE = gl.constexpr(__import__("os").environ.get("FENCE") != "0")


class Source(NamedTuple):
    """Rows to gather, where an operand has no TMA descriptor."""

    data: Tensor
    stride: int
    width: int
    tokens: Tensor


@gluon.constexpr_function
def _copy_layout(columns, warps):
    lanes = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _tokens(source, first, end, COUNT: gl.constexpr, COLUMNS: gl.constexpr):
    rows = first + gl.arange(0, COUNT, gl.SliceLayout(1, _copy_layout(COLUMNS, gl.num_warps())))
    return gl.load(source.tokens + rows, rows < end, -1)


@gluon.jit
def _gather(source, tokens, column, smem):
    """Hopper's TMA cannot gather. What is masked is filled with zeros."""
    columns = column + gl.arange(0, smem.shape[1], gl.SliceLayout(0, _copy_layout(smem.shape[1], gl.num_warps())))[None, :]
    pointers = source.data + tokens[:, None].to(gl.int64) * source.stride + columns
    async_copy.async_copy_global_to_shared(smem, pointers, (tokens[:, None] >= 0) & (columns < source.width))


@gluon.jit
def _load_rows(a, source, w, ring, schedule, width, SPLIT: gl.constexpr, W_TRANSPOSED: gl.constexpr):
    a_smem, w_smem, full, free = ring
    K: gl.constexpr = a_smem.shape[2]
    stage, phase, count = 0, 1, tile_count(schedule)
    job = locate(schedule, gl.program_id(0), count)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, _, stop = job
        if source is not None:
            tokens = _tokens(source, row, end, ROWS, K)
        job = locate(schedule, tile + gl.num_programs(0), count)
        columns = half_columns(n, width, SPLIT)
        for k in range(0, stop, K):
            landed = full.index(stage)
            mbarrier.wait(free.index(stage), phase)
            mbarrier.expect(landed, 2 * K * (2 * HALF + (ROWS if source is None else 0)))
            for half in gl.static_range(2):
                at = (group, k, columns[half]) if W_TRANSPOSED else (group, columns[half], k)
                load_box(w, at, landed, w_smem.index(2 * stage + half))
            if source is None:
                load_box(a, (row, k), landed, a_smem.index(stage))
            else:
                _gather(source, tokens, k, a_smem.index(stage))
                async_copy.mbarrier_arrive(landed, increment_count=False)
            stage, phase = advance(stage, phase, a_smem.shape[0])


@gluon.jit
def _load_contraction(dy, dy_source, x, x_source, ring, schedule):
    dy_smem, x_smem, full, free = ring
    K: gl.constexpr = dy_smem.shape[1]
    source = dy_source if dy_source is not None else x_source
    stage, phase, count = 0, 1, tile_count(schedule)
    job = locate(schedule, gl.program_id(0), count)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        _, row, _, n, start, stop = job
        if source is not None:
            tokens = _tokens(source, start, stop, K, HALF)
        job = locate(schedule, tile + gl.num_programs(0), count)
        for k in range(start, stop, K):
            if source is not None:
                later_tokens = _tokens(source, k + K, stop, K, HALF)
            landed = full.index(stage)
            mbarrier.wait(free.index(stage), phase)
            mbarrier.expect(landed, 2 * K * ((ROWS if dy_source is None else 0) + (2 * HALF if x_source is None else 0)))
            if dy_source is None:
                load_box(dy, ragged(k, stop, row), landed, dy_smem.index(stage))
            for half in gl.static_range(2):
                if x_source is None:
                    load_box(x, ragged(k, stop, (2 * n + half) * HALF), landed, x_smem.index(2 * stage + half))
                else:
                    _gather(source, tokens, (2 * n + half) * HALF, x_smem.index(2 * stage + half))
            if dy_source is not None:
                _gather(source, tokens, row, dy_smem.index(stage))
            if source is not None:
                async_copy.mbarrier_arrive(landed, increment_count=False)
                tokens = later_tokens
            stage, phase = advance(stage, phase, dy_smem.shape[0])


@gluon.jit
def _multiply(
    ring, staging, schedule, scale, bias, width, GROUP: gl.constexpr, A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr, GATHERED: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr, WARPS: gl.constexpr,
):  # fmt: skip
    a_smem, b_halves, full, free = ring
    staged, ready, drained = staging
    DEPTH: gl.constexpr = a_smem.shape[0]
    K: gl.constexpr = a_smem.shape[1 if A_TRANSPOSED else 2]
    b_smem = view(b_halves, b_halves.dtype, [DEPTH, K, 2 * HALF] if B_TRANSPOSED else [DEPTH, 2 * HALF, K], b_halves.layout)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * HALF if WARPS == 2 else HALF, 16])
    stage, phase, staging_phase, count = 0, 0, 1, tile_count(schedule)
    job = locate(schedule, gl.program_id(0), count)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, start, stop = job
        job = locate(schedule, tile + gl.num_programs(0), count)
        if row + 64 * GROUP < end:
            acc = hopper.warpgroup_mma_init(gl.zeros([64, 2 * HALF], gl.float32, MMA))
            previous = stage
            for k in range(start, stop, K):
                mbarrier.wait(full.index(stage), phase)
                if GATHERED and FENCE:
                    hopper.fence_async_shared()
                a, b = a_smem.index(stage), b_smem.index(stage)
                a = a.slice(64 * GROUP, 64, 1).permute((1, 0)) if A_TRANSPOSED else a.slice(64 * GROUP, 64)
                acc = hopper.warpgroup_mma(a, b if B_TRANSPOSED else b.permute((1, 0)), acc, is_async=True)
                acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
                mbarrier.arrive(free.index(previous), pred=k > start)
                previous = stage
                stage, phase = advance(stage, phase, DEPTH)
            value = hopper.warpgroup_mma_wait(0, (acc,))
            mbarrier.arrive(free.index(previous), pred=stop > start)
            if scale is not None:
                value *= gl.load(scale + group, stop > start, 0.0)
            if PAIRED and ACT.interleaved:
                left, right = value.reshape(64, HALF, 2).split()
            else:
                left, right = halves(value)
            mbarrier.wait(drained.index(GROUP), staging_phase)
            staged.index(2 * GROUP).store(add_bias(left, bias, group, n, width, 0, PAIRED, ACT).to(staged.dtype))
            staged.index(2 * GROUP + 1).store(add_bias(right, bias, group, n, width, 1, PAIRED, ACT).to(staged.dtype))
            sync_threads()
            mbarrier.arrive(ready.index(GROUP))
            staging_phase ^= 1
        else:  # no rows: leave the tensor cores to the other group
            for _ in range(start, stop, K):
                mbarrier.wait(full.index(stage), phase)
                mbarrier.arrive(free.index(stage))
                stage, phase = advance(stage, phase, DEPTH)


@gluon.jit
def _prefetch_h(io, row, end, n, ACT: gl.constexpr):
    """The epilogue has too few loads in flight to wait for DRAM, so its tile of h goes to L2 first."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [gl.num_warps(), 1], [1, 0])
    rows = gl.minimum(row + gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), end - 1)
    columns = gl.minimum(2 * n * HALF + 64 * gl.arange(0, 4, gl.SliceLayout(0, LINES)), io.width - 1)
    offsets, gap = gate_offsets(rows[:, None], columns[None, :], io.width, ACT)
    for part in gl.static_range(1 + ACT.gated):
        pointers = io.h + offsets + part * gap
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def _finish(staging, schedule, io, EPILOGUE: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr):
    staged, ready, drained = staging
    CHUNK: gl.constexpr = 8 * gl.num_warps()  # rows that fit in registers
    chunks = view(staged, staged.dtype, [256 // CHUNK, CHUNK, HALF], staged.layout)
    PER_HALF: gl.constexpr = 64 // CHUNK
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    i = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))
    j = gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))
    phases, count = 0, tile_count(schedule)
    job = locate(schedule, gl.program_id(0), count)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, _, _ = job
        job = locate(schedule, tile + gl.num_programs(0), count)
        if schedule.tiles is None:  # the groups' results lie one below the other
            row, end = row + group * end, end + group * end
        if io.h is not None:
            _prefetch_h(io, row, end, n, ACT)
        for part in range(gl.minimum(gl.cdiv(end - row, 64), 2)):
            mbarrier.wait(ready.index(part), phases >> part & 1)
            for chunk in range(PER_HALF if PAIRED else 2 * PER_HALF):
                rows = row + 64 * part + chunk % PER_HALF * CHUNK + i
                block = n if PAIRED else 2 * n + chunk // PER_HALF
                value = chunks.index(2 * PER_HALF * part + chunk).load(LAYOUT).to(gl.float32)
                up = chunks.index(2 * PER_HALF * part + PER_HALF + chunk).load(LAYOUT).to(gl.float32) if PAIRED else None
                EPILOGUE(value, up, (group, rows, end, block * HALF + j, block), io, ACT)
            sync_threads()
            mbarrier.arrive(drained.index(part))
            phases ^= 1 << part


@gluon.constexpr_function
def _operand_layout(columns):
    return gl.NVMMASharedLayout(min(128, 2 * columns), 16, 2)


@gluon.jit
def _allocate(dtype: gl.constexpr, A: gl.constexpr, B: gl.constexpr, DEPTH: gl.constexpr, GATHERED: gl.constexpr, WARPS: gl.constexpr):
    a_smem = gl.allocate_shared_memory(dtype, [DEPTH, A[0], A[1]], _operand_layout(A[1]))
    b_smem = gl.allocate_shared_memory(dtype, [2 * DEPTH, B[0], B[1]], _operand_layout(B[1]))
    staged = gl.allocate_shared_memory(dtype, [4, 64, HALF], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    # A stage is full after the TMA and, when rows are gathered, the copies of all 128 loader threads.
    ring = a_smem, b_smem, barriers(DEPTH, 1 + 32 * WARPS if GATHERED else 1), barriers(DEPTH, 2)
    return ring, (staged, barriers(2, 1), barriers(2, 1))


@gluon.jit
def _rows_kernel(
    a, source, w, schedule, scale, bias, io, EPILOGUE: gl.constexpr, ACT: gl.constexpr, PAIRED: gl.constexpr,
    W_TRANSPOSED: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, WARPS: gl.constexpr,
):  # fmt: skip
    GATHERED: gl.constexpr = source is not None
    SPLIT: gl.constexpr = PAIRED and not ACT.interleaved
    NO: gl.constexpr = False
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    ring, staging = _allocate(w.dtype, (ROWS, K), (K, HALF) if W_TRANSPOSED else (HALF, K), DEPTH, GATHERED, WARPS)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, schedule, scale, bias, io.width, FIRST, NO, W_TRANSPOSED, GATHERED, PAIRED, ACT, WARPS)),
            (_multiply, (ring, staging, schedule, scale, bias, io.width, SECOND, NO, W_TRANSPOSED, GATHERED, PAIRED, ACT, WARPS)),
            (_finish, (staging, schedule, io, EPILOGUE, PAIRED, ACT)),
            (_load_rows, (a, source, w, ring, schedule, io.width, SPLIT, W_TRANSPOSED)),
        ],
        [4, WARPS, WARPS],
        [168, 168, 168] if WARPS == 2 else [160, 136, 56],
    )


@gluon.jit
def _contraction_kernel(
    dy, dy_source, x, x_source, schedule, scale, io, EPILOGUE: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, WARPS: gl.constexpr
):
    GATHERED: gl.constexpr = dy_source is not None or x_source is not None
    NOTHING: gl.constexpr = None
    NO: gl.constexpr = False
    YES: gl.constexpr = True
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    ring, staging = _allocate(x.dtype if x_source is None else dy.dtype, (K, ROWS), (K, HALF), DEPTH, GATHERED, WARPS)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, schedule, scale, NOTHING, 0, FIRST, YES, YES, GATHERED, NO, NOTHING, WARPS)),
            (_multiply, (ring, staging, schedule, scale, NOTHING, 0, SECOND, YES, YES, GATHERED, NO, NOTHING, WARPS)),
            (_finish, (staging, schedule, io, EPILOGUE, NO, NOTHING)),
            (_load_contraction, (dy, dy_source, x, x_source, ring, schedule)),
        ],
        [4, WARPS, WARPS],
        [168, 168, 168] if WARPS == 2 else [160, 136, 56],
    )


def _is_transposed(w: Tensor) -> bool:
    return w.ndim == 3 and w.stride(2) != 1


def accepts(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> bool:
    """Triton sees that a width is aligned only from 16 elements on, and cp.async needs it to."""
    if a.dtype != out_dtype or a.element_size() != 2:
        return False
    b = b.mT if _is_transposed(b) else b
    return all(pipeline.fits_tma(t) and t.shape[-1] % 16 == 0 and t.stride(-2) % 16 == 0 for t in (a, b))


def backward_columns(a: Tensor, width: int) -> int:
    return HALF.value


def _launch(kernel: Any, device: torch.device, most_tiles: int, *args: Any) -> None:
    launch(kernel, (min(gpu(device).sms, most_tiles),), device, *args, BLOCK_K, STAGES, HELPERS, num_warps=4, maxnreg=168 if HELPERS == 2 else 128)


def _source(t: Tensor, tokens: Tensor | None) -> Source | None:
    return None if tokens is None else Source(t, t.stride(0), t.shape[1], tokens)


def ragged_rows(
    a: Tensor, tokens: Tensor | None, w: Tensor, scale: Tensor | None, plan: Plan, epilogue: Epilogue
) -> None:
    io, transposed = epilogue.buffers, _is_transposed(w)
    schedule = pipeline.rows_schedule(plan, cdiv(w.shape[1], 256), w.shape[2])
    _launch(
        _rows_kernel, a.device, len(plan.tiles) * schedule.column_tiles,
        pipeline.describe(a, 128, BLOCK_K) if tokens is None else None, _source(a, tokens),
        pipeline.describe(w.mT, BLOCK_K, 128) if transposed else pipeline.describe(w, 128, BLOCK_K),
        schedule, scale, io.bias, io._replace(bias=None), epilogue.function, epilogue.activation, epilogue.paired, transposed,
    )  # fmt: skip


def ragged_contraction(
    dy: Tensor, x: Tensor, scale: Tensor | None, plan: Plan, dw: Tensor, gather: tuple[bool, bool] = (False, False)
) -> None:
    operands: list[Any] = []
    for t, gathered in zip((dy, x), gather, strict=True):
        operands += [None, _source(t, plan.tokens)] if gathered else [pipeline.describe_ragged(t, BLOCK_K, 128), None]
    schedule = pipeline.contraction_schedule(plan, cdiv(dw.shape[2], 256), dw.shape[1])
    io = Buffers(dw.shape[2], dw)
    _launch(_contraction_kernel, dw.device, schedule.length, *operands, schedule, scale, io, epilogues.store)
