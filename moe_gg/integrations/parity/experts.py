"""The modules whose experts moe_gg runs, and how to run them for a while in another way."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.integrations.parity import looped
from moe_gg.layers.moe import Experts, SharedExpert
from moe_gg.layers.router.module import Router
from moe_gg.recipe import Recipe


@dataclass(frozen=True)
class ExpertsModule:
    """`owner` holds the weights. `outer` is it, or the last of peft's wrappers that lend it their factors."""

    name: str
    owner: Any
    outer: nn.Module

    @property
    def recipe(self) -> Recipe:
        return Recipe.load(vars(self.owner).get("moe_gg_options", self.owner).recipe)


def find_experts(model: nn.Module) -> list[ExpertsModule]:
    found = []
    for name, module in model.named_modules():
        if isinstance(module, Experts | SharedExpert) or "moe_gg_options" in vars(module):
            path = name.split(".")
            while path and path[-1] == "base_layer":
                path.pop()
            outer = ".".join(path)
            found.append(ExpertsModule(outer, module, model.get_submodule(outer)))
    if not found:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    return found


@contextlib.contextmanager
def attributes(module: nn.Module, **values: Any) -> Iterator[None]:
    """Those values for the length of the block, whatever is assigned in it."""
    own = vars(module)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def _routed(loops: Any, experts: Experts, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    w_up, w_down, b_up, b_down = experts.weights()
    options = experts.options() | {"b_up": b_up, "b_down": b_down}
    return loops.moe_experts(x, expert_ids, expert_weights, w_up, w_down, **options)


def _shared(loops: Any, expert: SharedExpert, x: Tensor) -> Tensor:
    w_up, w_down, b_up, b_down = (each if each is None else each[None] for each in expert.weights())
    options = expert.options() | {"b_up": b_up, "b_down": b_down, "ends": torch.tensor([len(x)])}
    return loops.grouped_experts(x, w_up, w_down, **options)


def _with_options(owner: Any, **changes: Any) -> contextlib.AbstractContextManager[None]:
    """A call may examine the gate again, which writes all of these."""
    kept = {name: vars(owner)[name] for name in ("extra_repr", "moe_gg_snapshot")}
    return attributes(owner, moe_gg_options=replace(owner.moe_gg_options, **changes), **kept)


@contextlib.contextmanager
def with_recipe(modules: Sequence[ExpertsModule], recipe: Recipe | None) -> Iterator[None]:
    """None leaves each its own."""
    with contextlib.ExitStack() as undo:
        for owner in (each.owner for each in modules if recipe is not None):
            own = isinstance(owner, Experts | SharedExpert)
            undo.enter_context(
                attributes(owner, recipe=recipe) if own else _with_options(owner, recipe=recipe)
            )
        yield


@contextlib.contextmanager
def on_reference(model: nn.Module, loops: ModuleType = looped) -> Iterator[None]:
    """Its experts run as Python loops, and moe_gg's routers as their fallbacks."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, Experts):
                undo.enter_context(attributes(module, forward=partial(_routed, loops, module)))
            elif isinstance(module, SharedExpert):
                undo.enter_context(attributes(module, forward=partial(_shared, loops, module)))
            elif isinstance(module, Router):
                undo.enter_context(attributes(module, backend="torch"))
            elif "moe_gg_options" in vars(module):
                undo.enter_context(_with_options(module, loops=loops))
        yield


@contextlib.contextmanager
def without_held_casts(model: nn.Module) -> Iterator[None]:
    """The model runs as it does outside `reuse_weight_casts`."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if vars(module).get("weight_casts") is not None:
                undo.enter_context(attributes(module, weight_casts=None))
        yield
