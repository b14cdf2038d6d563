"""How a module on transformers' experts interface holds packed weights.

Each projection is up to three frozen uint8 Parameters, with experts on the first axis: the codes
[E, out, bytes] under the weight's own name, `<name>_scales` and, for NVFP4, `<name>_factors` (an fp32 for
each line). Bytes pass unchanged through `.to(dtype)`, mixed precision, deepcopy and safetensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.formats import Format, Quantized
from moe_gg.runtime.launch import cdiv

SUFFIXES = ("", "_scales", "_factors")


def is_packed(module: nn.Module) -> bool:
    return vars(module).get("moe_gg_formats") is not None  # not `getattr`, which wrappers pass on


def projections(module: Any) -> tuple[str, str]:
    """The names of its up and down weights."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weight(module: Any, name: str) -> Quantized:
    """A view [E, out, in] of the bytes that the module holds now."""
    format = module.moe_gg_formats[name]
    factors = getattr(module, f"{name}_factors") if format.scale_rule == "nvfp4" else None
    return view(format, getattr(module, name), getattr(module, f"{name}_scales"), factors)


def stand_in(module: Any, name: str) -> Tensor:
    """One number, with the shape, dtype and device that the weight would have if it were not packed."""
    E, N, length = getattr(module, name).shape
    K = length * module.moe_gg_formats[name].packing
    return module.moe_gg_float.expand((E, K, N) if module.is_transposed else (E, N, K))


def view(format: Format, codes: Tensor, scales: Tensor, factors: Tensor | None = None) -> Quantized:
    E, N, length = codes.shape
    factors = None if factors is None else factors.view(torch.float32)
    shape = E, N, length * format.packing
    return Quantized(codes.view(format.dtype), scales.view(format.scale_dtype), factors, format, shape)


def empty(format: Format, shape: Sequence[int], device: torch.device | str) -> list[Tensor]:
    """Room for a weight [E, out, in], in the order of `SUFFIXES`."""
    E, N, K = shape
    blocks = cdiv(K, format.span or K)
    shapes = [(N, K // format.packing), (cdiv(N, format.lines), blocks * format.scale_dtype.itemsize)]
    factors = [(N * torch.float32.itemsize,)] if format.scale_rule == "nvfp4" else []
    return [torch.empty(E, *each, dtype=torch.uint8, device=device) for each in (*shapes, *factors)]


def mark(module: nn.Module, formats: dict[str, Format], dtype: torch.dtype, device: torch.device) -> None:
    """Say that the module is packed. The buffer is no checkpoint key; it follows the model's `.to()`."""
    vars(module)["moe_gg_formats"] = formats
    module.register_buffer("moe_gg_float", torch.zeros((), dtype=dtype, device=device), persistent=False)


def hold(module: nn.Module, name: str, parts: Sequence[Tensor]) -> None:
    for suffix, part in zip(SUFFIXES, parts, strict=False):
        module.register_parameter(name + suffix, nn.Parameter(part, requires_grad=False))
