"""The one autograd Function behind every grouped product, recipe and backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moe_gg.backends import compiled
from moe_gg.formats import Quantized
from moe_gg.kernels import pass_ops, passes
from moe_gg.kernels.passes import BACKWARD_SEEDS, FORWARD_SEEDS, Inputs, Settings, Wanted
from moe_gg.kernels.plan import Plan
from moe_gg.kernels.runtime import plain
from moe_gg.kernels.steps import TORCH, Weight
from moe_gg.layers.weight_casts import WeightCasts


class _Call(NamedTuple):
    settings: Settings
    triton: bool
    num_rows: int
    keep: bool  # whether a backward pass can follow
    frozen: tuple[Quantized | None, Quantized | None]  # quantised weights, which autograd does not see
    casts: WeightCasts | None

    def weight(self, which: int, w: Tensor | None, product: str) -> Weight | None:
        """A weight as "forward" or "dgrad" multiplies by it, or the cast of it that is being reused."""
        reused = None if self.casts is None else self.casts.find(self.settings.recipe, product, which, w)
        if reused is not None:
            return reused
        weight = self.frozen[which] if w is None else w
        return weight if weight is None or product == "forward" else weight.mT


def _is_transposed(w: Tensor | None) -> bool:
    return w is not None and w.stride(1) == 1 and w.stride(2) != 1


def _forward(tensors: Sequence[Any], index: Tensor, call: _Call) -> tuple[Any, ...]:
    """The result, backward's seeds, h and the plan's tensors."""
    x, p, w_up, w_down, b_up, b_down = tensors
    up, down = call.weight(0, w_up, "forward"), call.weight(1, w_down, "forward")
    assert up is not None
    seeds = later_seeds = None
    if call.settings.recipe.stochastic:  # all drawn now, since checkpointing replays only forward's draws
        drawn = torch.randint(2**62, (FORWARD_SEEDS + BACKWARD_SEEDS,), device=x.device)
        seeds, later_seeds = drawn[:FORWARD_SEEDS], drawn[FORWARD_SEEDS:]
    arguments = call.settings, Inputs(x, p, up, down, b_up, b_down), seeds, index, call.num_rows, call.keep
    if call.triton:
        out, h, buffer = pass_ops.forward(*arguments)
        return out, later_seeds, h, buffer
    out, h, plan = passes.forward(TORCH, *arguments)
    if torch.compiler.is_compiling():
        out = out.clone()  # torch 2.11 drops the gradient of a result that a no-op `.to` has aliased
    return out, later_seeds, h, *plan


class _Experts(torch.autograd.Function):
    """Saves its inputs, h and the plan: no expert output, and no cast or autocast copy of a weight."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        p: Any,
        w_up: Any,
        w_down: Any,
        b_up: Any,
        b_down: Any,
        index: Tensor,
        call: _Call,
    ) -> Tensor:
        out, *kept = _forward((x, p, w_up, w_down, b_up, b_down), index, call)
        ctx.save_for_backward(x, p, w_up, w_down, b_up, b_down, *kept)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("moe_gg has no second derivatives: create_graph=True needs moe_gg.reference")
        d_out, call = plain("the result's gradient", d_out), ctx.call
        saved = [plain("a tensor saved for backward", t) for t in ctx.saved_tensors]
        x, p, w_up, w_down, b_up, b_down, seeds, h = saved[:8]
        dtypes = [saved[i].dtype if ctx.needs_input_grad[i] else None for i in range(6)]
        wanted = Wanted(*dtypes, _is_transposed(w_up), _is_transposed(w_down))  # type: ignore[call-arg, arg-type]
        inputs = Inputs(x, p, call.weight(0, w_up, "dgrad"), call.weight(1, w_down, "dgrad"), b_up, b_down)
        arguments = call.settings, inputs, seeds, d_out, wanted, h
        if call.triton:
            return *pass_ops.backward(*arguments, saved[8]), None, None
        return *passes.backward(TORCH, *arguments, Plan(*saved[8:])), None, None


def is_differentiated() -> bool:
    """Forward mode counts, so that the Function gets to refuse it."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def _apply(tensors: list[Tensor | None], index: Tensor, call: _Call) -> Tensor:
    if is_differentiated():
        return _Experts.apply(*tensors, index, call)
    return _forward(tensors, index, call)[0]


def run_experts(
    inputs: Inputs,
    index: Tensor,
    num_rows: int,
    settings: Settings,
    backend: str,
    casts: WeightCasts | None = None,
) -> Tensor:
    """`index` holds expert ids [T, K] where `inputs.p` is given, and otherwise the ends of the groups."""
    tensors = [t if isinstance(t, Tensor) else None for t in inputs]
    up, down = (w if isinstance(w, Quantized) else None for w in (inputs.w_up, inputs.w_down))
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if casts is not None:
        casts.fill(settings.recipe, tensors[2:4], backend == "triton", keep)
    call = _Call(settings, backend == "triton", num_rows, keep, (up, down), casts)
    return (compiled(_apply) if backend == "inductor" else _apply)(tensors, index, call)
