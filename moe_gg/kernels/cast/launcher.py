"""Casts to the formats of `formats.py`: outputs, tile choice and launches.

`seed` is an int64 tensor [1], new for each call. With `decoded`, data is `element * scale` in bf16 and
keeps the input's orientation, for GPUs that multiply these formats in bf16.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import ELEMENTS, Format, Quantized, as_bytes, is_transposed, round_up, sign_offset
from moe_gg.kernels.cast import fallback
from moe_gg.kernels.cast.fallback import quantized, require_seed
from moe_gg.kernels.cast.kernel import Destination, Spec, Tile, cast_tiles, initialise, zero_from
from moe_gg.kernels.cast.pairs import CONVERSION
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.recipe import Cast
from moe_gg.runtime.launch import cdiv, launch
from moe_gg.runtime.target import Target, target_of

_SM90_CASTS = {Cast(Format("e4m3", block, rule)) for block in (128, (128, 128)) for rule in ("exact", "pow2")}


class Output(NamedTuple):
    """Holds one cast's compile-time constants, its buffers, and those buffers as a `Quantized`."""

    spec: Spec | None = None
    destination: Destination | None = None
    result: Quantized | None = None


def cast_rows(
    x: Tensor,
    plan: Plan,
    rows: Cast | None,
    columns: Cast | None,
    *,
    gather: bool = False,
    seed: Tensor | None = None,
    decoded: bool = False,
) -> tuple[Quantized | None, Quantized | None]:
    """Casts grouped rows, or with `gather` the rows `x[plan.tokens]`, along either axis from one read."""
    require_seed(seed, rows, columns)
    tokens = plan.tokens if gather else None
    shape = (x if tokens is None else tokens).shape[0], x.shape[1]
    by_rows = allocate_grouped(x, shape, plan, rows, -1, decoded)
    by_columns = allocate_grouped(x, shape, plan, columns, 0, decoded)
    if tokens is not None and not decoded and fits_sm90(x, target_of(x.device), rows, columns):
        from moe_gg.kernels.cast import sm90

        read = x, x.stride(0), x.shape[1], plan.tiles, tokens
        written = by_rows.destination, by_columns.destination, by_rows.spec, by_columns.spec
        grid = len(plan.tiles), cdiv(x.shape[1], 128)
        launch(sm90.cast_gathered, grid, x.device, *read, *written, num_warps=sm90.WARPS)
    elif rows and rows.via and rows.hadamard:  # limited by arithmetic, and both at once take 230 registers
        _run(x, plan, tokens, seed, by_rows, Output())
        _run(x, plan, tokens, seed, Output(), by_columns)
    else:
        _run(x, plan, tokens, seed, by_rows, by_columns)
    return by_rows.result, by_columns.result


def fits_sm90(x: Tensor, target: Target, *casts: Cast | None) -> bool:
    """Whether `sm90.py` can make these casts of the rows x."""
    aligned = x.stride(1) == 1 and math.gcd(x.data_ptr(), x.stride(0), x.shape[1]) % 16 == 0
    return target.gluon and aligned and x.dtype == torch.bfloat16 and {*casts} - {None} <= _SM90_CASTS


def cast_weight(
    w: Tensor, cast: Cast, *, plan: Plan | None = None, seed: Tensor | None = None, decoded: bool = False
) -> Quantized:
    """Casts w [G, N, K] with any strides along K. Given a plan, it may skip the groups that have no rows."""
    require_seed(seed, cast)
    out = _allocate_weight(w, cast, decoded, is_transposed(w))
    _run(w, plan, None, seed, out, Output())
    assert out.result is not None
    return out.result


def cast_weight_both(w: Tensor, casts: tuple[Cast, Cast], decoded: bool) -> list[Quantized | None]:
    """Does `cast_weight` for w and for `w.mT` from one read. Neither cast may be stochastic."""
    along = _allocate_weight(w, casts[0], decoded, is_transposed(w))
    across = _allocate_weight(w.mT, casts[1], decoded, not is_transposed(w))
    _run(w, None, None, None, along, across)
    return [along.result, across.result]


def _allocate_weight(w: Tensor, cast: Cast, decoded: bool, transposed: bool) -> Output:
    G, N, K = w.shape
    layout = "transposed weights" if transposed else "weights"
    return _allocate(w, cast, layout, (G, N, K), decoded, (G, N, K), None)


