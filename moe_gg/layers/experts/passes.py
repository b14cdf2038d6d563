"""The experts' two passes, written once for every recipe, GPU and backend.

The forward pass is two ops. `experts_up` makes all that backward needs, so a recomputation can stop there.
Both passes take tokens x [T, D] with the router's weights p [T, K], or rows x sorted by group with no p.
"""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_gg.formats import Quantized, as_bytes
from moe_gg.kernels import permute
from moe_gg.kernels.epilogue.request import Casts, Epilogue
from moe_gg.kernels.gemm.grouped import gemm
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.gemm.select import decodes
from moe_gg.kernels.plan import make_plan, restore_plan, save_plan
from moe_gg.layers.experts import lora, projection
from moe_gg.layers.experts.projection import Projection, Wanted, by_expert, weight_for
from moe_gg.layers.experts.run import Run, Settings, start
from moe_gg.lora import LoRA
from moe_gg.runtime.crossing import crosses
from moe_gg.runtime.launch import label
from moe_gg.runtime.launch_cache import holds_no_tensor
from moe_gg.runtime.target import target_of
from moe_gg.runtime.tensors import Handover

T = TypeVar("T")


class Leaves(NamedTuple, Generic[T]):
    """One value for each tensor that can have a gradient. `a` and `b` are a projection's LoRA factors."""

    x: T
    p: T
    up_weight: T
    up_bias: T
    up_a: T
    up_b: T
    down_weight: T
    down_bias: T
    down_a: T
    down_b: T


@crosses
@holds_no_tensor
class Needs(NamedTuple):
    """The dtype of each gradient that backward is to compute, or None."""

    x: torch.dtype | None
    p: torch.dtype | None
    up: Wanted
    down: Wanted


@crosses
class Activated(NamedTuple):
    """The down projection's input: the activation as its GEMM reads it, and the LoRA's u of it."""

    data: Tensor
    scale: Tensor | None
    global_scale: Tensor | None
    u: Tensor | None


def activated(a: Tensor | Quantized, u: Tensor | None) -> Activated:
    """A cast is handed over as bytes, since Inductor cannot handle every narrow float."""
    if isinstance(a, Tensor):
        return Activated(a, None, None, u)
    return Activated(as_bytes(a.data), None if a.scale is None else as_bytes(a.scale), a.global_scale, u)


def _operand(a: Activated, width: int, run: Run) -> Operand:
    """The inverse of `activated`."""
    if run.recipe.forward is None:
        return Operand(a.data)
    cast, data, scale = run.recipe.forward.left, a.data, a.scale
    if scale is not None:
        data, scale = data.view(cast.format.dtype), scale.view(cast.format.scale_dtype)
    layout = (run.num_rows, width), -1, run.plan.ends, cast.hadamard, cast.seed
    return Operand(Quantized(data, scale, a.global_scale, cast.format, *layout))


def _by_token(y_RD: Tensor, p_TK: Tensor | None, run: Run, weighted: bool) -> Tensor:
    """Sum each token's rows. Rows that came sorted stay as they are, with zeros after the last group."""
    label("combine")
    if run.plan.rows is None or p_TK is None:
        return run.target.pick(permute.zero_tail, permute.zero_tail_torch)(y_RD, run.plan)
    combine = run.target.pick(permute.combine, permute.combine_torch)
    return combine(y_RD, run.plan.rows.view(p_TK.shape), p_TK if weighted else None)


def experts_up(
    settings: Settings, x_TD: Tensor, p_TK: Tensor | None, up: Projection, down_lora: LoRA | None,
    routes: Tensor, num_rows: int, seeds: Tensor | None,
) -> list[Tensor | None]:  # fmt: skip
    """Return the fields of `Activated`, then h and each LoRA's u for backward, and then the plan.

    A call with no activation ends here, and its result stands in the activation's place.
    """
    E, h_width, _ = up.weight.shape
    label("plan")
    plan = make_plan(routes, E, num_rows, target_of(x_TD.device, settings.backend))
    run = start(settings, plan, num_rows, h_width, seeds)
    casts = run.recipe.forward
    label("up")
    w, x = weight_for(up, casts, run), by_expert(x_TD, casts, run)
    u_up, _ = lora.shrink(x, up.lora, None, run)
    epilogue = Epilogue(settings.out_dtype, up.bias, update=lora.update(u_up, up.lora, run))
    if settings.activation is not None:
        epilogue = epilogue._replace(activation=settings.activation, keep=settings.training)
        if casts:
            wanted = Casts(casts.left, decoded=decodes(casts, run.target), keeps_a=down_lora is not None)
            epilogue = epilogue._replace(casts=wanted)
    x = projection.cast(x, casts, run, meets=w)[0]
    h_RH, a_RF, *_, a_cast = gemm(x, w, plan, epilogue, run.target)
    del x, w
    if settings.activation is None:
        a, h_RH, pu_down = activated(_by_token(h_RH, p_TK, run, weighted=True), None), None, None
    else:
        u_down, pu_down = lora.shrink(Operand(a_RF), down_lora, p_TK, run)
        a = activated(a_cast or projection.cast(Operand(a_RF), casts, run)[0].values, u_down)
    kept = (h_RH, u_up, pu_down) if settings.training else (None, None, None)
    return [*a, *kept, *save_plan(plan, run.target)]


