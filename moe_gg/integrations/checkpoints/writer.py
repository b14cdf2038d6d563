"""Turn a model's packed experts into the tensors of a published layout, under the family's keys."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from moe_gg.formats import Quantized
from moe_gg.integrations.checkpoints.layouts import COMPRESSED, LAYOUTS, Layout
from moe_gg.integrations.checkpoints.sources import only_stacks, usual_conversions
from moe_gg.integrations.packed import packing, storage
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.integrations.swap.probing import stand_in

Weights = Mapping[str, Quantized]  # one module's, by name


class Names:
    """Gives a model's tensors the keys of its source, or else those that its family publishes."""

    def __init__(self, model: Any) -> None:
        usual, used = usual_conversions(model), getattr(model, "_weight_conversions", None)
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
    """Return a layout that holds the weights' bits, if there is one: their source's, or else the first.

    Only compressed-tensors can describe a checkpoint whose experts have `mixed` layouts.
    """
    rows = [row for row in LAYOUTS.values() if row.settings]
    name, dtype = storage.origin_of(module) or ("", "")
    for row in [*(row.with_scales(dtype) for row in rows if row.name == name), *rows]:
        allowed = not mixed or (row.settings or {})["quant_method"] == COMPRESSED
        if allowed and all(_holds(row, module, *each) for each in weights.items()):
            return row
    return None


def _holds(layout: Layout, module: InterfaceExperts, name: str, w: Quantized) -> bool:
    if layout.format is None or (layout.format.element, layout.format.block) != (
        w.format.element,
        w.format.block,
    ):
        return False
    if layout.stacked and (module.is_concatenated or w.shape[2] % 32):  # servers know only GPT-OSS's stacks
        return False
    if w.global_scale is not None:
        halves = name == "gate_up_proj" and not is_fused(module, name, w)
        factors = w.global_scale.view(torch.int32).view(w.shape[0] * (1 + halves), -1)
        return bool((factors == factors[:, :1]).all())
    scales = storage.parts_of(w)[1]
    return torch.equal(layout.held(1, layout.stored(1, scales, w.format), w.format, w.shape[:2]), scales)


def layouts_for(packed: Mapping[str, tuple[InterfaceExperts, Weights]]) -> dict[str, Layout | None]:
    """Choose each module's layout, so that one `quantization_config` describes them all."""
    layouts = {path: layout_for(*each) for path, each in packed.items()}
    if len({each.name for each in layouts.values() if each}) > 1:
        return {path: layout_for(*each, mixed=True) for path, each in packed.items()}
    return layouts


def pieces(
    names: Names, path: str, module: InterfaceExperts, name: str, w: Quantized, layout: Layout
) -> Iterator[tuple[str, Sequence[Tensor]]]:
    """Yield the name of each stored weight that `w` is cut into, with views of that weight's bytes."""
    parts = storage.parts_of(w)
    if layout.stacked:
        yield names.renamed(f"{path}.{name}"), parts
        return
    keys = names.matrices(path, name, is_fused(module, name, w))
    for expert in range(w.shape[0]):
        for key, *views in zip(keys, *(part[expert].chunk(len(keys)) for part in parts), strict=True):
            yield key.format(expert), views


def decoded(
    names: Names, path: str, module: InterfaceExperts, weights: Weights, dtype: torch.dtype
) -> dict[str, Tensor]:
    return names.floats(
        {f"{path}.{name}": packing.decoded(module, w, dtype).cpu() for name, w in weights.items()}
    )


def published(
    names: Names, path: str, module: InterfaceExperts, weights: Weights, layout: Layout
) -> dict[str, Tensor]:
    """Return the module's weights as a checkpoint's tensors, on the CPU."""
    tensors = {}
    for name, w in weights.items():
        for key, views in pieces(names, path, module, name, w.to("cpu"), layout):
            for index, view in enumerate(views):
                tensors[layout.parts[index].key(key)] = layout.stored(index, view, w.format)
            if w.format.element == "int4":
                tensors[f"{key}_shape"] = torch.tensor([len(views[0]), w.shape[2]])
    return tensors
