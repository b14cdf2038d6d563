"""How a module on transformers' experts interface holds packed weights.

Each projection is up to three frozen uint8 Parameters, with experts on the first axis: the codes
[E, out, bytes] under the weight's own name, `<name>_scales` and, for NVFP4, `<name>_factors` (an fp32 for
each line). Bytes pass unchanged through `.to(dtype)`, mixed precision, deepcopy and safetensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.formats import FORMATS, Format, Quantized
from moe_gg.runtime.launch import cdiv

SUFFIXES = ("", "_scales", "_factors")


def is_packed(module: nn.Module) -> bool:
    return vars(module).get("moe_gg_formats") is not None  # not `getattr`, which wrappers pass on


def format_of(module: Any) -> Format | None:
    """That of its down weight. The up weight's can differ only in the dtype of int4's scales."""
    return module.moe_gg_formats["down_proj"] if is_packed(module) else None


def name_of(format: Format) -> str:
    names = {known: name for name, known in FORMATS.items()}
    return names.get(format, f"{format.element} in groups of {format.span}")


def projections(module: Any) -> tuple[str, str]:
    """The names of its up and down weights."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weight(module: Any, name: str) -> Quantized:
    """A view [E, out, in] of the bytes that the module holds now."""
    format = module.moe_gg_formats[name]
    factors = getattr(module, f"{name}_factors") if format.scale_rule == "nvfp4" else None
    return view(format, getattr(module, name), getattr(module, f"{name}_scales"), factors)


def oriented(module: Any, weight: Tensor) -> Tensor:
    """From the order of the module's float weights to [E, out, in], or back."""
    return weight.mT if module.is_transposed else weight


def stand_in(module: Any, name: str) -> Tensor:
    """One number, with the shape, dtype and device that the weight would have if it were not packed."""
    E, N, length = getattr(module, name).shape
    return oriented(module, module.moe_gg_float.expand(E, N, length * module.moe_gg_formats[name].packing))


def view(format: Format, codes: Tensor, scales: Tensor, factors: Tensor | None = None) -> Quantized:
    E, N, length = codes.shape
    factors = None if factors is None else factors.view(torch.float32)
    shape = E, N, length * format.packing
    return Quantized(codes.view(format.dtype), scales.view(format.scale_dtype), factors, format, shape)


def parts_of(q: Quantized) -> list[Tensor]:
    """The inverse of `view`."""
    return [part.view(torch.uint8) for part in q.parts.values()]


def shapes(format: Format, shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Those of the bytes that hold a weight [..., out, in], in the order of `SUFFIXES`."""
    *E, N, K = shape
    scales = cdiv(N, format.block_rows), cdiv(K, format.span or K) * format.scale_dtype.itemsize
    factors = [(N * torch.float32.itemsize,)] if format.scale_rule == "nvfp4" else []
    return [(*E, *each) for each in ((N, K // format.packing), scales, *factors)]


def empty(format: Format, shape: Sequence[int], device: torch.device | str) -> list[Tensor]:
    return [torch.empty(each, dtype=torch.uint8, device=device) for each in shapes(format, shape)]


def mark(module: nn.Module, formats: dict[str, Format], dtype: torch.dtype, device: torch.device) -> None:
    """Say that the module is packed. The buffer is no checkpoint key; it follows the model's `.to()`."""
    vars(module)["moe_gg_formats"] = formats
    module.register_buffer("moe_gg_float", torch.zeros((), dtype=dtype, device=device), persistent=False)


def hold(module: nn.Module, name: str, parts: Sequence[Tensor]) -> None:
    for suffix, part in zip(SUFFIXES, parts, strict=False):
        module.register_parameter(name + suffix, nn.Parameter(part, requires_grad=False))


def release(module: nn.Module, weights: dict[str, nn.Parameter]) -> None:
    """Put float weights in the place of the packed ones."""
    for name, parameter in weights.items():
        module.register_parameter(name, parameter)
        for suffix in SUFFIXES[1:]:
            if hasattr(module, name + suffix):
                delattr(module, name + suffix)
    del module.moe_gg_formats, module.moe_gg_float