def allocate_grouped(
    like: Tensor, shape: tuple[int, int], plan: Plan, cast: Cast | None, axis: int, decoded: bool = False
) -> Output:
    """Allocates the buffers for a cast of grouped rows along `axis`, -1 or 0."""
    if cast is None:
        return Output()
    G, ends = plan.groups.shape[0], plan.groups[:, 1]
    if axis == -1:
        return _allocate(like, cast, "rows", (G, *shape), decoded, shape, ends)
    padded = TILE_ROWS * plan.tiles.shape[0]
    return _allocate(like, cast, "columns", (G, shape[1], padded), decoded, shape, ends, plan.alignment)


def zero_undefined(q: Quantized, plan: Plan) -> None:
    """Zero what follows the last group, which casts need not write and GEMMs never read."""
    assert q.scale is not None
    start = plan.groups[-1, 1 if q.axis == -1 else 3]
    for part, covered in (as_bytes(q.data), q.format.packing), (as_bytes(q.scale), q.format.span):
        if q.axis == -1 or covered:
            unit, grid = 1 if q.axis == -1 else TILE_ROWS // covered, (cdiv(part.shape[1], 32), 16)
            launch(zero_from, grid, q.device, part, part.stride(), start, unit, *part.shape, SIDE=32)


@functools.cache
def _spec(cast: Cast, stream: int, decoded: bool, capability: int) -> Spec:
    if cast.via:
        first, second = cast.steps()
        return replace(_spec(first, stream, True, capability), then=_spec(second, stream, False, capability))
    format, element = cast.format, ELEMENTS[cast.format.element]
    converts = capability >= 89 and format.packing == 1 and not (cast.stochastic or decoded)
    return Spec(
        bits=8 // format.packing,
        largest=element.largest,
        smallest_normal=element.smallest_normal,
        mantissa_bits=element.mantissa_bits,
        rule=format.scale_rule,
        mx_bias=fallback.mx_bias(format) if format.scale_dtype == torch.float8_e8m0fnu else 0,
        span=format.span,
        block_rows=format.block_rows,
        peaks="row" if format.block == "row" else "group" if format.spans_group else "",
        stochastic=cast.stochastic,
        stream=stream,
        headroom=cast.headroom,
        hadamard=cast.hadamard or 0,
        signs=sign_offset(cast.seed),
        decoded=decoded,
        conversion=CONVERSION.replace("TYPE", format.element) if converts else "",
    )


