"""The one autograd Function behind every grouped product, recipe and backend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import is_transposed
from moe_gg.kernels.gemm.thin import padded_rank
from moe_gg.kernels.plan import new_buffer
from moe_gg.layers.experts import flops, passes
from moe_gg.layers.experts.in_place import running_sum
from moe_gg.layers.experts.padding import cut, pad, tokens_to_add
from moe_gg.layers.experts.passes import Inputs, Needs, Settings
from moe_gg.layers.experts.projection import Projection, Wanted
from moe_gg.layers.experts.weight_cache import WeightCasts
from moe_gg.lora import LoRA
from moe_gg.runtime import split
from moe_gg.runtime.op import Op
from moe_gg.runtime.tensors import all_plain, plain
from moe_gg.runtime.torch_private import in_forward_mode

_FORWARD_SEEDS, _BACKWARD_SEEDS = 4, 8  # at least as many as there are casts


def _forward_layout(settings: Settings, inputs: Inputs, routes: Tensor, num_rows: int, keep: bool) -> Any:
    x, p, up, down = inputs[:4]
    out = x.new_empty(x.shape[0], (up if down is None else down).weight.shape[1], dtype=settings.out_dtype)
    h = down and x.new_empty(num_rows, up.weight.shape[1], dtype=settings.dtype)
    ranks = [each and each.lora and padded_rank(each.lora.a.shape[1]) for each in (up, down)]
    us = [None if rank is None else x.new_empty(num_rows, rank, dtype=settings.dtype) for rank in ranks]
    plan = new_buffer(routes, up.weight.shape[0], num_rows, None if p is None else p.numel())
    return [out, h, *us, plan] if keep else [out]


def _backward_layout(settings: Settings, inputs: Inputs, d_out: Tensor, needs: Needs, *saved: Any) -> Any:
    def like(t: Any, dtype: torch.dtype | None) -> Any:
        return dtype and d_out.new_empty(t.shape, dtype=dtype)

    gradients = [like(inputs.x, needs.x), like(inputs.p, needs.p)]
    for each, wanted in (inputs.up, needs.up), (inputs.down or inputs.up, needs.down):
        dw = like(each.weight if wanted.transposed else each.weight.mT, wanted.weight)
        gradients += [dw.mT if wanted.weight and wanted.transposed else dw, like(each.bias, wanted.bias)]
        lora: Any = each.lora
        gradients += [wanted.a and torch.empty_like(lora.a.mT).mT, wanted.b and torch.empty_like(lora.b)]
    return gradients


FORWARD = Op(passes.forward, fake=_forward_layout, flops=flops.forward)
_BACKWARD = Op(passes.backward, fake=_backward_layout, flops=flops.backward)


class Call(NamedTuple):
    """Checked arguments. `routes` holds expert ids [T, K] where there is a p, and otherwise groups' ends."""

    settings: Settings
    inputs: Inputs
    routes: Tensor
    num_rows: int
    held: WeightCasts | None = None


_UP, _DOWN = slice(2, 6), slice(6, 10)  # among a call's tensors: a weight, its bias and its two factors


def _tensors(inputs: Inputs) -> list[Tensor | None]:
    """What autograd is to see, in the order of the gradients. A quantised weight is frozen."""
    tensors = [inputs.x, inputs.p]
    for each in inputs.up, inputs.down:
        _, weight, bias, lora = each or (None,) * 4
        tensors += weight if isinstance(weight, Tensor) else None, bias, lora and lora.a, lora and lora.b
    return tensors


def _without_tensors(call: Call) -> Call:
    """Those must be saved by autograd alone, or checkpointing and FSDP could not free them."""

    def emptied(name: str, weight: Any, bias: Tensor | None, lora: Any) -> Projection:
        lora = lora and LoRA(None, None, lora.scale)  # type: ignore[arg-type]
        return Projection(name, None if isinstance(weight, Tensor) else weight, None, lora)

    up, down = call.inputs.up, call.inputs.down
    inputs = Inputs(None, None, emptied(*up), down and emptied(*down))  # type: ignore[arg-type]
    return Call(call.settings, inputs, None, call.num_rows, call.held)  # type: ignore[arg-type]


