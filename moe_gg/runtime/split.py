"""A backward pass that a pipeline schedule has split in two: first for inputs, and later for weights."""

from collections.abc import Sequence
from typing import Any

import torch

from moe_gg.runtime.torch_private import keeps_graph, will_execute


def is_repeated(ctx: Any) -> bool:
    """Whether a Function's backward has run before. Ask before `wanted`."""
    return not torch.compiler.is_compiling() and hasattr(ctx, "retained")


def wanted(ctx: Any) -> Sequence[bool]:
    """Which of a Function's arguments this backward pass is to reach.

    `needs_input_grad` is fixed in forward. The engine knows better, but asking it takes time, so that is done
    only for a graph that is run more than once.
    """
    needed = ctx.needs_input_grad
    if torch.compiler.is_compiling() or not (is_repeated(ctx) or keeps_graph()):
        return needed
    ctx.retained = True
    return [node is not None and will_execute(node) for node in next_nodes(ctx)]


def next_nodes(ctx: Any) -> list[Any]:
    """For each of a Function's arguments, the node that takes its gradient, if it needs one."""
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    return [next(nodes) if need else None for need in ctx.needs_input_grad]
