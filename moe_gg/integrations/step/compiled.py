"""Compile a module's forward once for all modules of its kind, and run it as stock if that fails."""

import itertools
import logging
import re
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)
from tqdm import tqdm

from moe_gg.integrations.step.memory import Recompute
from moe_gg.integrations.step.report import cause_of
from moe_gg.runtime.releases import internals_of
from moe_gg.runtime.tensors import is_tracing
from moe_gg.runtime.torch_private import with_dynamo_config

_serial = itertools.count()
# The ops whose results a checkpoint keeps, if backward reads them. A recomputation may round otherwise, and
# must not choose other experts for it.
_ROUTING = r"aten\.(topk|argmax)\."
_KEPT = {
    Recompute.POINTWISE: rf"{_ROUTING}|attention|mm\.|^moe_gg\.",
    Recompute.GEMMS: rf"{_ROUTING}|attention",
    Recompute.EVERYTHING: _ROUTING,
}


def _policy(kept: str, _: object, op: object, *args: object, **kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if re.search(kept, str(op)) else CheckpointPolicy.PREFER_RECOMPUTE


def _is_news(record: logging.LogRecord) -> bool:
    """torch warns of any checkpoint with a policy, and the user can do nothing about ours."""
    return "context_fn is passed" not in record.getMessage()


def kind_of(module: nn.Module) -> Hashable:
    return tuple(type(each).__name__ for each in module.modules())


def _forward(
    module: nn.Module, collector: Any, asked: tuple[str, ...], policy: Any, args: Any, kwargs: Any
) -> tuple[object, dict[str, list[object]]]:
    """Return the module's output, and what transformers' hooks collected, such as the router's logits."""
    collected: dict[str, list[object]] = {name: [] for name in asked}
    token = collector.set(collected)
    forward = partial(type(module).forward, module, **kwargs)
    out = checkpoint(forward, *args, use_reentrant=False, context_fn=policy) if policy else forward(*args)
    collector.reset(token)
    return out, collected


def separately(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copy a function, so that Dynamo counts the copy's recompilations and changing sizes on their own."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial)}")
    return FunctionType(code, function.__globals__, argdefs=function.__defaults__)


class Compiler:
    """The compiled variants of one model's layers. `failed` is told of each kind that must run as stock."""

    def __init__(self, options: Mapping[str, Any], failed: Callable[[str], None]) -> None:
        self.options, self.failed = {"fullgraph": True, **options}, failed
        self.variants: dict[Hashable, Callable[..., Any]] = {}
        self.stock: set[Hashable] = set()
        self.policies: dict[Recompute, Callable[[], object]] = {
            level: partial(noop_context_fn)  # torch 2.11 refuses the function itself
            if options.get("backend") == "eager"
            else partial(create_selective_checkpoint_contexts, partial(_policy, kept))
            for level, kept in _KEPT.items()
        }
        with internals_of("transformers", "compile decoder layers"):
            from transformers.utils.output_capturing import _active_collector

        self.collector = _active_collector

    def asked(self) -> tuple[str, ...]:
        """Name what the running model collects inside its layers."""
        return tuple(name for name in self.collector.get() or () if "hidden_states" not in name)

    def run(
        self, module: nn.Module, kind: Hashable, asked: tuple[str, ...], *args: object, **kwargs: object
    ) -> object:
        out = self.attempt(module, kind, asked, Recompute.NOTHING, args, kwargs)
        return type(module).forward(module, *args, **kwargs) if out is None else out

    def attempt(
        self, module: nn.Module, kind: Hashable, asked: tuple[str, ...], recompute: Recompute,
        args: tuple[object, ...], kwargs: dict[str, object],
    ) -> object | None:  # fmt: skip
        """Run the compiled forward, under a checkpoint if need be. Return None if it cannot compile."""
        if kind in self.stock or is_tracing():
            return None
        key = kind, asked, recompute, torch.is_grad_enabled(), _signature(args), _signature(kwargs.values())
        if key not in self.variants:
            tqdm.write(f"moe_gg: compiling {type(module).__name__}, once for all of its kind", sys.stderr)
            compiled = torch.compile(separately(_forward), **self.options)
            source = type(torch.ops.higher_order.tag_activation_checkpoint).__module__
            logging.getLogger(source).addFilter(_is_news)
            # Otherwise the hooks could collect nothing under a checkpoint.
            self.variants[key] = (
                with_dynamo_config(compiled, skip_fwd_side_effects_in_bwd_under_checkpoint=True)
                if recompute
                else compiled
            )
        try:
            out, collected = self.variants[key](
                module, self.collector, asked, self.policies.get(recompute), args, kwargs
            )
        except Exception as error:
            if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "torch.fx")):
                raise
            self.stock.add(kind)
            self.failed(
                f"{type(module).__name__} runs as stock, since it does not compile: {cause_of(error)}"
            )
            return None
        for name, values in collected.items():
            (self.collector.get() or {}).get(name, []).extend(values)
        return out


def _signature(values: Any) -> tuple[object, ...]:
    """Tell apart the calls that differ by more than sizes, such as those with and without a mask."""
    return tuple(_signature(each) if isinstance(each, tuple) else type(each) for each in values)
