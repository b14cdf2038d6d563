"""The scales of four-bit weights, rewritten for the Hopper GEMM that decodes in registers.

As stored, their rows are too short or too oddly aligned for TMA. They are a 16th or less of the weights.
"""

import torch
from torch import Tensor

from moe_gg.formats import Quantized
from moe_gg.kernels.gemm import decode
from moe_gg.kernels.gemm.decode import split_factors, widen_scales
from moe_gg.kernels.language import narrow
from moe_gg.kernels.plan import Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two
from moe_gg.runtime.target import Target

LONGEST_SPAN = 32  # the scale of a longer block is repeated
# The GEMM decodes E2M1 to 2^-126 of its value. A scale cannot undo all that and stay finite, so it leaves
# this much to the sums. That serves weights below 2^50, and sums keep all their bits down to 2^-78.
_LEFT = tl.constexpr(2.0**48)
_CHANNELS, _MOST_BLOCKS = 64, 128


@triton.jit
def _transpose_scales(
    w, groups_ptr, out_ptr, common_ptr, N: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    REPEATS: tl.constexpr, CHANNELS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    DOWN: tl.constexpr = (N + CHANNELS - 1) // CHANNELS
    group = (tl.program_id(0) // DOWN).to(tl.int64)
    if tl.load(groups_ptr + 4 * group) == tl.load(groups_ptr + 4 * group + 1):
        return
    first = tl.program_id(0) % DOWN * CHANNELS
    channels = first + tl.arange(0, CHANNELS)[:, None]
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    inside = (channels < N) & (blocks < K)
    at = group * w.scale_group_stride + channels.to(tl.int64) * w.scale_outer_stride
    stored = blocks if REPEATS == 1 else blocks // REPEATS
    scales = widen_scales(
        tl.load(w.scale + at + stored.to(tl.int64) * w.scale_k_stride, inside), C, tl.float32
    )
    common = 1.0
    if C.factors > 0:
        common, rest = split_factors(w, group, first, N, CHANNELS)
        scales *= rest[:, None]
    if C.element == "e2m1":
        scales, common = scales * (2.0**126 / _LEFT), common * _LEFT
    tl.store(common_ptr + group, common)
    tl.store(out_ptr + (group * K + blocks) * N + channels, narrow(scales, tl.bfloat16), inside)


def scales_by_block(w: Quantized, plan: Plan, target: Target) -> tuple[Tensor, Tensor]:
    """Returns the scales of a stack that is packed along K, as bf16 [G, blocks, N], and each group's factor.

    The scales are exact, unless global ones differ within a group. A group with no rows is left unwritten.
    """
    (G, N, K), factors = w.shape, 0 if w.global_scale is None else w.global_scale.ndim
    span = min(w.format.span, LONGEST_SPAN)
    out = w.data.new_empty(G, K // span, N, dtype=torch.bfloat16)
    common = w.data.new_empty(G, dtype=torch.float32)
    blocks, coding = min(power_of_two(K // span), _MOST_BLOCKS), decode.coding(w.format, False, factors)
    tensors = decode.pointers(w, columns=False, has_fp8=target.capability >= 89), plan.groups, out, common
    grid, tile = (G * cdiv(N, _CHANNELS), cdiv(K // span, blocks)), (_CHANNELS, blocks)
    launch(_transpose_scales, grid, out.device, *tensors, N, K // span, coding, w.format.span // span, *tile)
    return out, common
