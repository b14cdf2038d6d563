"""The experts' forward and backward passes, written once for every recipe and for either set of steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.steps import Gathered, Operand, Pass, Steps, Wanted, Weight
from moe_gg.recipe import Recipe

FORWARD_SEEDS, BACKWARD_SEEDS = 4, 8  # at least as many as there are casts
# A copy in expert order costs the same whatever the width of h, and gathering in the main loop costs a
# share of the product. On an H100 they meet between 2048 and 4096.
COPY_FROM_WIDTH = 3072


class Settings(NamedTuple):
    recipe: Recipe
    activation: Activation | None  # None for a single product, with no down projection
    dtype: torch.dtype  # of activations, and of products that the recipe does not cast
    out_dtype: torch.dtype


class Inputs(NamedTuple):
    """With a routed plan x is [T, D] and p is [T, K]; otherwise x is sorted by group and p is None."""

    x: Tensor
    p: Tensor | None
    w_up: Weight
    w_down: Weight | None
    b_up: Tensor | None
    b_down: Tensor | None


def _sorted(run: Pass, t: Tensor, uncast: bool, h_width: int) -> Operand:
    """The rows of t by group. Casts gather as they read, and so do products unless they are wide."""
    t = t.to(run.dtype)
    if t.stride(1) != 1 or t.stride(0) == 0:
        t = t.clone(memory_format=torch.contiguous_format)
    if run.plan.tokens is None:
        return t
    return run.steps.gather_rows(t, run.plan) if uncast and h_width >= COPY_FROM_WIDTH else Gathered(t)


def _unsorted(steps: Steps, y: Tensor, plan: Plan, like: Tensor | None, p: Tensor | None) -> Tensor:
    """Rows back in the caller's order. `like` has the slots' shape [T, K]."""
    if plan.rows is None or like is None:
        return steps.zero_tail(y, plan)
    return steps.combine(y, plan.rows.view(like.shape), p)


def forward(
    steps: Steps, settings: Settings, inputs: Inputs, seeds: Tensor | None,
    index: Tensor, num_rows: int, keep: bool,
) -> tuple[Tensor, Tensor | None, Plan]:  # fmt: skip
    """The result, the pre-activation h if there is one to `keep`, and the plan.

    `index` holds expert ids [T, K] or group ends [G]. Groups that share a stack of one weight are merged.
    """
    if index.ndim == 1:
        plan = steps.plan_groups(index, num_rows, inputs.w_up.shape[0] < index.shape[0])
    else:
        plan = steps.plan_routes(index, inputs.w_up.shape[0], num_rows)
    run, product = Pass(steps, plan, settings.recipe, settings.dtype, seeds), settings.recipe.forward
    w = run.weight(inputs.w_up, product)
    x = run.cast_input(_sorted(run, inputs.x, product is None, w.shape[1]), w, w.shape[1], product)[0]
    if settings.activation is None or inputs.w_down is None:
        y, h = run.multiply(x, w, inputs.b_up, settings.out_dtype), None
    else:
        h, a = run.multiply_activate(x, w, inputs.b_up, settings.activation, keep)
        del x, w
        y = run.multiply(a, run.weight(inputs.w_down, product), inputs.b_down)
    return _unsorted(steps, y, plan, inputs.p, inputs.p), h, plan


def _bias_gradient(run: Pass, dy: Operand, p: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """A bias is a weight whose input is always 1, here times the router's weight."""
    if dtype is None:
        return None
    plan = run.plan
    if p is None or plan.slots is None:
        rows = plan.tokens if isinstance(dy, Gathered) else dy
        assert isinstance(rows, Tensor)
        column = rows.new_ones(rows.shape[0], 1, dtype=run.dtype)
    else:
        column = run.steps.gather_rows(p.reshape(-1, 1).to(run.dtype), plan._replace(tokens=plan.slots))
    return run.weight_gradient(dy, column, dtype)[..., 0]


def backward(
    steps: Steps, settings: Settings, inputs: Inputs, seeds: Tensor | None,
    d_out: Tensor, wanted: Wanted, h: Tensor | None, plan: Plan,
) -> list[Tensor | None]:  # fmt: skip
    """A gradient for each of `inputs`, whose weights are here transposed, as dgrad multiplies by them.

    Large intermediates are dropped as soon as they have served, which sets the peak memory.
    """
    run, dgrad = Pass(steps, plan, settings.recipe, settings.dtype, seeds), settings.recipe.dgrad
    dx = dp = dw_up = dw_down = db_down = dh_casts = None
    wgrad, h_width = settings.recipe.wgrad, inputs.w_up.shape[2]
    dh: Operand | None = _sorted(run, d_out, dgrad is None, h_width)
    if settings.activation is not None:
        assert inputs.w_down is not None and h is not None and dh is not None
        dy, w = dh, run.weight(inputs.w_down, dgrad)
        dy_rows, dy_columns = run.cast_input(dy, w, h_width, dgrad, "left" if wanted.w_down else None)
        dh, dh_casts, a, dp_parts = run.multiply_activate_backward(
            dy_rows, w, settings.activation, h, inputs.p, wanted
        )
        del dy_rows, w
        if wanted.w_down:
            a = run.cast(a, None, "right")[1]
            dw_down = run.weight_gradient(dy_columns, a, wanted.w_down, wanted.down_transposed)
        del a, dy_columns
        db_down = _bias_gradient(run, dy, inputs.p, wanted.b_down)
        if wanted.p and inputs.p is not None and dp_parts is not None:
            if inputs.b_down is not None:
                from_bias = run.multiply(dy, inputs.b_down[:, None].to(run.dtype), dtype=dp_parts.dtype)
                dp_parts = torch.cat([dp_parts, from_bias], 1)
            dp = steps.sum_by_slot(dp_parts, plan.rows, wanted.p).view(inputs.p.shape)
        del dy

    db_up = None if dh is None else _bias_gradient(run, dh, None, wanted.b_up)
    if dh_casts is None:
        assert dh is not None
        dh_casts = run.cast(dh, dgrad if wanted.x else None, "left" if wanted.w_up else None)
    dh_rows, dh_columns = dh_casts
    del dh, dh_casts
    if wanted.x:
        dx = _unsorted(steps, run.multiply(dh_rows, run.weight(inputs.w_up, dgrad)), plan, inputs.p, None)
        dx = dx.to(wanted.x)
    del dh_rows
    if wanted.w_up:
        x = run.cast(_sorted(run, inputs.x, wgrad is None, h_width), None, "right")[1]
        dw_up = run.weight_gradient(dh_columns, x, wanted.w_up, wanted.up_transposed)
    return [dx, dp, dw_up, dw_down, db_up, db_down]
