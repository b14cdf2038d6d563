"""Count the choices of a swapped model's own routers, and move their selection biases.

Slots are counted on the device, in the forward pass. To a compiler the count is an opaque copy of the ids, so
a graph holds neither the counts nor the padding mask, and a checkpoint's second run needs no other graph.
"""

import itertools
import threading
import weakref

import torch
from torch import Tensor, nn

from moe_gg.layers.modules import outer_path
from moe_gg.runtime.tensors import is_plain, is_tracing
from moe_gg.runtime.torch_private import in_backward

_BIASES = ("e_score_correction_bias", "expert_bias")
_serial = itertools.count()
_tallies: "weakref.WeakValueDictionary[int, SwappedTally]" = weakref.WeakValueDictionary()


class _Call(threading.local):
    """What is known of the model's call that this thread is in."""

    real: Tensor | None = None  # bool [T]: which tokens are not padding
    traced_real: Tensor | None = None  # the same, while the whole model is traced
    trains = False  # whether the call has gradients, which a reentrant checkpoint hides from its layer
    counted = True  # False in passes that are no part of training


current = _Call()


class SwappedTally:
    """One rank's counts for one swapped experts module. The first pass in training mode allocates them."""

    def __init__(self, num_experts: int, has_dummies: bool = False) -> None:
        self.num_experts = num_experts
        self.has_dummies = has_dummies  # whether slots of weight 0 stand in for identity experts
        self.bins: Tensor | None = None  # slots by expert, between two bins for ids that are out of range
        self.seen: dict[str, Tensor] = {}  # the load when each reader last started afresh
        self.bias: Tensor | None = None  # the selection bias in fp32, which the model may hold rounded
        self.__setstate__({})

    def __setstate__(self, state: dict[str, object]) -> None:
        """A graph finds its tally by a tensor, since a number would make each layer compile on its own."""
        vars(self).update(state)
        self.key = torch.tensor([serial := next(_serial)], device="cpu")
        _tallies[serial] = self

    def count(self, ids_TK: Tensor, num_experts: int) -> Tensor:
        """Count the slots of a pass in training mode, and return the ids for the experts to use."""
        arguments = ids_TK, num_experts, current.traced_real, torch.is_grad_enabled()
        if torch.compiler.is_compiling() or (is_tracing() and is_plain(ids_TK)):
            return _count(self.key, *arguments)
        self.add(*arguments)
        return ids_TK

    def add(self, ids_TK: Tensor, num_experts: int, real_T: Tensor | None, trains: bool) -> None:
        if not ((trains or current.trains) and current.counted and is_plain(ids_TK)) or in_backward():
            return
        if self.bins is None or self.num_experts != num_experts:  # expert parallelism changes the number
            self.bins = ids_TK.new_zeros(num_experts + 2, dtype=torch.int64)
            self.num_experts, self.seen = num_experts, {}
        self.bins = self.bins.to(ids_TK.device)
        bins_R = (ids_TK.long().flatten() + 1).clamp_(0, num_experts + 1)
        if (real_T := current.real if real_T is None else real_T) is not None:
            row_per_slot = ids_TK.shape[-1] == 1 and len(ids_TK) % len(real_T) == 0  # as in Llama 4
            if len(ids_TK) == len(real_T) or row_per_slot:
                bins_R.view(len(real_T), -1).mul_(real_T.to(bins_R.device)[:, None])
        self.bins.index_add_(0, bins_R, torch.ones_like(bins_R))

    def load(self, reader: str, reset: bool) -> Tensor:
        """Return the slots per expert since this reader's last reset."""
        if self.bins is None:
            return torch.zeros(self.num_experts, dtype=torch.int64, device="cpu")
        total = self.bins[1:-1]
        load = total - self.seen.get(reader, torch.zeros_like(total)).to(total.device)
        if reset:
            self.seen[reader] = total.clone()
        return load

    def move_bias(self, bias: Tensor, step_E: Tensor) -> None:
        """Add to the bias in place. The sum is kept in fp32: in bf16, 0.5 + 1e-3 would round to 0.5."""
        step = step_E.to(bias.device).view(bias.shape)
        if hasattr(bias, "placements"):  # FSDP2 shards a bias that is a Parameter
            from torch.distributed.tensor import DTensor, distribute_tensor

            assert isinstance(bias, DTensor)
            step = distribute_tensor(step, bias.device_mesh, bias.placements, src_data_rank=None).to_local()
            bias = bias.to_local()
        kept = bias.float() if self.bias is None else self.bias.to(bias.device)
        self.bias = kept.where(kept.to(bias.dtype) == bias, bias.float()) + step
        bias.copy_(self.bias)


@torch.library.custom_op("moe_gg::count_slots", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _count(key: Tensor, ids_TK: Tensor, num_experts: int, real_T: Tensor | None, trains: bool) -> Tensor:
    if (tally := _tallies.get(int(key))) is not None:
        tally.add(ids_TK, num_experts, real_T, trains)
    return ids_TK.clone(memory_format=torch.contiguous_format)  # an op whose result is unused is removed


_count.register_fake(lambda _, ids_TK, *rest: ids_TK.new_empty(ids_TK.shape))


def selection_bias(model: nn.Module, experts: str) -> Tensor | None:
    """Find the selection bias in the block around the experts that have this name, if the family has one."""
    block = model.get_submodule(outer_path(experts).rpartition(".")[0])
    tensors = itertools.chain(block.named_buffers(), block.named_parameters())
    found = {name: tensor for name, tensor in tensors if name.rpartition(".")[2] in _BIASES}
    if found and any(hasattr(module, "peft_config") for module in model.modules()):
        found = {name: tensor for name, tensor in found.items() if "modules_to_save." in name}
        if not found:
            raise ValueError(
                "an adapter does not save the routers' selection biases, so their moves would be lost. "
                "Leave the biases still, or name the routers in the adapter's modules_to_save"
            )
    return next(iter(found.values()), None)
