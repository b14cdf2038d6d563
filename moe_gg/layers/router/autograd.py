"""The router's autograd Function, and its two passes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_gg.kernels.router import logits, losses, top_k
from moe_gg.kernels.router.losses import Losses
from moe_gg.kernels.router.scores import Routing, Rule
from moe_gg.layers.experts.autograd import is_differentiated, refuse_second_derivatives
from moe_gg.layers.router.config import RoutingConfig
from moe_gg.layers.router.statistics import Tally, check_balanced
from moe_gg.runtime import split
from moe_gg.runtime.launch import label
from moe_gg.runtime.launch_cache import holds_no_tensor
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import resolve_backend
from moe_gg.runtime.tensors import all_plain, plain
from moe_gg.runtime.torch_private import in_backward

Sequences = tuple[int, int] | Tensor  # their number and length, or each token's document
_Auxiliary = tuple[Tensor, Losses] | tuple[()]  # the running sums of the losses, and their settings


class RouterState(Protocol):
    """What the passes read of a `Router`."""

    config: RoutingConfig
    num_experts: int
    top_k: int
    backend: str
    training: bool
    tally: Tally
    moe_gg_steering: Callable[[Tensor], Tensor] | None

    def exact_bias(self) -> Tensor: ...


def _logits_layout(x_TD: Tensor, w_ED: Tensor) -> Tensor:
    return x_TD.new_empty(x_TD.shape[0], w_ED.shape[0], dtype=torch.float32)


def _logits_flops(x_TD: Tensor, w_ED: Tensor) -> int:
    return 2 * x_TD.shape[0] * w_ED.shape[0] * w_ED.shape[1]


def _top_k_layout(logits_TE: Tensor, _: Tensor, rule: Rule) -> list[Tensor]:
    return [logits_TE.new_empty(logits_TE.shape[0], rule.k, dtype=t) for t in (torch.int64, logits_TE.dtype)]


def _dlogits_layout(_: Tensor, routing: Routing, *rest: Any) -> Tensor:
    return routing.logits.new_empty(routing.logits.shape, dtype=rest[-1])


_LOGITS = Op(logits.router_logits, logits.router_logits_torch, fake=_logits_layout, flops=_logits_flops)
_MATMUL = Op(logits.matmul, logits.matmul_torch)
_TOP_K = Op(top_k.top_k, top_k.top_k_torch, fake=_top_k_layout)
_TOP_K_BACKWARD = Op(top_k.top_k_backward, top_k.top_k_backward_torch, fake=_dlogits_layout, updates=2)
_ADD_LOSSES = Op(losses.add_losses, losses.add_losses_torch, fake=_dlogits_layout, updates=2)


@holds_no_tensor
class _Rules(NamedTuple):
    backend: str
    rule: Rule
    has_capacity: bool


def _forward(
    rules: _Rules, x_TD: Tensor, w_ED: Tensor, bias_E: Tensor, ids_TK: Tensor | None
) -> list[Tensor]:
    """Return the logits, the chosen experts' ids and their weights."""
    backend, rule, has_capacity = rules
    label("router")
    logits_TE = _LOGITS(backend, x_TD, w_ED)
    if ids_TK is None:
        return [logits_TE, *_TOP_K(backend, logits_TE, bias_E, rule)]
    ids_TK = ids_TK.to(torch.int64, copy=True)
    if has_capacity:  # a dropped slot had its share of the weights, so it needs an expert again
        ids_TK = ids_TK.where(ids_TK != -1, _TOP_K(backend, logits_TE, bias_E, rule)[0])
    return [logits_TE, ids_TK, top_k.slot_weights(logits_TE, ids_TK, rule)]


