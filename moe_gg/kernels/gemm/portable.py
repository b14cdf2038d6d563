"""`gemm` and `wgrad` for plain operands in portable Triton, for any GPU and strides."""

import functools

from torch import Tensor

from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.epilogue.tiles import tile_work
from moe_gg.kernels.gemm.operands import Operand, factor_of
from moe_gg.kernels.language import Tiling, add_update, contract, store_or_add, tile_coordinates
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two
from moe_gg.runtime.target import Target


@functools.cache
def choose_tiles(width: int, itemsize: int, target: Target, heavy_epilogue: bool = False) -> Tiling:
    if itemsize == 4:  # no tensor cores
        return Tiling(TILE_ROWS, 64, 16, 8, 3)
    # sm_120's 99 KiB would hold only two stages of the wider tile, of which one is being multiplied.
    widest = 256 if target.capability >= 90 and not (target.warp_mma or heavy_epilogue) else 128
    n, k = min(max(power_of_two(width), 32), widest), 64
    stages = min(4, (target.shared_memory - 1024) // ((TILE_ROWS + n) * k * itemsize))
    return Tiling(TILE_ROWS, n, k, 8, stages)


@triton.jit
def weight_channels(n, i, width, ACT: tl.constexpr, PAIRED: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns the weight's output channels that give columns `i` of tile n, and whether they exist."""
    HALF: tl.constexpr = BLOCK_N // 2
    if not PAIRED:
        return n * BLOCK_N + i, n * BLOCK_N + i < width
    elif ACT.interleaved:
        return n * BLOCK_N + i, n * BLOCK_N + i < 2 * width
    else:
        return n * HALF + i % HALF + i // HALF * width, n * HALF + i % HALF < width


@triton.jit
def finish_tile(
    acc, group, rows, end, n, io, EPILOGUE: tl.constexpr, ACT: tl.constexpr, PAIRED: tl.constexpr
):
    HALF: tl.constexpr = acc.shape[1] // 2
    j = tl.arange(0, HALF)
    if PAIRED and ACT.interleaved:
        left, right = acc.reshape(acc.shape[0], HALF, 2).split()
    else:
        left, right = acc.reshape(acc.shape[0], 2, HALF).permute(0, 2, 1).split()
    if PAIRED:
        EPILOGUE(left, right, (group, rows, end, n * HALF + j, n), io, ACT)
    else:  # in two halves, to spare registers
        EPILOGUE(left, None, (group, rows, end, 2 * n * HALF + j, 2 * n), io, ACT)
        EPILOGUE(right, None, (group, rows, end, (2 * n + 1) * HALF + j, 2 * n + 1), io, ACT)


@triton.jit(do_not_specialize=["row_tiles"])
def _gemm_kernel(
    a_ptr, a_strides, tokens_ptr, w_ptr, w_strides, scale_ptr, update, tiles_ptr, row_tiles, K, io,
    RANK: tl.constexpr, EPILOGUE: tl.constexpr, ACT: tl.constexpr, PAIRED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, n = tile_coordinates(tl.program_id(0), row_tiles, tl.num_programs(0) // row_tiles)
    tile = tiles_ptr + 4 * m
    group, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    rows = first + tl.arange(0, BLOCK_M)
    sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, 0)
    channels, real = weight_channels(n, tl.arange(0, BLOCK_N)[None, :], io.width, ACT, PAIRED, BLOCK_N)
    a_ptrs = a_ptr + sources[:, None].to(tl.int64) * a_strides[0]
    w_ptrs = w_ptr + group.to(tl.int64) * w_strides[0] + channels.to(tl.int64) * w_strides[1]
    acc = contract(a_ptrs, w_ptrs, rows[:, None] < end, real, a_strides[1], w_strides[2], K, BLOCK_K)
    if scale_ptr is not None:
        acc *= tl.load(scale_ptr + group)
    if update is not None:
        channels += group.to(tl.int64) * (2 * io.width if PAIRED else io.width)
        acc = add_update(acc, update.u, rows[:, None], rows[:, None] < end, update.b, channels, real, RANK)
    finish_tile(acc, group, rows, end, n, io, EPILOGUE, ACT, PAIRED)


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    x, (_, N, K), row_tiles = a.data, w.data.shape, plan.tiles.shape[0]
    tiles = choose_tiles(N, x.itemsize, target, heavy_epilogue=epilogue.h is not None)
    work = tile_work(x, a.height, N, plan, epilogue, tiles.n // 2)
    operands = x, x.stride(), a.tokens, w.data, w.data.stride(), factor_of(a, w), epilogue.update
    finishing = work.io, epilogue.rank, work.function, work.activation, work.paired
    arguments = *operands, plan.tiles, row_tiles, K, *finishing, tiles.m, tiles.n, tiles.k
    grid = (row_tiles * cdiv(N, tiles.n),)
    launch(_gemm_kernel, grid, x.device, *arguments, num_warps=tiles.warps, num_stages=tiles.stages)
    return work.outputs


@triton.jit
def _wgrad_kernel(
    dy_ptr, dy_strides, x_ptr, x_strides, scale_ptr, groups_ptr, dw_ptr, N, K, ADDS: tl.constexpr,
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
    store_or_add(dw_ptrs, acc, (rows < N) & (columns < K), ADDS)


def wgrad(dy: Operand, x: Operand, plan: Plan, dw: Tensor, adds: bool, target: Target) -> None:
    left, right, (G, N, K) = dy.data, x.data, dw.shape
    tiles = choose_tiles(K, right.itemsize, target)
    operands = left, left.stride(), right, right.stride(), factor_of(dy, x)
    arguments = *operands, plan.groups, dw, N, K, adds, tiles.m, tiles.n, tiles.k
    grid = (G * cdiv(N, tiles.m) * cdiv(K, tiles.n),)
    launch(_wgrad_kernel, grid, dw.device, *arguments, num_warps=tiles.warps, num_stages=tiles.stages)
