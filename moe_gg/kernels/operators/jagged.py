"""A dense vector times a jagged matrix, per segment and head.

v is [B * H, L], a is [rows, H * D], and segment b owns rows offsets[b] to offsets[b + 1], cut off after L.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.kernels.language import ASSERTING, narrow, require, wide
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two
from moe_gg.runtime.torch_private import assert_async

_TILE_ELEMENTS = 8192  # on an H100, forward is 10% faster than with 4096, and backward level
_BAD_OFFSETS = "moe_gg: offsets must rise from 0 to at most the rows of a"
_MESSAGE = tl.constexpr(_BAD_OFFSETS)


@triton.jit(do_not_specialize=["rows", "length"], do_not_specialize_on_alignment=["offsets_ptr"])
def _jagged_kernel(
    v_ptr, a_ptr, offsets_ptr, out_ptr, rows, length, heads, width,
    v_stride_i, v_stride_l, a_stride_r, a_stride_c,
    BLOCK_L: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program sums one segment, for one block of one head's columns."""
    blocks = tl.cdiv(width, BLOCK_D)
    i = (tl.program_id(0) // blocks).to(tl.int64)
    d = tl.program_id(0) % blocks * BLOCK_D + tl.arange(0, BLOCK_D)
    given_first = tl.load(offsets_ptr + i // heads).to(tl.int64)
    given_end = tl.load(offsets_ptr + i // heads + 1).to(tl.int64)
    first = tl.minimum(tl.maximum(given_first, 0), rows)
    end = tl.minimum(tl.maximum(given_end, first), rows)
    possible = (given_first == tl.where(i < heads, 0, first)) & (given_end == end)
    count = tl.minimum(end - first, length)
    columns = a_ptr + (i % heads * width + d) * a_stride_c
    acc = tl.zeros((BLOCK_L, BLOCK_D), tl.float32)
    for start in range(0, count, BLOCK_L):
        at = start + tl.arange(0, BLOCK_L).to(tl.int64)
        v = tl.load(v_ptr + i * v_stride_i + at[:, None] * v_stride_l, at[:, None] < count, 0.0)
        inside = (at[:, None] < count) & (d[None, :] < width)
        a = tl.load(columns[None, :] + (first + at[:, None]) * a_stride_r, inside, 0.0)
        acc += v.to(tl.float32) * a.to(tl.float32)
    tl.store(out_ptr + i * width + d, narrow(tl.sum(acc, 0), out_ptr.dtype.element_ty), d < width)
    require(possible, _MESSAGE)


@triton.jit(do_not_specialize=["rows", "length", "segments"], do_not_specialize_on_alignment=["offsets_ptr"])
def _jagged_backward_kernel(
    dout_ptr, v_ptr, a_ptr, offsets_ptr, after_ptr, dv_ptr, da_ptr, rows, length, segments, heads, width,
    v_stride_i, v_stride_l, a_stride_r, a_stride_c,
    BLOCK_L: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes a block of rows, whoever owns them, so that every row of da is written once."""
    head = (tl.program_id(0) % heads).to(tl.int64)
    row = (tl.program_id(0) // heads).to(tl.int64) * BLOCK_L + tl.arange(0, BLOCK_L)[:, None]
    segment = tl.load(after_ptr + row, row < rows, 0).to(tl.int64) - 1
    used = (segment >= 0) & (segment < segments)
    at = row - tl.maximum(tl.load(offsets_ptr + segment, used, 0), 0)
    used &= (at >= 0) & (at < length)
    i = segment * heads + head
    v = tl.load(v_ptr + i * v_stride_i + at * v_stride_l, used, 0.0).to(tl.float32)
    dv = tl.zeros((BLOCK_L, 1), tl.float32)
    for start in range(0, width, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)[None, :]
        column = head * width + d
        dout = tl.load(dout_ptr + i * width + d, used & (d < width), 0.0).to(tl.float32)
        if dv_ptr is not None:
            a = tl.load(a_ptr + row * a_stride_r + column * a_stride_c, used & (d < width), 0.0)
            dv += tl.sum(dout * a.to(tl.float32), 1, keep_dims=True)
        if da_ptr is not None:
            da = narrow(v * dout, da_ptr.dtype.element_ty)
            tl.store(da_ptr + row * heads * width + column, da, (row < rows) & (d < width))
    if dv_ptr is not None:
        tl.store(dv_ptr + i * length + at, narrow(dv, dv_ptr.dtype.element_ty), used)


def head_shape(v: Tensor, a: Tensor, offsets: Tensor) -> tuple[int, int]:
    """Returns the number of heads H and their width D. With no segment at all, H is taken as 1."""
    heads = max(v.shape[0] // max(offsets.shape[0] - 1, 1), 1)
    return heads, a.shape[1] // heads


def _blocks(width: int) -> dict[str, int]:
    block_d = min(power_of_two(width), 128)
    return {"BLOCK_L": min(_TILE_ELEMENTS // block_d, 256), "BLOCK_D": block_d}


def _assert_offsets(offsets: Tensor, rows: int) -> None:
    """Asserts what the forward kernel does, for the paths that do not launch it."""
    rising = (offsets[1:] >= offsets[:-1]).all()
    assert_async((offsets[0] == 0) & rising & (offsets[-1] <= rows), _BAD_OFFSETS)


def jagged_forward(v: Tensor, a: Tensor, offsets: Tensor) -> Tensor:
    heads, width = head_shape(v, a, offsets)
    out = v.new_empty(len(v), width)
    if out.numel():
        blocks = _blocks(width)
        grid = (len(v) * cdiv(width, blocks["BLOCK_D"]),)
        sizes = len(a), v.shape[1], heads, width, *v.stride(), *a.stride()
        launch(_jagged_kernel, grid, v.device, v, a, offsets.contiguous(), out, *sizes, **blocks, **ASSERTING)
    else:
        _assert_offsets(offsets, len(a))
    return out


def jagged_backward(
    dout: Tensor, v: Tensor, a: Tensor, offsets: Tensor, needs_dv: bool, needs_da: bool
) -> tuple[Tensor | None, Tensor | None]:
    heads, width = head_shape(v, a, offsets)
    dv = v.new_zeros(v.shape) if needs_dv else None
    da = a.new_empty(a.shape) if needs_da else None
    if a.numel():
        offsets = offsets.contiguous()
        after = torch.searchsorted(offsets, torch.arange(len(a), device=a.device), right=True, out_int32=True)
        blocks = _blocks(width)
        grid = (cdiv(len(a), blocks["BLOCK_L"]) * heads,)
        tensors = dout.contiguous(), v, a, offsets, after, dv, da
        sizes = len(a), v.shape[1], len(offsets) - 1, heads, width, *v.stride(), *a.stride()
        launch(_jagged_backward_kernel, grid, v.device, *tensors, *sizes, **blocks)
    return dv, da


def jagged_forward_torch(v: Tensor, a: Tensor, offsets: Tensor) -> Tensor:
    """Autograd differentiates this fallback. Positions past a segment's end read an appended row of zeros."""
    heads, width = head_shape(v, a, offsets)
    segments, rows, length = offsets.shape[0] - 1, a.shape[0], v.shape[1]
    _assert_offsets(offsets, rows)
    offsets = offsets.clamp(0, rows)
    row_BL = offsets[:-1, None] + torch.arange(length, device=v.device)
    used_BL = row_BL < offsets[1:, None]
    a_BLHD = F.pad(a, (0, 0, 0, 1))[row_BL.where(used_BL, rows)].reshape(segments, length, heads, width)
    v_BLH = v.reshape(segments, heads, length).mT.where(used_BL[..., None], 0)
    return (wide(v_BLH[..., None]) * wide(a_BLHD)).sum(1).to(v.dtype).reshape(v.shape[0], width)