def experts_down(
    settings: Settings, a: Activated, p_TK: Tensor | None, down: Projection, seeds: Tensor | None,
    *plan: Tensor | None,
) -> Tensor:  # fmt: skip
    """Multiply the activation by the down projection, and combine each token's rows."""
    (E, _, F), R = down.weight.shape, a.data.shape[0]
    run = start(settings, restore_plan(plan, E, R, p_TK), R, F, seeds)
    label("down")
    w = weight_for(down, run.recipe.forward, run)
    epilogue = Epilogue(run.dtype, down.bias, update=lora.update(a.u, down.lora, run))
    y_RD = gemm(_operand(a, F, run), w, run.plan, epilogue, run.target).y
    del w
    return _by_token(y_RD, p_TK, run, weighted=True)


def experts_backward(
    settings: Settings, x_TD: Tensor, p_TK: Tensor | None, up: Projection, down: Projection | None,
    dout: Tensor, needs: Needs, up_sum: Tensor | None, down_sum: Tensor | None, seeds: Tensor | None,
    h: Tensor | Handover | None, u_up: Tensor | None, pu_down: Tensor | None, *plan: Tensor | None,
) -> Leaves[Tensor | None]:  # fmt: skip
    """Return the gradients. A weight's gradient is added to its sum instead, if one is given.

    The peak memory is set by dropping h and the large intermediates as soon as they have served.
    """
    h_RH = h.pop() if isinstance(h, Handover) else h
    (E, _, h_width), R = up.weight.shape, (x_TD if h_RH is None else h_RH).shape[0]
    run = start(settings, restore_plan(plan, E, R, p_TK), R, h_width, seeds)
    run = projection.with_alignment(run, up, down)
    dgrad = run.recipe.dgrad
    dx_TD = dp_TK = dw_up = dw_down = dbias_down = da_down = db_down = dh_casts = waiting = None

    label("down dgrad")
    dh = dy = by_expert(dout, dgrad, run, for_wgrad=bool(needs.down.weight))
    if down is not None:
        update, db_down = lora.backward(dy, pu_down, down.lora, needs.down.b is not None, run)
        w = weight_for(down, dgrad, run)
        dy_rows, dy_columns = projection.cast_gradient(dy, dgrad, needs.down, run, meets=w)
        casts = projection.derivative_casts(needs.up, needs.down, run)
        keep_dh = needs.up.bias is not None or up.lora is not None
        epilogue = Epilogue(run.dtype, None, settings.activation, keep_dh, casts, h_RH, p_TK, update)
        held = [w, dy_rows]  # `gemm` can then free them before an epilogue that runs on its own
        del w, dy_rows
        dh_RH, pa_RF, dp_parts, dh_casts, pa_cast = gemm(
            held.pop(), held.pop(), run.plan, epilogue, run.target
        )
        dh = Operand(dh_RH)
        del dh_RH, h, h_RH, epilogue

        label("biases and p")
        dbias_down = projection.bias_gradient(dy, p_TK, needs.down, run)
        if needs.p and p_TK is not None:
            dp_TK = projection.router_gradient(dp_parts, dy, down.bias, needs.p, run).view(p_TK.shape)
        del dp_parts

        label("down wgrad")
        da_down = lora.a_gradient(Operand(pa_RF), update, down.lora, run) if needs.down.a else None
        if needs.down.weight:
            pa_RF = projection.cast_input(Operand(pa_cast or pa_RF), run)
            if down_sum is None and projection.can_wait(dy_columns, pa_RF, x_TD, needs.down, run):
                waiting = dy_columns, pa_RF
            else:
                dw_down = projection.weight_gradient(dy_columns, pa_RF, needs.down, down_sum, run)
        del pa_RF, pa_cast, dy_columns
    del dy
    dbias_up = projection.bias_gradient(dh, None, needs.up, run)

    label("up dgrad")
    update, db_up = lora.backward(dh, u_up, up.lora, needs.up.b is not None, run)
    made = dh_casts and [Operand(each) for each in dh_casts]
    dh_rows, dh_columns = made or projection.cast_gradient(dh, dgrad if needs.x else None, needs.up, run)
    del dh, dh_casts, made
    if needs.x:
        epilogue = Epilogue(run.dtype, update=update)
        dx_RD = gemm(dh_rows, weight_for(up, dgrad, run), run.plan, epilogue, run.target).y
    del dh_rows
    if needs.x:
        dx_TD = _by_token(dx_RD, p_TK, run, weighted=False).to(needs.x)
        del dx_RD

    label("up wgrad")
    x = Operand(x_TD.to(run.dtype), run.plan.tokens) if needs.up.a else None
    da_up = x and lora.a_gradient(x, update, up.lora, run)
    if needs.up.weight:
        dw_up = projection.up_weight_gradient(dh_columns, x_TD, needs.up, up_sum, run, is_last=not waiting)
    del dh_columns, x
    if waiting:
        label("down wgrad")
        dw_down = projection.weight_gradient(*waiting, needs.down, None, run)
    return Leaves(
        x=dx_TD, p=dp_TK, up_weight=dw_up, up_bias=dbias_up, up_a=da_up, up_b=db_up,
        down_weight=dw_down, down_bias=dbias_down, down_a=da_down, down_b=db_down,
    )  # fmt: skip
