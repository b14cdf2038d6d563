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
from moe_gg.kernels.hopper.pipeline import emit_half, HALF, ROWS, add_bias, half_columns, halves, advance, barriers, load_box, locate, ragged, sync_threads, tile_count, view
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import cdiv, gpu, launch

BLOCK_K, STAGES, HELPERS = 64, 3, 2
CH = gl.constexpr(int(__import__("os").environ.get("CH", 4)))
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
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, _, stop = locate(schedule, tile, count)
        if source is not None:
            tokens = _tokens(source, row, end, ROWS, K)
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
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        _, row, _, n, start, stop = locate(schedule, tile, count)
        if source is not None:
            tokens = _tokens(source, start, stop, K, HALF)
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
    DEPTH: gl.constexpr = a_smem.shape[0]
    K: gl.constexpr = a_smem.shape[1 if A_TRANSPOSED else 2]
    b_smem = view(b_halves, b_halves.dtype, [DEPTH, K, 2 * HALF] if B_TRANSPOSED else [DEPTH, 2 * HALF, K], b_halves.layout)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * HALF if WARPS != 4 else HALF, 16])
    stage, phase, staging_phase, count = 0, 0, 1, tile_count(schedule)
    job = locate(schedule, gl.program_id(0), count)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        group, row, end, n, start, stop = job
        job = locate(schedule, tile + gl.num_programs(0), count)
        if row + 64 * GROUP < end:
            acc = hopper.warpgroup_mma_init(gl.zeros([64, 2 * HALF], gl.float32, MMA))
            for k in range(start, stop, K):
                mbarrier.wait(full.index(stage), phase)
                if GATHERED and FENCE:
                    hopper.fence_async_shared()
                a, b = a_smem.index(stage), b_smem.index(stage)
                a = a.slice(64 * GROUP, 64, 1).permute((1, 0)) if A_TRANSPOSED else a.slice(64 * GROUP, 64)
                acc = hopper.warpgroup_mma(a, b if B_TRANSPOSED else b.permute((1, 0)), acc, is_async=True)
                acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
                mbarrier.arrive(free.index(gl.where(stage == 0, DEPTH, stage) - 1), pred=k > start)
                stage, phase = advance(stage, phase, DEPTH)
            value = hopper.warpgroup_mma_wait(0, (acc,))
            mbarrier.arrive(free.index(gl.where(stage == 0, DEPTH, stage) - 1), pred=stop > start)
            if scale is not None:
                value *= gl.load(scale + group, stop > start, 0.0)
            if PAIRED and ACT.interleaved:
                left, right = value.reshape(64, HALF, 2).split()
            else:
                left, right = halves(value)
            if WARPS == 0:
                buffers, y, a_out = staging
                gate = add_bias(left, bias, group, n, width, 0, PAIRED, ACT).to(a_smem.dtype)
                up = add_bias(right, bias, group, n, width, 1, PAIRED, ACT).to(a_smem.dtype)
                if schedule.tiles is None:
                    row, end = row + group * end, end + group * end
                row += 64 * GROUP
                columns = half_columns(n, width, PAIRED)
                staging_phase = emit_half(y, gate, buffers[GROUP], staging_phase, row, end, columns[0])
                staging_phase = emit_half(y, up, buffers[GROUP], staging_phase, row, end, columns[1])
                if PAIRED:
                    act = epilogues.activation_value(gate.to(gl.float32), up.to(gl.float32), ACT).to(a_smem.dtype)
                    staging_phase = emit_half(a_out, act, buffers[GROUP], staging_phase, row, end, columns[0])
            else:
              staged, ready, drained = staging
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
    if WARPS == 0:
        hopper.tma.store_wait(0)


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
def _load_pairs(io, row, end, block, CHUNK: gl.constexpr, ACT: gl.constexpr):
    """A chunk of gates and of their partners, two values to an int32: a loop carries a 16-bit value in a register."""
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [gl.num_warps(), 1], [1, 0])
    rows = row + gl.arange(0, CHUNK, gl.SliceLayout(1, PAIRS))[:, None]
    columns = block * (HALF // 2) + gl.arange(0, HALF // 2, gl.SliceLayout(0, PAIRS))[None, :]
    width = io.width // 16 * 8
    offsets, gap = gate_offsets(rows, columns, width, ACT)
    pointers, mask = io.h.to(gl.pointer_type(gl.int32)) + offsets, (rows < end) & (columns < width)
    gate = gl.load(pointers, mask, 0)
    return gate, gl.load(pointers + gap, mask, 0) if ACT.gated else gate


@gluon.jit
def _unpack(pairs, like, dtype: gl.constexpr):
    if dtype == gl.bfloat16:
        low, high = (pairs << 16).to(gl.float32, bitcast=True), (pairs & -65536).to(gl.float32, bitcast=True)
    else:
        low, high = pairs.to(gl.int16).to(dtype, bitcast=True), (pairs >> 16).to(gl.int16).to(dtype, bitcast=True)
    return gl.convert_layout(gl.join(low, high).reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def _chunk_place(step, row, n, CHUNK: gl.constexpr, PAIRED: gl.constexpr):
    PER_HALF: gl.constexpr = 64 // CHUNK
    if PAIRED:
        return row + step * CHUNK, n
    else:
        return row + step // (2 * PER_HALF) * 64 + step % PER_HALF * CHUNK, 2 * n + step // PER_HALF % 2


@gluon.jit
def _finish(staging, schedule, io, EPILOGUE: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr):
    staged, ready, drained = staging
    CHUNK: gl.constexpr = (CH if io.h is not None else 8) * gl.num_warps()  # rows that fit in registers
    chunks = view(staged, staged.dtype, [256 // CHUNK, CHUNK, HALF], staged.layout)
    PER_HALF: gl.constexpr = 64 // CHUNK
    AHEAD: gl.constexpr = io.h is not None and not ACT.interleaved
    STEPS: gl.constexpr = PER_HALF if PAIRED else 2 * PER_HALF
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
        if AHEAD:
            h, p = _load_pairs(io, row, end, 2 * n, CHUNK, ACT), epilogues.load_p(row + i, end, io)
        for step in range(gl.minimum(gl.cdiv(end - row, 64), 2) * STEPS):
            part, chunk = step // STEPS, step % STEPS
            if AHEAD:
                rows, block = _chunk_place(step + 1, row, n, CHUNK, PAIRED)
                next_h = _load_pairs(io, rows, gl.minimum(end, row + ROWS), block, CHUNK, ACT)
                next_p = epilogues.load_p(rows + i, end, io)
            mbarrier.wait(ready.index(part), phases >> part & 1)
            rows, block = _chunk_place(step, row, n, CHUNK, PAIRED)
            place = group, rows + i, end, block * HALF + j, block
            value = chunks.index(2 * PER_HALF * part + chunk).load(LAYOUT).to(gl.float32)
            if AHEAD:
                EPILOGUE(value, (_unpack(h[0], value, staged.dtype), _unpack(h[1], value, staged.dtype), p), place, io, ACT)
                h, p = next_h, next_p
            elif PAIRED:
                EPILOGUE(value, chunks.index(2 * PER_HALF * part + PER_HALF + chunk).load(LAYOUT).to(gl.float32), place, io, ACT)
            else:
                EPILOGUE(value, None, place, io, ACT)
            if chunk == STEPS - 1:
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
    # A stage is full after the TMA and, when rows are gathered, the copies of all 128 loader threads.
    ring = a_smem, b_smem, barriers(DEPTH, 1 + 32 * (WARPS or 4) if GATHERED else 1), barriers(DEPTH, 2)
    if WARPS == 0:
        N: gl.constexpr = 2 if DEPTH * A[0] * A[1] > 3 * 64 * 128 else 4
        return ring, (gl.allocate_shared_memory(dtype, [N, 64, 64], _operand_layout(64)), gl.allocate_shared_memory(dtype, [N, 64, 64], _operand_layout(64)))
    else:
        staged = gl.allocate_shared_memory(dtype, [4, 64, HALF], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
        return ring, (staged, barriers(2, 1), barriers(2, 1))


@gluon.jit
def _rows_kernel(
    a, source, w, y, a_out, schedule, scale, bias, io, EPILOGUE: gl.constexpr, ACT: gl.constexpr, PAIRED: gl.constexpr,
    W_TRANSPOSED: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, WARPS: gl.constexpr,
):  # fmt: skip
    GATHERED: gl.constexpr = source is not None
    SPLIT: gl.constexpr = PAIRED and not ACT.interleaved
    NO: gl.constexpr = False
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    ring, staging = _allocate(w.dtype, (ROWS, K), (K, HALF) if W_TRANSPOSED else (HALF, K), DEPTH, GATHERED, WARPS)
    if WARPS == 0:
        gl.warp_specialize(
            [
                (_multiply, (ring, (staging, y, a_out), schedule, scale, bias, io.width, FIRST, NO, W_TRANSPOSED, GATHERED, PAIRED, ACT, WARPS)),
                (_multiply, (ring, (staging, y, a_out), schedule, scale, bias, io.width, SECOND, NO, W_TRANSPOSED, GATHERED, PAIRED, ACT, WARPS)),
                (_load_rows, (a, source, w, ring, schedule, io.width, SPLIT, W_TRANSPOSED)),
            ],
            [4, 4 if GATHERED else 1],
            [216, 72],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, staging, schedule, scale, bias, io.width, FIRST, NO, W_TRANSPOSED, GATHERED, PAIRED, ACT, WARPS)),
                (_multiply, (ring, staging, schedule, scale, bias, io.width, SECOND, NO, W_TRANSPOSED, GATHERED, PAIRED, ACT, WARPS)),
                (_finish, (staging, schedule, io, EPILOGUE, PAIRED, ACT)),
                (_load_rows, (a, source, w, ring, schedule, io.width, SPLIT, W_TRANSPOSED)),
            ],
            [4, WARPS, WARPS],
            [168, 168, 168] if WARPS == 2 else [160, 144, 48],
        )


@gluon.jit
def _contraction_kernel(
    dy, dy_source, x, x_source, y, schedule, scale, io, EPILOGUE: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, WARPS: gl.constexpr
):
    GATHERED: gl.constexpr = dy_source is not None or x_source is not None
    NOTHING: gl.constexpr = None
    NO: gl.constexpr = False
    YES: gl.constexpr = True
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    ring, staging = _allocate(x.dtype if x_source is None else dy.dtype, (K, ROWS), (K, HALF), DEPTH, GATHERED, WARPS)
    if WARPS == 0:
        gl.warp_specialize(
            [
                (_multiply, (ring, (staging, y, NOTHING), schedule, scale, NOTHING, 0, FIRST, YES, YES, GATHERED, NO, NOTHING, WARPS)),
                (_multiply, (ring, (staging, y, NOTHING), schedule, scale, NOTHING, 0, SECOND, YES, YES, GATHERED, NO, NOTHING, WARPS)),
                (_load_contraction, (dy, dy_source, x, x_source, ring, schedule)),
            ],
            [4, 4 if GATHERED else 1],
            [216, 72],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, staging, schedule, scale, NOTHING, 0, FIRST, YES, YES, GATHERED, NO, NOTHING, WARPS)),
                (_multiply, (ring, staging, schedule, scale, NOTHING, 0, SECOND, YES, YES, GATHERED, NO, NOTHING, WARPS)),
                (_finish, (staging, schedule, io, EPILOGUE, NO, NOTHING)),
                (_load_contraction, (dy, dy_source, x, x_source, ring, schedule)),
            ],
            [4, WARPS, WARPS],
            [168, 168, 168] if WARPS == 2 else [160, 144, 48],
        )


