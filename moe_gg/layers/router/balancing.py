"""What a training loop calls on a model's routers: the bias update, the loss scale and the statistics."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gg.kernels.router.losses import LOSSES
from moe_gg.layers.modules import check_model, outer_path
from moe_gg.layers.router.module import Router
from moe_gg.layers.router.swapped import SwappedTally, selection_bias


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
    return {name: module for name, module in model.named_modules() if isinstance(module, Router)}


def swapped_tallies(model: nn.Module) -> dict[str, SwappedTally]:
    """Return the counts of each swapped experts module, by its name."""
    states = {name: vars(module).get("moe_gg") for name, module in model.named_modules()}
    return {name: state.tally for name, state in states.items() if state and state.tally}


def _layers(model: nn.Module) -> tuple[dict[str, Router], dict[str, SwappedTally]]:
    routers, tallies = _routers(model), swapped_tallies(model)
    if not routers and not tallies:
        raise ValueError(
            f"{type(model).__name__} has no moe_gg.MoE layer, and no swapped experts that are given their "
            "tokens' ids, as all are but JetMoE's and Aria's"
        )
    return routers, tallies


def swapped_biases(model: nn.Module) -> dict[str, tuple[SwappedTally, Tensor]]:
    """Return the counts and the selection bias of each swapped layer that has such a bias."""
    tallies = swapped_tallies(model)
    biases = {name: bias for name in tallies if (bias := selection_bias(model, name)) is not None}
    if not biases and not _routers(model):
        raise ValueError(f"the routers of {type(model).__name__} have no selection bias to move")
    for name, bias in biases.items():
        if bias.numel() != tallies[name].num_experts:
            raise ValueError(
                f"{name} counts {tallies[name].num_experts} experts, but its selection bias has "
                f"{bias.numel()} values here, as with expert parallelism, FSDP1 or identity experts"
            )
    return {name: (tallies[name], bias) for name, bias in biases.items()}


def _check_same_layers(layers: dict[str, int], group: "dist.ProcessGroup | None") -> None:
    everyones: list[object] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, layers, group)
    if any(theirs != layers for theirs in everyones):
        raise ValueError(
            "the ranks hold different layers, as pipeline stages do, so their counts cannot be summed. Pass "
            "update_balance the group of the ranks that hold these same layers"
        )


@torch.no_grad()
def update_balance(
    model: nn.Module, group: "dist.ProcessGroup | None" = None, *, bias_rate: float | None = None
) -> None:
    """Move each selection bias one step toward even load. Call it once per optimizer step.

    An `MoE` layer's bias moves by the `bias_rate` of its routing, unless its router is frozen. The argument
    `bias_rate` is for a swapped model's biases, and defaults to 0.001.
    Counts are summed over `group`, by default all ranks, so every rank in it must make the call.
    """
    rate = 1e-3 if bias_rate is None else bias_rate
    if not 0 <= rate < math.inf:
        raise ValueError(f"bias_rate must be finite and not negative, got {bias_rate}")
    found, tallies = _layers(model)
    routers = {name: router for name, router in found.items() if router.config.bias_rate}
    swapped = swapped_biases(model) if tallies and rate else {}
    if bias_rate and not swapped:
        raise ValueError(f"bias_rate= is for swapped models; give MoE a RoutingConfig(bias_rate={bias_rate})")
    loads = {name: router.tally.pending for name, router in routers.items()}
    loads |= {name: tally.load("balance", reset=True) for name, (tally, _) in swapped.items()}
    first = any(tally.bias is None for tally, _ in swapped.values())
    distributed = dist.is_available() and dist.is_initialized()
    if distributed and (first or not all(router.tally.balanced for router in routers.values())):
        _check_same_layers({name: len(load) for name, load in loads.items()}, group)
    for router in found.values():
        router.tally.mark_balanced()
    if not loads:
        return
    biases = [*(router.selection_bias for router in routers.values()), *(b for _, b in swapped.values())]
    counts = torch.cat([load.to(biases[0].device) for load in loads.values()])
    if distributed:
        dist.all_reduce(counts, group=group)
    for name, load in zip(loads, counts.split([*map(len, loads.values())]), strict=True):
        step = (load.sum() - load * len(load)).sign()
        if name in swapped:
            tally, bias = swapped[name]
            tally.move_bias(bias, step.float() * rate)
        else:
            router = routers[name]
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
    if not (routers := _routers(model)):
        raise ValueError(
            f"{type(model).__name__} has no moe_gg.MoE layer; a swapped model keeps its own auxiliary loss"
        )
    for router in routers.values():
        router.tally.scaled = True
        if isinstance(scale, Tensor):
            router.tally.aux_scale.copy_(scale.reshape(1))
        else:
            router.tally.aux_scale.fill_(scale)


def routing_stats(model: nn.Module, *, reset: bool = False) -> dict[str, RoutingStats]:
    """Return each MoE layer's statistics by module name, waiting for the device. `reset` clears them."""
    (routers, tallies), stats = _layers(model), {}
    for name, swapped in tallies.items():
        block = outer_path(name).removesuffix("experts").removesuffix(".")
        stats[block] = RoutingStats(swapped.load("statistics", reset).cpu(), 0, None, None, None)
    for name, router in routers.items():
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
