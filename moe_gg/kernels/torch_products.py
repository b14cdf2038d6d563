"""The twins' grouped matrix product: `torch._grouped_mm` in bf16, and a registered loop for other dtypes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.formats import Quantized, pieces, stored_values
from moe_gg.kernels.boundary import flatten, unflatten

_MOST_GROUPS = 1023  # the CUDA kernel's limit


@torch.library.custom_op("moe_gg::looped_mm", mutates_args=())
def _looped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`torch._grouped_mm(a, b, ends)` for any dtype. It reads `ends` on the host."""
    out, stops = _looped_mm_result(a, b, ends).zero_(), ends.tolist()
    for g, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if b.ndim == 3:
            torch.mm(a[start:stop], b[g], out=out[start:stop])
        else:
            torch.mm(a[:, start:stop], b[start:stop], out=out[g])
    return out


@_looped_mm.register_fake
def _looped_mm_result(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return (
        a.new_empty(a.shape[0], b.shape[2])
        if b.ndim == 3
        else a.new_empty(ends.shape[0], a.shape[0], b.shape[1])
    )


def _widening_mm(a: Tensor, w: Tensor | Quantized, ends: Tensor) -> Tensor:
    """`rows_product` for a weight that is narrower than `a`, and is never whole in a's dtype."""
    out = a.new_empty(a.shape[0], w.shape[-2])
    for cut in pieces(w.shape, -2, 2):  # even, since the axis may be packed
        piece = w[..., cut, :] if isinstance(w, Tensor) else stored_values(w, cut)
        out[:, cut] = _looped_mm(a, piece.to(a.dtype).expand(ends.shape[0], -1, -1).mT, ends)
    return out


@torch.library.custom_op("moe_gg::widening_mm", mutates_args=())
def _widening_op(a: Tensor, w: list[Tensor], numbers: list[int], spec: str, ends: Tensor) -> Tensor:
    """An op, because pieces of symbolic size take minutes to trace."""
    return _widening_mm(a, unflatten(w, numbers, spec), ends)


_widening_op.register_fake(
    lambda a, w, numbers, spec, ends: a.new_empty(a.shape[0], unflatten(w, numbers, spec).shape[-2])
)


def _is_native(a: Tensor, b: Tensor, ends: Tensor) -> bool:
    return a.dtype == torch.bfloat16 and a.numel() > 0 and b.numel() > 0 and ends.shape[0] <= _MOST_GROUPS


def _aligned(t: Tensor, *padding: int) -> Tensor:
    """`t` padded from its last axis back, dense, and starting on 16 bytes, as `_grouped_mm` needs."""
    if any(padding):
        return F.pad(t, [n for amount in padding for n in (0, amount)]).contiguous()
    if not torch.compiler.is_compiling() and t.storage_offset() % 8:
        return t.clone(memory_format=torch.contiguous_format)
    return t if t.ndim == 3 and t.mT.is_contiguous() else t.contiguous()


def rows_product(a: Tensor, w: Tensor | Quantized, ends: Tensor) -> Tensor:
    """`a[rows of g] @ w[g].T`, less any global scale of w. Later rows hold anything."""
    if isinstance(w, Quantized) or w.dtype != a.dtype or w.ndim == 2:
        if torch.compiler.is_compiling():
            return _widening_op(a, *flatten(w), ends)
        return _widening_mm(a, w, ends)
    if not _is_native(a, w, ends):
        return _looped_mm(a, w.mT, ends)
    N, K = w.shape[1:]
    return torch._grouped_mm(_aligned(a, -K % 8), _aligned(w, -K % 8, -N % 8).mT, ends)[:, :N]


def contraction_product(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """`dy[rows of g].T @ x[rows of g]`. An empty group's result holds anything."""
    if not _is_native(dy, x, ends):
        return _looped_mm(dy.T, x, ends)
    N, K = dy.shape[1], x.shape[1]
    return torch._grouped_mm(_aligned(dy, -N % 8).T, _aligned(x, -K % 8), ends)[:, :N, :K]
