"""What a training loop calls on a model's routers: the bias update, the loss scale and the statistics."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gg.kernels.router.losses import LOSSES
from moe_gg.layers.modules import check_model
from moe_gg.layers.router.module import Router


@dataclass(frozen=True)
class RoutingStats:
    """One layer's routing on this rank, over the passes made in training mode.

    load: int64 [E] on the CPU, the slots that chose each expert, dropped ones included.
    dropped: the slots past an expert's capacity.
    balance_loss, sequence_loss, z_loss: means over passes, before the coefficient; None if not computed.
    """

    load: Tensor
    dropped: int
    balance_loss: float | None
    sequence_loss: float | None
    z_loss: float | None


def _routers(model: nn.Module) -> dict[str, Router]:
    check_model(model)
    routers = {name: module for name, module in model.named_modules() if isinstance(module, Router)}
    if not routers:
        raise ValueError(
            f"{type(model).__name__} has no moe_gg.MoE layer; a swapped model keeps its own routers"
        )
    return routers


def _check_same_layers(layers: dict[str, int], group: "dist.ProcessGroup | None") -> None:
    everyones: list[object] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, layers, group)
    if any(theirs != layers for theirs in everyones):
        raise ValueError(
            "the ranks hold different layers, as pipeline stages do, so their counts cannot be summed. Pass "
            "update_balance the group of the ranks that hold these same layers"
        )


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Move each selection bias by `bias_rate` toward even load. Call it once per optimizer step.

    Counts are summed over `group`, by default all ranks, so every rank in it must make the call.
    A frozen router's bias stays as it is.
    """
    found = _routers(model)
    named = {name: router for name, router in found.items() if router.config.bias_rate}
    routers, distributed = list(named.values()), dist.is_available() and dist.is_initialized()
    if distributed and not all(router.tally.balanced for router in routers):
        _check_same_layers({name: router.num_experts for name, router in named.items()}, group)
    for router in found.values():
        router.tally.mark_balanced()
    if not routers:
        return
    device = routers[0].selection_bias.device
    counts = torch.cat([router.tally.pending.to(device) for router in routers])
    if distributed:
        dist.all_reduce(counts, group=group)
    for router, load in zip(routers, counts.split([router.num_experts for router in routers]), strict=True):
        step = (load.sum() - load * router.num_experts).sign()
        bias = router.exact_bias()
        router.tally.bias = bias.add_(step.to(bias.device), alpha=router.config.bias_rate).detach()
        router.tally.earlier += router.tally.pending
        router.tally.pending.zero_()


@torch.no_grad()
def set_aux_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Scale the auxiliary losses as the caller scales the main loss, from the next forward on.

    A layer with an auxiliary loss does not train until this has been called. `scale` is 1 for a plain
    `loss.backward()` and `1 / n` for `(loss / n).backward()`, times a `GradScaler`'s scale. It is copied.
    """
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(f"scale must be one number, got shape {list(scale.shape)}")
    if not isinstance(scale, Tensor) and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    for router in _routers(model).values():
        router.tally.scaled = True
        if isinstance(scale, Tensor):
            router.tally.aux_scale.copy_(scale.reshape(1))
        else:
            router.tally.aux_scale.fill_(scale)


def routing_stats(model: nn.Module, *, reset: bool = False) -> dict[str, RoutingStats]:
    """Return each MoE layer's statistics by module name, waiting for the device. `reset` clears them."""
    stats = {}
    for name, router in _routers(model).items():
        tally = router.tally
        *sums, passes = tally.losses.tolist()
        means = [
            total / passes if passes and getattr(router.config, loss) else None
            for loss, total in zip(LOSSES, sums, strict=True)
        ]
        load = (tally.earlier + tally.pending).cpu()
        stats[name.removesuffix("router").removesuffix(".")] = RoutingStats(load, int(tally.dropped), *means)
        if reset:
            tally.earlier.copy_(-tally.pending)  # `update_balance` still needs `pending`
            tally.dropped.zero_()
            tally.losses.zero_()
    return stats
