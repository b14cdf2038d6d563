"""The fp8 GEMM that casts a bf16 weight in its main loop, to the bits that the cast kernel gives.

With few rows a GEMM waits for its weights. Casting them there costs less than writing a copy and reading it.
The operands change sides, as in `fp8_crosswise.py`. A block of 128x128 weights arrives in two stages, and
a warp group holds it whole in registers, as pairs in uint32.
"""

from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_gg.formats import Format, is_transposed
from moe_gg.kernels.cast.pairs import larger_pairs, magnitudes, to_e4m3, widen_pairs
from moe_gg.kernels.cast.rounding import fp32_scales, larger
from moe_gg.kernels.gemm.sm90 import exchanged, fp8_crosswise, multicast, pipeline
from moe_gg.kernels.gemm.sm90.fp8_loop import K, settled
from moe_gg.runtime import Descriptor

_SUMS = gl.constexpr(exchanged.sums_layout(64, 8))
_TO_ALL = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@dataclass(frozen=True)
class WeightCast:
    """Whether the weight lies across the contraction, and whether its scales are powers of two."""

    transposed: bool
    pow2: bool


def describe(w: Tensor, format: Format) -> tuple[Descriptor, WeightCast]:
    """A transposed stage has its row 4i + 2j + l in row 32j + 2i + l, so that threads use different banks."""
    cast = WeightCast(is_transposed(w), format.scale_rule == "pow2")
    if cast.transposed:
        return pipeline.describe(w.mT.unflatten(1, (-1, 2, 2)).transpose(1, 2), 2, 16, 2, 128), cast
    return pipeline.describe(w, 128, 64), cast


@gluon.jit
def _take(ring, link, stage, phase, GROUP: gl.constexpr, CAST: gl.constexpr):
    """Loads a stage as two quarters [channels, k], in pairs along the contiguous axis, and releases it."""
    multicast.wait_full(ring, link, stage, phase)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 32, 2)
    quarters = pipeline.view(ring.b.index(2 * stage + GROUP), gl.uint32, [2, 64, 32], LAYOUT)
    loaded = ()  # type: tuple
    for i in gl.static_range(2):
        if CAST.transposed:
            pairs = quarters.index(i).permute((1, 0)).load(gl.BlockedLayout([1, 2], [8, 4], [4, 1], [1, 0]))
            loaded += (pairs.reshape(32, 2, 16, 2).permute(0, 2, 1, 3).reshape(32, 64),)
        else:
            loaded += (quarters.index(i).load(gl.BlockedLayout([2, 2], [8, 4], [4, 1], [1, 0])),)
    multicast.release(ring, link, stage)
    return loaded


@gluon.jit
def _encode(early, late, factor, CAST: gl.constexpr):
    """Casts a quarter, given its pairs from the two stages."""
    values = gl.join(*widen_pairs(pipeline.side_by_side(early, late)))
    values = (values.permute(0, 2, 1) if CAST.transposed else values).reshape(64, K)
    return to_e4m3(gl.convert_layout(values, exchanged.weights_layout(64, 8), True) * factor)


@gluon.jit
def _cast(early, late, scratch, CAST: gl.constexpr):
    """Returns the codes of a block's two quarters, and its scale. Warps share their peaks in `scratch`."""
    peaks = larger_pairs(larger_pairs(early[0], early[1]), larger_pairs(late[0], late[1]))
    peaks = gl.reduce(peaks.reshape(4, peaks.numel // 4), 1, larger_pairs)
    scratch.store(larger(*magnitudes(peaks)))
    peak = gl.reduce(scratch.load(_TO_ALL), 0, larger)
    encode, decode = fp32_scales(peak, 448.0, CAST.pow2)
    return (_encode(early[0], late[0], encode, CAST), _encode(early[1], late[1], encode, CAST)), decode


@gluon.jit
def _add_rows(sums, codes, scale, ring, scale_stages, stage, FIRST: gl.constexpr):
    """Adds a block's sums for 64 rows. A wider instruction, or scales loaded only once, would spill."""
    added = ()  # type: tuple
    for i in gl.static_range(2):
        rows = ring.a.index(stage).slice(FIRST, 64)
        part = exchanged.multiply(gl.zeros_like(sums[i]), codes[i], rows, False)
        scales = scale_stages[0].index(stage).slice(FIRST, 64).load(gl.SliceLayout(0, _SUMS)) * scale
        added += (settled(sums[i] + part * scales[None, :]),)
    return added


@gluon.jit
def multiply_tile(
    ring, scale_stages, link, stage, phase, job, outbox, count, bias, width, GROUP: gl.constexpr,
    CAST: gl.constexpr,
):  # fmt: skip
    """Sums a warp group's channels of a tile, and hands them over.

    Only a block's second stage holds rows. They outlast its release, since it is next used as a first stage.
    """
    gl.static_assert(pipeline.STAGES % 2 == 1)
    upper = gl.zeros([64, 64], gl.float32, _SUMS), gl.zeros([64, 64], gl.float32, _SUMS)
    lower = gl.zeros([64, 64], gl.float32, _SUMS), gl.zeros([64, 64], gl.float32, _SUMS)
    for _ in range(job.start, job.stop, K):
        early = _take(ring, link, stage, phase, GROUP, CAST)
        stage, phase = pipeline.advance(stage, phase)
        late = _take(ring, link, stage, phase, GROUP, CAST)
        codes, scale = _cast(early, late, scale_stages[1].index(GROUP), CAST)
        upper = _add_rows(upper, codes, scale, ring, scale_stages, stage, 0)
        if job.row + 64 < job.end:
            lower = _add_rows(lower, codes, scale, ring, scale_stages, stage, 64)
        stage, phase = pipeline.advance(stage, phase)
    WHOLE: gl.constexpr = exchanged.sums_layout(128, 8)
    first = gl.convert_layout(pipeline.side_by_side(upper[0], lower[0]), WHOLE, True)
    second = gl.convert_layout(pipeline.side_by_side(upper[1], lower[1]), WHOLE, True)
    return stage, phase, fp8_crosswise.finish(first, second, job, outbox, count, bias, width, GROUP)
