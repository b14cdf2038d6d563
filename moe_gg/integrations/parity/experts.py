"""The modules whose experts moe_gg runs, and how to run them for a while in another way."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg import reference
from moe_gg.formats import Quantized
from moe_gg.integrations.swap.state import Swapped, state_of
from moe_gg.layers.modules import attributes, options_of, outer_path
from moe_gg.layers.moe import Experts, SharedExpert
from moe_gg.layers.peft import Factors
from moe_gg.layers.router.module import Router
from moe_gg.recipe import Recipe


@dataclass(frozen=True)
class ExpertsModule:
    """`owner` holds the weights. `outer` is the outermost of peft's wrappers around it, or else the owner."""

    name: str
    owner: nn.Module
    outer: nn.Module

    @property
    def recipe(self) -> Recipe:
        return Recipe.load(options_of(self.owner).recipe)


def find_experts(model: nn.Module) -> list[ExpertsModule]:
    found = []
    for name, module in model.named_modules():
        if isinstance(module, Experts | SharedExpert) or state_of(module):
            outer = outer_path(name, ["base_layer"])
            found.append(ExpertsModule(outer, module, model.get_submodule(outer)))
    if not found:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    return found


def _looped(function: Callable[..., Tensor], x: Tensor, *args: object, **options: Any) -> Tensor:
    """Call the reference with a fused function's arguments. It decodes packed weights, and casts nothing."""
    decoded = [each.dequantize(x.dtype) if isinstance(each, Quantized) else each for each in args]
    kept = {k: v for k, v in options.items() if k not in ("recipe", "backend", "weight_casts")}
    return function(x, *decoded, **kept)


class _OnReference(Swapped):
    experts = staticmethod(partial(_looped, reference.moe_experts))
    gemm = staticmethod(partial(_looped, reference.grouped_gemm))


def _routed(
    experts: Experts, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, lora: Factors | None = None
) -> Tensor:
    w_up, w_down, b_up, b_down = experts.weights()
    options = experts.options(lora) | {"b_up": b_up, "b_down": b_down}
    return _looped(reference.moe_experts, x, expert_ids, expert_weights, w_up, w_down, **options)


def _shared(expert: SharedExpert, x: Tensor, lora: Factors | None = None) -> Tensor:
    w_up, w_down, b_up, b_down = (each if each is None else each[None] for each in expert.weights())
    options = expert.options(lora) | {"b_up": b_up, "b_down": b_down, "ends": torch.tensor([len(x)])}
    return _looped(reference.grouped_experts, x, w_up, w_down, **options)


@contextlib.contextmanager
def with_recipe(modules: Sequence[ExpertsModule], recipe: Recipe | None) -> Iterator[None]:
    """Give the modules this recipe. None leaves each its own."""
    with contextlib.ExitStack() as undo:
        for each in modules if recipe is not None else ():
            undo.enter_context(attributes(options_of(each.owner), recipe=recipe))
        yield


@contextlib.contextmanager
def on_reference(model: nn.Module) -> Iterator[None]:
    """Run the model's experts as Python loops, and moe_gg's routers on the torch backend."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, Experts):
                undo.enter_context(attributes(module, forward=partial(_routed, module)))
            elif isinstance(module, SharedExpert):
                undo.enter_context(attributes(module, forward=partial(_shared, module)))
            elif isinstance(module, Router):
                undo.enter_context(attributes(module, backend="torch"))
            elif state := state_of(module):
                undo.enter_context(attributes(module, moe_gg=_OnReference(**vars(state))))
        yield
