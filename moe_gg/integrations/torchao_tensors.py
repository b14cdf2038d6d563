"""Quantised tensors to and from torchao's `MXTensor` and `NVFP4Tensor`. No value is rounded again."""

import math

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import from_blocked
from torchao.quantization.quantize_.common import KernelPreference

from moe_gg.formats import Format, Quantized
from moe_gg.kernels.cast.fallback import aligned

_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float4_e2m1fn_x2: "e2m1"}


def to_torchao(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> MXTensor | NVFP4Tensor:
    """Converts an MX or NVFP4 tensor to torchao's, which then reports `dtype` as its own."""
    if q.format.scale_dtype == torch.float32 or q.scale is None:
        raise ValueError(f"only MX and NVFP4 formats have a torchao tensor; got {q.format}")
    if q.hadamard:
        raise ValueError("torchao's tensors cannot record a Hadamard transform")
    if q.ends is not None and (q.axis != -1 or q.global_scale is not None):
        raise ValueError("torchao's tensors cannot record scales that restart at each group of rows")
    if q.shape[q.axis] % q.format.span:
        raise ValueError(
            f"torchao needs whole blocks of {q.format.span}; the axis has {q.shape[q.axis]} values"
        )
    if q.axis != -1:
        if q.ndim == 3:
            raise ValueError("torchao takes a stack with its blocks along the last axis; pass its .mT")
        return to_torchao(q.mT, dtype).t()

    data = q.data.contiguous()
    scale = q.scale.view(torch.uint8).repeat_interleave(q.format.block_rows, dim=-2)[..., : q.shape[-2], :]
    scale = scale.contiguous().view(q.scale.dtype)
    if q.format.scale_rule == "nvfp4":
        outer = q.global_scale
        if outer is not None:
            outer = outer.view(-1, 1, 1) if q.ndim == 3 else outer[0]
        return NVFP4Tensor(data, scale, 16, dtype, outer)
    if q.global_scale is not None:
        raise ValueError("MXTensor has no global scale, which stochastic rounding under the floor rule needs")
    element = next(stored for stored, name in _ELEMENTS.items() if name == q.format.element)
    return MXTensor(data, scale, element, 32, dtype, KernelPreference.EMULATED, None, False)


def from_torchao(t: MXTensor | NVFP4Tensor) -> Quantized:
    """Converts torchao's matrix or stack of weights, with plain or swizzled scales, to a `Quantized`.

    MX tensors do not record the rule that chose their scales; the result names the default one.
    """
    if not isinstance(t, MXTensor | NVFP4Tensor):
        raise TypeError(f"expected torchao's MXTensor or NVFP4Tensor; got {type(t).__name__}")
    if t.ndim not in (2, 3):
        raise ValueError(f"expected a matrix [M, K] or a stack [G, N, K]; got shape {tuple(t.shape)}")
    if isinstance(t, NVFP4Tensor):
        format, outer = Format("e2m1", t.block_size, "nvfp4"), t.per_tensor_scale
        outer = torch.ones(1, device=t.device) if outer is None else outer.float().flatten()
        outer = outer.expand(t.shape[0] if t.ndim == 3 else 1).contiguous()
    else:
        format, outer = Format(_ELEMENTS.get(t.elem_dtype, t.elem_dtype), t.block_size, "rceil"), None

    transposed = t.qdata.stride(-2) < t.qdata.stride(-1)
    data, scale = (part.view(torch.uint8) for part in (t.qdata, t.scale))
    data, scale = (data.mT, scale.mT) if transposed else (data, scale)
    rows, length = data.shape[:-1], data.shape[-1] * format.packing
    if t.is_swizzled_scales:
        scale = from_blocked(scale.flatten(), math.prod(rows), length // format.span)
    scale = scale.reshape(*rows, length // format.span).contiguous().view(format.scale_dtype)
    q = Quantized(aligned(data).view(format.dtype), scale, outer, format, (*rows, length))
    return q.mT if transposed else q
