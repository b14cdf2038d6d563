"""Operands, quantised or not, as the flat arguments of a registered op."""

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized


def flatten(t: Quantized | Tensor | None) -> tuple[list[Tensor], list[int], str]:
    """Tensors, shape and coding. Narrow floats cross as bytes, which every part of torch can handle."""
    if not isinstance(t, Quantized):
        return [] if t is None else [t], [], ""
    parts = [part for part in (t.data, t.scale, t.global_scale) if part is not None]
    block = t.format.block if isinstance(t.format.block, str) else f"{t.format.lines}x{t.format.span}"
    coding = f"{t.format.element} {block} {t.format.scale_rule} {t.axis} {t.hadamard or 0}"
    return [part.view(torch.uint8) if part.element_size() == 1 else part for part in parts], [*t.shape], coding


def unflatten(parts: list[Tensor], shape: list[int], coding: str, ends: Tensor | None = None) -> Quantized | Tensor:
    if not coding:
        return parts[0]
    element, block, rule, axis, hadamard = coding.split()
    lines, _, span = block.partition("x")
    format = Format(element, (int(lines), int(span)) if span else block, rule)
    data, scale, rest = parts[0], None, parts[1:]
    if data.dtype == torch.uint8:  # otherwise already decoded
        data, scale, rest = data.view(format.dtype), rest[0].view(format.scale_dtype), rest[1:]
    factor = rest[0] if rest else None
    return Quantized(data, scale, factor, format, tuple(shape), int(axis), ends, int(hadamard) or None)
