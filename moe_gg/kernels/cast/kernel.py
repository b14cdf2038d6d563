"""The cast kernel for every format: it reads a tile once and casts it along its rows, its columns or both."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moe_gg.kernels.cast import rounding
from moe_gg.kernels.language import dot, narrow
from moe_gg.kernels.plan import TILE_ROWS, compact_place
from moe_gg.runtime import tl, triton

PLAN_ROWS = tl.constexpr(TILE_ROWS)


@dataclass(frozen=True)
class Spec:
    """A cast, as the constants that the kernel is compiled for."""

    bits: int
    largest: float
    smallest_normal: float
    mantissa_bits: int
    rule: str
    mx_bias: int
    span: int
    block_rows: int
    peaks: str  # what the first pass measures: each "row", each "group", or "" if there is no such pass
    stochastic: bool
    stream: int
    headroom: bool
    hadamard: int
    signs: int
    decoded: bool
    conversion: str  # PTX that rounds four values to fp8, or "" to round by arithmetic
    then: "Spec | None" = None  # the cast that rewrites this one's decoded values


class Destination(NamedTuple):
    """The buffers of a cast, with bytes as uint8. Strides are by group, row and position in the row."""

    data: Tensor
    data_strides: tuple[int, ...]
    scale: Tensor | None
    scale_strides: tuple[int, ...]
    global_scale: Tensor | None
    peaks: Tensor | None  # int32, the bits of fp32 magnitudes
    peaks_stride: int
    length: int  # elements in a row
    stacked_rows: int  # rows in each weight of a stack, so that each gets its own noise
    alignment: int  # the plan's, in a cast of columns. Scales are by tile even where the data is compact.


@dataclass(frozen=True)
class Tile:
    """A program's tile, and the patches of it that each thread holds."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    patches: int = 1

    @property
    def warps(self) -> int:
        return self.rows * self.columns // (32 * self.thread_rows * self.thread_columns * self.patches)


