"""Casts to the formats of `formats.py`: outputs, tile choice and launches.

`seed` is an int64 tensor [1], new for each call. With `decoded`, data is `element * scale` in bf16 and
keeps the input's orientation, for GPUs that multiply these formats in bf16.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import ELEMENTS, Quantized, round_up, sign_offset
from moe_gg.kernels import cast_twins
from moe_gg.kernels.cast_tiles import Spec, Target, Tile, cast_tiles, zero_from
from moe_gg.kernels.cast_twins import (
    cast_rows_torch,
    cast_weight_torch,
    decode_torch,
    quantized,
    require_seed,
)
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.kernels.runtime import cdiv, gpu, launch
from moe_gg.recipe import Cast

__all__ = ["cast_rows", "cast_rows_torch", "cast_weight", "cast_weight_torch", "decode", "decode_torch"]

decode = decode_torch
_CONVERSION = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.TYPEx2.f32 low, $2, $1; "
    "cvt.rn.satfinite.TYPEx2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)


class _Output(NamedTuple):
    """One cast's buffers. `data` and `scale` have their lines along the last axis."""

    spec: Spec
    target: Target
    length: int
    data: Tensor
    scale: Tensor | None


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
    """Grouped rows, or with `gather` the rows `x[plan.tokens]`, cast along either axis from one read."""
    require_seed(seed, rows, columns)
    tokens = plan.tokens if gather else None
    M, N, G = (x if tokens is None else tokens).shape[0], x.shape[1], plan.groups.shape[0]
    padded = TILE_ROWS * plan.tiles.shape[0]
    by_rows = rows and _allocate(x, rows, "rows", G, M, N, decoded)
    by_columns = columns and _allocate(x, columns, "columns", G, N, padded, decoded)
    _run(x, (1, padded, N), (0, *x.stride()), plan.tiles, tokens, seed, by_rows, by_columns)
    ends = plan.groups[:, 1]
    rows_q = columns_q = None
    if rows and by_rows:
        rows_q = quantized(by_rows.data, by_rows.scale, by_rows.target.global_scale, rows, (M, N), -1, ends)
    if columns and by_columns:
        scale = None if by_columns.scale is None else by_columns.scale.T
        columns_q = quantized(
            by_columns.data.T, scale, by_columns.target.global_scale, columns, (M, N), 0, ends
        )
    return rows_q, columns_q


def cast_weight(w: Tensor, cast: Cast, *, seed: Tensor | None = None, decoded: bool = False) -> Quantized:
    """[G, N, K] with any strides, cast along K."""
    require_seed(seed, cast)
    G, N, K = w.shape
    transposed = w.stride(1) == 1 and w.stride(2) != 1
    out = _allocate(w, cast, "transposed weights" if transposed else "weights", G, N, K, decoded)
    if transposed:
        _run(w, (G, K, N), w.mT.stride(), None, None, seed, None, out)
    else:
        _run(w, (G, N, K), w.stride(), None, None, seed, out, None)
    return quantized(out.data, out.scale, out.target.global_scale, cast, (G, N, K), -1, None)


def zero_undefined(q: Quantized, plan: Plan) -> None:
    """Zero what follows the last group, which casts need not write and products never read."""
    assert q.scale is not None
    start = plan.groups[-1, 1 if q.axis == -1 else 3]
    for part, covered in (_as_bytes(q.data), q.format.packing), (_as_bytes(q.scale), q.format.span):
        if q.axis == -1 or covered:
            unit, grid = 1 if q.axis == -1 else TILE_ROWS // covered, (cdiv(part.shape[1], 32), 16)
            launch(zero_from, grid, q.device, part, part.stride(), start, unit, *part.shape, SIDE=32)


