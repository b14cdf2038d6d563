"""Initial weights, however a module comes to hold real memory."""

import inspect
import itertools
import traceback
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_gg.runtime.torch_private import own_buffers, own_parameters

_materialised = itertools.count()


class Drawn(nn.Module):
    """A module whose matrices start as nn.Linear's do, and whose biases start at zero."""

    def reset_parameters(self) -> None:
        # transformers marks what it has loaded, and swaps in its own `nn.init` while it fills the rest.
        loading = nn.init.uniform_.__module__.startswith("transformers")
        for name, tensor in self._tensors().items():
            if not (loading and getattr(tensor, "_is_hf_initialized", False)):
                _draw(name, tensor)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in (own_parameters(self) | own_buffers(self)).items() if t is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` leaves no raw memory. It draws nothing from torch's generator either, so that a
        `reset_parameters()` after it gives what building on that device would have."""
        unfilled = [name for name, tensor in self._tensors().items() if tensor.is_meta]
        super()._apply(fn, recurse)
        for name in unfilled:
            if not (tensor := self._tensors()[name]).is_meta:
                state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
                _draw(name, tensor, hash((state, next(_materialised))))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """`from_pretrained` gives raw memory to what a checkpoint lacks, and fills only modules it knows."""
        replaced = self._tensors().get(name) if isinstance(value, Tensor) else None
        if replaced is not None and replaced.is_meta and not value.is_meta:
            callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe())}
            if "_move_missing_keys_from_meta_to_device" in callers:
                _draw(name, value)
        super().__setattr__(name, value)


@torch.no_grad()
def _draw(name: str, tensor: Any, seed: int | None = None) -> None:
    if name.endswith("bias"):
        tensor.zero_()
        return
    bound = tensor.shape[-1] ** -0.5
    if hasattr(tensor, "to_local"):  # ranks that share a seed would draw the same shard; only replicas may
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        seed = hash((seed, *(index for index, placement in places if not placement.is_replicate())))
        tensor = tensor.to_local()
    own = None if seed is None or tensor.is_meta else torch.Generator(tensor.device).manual_seed(seed)
    tensor.uniform_(-bound, bound, generator=own)
