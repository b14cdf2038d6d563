"""Add a weight's gradient straight into `.grad`, wherever that gives the result that autograd would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from moe_gg.formats import is_transposed
from moe_gg.layers.experts.passes import Leaves
from moe_gg.layers.experts.projection import Projection, Wanted
from moe_gg.layers.experts.weight_cache import cached
from moe_gg.runtime.tensors import is_traced
from moe_gg.runtime.torch_private import running_node, will_execute


def running_sum(node: Node | None, w: Tensor | None) -> Tensor | None:
    """Return the `.grad` that `node` would add w's gradient to, contiguous as the kernels write it.

    Return None if the gradient must take the usual way: it is the first, something besides `.grad` awaits
    it, or the micro-batches run on several streams, whose sums only autograd puts in order.
    """
    if node is None or w is None or (weight := cached(w)) is None:
        return None
    turned = node.name() == "TransposeBackward0"
    leaf: Any = node.next_functions[0][0] if turned else node
    grad = leaf.variable.grad if hasattr(leaf, "variable") else None
    if not weight.accumulate or len(weight.streams) > 1 or grad is None or is_traced(grad):
        return None
    if grad.layout != torch.strided or not will_execute(leaf, if_returned=False) or _is_hooked(leaf):
        return None
    grad = grad.mT if turned else grad
    if (grad.shape, grad.stride(), grad.dtype) != (w.shape, w.stride(), w.dtype):
        return None
    grad = grad.mT if is_transposed(w) else grad
    if not grad.is_contiguous() or grad.data_ptr() % 16:
        return None
    if grad.is_cuda:
        _Wait(leaf, torch.cuda.current_stream(grad.device))
    return grad


def _is_hooked(leaf: Any) -> bool:
    """A new hook's handle leads to the table of all the hooks of its kind."""
    on_tensor = leaf.variable.register_hook, leaf.variable.register_post_accumulate_grad_hook
    hooks: list[object] = []
    for register in leaf.register_prehook, leaf.register_hook, *on_tensor:
        with register(_is_hooked) as handle:
            hooks += handle.hooks_dict_ref().values()
    return any(hook is not _is_hooked and not isinstance(hook, _Wait) for hook in hooks)


class _Wait:
    """DDP reads `.grad` on the leaf's stream, which waits only for a gradient that autograd carries."""

    def __init__(self, leaf: Node, ours: torch.cuda.Stream) -> None:
        self.ours, self.handle = ours, leaf.register_prehook(self)

    def __call__(self, _: object) -> None:
        self.handle.remove()
        if (theirs := torch.cuda.current_stream(self.ours.device)) != self.ours:
            theirs.wait_stream(self.ours)


def adding_in_place(backward: Callable[..., Leaves[Tensor | None]], *args: Any) -> Leaves[Tensor | None]:
    """Run the backward op of a compiled graph. That must return every gradient, so it returns the sum itself.

    The parameter is left with no `.grad` meanwhile, and autograd then takes the sum back without a copy.
    """
    settings, x, p, up, down, dout, needs, up_sum, down_sum, *kept = args
    if not (settings.reuses_casts and (needs.up.traced_parameter or needs.down.traced_parameter)):
        return backward(*args)
    up_sum, down_sum = _take_sum(up, needs.up), _take_sum(down, needs.down)
    gradients = Leaves(*backward(settings, x, p, up, down, dout, needs, up_sum, down_sum, *kept))
    sums = {"up_weight": up_sum, "down_weight": down_sum}
    return gradients._replace(**{name: t for name, t in sums.items() if t is not None})


def _take_sum(projection: Projection | None, wanted: Wanted) -> Tensor | None:
    if projection is None or not (wanted.weight and wanted.traced_parameter) or wanted.transposed:
        return None
    w, graph = projection.weight.mT, running_node()
    leaves: list[Any] = [] if graph is None else [node for node, _ in graph.next_functions]
    for leaf in leaves:
        if hasattr(leaf, "variable") and leaf.variable.data_ptr() == w.data_ptr():
            grad = running_sum(leaf, w)
            if grad is not None and grad.nbytes == grad.untyped_storage().nbytes():  # no view of a bucket
                leaf.variable.grad = None
                return grad.detach()
    return None