def _inputs(call: Call, tensors: Any, seeds: Tensor | None, product: str) -> Inputs:
    """With each weight as "forward" or "dgrad" multiplies by it, or the cast of it that is being held."""

    def restored(projection: Projection, w: Tensor | None, bias: Any, a: Tensor, b: Tensor) -> Projection:
        weight: Any = call.held and call.held.find(call.settings, product, projection.name, w)
        if weight is None:
            weight = projection.weight if w is None else w
            weight = weight.mT if product == "dgrad" else weight
        return Projection(
            projection.name, weight, bias, projection.lora and LoRA(a, b, projection.lora.scale)
        )

    up, down = restored(call.inputs.up, *tensors[_UP]), call.inputs.down
    return Inputs(tensors[0], tensors[1], up, down and restored(down, *tensors[_DOWN]), seeds)


def _seeds(call: Call, device: torch.device) -> tuple[Any, Any]:
    """Those of both passes. All are drawn now, since checkpointing repeats only forward's draws."""
    if not call.settings.recipe.stochastic:
        return None, None
    drawn = torch.randint(2**62, (_FORWARD_SEEDS + _BACKWARD_SEEDS,), device=device)
    return drawn[:_FORWARD_SEEDS], drawn[_FORWARD_SEEDS:]


class _Experts(torch.autograd.Function):
    """Saves its inputs, h and the plan: no expert output, and no cast or autocast copy of a weight."""

    @staticmethod
    def forward(ctx: Any, call: Call, keep: bool, routes: Tensor, *tensors: Any) -> Tensor:
        seeds, later_seeds = _seeds(call, routes.device)
        inputs, backend = _inputs(call, tensors, seeds, "forward"), call.settings.backend
        padding = tokens_to_add(call.settings, inputs, call.num_rows)
        inputs, routes = pad(inputs, routes, padding)
        num_rows = routes.numel() if padding else call.num_rows
        out, *kept = FORWARD(backend, call.settings, inputs, routes, num_rows, keep)
        ctx.save_for_backward(*tensors, later_seeds, *kept)
        ctx.call, ctx.padding, out = call, padding, cut(out, padding)
        # torch 2.11 drops the gradient of a result that a no-op `.to` has aliased.
        return out.clone() if backend != "triton" and torch.compiler.is_compiling() else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        d_out, call = plain("the result's gradient", d_out), ctx.call
        saved = all_plain("a tensor saved for backward", ctx.saved_tensors)
        tensors, (seeds, *kept) = saved[: _DOWN.stop], saved[_DOWN.stop :]
        dtypes: list[Any] = [
            t.dtype if needed else None for t, needed in zip(tensors, split.wanted(ctx)[3:], strict=True)
        ]
        # No generator: Dynamo starts again on reading a stride, and torch 2.14 would find it still running.
        up, down = [w is not None and is_transposed(w) for w in (tensors[_UP.start], tensors[_DOWN.start])]
        needs = Needs(dtypes[0], dtypes[1], Wanted(up, *dtypes[_UP]), Wanted(down, *dtypes[_DOWN]))
        inputs, d_out = pad(_inputs(call, tensors, seeds, "dgrad"), d_out, ctx.padding)
        sums: Any = None, None
        if call.held is not None and call.held.accumulate and not torch.compiler.is_compiling():
            nodes = split.next_nodes(ctx)[3:]
            sums = tuple(running_sum(nodes[at.start], tensors[at.start]) for at in (_UP, _DOWN))
        dx, dp, *others = _BACKWARD(call.settings.backend, call.settings, inputs, d_out, needs, sums, *kept)
        return None, None, None, cut(dx, ctx.padding), cut(dp, ctx.padding), *others


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("moe_gg has no second derivatives: create_graph=True needs moe_gg.reference")


def is_differentiated() -> bool:
    """Forward mode counts, so that the Function gets to refuse it."""
    return torch.is_grad_enabled() or in_forward_mode()


def apply(call: Call) -> Tensor:
    settings, tensors = call.settings, _tensors(call.inputs)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if call.held is not None:
        call.held.fill(settings, {"up": tensors[_UP.start], "down": tensors[_DOWN.start]}, keep)
    if is_differentiated():
        return _Experts.apply(_without_tensors(call), keep, call.routes, *tensors)
    inputs = _inputs(call, tensors, _seeds(call, call.routes.device)[0], "forward")
    return FORWARD(settings.backend, settings, inputs, call.routes, call.num_rows, False)[0]
