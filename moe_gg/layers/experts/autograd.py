"""The autograd Functions behind every grouped GEMM, recipe and backend."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_gg.formats import Quantized, is_transposed
from moe_gg.layers.experts import ops
from moe_gg.layers.experts.passes import Activated, Leaves, Needs
from moe_gg.layers.experts.projection import Projection, Wanted
from moe_gg.layers.experts.run import Settings
from moe_gg.layers.experts.weight_cache import running_sum
from moe_gg.lora import LoRA
from moe_gg.runtime import split
from moe_gg.runtime.tensors import Handover, all_plain, plain
from moe_gg.runtime.torch_private import in_forward_mode

_SEEDS = 3, 1, 8  # for the up, down and backward ops: at least as many as each has casts


class Call(NamedTuple):
    """Checked arguments. `routes` holds expert ids [T, K] where there is a p, and otherwise groups' ends."""

    settings: Settings
    x: Tensor
    p: Tensor | None
    up: Projection
    down: Projection | None
    routes: Tensor
    num_rows: int


class _Frozen(NamedTuple):
    """The parts of a projection that autograd does not see."""

    quantized: Quantized | None
    scale: float | None  # of its LoRA, if it has one
    is_parameter: bool

    def for_dgrad(self, w: Tensor | None, bias: Tensor | None, a: Any, b: Any) -> Projection:
        weight = self.quantized if w is None else w
        assert weight is not None
        return Projection(weight.mT, bias, None if self.scale is None else LoRA(a, b, self.scale))


def _frozen(projection: Projection) -> _Frozen:
    w, lora = projection.weight, projection.lora
    return _Frozen(w if isinstance(w, Quantized) else None, lora and lora.scale, isinstance(w, nn.Parameter))


def _leaves(projection: Projection | None) -> tuple[Tensor | None, ...]:
    w, bias, lora = projection or (None, None, None)
    return w if isinstance(w, Tensor) else None, bias, lora and lora.a, lora and lora.b


def run_up(call: Call) -> tuple[Callable[[], Tensor], list[Tensor | None]]:
    """Run the up projection. Return the rest of the forward pass as a function, and what backward needs."""
    settings, x, p, up, down, routes, num_rows = call
    up_seeds = down_seeds = backward_seeds = None
    if settings.recipe.stochastic:  # all are drawn now, since checkpointing repeats only the forward's draws
        seeds = torch.randint(2**62, (sum(_SEEDS),), device=x.device)
        up_seeds, down_seeds, backward_seeds = seeds.split(_SEEDS)
    results = ops.UP(settings.backend, settings, x, p, up, down and down.lora, routes, num_rows, up_seeds)
    data, scale, global_scale, u, h, u_up, pu_down, *plan = results

    def rest() -> Tensor:
        a = Activated(data, scale, global_scale, u)
        return data if down is None else ops.DOWN(settings.backend, settings, a, p, down, down_seeds, *plan)

    return rest, [backward_seeds, h, u_up, pu_down, *plan]


class _Experts(torch.autograd.Function):
    """Saves its inputs, h and the plan: no expert output, and no cast or autocast copy of a weight.

    A checkpoint's recomputation stops once everything is saved. So given a list `later`, the Function leaves
    the down projection in it, and returns a stand-in with no memory. A compiler needs no such help.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, later: list[Callable[[], Tensor]] | None, *leaves: Any) -> Tensor:
        rest, kept = run_up(call)
        # Tensors stay out of ctx, or checkpointing and FSDP could not free them.
        ctx.save_for_backward(*leaves, *kept)
        ctx.settings, ctx.up, ctx.down = call.settings, _frozen(call.up), call.down and _frozen(call.down)
        if later is not None and call.down is not None:
            later.append(rest)
            shape = call.x.shape[0], call.down.weight.shape[1]
            return call.x.new_empty_strided(shape, (0, 0), dtype=call.settings.dtype)
        out = rest()
        # torch 2.11 drops the gradient of a result that a no-op `.to` has aliased.
        return out.clone() if call.settings.backend != "triton" and torch.compiler.is_compiling() else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        saved = all_plain("a tensor saved for backward", ctx.saved_tensors)
        t, (seeds, h, *kept) = Leaves(*islice(saved, len(Leaves._fields))), saved[len(Leaves._fields) :]
        h_RH: Tensor | Handover | None = h
        if h is not None and ctx.settings.backend == "triton" and not torch.compiler.is_compiling():
            h_RH = Handover([h])
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, so that the op can free h early
        del saved, h
        _call, _later, *asked = split.wanted(ctx)
        dtype = Leaves(*[each.dtype if need else None for each, need in zip(t, asked, strict=True)])
        up_sum = down_sum = None
        if ctx.settings.reuses_casts and not torch.compiler.is_compiling():
            _call, _later, *nodes = split.next_nodes(ctx)
            node = Leaves(*nodes)
            up_sum = running_sum(node.up_weight, t.up_weight)
            down_sum = running_sum(node.down_weight, t.down_weight)
        up = ctx.up.for_dgrad(t.up_weight, t.up_bias, t.up_a, t.up_b)
        down = ctx.down and ctx.down.for_dgrad(t.down_weight, t.down_bias, t.down_a, t.down_b)
        needs = Needs(
            dtype.x,
            dtype.p,
            _wanted(ctx.up, t.up_weight, dtype.up_weight, dtype.up_bias, dtype.up_a, dtype.up_b),
            _wanted(ctx.down, t.down_weight, dtype.down_weight, dtype.down_bias, dtype.down_a, dtype.down_b),
        )
        inputs = ctx.settings, t.x, t.p, up, down, plain("the result's gradient", dout), needs
        return None, None, *ops.BACKWARD(ctx.settings.backend, *inputs, up_sum, down_sum, seeds, h_RH, *kept)


def _wanted(frozen: _Frozen | None, w: Tensor | None, *dtypes: torch.dtype | None) -> Wanted:
    traced_parameter = frozen is not None and frozen.is_parameter and torch.compiler.is_compiling()
    return Wanted(w is not None and is_transposed(w), traced_parameter, *dtypes)


class _Later(torch.autograd.Function):
    """Puts the down projection's result in the place of its stand-in, and saves nothing."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, down: Callable[[], Tensor]) -> Tensor:
        return down()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        return dout, None


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("moe_gg has no second derivatives: create_graph=True needs moe_gg.reference")


def is_differentiated() -> bool:
    """Forward mode counts, so that the Function gets to refuse it."""
    return torch.is_grad_enabled() or in_forward_mode()


def apply(call: Call) -> Tensor:
    if torch.compiler.is_compiling():  # outside the ops, autocast's cast of x can be fused
        call = call._replace(x=call.x.to(call.settings.dtype))
    leaves = Leaves(call.x, call.p, *_leaves(call.up), *_leaves(call.down))
    training = torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in leaves])
    if not (training or in_forward_mode()):
        rest, _ = run_up(call)
        return rest()
    call = Call(call.settings._replace(training=True), *call[1:])
    later: list[Callable[[], Tensor]] | None = None if torch.compiler.is_compiling() else []
    out = _Experts.apply(call, later, *leaves)
    return _Later.apply(out, later.pop()) if later else out
