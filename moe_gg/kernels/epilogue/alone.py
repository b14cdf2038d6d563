"""The activation and its derivative as steps of their own, for GEMMs that have no such epilogue."""

from torch import Tensor

from moe_gg.kernels.epilogue import casting, tiles
from moe_gg.kernels.epilogue.fallback import finish_torch
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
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
