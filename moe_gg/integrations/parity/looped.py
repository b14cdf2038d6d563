"""The reference, called as the fused functions are: it decodes packed weights, and no recipe casts it."""

from typing import Any

from torch import Tensor

from moe_gg import reference
from moe_gg.formats import Quantized

_OF_THE_KERNELS = ("recipe", "backend", "weight_casts")


def _call(function: Any, x: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    decoded = [each.dequantize(x.dtype) if isinstance(each, Quantized) else each for each in args]
    return function(x, *decoded, **{k: v for k, v in options.items() if k not in _OF_THE_KERNELS})


def moe_experts(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _call(reference.moe_experts, x, args, options)


def grouped_experts(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _call(reference.grouped_experts, x, args, options)


def grouped_gemm(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _call(reference.grouped_gemm, x, args, options)
