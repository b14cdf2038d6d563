"""Find and read the weights in a checkpoint's files. Each header is checked before any value is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from moe_gg.formats import Format
from moe_gg.integrations.checkpoints.layouts import DAMAGED, Layout, Part
from moe_gg.integrations.packed import storage

_UNQUANTISED = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Stored:
    """Describes one stored weight. `name` is its unquantised key, and `shape` counts elements, not bytes."""

    name: str
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    format: Format | None


class Checkpoint:
    """Reads safetensors files without mapping them, so a weight takes no memory once it is packed."""

    def __init__(self, files: Sequence[str] | None, layout: Layout | None) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError(
                "only safetensors files can be packed while they load. Load this model with transformers, "
                "and call moe_gg.swap(model, experts=...)"
            )
        opened: list[Any] = [safe_open(file, framework="pt", backend="pread") for file in files]
        self.layout, self.files = layout, {key: file for file in opened for key in file.keys()}

    def name_of(self, key: str) -> str:
        """Return the name of the weight whose codes a key holds. Any other key comes back as it is."""
        return key if self.layout is None else key.removesuffix(self.layout.parts[0].suffix)

    def missing_codes(self, key: str) -> str | None:
        """If a key holds scales whose codes the files lack, return the key that the codes should have."""
        if self.layout is None or not key.endswith(suffix := self.layout.parts[1].suffix):
            return None
        codes = key.removesuffix(suffix) + self.layout.parts[0].suffix
        return None if codes in self.files else codes

    def find(self, key: str) -> Stored:
        """Describe the weight whose values or codes a key holds, and check the headers of its parts."""
        name, (dtype, shape) = self.name_of(key), self._header(key)
        if name == key and dtype in _UNQUANTISED:
            return Stored(name, (key,), shape, None)
        if self.layout is None:
            raise ValueError(
                f"{key} is stored as {dtype}, but config.json has no quantization_config. {DAMAGED}"
            )
        parts = self.layout.parts
        self._require(name, parts[0])
        format = self.layout.format_of(name, self._require(name, parts[1]))
        if len(shape) == 4:  # GPT-OSS gives each block an axis
            shape = (*shape[:2], shape[2] * shape[3])
        if len(shape) not in (2, 3):
            raise ValueError(f"{key} has shape {list(shape)}, which is no matrix or stack of them. {DAMAGED}")
        shape = (*shape[:-1], shape[-1] * format.packing * (4 if dtype == "I32" else 1))
        expected = storage.shapes(format, shape)
        for part, size in zip(parts[1:], expected[1:], strict=False):
            self._require_shape(name, part, size, format, shape)
        return Stored(name, tuple(name + part.suffix for part in parts[: len(expected)]), shape, format)

    def _header(self, key: str) -> tuple[str, tuple[int, ...]]:
        entry = self.files[key].get_slice(key)
        return entry.get_dtype(), tuple(entry.get_shape())

    def _require(self, name: str, part: Part) -> str:
        """Check that a part of a weight is in the files, and return its dtype."""
        assert self.layout is not None
        if (key := name + part.suffix) not in self.files:
            raise ValueError(f"the checkpoint lacks {key}, which {self.layout.name} needs. {DAMAGED}")
        if (dtype := self._header(key)[0]) not in part.dtypes:
            wanted = " or ".join(part.dtypes)
            raise ValueError(f"{key} is stored as {dtype}, and {self.layout.name} has {wanted}. {DAMAGED}")
        return dtype

    def _require_shape(
        self, name: str, part: Part, size: tuple[int, ...], format: Format, shape: tuple[int, ...]
    ) -> None:
        """Check a stored part against `size`, its shape as bytes. A published global scale is one number."""
        assert self.layout is not None
        if self._require(name, part) == "U8":
            allowed = [size]
        elif part is self.layout.parts[1]:
            allowed = [(*size[:-1], size[-1] // format.scale_dtype.itemsize)]
        else:
            allowed = [(), (1,)]
        if (found := self._header(name + part.suffix)[1]) not in allowed:
            raise ValueError(
                f"{name}{part.suffix} has shape {list(found)}, but a weight {list(shape)} in "
                f"{self.layout.name} needs {list(allowed[0])}. {DAMAGED}"
            )

    def parts(self, weight: Stored) -> list[Tensor]:
        """Read a quantised weight's bytes to the CPU, in the form that a module holds."""
        assert self.layout is not None and weight.format is not None
        codes, scales, *factors = (self.files[key].get_tensor(key) for key in weight.keys)
        if scales.is_floating_point():
            scales = scales.to(weight.format.scale_dtype)  # never to a narrower one
        if factors and factors[0].is_floating_point():
            factor = factors[0].float()
            factors = [(1 / factor if self.layout.divides else factor).expand(weight.shape[:-1]).contiguous()]
        return [t.view(torch.uint8) for t in (codes.reshape(*weight.shape[:-1], -1), scales, *factors)]

    def floats(self, weight: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Read a weight's values, and decode them if they are quantised."""
        if weight.format is None:
            return self.files[weight.name].get_tensor(weight.name).to(device, dtype)
        parts = [part.to(device) for part in self.parts(weight)]
        stack = parts if len(weight.shape) == 3 else [part[None] for part in parts]
        return storage.view(weight.format, *stack).dequantize(dtype).view(weight.shape)
