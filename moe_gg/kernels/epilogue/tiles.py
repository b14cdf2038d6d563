"""Finishes a GEMM's tile before it reaches memory: the bias, the activation, and its derivative.

The portable kernels, the Gluon kernels and the stand-alone activation steps all call these functions, so they
create no tensor from nothing: Gluon would need its layout. Each takes

- `value`, fp32 [rows, columns], and `up`: the up columns if `value` holds gate columns, and otherwise None;
- `place`: the group, the row numbers, the group's end row, the column numbers, and the number of that
  block of columns;
- `io`, a `Buffers`, and `ACT`, an `Activation` or None.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.language import INTERPRETED, narrow
from moe_gg.kernels.permute import gather_rows
from moe_gg.kernels.plan import Plan
from moe_gg.runtime import TritonKernel, tl, triton
from moe_gg.runtime.launch import cdiv


class Buffers(NamedTuple):
    """Contiguous tensors that an epilogue reads or writes; None for those it does not."""

    width: int  # N, or F where there is an activation
    y: Tensor | None = None  # the GEMM's result, h, or dh
    a: Tensor | None = None  # the activation; in backward, times p
    bias: Tensor | None = None
    h: Tensor | None = None
    p: Tensor | None = None  # by row
    dp: Tensor | None = None  # [rows, blocks of columns]: partial sums


class TileWork(NamedTuple):
    """Holds an `Epilogue` in the form that a kernel takes: its function and its buffers."""

    function: TritonKernel
    io: Buffers
    activation: Activation | None = None

    @property
    def paired(self) -> bool:
        """Whether the GEMM's columns are pairs of gate and up."""
        return self.function is activate and self.activation is not None and self.activation.gated

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.io.y, self.io.a, self.io.dp)


