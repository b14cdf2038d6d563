"""Checks of a `LoRA` among a public function's arguments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_gg.layers.checks import check_device, check_float, expect, kind_of
from moe_gg.lora import MAX_RANK, LoRA
from moe_gg.runtime.target import KERNEL_FLOATS
from moe_gg.runtime.tensors import plain


def plain_lora(name: str, lora: LoRA | None) -> LoRA | None:
    """Return the LoRA with factors whose memory holds their values, and a float for its scale."""
    if lora is None:
        return None
    if not isinstance(lora, LoRA):
        raise TypeError(f"{name} must be a moe_gg.LoRA or None; got {type(lora).__name__}")
    if not isinstance(lora.scale, int | float):
        raise TypeError(f"{name}.scale must be a Python number; got {kind_of(lora.scale)}")
    if not torch.compiler.is_compiling() and not math.isfinite(lora.scale):
        raise ValueError(f"{name}.scale must be finite; got {lora.scale}")
    return LoRA(plain(f"{name}.a", lora.a), plain(f"{name}.b", lora.b), float(lora.scale))


def expect_lora(name: str, lora: LoRA | None, shape: Sequence[int], x: Tensor, dtype: torch.dtype) -> None:
    """Check a LoRA against weights of `shape`, whose GEMMs run in `dtype`."""
    if lora is None:
        return
    for part, factor in ("a", lora.a), ("b", lora.b):
        check_float(f"{name}.{part}", factor)
        check_device(f"{name}.{part}", factor, x.device)
        if factor.dtype not in (*KERNEL_FLOATS, dtype):
            raise TypeError(f"{name}.{part} is {factor.dtype}, which is wider than x's {dtype}; convert it")
    E, N, K = shape
    expect(f"{name}.a", lora.a, "E, r, in", E, None, K)
    expect(f"{name}.b", lora.b, "E, out, r", E, N, lora.a.shape[1])
    if not 1 <= lora.a.shape[1] <= MAX_RANK:
        raise ValueError(f"the rank of {name} must be from 1 to {MAX_RANK}; got {lora.a.shape[1]}")
