"""Pack, decode or recode a stack of weights, a few experts at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_gg.formats import FORMATS, Format, Quantized, choose
from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.kernels.cast.search import cast_searched
from moe_gg.layers.checks import Weight
from moe_gg.layers.quantize import quantize

_CHOICES = ("nvfp4", "mxfp4", "fp8_128x128", "bf16")
# Elements cast at once, unless one expert has more: enough to hide a GPU's launches, few for a CPU's cache.
_GPU_BATCH, _CPU_BATCH = 2**24, 2**18


@dataclass(frozen=True)
class Request:
    """What `experts=` asks for: a format, floats, or with neither the weights as they are."""

    format: Format | None = None
    floats: bool = False

    @staticmethod
    def load(experts: str | None) -> "Request":
        name = None if experts is None else choose("experts", experts, _CHOICES)
        return Request(FORMATS.get(name or ""), floats=name == "bf16")

    def instead_of(self, present: Format | None) -> Format | None:
        """Return the format in which weights end up. None stands for floats."""
        return None if self.floats else self.format or present


def packed(w: Weight, format: Format) -> list[Tensor]:
    """Return the bytes of a weight [E, out, in] in `format`. A weight in that format keeps its own."""
    if isinstance(w, Quantized) and w.format == format:
        return storage.parts_of(w)
    floats = (values(w, experts) for experts in batches(w.shape, w.device))
    return packed_in_batches(floats, w.shape, w.device, format)


def packed_in_batches(
    floats: Iterable[Tensor], shape: Sequence[int], device: torch.device, format: Format
) -> list[Tensor]:
    """Pack a weight that need not exist whole: `floats` gives its experts in the slices of `batches`."""
    parts = [torch.empty(each, dtype=torch.uint8, device=device) for each in storage.shapes(format, shape)]
    for experts, batch in zip(batches(shape, device), floats, strict=True):
        q = cast_searched(batch, format) if format.element == "e2m1" else quantize(batch, format)
        for part, made in zip(parts, storage.parts_of(q), strict=True):
            part[experts] = made
    return parts


def decoded(module: InterfaceExperts, w: Quantized, dtype: torch.dtype) -> Tensor:
    """Return the float weight that the module would hold."""
    out = storage.oriented(module, w.data.new_empty(()).expand(w.shape))
    out = out.new_empty(out.shape, dtype=dtype)
    for experts in batches(w.shape, w.device):
        storage.oriented(module, out)[experts] = values(w, experts)
    return out


def batches(shape: Sequence[int], device: torch.device) -> list[slice]:
    """Split a stack's experts into the groups that are cast at once."""
    E, N, K = shape
    step = max(1, (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH) // (N * K))
    return [slice(first, first + step) for first in range(0, 0 if device.type == "meta" else E, step)]


def values(w: Weight, experts: slice) -> Tensor:
    """Return some experts of a stack as floats."""
    if isinstance(w, Tensor):
        return w[experts]
    return storage.view(w.format, *(t[experts] for t in storage.parts_of(w))).dequantize()


def odd_width(module: InterfaceExperts, format: Format) -> str | None:
    """Say why the module's float weights do not fill whole bytes, and give the remedy."""
    for name in storage.projections(module):
        if (K := storage.oriented(module, getattr(module, name)).shape[-1]) % format.packing:
            return f'{name} has {K} inputs, and four-bit codes come in pairs. Use experts="fp8_128x128"'
    return None