def tile_work(like: Tensor, M: int, N: int, plan: Plan, epilogue: Epilogue, columns: int) -> TileWork:
    """Allocates the results of an [M, N] GEMM. The derivative is called on `columns` columns at a time."""
    dtype, bias, activation, keep, _, h, p, _ = epilogue
    if h is not None:
        io = Buffers(N, torch.empty_like(h), h.new_empty(M, N), h=h)
        return TileWork(activate_backward, with_router_weights(io, p, plan, columns), activation)
    bias = None if bias is None else bias.contiguous()
    y = like.new_empty(M, N, dtype=dtype) if keep or activation is None else None
    if activation is None:
        return TileWork(store, Buffers(N, y, bias=bias))
    a = like.new_empty(M, N // (1 + activation.gated), dtype=dtype)
    return TileWork(activate, Buffers(a.shape[1], y, a, bias), activation)


def with_router_weights(io: Buffers, p: Tensor | None, plan: Plan, columns: int) -> Buffers:
    """Adds to `io` the router's weights by row, and room for a part of dp for every `columns` columns."""
    if p is None or plan.slots is None:
        return io
    p_R1 = gather_rows(p.reshape(-1, 1), plan.slots, plan)
    return io._replace(p=p_R1, dp=p.new_empty(len(p_R1), cdiv(io.width, columns), dtype=torch.float32))


@triton.jit
def _sigmoid(x, FACTOR: tl.constexpr):
    if INTERPRETED:
        return 1 / (1 + tl.exp(-FACTOR * x))
    else:  # tl.sigmoid spends as many instructions again on subnormals
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        exponent = x * (-1.4426950408889634 * FACTOR)
        return tl.inline_asm_elementwise(code, "=f,f", [exponent], tl.float32, True, 1)


@triton.jit
def _curve(g, ACT: tl.constexpr):
    """Returns the activation's function of g, and its slope."""
    clamped = g
    if ACT.limit is not None:
        clamped = tl.where(g > ACT.limit, ACT.limit, g)
    if ACT.function == "silu":
        s = _sigmoid(clamped, ACT.alpha)
        value = clamped * s
        slope = s + ACT.alpha * value * (1 - s)
    elif ACT.function == "gelu":
        s = 0.5 + 0.5 * tl.erf(clamped * 0.7071067811865476)
        value = clamped * s
        slope = s + clamped * 0.3989422804014327 * tl.exp(-0.5 * clamped * clamped)
    elif ACT.function == "gelu_tanh":
        square = 0.044715 * clamped * clamped
        s = _sigmoid(clamped * (1 + square), 1.5957691216057308)
        value = clamped * s
        slope = s + value * (1 - s) * 1.5957691216057308 * (1 + 3 * square)
    else:
        value = tl.where(clamped < 0, 0.0, clamped)
        if ACT.function == "relu":
            slope = (clamped > 0).to(tl.float32)
        else:
            slope = 2 * value
            value *= value
    if ACT.limit is not None:
        slope = tl.where(g > ACT.limit, 0.0, slope)
    return value, slope


@triton.jit
def _factor(up, ACT: tl.constexpr):
    if ACT.limit is not None:
        up = tl.where(up > ACT.limit, ACT.limit, tl.where(up < -ACT.limit, -ACT.limit, up))
    if ACT.offset != 0:
        up += ACT.offset
    return up


@triton.jit
def activation_value(gate, up, ACT: tl.constexpr):
    value, _ = _curve(gate, ACT)
    if ACT.gated:
        value *= _factor(up, ACT)
    return value


@triton.jit
def activation_gradients(da, gate, up, ACT: tl.constexpr):
    """Returns the activation and the gradients of gate and up. If ungated, ignore `up` and its gradient."""
    value, slope = _curve(gate, ACT)
    d_gate, d_up = da * slope, da * value
    if ACT.gated:
        if ACT.limit is not None:
            d_up = tl.where(tl.abs(up) > ACT.limit, 0.0, d_up)
        factor = _factor(up, ACT)
        d_gate *= factor
        value *= factor
    return value, d_gate, d_up


@triton.jit
def gate_offsets(rows, columns, width, ACT: tl.constexpr):
    """Returns the offsets of gate values in a contiguous h, and the distance to their up values."""
    if not ACT.gated:
        return rows.to(tl.int64) * width + columns, 0
    elif ACT.interleaved:
        return 2 * (rows.to(tl.int64) * width + columns), 1
    else:
        return rows.to(tl.int64) * (2 * width) + columns, width


@triton.jit
def _put(pointers, value, mask):
    tl.store(pointers, narrow(value, pointers.dtype.element_ty), mask)


@triton.jit
def spread(place, width):
    """Returns a place's rows [rows, 1] and columns [1, columns], and the mask of its real elements."""
    _, rows, end, columns, _ = place
    return rows[:, None], columns[None, :], (rows[:, None] < end) & (columns[None, :] < width)


@triton.jit
def store(value, up, place, io, ACT: tl.constexpr):
    rows, columns, mask = spread(place, io.width)
    if io.bias is not None:
        bias_ptr = io.bias + place[0].to(tl.int64) * io.width
        value += tl.load(bias_ptr + columns, columns < io.width).to(tl.float32)
    _put(io.y + rows.to(tl.int64) * io.width + columns, value, mask)


@triton.jit
def _word_of(low, high, dtype: tl.constexpr):
    """Rounds two values to a 16-bit dtype, as the halves of one word."""
    if low.dtype == tl.float32 and dtype == tl.bfloat16 and not INTERPRETED:  # four times as fast as singly
        code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(code, "=r,f,f", [low, high], tl.uint32, True, 1)
    else:
        bits = narrow(high, dtype).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return bits | narrow(low, dtype).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def _store_h(gate, up, place, io, ACT: tl.constexpr):
    """Stores h or dh. Interleaved 16-bit values go in pairs, since with a stride each would go alone."""
    rows, columns, mask = spread(place, io.width)
    dtype: tl.constexpr = io.y.dtype.element_ty
    if ACT.gated and ACT.interleaved and dtype.primitive_bitwidth == 16:
        words_ptr = io.y.to(tl.pointer_type(tl.uint32)) + rows.to(tl.int64) * io.width + columns
        tl.store(words_ptr, _word_of(gate, up, dtype), mask)
    else:
        offsets, gap = gate_offsets(rows, columns, io.width, ACT)
        _put(io.y + offsets, gate, mask)
        if ACT.gated:
            _put(io.y + offsets + gap, up, mask)


@triton.jit
def _pre_activation(value, place, io, ACT: tl.constexpr, UP: tl.constexpr):
    """Adds the bias. The result is rounded as h is, so that backward finds the same activation."""
    if io.bias is not None:
        columns = place[3][None, :]
        at, gap = gate_offsets(place[0], columns, io.width, ACT)
        value += tl.load(io.bias + at + UP * gap, columns < io.width).to(tl.float32)
    return narrow(value, io.a.dtype.element_ty)


@triton.jit
def activate(value, up, place, io, ACT: tl.constexpr):
    rows, columns, mask = spread(place, io.width)
    gate = _pre_activation(value, place, io, ACT, 0)
    up = _pre_activation(up, place, io, ACT, 1) if ACT.gated else gate
    if io.y is not None:
        _store_h(gate, up, place, io, ACT)
    a = activation_value(gate.to(tl.float32), up.to(tl.float32), ACT)
    _put(io.a + rows.to(tl.int64) * io.width + columns, a, mask)


@triton.jit
def halves_of(words, dtype: tl.constexpr):
    """Splits 32-bit words into their two 16-bit values."""
    return words.to(tl.int16).to(dtype, bitcast=True), (words >> 16).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def load_h(place, io, ACT: tl.constexpr):
    """Loads h's gate and up values; if ungated, h twice."""
    rows, columns, mask = spread(place, io.width)
    dtype: tl.constexpr = io.h.dtype.element_ty
    if ACT.gated and ACT.interleaved and dtype.primitive_bitwidth == 16:
        words_ptr = io.h.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64) * io.width + columns
        return halves_of(tl.load(words_ptr, mask, 0), dtype)
    else:
        offsets, gap = gate_offsets(rows, columns, io.width, ACT)
        gate = tl.load(io.h + offsets, mask, 0.0)
        return gate, tl.load(io.h + offsets + gap, mask, 0.0) if ACT.gated else gate


