"""The router's autograd Function, and its two passes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.backends import resolve_backend
from moe_gg.kernels import dense, replay, router_losses, top_k
from moe_gg.kernels.runtime import is_traced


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
    rule: tuple[Any, ...], grouping: tuple[int, int, int],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Logits, ids and weights."""
    logits_TE = steps.product(x_TD, w_ED.t(), x_TD.dtype if x_TD.itemsize > 4 else torch.float32)
    if ids_TK is None:
        return logits_TE, *steps.top_k(logits_TE, bias_E, k, *rule, *grouping)
    ids_TK = ids_TK.to(torch.int64, copy=True)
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


def _overflow(ids_TK: Tensor, num_experts: int, factor: float) -> Tensor:
    """Which slots come after their expert is full, in token order."""
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    sorted_R, order_R = ids_TK.flatten().sort(stable=True)
    place_R = torch.arange(order_R.shape[0], device=order_R.device) - torch.searchsorted(sorted_R, sorted_R)
    place_TK = torch.empty_like(place_R).scatter(0, order_R, place_R).view_as(ids_TK)
    return real_TK & (place_TK >= real_TK.sum().double() * factor / num_experts)


class Route(torch.autograd.Function):
    """Tokens to ids and weights. Counts and losses are left to backward, which checkpointing runs once."""

    @staticmethod
    def forward(
        ctx: Any, x_TD: Tensor, w_ED: Tensor, router: Any, mask_T: Tensor | None, ids_TK: Tensor | None,
        sequences: tuple[int, int],
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        config = router.config
        ctx.rule = rule = config.score, config.renormalize, config.scale
        ctx.fused = fused = resolve_backend(router.backend, x_TD) == "triton"
        ctx.tally = router.tally if router.training else None
        ctx.coefficients = config.balance_loss, config.sequence_loss, config.z_loss
        ctx.sequences = sequences
        grouping = (
            config.groups,
            config.top_groups,
            min(config.group_top, router.num_experts // config.groups),
        )
        logits_TE, ids, weights_TK = _run(
            _forward, fused, x_TD, w_ED, router.selection_bias, ids_TK, router.top_k, rule, grouping
        )
        if mask_T is not None:
            ids, weights_TK = ids.where(mask_T[:, None], -1), weights_TK.where(mask_T[:, None], 0)
        factor = config.capacity_factor
        over_TK = None if factor is None else _overflow(ids, router.num_experts, factor)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or the ids get a gradient of zeros
        ctx.save_for_backward(x_TD, w_ED, logits_TE, ids, weights_TK, mask_T, over_TK)
        if over_TK is None:
            return ids, weights_TK
        return ids.masked_fill(over_TK, -1), weights_TK.masked_fill(over_TK, 0)

    @staticmethod
    def backward(ctx: Any, _: Any, dweights_TK: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("moe_gg has no second derivatives: create_graph=True needs moe_gg.reference")
        *saved, mask_T, over_TK = ctx.saved_tensors
        tally, needs = ctx.tally, (ctx.needs_input_grad[0], ctx.needs_input_grad[1])
        if dweights_TK is None:
            dweights_TK = torch.zeros_like(saved[-1])
        if over_TK is not None:
            dweights_TK = dweights_TK.masked_fill(over_TK, 0)
            if tally is not None:
                top_k.count_in_backward(tally.dropped, over_TK.sum(), dweights_TK)
        load_E, losses = None if tally is None else tally.pending, []
        if tally is not None and max(ctx.coefficients) > 0:
            losses = [ctx.sequences, mask_T, tally.aux_scale, tally.losses, ctx.coefficients]
        gradients = _run(_backward, ctx.fused, dweights_TK, *saved, load_E, ctx.rule, needs, *losses)
        return *gradients, None, None, None, None
