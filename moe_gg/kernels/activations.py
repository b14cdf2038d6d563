"""The activation and its derivative as steps of their own, for products that have no such epilogue."""

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels import epilogues
from moe_gg.kernels.combine import gather_rows
from moe_gg.kernels.epilogues import Buffers, activation_gradient_torch
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import cdiv, launch, tl, triton, wide

_ROWS, _COLUMNS = 16, 128


@triton.jit
def _place(end_ptr, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    blocks = tl.cdiv(width, COLUMNS)
    rows, block = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS), tl.program_id(0) % blocks
    return 0, rows, tl.load(end_ptr), block * COLUMNS + tl.arange(0, COLUMNS), block


@triton.jit
def _activate(end_ptr, io, ACT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    place = _place(end_ptr, io.width, ROWS, COLUMNS)
    gate, up = epilogues.load_h(place, io, ACT)
    epilogues.activate(gate.to(tl.float32), up.to(tl.float32), place, io, ACT)


@triton.jit
def _activate_backward(da_ptr, end_ptr, io, ACT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    place = _place(end_ptr, io.width, ROWS, COLUMNS)
    rows, columns, mask = epilogues.spread(place, io.width)
    da = tl.load(da_ptr + rows.to(tl.int64) * io.width + columns, mask, 0.0)
    epilogues.activate_backward(da.to(tl.float32), None, place, io, ACT)


def _grid(t: Tensor) -> tuple[int]:
    return (cdiv(t.shape[0], _ROWS) * cdiv(t.shape[1], _COLUMNS),)


def activate(h: Tensor, plan: Plan, activation: Activation) -> Tensor:
    a = h.new_empty(h.shape[0], h.shape[1] // (1 + activation.gated))
    io = Buffers(a.shape[1], a=a, h=h)
    launch(_activate, _grid(a), h.device, plan.groups[-1, 1], io, activation, _ROWS, _COLUMNS)
    return a


def activate_torch(h: Tensor, plan: Plan, activation: Activation) -> Tensor:
    return activation(wide(h)).to(h.dtype)


def backward_buffers(h: Tensor, p: Tensor | None, plan: Plan, width: int, columns: int) -> Buffers:
    """For the `activate_backward` epilogue, called on `columns` columns at a time."""
    io = Buffers(width, torch.empty_like(h), h.new_empty(h.shape[0], width), h=h)
    return with_router_weights(io, p, plan, columns)


def with_router_weights(io: Buffers, p: Tensor | None, plan: Plan, columns: int) -> Buffers:
    """`io` with p by row, and room for one part of dp for every `columns` columns."""
    if p is None:
        return io
    assert io.h is not None
    return io._replace(
        p=gather_rows(p.reshape(-1, 1), plan._replace(tokens=plan.slots)),
        dp=io.h.new_empty(io.h.shape[0], cdiv(io.width, columns), dtype=torch.float32),
    )


def activate_backward(
    da: Tensor, plan: Plan, activation: Activation, h: Tensor, p: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the unweighted da and the router's weights p: dh, p * a, and partial sums of dp, by row."""
    io = backward_buffers(h, p, plan, da.shape[1], _COLUMNS)
    assert io.y is not None and io.a is not None
    launch(_activate_backward, _grid(da), h.device, da, plan.groups[-1, 1], io, activation, _ROWS, _COLUMNS)
    return io.y, io.a, io.dp


def activate_backward_torch(
    da: Tensor, plan: Plan, activation: Activation, h: Tensor, p: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    da, a = wide(da), activation(wide(h))
    dh = activation_gradient_torch(da, wide(h), activation)
    if p is None:
        return dh.to(h.dtype), a.to(h.dtype), None
    p_R1 = p.flatten()[plan.slots, None]
    return (p_R1 * dh).to(h.dtype), (p_R1 * a).to(h.dtype), (da * a).sum(1, keepdim=True)