@triton.jit
def load_p(rows, end, io):
    return rows if io.p is None else tl.load(io.p + rows, rows < end, 0.0).to(tl.float32)


@triton.jit
def differentiate(da, gate, up, place, io, ACT: tl.constexpr, p=None):
    """From the unweighted `da`: store this tile's share of dp = <da, a>; return p * a and dh's two parts.

    Past the last column `da` must be zero.
    """
    _, rows, end, _, block = place
    if io.p is None:
        return activation_gradients(da, gate, up, ACT)
    else:
        p = (load_p(rows, end, io) if p is None else p)[:, None]
        a, d_gate, d_up = activation_gradients(p * da, gate, up, ACT)
        blocks = (io.width + da.shape[1] - 1) // da.shape[1]
        dp_ptr = io.dp + rows.to(tl.int64) * blocks + block
        tl.store(dp_ptr, tl.sum(da * a, 1), (rows < end) & (block < blocks))
        return p * a, d_gate, d_up


@triton.jit
def store_gradients(a, d_gate, d_up, place, io, ACT: tl.constexpr):
    rows, columns, mask = spread(place, io.width)
    if io.a is not None:
        _put(io.a + rows.to(tl.int64) * io.width + columns, a, mask)
    if io.y is not None:
        _store_h(d_gate, d_up, place, io, ACT)


@triton.jit
def activate_backward(value, loaded, place, io, ACT: tl.constexpr):
    """`loaded` holds this place's gate values, up values and p, if the caller has prefetched them."""
    gate, up, p = load_h(place, io, ACT) + (load_p(place[1], place[2], io),) if loaded is None else loaded
    a, d_gate, d_up = differentiate(value, gate.to(tl.float32), up.to(tl.float32), place, io, ACT, p)
    store_gradients(a, d_gate, d_up, place, io, ACT)
