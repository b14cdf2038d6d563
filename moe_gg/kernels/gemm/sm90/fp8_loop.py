"""The main loop of the fp8 GEMMs: loading stages with their scales, and contracting them.

The tensor cores' fp8 accumulator keeps about 14 bits, so after every 128 elements it is scaled into an fp32
one. The two warp groups take turns: while one does that, the other has the tensor cores.

By `B_SCALES`, b has a scale for each "tile" or "column" of a stage, or one for each column at the "end".
A "crosswise" b has those of "tile", and lies across the contraction. With a `CAST` it is instead a bf16
weight, which takes two stages for each of a's (`fp8_casting.py`).
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.kernels.gemm.sm90 import multicast, pipeline, update
from moe_gg.kernels.gemm.sm90.gather import copy_layout, gather
from moe_gg.kernels.gemm.sm90.pipeline import HALF, ROWS
from moe_gg.kernels.gemm.sm90.schedule import first_tokens, receive

K = gl.constexpr(128)
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))


class Scales(NamedTuple):
    """fp32 scales by group, row (or block of 128 rows) and block of the contraction."""

    data: Tensor
    group_stride: int
    row_stride: int
    block_stride: int


@gluon.jit
def row_scales_at(scales, group, rows, end):
    first = scales.data + group.to(gl.int64) * scales.group_stride
    return first + gl.minimum(rows, end - 1) * scales.row_stride


@gluon.jit
def _box(b, job, k, column, B_SCALES: gl.constexpr):
    """Returns the TMA coordinates of 128 rows of b: a cast of columns, or weights as they are described."""
    if len(b.block_type.shape) == 4:
        return pipeline.ragged_columns(column, job.stop - k, job.data_stop)
    elif len(b.block_type.shape) == 5:
        return job.group, 0, k // 4, 0, column
    elif B_SCALES == "crosswise" and b.dtype.is_fp8():
        return job.group, k, column
    else:
        return job.group, column, k


@gluon.jit
def _load_b(ring, link, stage, b, job, k, left, right, B_SCALES: gl.constexpr):
    KERNEL: gl.constexpr = "_fp8_wgrad_kernel" if len(b.block_type.shape) == 4 else "_fp8_gemm_kernel"
    first, second = _box(b, job, k, left, B_SCALES), _box(b, job, k, right, B_SCALES)
    multicast.load_halves(ring, link, job.shared, stage, b, first, second, KERNEL)


@gluon.jit
def load(
    ring, scale_stages, mail, pair, a, source, b, a_scales, b_scales, u, u_b, width,
    MORE: gl.constexpr, B_SCALES: gl.constexpr, PAIRED: gl.constexpr, CAST: gl.constexpr,
):  # fmt: skip
    """Loads stages with their scales: "column" ones by TMA, which needs aligned rows, others by cp.async."""
    WGRAD: gl.constexpr = len(b.block_type.shape) == 4
    BY_TILE: gl.constexpr = CAST is None and (B_SCALES == "tile" or B_SCALES == "crosswise")
    link, stage, phase, turn = multicast.meet(pair), 0, 1, 0
    job = receive(mail, turn)
    while job.group >= 0:
        left, right = pipeline.half_columns(job.n, width, PAIRED)
        if a is None:
            tokens = first_tokens(mail, turn).load(copy_layout(0, ring.a.dtype, 2))
            a_ptrs = a_scales.data + first_tokens(mail, turn).load(_LANES).to(gl.int64) * a_scales.row_stride
        elif B_SCALES != "column":
            a_ptrs = row_scales_at(a_scales, job.group, job.row + gl.arange(0, ROWS, _LANES), job.end)
        if BY_TILE:
            blocks = gl.where(gl.arange(0, 2, _LANES) == 0, left, right) // HALF
            b_ptrs = row_scales_at(b_scales, job.group, blocks, gl.cdiv(2 * width if PAIRED else width, HALF))
            if WGRAD:
                skipped = (job.start // K).to(gl.int64)
                a_ptrs += skipped * a_scales.block_stride
                b_ptrs += skipped * b_scales.block_stride
        for k in range(job.start, job.stop, K):
            if CAST is not None:
                mbarrier.wait(ring.free.index(stage), phase)
                mbarrier.expect(ring.full.index(stage), 2 * HALF * K)
                _load_b(ring, link, stage, b, job, k, left, right, B_SCALES)
                async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
                stage, phase = pipeline.advance(stage, phase)
            landed = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), phase)
            STAGE_ROWS: gl.constexpr = 2 * HALF if a is None else 2 * HALF + ROWS
            mbarrier.expect(landed, STAGE_ROWS * (K + 4 if B_SCALES == "column" else K))
            _load_b(ring, link, stage, b, job, k if CAST is None else k + K // 2, left, right, B_SCALES)
            if a is None:
                gather(source, tokens, k, ring.a.index(stage))
            else:
                at = _box(a, job, k, job.row, B_SCALES) if WGRAD else (job.row, k)
                pipeline.load_box(a, at, landed, ring.a.index(stage))
            if B_SCALES == "column":
                pipeline.load_box(a_scales, (k // K, job.row), landed, scale_stages[0].index(stage))
                pipeline.load_box(b_scales, (k // K, left), landed, scale_stages[1].index(stage))
            else:
                pipeline.copy_in(scale_stages[0].index(stage), a_ptrs)
                a_ptrs += a_scales.block_stride
                if BY_TILE:
                    pipeline.copy_in(scale_stages[1].index(stage), b_ptrs)
                    b_ptrs += b_scales.block_stride
                async_copy.mbarrier_arrive(landed, increment_count=False)
            stage, phase = pipeline.advance(stage, phase)
        if MORE:
            stage, phase = update.load(ring, stage, phase, u, u_b, job, left, right, MORE, True)
        turn += 1
        job = receive(mail, turn)
    multicast.outlast(ring, link, stage, phase)


@gluon.jit
def settled(acc):
    """Keeps the compiler from moving these sums past the next MMA, at the cost of a third accumulator."""
    return hopper.warpgroup_mma_wait(0, (hopper.warpgroup_mma_init(acc),))


@gluon.jit
def _add_quarter(
    acc, part, ring, scale_stages, link, stage, column_scales, GROUP: gl.constexpr, WHICH: gl.constexpr,
    B_SCALES: gl.constexpr,
):  # fmt: skip
    """Add one stage's sums to the warp group's first or second 64x128 quarter of the tile."""
    DOWN: gl.constexpr = WHICH if B_SCALES == "column" else GROUP
    ACROSS: gl.constexpr = GROUP if B_SCALES == "column" else WHICH
    a, b = ring.a.index(stage).slice(64 * DOWN, 64), ring.b.index(2 * stage + ACROSS).permute((1, 0))
    pipeline.take_turn(GROUP)
    running = hopper.warpgroup_mma(a, b, part, use_acc=False, is_async=True)
    pipeline.pass_turn(GROUP)
    row_scales = scale_stages[0].index(stage).slice(64 * DOWN, 64).load(gl.SliceLayout(1, MMA))
    if B_SCALES == "tile":
        row_scales *= scale_stages[1].index(stage).slice(ACROSS, 1).load(gl.SliceLayout(1, MMA))
    part = hopper.warpgroup_mma_wait(0, (running,))
    if WHICH == 1:
        multicast.release(ring, link, stage)
    if B_SCALES == "column":
        part *= column_scales[None, :]
    return settled(acc + part * row_scales[:, None]), part


@gluon.jit
def contract(ring, scale_stages, link, stage, phase, steps, GROUP: gl.constexpr, B_SCALES: gl.constexpr):
    """Sums a warp group's two quarters of a tile: side by side, or stacked to share their column scales.

    Those scales would otherwise be about a third of what the loop reads from shared memory.
    """
    first, second = gl.zeros([64, HALF], gl.float32, MMA), gl.zeros([64, HALF], gl.float32, MMA)
    part = gl.zeros([64, HALF], gl.float32, MMA)
    pipeline.sync_threads()  # or Triton puts this barrier inside the loop
    for _ in range(steps):
        multicast.wait_full(ring, link, stage, phase)
        scales = 1.0
        if B_SCALES == "column":
            scales = scale_stages[1].index(stage).slice(GROUP * HALF, HALF).load(gl.SliceLayout(0, MMA))
        first, part = _add_quarter(first, part, ring, scale_stages, link, stage, scales, GROUP, 0, B_SCALES)
        second, part = _add_quarter(second, part, ring, scale_stages, link, stage, scales, GROUP, 1, B_SCALES)
        stage, phase = pipeline.advance(stage, phase)
    return first, second, stage, phase
