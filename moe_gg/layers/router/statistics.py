"""A router's running counts."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gg.kernels.router.losses import LOSSES
from moe_gg.layers.router.watch import LoopWatch


class Tally:
    """One rank's counts for one router, updated in place so that CUDA graphs can replay them.

    They are not buffers: DDP would overwrite them with rank 0's, and a cast of the module would round them.
    """

    bias: Tensor | None = None  # the selection bias when it was last seen in fp32

    def __init__(self, num_experts: int) -> None:
        zeros = partial(torch.zeros, dtype=torch.int64, device="cpu")  # never on the meta device
        self.pending = zeros(num_experts)  # slots that `update_balance` has yet to act on
        self.earlier = zeros(num_experts)  # the reported load, less `pending`
        self.dropped = zeros(1)
        self.losses = zeros(len(LOSSES) + 1, dtype=torch.float32)  # sums, then how many passes
        self.aux_scale = torch.ones(1, dtype=torch.float32, device="cpu")
        self.scaled = False  # whether the loop has ever set `aux_scale`
        self.watch = LoopWatch(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy may go to another loop, so it is watched afresh."""
        return {name: value for name, value in vars(self).items() if name != "watch"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, watch=LoopWatch(self))
        if "scaled" not in state:  # a pickle of the first version
            self.scaled = bool(self.aux_scale != 1)

    def scratch(self) -> "Tally":
        """A copy for passes that are no part of training, and so owe the router no calls."""
        tally = copy.deepcopy(self)
        tally.scaled = tally.watch.balanced = True
        return tally

    def move(self, device: torch.device) -> None:
        if device.type != "meta":
            for name in ("pending", "earlier", "dropped", "losses", "aux_scale"):
                setattr(self, name, _moved(getattr(self, name), device))

    def clear(self) -> None:
        for counts in (self.pending, self.earlier, self.dropped, self.losses):
            counts.zero_()


def _moved(state: Tensor, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():
        return state.to(device)
    with torch.inference_mode(False):  # training could not update a copy made in inference mode
        return state.to(device)
