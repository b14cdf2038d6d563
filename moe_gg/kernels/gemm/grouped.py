"""The entry points of the grouped GEMMs. Rows that belong to no group are neither read nor written."""

from collections.abc import Hashable

import torch
from torch import Tensor

from moe_gg.formats import Quantized
from moe_gg.kernels.cast.launcher import cast_weight
from moe_gg.kernels.epilogue.alone import finish
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.gemm import fallback
from moe_gg.kernels.gemm.operands import Operand, Problem, describe
from moe_gg.kernels.gemm.select import FALLBACK, Choice, casts_first, select
from moe_gg.kernels.permute import gather_rows, gather_rows_torch
from moe_gg.kernels.plan import Plan, plan_tiled, plan_tiled_torch
from moe_gg.recipe import Cast
from moe_gg.runtime.launch import compiling_only, label
from moe_gg.runtime.target import Target

_compiled: set[Hashable] = set()  # the kinds of call that `_compile_both_ways` has seen


def _readable(operand: Operand, choice: Choice, plan: Plan, target: Target) -> Operand:
    if operand.tokens is None or choice.gathers:
        return operand
    return Operand(target.pick(gather_rows, gather_rows_torch)(operand.data, operand.tokens, plan))


def _compile_both_ways(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> None:
    """Compiles a GEMM with its weight cast in the loop and before it, so that no later token count has to."""
    assert w.format is not None
    given = (each is None for each in (a.tokens, epilogue.bias, epilogue.p))
    work = epilogue.dtype, epilogue.activation, epilogue.keep, epilogue.casts, *given
    if (kind := (w.data.device, w.data.shape, w.data.stride(), w.format, *work)) not in _compiled:
        with compiling_only():
            gemm(a, w, plan, epilogue, target, in_loop=True)
            gemm(a, Operand(cast_weight(w.data, Cast(w.format), plan=plan)), plan, epilogue, target)
        _compiled.add(kind)


def gemm(
    a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target, in_loop: bool = False
) -> Outputs:
    """Computes `a[rows of g] @ w[g].T` and its epilogue. `w` is [G, N, K] with any strides.

    A weight that names a `format` is cast to it: in the main loop if rows are few, or with `in_loop`.
    Its epilogue can have no update.
    """
    if w.format is not None and not in_loop:
        if aligned := describe(a, False, False).aligned:
            _compile_both_ways(a, w, plan, epilogue, target)
        if not aligned or casts_first(w, a.height):
            w = Operand(cast_weight(w.data, Cast(w.format), plan=plan))
    choice = FALLBACK
    if target.kernels:
        kinds = describe(a, False, False), describe(w, False, True)
        forward, cast = epilogue.h is None, epilogue.casts.a
        by_tile = epilogue.casts_by_tile(w.values.shape[-2] if epilogue.h is None else epilogue.h.shape[1])
        casts = (
            cast.format if cast and not cast.via and by_tile and forward else None,
            by_tile and not forward,
        )
        choice = select(Problem(False, *kinds, epilogue.dtype, *casts), target)
    a = _readable(a, choice, plan, target)
    fused = epilogue if choice.fuses else Epilogue(epilogue.dtype, epilogue.bias, update=epilogue.update)
    label(gemm=choice.name)
    out = choice.launchers.gemm(a, w, plan, fused, target)
    label()
    del a, w
    return out if choice.fuses else finish(out.y, plan, epilogue, target)


def wgrad(
    dy: Operand, x: Operand, plan: Plan, target: Target, result: torch.dtype | Tensor, overwrite: bool = False
) -> Tensor:
    """Computes `dy[rows of g].T @ x[rows of g]` [G, N, K], 0 for an empty group. Casts are along axis 0.

    `result` is its dtype, or a tensor to add it to or to `overwrite`. That tensor starts on 16 bytes, and is
    contiguous or, if the operands are plain, a slice of one that is.
    """
    stored, choice = dy.is_stored or x.is_stored, FALLBACK
    adds = isinstance(result, Tensor) and not overwrite
    dtype = result.dtype if isinstance(result, Tensor) else result
    if target.kernels:
        kinds = describe(dy, True, False), describe(x, True, True)
        choice = select(Problem(True, *kinds, dtype), target)
    if isinstance(dy.values, Quantized) and not stored:  # decoded columns are padded to whole tiles
        plan = target.pick(plan_tiled, plan_tiled_torch)(plan, dy.data.shape[0])
    dy, x = _readable(dy, choice, plan, target), _readable(x, choice, plan, target)
    if not target.kernels:
        dw = fallback.wgrad(dy, x, plan, dtype)
        if not isinstance(result, Tensor):
            return dw
        return result.add_(dw) if adds else result.copy_(dw)
    if not isinstance(result, Tensor):
        result = x.data.new_empty(plan.groups.shape[0], dy.values.shape[1], x.values.shape[1], dtype=dtype)
    label(gemm=choice.name)
    choice.launchers.wgrad(dy, x, plan, result, adds, target)
    label()
    return result
