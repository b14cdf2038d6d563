"""What a training loop owes moe_gg, for transformers' `Trainer`."""

import contextlib
import math
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from moe_gg.layers.experts.weight_cache import reuse_weight_casts
from moe_gg.layers.router.balancing import routing_stats, set_aux_loss_scale, update_balance
from moe_gg.layers.router.module import Router


class MoECallback(TrainerCallback):
    """Scales the auxiliary losses, moves the selection biases and logs the load of a model's `MoE` layers.

    `reuse_casts` runs each step's micro-batches inside `reuse_weight_casts`, for swapped models too.
    """

    def __init__(self, reuse_casts: bool = False) -> None:
        self.reuse_casts = reuse_casts
        self._routers: list[Router] = []
        self._step = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        self._step.close()  # an error may have ended an earlier run inside a step
        self._routers = [module for module in model.modules() if isinstance(module, Router)]
        if args.deepspeed and args.fp16 and any(router.config.has_losses for router in self._routers):
            raise ValueError("the auxiliary losses cannot follow DeepSpeed's fp16 loss scale: train in bf16")

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **trainer: Any) -> None:
        if self._routers:
            scale: Any = 1 / _micro_batches(args, state, trainer["train_dataloader"])
            if (scaler := getattr(trainer["optimizer"], "scaler", None)) is not None:
                scale = scaler.scale(torch.full((), scale, device=args.device))
            set_aux_loss_scale(model, scale)
        if self.reuse_casts:
            self._step.enter_context(reuse_weight_casts(model, accumulate=True))

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._step.close()

    on_train_end = on_pre_optimizer_step

    def on_optimizer_step(self, *_: Any, model: nn.Module, **__: Any) -> None:
        if self._routers:
            update_balance(model)

    def on_log(self, args: Any, state: Any, control: Any, *, model: nn.Module, logs: Any, **_: Any) -> None:
        if self._routers and "loss" in logs:
            figures = _figures(model)
            logs.update(figures)
            state.log_history[-1].update(figures)


def _micro_batches(args: Any, state: Any, loader: Any) -> int:
    """In the coming step. An epoch's last takes those that are left."""
    usual = args.gradient_accumulation_steps
    try:
        batches = len(loader)
    except TypeError:  # a stream
        return usual
    return min(usual, batches - state.global_step % math.ceil(batches / usual) * usual)


def _figures(model: nn.Module) -> dict[str, float]:
    """This rank's since the last log: the worst layer's imbalance, and the other figures over all layers."""
    layers = [stats for stats in routing_stats(model, reset=True).values() if stats.load.any()]
    if not layers:
        return {}
    figures = {
        "moe_max_load": max(float(stats.load.max() / stats.load.double().mean()) for stats in layers),
        "moe_dropped": sum(stats.dropped for stats in layers)
        / sum(int(stats.load.sum()) for stats in layers),
    }
    for name in "balance_loss", "sequence_loss", "z_loss":
        if values := [getattr(stats, name) for stats in layers if getattr(stats, name) is not None]:
            figures[f"moe_{name}"] = sum(values) / len(values)
    return figures
