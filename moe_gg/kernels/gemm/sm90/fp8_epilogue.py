"""The epilogue of the fp8 products, and the warps that store its results by TMA.

Issuing a tile's stores takes about as long as a step of its product, so the warp groups hand that over.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moe_gg.kernels.cast.rounding import fp8_blocks, rounded
from moe_gg.kernels.epilogue.tiles import activation_value
from moe_gg.kernels.gemm.sm90 import pipeline
from moe_gg.kernels.gemm.sm90.pipeline import HALF, SMEM_8BIT, SMEM_16BIT

_BUFFERS = gl.constexpr(4)  # of 8 KiB, for each warp group's results


@gluon.jit
def new_outbox(DTYPE: gl.constexpr):
    buffers = gl.allocate_shared_memory(DTYPE, [_BUFFERS, 64, 64], SMEM_16BIT)
    return buffers, pipeline.barriers(_BUFFERS, 1), pipeline.barriers(_BUFFERS, 1)


@gluon.jit
def _hand_over(outbox, count, piece):
    """Leave 8 KiB for the storing warp. `count` numbers the pieces."""
    buffers, ready, drained = outbox
    LAYOUT: gl.constexpr = SMEM_16BIT if piece.shape[1] == 64 else SMEM_8BIT
    mbarrier.wait(drained.index(count % _BUFFERS), count // _BUFFERS & 1 ^ 1)
    pipeline.view(buffers.index(count % _BUFFERS), piece.dtype, piece.shape, LAYOUT).store(piece)
    hopper.fence_async_shared()
    pipeline.sync_threads()
    mbarrier.arrive(ready.index(count % _BUFFERS))
    return count + 1


@gluon.jit
def _send(outbox, count, target, row, end, column):
    buffers, ready, drained = outbox
    mbarrier.wait(ready.index(count % _BUFFERS), count // _BUFFERS & 1)
    piece = pipeline.view(
        buffers.index(count % _BUFFERS), target.dtype, target.block_type.shape, target.layout
    )
    pipeline.tma_store(target, pipeline.ragged(row, end, column), piece)
    tma.store_wait(0)
    mbarrier.arrive(drained.index(count % _BUFFERS))
    return count + 1


@gluon.jit
def store(
    job, count, outbox, height, y, out, width,
    GROUP: gl.constexpr, STACKED: gl.constexpr, PAIRED: gl.constexpr,
):  # fmt: skip
    """Store the pieces that `finish` hands over. A STACKED group's quarters lie one above the other."""
    top = 0 if height is None else job.group * height  # weight gradients lie one below the other
    row, end = top + job.row + (0 if STACKED else 64 * GROUP), top + job.end
    if row < end:
        columns = pipeline.half_columns(job.n, width, PAIRED)
        for i in gl.static_range(0 if y is None else 4):
            column = columns[GROUP if STACKED else i // 2] + i % 2 * 64
            count = _send(outbox, count, y, row + STACKED * (i // 2) * 64, end, column)
        for i in gl.static_range(0 if out is None else 1 if PAIRED else 2):
            count = _send(outbox, count, out, row, end, columns[i])
    return count


@gluon.jit
def _cast_activation(scales, gate, up, row, end, column, width, ACT: gl.constexpr):
    """The activation, rounded as the unfused steps would round it, in the `fp8` format. Stores its scales."""
    a = rounded(activation_value(gate.to(gl.float32), up.to(gl.float32), ACT), gate.dtype)
    codes, scale = fp8_blocks(a, 1)
    rows = row + gl.arange(0, 64, scale.type.layout)
    pointers = scales.data + (column // HALF).to(gl.int64) * scales.block_stride + rows
    gl.store(pointers, scale, (rows < end) & (column < width))
    return codes


@gluon.jit
def finish(
    left, right, job, row, outbox, count, out_scales, bias, width,
    KEEP: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """Hand over a warp group's two quarters if they are to be kept, and then the cast of their activation."""
    results = (
        pipeline.add_bias(left, bias, job.group, job.n, width, 0, PAIRED, ACT).to(outbox[0].dtype),
        pipeline.add_bias(right, bias, job.group, job.n, width, 1, PAIRED, ACT).to(outbox[0].dtype),
    )
    pieces = pipeline.halves(results[0]) + pipeline.halves(results[1])
    for i in gl.static_range(4 if KEEP else 0):
        count = _hand_over(outbox, count, pieces[i])
    columns = pipeline.half_columns(job.n, width, PAIRED)
    for i in gl.static_range(0 if ACT is None else 1 if PAIRED else 2):
        codes = _cast_activation(out_scales, results[i], results[1], row, job.end, columns[i], width, ACT)
        count = _hand_over(outbox, count, codes)
    return count
