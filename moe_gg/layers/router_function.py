"""The router's autograd Function, and its two passes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.backends import resolve_backend
from moe_gg.kernels import dense, replay, router_losses, top_k
from moe_gg.kernels.runtime import is_traced, plain
from moe_gg.layers.watch import in_backward, watch_backward


class _Steps(NamedTuple):
    product: Callable[..., Tensor]
    top_k: Callable[..., tuple[Tensor, Tensor]]
    top_k_backward: Callable[..., Tensor]
    add_losses: Callable[..., Tensor]


# A pass that runs a torch kernel, such as a large batch's product, is not replayed whole. These steps may be.
_KERNELS = _Steps(
    partial(replay.run, dense.product),
    partial(replay.run, top_k.top_k),
    partial(replay.run, top_k.top_k_backward),
    router_losses.add_losses,
)
_OPS = _Steps(dense.product_torch, top_k.top_k_op, top_k.top_k_backward_op, router_losses.add_losses_op)
_TWINS = _Steps(
    dense.product_torch, top_k.top_k_torch, top_k.top_k_backward_torch, router_losses.add_losses_torch
)


def _run(a_pass: Callable[..., Any], fused: bool, first: Tensor, *args: Any) -> Any:
    """Only a trace takes the ops: the dispatcher's time would show on a small batch."""
    if fused and not is_traced(first):
        return replay.run(a_pass, _KERNELS, first, *args)
    return a_pass(_OPS if fused else _TWINS, first, *args)


