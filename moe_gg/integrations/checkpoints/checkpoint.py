"""Find and read the weights in a checkpoint's files. Each header is checked before any value is read."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from moe_gg.formats import Format
from moe_gg.integrations.checkpoints.layouts import DAMAGED, Layout, Part
from moe_gg.integrations.packed import storage

UNQUANTISED = ("F64", "F32", "F16", "BF16")
# These do not change a weight's values. Activations and the key-value cache stay unquantised.
UNUSED = ("weight_shape", "input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale")


@dataclass(frozen=True)
class Stored:
    """Describes one stored weight. `name` is its unquantised key, and `shape` counts elements, not bytes."""

    name: str
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    format: Format | None = None
    layout: Layout | None = None


class Checkpoint:
    """Reads safetensors files. A file that is mapped counts as memory in use, until `release` unmaps it."""

    def __init__(self, files: Sequence[str] | None, layouts: Sequence[Layout]) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError(
                "only safetensors files can be packed while they load. Load this model with transformers, "
                "and call moe_gg.swap(model, experts=...)"
            )
        self._opened = {file: safe_open(file, framework="pt", backend="pread") for file in files}
        self.files = {key: file for file in files for key in self._opened[file].keys()}
        self.layouts = layouts
        self._mapped = functools.cache(functools.partial(safe_open, framework="pt"))
        self.release = self._mapped.cache_clear
        self.is_own = any(each.format is None for each in layouts)

    def tensor(self, key: str) -> Tensor:
        return self._opened[self.files[key]].get_tensor(key)

    def header(self, key: str) -> tuple[str, tuple[int, ...]]:
        entry = self._opened[self.files[key]].get_slice(key)
        return entry.get_dtype(), tuple(entry.get_shape())

    def name_of(self, key: str) -> str:
        """Return the name of the weight whose codes a key holds. Any other key comes back as it is."""
        return min((key.removesuffix(each.parts[0].suffix) for each in self.layouts), key=len, default=key)

    def missing_codes(self, key: str) -> str | None:
        """If a key holds scales whose codes the files lack, return the key that the codes should have."""
        found = [(each.parts[0].suffix, each.parts[1].suffix) for each in self.layouts]
        keys = [key.removesuffix(scales) + codes for codes, scales in found if key.endswith(scales)]
        return keys[0] if keys and not any(each in self.files for each in keys) else None

    def find(self, key: str) -> Stored:
        """Describe the weight whose values or codes a key holds, in the layout that its headers fit."""
        name, (dtype, shape) = self.name_of(key), self.header(key)
        if name == key and dtype in UNQUANTISED:
            return Stored(name, (key,), shape)
        if not self.layouts:
            raise ValueError(
                f"{key} is stored as {dtype}, but config.json has no quantization_config. {DAMAGED}"
            )
        errors = []
        for layout in sorted(self.layouts, key=lambda each: [not self._has(name, p) for p in each.parts[:2]]):
            try:
                return self._in_layout(name, layout)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _has(self, name: str, part: Part) -> bool:
        return part.key(name) in self.files and self.header(part.key(name))[0] in part.dtypes

    def _require(self, name: str, layout: Layout, index: int) -> tuple[str, tuple[int, ...]]:
        """Check that a part of a weight is in the files, and return its dtype and shape."""
        if (key := (part := layout.parts[index]).key(name)) not in self.files:
            raise ValueError(f"the checkpoint lacks {key}, which {layout.name} needs. {DAMAGED}")
        dtype, shape = self.header(key)
        if dtype not in part.dtypes:
            wanted = " or ".join(part.dtypes)
            raise ValueError(f"{key} is stored as {dtype}, and {layout.name} has {wanted}. {DAMAGED}")
        return dtype, (shape[0], shape[2], shape[1]) if layout.turned and len(shape) == 3 else shape

    def _in_layout(self, name: str, layout: Layout) -> Stored:
        (dtype, shape), (scales_dtype, _) = self._require(name, layout, 0), self._require(name, layout, 1)
        format, keys = layout.format_of(name, scales_dtype), [part.key(name) for part in layout.parts]
        if len(shape) == 4:  # GPT-OSS gives each block an axis
            shape = (*shape[:2], shape[2] * shape[3])
        if len(shape) not in (2 + layout.turned, 3) or 0 in shape:
            raise ValueError(
                f"{keys[0]} has shape {[*shape]}, which is no matrix or stack of them. {DAMAGED}"
            )
        shape = (*shape[:-1], shape[-1] * format.packing * (4 if dtype == "I32" else 1))
        sizes = storage.shapes(format, shape)
        for index, size in enumerate(sizes[1:], 1):
            allowed = [size]
            if layout.format:
                scales = (*size[:-1], size[-1] // format.scale_dtype.itemsize)
                for_each_matrix = [(), (1,), shape[:-2], (*shape[:-2], 1, 1)]
                allowed = for_each_matrix if index == 2 or layout.one_scale else [scales]
            if (found := self._require(name, layout, index)[1]) not in allowed:
                raise ValueError(
                    f"{keys[index]} has shape {list(found)}, but a weight {list(shape)} in {layout.name} "
                    f"needs {list(allowed[0])}. {DAMAGED}"
                )
        return Stored(name, tuple(keys[: len(sizes)]), shape, format, layout)

    def parts(self, weight: Stored) -> list[Tensor]:
        """Read a quantised weight's bytes to the CPU, in the form that a module holds."""
        assert weight.layout is not None and weight.format is not None
        stored = enumerate(map(self.tensor, weight.keys))
        return [weight.layout.held(index, part, weight.format, weight.shape[:-1]) for index, part in stored]

    def floats(
        self, weight: Stored, dtype: torch.dtype, device: torch.device, experts: slice = slice(None)
    ) -> Tensor:
        """Read a weight's values, or those of some `experts` of a stack, into a tensor of their own."""
        if weight.format is None:
            if device.type == "cpu" and len(weight.shape) < 3:
                return self.tensor(weight.name).to(dtype)
            # Only a mapped file gives a part of a stack, or lets several threads copy to a GPU at once.
            values = self._mapped(self.files[weight.name]).get_tensor(weight.name)
            return (values[experts] if values.ndim else values).to(device, dtype, copy=True)
        stacked = len(weight.shape) == 3
        parts = [(part[experts] if stacked else part[None]).to(device) for part in self.parts(weight)]
        values = storage.view(weight.format, *parts).dequantize(dtype)
        return values if stacked else values[0]

    def decoded(
        self, keys: Sequence[str], dtype: torch.dtype, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield these tensors by name, with each quantised weight's parts decoded into one."""
        left = dict.fromkeys(key for key in keys if not key.endswith(UNUSED))
        for key in [*left] if self.layouts else ():
            if self.name_of(key).endswith(".weight") and (weight := self.find(key)).format:
                yield weight.name, self.floats(weight, dtype, device)
                for each in weight.keys:
                    left.pop(each, None)
        yield from ((key, self.tensor(key)) for key in left)
