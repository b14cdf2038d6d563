"""What keeps a router's experts evenly used: auxiliary losses, the capacity limit and running counts."""

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.kernels.top_k import count_in_backward, log_scores, slot_counts

if TYPE_CHECKING:
    from moe_gg.layers.router import RoutingConfig

LOSSES = ("balance_loss", "sequence_loss", "z_loss")


class Tally:
    """One rank's counts for one router, updated in place so that CUDA graphs can replay them.

    They are not buffers: DDP would overwrite them with rank 0's, and a cast of the module would round them.
    """

    def __init__(self, num_experts: int) -> None:
        with torch.device("cpu"):
            self.pending = torch.zeros(num_experts, dtype=torch.int64)  # slots since `update_balance`
            self.earlier = torch.zeros(num_experts, dtype=torch.int64)  # the reported load, less `pending`
            self.dropped = torch.zeros(1, dtype=torch.int64)
            self.losses = torch.zeros(len(LOSSES) + 1, dtype=torch.float32)  # sums, then how many passes
            self.aux_scale = torch.ones(1, dtype=torch.float32)

    def move(self, device: torch.device) -> None:
        if device.type != "meta":
            for name in ("pending", "earlier", "dropped", "losses", "aux_scale"):
                setattr(self, name, _moved(getattr(self, name), device))

    def clear(self) -> None:
        for counts in (self.pending, self.earlier, self.dropped, self.losses):
            counts.zero_()


def _moved(counts: Tensor, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():
        return counts.to(device)
    with torch.inference_mode(False):  # training could not update a copy made in inference mode
        return counts.to(device)


def _imbalance(probs_BSE: Tensor, ids_BSK: Tensor, real_BS: Tensor) -> Tensor:
    """E * sum(share of slots * mean probability), averaged over the sequences that have a real token."""
    num_experts, tokens_B = probs_BSE.shape[-1], real_BS.sum(1)
    counts_BE = slot_counts(ids_BSK.flatten(1), num_experts).to(probs_BSE.dtype)
    share_BE = counts_BE / counts_BE.sum(1, keepdim=True).clamp(min=1)
    each_B = (share_BE * probs_BSE.sum(1)).sum(1) / tokens_B.clamp(min=1)
    return num_experts * each_B.sum() / (tokens_B > 0).sum().clamp(min=1)


def auxiliary_losses(
    logits_TE: Tensor, ids_TK: Tensor, mask_T: Tensor | None, shape: torch.Size, config: "RoutingConfig"
) -> Tensor:
    """The three losses before their coefficients, in the order of LOSSES; 0 for one that is off.

    `shape` is that of the tokens before they were flattened; its last axis runs along a sequence.
    """
    real_T = logits_TE.new_ones(logits_TE.shape[0], dtype=torch.bool) if mask_T is None else mask_T
    balance = sequence = z = logits_TE.new_zeros(())
    if config.balance_loss or config.sequence_loss:
        probs_TE = (logits_TE if config.score == "softmax" else log_scores(logits_TE, config.score)).softmax(
            -1
        )
        if mask_T is not None:
            probs_TE = probs_TE.where(mask_T[:, None], 0)
        if config.balance_loss:
            balance = _imbalance(probs_TE[None], ids_TK[None], real_T[None])
        if config.sequence_loss:
            BS = (math.prod(shape[:-1]), shape[-1] if shape else 1)
            sequence = _imbalance(probs_TE.unflatten(0, BS), ids_TK.unflatten(0, BS), real_T.view(BS))
    if config.z_loss:
        z = logits_TE.logsumexp(-1).square().where(real_T, 0).sum() / real_T.sum().clamp(min=1)
    return torch.stack([balance, sequence, z])


def drop_overflow(
    ids_TK: Tensor, weights_TK: Tensor, num_experts: int, factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Give id -1 and weight 0 to the slots past each expert's capacity, in token order; also count them."""
    real_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    sorted_R, order_R = ids_TK.flatten().sort(stable=True)
    place_R = torch.arange(order_R.shape[0], device=order_R.device) - torch.searchsorted(sorted_R, sorted_R)
    place_TK = torch.empty_like(place_R).scatter(0, order_R, place_R).view_as(ids_TK)
    over_TK = real_TK & (place_TK >= real_TK.sum().double() * factor / num_experts)
    return ids_TK.masked_fill(over_TK, -1), weights_TK.masked_fill(over_TK, 0), over_TK.sum()


class _Record(torch.autograd.Function):
    """The identity on the weights. Its backward starts the auxiliary losses' and adds to the tally.

    A loss returned on the side would have no gradient under reentrant checkpointing.
    """

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, losses: Tensor | None, dropped: Tensor | None, tally: Tally,
        coefficients: tuple[float, ...],
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(losses, dropped)
        ctx.tally, ctx.coefficients = (tally.losses, tally.dropped, tally.aux_scale), coefficients
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, dweights: Tensor) -> tuple[Any, ...]:
        losses, dropped = ctx.saved_tensors
        loss_sums, dropped_sum, aux_scale = ctx.tally
        dlosses = None
        if dropped is not None:
            count_in_backward(dropped_sum, dropped, dweights)
        if losses is not None:
            count_in_backward(loss_sums, F.pad(losses.detach().float(), (0, 1), value=1.0), dweights)
            dlosses = torch.cat([aux_scale.to(losses.dtype) * each for each in ctx.coefficients])
        return dweights, dlosses, None, None, None


def record(
    weights: Tensor, losses: Tensor | None, dropped: Tensor | None, tally: Tally, config: "RoutingConfig"
) -> Tensor:
    return _Record.apply(weights, losses, dropped, tally, tuple(getattr(config, name) for name in LOSSES))