def _backward(
    rules: _Rules,
    dweights_TK: Tensor,
    saved: tuple[Tensor, Tensor, Routing],
    load_E: Tensor | None,
    auxiliary: _Auxiliary,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """Return the gradients of x and w, those of the auxiliary losses included."""
    (backend, rule, _), (x_TD, w_ED, routing) = rules, saved
    label("router")
    dtype = routing.logits.dtype if auxiliary else x_TD.dtype
    dlogits_TE = _TOP_K_BACKWARD(backend, dweights_TK, routing, load_E, rule, dtype)
    if auxiliary:
        way = "torch" if isinstance(auxiliary[1].sequences, Tensor) else backend  # kernels take equal lengths
        dlogits_TE = _ADD_LOSSES(way, dlogits_TE, routing, *auxiliary, x_TD.dtype)
    return [
        _MATMUL(backend, dlogits_TE, w_ED, x_TD.dtype) if needs[0] else None,
        _MATMUL(backend, dlogits_TE.t(), x_TD, w_ED.dtype) if needs[1] else None,
    ]


# A pass that runs a torch kernel, as a large batch's backward does, enters the launch cache step by step.
_FORWARD, _BACKWARD = Op(_forward), Op(_backward)


def _overflow(ids_TK: Tensor, dropped_TK: Tensor | None, num_experts: int, factor: float) -> Tensor:
    """Mark the slots that find their expert full, in token order. Slots already dropped take no room."""
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    queued_TK = ids_TK if dropped_TK is None else ids_TK.masked_fill(dropped_TK, -1)
    sorted_R, order_R = queued_TK.flatten().sort(stable=True)
    place_R = torch.arange(order_R.shape[0], device=order_R.device) - torch.searchsorted(sorted_R, sorted_R)
    place_TK = torch.empty_like(place_R).scatter(0, order_R, place_R).view_as(ids_TK)
    return real_TK & ((queued_TK < 0) | (place_TK >= real_TK.sum().double() * factor / num_experts))


def _choose(
    router: RouterState, x_TD: Tensor, w_ED: Tensor, mask_T: Tensor | None, given_TK: Tensor | None
) -> tuple[_Rules, Routing, Tensor | None]:
    """Return the rules, each real token's K experts and weights, and the slots that a capacity drops."""
    config, fused = router.config, resolve_backend(router.backend, x_TD) == "triton"
    grouping = config.groups, config.top_groups, min(config.group_top, router.num_experts // config.groups)
    rule = Rule(router.top_k, config.score, config.renormalize is not False, config.scale, *grouping)
    rules = _Rules("triton" if fused else "torch", rule, config.capacity_factor is not None)
    bias_E = plain("selection_bias", router.exact_bias())
    logits_TE, ids_TK, weights_TK = _FORWARD(rules.backend, rules, x_TD, w_ED, bias_E, given_TK)
    if router.moe_gg_steering is not None:
        own_TK = ids_TK if mask_T is None else ids_TK.where(mask_T[:, None], -1)
        if (ids_TK := router.moe_gg_steering(own_TK)) is not own_TK:
            kept_T1 = (ids_TK == own_TK).all(1, keepdim=True)  # unchanged tokens keep the kernel's bits
            weights_TK = weights_TK.where(kept_T1, top_k.slot_weights(logits_TE, ids_TK, rule))
    if mask_T is not None:
        ids_TK, weights_TK = ids_TK.where(mask_T[:, None], -1), weights_TK.where(mask_T[:, None], 0)
    over_TK = given_TK == -1 if rules.has_capacity and given_TK is not None else None
    if config.capacity_factor is not None and router.training:
        over_TK = _overflow(ids_TK, over_TK, router.num_experts, config.capacity_factor)
    return rules, Routing(logits_TE, ids_TK, weights_TK), over_TK


def _kept(routing: Routing, over_TK: Tensor | None) -> tuple[Tensor, Tensor]:
    if over_TK is None:
        return routing.ids, routing.weights
    return routing.ids.masked_fill(over_TK, -1), routing.weights.masked_fill(over_TK, 0)


class _Route(torch.autograd.Function):
    """Routes the tokens. Backward counts them and adds the losses, since checkpointing repeats forward."""

    @staticmethod
    def forward(
        ctx: Any,
        x_TD: Tensor,
        w_ED: Tensor,
        router: RouterState,
        mask_T: Tensor | None,
        ids_TK: Tensor | None,
        sequences: Sequences,
    ) -> tuple[Tensor, Tensor]:
        ctx.config, ctx.sequences = router.config, sequences
        ctx.tally = router.tally if router.training else None
        ctx.rules, routing, over_TK = _choose(router, x_TD, w_ED, mask_T, ids_TK)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or the ids get a gradient of zeros
        ctx.save_for_backward(x_TD, w_ED, mask_T, over_TK, *routing)
        return _kept(routing, over_TK)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, dweights_TK: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x_TD, w_ED, mask_T, over_TK, *chosen = all_plain("a saved tensor", ctx.saved_tensors)
        config, rules, tally, routing = ctx.config, ctx.rules, ctx.tally, Routing(*chosen)
        counted, needs, trains = split.is_repeated(ctx), tuple(split.wanted(ctx)[:2]), ctx.needs_input_grad[1]
        if (dweights_TK := plain("a gradient", dweights_TK)) is None:
            dweights_TK = torch.zeros_like(routing.weights)
        if over_TK is not None:
            dweights_TK = dweights_TK.masked_fill(over_TK, 0)
        load_E = None
        auxiliary: _Auxiliary = ()
        if tally is not None:
            if not counted:
                load_E = tally.pending if trains else tally.earlier  # a frozen router's bias stays still
            if trains and config.bias_rate > 0:
                if torch.compiler.is_compiling():
                    dweights_TK = check_balanced(dweights_TK, tally.aux_scale, w_ED)
                else:
                    tally.check_balanced(w_ED)
            if over_TK is not None and not counted:
                dropped = (over_TK & ~routing.weights.isnan()).sum()
                top_k.count_in_backward(tally.dropped, dropped, dweights_TK)
            if config.has_losses:
                coefficients = config.balance_loss, config.sequence_loss, config.z_loss
                sums = torch.zeros_like(tally.losses) if counted else tally.losses
                auxiliary = sums, Losses(ctx.sequences, mask_T, tally.aux_scale, coefficients, config.score)
        saved = x_TD, w_ED, routing
        gradients = _BACKWARD(rules.backend, rules, dweights_TK, saved, load_E, auxiliary, needs)
        return *gradients, None, None, None, None


@torch.library.custom_op("moe_gg::count_in_forward", mutates_args=("total",))
def _count_in_forward(total: Tensor, amount: Tensor) -> None:
    if not in_backward():  # there it is checkpointing's second run
        total.add_(amount)


def route(
    x_TD: Tensor,
    w_ED: Tensor,
    router: RouterState,
    mask_T: Tensor | None,
    ids_TK: Tensor | None,
    sequences: Sequences,
) -> tuple[Tensor, Tensor]:
    """Return the tokens' expert ids and weights. If no backward will follow, count them here."""
    frozen = not (x_TD.requires_grad or w_ED.requires_grad)
    counts_now = frozen and router.training and torch.is_grad_enabled()
    if (router.training or is_differentiated()) and not counts_now:  # a Function's time would slow decoding
        return _Route.apply(x_TD, w_ED, router, mask_T, ids_TK, sequences)
    _, routing, over_TK = _choose(router, x_TD, w_ED, mask_T, ids_TK)
    if counts_now:
        load_E = top_k.load_of(routing.ids, routing.weights, router.num_experts)
        _count_in_forward(router.tally.earlier, load_E)
        if over_TK is not None:
            _count_in_forward(router.tally.dropped, (over_TK & ~routing.weights.isnan()).sum())
    return _kept(routing, over_TK)
