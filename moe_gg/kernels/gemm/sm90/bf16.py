"""`gemm` and `wgrad` for 16-bit operands on Hopper, with the interface of `gemm/portable.py`.

A persistent block works on 128x256 tiles, with its warps in three roles. Loaders fill a ring of stages by TMA
or, to gather rows, by cp.async. Two warp groups multiply, 64 rows each, and leave the result in shared
memory. Finishers run the epilogue from there (`bf16_epilogue.py`), while the others are already on the next
tile; they also keep the schedule. A weight's gradient has no epilogue, and leaves by TMA (`outbox.py`).
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.formats import is_transposed
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.epilogue.tiles import tile_work
from moe_gg.kernels.gemm.operands import Operand, group_factors
from moe_gg.kernels.gemm.sm90 import multicast, outbox, pipeline, update
from moe_gg.kernels.gemm.sm90.bf16_epilogue import finish, finishing_warps, new_staging
from moe_gg.kernels.gemm.sm90.gather import copy_layout, gather, source_of
from moe_gg.kernels.gemm.sm90.multicast import Ring
from moe_gg.kernels.gemm.sm90.pipeline import FIRST, HALF, ROWS, SECOND, SMEM_16BIT, STAGES
from moe_gg.kernels.gemm.sm90.schedule import (
    first_tokens,
    follow,
    gemm_schedule,
    mailbox,
    receive,
    run_scheduler,
    wgrad_schedule,
)
from moe_gg.kernels.language import product_at
from moe_gg.kernels.plan import Plan
from moe_gg.runtime.launch import power_of_two
from moe_gg.runtime.target import Target

_K = gl.constexpr(64)


@gluon.jit
def _box(b, job, k, column):
    """Returns the TMA coordinates of a step's part of b: grouped rows, transposed weights, or weights."""
    if len(b.block_type.shape) == 4:
        return pipeline.ragged(k, job.stop, column)
    elif b.block_type.shape[1] == _K:
        return job.group, k, column
    else:
        return job.group, column, k


@gluon.jit
def _load(ring, mail, pair, a, source, b, u, u_b, width, MORE: gl.constexpr, APART: gl.constexpr):
    """Runs the loader warps. Past a group's end real rows repeat, as masks would triple the instructions.

    The results of those rows are dropped, or the rows meet the zeros that TMA gives the other operand.
    """
    RAGGED: gl.constexpr = len(b.block_type.shape) == 4
    KERNEL: gl.constexpr = "_wgrad_kernel" if RAGGED else "_gemm_kernel"
    TOKENS: gl.constexpr = copy_layout(0, b.dtype, gl.num_warps())
    link, stage, phase, turn = multicast.meet(pair), 0, 1, 0
    job = receive(mail, turn)
    while job.group >= 0:
        left, right = pipeline.half_columns(job.n, width, APART)
        if a is None:
            tokens = first_tokens(mail, turn).slice(0, ring.a.shape[1]).load(TOKENS)
        for k in range(job.start, job.stop, _K):
            if a is None and RAGGED:  # asked for before this step's gather, or they would wait behind it
                i = gl.arange(0, _K, TOKENS)
                upcoming = gl.load(source.tokens + k + _K + i, i < job.stop - k - _K, job.last_token)
            landed = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), phase)
            mbarrier.expect(landed, 2 * _K * (2 * HALF + (0 if a is None else ROWS)))
            first, second = _box(b, job, k, left), _box(b, job, k, right)
            multicast.load_halves(ring, link, job.shared, stage, b, first, second, KERNEL)
            if a is not None:
                at = pipeline.ragged(k, job.stop, job.row) if RAGGED else (job.row, k)
                pipeline.load_box(a, at, landed, ring.a.index(stage))
            else:
                gather(source, tokens, job.row if RAGGED else k, ring.a.index(stage))
                async_copy.mbarrier_arrive(landed, increment_count=False)
                if RAGGED:
                    tokens = upcoming
            stage, phase = pipeline.advance(stage, phase)
        if MORE:
            stage, phase = update.load(ring, stage, phase, u, u_b, job, left, right, MORE, a is None)
        turn += 1
        job = receive(mail, turn)
    multicast.outlast(ring, link, stage, phase)


