"""The callback with which transformers' `Trainer` logs the load and makes the calls that routers need."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from moe_gg.layers.experts.weight_cache import reuse_weight_casts
from moe_gg.layers.modules import attributes, wrap
from moe_gg.layers.router.balancing import (
    routing_stats,
    set_aux_loss_scale,
    swapped_biases,
    swapped_tallies,
    update_balance,
)
from moe_gg.layers.router.module import Router


class MoECallback(TrainerCallback):
    """Logs the experts' load. For `MoE` layers it also scales the auxiliary losses and moves the biases.

    reuse_casts: run each step's micro-batches inside `reuse_weight_casts`.
    bias_rate: move a swapped model's selection biases by this much after each step.
    """

    def __init__(self, reuse_casts: bool = False, *, bias_rate: float = 0.0) -> None:
        self.reuse_casts, self.bias_rate = reuse_casts, bias_rate
        self.trainer: transformers.Trainer | None = None  # set while it trains
        self._routers: list[Router] = []
        self._counted = False
        self._step = contextlib.ExitStack()
        _wrap_train()

    def on_train_begin(self, args: TrainingArguments, *_: object, **given: Any) -> None:
        self.end_step()  # auto_find_batch_size starts again after an error inside a step
        self._routers = [module for module in given["model"].modules() if isinstance(module, Router)]
        self._counted = bool(self._routers or swapped_tallies(given["model"]))
        if not self._counted:
            warnings.warn("MoECallback logs no load: moe_gg counts none in this model", stacklevel=1)
        if self.bias_rate:
            swapped_biases(given["model"])  # a refusal comes before the first step
        if args.deepspeed and args.fp16 and any(router.config.has_losses for router in self._routers):
            raise ValueError("the auxiliary losses cannot follow DeepSpeed's fp16 loss scale: train in bf16")

    def on_step_begin(self, args: TrainingArguments, *_: object, **given: Any) -> None:
        self.end_step()  # in some releases, a stream's short last step never reaches the optimizer
        if self.trainer is None:
            raise RuntimeError("MoECallback works inside transformers.Trainer.train, which was not called")
        if self._routers:
            scale = 1 / self.trainer.current_gradient_accumulation_steps
            if (scaler := self.trainer.accelerator.scaler) is not None:
                scale = scaler.scale(torch.full((), scale, device=args.device))
            set_aux_loss_scale(given["model"], scale)
        if self.reuse_casts:
            self._step.enter_context(reuse_weight_casts(given["model"], accumulate=True))

    def end_step(self, *_: object, **__: object) -> None:
        self._step.close()

    on_pre_optimizer_step = on_epoch_end = end_step

    def on_optimizer_step(self, *_: object, **given: Any) -> None:
        if self._routers or self.bias_rate:
            update_balance(given["model"], bias_rate=self.bias_rate)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._counted and "loss" in given["logs"]:
            figures = _figures(given["model"])
            given["logs"].update(figures)
            state.log_history[-1].update(figures)


@functools.cache
def _wrap_train() -> None:
    """Make `Trainer.train` introduce itself to its `MoECallback`s, and end their step however it exits.

    No event tells a callback how many batches a step has fetched, or that an exception has ended the run.
    """
    wrap(transformers.Trainer, train=_train)


def _train(
    stock: Callable[..., object], trainer: "transformers.Trainer", *args: object, **kwargs: object
) -> object:
    with contextlib.ExitStack() as undo:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, MoECallback):
                undo.enter_context(attributes(callback, trainer=trainer))
                undo.callback(callback.end_step)
        return stock(trainer, *args, **kwargs)


def _figures(model: nn.Module) -> dict[str, float]:
    """Return this rank's figures since the last log: the worst layer's imbalance, and means over layers."""
    layers = [stats for stats in routing_stats(model, reset=True).values() if stats.load.any()]
    if not layers:
        return {}
    imbalance = max(float(stats.load.max() / stats.load.double().mean()) for stats in layers)
    slots = sum(int(stats.load.sum()) for stats in layers)
    figures = {"moe_max_load": imbalance, "moe_dropped": sum(stats.dropped for stats in layers) / slots}
    for name in "balance_loss", "sequence_loss", "z_loss":
        if values := [getattr(stats, name) for stats in layers if getattr(stats, name) is not None]:
            figures[f"moe_{name}"] = sum(values) / len(values)
    return figures
