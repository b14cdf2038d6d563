"""Shorten the walks over every module that `Trainer` makes in each step, while the device waits.

With peft, Qwen3-30B-A3B has 3,500 modules. Seeing that none has changed takes a tenth as long as a walk.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from operator import itemgetter

import torch
from torch import nn

from moe_gg.integrations.step.snapshot import Tables
from moe_gg.runtime.torch_private import own_parameters


class Tree:
    """A model's modules as one walk found them."""

    def __init__(self, model: nn.Module) -> None:
        modules = [*model.modules()]
        self.attributes = [*map(vars, modules)]
        self.owners = [each for each in modules if own_parameters(each)]
        self.counts: dict[Hashable, tuple[object, int]] = {}  # by what was asked: the sizes, and the answer
        # Children and parameters lie in plain dicts. Most of the others are empty tables of hooks.
        values = (value for each in self.attributes for value in each.values() if isinstance(value, dict))
        self.tables = Tables([each for each in values if each or type(each) is dict], modules)


def _tree(model: nn.Module) -> Tree | None:
    """Return None unless the model is compiled. peft's models pass the attribute on."""
    if torch.compiler.is_compiling() or (step := getattr(model, "moe_gg_step", None)) is None:
        return None
    tree = step.trees.get(type(model))
    if tree is None or tree.attributes[0] is not vars(model) or not tree.tables.hold():
        tree = step.trees[type(model)] = Tree(model)
    return tree


def train(stock: Callable[..., nn.Module], backbone: nn.Module, mode: bool = True) -> nn.Module:
    """Return at once if every module is in training mode already."""
    tree = _tree(backbone) if mode is True else None
    return backbone if tree and all(map(itemgetter("training"), tree.attributes)) else stock(backbone, mode)


def parameters(
    stock: Callable[..., Iterator[nn.Parameter]], model: nn.Module, recurse: bool = True
) -> Iterator[nn.Parameter]:
    """Yield the parameters in their usual order. Many callers want only the first, which needs no tree."""
    yield from itertools.islice(walk := stock(model, recurse), 1)
    if recurse and (tree := _tree(model)):
        found = {id(p): p for each in tree.owners for p in own_parameters(each).values() if p is not None}
        walk = itertools.islice(found.values(), 1, None)
    yield from walk


def num_parameters(stock: Callable[..., int], model: nn.Module, *args: bool, **kwargs: bool) -> int:
    """Count again only if a parameter's size, or whether it trains, has changed."""
    if (tree := _tree(model)) is None:
        return stock(model, *args, **kwargs)
    tensors = (p for each in tree.owners for p in own_parameters(each).values() if p is not None)
    key, sizes = (args, *kwargs.items()), [(id(p), p.numel(), p.requires_grad) for p in tensors]
    if key not in tree.counts or tree.counts[key][0] != sizes:
        tree.counts[key] = sizes, stock(model, *args, **kwargs)
    return tree.counts[key][1]
