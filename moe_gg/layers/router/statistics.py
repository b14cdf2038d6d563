"""A router's running counts, and the check that a training loop acts on them."""

import copy
import weakref
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from moe_gg.kernels.router.losses import LOSSES

_CHECK_PERIOD = 8  # backward passes between two comparisons of the router's weight
_unbalanced: "weakref.WeakSet[Tally]" = weakref.WeakSet()  # `update_balance` has not seen these yet


class Tally:
    """One rank's counts for one router, updated in place so that CUDA graphs can replay them.

    They are not buffers: DDP would overwrite them with rank 0's, and a cast of the module would round them.
    """

    bias: Tensor | None = None  # the selection bias when it was last seen in fp32
    passes = 0  # backward passes that `check_balanced` has seen
    snapshot: tuple[Tensor, Tensor] | None = None  # the router's weight, and a host flag: it has changed

    def __init__(self, num_experts: int) -> None:
        zeros = partial(torch.zeros, dtype=torch.int64, device="cpu")  # never on the meta device
        self.pending = zeros(num_experts)  # slots that `update_balance` has yet to act on
        self.earlier = zeros(num_experts)  # the reported load, less `pending`
        self.dropped = zeros(1)
        self.losses = zeros(len(LOSSES) + 1, dtype=torch.float32)  # sums, then how many passes
        self.aux_scale = torch.ones(1, dtype=torch.float32, device="cpu")
        self.scaled = False  # whether the loop has ever set `aux_scale`
        _unbalanced.add(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a copy with `check_balanced` on again, since it may go to another training loop."""
        vars(self).update(state, passes=0, snapshot=None)
        _unbalanced.add(self)

    @property
    def balanced(self) -> bool:
        return self not in _unbalanced

    def mark_balanced(self) -> None:
        _unbalanced.discard(self)
        self.snapshot = None

    def check_balanced(self, weight: Tensor) -> None:
        """Raise if the router's weight is training and `update_balance` has never been called.

        Values are compared, so any kind of optimizer is noticed. A GPU copies its answer to pinned memory,
        where a later pass finds it, so the host never waits.
        """
        if self.balanced or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if self.snapshot is None:
            flag = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=weight.is_cuda)
            self.snapshot = weight.detach().clone(), flag
        first, changed = self.snapshot
        self.passes += 1
        if self.passes % _CHECK_PERIOD == 0:
            changed.copy_((weight - first).abs().gt(0).any(), non_blocking=weight.is_cuda)
        if changed:
            raise RuntimeError(
                "bias_rate is set and the router is training, but its selection bias has never been moved. "
                "Call moe_gg.update_balance(model) after each optimizer step. For Trainer, pass "
                "callbacks=[MoECallback()]."
            )

    def scratch(self) -> "Tally":
        """Return a copy for passes that are no part of training, which need no scale and no bias update."""
        tally = copy.deepcopy(self)
        tally.scaled = True
        tally.mark_balanced()
        return tally

    def move(self, device: torch.device) -> None:
        if device.type != "meta":
            # Training could not update a copy made in inference mode.
            with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
                for name in ("pending", "earlier", "dropped", "losses", "aux_scale"):
                    setattr(self, name, getattr(self, name).to(device))

    def clear(self) -> None:
        for counts in (self.pending, self.earlier, self.dropped, self.losses):
            counts.zero_()


@torch.library.custom_op("moe_gg::check_balanced", mutates_args=())
def check_balanced(gradient: Tensor, aux_scale: Tensor, weight: Tensor) -> Tensor:
    """Run `Tally.check_balanced` in a compiled graph, which identifies the tally by its `aux_scale`."""
    for tally in list(_unbalanced):
        if tally.aux_scale.data_ptr() == aux_scale.data_ptr():
            tally.check_balanced(weight)
    return gradient.clone()  # an op whose result is unused would be removed


check_balanced.register_fake(lambda gradient, *_: torch.empty_like(gradient))
