"""Where a weight's gradient may be added straight into `.grad`, with the result that autograd would give."""

from typing import Any

import torch
from torch import Tensor

from moe_gg.formats import is_transposed
from moe_gg.runtime.tensors import is_traced
from moe_gg.runtime.torch_private import accumulates, is_hooked


def running_sum(node: Any, w: Tensor | None) -> Tensor | None:
    """The `.grad` that w's gradient is bound for by `node`, contiguous as the kernels write it.

    None if the gradient must take the usual way: it is the first, or something besides `.grad` awaits it.
    """
    turned = node is not None and node.name() == "TransposeBackward0"
    node = node.next_functions[0][0] if turned else node
    parameter = getattr(node, "variable", None)
    if w is None or parameter is None or parameter.grad is None or is_traced(parameter.grad):
        return None
    grad = parameter.grad
    if grad.layout != torch.strided or is_hooked(parameter) or not accumulates(node):
        return None
    grad = grad.mT if turned else grad
    if (grad.shape, grad.stride(), grad.dtype) != (w.shape, w.stride(), w.dtype):
        return None
    grad = grad.mT if is_transposed(w) else grad
    if not grad.is_contiguous() or grad.data_ptr() % 16:
        return None
    if grad.is_cuda:
        _wait_at(node, torch.cuda.current_stream(grad.device))
    return grad


def _wait_at(node: Any, ours: torch.cuda.Stream) -> None:
    """DDP reads `.grad` on the node's stream, which waits only for a gradient that autograd carries."""

    def wait(_: Any) -> None:
        hook.remove()
        if (theirs := torch.cuda.current_stream(ours.device)) != ours:
            theirs.wait_stream(ours)

    hook = node.register_prehook(wait)
