"""Turns tensors into ones whose memory kernels can read, and tells when the host may read their values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from moe_gg.formats import Quantized
from moe_gg.runtime.launch import listener
from moe_gg.runtime.torch_private import TRACING_TENSORS, dispatch_modes, has_storage, is_zero_tensor

PLAIN = (torch.Tensor, torch.nn.Parameter)
_T = TypeVar("_T")
_Saved = TypeVar("_Saved", bound=torch.Tensor | None)


def is_tracing() -> bool:
    """Whether a compiler or a dispatch mode sees the ops that run. If not, a call skips the dispatcher."""
    return is_compiling() or (dispatch_modes() > 0 and listener.on_launch is None)


def is_traced(x: torch.Tensor) -> bool:
    return is_tracing() or type(x) not in PLAIN


def is_plain(t: torch.Tensor) -> bool:
    """Whether t's memory is sure to hold its values. It is the quick test that `plain` starts with."""
    try:
        return not is_compiling() and type(t) in PLAIN and t.data_ptr() != 0 and not t.is_neg()
    except RuntimeError:  # it has no storage
        return False


def plain(name: str, t: _T) -> _T:
    """Returns `t` or, if its memory does not hold its values, a differentiable copy; a `Quantized` by part.

    Triton launches with whatever `data_ptr()` says, and for a tensor that wraps another that is null.
    """
    if t is None or is_plain(t):  # type: ignore[arg-type]
        return t
    if isinstance(t, Quantized):
        others = {k: plain(f"{name}.{k}", v) for k, v in t.parts.items() if not is_plain(v)}
        return replace(t, **others) if others else t
    if not isinstance(t, torch.Tensor):
        return t
    if is_compiling():  # then kernels are behind ops, for which the dispatcher unwraps
        return _local(name, t) if hasattr(t, "placements") else t  # type: ignore[return-value]
    return _materialised(name, t)  # type: ignore[return-value]


def all_plain(name: str, tensors: Sequence[_Saved]) -> Sequence[_Saved]:
    """Applies `plain` to a backward pass's saved tensors, which hooks may have replaced."""
    return [t if t is None or is_plain(t) else plain(name, t) for t in tensors]


def _local(name: str, t: Any) -> torch.Tensor:
    """Returns a DTensor's values. Only its owner knows if the ranks' gradients are equal or partial sums."""
    if (t.requires_grad and torch.is_grad_enabled()) or not all(p.is_replicate() for p in t.placements):
        raise TypeError(f"{name} is a DTensor that is split or trained; pass its to_local() or full_tensor()")
    return t.to_local()


def _is_wrapper(t: torch.Tensor) -> bool:
    return type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _materialised(name: str, t: torch.Tensor) -> torch.Tensor:
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got {'a nested one' if t.is_nested else t.layout}")
    if isinstance(t, TRACING_TENSORS):
        return t
    if hasattr(t, "placements"):
        return plain(name, _local(name, t))
    if _is_wrapper(t) or t.is_neg() or is_zero_tensor(t):
        t = t.clone()  # which also waits for a collective
        if _is_wrapper(t) and not isinstance(t, TRACING_TENSORS):
            raise TypeError(f"{name} is a {type(t).__name__}, which kernels cannot read; pass a plain tensor")
    elif has_storage(t) and t.numel() and not t.untyped_storage().nbytes():
        raise ValueError(f"the memory of {name} has been freed, as FSDP frees a parameter between its uses")
    return t


def is_readable(t: torch.Tensor) -> bool:
    """Whether the host can read the values without waiting. If not, they are asserted on the device."""
    return not is_compiling() and type(t) is torch.Tensor and t.is_cpu


class Handover(list[torch.Tensor]):
    """Passes one tensor to an `Op`, which takes it out, and so can free it before the call returns."""
