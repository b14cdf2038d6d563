"""The two grouped main loops in plain Triton, ragged rows and ragged contraction, for any GPU and strides."""

from typing import NamedTuple

from torch import Tensor

from moe_gg.kernels.combine import gather_rows
from moe_gg.kernels.epilogues import Epilogue, activate_backward
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.kernels.runtime import Gpu, cdiv, dot, gpu, launch, narrow, power_of_two, tl, triton


class Tiles(NamedTuple):
    """A tile is TILE_ROWS by `n`, and takes `k` of the contraction a step."""

    n: int
    k: int
    warps: int
    stages: int


def choose_tiles(width: int, itemsize: int, device: Gpu, heavy_epilogue: bool = False) -> Tiles:
    if itemsize == 4:  # no tensor cores
        return Tiles(64, 16, 8, 3)
    widest = 256 if device.capability >= 90 and not heavy_epilogue else 128
    n, k = min(max(power_of_two(width), 32), widest), 64
    return Tiles(n, k, 8, min(4, (device.shared_memory - 1024) // ((TILE_ROWS + n) * k * itemsize)))


@triton.jit
def tile_coordinates(tile, row_tiles, column_tiles):
    """Walk bands of 8 row tiles, so that blocks that run together share operands in L2."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@triton.jit
def contract(a_ptrs, b_ptrs, a_mask, b_mask, a_stride, b_stride, length, BLOCK_K: tl.constexpr):
    """The product of the lines that start at `a_ptrs` [m, 1] and `b_ptrs` [1, n], `length` elements each."""
    k = tl.arange(0, BLOCK_K)
    a_ptrs += k[None, :].to(tl.int64) * a_stride
    b_ptrs += k[:, None].to(tl.int64) * b_stride
    acc = tl.zeros([a_ptrs.shape[0], b_ptrs.shape[1]], tl.float32)
    for done in range(0, length, BLOCK_K):
        a = tl.load(a_ptrs, a_mask & (k[None, :] < length - done), 0.0)
        b = tl.load(b_ptrs, b_mask & (k[:, None] < length - done), 0.0)
        acc = dot(a, b, acc)
        a_ptrs += tl.cast(a_stride, tl.int64) * BLOCK_K
        b_ptrs += tl.cast(b_stride, tl.int64) * BLOCK_K
    return acc


@triton.jit(do_not_specialize=["row_tiles"])
def _rows_kernel(
    a_ptr, a_strides, tokens_ptr, w_ptr, w_strides, scale_ptr, tiles_ptr, row_tiles, K, io,
    EPILOGUE: tl.constexpr, ACT: tl.constexpr, PAIRED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = BLOCK_N // 2
    m, n = tile_coordinates(tl.program_id(0), row_tiles, tl.num_programs(0) // row_tiles)
    group, first, end = (
        tl.load(tiles_ptr + 4 * m),
        tl.load(tiles_ptr + 4 * m + 1),
        tl.load(tiles_ptr + 4 * m + 2),
    )
    if first >= end:
        return
    rows = first + tl.arange(0, BLOCK_M)
    sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, 0)
    i = tl.arange(0, BLOCK_N)[None, :]
    if not PAIRED:
        lines, real = n * BLOCK_N + i, n * BLOCK_N + i < io.width
    elif ACT.interleaved:
        lines, real = n * BLOCK_N + i, n * BLOCK_N + i < 2 * io.width
    else:
        lines, real = n * HALF + i % HALF + i // HALF * io.width, n * HALF + i % HALF < io.width
    a_ptrs = a_ptr + sources[:, None].to(tl.int64) * a_strides[0]
    w_ptrs = w_ptr + group.to(tl.int64) * w_strides[0] + lines.to(tl.int64) * w_strides[1]
    acc = contract(a_ptrs, w_ptrs, rows[:, None] < end, real, a_strides[1], w_strides[2], K, BLOCK_K)
    if scale_ptr is not None:
        acc *= tl.load(scale_ptr + group)

    j = tl.arange(0, HALF)
    if PAIRED and ACT.interleaved:
        left, right = acc.reshape(BLOCK_M, HALF, 2).split()
    else:
        left, right = acc.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
    if PAIRED:
        EPILOGUE(left, right, (group, rows, end, n * HALF + j, n), io, ACT)
    else:  # in two halves, to spare registers
        EPILOGUE(left, None, (group, rows, end, 2 * n * HALF + j, 2 * n), io, ACT)
        EPILOGUE(right, None, (group, rows, end, (2 * n + 1) * HALF + j, 2 * n + 1), io, ACT)


def _rows_tiles(a: Tensor, width: int, heavy_epilogue: bool) -> Tiles:
    return choose_tiles(width, a.element_size(), gpu(a.device), heavy_epilogue)


def backward_columns(a: Tensor, width: int) -> int:
    """Columns that one call of the `activate_backward` epilogue gets."""
    return _rows_tiles(a, width, True).n // 2


def ragged_rows(
    a: Tensor, tokens: Tensor | None, w: Tensor, scale: Tensor | None, plan: Plan, epilogue: Epilogue
) -> None:
    """Hand the tiles of `scale[g] * a[tokens] @ w[g].T` to the epilogue."""
    tiles = _rows_tiles(a, w.shape[1], epilogue.function is activate_backward)
    launch(
        _rows_kernel, (plan.tiles.shape[0] * cdiv(w.shape[1], tiles.n),), a.device,
        a, a.stride(), tokens, w, w.stride(), scale, plan.tiles, plan.tiles.shape[0], w.shape[2],
        epilogue.buffers, epilogue.function, epilogue.activation, epilogue.paired,
        TILE_ROWS, tiles.n, tiles.k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


@triton.jit
def _contraction_kernel(
    dy_ptr, dy_strides, x_ptr, x_strides, scale_ptr, groups_ptr, dw_ptr, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(N, BLOCK_M), tl.cdiv(K, BLOCK_N)
    group = tl.program_id(0) // (row_tiles * column_tiles)
    m, n = tile_coordinates(tl.program_id(0) % (row_tiles * column_tiles), row_tiles, column_tiles)
    first, end = tl.load(groups_ptr + 4 * group), tl.load(groups_ptr + 4 * group + 1)
    rows, columns = m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    dy_ptrs = dy_ptr + first.to(tl.int64) * dy_strides[0] + rows.to(tl.int64) * dy_strides[1]
    x_ptrs = x_ptr + first.to(tl.int64) * x_strides[0] + columns.to(tl.int64) * x_strides[1]
    acc = contract(dy_ptrs, x_ptrs, rows < N, columns < K, dy_strides[0], x_strides[0], end - first, BLOCK_K)
    if scale_ptr is not None:
        acc *= tl.load(scale_ptr + group)
    dw_ptrs = dw_ptr + (group.to(tl.int64) * N + rows) * K + columns
    tl.store(dw_ptrs, narrow(acc, dw_ptr.dtype.element_ty), (rows < N) & (columns < K))


def ragged_contraction(
    dy: Tensor, x: Tensor, scale: Tensor | None, plan: Plan, dw: Tensor, gather: tuple[bool, bool]
) -> None:
    """Fill the contiguous dw[g] with `scale[g] * dy[rows of g].T @ x[rows of g]`."""
    # Triton pipelines an indexed load in this loop badly: a copy first is faster.
    dy, x = (gather_rows(t, plan) if gathered else t for t, gathered in zip((dy, x), gather, strict=True))
    G, N, K = dw.shape
    tiles = choose_tiles(K, x.element_size(), gpu(x.device))
    launch(
        _contraction_kernel, (G * cdiv(N, TILE_ROWS) * cdiv(K, tiles.n),), x.device,
        dy, dy.stride(), x, x.stride(), scale, plan.groups, dw, N, K, TILE_ROWS, tiles.n, tiles.k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
