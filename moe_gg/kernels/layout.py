"""Filling a tensor, and copying a stack of matrices into other strides and another dtype by cache lines."""

import math

from torch import Tensor

from moe_gg.kernels.language import converted
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two

_CACHE_LINE_BYTES, _TILE_ELEMENTS = 128, 4096


@triton.jit
def element_of(pointer, strides, place):
    g, i, j = place
    return pointer + (g.to(tl.int64) * strides[0] + i.to(tl.int64) * strides[1] + j.to(tl.int64) * strides[2])


@triton.jit
def _places(pointer, strides, shape, g, i, j):
    return element_of(pointer, strides, (g, i, j)), (g < shape[0]) & (i < shape[1]) & (j < shape[2])


@triton.jit
def _copy(
    source_ptr, source_strides, source_shape, out_ptr, out_strides, out_shape,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(out_shape[1], ROWS), tl.cdiv(out_shape[2], COLUMNS)
    g = tl.program_id(0) // (down * across) * GROUPS + tl.arange(0, GROUPS)[:, None, None]
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[None, :, None]
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    sources, real = _places(source_ptr, source_strides, source_shape, g, i, j)
    targets, inside = _places(out_ptr, out_strides, out_shape, g, i, j)
    tl.store(targets, converted(tl.load(sources, real, 0), out_ptr.dtype.element_ty), inside)


def _tile(source: Tensor, out: Tensor) -> list[int]:
    """Sizes a tile: a cache line along each tensor's densest axis, and then more along the result's."""
    tile, extents = [1, 1, 1], [power_of_two(n) for n in out.shape]
    orders = [sorted(range(3), key=lambda axis: (t.shape[axis] == 1, t.stride(axis))) for t in (source, out)]
    for t, (axis, *_) in zip((source, out), orders, strict=True):
        tile[axis] = max(tile[axis], min(_CACHE_LINE_BYTES // t.itemsize, extents[axis]))
    for axis in orders[1]:
        tile[axis] = min(tile[axis] * max(_TILE_ELEMENTS // math.prod(tile), 1), extents[axis])
    return tile


def copy(source: Tensor, out: Tensor) -> Tensor:
    """Fill `out`, which has three axes, from `source`, and with zeros where it is the larger."""
    tile = _tile(source, out)
    grid = (math.prod(cdiv(n, extent) for n, extent in zip(out.shape, tile, strict=True)),)
    sides = source, source.stride(), tuple(source.shape), out, out.stride(), tuple(out.shape)
    launch(_copy, grid, out.device, *sides, *tile)
    return out


@triton.jit(do_not_specialize=["count"])
def _fill(out_ptr, count, VALUE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, VALUE, at < count)


def fill(out: Tensor, value: float) -> Tensor:
    """Fills a contiguous tensor. Torch's `fill_` would keep the whole pass out of the launch cache."""
    launch(_fill, (cdiv(out.numel(), _TILE_ELEMENTS),), out.device, out, out.numel(), value, _TILE_ELEMENTS)
    return out


def fill_torch(out: Tensor, value: float) -> Tensor:
    return out.fill_(value)
