"""Initialises a module's weights when it is built, or when it leaves the meta device."""

import itertools
import zlib
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

_materialised = itertools.count()


class Drawn(nn.Module):
    """A module whose matrices start as nn.Linear's do, and whose biases start at zero."""

    _built_under_meta = False

    def __init__(self) -> None:
        super().__init__()
        if torch.get_default_device().type == "meta":
            self._built_under_meta = True

    def reset_parameters(self) -> None:
        for name, tensor in self._tensors().items():
            if not (_transformers_initialises() and getattr(tensor, "_is_hf_initialized", False)):
                _draw(name, tensor)

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers reads this flag just before it initialises a module, and sets it afterwards.

        `from_pretrained` builds under `torch.device("meta")` and gives raw memory to what the checkpoint
        lacks, but fills only the modules that it knows. So the missing weights are drawn here.
        """
        done = vars(self).get("_is_hf_initialized", False)
        if not done and self._built_under_meta and _transformers_initialises():
            Drawn.reset_parameters(self)
        return done

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        vars(self)["_is_hf_initialized"] = done

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.named_parameters(recurse=False)) | dict(self.named_buffers(recurse=False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Initialises the tensors that `to_empty` allocates.

        That does not advance torch's generator, so a later `reset_parameters()` gives the same weights as
        building on that device.
        """
        unfilled = [name for name, tensor in self._tensors().items() if tensor.is_meta]
        super()._apply(fn, recurse)
        for name in unfilled:
            if not (tensor := self._tensors()[name]).is_meta:
                state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
                _draw(name, tensor, hash((state, next(_materialised))))
        return self


def _transformers_initialises() -> bool:
    """Returns whether transformers is initialising a model, during which it replaces `nn.init`."""
    return nn.init.uniform_.__module__.startswith("transformers")


@torch.no_grad()
def _draw(name: str, tensor: Tensor, seed: int | None = None) -> None:
    if name.endswith("bias"):
        tensor.zero_()
        return
    bound = tensor.shape[-1] ** -0.5
    if hasattr(tensor, "to_local"):  # ranks that share a seed would draw the same shard; only replicas may
        assert isinstance(tensor, torch.distributed.tensor.DTensor)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        seed = hash((seed, *(index for index, placement in places if not placement.is_replicate())))
        tensor = tensor.to_local()
    own = None if seed is None or tensor.is_meta else torch.Generator(tensor.device).manual_seed(seed)
    tensor.uniform_(-bound, bound, generator=own)