def _forward(
    steps: _Steps, x_TD: Tensor, w_ED: Tensor, bias_E: Tensor, ids_TK: Tensor | None, k: int,
    rule: tuple[Any, ...], grouping: tuple[int, int, int], has_capacity: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Logits, ids and weights."""
    logits_TE = steps.product(x_TD, w_ED.t(), x_TD.dtype if x_TD.itemsize > 4 else torch.float32)
    if ids_TK is None:
        return logits_TE, *steps.top_k(logits_TE, bias_E, k, *rule, *grouping)
    ids_TK = ids_TK.to(torch.int64, copy=True)
    if has_capacity:  # a dropped slot had its share of the weights, so it needs an expert again
        ids_TK = ids_TK.where(ids_TK != -1, steps.top_k(logits_TE, bias_E, k, *rule, *grouping)[0])
    return logits_TE, ids_TK, top_k.slot_weights(logits_TE, ids_TK, *rule)


def _backward(
    steps: _Steps, dweights_TK: Tensor, x_TD: Tensor, w_ED: Tensor, logits_TE: Tensor, ids_TK: Tensor,
    weights_TK: Tensor, load_E: Tensor | None, rule: tuple[Any, ...], needs: tuple[bool, bool], *losses: Any,
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of x and w. `losses` is empty, or the sequences' shape and what `add_losses` adds."""
    dtype = logits_TE.dtype if losses else x_TD.dtype
    dlogits_TE = steps.top_k_backward(dweights_TK, weights_TK, ids_TK, logits_TE, load_E, *rule, dtype)
    if losses:
        sequences, mask_T, *rest = losses
        by_sequence = [
            t if t is None else t.unflatten(0, sequences) for t in (dlogits_TE, logits_TE, ids_TK, mask_T)
        ]
        dlogits_TE = steps.add_losses(*by_sequence, *rest, rule[0], x_TD.dtype).flatten(0, 1)
    return (
        steps.product(dlogits_TE, w_ED, x_TD.dtype) if needs[0] else None,
        steps.product(dlogits_TE.t(), x_TD, w_ED.dtype) if needs[1] else None,
    )


def _overflow(ids_TK: Tensor, dropped_TK: Tensor | None, num_experts: int, factor: float) -> Tensor:
    """Which slots come after their expert is full, in token order. Those `dropped` already take no room."""
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    queued_TK = ids_TK if dropped_TK is None else ids_TK.masked_fill(dropped_TK, -1)
    sorted_R, order_R = queued_TK.flatten().sort(stable=True)
    place_R = torch.arange(order_R.shape[0], device=order_R.device) - torch.searchsorted(sorted_R, sorted_R)
    place_TK = torch.empty_like(place_R).scatter(0, order_R, place_R).view_as(ids_TK)
    return real_TK & ((queued_TK < 0) | (place_TK >= real_TK.sum().double() * factor / num_experts))


class _Choice(NamedTuple):
    """Every real token's K experts and weights, and which of those slots a capacity drops."""

    logits_TE: Tensor
    ids_TK: Tensor
    weights_TK: Tensor
    over_TK: Tensor | None

    def kept(self) -> tuple[Tensor, Tensor]:
        if self.over_TK is None:
            return self.ids_TK, self.weights_TK
        return self.ids_TK.masked_fill(self.over_TK, -1), self.weights_TK.masked_fill(self.over_TK, 0)


def _rule(config: Any) -> tuple[str, bool, float]:
    return config.score, config.renormalize is not False, config.scale


def _choose(
    router: Any, fused: bool, x_TD: Tensor, w_ED: Tensor, mask_T: Tensor | None, given_TK: Tensor | None
) -> _Choice:
    config, factor = router.config, router.config.capacity_factor
    grouping = config.groups, config.top_groups, min(config.group_top, router.num_experts // config.groups)
    options = router.top_k, _rule(config), grouping, factor is not None
    bias_E = plain("selection_bias", router.exact_bias())
    logits_TE, ids_TK, weights_TK = _run(_forward, fused, x_TD, w_ED, bias_E, given_TK, *options)
    if mask_T is not None:
        ids_TK, weights_TK = ids_TK.where(mask_T[:, None], -1), weights_TK.where(mask_T[:, None], 0)
    over_TK = None if factor is None or given_TK is None else given_TK == -1
    if factor is not None and router.training:
        over_TK = _overflow(ids_TK, over_TK, router.num_experts, factor)
    return _Choice(logits_TE, ids_TK, weights_TK, over_TK)


class _Route(torch.autograd.Function):
    """Counts and losses are left to backward, which checkpointing runs once."""

    @staticmethod
    def forward(
        ctx: Any, x_TD: Tensor, w_ED: Tensor, router: Any, mask_T: Tensor | None, ids_TK: Tensor | None,
        sequences: tuple[int, int],
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.config, ctx.sequences = router.config, sequences
        ctx.fused = resolve_backend(router.backend, x_TD) == "triton"
        ctx.tally = router.tally if router.training else None
        choice = _choose(router, ctx.fused, x_TD, w_ED, mask_T, ids_TK)
        if not torch.compiler.is_compiling():
            ctx.recomputed = router.tally.watch.forward()
            ctx.set_materialize_grads(False)  # or the ids get a gradient of zeros
        ctx.save_for_backward(x_TD, w_ED, *choice, mask_T)
        return choice.kept()

    @staticmethod
    def backward(ctx: Any, _: Any, dweights_TK: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("moe_gg has no second derivatives: create_graph=True needs moe_gg.reference")
        *saved, over_TK, mask_T = (plain("a saved tensor", t) for t in ctx.saved_tensors)
        w_ED, weights_TK = saved[1], saved[-1]
        config, tally, needs = ctx.config, ctx.tally, (ctx.needs_input_grad[0], ctx.needs_input_grad[1])
        dweights_TK = (
            torch.zeros_like(weights_TK) if dweights_TK is None else plain("a gradient", dweights_TK)
        )
        if over_TK is not None:
            dweights_TK = dweights_TK.masked_fill(over_TK, 0)
        load_E, losses = None, []
        if tally is not None:
            load_E = tally.pending if needs[1] else tally.earlier  # a frozen router's bias stays still
            watched = config.has_losses, needs[1] and config.bias_rate > 0
            if not torch.compiler.is_compiling():
                tally.watch.backward(w_ED, *watched, ctx.recomputed)
            elif watched[0] or watched[1]:
                dweights_TK = watch_backward(dweights_TK, tally.aux_scale, w_ED, *watched)
            if over_TK is not None:
                top_k.count_in_backward(tally.dropped, (over_TK & ~weights_TK.isnan()).sum(), dweights_TK)
            if config.has_losses:
                coefficients = config.balance_loss, config.sequence_loss, config.z_loss
                losses = [ctx.sequences, mask_T, tally.aux_scale, tally.losses, coefficients]
        gradients = _run(_backward, ctx.fused, dweights_TK, *saved, load_E, _rule(config), needs, *losses)
        return *gradients, None, None, None, None


@torch.library.custom_op("moe_gg::count_in_forward", mutates_args=("total",))
def _count_in_forward(total: Tensor, amount: Tensor) -> None:
    if not in_backward():  # there it is checkpointing's second run
        total.add_(amount)


def route(
    x_TD: Tensor,
    w_ED: Tensor,
    router: Any,
    mask_T: Tensor | None,
    ids_TK: Tensor | None,
    sequences: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """Tokens to ids and weights. In training, a router that will have no backward is counted at once."""
    if x_TD.requires_grad or w_ED.requires_grad or not (router.training and torch.is_grad_enabled()):
        return _Route.apply(x_TD, w_ED, router, mask_T, ids_TK, sequences)
    choice = _choose(router, resolve_backend(router.backend, x_TD) == "triton", x_TD, w_ED, mask_T, ids_TK)
    _count_in_forward(
        router.tally.earlier, top_k.load_of(choice.ids_TK, choice.weights_TK, router.num_experts)
    )
    if choice.over_TK is not None:
        _count_in_forward(router.tally.dropped, (choice.over_TK & ~choice.weights_TK.isnan()).sum())
    return choice.kept()
