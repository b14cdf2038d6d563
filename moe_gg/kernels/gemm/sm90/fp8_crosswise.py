"""The fp8 GEMM for weights that lie across the contraction, as packed ones do in dgrad.

The tensor cores read fp8 from shared memory only along the contraction. So the operands change sides, and
each warp group transposes its half of the channels on the way to its registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.kernels.gemm.sm90 import exchanged, multicast, pipeline
from moe_gg.kernels.gemm.sm90.fp8_loop import K, settled
from moe_gg.kernels.gemm.sm90.outbox import hand_over, send
from moe_gg.kernels.gemm.sm90.pipeline import HALF, ROWS, SMEM_16BIT


@gluon.jit
def _weights(stage, QUARTER: gl.constexpr):
    """Loads 64 channels of a stage [k, channels] as [channels, k]: in pairs, which are then parted."""
    pairs = pipeline.view(stage, gl.uint16, [K, HALF // 2], SMEM_16BIT).slice(32 * QUARTER, 32, 1)
    pairs = pairs.permute((1, 0)).load(exchanged.weights_layout(32, 8))
    code: gl.constexpr = "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;"
    even, odd = gl.inline_asm_elementwise(code, "=&r,=r,r,r", (pairs,), (gl.uint8, gl.uint8), True, 4)
    return gl.join(even, odd).permute(0, 2, 1).reshape(64, K).to(stage.dtype, bitcast=True)


@gluon.jit
def _add_quarter(acc, part, ring, scale_stages, stage, GROUP: gl.constexpr, QUARTER: gl.constexpr):
    weights = _weights(ring.b.index(2 * stage + GROUP), QUARTER)
    part = exchanged.multiply(part, weights, ring.a.index(stage), False)
    BY_ROW: gl.constexpr = gl.SliceLayout(0, exchanged.sums_layout(acc.shape[1], 8))
    scales = scale_stages[0].index(stage).slice(0, acc.shape[1]).load(BY_ROW)
    scales *= scale_stages[1].index(stage).slice(GROUP, 1).load(BY_ROW)
    return settled(acc + part * scales[None, :]), part


@gluon.jit
def finish(first, second, job, outbox, count, bias, width, GROUP: gl.constexpr):
    """Adds the bias to a warp group's two quarters, and hands over the parts that have rows."""
    value = pipeline.side_by_side(exchanged.by_channel(first), exchanged.by_channel(second))
    value = pipeline.add_bias(value, bias, job.group, job.n, width, GROUP, False, None)
    parts = exchanged.in_parts(value.to(outbox[0].dtype))
    for i in gl.static_range(len(parts)):
        if job.row + 64 * i < job.end:
            left, right = pipeline.halves(parts[i])
            count = hand_over(outbox, hand_over(outbox, count, left), right)
    return count


@gluon.jit
def _tile(
    ring, scale_stages, link, stage, phase, job, outbox, count, u, bias, width, MORE: gl.constexpr,
    GROUP: gl.constexpr, HEIGHT: gl.constexpr,
):  # fmt: skip
    first = gl.zeros([64, HEIGHT], gl.float32, exchanged.sums_layout(HEIGHT, 8))
    second, part = first, first
    for _ in range(job.start, job.stop, K):
        multicast.wait_full(ring, link, stage, phase)
        first, part = _add_quarter(first, part, ring, scale_stages, stage, GROUP, 0)
        second, part = _add_quarter(second, part, ring, scale_stages, stage, GROUP, 1)
        multicast.release(ring, link, stage)
        stage, phase = pipeline.advance(stage, phase)
    sums, stage, phase = exchanged.add_update((first, second), ring, link, stage, phase, u, MORE, GROUP)
    return stage, phase, finish(sums[0], sums[1], job, outbox, count, bias, width, GROUP)


@gluon.jit
def multiply_tile(
    ring, scale_stages, link, stage, phase, job, outbox, count, u, bias, width, MORE: gl.constexpr,
    GROUP: gl.constexpr,
):  # fmt: skip
    """Sums a warp group's channels of a tile, and hands them over. Few rows take a narrower instruction."""
    for tall in gl.static_range(2):
        if (job.end - job.row > ROWS // 2) == tall:
            stage, phase, count = _tile(
                ring, scale_stages, link, stage, phase, job, outbox, count, u, bias, width, MORE, GROUP,
                ROWS // 2 << tall,
            )  # fmt: skip
    return stage, phase, count


@gluon.jit
def send_channels(job, count, outbox, results, GROUP: gl.constexpr, PAIRED: gl.constexpr):
    """Sends to memory, by TMA, the pieces that `finish` hands over."""
    for row in range(job.row, gl.minimum(job.end, job.row + ROWS), 64):
        for i in gl.static_range(2):
            at = pipeline.ragged(row, job.end, (2 * job.n + GROUP) * HALF + 64 * i)
            count = send(outbox, count, results[0], at)
    return count