@triton.jit
def _load(x_ptr, strides, tokens_ptr, row, end_row, column, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Loads the ROWS x COLUMNS patches that start at each `row` and at each 8 neighbours in `column`.

    Halves are loaded apart and joined, because a join is Triton's one promise that values share a thread.
    """
    if ROWS > 1:
        upper = _load(x_ptr, strides, tokens_ptr, row, end_row, column, width, ROWS // 2, COLUMNS)
        lower = _load(x_ptr, strides, tokens_ptr, row + ROWS // 2, end_row, column, width, ROWS // 2, COLUMNS)
        halves = tl.reshape(tl.join(upper, lower), row.shape[0], ROWS // 2, upper.shape[1], 2)
        return tl.reshape(tl.permute(halves, 0, 3, 1, 2), 2 * upper.shape[0], upper.shape[1])
    elif COLUMNS > 8:
        left = _load(x_ptr, strides, tokens_ptr, row, end_row, column, width, 1, COLUMNS // 2)
        right = _load(x_ptr, strides, tokens_ptr, row, end_row, column + COLUMNS // 2, width, 1, COLUMNS // 2)
        halves = tl.reshape(tl.join(left, right), row.shape[0], column.shape[0] // 8, COLUMNS // 2, 2)
        return tl.reshape(tl.permute(halves, 0, 1, 3, 2), row.shape[0], 2 * left.shape[1])
    else:
        source = row if tokens_ptr is None else tl.load(tokens_ptr + row, row < end_row, 0)
        row_ptr = x_ptr + source.to(tl.int64)[:, None] * strides[0]
        pointers = row_ptr + column.to(tl.int64)[None, :] * strides[1]
        return tl.load(pointers, (row < end_row)[:, None] & (column < width)[None, :], 0.0)


@triton.jit
def load_tile(x_ptr, strides, tokens_ptr, first_row, end_row, first_column, width, TILE: tl.constexpr):
    """Loads a tile [TILE.rows, TILE.columns], with zeros from `end_row` and `width` on."""
    ROWS: tl.constexpr = TILE.thread_rows
    COLUMNS: tl.constexpr = TILE.thread_columns
    row = first_row + tl.arange(0, TILE.rows // ROWS) * ROWS
    i = tl.arange(0, TILE.columns // COLUMNS * 8)
    column = tl.max_contiguous(tl.multiple_of(first_column + i // 8 * COLUMNS + i % 8, 8), 8)
    return _load(x_ptr, strides, tokens_ptr, row, end_row, column, width, ROWS, COLUMNS)


@triton.jit
def locate(tiles_ptr, position):
    """Maps a position of the padded layout to its group, row and group's end row; 0 past the last group."""
    entry_ptr = tiles_ptr + 4 * (position // PLAN_ROWS)
    group = tl.load(entry_ptr).to(tl.int64)
    return group, tl.load(entry_ptr + 1) + position % PLAN_ROWS, tl.load(entry_ptr + 2)


@triton.jit
def _pairs(x):
    """The even and the odd elements of each row."""
    return tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def _convert(x, SPEC: tl.constexpr):
    """Converts to fp8 by PTX, saturating, four values to an int32. Triton's `to` repacks byte by byte."""
    even, odd = _pairs(x)
    first, third = _pairs(even)
    second, fourth = _pairs(odd)
    quads = [first, second, third, fourth]
    return tl.inline_asm_elementwise(SPEC.conversion, "=r,f,f,f,f", quads, tl.int32, True, 1)


@triton.jit
def _transform(x, SPEC: tl.constexpr):
    """The rows of `x` in fp32, after the Hadamard transform if there is one."""
    N: tl.constexpr = SPEC.hadamard
    if N:
        parts = tl.reshape(narrow(rounding.widen(x), tl.bfloat16), x.numel // N, N)
        # The tensor cores deal pairs of columns to four threads in turn. In this order each gets neighbours.
        j = tl.arange(0, N)
        matrix = rounding.hadamard(j, j // 2 % 4 * (N // 4) + j // 8 * 2 + j % 2, SPEC.signs)
        mixed = dot(parts, matrix, tl.zeros(parts.shape, tl.float32)) * (0.5**0.5 if N == 32 else 1.0)
        mixed = tl.reshape(rounding.rounded(mixed, tl.bfloat16), x.numel // N, N // 8, 4, 2)
        x = tl.reshape(tl.permute(mixed, 0, 2, 1, 3), x.shape)
    return rounding.widen(x)


@triton.jit
def _to_blocks(x, BLOCK_ROWS: tl.constexpr, SPAN: tl.constexpr):
    """Views x as [blocks down, blocks across, a block's elements]. No data moves."""
    DOWN: tl.constexpr = x.shape[0] // BLOCK_ROWS
    ACROSS: tl.constexpr = x.shape[1] // SPAN
    blocks = tl.permute(tl.reshape(x, DOWN, BLOCK_ROWS, ACROSS, SPAN), 0, 2, 1, 3)
    return tl.reshape(blocks, DOWN, ACROSS, BLOCK_ROWS * SPAN)


@triton.jit
def _from_blocks(x, BLOCK_ROWS: tl.constexpr, SPAN: tl.constexpr):
    rows = tl.permute(tl.reshape(x, x.shape[0], x.shape[1], BLOCK_ROWS, SPAN), 0, 2, 1, 3)
    return tl.reshape(rows, x.shape[0] * BLOCK_ROWS, x.shape[1] * SPAN)


@triton.jit
def _block_peaks(blocks, RUN: tl.constexpr):
    """Each block's largest magnitude, where a thread holds RUN neighbouring rows.

    Warps exchange their maxima through shared memory, ordered by row, so that threads RUN rows apart would
    all hit one bank. Renumbering the rows for the reduction makes them neighbours.
    """
    DOWN: tl.constexpr = blocks.shape[0]
    ACROSS: tl.constexpr = blocks.shape[1]
    parts = tl.permute(tl.reshape(blocks, DOWN // RUN, RUN, ACROSS, blocks.shape[2]), 2, 1, 0, 3)
    peaks = rounding.amax(tl.reshape(parts, DOWN * ACROSS, blocks.shape[2]), 1)
    return tl.reshape(tl.permute(tl.reshape(peaks, ACROSS, RUN, DOWN // RUN), 2, 1, 0), DOWN, ACROSS)


@triton.jit
def _measure(x, out, group, first_row, end_row, SPEC: tl.constexpr, RUN: tl.constexpr):
    """Raises the stored peaks to the tile's. Integer maxima are exact in any order, and NaN is largest."""
    peaks_ptr = out.peaks + group * out.peaks_stride
    if SPEC.peaks == "row":
        row = first_row + tl.arange(0, x.shape[0])
        peak = tl.reshape(_block_peaks(_to_blocks(x, 1, x.shape[1]), RUN), x.shape[0])
        tl.atomic_max(peaks_ptr + row, rounding.bits_of(peak), row < end_row, sem="relaxed")
    else:
        peaks_ptr += tl.arange(0, 1)
        peak = rounding.amax(tl.reshape(x, 1, x.numel), 1)
        tl.atomic_max(peaks_ptr, rounding.bits_of(peak), sem="relaxed")


@triton.jit
def _encode(
    x, out, seed_ptr, group, first_row, end_row, first, SPEC: tl.constexpr, RUN: tl.constexpr,
    FACTOR: tl.constexpr = 1.0,
):  # fmt: skip
    """Casts the rows of `x`, which start at position `first`. FACTOR multiplies fp32 scales."""
    BLOCK_ROWS: tl.constexpr = SPEC.block_rows
    SPAN: tl.constexpr = SPEC.span if SPEC.span else x.shape[1]
    blocks = _to_blocks(x, BLOCK_ROWS, SPAN)
    down = first_row // BLOCK_ROWS + tl.arange(0, blocks.shape[0])
    across = first // SPAN + tl.arange(0, blocks.shape[1])
    real = (down * BLOCK_ROWS < end_row)[:, None]

    if SPEC.peaks != "":
        peaks_ptr = out.peaks + group * out.peaks_stride
        measured = tl.load(peaks_ptr + down[:, None], real, 0) if SPEC.peaks == "row" else tl.load(peaks_ptr)
        measured = measured.to(tl.float32, bitcast=True)
    if BLOCK_ROWS > 1 and BLOCK_ROWS < x.shape[0]:
        # One axis at a time: Triton 3.6 reduces wrongly unless the lanes along an axis are evenly spaced.
        squares = tl.reshape(blocks, blocks.shape[0], blocks.shape[1], BLOCK_ROWS, SPAN)
        peak = rounding.amax(rounding.amax(squares, 2 if RUN > 1 else 3), 2)
    elif SPEC.span:
        peak = _block_peaks(blocks, RUN) if RUN > 1 and BLOCK_ROWS == 1 else rounding.amax(blocks, 2)
    else:
        peak = tl.broadcast_to(measured, blocks.shape[:2])
    if SPEC.rule == "nvfp4":
        outer = rounding.nvfp4_global(measured)
        tl.store(out.global_scale + group, outer)
        encode, decode, scale = rounding.nvfp4_scales(peak, outer)
    elif SPEC.mx_bias:
        encode, decode, scale = rounding.mx_scales(peak, SPEC.mx_bias)
    else:
        encode, decode = rounding.fp32_scales(peak, SPEC.largest, SPEC.rule == "pow2")
        scale = decode * FACTOR
    if SPEC.headroom:
        encode *= 0.75

    row = first_row + tl.arange(0, x.shape[0])
    position = first + tl.arange(0, x.shape[1])
    noise = None
    if SPEC.stochastic:
        seed = tl.load(seed_ptr)
        noise = rounding.uniform_noise(seed, SPEC.stream, group * out.stacked_rows + row, position)
        noise = _to_blocks(noise, BLOCK_ROWS, SPAN)
    values = blocks * encode[:, :, None]
    if SPEC.conversion == "":
        LIMIT: tl.constexpr = None if SPEC.headroom else SPEC.largest
        snapped = rounding.snap(values, noise, LIMIT, SPEC.smallest_normal, SPEC.mantissa_bits)
        if SPEC.decoded:
            values = snapped * decode[:, :, None]
        else:
            sign = rounding.sign_of(values, SPEC.bits)
            values = sign | rounding.code_of(snapped, SPEC.smallest_normal, SPEC.mantissa_bits, SPEC.bits)
    if not SPEC.decoded:
        at = group * out.scale_strides[0] + down.to(tl.int64)[:, None] * out.scale_strides[1]
        at += across.to(tl.int64)[None, :] * out.scale_strides[2]
        tl.store(out.scale + at, scale, real & (across * SPAN < out.length)[None, :])
    values = _from_blocks(values, BLOCK_ROWS, SPAN)
    THEN: tl.constexpr = SPEC.then
    if THEN is not None:
        RESTORE: tl.constexpr = 4 / 3 if SPEC.headroom else 1.0  # the fp8 GEMMs take no global scale
        _encode(values, out, None, group, first_row, end_row, first, THEN, RUN, RESTORE)
    else:
        _store(narrow(values, tl.bfloat16) if SPEC.decoded else values, out, group, row, end_row, first, SPEC)


@triton.jit
def _store(values, out, group, row, end_row, first, SPEC: tl.constexpr):
    length = out.length
    if SPEC.bits == 4 and not SPEC.decoded:
        even, odd = _pairs(values)
        values, first, length = even | (odd << 4), first // 2, (length + 1) // 2
    length = (length + 15) // 16 * 16  # rows are padded, so the mask leaves 16-byte stores whole
    row_ptr = out.data + group * out.data_strides[0] + row.to(tl.int64)[:, None] * out.data_strides[1]
    if SPEC.conversion != "":
        values, first, length = _convert(values, SPEC), first // 4, length // 4
        row_ptr = row_ptr.to(tl.pointer_type(tl.int32))
    position = (first + tl.arange(0, values.shape[1]))[None, :]
    inside = (row < end_row)[:, None] & (position < length)
    tl.store(row_ptr + position.to(tl.int64) * out.data_strides[2], values, inside)


@triton.jit
def cast_rows(
    x, out, seed_ptr, group, first_row, end_row, first,
    SPEC: tl.constexpr, MEASURE: tl.constexpr = False, RUN: tl.constexpr = 1,
):  # fmt: skip
    """Cast or measure `x` along its last axis, unless SPEC is None."""
    if SPEC is not None:
        if MEASURE:
            _measure(_transform(x, SPEC), out, group, first_row, end_row, SPEC, RUN)
        else:
            _encode(_transform(x, SPEC), out, seed_ptr, group, first_row, end_row, first, SPEC, RUN)


@triton.jit
def column_bounds(out, place):
    """Returns the data pointer to which a tile's positions are added, and the position where writing ends."""
    group, row, end, position = place
    first, count = compact_place(group, row, end)
    compact = out.alignment < PLAN_ROWS
    return out.data + tl.where(compact, first - position, 0), tl.where(compact, position + count, out.length)


@triton.jit
def cast_columns(
    x, out, seed_ptr, place, column, width,
    SPEC: tl.constexpr, TILE: tl.constexpr, MEASURE: tl.constexpr = False,
):  # fmt: skip
    """Does `cast_rows` for x's columns. `place` is its group, first row, group's end row and position."""
    if SPEC is not None:
        RUN: tl.constexpr = 1 if SPEC.hadamard else TILE.thread_columns
        data, length = column_bounds(out, place)
        own = Destination(
            data, out.data_strides, out.scale, out.scale_strides, out.global_scale, out.peaks,
            out.peaks_stride, length, out.stacked_rows, out.alignment,
        )  # fmt: skip
        cast_rows(tl.trans(x), own, seed_ptr, place[0], column, width, place[3], SPEC, MEASURE, RUN)


@triton.jit(do_not_specialize=["height", "band", "few"])
def cast_tiles(
    x_ptr, strides, listed_ptr, tiles_ptr, tokens_ptr, seed_ptr, rows_out, columns_out, height, width, band,
    few, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MEASURE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Casts `x`, which is [G, height, width], or grouped rows if there are `tiles`.

    With `few`, only the groups of the `listed` tiles are cast; one listed twice gets the same bytes twice.
    Programs walk down a band that is `band` tiles wide, then down the next.
    """
    tile = tl.program_id(0) // band
    column = (tl.program_id(1) * band + tl.program_id(0) % band) * TILE.columns
    if tiles_ptr is None:
        tiles_down = tl.cdiv(height, TILE.rows)
        position = tile % tiles_down * TILE.rows
        group, row, end = (tile // tiles_down).to(tl.int64), position, height
        if listed_ptr is not None and few != 0:
            end *= tl.load(listed_ptr + 4 * group + 2) > 0
            group = tl.load(listed_ptr + 4 * group).to(tl.int64)
    else:
        position = tile * TILE.rows
        group, row, end = locate(tiles_ptr, position)
    if (column < width) & (end > 0):
        x = load_tile(x_ptr + group * strides[0], strides[1:], tokens_ptr, row, end, column, width, TILE)
        cast_rows(x, rows_out, seed_ptr, group, row, end, column, ROWS, MEASURE)
        cast_columns(
            x, columns_out, seed_ptr, (group, row, end, position), column, width, COLUMNS, TILE, MEASURE
        )


@triton.jit(do_not_specialize=["peaks", "scales", "groups"])
def initialise(
    peaks_ptr, scale_ptr, global_ptr, peaks, scales, groups, HEADROOM: tl.constexpr, BLOCK: tl.constexpr
):
    """Zeroes a cast's peaks, and writes the scales that no tile will, such as an empty group's.

    Torch's `fill_` would keep the whole pass out of the launch cache.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if peaks_ptr is not None:
        tl.store(peaks_ptr + at, 0, at < peaks)
    if scale_ptr is not None:
        tl.store(scale_ptr + at, rounding.SMALLEST_SCALE, at < scales)
    if global_ptr is not None:
        tl.store(global_ptr + at, 4 / 3 if HEADROOM else rounding.SMALLEST_GLOBAL_SCALE, at < groups)


@triton.jit(do_not_specialize=["height"])
def zero_from(x_ptr, strides, start_ptr, unit, height, width, SIDE: tl.constexpr):
    """Zeroes the rows of `x` from row `unit * start` on, where `start` is read from the device."""
    column = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[None, :]
    start = tl.load(start_ptr) * unit + tl.program_id(1) * SIDE
    for first in range(start, height, tl.num_programs(1) * SIDE):
        row = first + tl.arange(0, SIDE)[:, None]
        offsets = row.to(tl.int64) * strides[0] + column.to(tl.int64) * strides[1]
        tl.store(x_ptr + offsets, 0, (row < height) & (column < width))
