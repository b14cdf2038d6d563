"""A stack of quantised weights, rewritten for one GEMM: decoded, or with its square blocks transposed."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_gg.formats import Quantized, as_bytes, round_up
from moe_gg.kernels.gemm import decode
from moe_gg.kernels.gemm.decode import Window, channel_factors, decoded_tile, split_factors
from moe_gg.kernels.language import narrow
from moe_gg.kernels.layout import copy
from moe_gg.kernels.plan import Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch
from moe_gg.runtime.target import Target

_ROWS, _COLUMNS = 16, 256


@triton.jit
def _unpack(
    w, groups_ptr, out_ptr, common_ptr, N: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    EXACT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    DOWN: tl.constexpr = (N + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    group = (tl.program_id(0) // (DOWN * ACROSS)).to(tl.int64)
    if tl.load(groups_ptr + 4 * group) == tl.load(groups_ptr + 4 * group + 1):
        return
    row, k = tl.program_id(0) // ACROSS % DOWN * ROWS, tl.program_id(0) % ACROSS * COLUMNS
    values = decoded_tile(w, Window(group, row, N, 0, K), k, C, ROWS, COLUMNS, EXACT)
    if common_ptr is not None:
        common, rest = split_factors(w, group, row, N, ROWS)
        tl.store(common_ptr + group, common)
        values = values.to(tl.float32) * rest[:, None]
    elif C.factors > 0:
        values = values.to(tl.float32) * channel_factors(w, group, row, N, ROWS)[:, None]
    rows, columns = row + tl.arange(0, ROWS)[:, None], k + tl.arange(0, COLUMNS)[None, :]
    out_ptr += (group * N + rows) * K + columns
    tl.store(out_ptr, narrow(values, out_ptr.dtype.element_ty), (rows < N) & (columns < K))


def unpack(
    w: Quantized, dtype: torch.dtype, plan: Plan, target: Target, common: Tensor | None = None
) -> Tensor:
    """Decodes w, rounding each value once. The weights of a group with no rows are left unwritten.

    `common`, if given, gets a factor for each group, which is left out of the values.
    """
    q = w if w.axis == -1 else w.mT
    (G, N, K), factors = q.shape, 0 if q.global_scale is None else q.global_scale.ndim
    words = q.format.packing == 2 and decode.in_words(q)
    coding = replace(decode.coding(q.format, False, factors), scaled_at="element", in_words=words)
    coding = replace(coding, mask_outer=N % _ROWS != 0, mask_k=K % _COLUMNS != 0)
    exact = tl.bfloat16 if target.capability and q.format.element == "e2m1" else tl.float32
    out, grid = q.data.new_empty(G, N, K, dtype=dtype), (G * cdiv(N, _ROWS) * cdiv(K, _COLUMNS),)
    source = decode.pointers(q, columns=False, has_fp8=target.capability >= 89)
    launch(_unpack, grid, out.device, source, plan.groups, out, common, N, K, coding, exact, _ROWS, _COLUMNS)
    return out if w.axis == -1 else out.mT


def unpack_for_gemm(w: Quantized, plan: Plan, target: Target) -> Tensor | Quantized:
    """Decodes w to bf16. A global scale is left for the sums, so that the values under it stay exact."""
    if w.global_scale is None:
        return unpack(w, torch.bfloat16, plan, target)
    common = w.data.new_empty(w.shape[0], dtype=torch.float32)
    return replace(w, data=unpack(w, torch.bfloat16, plan, target, common), scale=None, global_scale=common)


def unpack_torch(w: Quantized, dtype: torch.dtype, plan: Plan, target: Target) -> Tensor:
    return w.dequantize(dtype)


def transpose_blocks(w: Quantized) -> Quantized:
    """Lays out the `.mT` of a stack in square fp8 blocks as a cast along its last axis. No value changes."""
    assert w.scale is not None
    (G, N, K), data = w.shape, as_bytes(w.data)
    data = copy(data, data.new_empty(G, N, round_up(K, 16)))[..., :K].view(w.data.dtype)
    return replace(w, data=data, scale=copy(w.scale, w.scale.new_empty(w.scale.shape)), axis=-1)
