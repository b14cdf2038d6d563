"""The experts' two passes, written once for every recipe, GPU and backend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.kernels import permute
from moe_gg.kernels.epilogue.request import Casts, Epilogue
from moe_gg.kernels.gemm.grouped import gemm
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.plan import Plan, make_plan, restore_plan, save_plan
from moe_gg.layers.experts import lora, projection
from moe_gg.layers.experts.projection import Projection, Wanted, by_expert, project, weight_for
from moe_gg.layers.experts.run import Run
from moe_gg.recipe import Recipe
from moe_gg.runtime.crossing import crosses
from moe_gg.runtime.launch import label
from moe_gg.runtime.launch_cache import holds_no_tensor
from moe_gg.runtime.target import target_of


@crosses
@holds_no_tensor
class Settings(NamedTuple):
    recipe: Recipe
    activation: Activation | None  # None for a single product, with no down projection
    backend: str
    dtype: torch.dtype
    out_dtype: torch.dtype


@crosses
class Inputs(NamedTuple):
    """Tokens x [T, D] with the router's weights p [T, K], or rows x sorted by group with no p."""

    x: Tensor
    p: Tensor | None
    up: Projection
    down: Projection | None = None
    seeds: Tensor | None = None  # for stochastic rounding
    spare_rows: int = 0  # that padding has added


@crosses
@holds_no_tensor
class Needs(NamedTuple):
    x: torch.dtype | None
    p: torch.dtype | None
    up: Wanted
    down: Wanted


def _run(settings: Settings, inputs: Inputs, plan: Plan, num_rows: int, h_width: int) -> Run:
    seeds = [] if inputs.seeds is None else list(inputs.seeds.split(1))
    target = target_of(inputs.x.device, settings.backend)
    return Run(plan, target, settings.recipe, settings.dtype, num_rows, h_width, seeds)


def _by_token(y_RD: Tensor, p_TK: Tensor | None, run: Run, weighted: bool) -> Tensor:
    """Each token's sum over its rows; or, for sorted rows, those rows with zeros after the last group."""
    label("combine")
    if run.plan.rows is None or p_TK is None:
        return run.target.pick(permute.zero_tail, permute.zero_tail_torch)(y_RD, run.plan)
    combine = run.target.pick(permute.combine, permute.combine_torch)
    return combine(y_RD, run.plan.rows.view(p_TK.shape), p_TK if weighted else None)


def forward(settings: Settings, inputs: Inputs, routes: Tensor, num_rows: int, keep: bool) -> list[Any]:
    """The result and, if there is a backward pass to `keep` them for, h, each LoRA's u, and the plan."""
    x_TD, p_TK, up, down = inputs[:4]
    (E, h_width, _), h_RH, u_down = up.weight.shape, None, None
    label("plan")
    plan = make_plan(routes, E, num_rows, target_of(x_TD.device, settings.backend))
    run = _run(settings, inputs, plan, num_rows, h_width)
    if keep and p_TK is not None and run.target.kernels:  # here, where a played tape does not pay for it
        permute.compile_add_tokens(x_TD, p_TK, routes)
    if down is None:
        y_RD, _, u_up = project(x_TD, up, None, run, Epilogue(settings.out_dtype), casting=False)
    else:
        activating = Epilogue(run.dtype, None, settings.activation, keep)
        h_RH, a_RF, u_up = project(x_TD, up, None, run, activating, casting=down.lora is None)
        y_RD, _, u_down = project(a_RF, down, p_TK, run, Epilogue(run.dtype), casting=False)
    out = _by_token(y_RD, p_TK, run, weighted=True)
    return [out, h_RH, u_up, u_down, *save_plan(plan, run.target)] if keep else [out]


def backward(settings: Settings, inputs: Inputs, dout: Tensor, needs: Needs, sums: Any, *kept: Any) -> list:
    """The gradients of x and p, and of each projection's weight, bias and two factors.

    A weight's is added to its tensor in `sums` instead, where it has one.
    Large intermediates are dropped as soon as they have served, which sets the peak memory.
    """
    (x_TD, p_TK, up, down), (h, u_up, u_down, *plan) = inputs[:4], kept
    (E, _, h_width), R = up.weight.shape, (x_TD if h is None else h).shape[0]
    run, dgrad = _run(settings, inputs, restore_plan(plan, E, R, p_TK), R, h_width), settings.recipe.dgrad
    dx_TD = dp_TK = dw_up = da_up = dw_down = dbias_down = da_down = db_down = dh_casts = None
    if p_TK is not None and run.target.kernels:
        permute.compile_add_tokens(x_TD, p_TK, dout)

    label("down dgrad")
    dh = dy = by_expert(dout, dgrad, run)
    if down is not None and settings.activation is not None:
        w, update = weight_for(down, dgrad, run), lora.backward(dy, down.lora, run)
        dy_rows, dy_columns = projection.cast_gradient(dy, dgrad, needs.down, run, meets=w)
        casts = Casts() if up.lora or down.lora else projection.derivative_casts(needs.up, needs.down, run)
        epilogue = Epilogue(run.dtype, None, settings.activation, bool(needs.up.bias), casts, h, p_TK, update)
        dh_RH, pa_RF, dp_parts, dh_casts = gemm(dy_rows, w, run.plan, epilogue, run.target)
        dh = Operand(dh_RH)
        del dy_rows, w, dh_RH

        label("down wgrad")
        da_down = needs.down.a and lora.a_gradient(Operand(pa_RF), update, down.lora, run)
        db_down = needs.down.b and lora.b_gradient(dy, u_down, down.lora, run)
        if needs.down.weight:
            pa_RF = projection.cast_input(Operand(pa_RF), run)
            dw_down = projection.weight_gradient(dy_columns, pa_RF, needs.down, sums[1], run)
        del pa_RF, dy_columns
        label("biases and p")
        dbias_down = projection.bias_gradient(dy, p_TK, needs.down, run)
        dp_TK = projection.router_gradient(dp_parts, dy, down.bias, p_TK, needs.p, run) if needs.p else None
    del dy
    dbias_up = projection.bias_gradient(dh, None, needs.up, run)

    label("up dgrad")
    update = lora.backward(dh, up.lora, run) if needs.x or needs.up.a else None
    db_up = needs.up.b and lora.b_gradient(dh, u_up, up.lora, run)
    made = dh_casts and [Operand(each) for each in dh_casts]
    dh_rows, dh_columns = made or projection.cast_gradient(dh, dgrad if needs.x else None, needs.up, run)
    del dh, dh_casts, made
    if needs.x:
        epilogue = Epilogue(run.dtype, update=update)
        dx_RD = gemm(dh_rows, weight_for(up, dgrad, run), run.plan, epilogue, run.target).y
        dx_TD = _by_token(dx_RD, p_TK, run, weighted=False).to(needs.x)
        del dx_RD
    del dh_rows

    label("up wgrad")
    if needs.up.a:
        da_up = lora.a_gradient(Operand(x_TD.to(run.dtype), run.plan.tokens), update, up.lora, run)
    if needs.up.weight:
        x = projection.cast_input(by_expert(x_TD, run.recipe.wgrad, run), run)
        dw_up = projection.weight_gradient(dh_columns, x, needs.up, sums[0], run)
    return [dx_TD, dp_TK, dw_up, dbias_up, da_up, db_up, dw_down, dbias_down, da_down, db_down]