def _as_bytes(x: Tensor) -> Tensor:
    """Narrow floats as uint8, which every part of torch and Triton can handle."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


@functools.cache
def _spec(cast: Cast, stream: int, decoded: bool, capability: int) -> Spec:
    format, element = cast.format, ELEMENTS[cast.format.element]
    grouped = format.block == "tensor" or format.scale_rule == "nvfp4"
    converts = capability >= 89 and format.packing == 1 and not (cast.stochastic or decoded)
    return Spec(
        bits=8 // format.packing,
        largest=element.largest,
        smallest_normal=element.smallest_normal,
        mantissa_bits=element.mantissa_bits,
        rule=format.scale_rule,
        mx_bias=cast_twins.mx_bias(format) if format.scale_dtype == torch.float8_e8m0fnu else 0,
        span=format.span,
        lines=format.lines,
        peaks="line" if format.block == "row" else "group" if grouped else "",
        stochastic=cast.stochastic,
        stream=stream,
        headroom=cast.headroom,
        hadamard=cast.hadamard or 0,
        signs=sign_offset(cast.seed),
        decoded=decoded,
        conversion=_CONVERSION.replace("TYPE", format.element) if converts else "",
    )


def _allocate(
    x: Tensor, cast: Cast, layout: str, groups: int, count: int, length: int, decoded: bool
) -> _Output:
    """Buffers for `count` lines of `length` elements: in all, or for each group of weights."""
    stream = cast_twins.COLUMNS_STREAM if layout == "columns" else cast_twins.ROWS_STREAM
    format, spec = cast.format, _spec(cast, stream, decoded, gpu(x.device).capability)
    stack = () if layout in ("rows", "columns") else (groups,)
    length = round_up(length, cast.hadamard or 1)

    def strides(t: Tensor) -> tuple[int, ...]:
        return t.stride() if stack else (0, *t.stride())

    if decoded and layout in ("columns", "transposed weights"):
        data = x.new_empty(*stack, round_up(length, 16), round_up(count, 16), dtype=torch.bfloat16)
        data = data[..., :length, :count].mT
    else:
        units, dtype = (length, torch.bfloat16) if decoded else (cdiv(length, format.packing), torch.uint8)
        data = x.new_empty(*stack, count, round_up(units, 16), dtype=dtype)[..., :units]

    scale, scale_strides = None, (0, 0, 0)
    if not decoded:
        down, across = cdiv(count, format.lines), cdiv(length, format.span) if format.span else 1
        dtype = torch.float32 if format.scale_dtype == torch.float32 else torch.uint8
        if layout == "columns":
            scale = x.new_empty(across if format.span else groups, down, dtype=dtype).T
        elif layout == "rows" and dtype == torch.float32:
            scale = x.new_empty(across, round_up(down, 16), dtype=dtype).T[:down]
        else:
            scale = x.new_empty(*stack, down, across, dtype=dtype)
        scale_strides = strides(scale)  # type: ignore[assignment]
        if not format.span:
            scale.fill_(cast_twins.SMALLEST_SCALE)  # no tile visits an empty group
            scale_strides = (0 if layout == "rows" else down, 1, 0)

    global_scale = peaks = None
    if cast.headroom or format.scale_rule == "nvfp4":
        initial = 4 / 3 if cast.headroom else cast_twins.SMALLEST_GLOBAL_SCALE
        global_scale = x.new_full((groups,), initial, dtype=torch.float32)
    peaks_stride = 1 if spec.peaks == "group" else 0 if layout == "rows" else count
    if spec.peaks:
        peaks = x.new_zeros(groups * peaks_stride or count, dtype=torch.int32)
    target = Target(
        data, strides(data), scale, scale_strides, global_scale, peaks, peaks_stride if spec.peaks else 0
    )
    if scale is None:
        return _Output(spec, target, length, data, None)
    return _Output(spec, target, length, data.view(format.dtype), scale.view(format.scale_dtype))


def choose_tile(rows: Spec | None, columns: Spec | None, gather: bool, measure: bool) -> tuple[Tile, int]:
    """The tile, and the columns in a band."""
    return Tile(128, 128, 8, 8), 256 if gather else 2048


def _run(
    x: Tensor,
    shape: tuple[int, int, int],
    strides: tuple[int, ...],
    tiles: Tensor | None,
    tokens: Tensor | None,
    seed: Tensor | None,
    rows: _Output | None,
    columns: _Output | None,
) -> None:
    """A pass that measures the maxima of lines or groups, if a scale needs them, and then the cast."""
    stack, height, width = shape
    for measure in (True, False):
        outputs = [out if out and (out.spec.peaks or not measure) else None for out in (rows, columns)]
        if not any(outputs):
            continue
        specs, targets = [out and out.spec for out in outputs], [out and out.target for out in outputs]
        noisy = not measure and any(out.spec.stochastic for out in outputs if out)
        tile, band_columns = choose_tile(specs[0], specs[1], tokens is not None, measure)
        across = cdiv(width, tile.columns)
        bands = max(1, cdiv(width, max(band_columns, tile.columns)))
        band = cdiv(across, bands)
        launch(
            cast_tiles, (stack * cdiv(height, tile.rows) * band, bands), x.device,
            x, strides, tiles, tokens, seed if noisy else None, *targets,
            height, columns.length if columns else 0, width, rows.length if rows else 0, band,
            ROWS=specs[0], COLUMNS=specs[1], MEASURE=measure, TILE=tile,
            num_warps=tile.rows * tile.columns // (32 * tile.thread_rows * tile.thread_columns),
        )  # fmt: skip
