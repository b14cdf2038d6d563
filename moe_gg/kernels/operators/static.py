"""GEMMs of matrices that each have their own shape and address, in one launch."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from math import gcd

import torch
from torch import Tensor

from moe_gg.kernels.language import dot, narrow
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import launch

_BLOCK = 128


@triton.jit
def _aligned(value, MULTIPLE: tl.constexpr):
    """Returns the value unchanged, in a form from which the compiler sees that MULTIPLE divides it."""
    return value // MULTIPLE * MULTIPLE


@triton.jit
def _below(limit, SIZE: tl.constexpr, MULTIPLE: tl.constexpr):
    return tl.arange(0, SIZE) < _aligned(tl.minimum(limit, SIZE).to(tl.int32), MULTIPLE)


@triton.jit
def _load_tile(
    matrix, first, rows, start, depth, UNIT: tl.constexpr, VECTOR: tl.constexpr, SHAPE: tl.constexpr
):
    """A tile of a [rows, depth] matrix. Along axis UNIT it is contiguous, in whole vectors of VECTOR."""
    ptr, stride_r, stride_k = matrix
    if UNIT == 0:
        stride_r, stride_k = 1, _aligned(stride_k, VECTOR)
    elif UNIT == 1:
        stride_r, stride_k = _aligned(stride_r, VECTOR), 1
    ptr += first * stride_r + start * stride_k
    if VECTOR > 1:
        ptr = tl.multiple_of(ptr, 16)
    offsets = tl.arange(0, SHAPE[0])[:, None] * stride_r + tl.arange(0, SHAPE[1])[None, :] * stride_k
    r = _below(rows - first, SHAPE[0], VECTOR if UNIT == 0 else 1)
    k = _below(depth - start, SHAPE[1], VECTOR if UNIT == 1 else 1)
    return tl.load(ptr + offsets, r[:, None] & k[None, :], 0.0)


@triton.jit(do_not_specialize=["count"])
def _static_kernel(
    table_ptr, like_ptr, count,
    X_UNIT: tl.constexpr, W_UNIT: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The table has each GEMM's first tile, and then ten values a GEMM, as the launcher lists them."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(table_ptr + middle) <= tl.program_id(0)
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    tile = tl.program_id(0) - tl.load(table_ptr + low)
    entry = table_ptr + count + 10 * low
    M, N, K = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    first_m, first_n = tile // tl.cdiv(N, BLOCK) * BLOCK, tile % tl.cdiv(N, BLOCK) * BLOCK
    x = tl.load(entry + 3).to(like_ptr.dtype), tl.load(entry + 4), tl.load(entry + 5)
    w = tl.load(entry + 6).to(like_ptr.dtype), tl.load(entry + 7), tl.load(entry + 8)

    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK_K):
        x_tile = _load_tile(x, first_m, M, start, K, X_UNIT, VECTOR, (BLOCK, BLOCK_K))
        w_tile = _load_tile(w, first_n, N, start, K, W_UNIT, VECTOR, (BLOCK, BLOCK_K))
        acc = dot(x_tile, w_tile.T, acc)

    y_ptr, N = tl.multiple_of(tl.load(entry + 9).to(like_ptr.dtype), 16), _aligned(N, VECTOR)
    m, n = first_m + tl.arange(0, BLOCK)[:, None], first_n + tl.arange(0, BLOCK)[None, :]
    tl.store(y_ptr + m * N + n, narrow(acc, like_ptr.dtype.element_ty), (m < M) & (n < N))


def _layout(
    sizes: Sequence[Sequence[int]], columns: Sequence[Sequence[int]], vector: int
) -> tuple[int, bool]:
    """Returns the axis along which all matrices are contiguous, or -1, and whether in whole vectors."""
    addresses, *strides = columns
    for axis in 1, 0:
        if strides[axis].count(1) == len(addresses):
            return axis, gcd(*addresses) % 16 == 0 and gcd(*sizes[axis], *strides[1 - axis]) % vector == 0
    return -1, False


def static_gemms(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> list[Tensor]:
    """Returns [x @ w.T, ...]. Host time dominates here, so the loop reads few attributes of each tensor."""
    ys, entries = [], []
    for x, w in zip(xs, ws, strict=True):
        (m, k), n = x.shape, w.shape[0]
        ys.append(y := x.new_empty((m, n)))
        if m and n:
            entries.append((m, n, k, x.data_ptr(), *x.stride(), w.data_ptr(), *w.stride(), y.data_ptr()))
    if not entries:
        return ys
    ms, ns, ks, *columns = zip(*entries, strict=True)
    tiles = ((-m // _BLOCK) * (-n // _BLOCK) for m, n in zip(ms, ns, strict=True))
    *first_tiles, num_tiles = accumulate(tiles, initial=0)
    table = torch.frombuffer(array("q", [*first_tiles, *chain.from_iterable(entries)]), dtype=torch.int64)
    like = ys[0]
    if like.is_cuda:  # only a copy from pinned memory neither waits nor breaks a CUDA graph's capture
        table = table.pin_memory().to(like.device, non_blocking=True)
    vector = 16 // like.itemsize
    x_unit, x_aligned = _layout((ms, ks), columns[:3], vector)
    w_unit, w_aligned = _layout((ns, ks), columns[3:6], vector)
    aligned = x_aligned and w_aligned and gcd(*ns) % vector == 0
    block_k = 8 * vector if aligned else 16  # a wider tile of single elements spills
    launch(
        _static_kernel, (num_tiles,), like.device, table, like, len(entries),
        X_UNIT=x_unit, W_UNIT=w_unit, VECTOR=vector if aligned else 1, BLOCK=_BLOCK, BLOCK_K=block_k,
        num_warps=8, num_stages=3,
    )  # fmt: skip
    return ys


def static_gemms_torch(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> list[Tensor]:
    return [x @ w.T for x, w in zip(xs, ws, strict=True)]
