"""Four-bit casts for weights that are cast once: each block takes the scale of least squared error.

This is plain torch on any device. Its scratch is a few fp32 copies of the input.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.formats import ELEMENTS, Format, Quantized
from moe_gg.kernels.cast import fallback

_E2M1 = ELEMENTS["e2m1"]
# Steps from the scale that takes a block's maximum to 6. Four or five above it, the maximum goes to 4.
# On Gaussian weights no search gives 20.4 dB, these give 21.7, and all from -2 to 6 give 21.8.
_NVFP4_STEPS = (-1, 0, 1, 4, 5)
_NVFP4_TOP = 128.0  # that scale for the largest block is up to twice this, with room for the steps above


def cast_searched(w: Tensor, format: Format) -> Quantized:
    """Casts w [G, N, K] to MXFP4 or NVFP4. K is even.

    NVFP4 gets one global scale for each matrix, repeated for each output channel. It is a power of two, so
    layouts that store its reciprocal lose nothing, and every value is exact in bf16.
    """
    K, factor = w.shape[-1], None
    rows = F.pad(w.float().contiguous(), (0, -K % format.span))
    if format.scale_rule == "nvfp4":
        peak = rows.abs().nan_to_num_(0, 0).amax((-2, -1)) / (_NVFP4_TOP * _E2M1.largest)
        factor = fallback.power_of_two(peak.clamp(min=2 * fallback.SMALLEST_GLOBAL_SCALE))
        factor = factor[:, None].repeat(1, w.shape[1])
        rows = rows / factor[..., None]
    blocks = rows.unflatten(-1, (-1, format.span))
    sizes = blocks.abs()
    peaks = sizes.amax(-1)
    candidates = _mxfp4_scales(peaks) if factor is None else _nvfp4_scales(peaks)
    errors = torch.stack([_error(sizes, scale) for scale in candidates], -1)
    scale = torch.stack(candidates, -1).gather(-1, errors.argmin(-1, keepdim=True))
    scale = scale.where(peaks.isfinite()[..., None], torch.nan)
    codes = fallback.pack(fallback.snap(blocks / scale, _E2M1).flatten(-2)[..., :K])
    return Quantized(codes, scale[..., 0].to(format.scale_dtype), factor, format, tuple(w.shape))


def _nvfp4_scales(peaks: Tensor) -> list[Tensor]:
    first = (peaks / _E2M1.largest).to(torch.float8_e4m3fn).view(torch.uint8).int()
    codes = ((first + step).clamp(1, 126).to(torch.uint8) for step in _NVFP4_STEPS)  # positive and finite
    return [code.view(torch.float8_e4m3fn).float() for code in codes]


def _mxfp4_scales(peaks: Tensor) -> list[Tensor]:
    """Returns two scales: the last power of two that may clip a block's maximum, and the next one."""
    lower = (fallback.power_of_two(peaks) / 4).clamp(min=fallback.SMALLEST_SCALE)
    return [lower, 2 * lower]


def _error(sizes: Tensor, scale: Tensor) -> Tensor:
    """Returns the norm of each block's error. It rounds as `fallback.snap` does, in half the passes."""
    exact = sizes / scale[..., None]
    rounded = exact.clamp(max=_E2M1.largest)
    binade = fallback.power_of_two(rounded).clamp_(min=_E2M1.smallest_normal)
    shift = 2.0 ** (23 - _E2M1.mantissa_bits)  # times `binade`, its last bit is one step
    rounded.add_(binade, alpha=shift).sub_(binade, alpha=shift)
    return torch.linalg.vector_norm(rounded.sub_(exact), dim=-1) * scale
