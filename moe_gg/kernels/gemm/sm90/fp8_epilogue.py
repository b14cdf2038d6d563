"""The epilogue of the fp8 `gemm`, and the work of the warps that send its results to memory."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.kernels.cast.rounding import fp8_blocks, rounded
from moe_gg.kernels.epilogue.tiles import activation_value
from moe_gg.kernels.gemm.sm90 import pipeline
from moe_gg.kernels.gemm.sm90.outbox import hand_over, send
from moe_gg.kernels.gemm.sm90.pipeline import HALF


@dataclass(frozen=True)
class Kept:
    """What a tile gives beside its activation's cast, and whether that cast's scales are powers of two."""

    sums: bool
    activation: bool
    pow2: bool


@gluon.jit
def send_rows(job, count, outbox, results, GROUP: gl.constexpr, PAIRED: gl.constexpr):
    """Sends to memory, by TMA, the pieces that `finish` hands over."""
    y, plain, out, width = results
    row = job.row + 64 * GROUP
    if row < job.end:
        columns = pipeline.half_columns(job.n, width, PAIRED)
        for i in gl.static_range(0 if y is None else 4):
            count = send(outbox, count, y, pipeline.ragged(row, job.end, columns[i // 2] + i % 2 * 64))
        for i in gl.static_range(0 if out is None else 1 if PAIRED else 2):
            for j in gl.static_range(0 if plain is None else 2):
                count = send(outbox, count, plain, pipeline.ragged(row, job.end, columns[i] + 64 * j))
            count = send(outbox, count, out, pipeline.ragged(row, job.end, columns[i]))
    return count


@gluon.jit
def _cast_activation(scales, a, row, end, column, width, POW2: gl.constexpr):
    """Casts the activation to `fp8`, and stores its scales."""
    codes, scale = fp8_blocks(a, 1, POW2)
    rows = row + gl.arange(0, 64, scale.type.layout)
    pointers = scales.data + (column // HALF).to(gl.int64) * scales.block_stride + rows
    gl.store(pointers, scale, (rows < end) & (column < width))
    return codes


@gluon.jit
def finish(
    left, right, job, row, outbox, count, out_scales, bias, width,
    KEEP: gl.constexpr, PAIRED: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """Hands over a warp group's two quarters and their activation, if they are kept, and then its cast."""
    results = (
        pipeline.add_bias(left, bias, job.group, job.n, width, 0, PAIRED, ACT).to(outbox[0].dtype),
        pipeline.add_bias(right, bias, job.group, job.n, width, 1, PAIRED, ACT).to(outbox[0].dtype),
    )
    pieces = pipeline.halves(results[0]) + pipeline.halves(results[1])
    for i in gl.static_range(4 if KEEP.sums else 0):
        count = hand_over(outbox, count, pieces[i])
    columns = pipeline.half_columns(job.n, width, PAIRED)
    for i in gl.static_range(0 if ACT is None else 1 if PAIRED else 2):
        gate, up = results[i].to(gl.float32), results[1].to(gl.float32)
        a = rounded(activation_value(gate, up, ACT), outbox[0].dtype)  # as the unfused steps would round it
        for j in gl.static_range(2 if KEEP.activation else 0):
            count = hand_over(outbox, count, pipeline.halves(a.to(outbox[0].dtype))[j])
        codes = _cast_activation(out_scales, a, row, job.end, columns[i], width, KEEP.pow2)
        count = hand_over(outbox, count, codes)
    return count
