"""What kernels of every kind share: functions that they call, and the sizes of a GEMM's tiles."""

from dataclasses import dataclass

import torch

from moe_gg.runtime import INTERPRETING, tl, triton

INTERPRETED = tl.constexpr(INTERPRETING)
# Launch options for a kernel that calls `require`: Triton otherwise drops assertions.
ASSERTING = {"debug": True, "sanitize_overflow": False}


@dataclass(frozen=True)
class Tiling:
    """A GEMM's tile is `m` by `n`, and each step of its main loop contracts `k` elements."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    levels: int = 1  # a tile of few rows halves its height and doubles its step, up to `levels - 1` times


@triton.jit
def require(condition, MESSAGE: tl.constexpr):
    """Asserts on the device, and the host raises later. `tl.device_assert` always passes when interpreted."""
    assert condition, MESSAGE


@triton.jit
def dot(a, b, acc):
    """acc + a @ b. fp32 operands are multiplied in fp32, never in TF32."""
    if INTERPRETED:  # the interpreter's bf16 arithmetic is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def split_dot(a, b, acc):
    """Does `dot` on the tensor cores for any floats: an fp32 value is exactly the sum of three bf16 ones."""
    if INTERPRETED or (a.dtype == b.dtype and a.dtype != tl.float32):
        return dot(a, b, acc)
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="bf16x6")


@triton.jit
def product_at(vectors, index):
    """Multiplies together the element at `index` of each of the vectors."""
    product = tl.load(vectors[0] + index)
    for i in tl.static_range(1, len(vectors)):
        product *= tl.load(vectors[i] + index)
    return product


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round fp32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:  # the interpreter truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def converted(x, dtype: tl.constexpr):
    """Does `narrow` from any dtype."""
    return x if x.dtype == dtype else narrow(x.to(tl.float32), dtype)


@triton.jit
def store_or_add(pointers, value, mask, ADDS: tl.constexpr):
    if ADDS:
        value += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, narrow(value, pointers.dtype.element_ty), mask)


def wide(x: torch.Tensor) -> torch.Tensor:
    """Converts x to the dtype in which the fallbacks compute sums and activations."""
    return x if x.dtype == torch.float64 else x.float()


@triton.jit
def tile_coordinates(tile, row_tiles, column_tiles):
    """Walk bands of 8 row tiles, so that blocks that run together share operands in L2."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@triton.jit
def _first_step(source, BLOCK_K: tl.constexpr, RIGHT: tl.constexpr):
    """Returns where a source's first step lies, as pointers or a coordinate, and the distance to the next."""
    if isinstance(source[0], tl.tensor):
        k = tl.arange(0, BLOCK_K)[:, None] if RIGHT else tl.arange(0, BLOCK_K)[None, :]
        return source[0] + k.to(tl.int64) * source[2], tl.cast(source[2], tl.int64) * BLOCK_K
    else:
        return source[2], BLOCK_K


@triton.jit
def read_step(source, at, remaining, BLOCK_K: tl.constexpr, RIGHT: tl.constexpr):
    """Loads one step of a source of `contract_sources`: [M, BLOCK_K] or, if RIGHT, [BLOCK_K, N]."""
    if isinstance(source[0], tl.tensor):
        k = tl.arange(0, BLOCK_K)[:, None] if RIGHT else tl.arange(0, BLOCK_K)[None, :]
        return tl.load(at, source[1] & (k < remaining), 0.0)
    else:
        descriptor, before, _, after = source
        box = descriptor.load(before + (at,) + after)
        OUTER: tl.constexpr = box.numel // BLOCK_K
        box = box.reshape(BLOCK_K, OUTER) if len(after) else box.reshape(OUTER, BLOCK_K)
        return box if len(after) == RIGHT else box.T


@triton.jit
def contract_sources(
    a, b, length, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT: tl.constexpr = 0,
    NONEMPTY: tl.constexpr = False,
):  # fmt: skip
    """Multiplies M rows of a by N columns of b, `length` elements each. A source is one of two tuples:

    - pointers to the first elements, [M, 1] or [1, N], their mask, and the stride of the contraction;
    - a descriptor that gives zeros past `length`, and its first box's coordinates before the contracted axis
      (a tuple), on it, and after it (a tuple of at most one).
    """
    acc = tl.zeros([M, N], tl.float32)
    if NONEMPTY:  # only then can Triton flatten a loop around this one whatever the length
        tl.assume(length > 0)
    a_at, a_step = _first_step(a, BLOCK_K, False)
    b_at, b_step = _first_step(b, BLOCK_K, True)
    for done in range(0, length, BLOCK_K):
        left = read_step(a, a_at, length - done, BLOCK_K, False)
        right = read_step(b, b_at, length - done, BLOCK_K, True)
        acc = split_dot(left, right, acc) if SPLIT else dot(converted(left, right.dtype), right, acc)
        a_at += a_step
        b_at += b_step
    return acc


@triton.jit
def contract(
    a_ptrs, b_ptrs, a_mask, b_mask, a_stride, b_stride, length, BLOCK_K: tl.constexpr, SPLIT: tl.constexpr = 0
):
    """Multiplies the rows at `a_ptrs` [m, 1] by the columns at `b_ptrs` [1, n], `length` elements each."""
    a, b = (a_ptrs, a_mask, a_stride), (b_ptrs, b_mask, b_stride)
    return contract_sources(a, b, length, a_ptrs.shape[0], b_ptrs.shape[1], BLOCK_K, SPLIT)


@triton.jit
def add_update(acc, a_ptr, a_rows, a_mask, b_ptr, b_rows, b_mask, RANK: tl.constexpr):
    """Adds a LoRA's update to acc: rows [m, 1] of a times rows [1, n] of b, both a padded RANK wide."""
    k = tl.arange(0, 16)
    a_ptrs = a_ptr + a_rows.to(tl.int64) * RANK + k[None, :]
    b_ptrs = b_ptr + b_rows.to(tl.int64) * RANK + k[:, None]
    for done in range(0, RANK, 16):
        acc = dot(tl.load(a_ptrs + done, a_mask, 0.0), tl.load(b_ptrs + done, b_mask, 0.0), acc)
    return acc
