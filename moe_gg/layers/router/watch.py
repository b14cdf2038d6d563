"""Stops a training loop that has forgotten `set_aux_loss_scale` or `update_balance`.

The evidence is on the device, so it is read seldom, and not at all once the loop has made the call.
"""

import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.runtime.torch_private import fsdp_gradients, in_backward, running_node

_BIAS_PERIOD = 8  # backward passes between two looks at the router's weight
_GRADIENT_PERIOD = 101  # of this many gradients that backward finds in place, it reads the first two

SCALE_REMEDY = (
    "The layer adds its auxiliary losses in backward, and cannot see what your loss was multiplied by. Give "
    "that factor to moe_gg.set_aux_loss_scale(model, scale): 1 / n for (loss / n).backward(), times "
    "GradScaler's scale, or 1 for a loss left as it is. For Trainer, pass callbacks=[MoECallback()]."
)
_watches: "weakref.WeakSet[LoopWatch]" = weakref.WeakSet()


class LoopWatch:
    """What one router has seen of the loop around it."""

    def __init__(self, tally: Any) -> None:
        self.balanced = False  # whether `update_balance` has been called
        self.tally = weakref.ref(tally)
        self._passes = self._gradients = 0
        self._weight: Tensor | None = None
        self._reentrant = self._new_batch = False
        _watches.add(self)

    def forget_weight(self) -> None:
        """For a change of the weight that is no optimizer step."""
        self._weight = None

    def forward(self) -> bool:
        """Whether this forward pass is a recomputation."""
        recomputed = in_backward()
        self._new_batch |= not recomputed
        return recomputed

    def backward(self, weight: Tensor, has_losses: bool, has_bias: bool, recomputed: bool = False) -> None:
        tally: Any = self.tally()
        check_scale, check_bias = has_losses and not tally.scaled, has_bias and not self.balanced
        if not (check_scale or check_bias) or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if check_scale and self._starts_a_pass(recomputed) and self._finds_a_gradient():
            raise RuntimeError(f"gradients are being accumulated with no scale set. {SCALE_REMEDY}")
        if check_bias and self._has_stepped(weight):
            raise RuntimeError(
                "bias_rate is set and the router is training, but its selection bias has never been moved. "
                "Call moe_gg.update_balance(model) after each optimizer step. For Trainer, pass "
                "callbacks=[MoECallback()]."
            )

    def _starts_a_pass(self, recomputed: bool) -> bool:
        """Reentrant checkpointing writes `.grad` after each use of a layer, within one backward pass."""
        self._reentrant |= recomputed
        starts, self._new_batch = self._new_batch or not self._reentrant, False
        return starts

    def _finds_a_gradient(self) -> bool:
        """Whether an earlier pass's gradient is still there. A loop may have zeroed it in place."""
        parameter = _nearest_parameter()
        places = () if parameter is None else (parameter.grad, *fsdp_gradients(parameter))
        held = [gradient for gradient in places if gradient is not None]
        if not held:
            return False
        if self._gradients % _GRADIENT_PERIOD < 2 and any(_local(gradient).any() for gradient in held):
            return True
        self._gradients += 1
        return False

    def _has_stepped(self, weight: Tensor) -> bool:
        """By value, since a fused optimizer leaves a tensor's version alone."""
        if self._passes % _BIAS_PERIOD == 0:
            if self._weight is not None and (weight - self._weight).abs().gt(0).any():
                return True
            self._weight = weight.detach().clone()
        self._passes += 1
        return False


@torch.library.custom_op("moe_gg::watch_backward", mutates_args=())
def watch_backward(
    gradient: Tensor, aux_scale: Tensor, weight: Tensor, has_losses: bool, has_bias: bool
) -> Tensor:
    """`LoopWatch.backward` in a compiled graph, which knows its router by `aux_scale`."""
    for watch in list(_watches):
        if (tally := watch.tally()) is not None and tally.aux_scale.data_ptr() == aux_scale.data_ptr():
            watch.backward(weight, has_losses, has_bias)
    return gradient.clone()


watch_backward.register_fake(lambda gradient, *_: torch.empty_like(gradient))


def _nearest_parameter() -> Tensor | None:
    """One that the running backward has yet to reach: the router's weight or, if that is frozen, another."""
    queue: deque[Any] = deque([running_node()])
    seen = set()
    while queue:
        if (node := queue.popleft()) is not None and node not in seen:
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return node.variable
            seen.add(node)
            queue.extend(following for following, _ in node.next_functions)
    return None


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
