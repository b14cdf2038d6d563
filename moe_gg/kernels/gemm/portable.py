"""`gemm` and `wgrad` for plain operands in portable Triton, for any GPU and strides.

Where the GPU has TMA, 16-bit operands that fit it are read through descriptors, and a block stays on its SM
for many tiles. Where Triton flattens that loop with the main one, the next tile loads during the epilogue.
"""

import functools

import torch
from torch import Tensor

from moe_gg.formats import is_transposed
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.epilogue.tiles import tile_work
from moe_gg.kernels.gemm.operands import Operand, fits_tma, group_factors
from moe_gg.kernels.language import (
    Tiling,
    add_update,
    contract_sources,
    narrow,
    product_at,
    store_or_add,
    tile_coordinates,
)
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.runtime import Descriptor, TritonKernel, tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two
from moe_gg.runtime.target import Target
from moe_gg.runtime.triton_private import ragged_tma

DERIVATIVE_COLUMNS = 64  # the most whose gate, up and gradients fit in registers
_COLUMNS = tl.constexpr(DERIVATIVE_COLUMNS)


@functools.cache
def choose_tiles(width: int, itemsize: int, result_itemsize: int, target: Target) -> Tiling:
    if itemsize == 4:  # no tensor cores
        return Tiling(TILE_ROWS, 64, 16, 8, 3)
    # sm_120's 99 KiB would hold only two stages of the wider tile, of which one is being multiplied.
    widest = 256 if target.capability >= 90 and not target.warp_mma else 128
    n, k = min(max(power_of_two(width), 32), widest), 64
    # In a flattened loop the stages stay in use while half a tile of results passes through shared memory.
    room = target.shared_memory - 1024 - target.descriptors * TILE_ROWS * n // 2 * result_itemsize
    in_registers = target.warp_mma and target.descriptors  # one stage, which needs no room
    return Tiling(TILE_ROWS, n, k, 8, min(4, room // ((TILE_ROWS + n) * k * itemsize) + in_registers))


def flattens(epilogue: Epilogue, target: Target) -> bool:
    """A LoRA's update is a second loop. An interleaved h would overflow shared memory.

    The derivative would spill, unless the sums are in tensor memory.
    """
    if epilogue.update is not None or (epilogue.activation and epilogue.activation.interleaved):
        return False
    return epilogue.h is None or target.capability // 10 == 10


def _by_tma(t: Tensor, target: Target) -> bool:
    return target.descriptors and t.itemsize <= 2 and fits_tma(t)


def described(t: Tensor, *box: int) -> Descriptor:
    return ragged_tma.TensorDescriptor.from_tensor(t, [*box])


def _launch(
    kernel: TritonKernel, count: int, persists: bool, tiles: Tiling, device: torch.device, target: Target,
    *arguments: object,
) -> None:  # fmt: skip
    grid, sizes = (min(count, target.sms) if persists else count,), (tiles.m, tiles.n, tiles.k)
    # ptxas would spill to make room for a second block, which a persistent kernel never gets.
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": 255 if persists else None}
    launch(kernel, grid, device, *arguments, *sizes, **options)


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
    elif io.h is not None and HALF > _COLUMNS:
        finish_tile(left, group, rows, end, 2 * n, io, EPILOGUE, ACT, PAIRED)
        finish_tile(right, group, rows, end, 2 * n + 1, io, EPILOGUE, ACT, PAIRED)
    else:  # in two halves, to spare registers
        EPILOGUE(left, None, (group, rows, end, 2 * n * HALF + j, 2 * n), io, ACT)
        EPILOGUE(right, None, (group, rows, end, (2 * n + 1) * HALF + j, 2 * n + 1), io, ACT)


@triton.jit
def _rows_source(a, strides, tokens_ptr, first, end, BLOCK_M: tl.constexpr):
    """Past its group's end a tile holds other rows, whose results are dropped."""
    if isinstance(a, tl.tensor):
        rows = tl.minimum(first + tl.arange(0, BLOCK_M)[:, None], end - 1)
        if tokens_ptr is not None:
            rows = tl.load(tokens_ptr + rows)
        return a + rows.to(tl.int64) * strides[0], True, strides[1]
    else:
        return a, (first,), 0, ()


@triton.jit
def weight_source(w, strides, group, n, channels, real, TURNED: tl.constexpr):
    BLOCK_N: tl.constexpr = channels.shape[1]
    if isinstance(w, tl.tensor):
        return w + group.to(tl.int64) * strides[0] + channels.to(tl.int64) * strides[1], real, strides[2]
    elif TURNED:
        return w, (group,), 0, (n * BLOCK_N,)
    elif len(w.shape) == 4:
        return w, (group, 0, n * (BLOCK_N // 2)), 0, ()
    else:
        return w, (group, n * BLOCK_N), 0, ()


@triton.jit
def _gemm_kernel(
    a, a_strides, tokens_ptr, w, w_strides, factors, update, tiles_ptr, row_tiles_ptr, K, io,
    RANK: tl.constexpr, EPILOGUE: tl.constexpr, ACT: tl.constexpr, PAIRED: tl.constexpr, TURNED: tl.constexpr,
    FLAT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    N = 2 * io.width if PAIRED else io.width
    row_tiles, column_tiles = tl.load(row_tiles_ptr), tl.cdiv(N, BLOCK_N)
    for index in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=FLAT):
        m, n = tile_coordinates(index, row_tiles, column_tiles)
        tile = tiles_ptr + 4 * m
        group, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        channels, real = weight_channels(n, tl.arange(0, BLOCK_N)[None, :], io.width, ACT, PAIRED, BLOCK_N)
        left = _rows_source(a, a_strides, tokens_ptr, first, end, BLOCK_M)
        right = weight_source(w, w_strides, group, n, channels, real, TURNED)
        acc = contract_sources(left, right, K, BLOCK_M, BLOCK_N, BLOCK_K, NONEMPTY=FLAT)
        rows = first + tl.arange(0, BLOCK_M)
        if factors is not None:
            acc *= product_at(factors, group)
        if update is not None:
            own, channels = rows[:, None], group.to(tl.int64) * N + channels
            acc = add_update(acc, update.u, own, own < end, update.b, channels, real, RANK)
        finish_tile(acc, group, rows, end, n, io, EPILOGUE, ACT, PAIRED)


def weight_boxes(w: Tensor, apart: bool, tiles: Tiling, target: Target) -> Descriptor | None:
    """Describes w, if TMA can read it. With gate and up channels `apart`, a box holds half a tile of each."""
    if is_transposed(w):
        return described(w.mT, 1, tiles.k, tiles.n) if _by_tma(w.mT, target) and not apart else None
    w, box = (w.unflatten(1, (2, -1)), (2, tiles.n // 2)) if apart else (w, (tiles.n,))
    return described(w, 1, *box, tiles.k) if _by_tma(w, target) else None


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    x, weight, (_, N, K) = a.data, w.data, w.data.shape
    tiles = choose_tiles(N, x.itemsize, epilogue.dtype.itemsize, target)
    work = tile_work(x, a.height, N, plan, epilogue, min(tiles.n // 2, DERIVATIVE_COLUMNS))
    apart = work.paired and work.activation is not None and not work.activation.interleaved
    boxes = weight_boxes(weight, apart, tiles, target)
    rows = described(x, tiles.m, tiles.k) if boxes and a.tokens is None and _by_tma(x, target) else x
    factors = group_factors(a, w)
    operands = rows, x.stride(), a.tokens, boxes or weight, weight.stride(), factors, epilogue.update
    finishing = work.io, epilogue.rank, work.function, work.activation, work.paired
    arguments = *operands, plan.tiles, plan.end_tiles[-1], K, *finishing, is_transposed(weight)
    count, persists = plan.tiles.shape[0] * cdiv(N, tiles.n), boxes is not None
    flat = persists and flattens(epilogue, target)
    _launch(_gemm_kernel, count, persists, tiles, x.device, target, *arguments, flat)
    return work.outputs


@triton.jit
def _group_rows(t, strides, first, end, column, columns, width):
    """Returns a source for some columns of a group's rows, of which `column` is the first."""
    if isinstance(t, tl.tensor):
        pointers = t + first.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1]
        return pointers, columns < width, strides[0]
    else:
        far, edge, row = ragged_tma.to_ragged_indices(first, end - first, 0)
        return t, (far, edge), row, (column,)


@triton.jit(do_not_specialize=["G"])
def _wgrad_kernel(
    dy, dy_strides, x, x_strides, factors, groups_ptr, dw, dw_strides, G, N, K, ADDS: tl.constexpr,
    FLAT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = BLOCK_N // 2
    down, across = tl.cdiv(N, BLOCK_M), tl.cdiv(K, BLOCK_N)
    for index in tl.range(tl.program_id(0), G * down * across, tl.num_programs(0), flatten=FLAT):
        group = index // (down * across)
        m, n = tile_coordinates(index % (down * across), down, across)
        first, end = tl.load(groups_ptr + 4 * group), tl.load(groups_ptr + 4 * group + 1)
        rows = m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        left = _group_rows(dy, dy_strides, first, end, m * BLOCK_M, rows, N)
        columns = n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        right = _group_rows(x, x_strides, first, end, n * BLOCK_N, columns, K)
        length = tl.maximum(end - first, 1) if FLAT else end - first  # an empty group reads zeros
        acc = contract_sources(left, right, length, BLOCK_M, BLOCK_N, BLOCK_K, NONEMPTY=FLAT)
        if factors is not None:
            acc *= product_at(factors, group)
        halves = acc.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            column = n * BLOCK_N + half * HALF
            if isinstance(dw, tl.tensor):
                own = column + tl.arange(0, HALF)[None, :]
                dw_ptrs = dw + group.to(tl.int64) * dw_strides[0] + rows.to(tl.int64) * dw_strides[1] + own
                store_or_add(dw_ptrs, halves[half], (rows < N) & (own < K), ADDS)
            else:
                dw.store(
                    [group, m * BLOCK_M, column], narrow(halves[half], dw.dtype).reshape(1, BLOCK_M, HALF)
                )


def wgrad(dy: Operand, x: Operand, plan: Plan, dw: Tensor, adds: bool, target: Target) -> None:
    left, right, (G, N, K) = dy.data, x.data, dw.shape
    tiles, strides = choose_tiles(K, right.itemsize, dw.itemsize, target), (left.stride(), right.stride())
    if by_tma := _by_tma(left, target) and _by_tma(right, target):
        left = ragged_tma.create_ragged_descriptor(left, [tiles.k, tiles.m])
        right = ragged_tma.create_ragged_descriptor(right, [tiles.k, tiles.n])
    out = described(dw, 1, tiles.m, tiles.n // 2) if by_tma and not adds and _by_tma(dw, target) else dw
    operands = left, strides[0], right, strides[1], group_factors(dy, x)
    arguments = *operands, plan.groups, out, dw.stride()[:2], G, N, K, adds
    count = G * cdiv(N, tiles.m) * cdiv(K, tiles.n)
    _launch(_wgrad_kernel, count, by_tma, tiles, dw.device, target, *arguments, by_tma)