@gluon.constexpr_function
def _sums_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _contract(ring, link, stage, phase, steps, GROUP: gl.constexpr, N: gl.constexpr, COLUMNS: gl.constexpr):
    """Sums a warp group's 64 rows of a tile, by instructions N wide. A stage with _K rows is transposed.

    Only the first COLUMNS are multiplied, and the others are zero.
    Each step is awaited, to free its stage at once. The other group keeps the tensor cores busy meanwhile.
    As in Triton's own pipelines, what cp.async has written needs no proxy fence once it has landed.
    """
    B_TRANSPOSED: gl.constexpr = ring.b.shape[1] == _K
    B_SHAPE: gl.constexpr = [STAGES, _K, 256] if B_TRANSPOSED else [STAGES, 256, _K]
    b_stages = pipeline.view(ring.b, ring.b.dtype, B_SHAPE, SMEM_16BIT)
    acc = gl.zeros([64, COLUMNS], gl.float32, _sums_layout(min(N, COLUMNS)))
    pipeline.sync_threads()  # or Triton puts this barrier inside the loop
    for _ in range(steps):
        multicast.wait_full(ring, link, stage, phase)
        a, b = ring.a.index(stage), b_stages.index(stage)
        a = a.slice(64 * GROUP, 64, 1).permute((1, 0)) if a.shape[0] == _K else a.slice(64 * GROUP, 64)
        b = b.slice(0, COLUMNS, 1) if B_TRANSPOSED else b.slice(0, COLUMNS).permute((1, 0))
        pipeline.take_turn(GROUP)
        running = hopper.warpgroup_mma(a, b, acc, is_async=True)
        pipeline.pass_turn(GROUP)
        acc = hopper.warpgroup_mma_wait(0, (running,))
        multicast.release(ring, link, stage)
        stage, phase = pipeline.advance(stage, phase)
    for _ in gl.static_range(HALF // COLUMNS):
        acc = pipeline.side_by_side(acc, gl.zeros_like(acc))
    return gl.convert_layout(acc, _sums_layout(N), True), stage, phase


@gluon.jit
def _stage(staging, count, value, bias, job, width, GROUP: gl.constexpr, PAIRED: gl.constexpr, ACT):
    """Leave a warp group's part of a tile for the finishers. `count` numbers its parts."""
    staged, ready, drained = staging
    mbarrier.wait(drained.index(GROUP), count & 1 ^ 1)
    INTERLEAVED: gl.constexpr = PAIRED and ACT.interleaved
    parts = value.reshape(64, HALF, 2).split() if INTERLEAVED else pipeline.halves(value)
    for i in gl.static_range(2):
        half = pipeline.add_bias(parts[i], bias, job.group, job.n, width, i, PAIRED, ACT)
        staged.index(2 * GROUP + i).store(half.to(staged.dtype))
    pipeline.sync_threads()
    mbarrier.arrive(ready.index(GROUP))
    return count + 1


@gluon.jit
def _multiply(
    ring, staging, mail, pair, factors, u, bias, width, MORE: gl.constexpr, GROUP: gl.constexpr,
    N: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr, GRADIENT: gl.constexpr, LAST: gl.constexpr,
):  # fmt: skip
    """Runs a multiplying warp group. In wgrad, which has a GRADIENT, `staging` is the group's outbox."""
    link, stage, phase, count, turn = multicast.meet(pair), 0, 0, 0, 0
    if GROUP == SECOND:
        pipeline.pass_turn(GROUP)
    job = receive(mail, turn)
    while job.group >= 0:
        steps = gl.cdiv(job.stop - job.start, _K)
        if job.row + 64 * GROUP < job.end:
            if LAST < 2 * HALF and (2 * job.n + 1) * HALF >= width:
                value, stage, phase = _contract(ring, link, stage, phase, steps, GROUP, N, LAST)
            else:
                value, stage, phase = _contract(ring, link, stage, phase, steps, GROUP, N, 2 * HALF)
            if factors is not None:
                value *= gl.where(steps > 0, product_at(factors, job.group), 0.0)
            if MORE:
                sums, stage, phase = update.add((value,), ring, link, stage, phase, u, MORE, GROUP)
                value = sums[0]
            if GRADIENT is None:
                count = _stage(staging, count, value, bias, job, width, GROUP, PAIRED, ACT)
            else:
                count = outbox.hand_over_gradient(staging, count, pipeline.halves(value), GRADIENT)
        else:
            stage, phase = multicast.pass_by(ring, link, stage, phase, steps + MORE, GROUP, 1)
        turn += 1
        job = receive(mail, turn)
    if GROUP == FIRST:
        pipeline.take_turn(GROUP)


@gluon.jit
def _new_ring(b, pair, A_ROWS: gl.constexpr, COPIERS: gl.constexpr):
    """Allocates the stages. One is full once TMA and the cp.async of COPIERS threads have all arrived."""
    B_ROWS: gl.constexpr = b.block_type.shape[len(b.block_type.shape) - 2]
    a_stages = gl.allocate_shared_memory(b.dtype, [STAGES, A_ROWS, ROWS * _K // A_ROWS], SMEM_16BIT)
    b_stages = gl.allocate_shared_memory(b.dtype, [2 * STAGES, B_ROWS, HALF * _K // B_ROWS], SMEM_16BIT)
    full, free, spare = multicast.ring_barriers(pair, 1 + COPIERS)
    return Ring(a_stages, b_stages, full, free), spare


@gluon.jit(do_not_specialize=["pair"])
def _gemm_kernel(
    w, a, source, schedule, factors, u, u_b, MORE: gl.constexpr, bias, io, EPILOGUE: gl.constexpr,
    ACT: gl.constexpr, PAIRED: gl.constexpr, WARPS: gl.constexpr, LAST: gl.constexpr, pair,
):  # fmt: skip
    """A LoRA's update, u times u_b, takes MORE extra steps of the main loop."""
    GATHERED: gl.constexpr = a is None
    APART: gl.constexpr = PAIRED and not ACT.interleaved
    N: gl.constexpr = 256 if WARPS == 2 else 128  # ptxas refuses the wide instruction to a block of 16 warps
    ring, spare = _new_ring(w, pair, ROWS, 32 * WARPS if GATHERED else 0)
    staging, mail = new_staging(w.dtype, 1), mailbox(4, GATHERED)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, mail, pair, factors, u, bias, io.width,
                         MORE, FIRST, N, PAIRED, ACT, None, LAST)),
            (_multiply, (ring, staging, mail, pair, factors, u, bias, io.width,
                         MORE, SECOND, N, PAIRED, ACT, None, LAST)),
            (run_scheduler, (schedule, mail, pair, gl.constexpr(finish),
                             (staging, io, EPILOGUE, PAIRED, ACT))),
            (_load, (ring, mail, pair, a, source, w, u, u_b, io.width, MORE, APART)),
        ],
        [4, WARPS, WARPS],
        [168, 168, 168] if WARPS == 2 else [160, 144, 48],
    )  # fmt: skip
    pipeline.keep_alive(spare)


@gluon.jit(do_not_specialize=["pair"])
def _wgrad_kernel(b, a, source, schedule, factors, dw, HOW: gl.constexpr, width, LAST: gl.constexpr, pair):
    GATHERED: gl.constexpr = a is None
    SEND: gl.constexpr = outbox.send_gradient
    ring, spare = _new_ring(b, pair, _K, 64 if GATHERED else 0)
    upper, lower, mail = outbox.new_outbox(b.dtype), outbox.new_outbox(b.dtype), mailbox(5, GATHERED)
    gl.warp_specialize(
        [
            (_multiply, (ring, upper, mail, pair, factors, None, None, width,
                         0, FIRST, 256, False, None, HOW, LAST)),
            (_multiply, (ring, lower, mail, pair, factors, None, None, width,
                         0, SECOND, 256, False, None, HOW, LAST)),
            (_load, (ring, mail, pair, a, source, b, None, None, 0, 0, False)),
            (run_scheduler, (schedule, mail, pair, SEND, (upper, dw, FIRST, HOW))),
            (follow, (mail, pair, SEND, (lower, dw, SECOND, HOW))),
        ],
        [4, 2, 1, 1],
        [168, 168, 168, 168],
    )  # fmt: skip
    pipeline.keep_alive(spare)


def _last_columns(width: int) -> int:
    """Returns LAST: how many columns the last tile multiplies. At a width of 2880, an H100 gains 2%."""
    return max(64, power_of_two(width % 256 or 256))


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    x, weight, (_, N, K) = a.data, w.data, w.data.shape
    work = tile_work(x, a.height, N, plan, epilogue, HALF.value)
    warps, last = finishing_warps(epilogue, K), 256 if work.paired else _last_columns(N)
    schedule, tiles = gemm_schedule(plan, N, K, a.tokens)
    b = pipeline.describe(weight.mT, 64, 128) if is_transposed(weight) else pipeline.describe(weight, 128, 64)
    operands = b, pipeline.describe(x, 128, 64) if a.tokens is None else None, source_of(x, a.tokens)
    finishing = work.io.bias, work.io._replace(bias=None), work.function, work.activation, work.paired, warps
    arguments = *operands, schedule, group_factors(a, w), *update.describe(epilogue.update), *finishing, last
    multicast.launch_persistent(_gemm_kernel, tiles, target, arguments, maxnreg=168 if warps == 2 else 128)
    return work.outputs


def wgrad(dy: Operand, x: Operand, plan: Plan, dw: Tensor, adds: bool, target: Target) -> None:
    # Gathered rows cannot be multicast, and cost instructions, so they take the tile's short side.
    swapped = x.tokens is not None
    a, b = (x, dy) if swapped else (dy, x)
    width = b.data.shape[1]
    schedule, tiles = wgrad_schedule(plan, a.data.shape[1], width, a.tokens)
    boxes = pipeline.describe_ragged(a.data, 64, 128) if a.tokens is None else None
    operands = pipeline.describe_ragged(b.data, 64, 128), boxes, source_of(a.data, a.tokens)
    results = outbox.describe_gradient(dw, swapped), outbox.Gradient(outbox.DTYPES[dw.dtype], swapped, adds)
    arguments = *operands, schedule, group_factors(dy, x), *results, width, _last_columns(width)
    multicast.launch_persistent(_wgrad_kernel, tiles, target, arguments, maxnreg=168)
