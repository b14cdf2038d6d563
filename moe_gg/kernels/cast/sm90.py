"""The `fp8` casts of a 128x128 tile of bf16 rows that is held in shared memory, for Hopper.

The portable kernel holds a tile in registers, and runs out of instructions when its reads come from L2, as a
gather's do. Here a warp reads whole rows for one cast and whole columns for the other, in pairs of values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from moe_gg.kernels.cast.kernel import column_bounds, locate
from moe_gg.kernels.cast.pairs import larger_pairs, magnitudes, to_e4m3, widen_pairs
from moe_gg.kernels.cast.rounding import fp32_scales, larger
from moe_gg.runtime.triton_private import gluon_names

_names = gluon_names()
copy_in, view = _names.copy_in, _names.view
WARPS = 8
SIDE = gl.constexpr(128)
STEPS = gl.constexpr(4)  # step i holds every fourth row from row i, in a buffer of its own
_STEP_ROWS = gl.constexpr(32)
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0]))
BY_ROW = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [WARPS, 1], [1, 0]))
_BY_COLUMN = gl.constexpr(gl.BlockedLayout([16, 4], [8, 4], [1, WARPS], [0, 1]))
_PAIRS_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
_PAIRS_BY_COLUMN = gl.constexpr(gl.BlockedLayout([4, 2], [8, 4], [1, WARPS], [0, 1]))


@gluon.jit
def new_tile():
    """Its swizzle gives the threads of a column different banks."""
    return gl.allocate_shared_memory(
        gl.bfloat16, [STEPS, _STEP_ROWS, SIDE], gl.SwizzledSharedLayout(8, 4, 8, [1, 0])
    )


@gluon.jit
def _pairs(tile, step, LAYOUT: gl.constexpr):
    pairs = view(tile, gl.uint32, [STEPS, _STEP_ROWS, SIDE // 2], gl.SwizzledSharedLayout(4, 4, 8, [1, 0]))
    return pairs.index(step).load(LAYOUT)


@gluon.jit
def rows_from(first, LAYOUT: gl.constexpr):
    return first + STEPS * gl.arange(0, _STEP_ROWS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def columns_from(first, LAYOUT: gl.constexpr):
    return first + gl.arange(0, SIDE, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def fetch(tile, step, x_ptr, stride, sources, column, real):
    """Starts to copy the rows `sources` into a step. What is not `real` becomes zero."""
    pointers = x_ptr + sources.to(gl.int64)[:, None] * stride + columns_from(column, COPY)[None, :]
    copy_in(tile.index(step), pointers, real)


@gluon.jit
def _values(pairs, LAYOUT: gl.constexpr):
    return gl.convert_layout(gl.join(*widen_pairs(pairs)).reshape(pairs.shape[0], SIDE), LAYOUT, True)


@gluon.jit
def cast_rows(tile, out, row, end, column, SPEC: gl.constexpr):
    for step in gl.static_range(STEPS):
        pairs, rows = _pairs(tile, step, _PAIRS_BY_ROW), rows_from(row + step, BY_ROW)
        peaks = gl.convert_layout(
            larger(*magnitudes(gl.reduce(pairs, 1, larger_pairs))), rows.type.layout, True
        )
        encode, scale = fp32_scales(peaks, 448.0, SPEC.rule == "pow2")
        codes = to_e4m3(_values(pairs, BY_ROW) * encode[:, None]).to(gl.uint8, bitcast=True)
        columns = columns_from(column, BY_ROW)[None, :]
        at = rows.to(gl.int64)[:, None] * out.data_strides[1] + columns
        gl.store(out.data + at, codes, (rows < end)[:, None] & (columns < out.length))
        gl.store(out.scale + (column // SIDE).to(gl.int64) * out.scale_strides[2] + rows, scale, rows < end)


@gluon.jit
def cast_columns(tile, out, place, column, width, SPEC: gl.constexpr):
    position = place[3]
    even = gl.join(_pairs(tile, 0, _PAIRS_BY_COLUMN), _pairs(tile, 2, _PAIRS_BY_COLUMN))
    odd = gl.join(_pairs(tile, 1, _PAIRS_BY_COLUMN), _pairs(tile, 3, _PAIRS_BY_COLUMN))
    pairs = gl.join(even, odd).permute(0, 2, 3, 1).reshape(SIDE, SIDE // 2)
    rows, columns = (
        position + gl.arange(0, SIDE, gl.SliceLayout(1, _BY_COLUMN)),
        columns_from(column, _BY_COLUMN),
    )
    scales = out.scale + (position // SIDE).to(gl.int64) * out.scale_strides[2]
    if SPEC.block_rows > 1:
        peak = larger(*magnitudes(gl.reduce(pairs.reshape(pairs.numel), 0, larger_pairs)))
        encode, scale = fp32_scales(peak, 448.0, SPEC.rule == "pow2")
        gl.store(scales + column // SIDE, scale)
    else:
        peaks = gl.join(*magnitudes(gl.reduce(pairs, 0, larger_pairs))).reshape(SIDE)
        encode, scale = fp32_scales(
            gl.convert_layout(peaks, columns.type.layout, True), 448.0, SPEC.rule == "pow2"
        )
        encode = encode[None, :]
        gl.store(scales + columns, scale, columns < width)
    codes = to_e4m3(_values(pairs, _BY_COLUMN) * encode).to(gl.uint8, bitcast=True)
    at = columns.to(gl.int64)[None, :] * out.data_strides[1] + rows[:, None]
    data, length = column_bounds(out, place)
    gl.store(data + at, codes, (rows < length)[:, None] & (columns < width)[None, :])


@gluon.jit
def cast_gathered(
    x_ptr, stride, width, tiles_ptr, tokens_ptr, rows_out, columns_out, ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
):  # fmt: skip
    """Walks down one band of columns and then the next, so that all tokens stay in L2."""
    position, column = gl.program_id(0) * SIDE, gl.program_id(1) * SIDE
    group, row, end = locate(tiles_ptr, position)
    if end > 0:
        tile = new_tile()
        tokens = ()  # type: tuple
        for step in gl.static_range(STEPS):
            rows = rows_from(row + step, COPY)
            tokens += (gl.load(tokens_ptr + rows, rows < end, -1),)
        for step in gl.static_range(STEPS):
            real = (tokens[step] >= 0)[:, None] & (columns_from(column, COPY) < width)[None, :]
            fetch(tile, step, x_ptr, stride, tokens[step], column, real)
        async_copy.commit_group()
        async_copy.wait_group(0)
        if ROWS is not None:
            cast_rows(tile, rows_out, row, end, column, ROWS)
        if COLUMNS is not None:
            cast_columns(tile, columns_out, (group, row, end, position), column, width, COLUMNS)
