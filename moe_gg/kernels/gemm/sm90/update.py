"""A low-rank update as the last steps of a tile, through the same ring of stages as the main GEMM.

Its operands are 16-bit whatever the ring holds, and a step takes only as much of a stage as the rank needs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moe_gg.kernels.epilogue.request import Update
from moe_gg.kernels.gemm.sm90 import multicast, pipeline
from moe_gg.kernels.gemm.sm90.pipeline import HALF, ROWS, STAGES
from moe_gg.runtime import Descriptor
from moe_gg.runtime.launch import cdiv, power_of_two


def describe(update: Update | None) -> tuple[Descriptor | None, Descriptor | None, int]:
    """Returns a kernel's arguments for the update: the descriptors of u and b, and the number of steps."""
    if update is None:
        return None, None, 0
    rank = update.u.shape[1]
    step = min(power_of_two(rank), 64)
    return pipeline.describe(update.u, 128, step), pipeline.describe(update.b, 128, step), cdiv(rank, step)


@gluon.jit
def part_of(stages, stage, u, ROWS_TAKEN: gl.constexpr, STAGE_ROWS: gl.constexpr, part):
    """Views ROWS_TAKEN rows of a stage that holds STAGE_ROWS rows of 64 elements as a matrix like u's box."""
    STEP: gl.constexpr = u.block_type.shape[1]
    EACH: gl.constexpr = STAGE_ROWS * 64 // (ROWS_TAKEN * STEP)
    parts = pipeline.view(stages, u.dtype, [STAGES * EACH, ROWS_TAKEN, STEP], u.layout)
    return parts.index(stage * EACH + part)


@gluon.jit
def load(ring, stage, phase, u, b, job, left, right, STEPS: gl.constexpr, COPIERS: gl.constexpr):
    """Loads the update's stages. With COPIERS they also wait for cp.async, as the main loop's stages do."""
    STEP: gl.constexpr = u.block_type.shape[1]
    for k in range(0, STEPS * STEP, STEP):
        landed = ring.full.index(stage)
        mbarrier.wait(ring.free.index(stage), phase)
        mbarrier.expect(landed, 2 * STEP * (ROWS + 2 * HALF))
        pipeline.load_box(u, (job.row, k), landed, part_of(ring.a, stage, u, ROWS, ROWS, 0))
        pipeline.load_box(b, (job.group, left, k), landed, part_of(ring.b, stage, u, HALF, 2 * HALF, 0))
        pipeline.load_box(b, (job.group, right, k), landed, part_of(ring.b, stage, u, HALF, 2 * HALF, 1))
        if COPIERS:
            async_copy.mbarrier_arrive(landed, increment_count=False)
        stage, phase = pipeline.advance(stage, phase)
    return stage, phase


@gluon.constexpr_function
def _for_16_bits(layout):
    """Returns the same register layout for a 16-bit MMA: a layout also names its instruction's depth."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, layout.instr_shape[1], 16])


@gluon.jit
def add(sums, ring, link, stage, phase, u, STEPS: gl.constexpr, GROUP: gl.constexpr):
    """Adds the update to a warp group's 64 rows. `sums` is a tuple of the whole tile or of its halves."""
    COLUMNS: gl.constexpr = 2 * HALF // len(sums)
    LAYOUT: gl.constexpr = sums[0].type.layout
    for _ in gl.static_range(STEPS):
        multicast.wait_full(ring, link, stage, phase)
        rows = part_of(ring.a, stage, u, 64, ROWS, GROUP)
        added = ()  # type: tuple
        for i in gl.static_range(len(sums)):
            columns = part_of(ring.b, stage, u, COLUMNS, 2 * HALF, i).permute((1, 0))
            acc = gl.convert_layout(sums[i], _for_16_bits(LAYOUT), assert_trivial=True)
            pipeline.take_turn(GROUP)
            running = hopper.warpgroup_mma(rows, columns, acc, is_async=True)
            pipeline.pass_turn(GROUP)
            acc = hopper.warpgroup_mma_wait(0, (running,))
            added += (gl.convert_layout(acc, LAYOUT, assert_trivial=True),)
        multicast.release(ring, link, stage)
        sums = added
        stage, phase = pipeline.advance(stage, phase)
    return sums, stage, phase
