"""Turn a model's packed experts into the tensors of a published layout, under the family's keys."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from moe_gg.formats import Quantized
from moe_gg.integrations.checkpoints.layouts import LAYOUTS, Layout, origin_of
from moe_gg.integrations.checkpoints.sources import only_stacks, usual_conversions
from moe_gg.integrations.packed import packing, storage
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.integrations.swap.probing import stand_in

Weights = Mapping[str, Quantized]  # a module's packed weights, by name
Layouts = Mapping[str, Layout]  # the layouts of a module's weights, by name


class Names:
    """Gives a model's tensors the keys of its source, or else those that its family publishes."""

    def __init__(self, model: PreTrainedModel) -> None:
        usual, used = usual_conversions(model), getattr(model, "_weight_conversions", None)
        self.stored_apart = any(map(only_stacks, usual))  # in the family's own checkpoints
        used = usual if used is None else used
        apart = [*(each for each in used if isinstance(each, WeightRenaming)), *filter(only_stacks, usual)]
        self._as_loaded, self._apart = (stand_in(model, _weight_conversions=each) for each in (used, apart))

    def floats(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return _revert(self._as_loaded, tensors)

    def renamed(self, key: str) -> str:
        return next(iter(_revert(self._apart, {key: torch.empty(1, 2, 2, device="meta")})))

    def matrices(self, path: str, name: str, fused: bool = False) -> list[str]:
        """Return the keys of the matrices in one expert's weight, with {} for the expert's number."""
        keys = [*_revert(self._apart, {f"{path}.{name}": torch.empty(1, 2, 2, device="meta")})]
        if not re.search(r"\.0\.\w+\.weight$", keys[0]):  # the family stacks its floats
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            keys = [self.renamed(f"{path}.0.{part}.weight") for part in parts]
        stems = [key.rsplit(".", 3) for key in keys]
        return [f"{s[0]}.{{}}.{name if fused else s[2]}.weight" for s in (stems[:1] if fused else stems)]


_revert = inspect.unwrap(revert_weight_conversion)  # moe_gg's wrapper refuses packed models


def is_fused(module: InterfaceExperts, name: str, w: Quantized) -> bool:
    """Say whether gate and up must stay one matrix, since their rows alternate or share a block."""
    return name == "gate_up_proj" and not (
        module.is_concatenated and w.shape[1] // 2 % w.format.block_rows == 0
    )


def layout_for(module: InterfaceExperts, weights: Weights, mixed: bool = False) -> Layout | None:
    """Return the first layout that holds the weights' bits, if there is one.

    Only compressed-tensors can describe a checkpoint whose experts have `mixed` layouts.
    """
    for row in LAYOUTS.values():
        allowed = row.is_compressed if mixed else row.settings is not None
        if allowed and all(_holds(row, module, *each) for each in weights.items()):
            return row
    return None


def _holds(layout: Layout, module: InterfaceExperts, name: str, w: Quantized) -> bool:
    """Say whether a layout can store the weight's bits. On the meta device, only the format counts."""
    held, wanted = layout.format, w.format
    if not held or (held.element, held.block) != (wanted.element, wanted.block):
        return False
    if layout.stacked and not layout.origin and (module.is_concatenated or w.shape[2] % 32):
        return False  # servers know only GPT-OSS's stacks
    if w.data.is_meta:
        return True
    # The scales go to the CPU at once, or each piece would wait for the device.
    parts = [part.cpu() if index else part for index, part in enumerate(storage.parts_of(w))]
    for codes, scales, *factors in _cut(module, name, w, layout, parts):
        for each in factors:
            by_scale = each.view(torch.int32).reshape(math.prod(layout.parts[2].shape or ()), -1)
            if (by_scale != by_scale[:, :1]).any():
                return False
        again = layout.held(1, layout.stored(1, scales, w.format), w.format, codes.shape[:-1])
        if not torch.equal(again, scales):
            return False
    return True


def _as_read(path: str, module: InterfaceExperts, weights: Weights) -> Layouts | None:
    """Return the layouts that the weights were read from, unless their places or scales have changed."""
    found = origin_of(module)
    fits = all(
        each.origin and each.origin.path == path and each.settings == found["down_proj"].settings
        for each in found.values()
    )
    holds = found and fits and all(_holds(found[name], module, name, w) for name, w in weights.items())
    return found if holds else None


def layouts_for(packed: Mapping[str, tuple[InterfaceExperts, Weights]]) -> dict[str, Layouts]:
    """Choose the layouts of each module that has any: its source's, if one config can describe them all."""
    for mixed in False, True:
        chosen: dict[str, Layouts] = {}
        for path, (module, weights) in packed.items():
            found = _as_read(path, module, weights)
            if found and (not mixed or found["down_proj"].is_compressed):
                chosen[path] = found
            elif row := layout_for(module, weights, mixed):
                chosen[path] = dict.fromkeys(weights, row)
        settings = [each["down_proj"].settings for each in chosen.values()]
        if all(each == settings[0] for each in settings):
            break
    return chosen


def _cut(
    module: InterfaceExperts, name: str, w: Quantized, layout: Layout, parts: Sequence[Tensor]
) -> Iterator[Sequence[Tensor]]:
    """Yield views of `parts`, the bytes of `w`, for each stored weight that `w` is cut into."""
    if layout.stacked or len(layout.parts[0].shape or ()) > 2:
        count = len(layout.origin.names) if layout.origin else 1
        yield from zip(*(part.chunk(count, 1) for part in parts), strict=True)
        return
    halves = name == "gate_up_proj" and not is_fused(module, name, w)
    count = len(layout.origin.names) // w.shape[0] if layout.origin else 1 + halves
    for expert in range(w.shape[0]):
        yield from zip(*(part[expert].chunk(count) for part in parts), strict=True)


def pieces(
    names: Names, path: str, module: InterfaceExperts, name: str, w: Quantized, layout: Layout
) -> Iterator[tuple[str, Sequence[Tensor]]]:
    """Yield the name of each stored weight that `w` is cut into, with views of that weight's bytes."""
    if layout.origin:
        keys = [*layout.origin.names]
    elif layout.stacked:
        keys = [names.renamed(f"{path}.{name}")]
    else:
        matrices = names.matrices(path, name, is_fused(module, name, w))
        keys = [key.format(expert) for expert in range(w.shape[0]) for key in matrices]
    return zip(keys, _cut(module, name, w, layout, storage.parts_of(w)), strict=True)


def decoded(
    names: Names, path: str, module: InterfaceExperts, weights: Weights, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the module's weights as a checkpoint's floats, on the CPU."""
    floats = {f"{path}.{name}": packing.decoded(module, w, dtype).cpu() for name, w in weights.items()}
    return names.floats(floats)


def published(
    names: Names, path: str, module: InterfaceExperts, weights: Weights, layouts: Layouts
) -> dict[str, Tensor]:
    """Return the module's weights as a checkpoint's tensors, on the CPU."""
    tensors: dict[str, Tensor] = {}
    for name, w in weights.items():
        layout = layouts[name]
        beside = layout.origin.beside if layout.origin else {}
        tensors |= beside
        for stem, views in pieces(names, path, module, name, w.to("cpu"), layout):
            for index, view in enumerate(views):
                # A divisor is held as its reciprocal, which does not always give its last bit back.
                key, rows = layout.parts[index].key(stem), views[0].shape[:-1]
                if key not in beside or not layout.held(index, beside[key], w.format, rows).equal(view):
                    tensors[key] = layout.stored(index, view, w.format)
            if w.format.element == "int4":
                tensors.setdefault(f"{stem}_shape", torch.tensor([len(views[0]), w.shape[2]]))
    return tensors
