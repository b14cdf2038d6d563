"""How a module on transformers' experts interface holds packed weights.

Each projection is up to three frozen uint8 Parameters, with experts on the first axis: the codes
[E, out, bytes] under the weight's own name, `<name>_scales` and, for NVFP4, `<name>_factors` (an fp32 for
each output channel). Bytes pass unchanged through `.to(dtype)`, mixed precision, deepcopy and safetensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor, nn

from moe_gg.formats import FORMATS, Format, Quantized
from moe_gg.layers.modules import WRAPPERS
from moe_gg.runtime.launch import cdiv

SUFFIXES = ("", "_scales", "_factors")
watchers: list[Callable[[nn.Module, bool], None]] = []  # told of each swapped model, and if it was repacked


class _State(Protocol):
    formats: dict[str, Format] | None


class InterfaceExperts(nn.Module):
    """What moe_gg reads of a module on transformers' experts interface. It is only a type, never built."""

    config: Any
    has_gate: bool
    has_bias: bool
    is_concatenated: bool
    is_transposed: bool
    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]
    moe_gg: _State
    moe_gg_float: Tensor


def formats_of(module: nn.Module) -> dict[str, Format]:
    """Return the formats of the module's packed weights, by name."""
    state = vars(module).get("moe_gg")  # not `getattr`, which wrappers pass on to the module inside
    return (state and state.formats) or {}


def is_packed(module: nn.Module) -> TypeGuard[InterfaceExperts]:
    return bool(formats_of(module))


def packed_modules(model: nn.Module) -> dict[str, InterfaceExperts]:
    return {name: module for name, module in model.named_modules() if is_packed(module)}


def plain(name: str) -> str:
    """Return a module's name or a tensor's key as it would be without other libraries' wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def packed_by_key(model: nn.Module) -> dict[str, InterfaceExperts]:
    return {plain(name): module for name, module in packed_modules(model).items()}


def format_of(module: nn.Module) -> Format | None:
    """Return the down weight's format. The up weight's can differ only in the dtype of int4's scales."""
    return formats_of(module).get("down_proj")


def uncounted_weights(model: nn.Module) -> int:
    """Count what a sum over `parameters()` misses, since it takes each packed byte for one weight."""
    count = 0
    for module in packed_modules(model).values():
        for name in formats_of(module):
            parts = (getattr(module, name + suffix) for suffix in SUFFIXES if hasattr(module, name + suffix))
            count += math.prod(stand_in(module, name).shape) - sum(part.numel() for part in parts)
    return count


def name_of(format: Format) -> str:
    names = {known: name for name, known in FORMATS.items()}
    block = f"in groups of {format.span}" if format.span else "by channel"
    return names.get(format, f"{format.element} {block}")


def projections(module: InterfaceExperts) -> tuple[str, str]:
    """Name the module's up and down weights."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weight(module: InterfaceExperts, name: str) -> Quantized:
    """View the bytes that the module holds now as a weight [E, out, in]."""
    format = (module.moe_gg.formats or {})[name]
    factors = getattr(module, f"{name}_factors") if format.scale_rule == "nvfp4" else None
    return view(format, getattr(module, name), getattr(module, f"{name}_scales"), factors)


def oriented(module: InterfaceExperts, weight: Tensor) -> Tensor:
    """Turn a weight from the order of the module's floats to [E, out, in], or back."""
    return weight.mT if module.is_transposed else weight


def stand_in(module: InterfaceExperts, name: str) -> Tensor:
    """Return one number with the shape, dtype and device that the weight would have as floats."""
    E, N, length = getattr(module, name).shape
    return oriented(module, module.moe_gg_float.expand(E, N, length * formats_of(module)[name].packing))


def view(format: Format, codes: Tensor, scales: Tensor, factors: Tensor | None = None) -> Quantized:
    E, N, length = codes.shape
    factors = None if factors is None else factors.view(torch.float32)
    shape = E, N, length * format.packing
    return Quantized(codes.view(format.dtype), scales.view(format.scale_dtype), factors, format, shape)


def parts_of(q: Quantized) -> list[Tensor]:
    """Return the bytes of a weight's codes and scales, as `view` takes them."""
    return [part.view(torch.uint8) for part in q.parts.values()]


def shapes(format: Format, shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the shapes of the bytes that hold a weight [..., out, in], in the order of `SUFFIXES`."""
    *E, N, K = shape
    scales = cdiv(N, format.block_rows), cdiv(K, format.span or K) * format.scale_dtype.itemsize
    factors = [(N * torch.float32.itemsize,)] if format.scale_rule == "nvfp4" else []
    return [(*E, *each) for each in ((N, K // format.packing), scales, *factors)]


def mark(
    module: InterfaceExperts, formats: dict[str, Format], dtype: torch.dtype, device: torch.device
) -> None:
    """Mark a swapped module as packed. The buffer is no checkpoint key, and follows `.to()`."""
    module.moe_gg.formats = formats
    module.register_buffer("moe_gg_float", torch.zeros((), dtype=dtype, device=device), persistent=False)


def hold(module: nn.Module, name: str, parts: Sequence[Tensor]) -> None:
    for suffix, part in zip(SUFFIXES, parts, strict=False):
        module.register_parameter(name + suffix, nn.Parameter(part, requires_grad=False))


def release(module: InterfaceExperts, weights: dict[str, nn.Parameter]) -> None:
    """Put float weights in the place of the packed ones."""
    for name, parameter in weights.items():
        module.register_parameter(name, parameter)
        for suffix in SUFFIXES[1:]:
            if hasattr(module, name + suffix):
                delattr(module, name + suffix)
    module.moe_gg.formats = None
    vars(module).pop("moe_gg_origin", None)
    del module.moe_gg_float