def _allocate(
    x: Tensor, cast: Cast, layout: str, counts: tuple[int, int, int], decoded: bool, shape: tuple[int, ...],
    ends: Tensor | None, alignment: int = TILE_ROWS,
) -> Output:  # fmt: skip
    """`counts` are the groups, the rows (of each weight, in a stack) and the elements of a row."""
    groups, count, length = counts
    stream = fallback.COLUMNS_STREAM if layout == "columns" else fallback.ROWS_STREAM
    format, spec = cast.format, _spec(cast, stream, decoded, target_of(x.device).capability)
    stack = () if layout in ("rows", "columns") else (groups,)
    several = bool(stack) and groups > 1  # or else `count` may be of tokens, and must not shape the kernel
    length = round_up(length, cast.hadamard or 1)

    def strides(t: Tensor) -> tuple[int, ...]:
        return t.stride() if several else (0, *t.stride()[-2:])

    if decoded and layout in ("columns", "transposed weights"):
        data = x.new_empty(*stack, round_up(length, 16), round_up(count, 16), dtype=torch.bfloat16)
        data = data[..., :length, :count].mT
    else:
        units, dtype = (length, torch.bfloat16) if decoded else (cdiv(length, format.packing), torch.uint8)
        if alignment < TILE_ROWS:
            units = (shape[0] // alignment + groups) * alignment
        data = x.new_empty(*stack, count, round_up(units, 16), dtype=dtype)[..., :units]

    scale: Tensor | None = None
    scale_strides: tuple[int, ...] = (0, 0, 0)
    if not decoded:
        down, across = cdiv(count, format.block_rows), cdiv(length, format.span) if format.span else 1
        dtype = torch.float32 if format.scale_dtype == torch.float32 else torch.uint8
        if layout == "columns":
            scale = x.new_empty(across if format.span else groups, down, dtype=dtype).T
        elif layout == "rows" and dtype == torch.float32:
            scale = x.new_empty(across, round_up(down, 16), dtype=dtype).T[:down]
        else:
            scale = x.new_empty(*stack, down, across, dtype=dtype)
        scale_strides = strides(scale)
        if not format.span:
            scale_strides = (0 if layout == "rows" else down, 1, 0)

    global_scale = peaks = None
    if cast.headroom or format.scale_rule == "nvfp4":
        global_scale = x.new_empty(groups, dtype=torch.float32)
    peaks_stride = 1 if spec.peaks == "group" else count if spec.peaks and layout != "rows" else 0
    if spec.peaks:
        peaks = x.new_empty(groups * peaks_stride or count, dtype=torch.int32)
    written = data, strides(data), scale, scale_strides, global_scale
    destination = Destination(*written, peaks, peaks_stride, length, count * several, alignment)
    if scale is not None:
        data, scale = data.view(format.dtype), scale.view(format.scale_dtype)
    if layout == "columns":
        data, scale = data.T, None if scale is None else scale.T
    axis = 0 if layout == "columns" else -1
    return Output(spec, destination, quantized(data, scale, global_scale, cast, shape, axis, ends))


def choose_tile(rows: Spec | None, columns: Spec | None) -> Tile:
    """Returns the fastest tile on an H100, of those from 16x256 to 128x128 that hold whole blocks."""
    if any(spec and spec.then and spec.hadamard for spec in (rows, columns)):
        return Tile(128, 128, 1, 8, 8)  # the transform rearranges the tile, so a larger patch would not help
    rows, columns = (spec and (spec.then or spec) for spec in (rows, columns))
    if any(spec and spec.block_rows == 128 for spec in (rows, columns)):
        return Tile(128, 128, 8, 8)
    if columns and columns.span == 128:
        return Tile(128, 128, 8, 16) if rows else Tile(128, 64, 8, 8)
    return Tile(64, 128, 4, 16)


def _run(x: Tensor, plan: Plan | None, tokens: Tensor | None, seed: Tensor | None, *outputs: Output) -> None:
    """Casts grouped rows or a stack of weights, after a pass that measures the maxima that scales need."""
    for spec, to, _ in outputs:
        if spec and to and (spec.peaks or to.global_scale is not None):
            buffers = to.peaks, None if spec.span else to.scale, to.global_scale
            counts = [0 if t is None else t.numel() for t in buffers]
            launch(initialise, (cdiv(max(counts), 1024),), x.device, *buffers, *counts, spec.headroom, 1024)
    if is_transposed(x):  # weights are read as they lie in memory, so rows and columns change places
        x, outputs = x.mT, outputs[::-1]
    if plan is not None and x.ndim == 2:
        listed, tiles, strides = None, plan.tiles, (0, *x.stride())
        stack, height, width = 1, TILE_ROWS * len(plan.tiles), x.shape[1]
    else:
        listed, tiles, strides = None if plan is None else plan.tiles, None, x.stride()
        stack, height, width = x.shape
    # Where rows are few, the plan's tiles name the groups worth casting, at most an eighth of them twice.
    few = listed is not None and 8 * len(listed) <= 9 * stack
    if few and plan is not None:
        stack = len(plan.tiles) if plan.tokens is None else min(len(plan.tiles), len(plan.tokens))
    for measure in (True, False):
        rows, columns = (out if out.spec and (out.spec.peaks or not measure) else Output() for out in outputs)
        if not (rows.spec or columns.spec):
            continue
        noisy = not measure and any(out.spec and out.spec.stochastic for out in outputs)
        tile = choose_tile(rows.spec, columns.spec)
        # A gather reads each token several times. In a band of 128 columns, all tokens stay in L2.
        band = max(1, cdiv(width if tokens is None else min(width, 128), tile.columns))
        grid = stack * cdiv(height, tile.rows) * band, cdiv(width, band * tile.columns)
        read = x, strides, listed, tiles, tokens, seed if noisy else None
        sizes, specs = (height, width, band, int(few)), (rows.spec, columns.spec, measure, tile)
        arguments = *read, rows.destination, columns.destination, *sizes, *specs
        launch(cast_tiles, grid, x.device, *arguments, num_warps=tile.warps)