def _is_transposed(w: Tensor) -> bool:
    return w.ndim == 3 and w.stride(2) != 1


def accepts(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> bool:
    """Triton sees that a width is aligned only from 16 elements on, and cp.async needs it to."""
    if a.dtype != out_dtype or a.element_size() != 2:
        return False
    if b.ndim == 3 and b.shape[1] % 16:
        return False
    b = b.mT if _is_transposed(b) else b
    return all(pipeline.fits_tma(t) and t.shape[-1] % 16 == 0 and t.stride(-2) % 16 == 0 for t in (a, b))


def backward_columns(a: Tensor, width: int) -> int:
    return HALF.value


def _launch(kernel: Any, device: torch.device, most_tiles: int, *args: Any) -> None:
    launch(kernel, (min(gpu(device).sms, most_tiles),), device, *args, BLOCK_K, STAGES, HELPERS, num_warps=4, maxnreg=168 if HELPERS != 4 else 128)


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
        *[None if t is None or HELPERS else pipeline.describe_ragged(t, 64, 64) for t in (io.y, io.a)],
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
    _launch(_contraction_kernel, dw.device, schedule.length, *operands, None if HELPERS else pipeline.describe_ragged(dw.view(-1, dw.shape[2]), 64, 64), schedule, scale, io, epilogues.store)
