"""Pack, decode or recode a stack of weights, a few experts at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_gg.formats import FORMATS, Format, Quantized, choose
from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap.sites import Site
from moe_gg.kernels.cast.search import cast_searched
from moe_gg.layers.checks import Weight
from moe_gg.layers.quantize import quantize

_CHOICES = ("nvfp4", "mxfp4", "fp8_128x128", "bf16")
# Elements cast at once, unless one expert has more: enough to hide a GPU's launches, few for a CPU's cache.
_GPU_BATCH, _CPU_BATCH = 2**24, 2**18


@dataclass(frozen=True)
class Wanted:
    """What `experts=` asks for: a format, floats, or with neither the weights as they are."""

    format: Format | None = None
    floats: bool = False

    @staticmethod
    def load(experts: str | None) -> "Wanted":
        name = None if experts is None else choose("experts", experts, _CHOICES)
        return Wanted(FORMATS.get(name or ""), floats=name == "bf16")

    def instead_of(self, present: Format | None) -> Format | None:
        """The format in which weights end up. None stands for floats."""
        return None if self.floats else self.format or present


def packed(w: Weight, format: Format) -> list[Tensor]:
    """The bytes of a weight [E, out, in] in `format`. One that is in it already keeps its own."""
    if isinstance(w, Quantized) and w.format == format:
        return storage.parts_of(w)
    return packed_in_batches(partial(_values, w), w.shape, w.device, format)


def packed_in_batches(
    read: Callable[[slice], Tensor], shape: Sequence[int], device: torch.device, format: Format
) -> list[Tensor]:
    """The same for a weight that need not exist whole: `read` gives the values of a run of its experts."""
    parts = storage.empty(format, shape, device)
    for experts in _batches(shape, device):
        values = read(experts)
        q = cast_searched(values, format) if format.element == "e2m1" else quantize(values, format)
        for part, made in zip(parts, storage.parts_of(q), strict=True):
            part[experts] = made
    return parts


def decoded(module: Any, w: Quantized, dtype: torch.dtype) -> Tensor:
    """The float weight that the module would hold."""
    out = storage.oriented(module, w.data.new_empty(()).expand(w.shape))
    out = out.new_empty(out.shape, dtype=dtype)
    for experts in _batches(w.shape, w.device):
        storage.oriented(module, out)[experts] = _values(w, experts)
    return out


def _batches(shape: Sequence[int], device: torch.device) -> list[slice]:
    E, N, K = shape
    step = max(1, (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH) // (N * K))
    return [slice(first, first + step) for first in range(0, 0 if device.type == "meta" else E, step)]


def _values(w: Weight, experts: slice) -> Tensor:
    if isinstance(w, Tensor):
        return w[experts]
    return storage.view(w.format, *(t[experts] for t in storage.parts_of(w))).dequantize()


def odd_width(module: Any, format: Format) -> str | None:
    """Why its float weights do not fill whole bytes, and the remedy."""
    for name in storage.projections(module):
        if (K := storage.oriented(module, getattr(module, name)).shape[-1]) % format.packing:
            return f'{name} has {K} inputs, and four-bit codes come in pairs. Use experts="fp8_128x128"'
    return None


def obstacle(site: Site, wanted: Wanted) -> str | None:
    """Why `repack` cannot do what is wanted, and the remedy."""
    module, present = site.owner, storage.format_of(site.owner)
    if wanted.instead_of(present) == present:
        return None
    if present and wanted.format:
        return (
            f"its weights are packed as {storage.name_of(present)}, and a second rounding would add to their "
            'error. Leave experts= out, or first decode them with experts="bf16"'
        )
    if site.adapter != "interface":
        return "only experts on transformers' experts interface can be packed. Leave experts= out"
    weights = [getattr(module, name) for name in storage.projections(module)]
    if parametrize.is_parametrized(module):
        return "its weights are parametrized. Remove the parametrization first"
    if any(type(each) is not nn.Parameter or each.ndim != 3 for each in weights):
        return "its weights are sharded. Call swap with experts= before sharding the model"
    if any(each.is_meta for each in weights) and hasattr(module, "_hf_hook"):
        return "its weights are offloaded. Give experts= to moe_gg.from_pretrained"
    return odd_width(module, wanted.format) if wanted.format else None


@torch.no_grad()
def repack(module: Any, wanted: Wanted, trainable: bool) -> None:
    """Replace the module's weights as wanted. Decoded ones are `trainable` or not; packed ones never are."""
    if storage.is_packed(module) and wanted.floats:
        dtype, names = module.moe_gg_float.dtype, storage.projections(module)
        floats = {name: decoded(module, storage.weight(module, name), dtype) for name in names}
        storage.release(module, {name: nn.Parameter(w, trainable) for name, w in floats.items()})
    elif not storage.is_packed(module) and wanted.format:
        like, names = module.down_proj, storage.projections(module)
        made = {
            name: packed(storage.oriented(module, getattr(module, name)), wanted.format) for name in names
        }
        for name, parts in made.items():
            storage.hold(module, name, parts)
        storage.mark(module, dict.fromkeys(names, wanted.format), like.dtype, like.device)
