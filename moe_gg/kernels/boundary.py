"""Operands, quantised or not, as kernels can read them and as the flat arguments of a registered op."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized
from moe_gg.kernels.runtime import is_plain, plain


def plain_operand(name: str, t: Any) -> Any:
    """`plain`, for a tensor or for each part of a quantised one."""
    if not isinstance(t, Quantized):
        return plain(name, t)
    others = {k: plain(f"{name}.{k}", v) for k, v in t.parts.items() if not is_plain(v)}
    return replace(t, **others) if others else t


def as_bytes(x: Tensor) -> Tensor:
    """Narrow floats as uint8, which every part of torch and Triton can handle."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


def flatten(t: Quantized | Tensor | None) -> tuple[list[Tensor], list[int], str]:
    """Tensors, numbers and the format. Dynamo may make a number symbolic, so none goes into the string."""
    if not isinstance(t, Quantized):
        return [] if t is None else [t], [], ""
    parts = [as_bytes(part) for part in (t.data, t.scale, t.global_scale) if part is not None]
    return parts, [t.axis, t.hadamard or 0, t.hadamard_seed, *t.shape], t.format.spec


def unflatten(
    parts: list[Tensor], numbers: list[int], spec: str, ends: Tensor | None = None
) -> Quantized | Tensor:
    if not spec:
        return parts[0]
    format, (axis, hadamard, seed, *shape) = Format.from_spec(spec), numbers
    data, scale, rest = parts[0], None, parts[1:]
    if data.dtype == torch.uint8:  # otherwise already decoded
        data, scale, rest = data.view(format.dtype), rest[0].view(format.scale_dtype), rest[1:]
    factor = rest[0] if rest else None
    return Quantized(data, scale, factor, format, tuple(shape), int(axis), ends, int(hadamard) or None, seed)
