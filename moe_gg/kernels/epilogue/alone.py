"""The activation and its derivative as steps of their own, for GEMMs that have no such epilogue."""

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels.epilogue import casting, tiles
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.language import wide
from moe_gg.kernels.plan import Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch
from moe_gg.runtime.target import Target

_ROWS, _COLUMNS = 16, 128


@triton.jit
def _place(end_ptr, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    blocks = tl.cdiv(width, COLUMNS)
    rows, block = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS), tl.program_id(0) % blocks
    return 0, rows, tl.load(end_ptr), block * COLUMNS + tl.arange(0, COLUMNS), block


@triton.jit
def _activate(end_ptr, io, ACT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    place = _place(end_ptr, io.width, ROWS, COLUMNS)
    gate, up = tiles.load_h(place, io, ACT)
    tiles.activate(gate.to(tl.float32), up.to(tl.float32), place, io, ACT)


@triton.jit
def _activate_backward(da_ptr, end_ptr, io, ACT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    place = _place(end_ptr, io.width, ROWS, COLUMNS)
    rows, columns, mask = tiles.spread(place, io.width)
    da = tl.load(da_ptr + rows.to(tl.int64) * io.width + columns, mask, 0.0)
    tiles.activate_backward(da.to(tl.float32), None, place, io, ACT)


def finish(y: Tensor, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    """Runs the activation or its derivative on a GEMM's contiguous result y, which already has its bias."""
    activation, h = epilogue.activation, epilogue.h
    if activation is None:
        return Outputs(y)
    if not target.kernels:
        return finish_torch(y, plan, epilogue)
    if epilogue.casts_by_tile((y if h is None else h).shape[1]):
        return (casting.activate if h is None else casting.activate_backward)(y, plan, epilogue, target)
    if h is None:
        a = y.new_empty(y.shape[0], y.shape[1] // (1 + activation.gated))
        kernel, out = _activate, Outputs(y if epilogue.keep else None, a)
        arguments: tuple[object, ...] = plan.ends[-1], tiles.Buffers(a.shape[1], a=a, h=y)
    else:
        work = tiles.tile_work(y, y.shape[0], y.shape[1], plan, epilogue, _COLUMNS)
        kernel, out, arguments = _activate_backward, work.outputs, (y, plan.ends[-1], work.io)
    grid = (cdiv(out.a.shape[0], _ROWS) * cdiv(out.a.shape[1], _COLUMNS),)
    launch(kernel, grid, y.device, *arguments, activation, _ROWS, _COLUMNS)
    return out


def finish_torch(y: Tensor, plan: Plan, epilogue: Epilogue) -> Outputs:
    activation, h, p = epilogue.activation, epilogue.h, epilogue.p
    assert activation is not None
    if h is None:
        return Outputs(y if epilogue.keep else None, activation(wide(y)).to(y.dtype))
    da, a = wide(y), activation(wide(h))
    dh = _gradient(da, wide(h), activation)
    if p is None:
        return Outputs(dh.to(h.dtype), a.to(h.dtype))
    p_R1 = p.flatten()[plan.slots, None]
    return Outputs((p_R1 * dh).to(h.dtype), (p_R1 * a).to(h.dtype), (da * a).sum(1, keepdim=True))


def _slope(g: Tensor, activation: Activation) -> Tensor:
    if activation.function == "silu":
        s = torch.sigmoid(activation.alpha * g)
        return s + activation.alpha * g * s * (1 - s)
    if activation.function in ("gelu", "gelu_tanh"):
        approximate = "none" if activation.function == "gelu" else "tanh"
        return torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate=approximate)
    return (g > 0).to(g.dtype) if activation.function == "relu" else 2 * g.relu()


def _gradient(da: Tensor, h: Tensor, activation: Activation) -> Tensor:
    """Computes dh by an explicit formula, so that it can be traced inside a backward pass."""
    limit = float("inf") if activation.limit is None else activation.limit
    gate, up = activation._split(h) if activation.gated else (h, h)
    d_gate = torch.where(gate > limit, 0, da * _slope(gate, activation))
    if not activation.gated:
        return d_gate
    d_gate = d_gate * (up.clamp(-limit, limit) + activation.offset)
    d_up = torch.where(up.abs() > limit, 0, da * activation._gate(gate))
    return torch.stack([d_gate, d_up], -1 if activation.interleaved else -2).flatten(-2)
