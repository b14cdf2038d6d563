"""`gemm` and `wgrad` in portable Triton, for quantised operands that are read as they are stored."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized
from moe_gg.kernels.epilogue.request import Epilogue, Outputs
from moe_gg.kernels.epilogue.tiles import tile_work
from moe_gg.kernels.gemm import block_scales, decode
from moe_gg.kernels.gemm.decode import STEP, Coding, Window, decoded_tile, stored_tile, sum_scales
from moe_gg.kernels.gemm.operands import Operand, Route, fits_tma, route, scales_in_warps
from moe_gg.kernels.gemm.portable import (
    DERIVATIVE_COLUMNS,
    described,
    finish_tile,
    weight_boxes,
    weight_channels,
    weight_source,
)
from moe_gg.kernels.language import (
    INTERPRETED,
    Tiling,
    add_update,
    narrow,
    read_step,
    store_or_add,
    tile_coordinates,
)
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch
from moe_gg.runtime.target import Target

_TILE, _STEP = tl.constexpr(TILE_ROWS), tl.constexpr(STEP)
_FUSED_WARPS = 8  # enough for a tile's sums and its part of h to fit in registers


def choose_tiles(how: Route, left: Coding, right: Coding, wgrad: bool, wide: bool, target: Target) -> Tiling:
    """`wide` says that operands are multiplied as fp32. Tiles ignore the token count, so none recompiles."""
    if not target.capability:
        return Tiling(128, 128, 128, 4, 1, 2)
    if how is Route.FP8:
        # On an H100 the small blocks, whose scaling overlaps each other's MMAs, are 5 to 18% faster.
        return Tiling(128, 128, 128, 8, 3) if target.capability // 10 == 10 else Tiling(64, 128, 128, 4, 3)
    if how is Route.BLOCK_SCALED and target.warp_mma:
        return Tiling(128, 128, 128, 8, 4) if left.packing == 2 else Tiling(64, 128, 128, 4, 3)
    if how is Route.BLOCK_SCALED:  # wgrad's groups are padded to 128 rows, which limits its step
        return Tiling(128, 256, 128 * (1 if wgrad else min(left.packing, right.packing)), 8, 4)
    if wide:
        return Tiling(64, 64, 32, 4, 2)
    if "step" in (left.scaled_at, right.scaled_at):  # two accumulators
        return Tiling(64, 128, 64, 8, 3, 2 if left.element == "plain" else 1)
    if wgrad or left.element != "plain":
        return Tiling(128, 128, 64, 8, 3)
    if target.capability != 90 or right.packing == 1:
        return Tiling(128, 128, 64, 8, 3, 3)
    # With MXFP4 at 32 rows an expert on an H100, a fourth stage helps, and crosswise so do fewer warps.
    return Tiling(128, 128, 64, 4, 3, 3) if right.crosswise else Tiling(128, 128, 64, 8, 4, 3)


@dataclass(frozen=True)
class _Method:
    """How a kernel multiplies: the route's name, and the dtype and precision of decoded operands."""

    route: str
    dtype: tl.dtype
    precision: str
    stages: int
    drain: bool  # whether each step waits for its MMA
    unit_scales: bool  # whether fp8 takes the block-scaled instruction, which on sm_120 has twice the rate
    packed: bool  # whether block scales are packed first, and elements loaded by TMA where they fit it


@triton.jit
def _block_tile(op, w, sources, k, C: tl.constexpr, OUTER: tl.constexpr, K: tl.constexpr):
    """Loads a tile's elements and scales. `sources` holds a source, packed scales and the tile's band."""
    if sources is None:
        return stored_tile(op, w, k, C, OUTER, K), decode.stored_scales(op, w, k, C, OUTER, K)
    else:
        boxes, packed, band = sources
        scales = block_scales.packed_scales(packed, band, w.k + k, C, OUTER, K)
        if isinstance(boxes[0], tl.tensor):
            return stored_tile(op, w, k, C, OUTER, K), scales
        else:
            return read_step(boxes, (w.k + k) // C.packing, None, K // C.packing, False), scales


@triton.jit
def _scaled_dot(a, a_scales, A: tl.constexpr, b, b_scales, B: tl.constexpr, acc):
    if INTERPRETED:  # which has no `dot_scaled` before Triton 3.8
        a = decode.scaled_elements(a, decode.widen_scales(a_scales, A, tl.float32), A, tl.float32)
        b = decode.scaled_elements(b, decode.widen_scales(b_scales, B, tl.float32), B, tl.float32)
        return tl.dot(a, b.T, acc, input_precision="ieee")
    else:
        return tl.dot_scaled(
            a, a_scales, tl.constexpr(A.element), b.T, b_scales, tl.constexpr(B.element), acc
        )


@triton.jit
def _contract(
    a, aw, b, bw, length, A: tl.constexpr, B: tl.constexpr, HOW: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, a_sources=None, b_sources=None,
):  # fmt: skip
    """Contracts `length` positions of two windows in steps of K, to [M, N] fp32 with all scales applied."""
    acc = tl.zeros([M, N], tl.float32)
    # The fp8 accumulator keeps about 14 bits. Scaling each step's sum adds it in fp32 at no extra cost.
    A_AT: tl.constexpr = "step" if HOW.route == "FP8" else A.scaled_at
    for k in tl.range(0, length, K, num_stages=HOW.stages):  # set here, stages prefetch the scales too
        if HOW.route == "DECODED":
            left = decoded_tile(a, aw, k, A, M, K, HOW.dtype)
            right = decoded_tile(b, bw, k, B, N, K, HOW.dtype)
        elif HOW.route == "FP8":
            left, right = stored_tile(a, aw, k, A, M, K), stored_tile(b, bw, k, B, N, K)
        if HOW.route == "BLOCK_SCALED":
            left, a_scales = _block_tile(a, aw, a_sources, k, A, M, K)
            right, b_scales = _block_tile(b, bw, b_sources, k, B, N, K)
            acc = _scaled_dot(left, a_scales, A, right, b_scales, B, acc)
        elif A_AT == "step" or B.scaled_at == "step":
            one = tl.full([1], 1.0, tl.float32)
            a_scales = sum_scales(a, aw, k, A, M) if A_AT == "step" else one
            b_scales = sum_scales(b, bw, k, B, N) if B.scaled_at == "step" else one
            if HOW.unit_scales:  # 127 is E8M0's 1
                a_ones, b_ones = tl.full([M, K // 32], 127, tl.uint8), tl.full([N, K // 32], 127, tl.uint8)
                sums = tl.dot_scaled(
                    left, a_ones, tl.constexpr(A.element), right.T, b_ones, tl.constexpr(B.element)
                )
            else:
                sums = tl.dot(left, right.T, input_precision=HOW.precision)
            if a_scales.shape[0] == 1 or b_scales.shape[0] == 1:
                acc += sums * (a_scales[:, None] * b_scales[None, :])
            else:
                acc += sums * a_scales[:, None] * b_scales[None, :]
        else:
            acc = tl.dot(left, right.T, acc, input_precision=HOW.precision)
            if HOW.drain:
                # Hopper reads decoded values from their registers while the MMA is in flight, and the
                # compiler lets the next step overwrite them. Any use of the sums makes it wait first.
                acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
    if A_AT == "end":
        acc *= sum_scales(a, aw, 0, A, M)[:, None]
    if B.scaled_at == "end":
        acc *= sum_scales(b, bw, 0, B, N)[None, :]
    if A.factors == 1:
        acc *= tl.load(a.factor + aw.group * a.factor_stride)
    elif A.factors == 2 and not A.crosswise:
        acc *= decode.channel_factors(a, aw.group, aw.outer, aw.outer_end, M)[:, None]
    if B.factors == 1:
        acc *= tl.load(b.factor + bw.group * b.factor_stride)
    elif B.factors == 2 and not B.crosswise:
        acc *= decode.channel_factors(b, bw.group, bw.outer, bw.outer_end, N)[None, :]
    return acc


@triton.jit
def _rows_tile(
    x, xw, w, ww, update, bias_ptr, bias_stride, out_ptr, X: tl.constexpr, W: tl.constexpr, HOW: tl.constexpr,
    RANK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    rows, columns = xw.outer + tl.arange(0, M)[:, None], ww.outer + tl.arange(0, N)[None, :]
    real_rows, real_channels = rows < xw.outer_end, columns < ww.outer_end
    channels = ww.group * ww.outer_end + columns
    if HOW.route == "DECODED":
        # Hopper takes only its left operand from registers, so decoded weights go on that side.
        acc = _contract(w, ww, x, xw, xw.k_end, W, X, HOW, N, M, K)
        if update is not None:
            acc = add_update(acc, update.b, channels.T, real_channels.T, update.u, rows.T, real_rows.T, RANK)
        acc = acc.T
    else:
        acc = _contract(x, xw, w, ww, xw.k_end, X, W, HOW, M, N, K)
        if update is not None:
            acc = add_update(acc, update.u, rows, real_rows, update.b, channels, real_channels, RANK)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + ww.group * bias_stride + columns, real_channels).to(tl.float32)
    inside = real_rows & real_channels
    out_ptrs = out_ptr + rows.to(tl.int64) * ww.outer_end + columns
    tl.store(out_ptrs, narrow(acc, out_ptr.dtype.element_ty), inside)


@triton.jit
def _scaled_gemm(
    x, w, update, bias_ptr, bias_stride, out_ptr, tiles_ptr, N: tl.constexpr, K: tl.constexpr,
    RANK: tl.constexpr, X: tl.constexpr, W: tl.constexpr, HOW: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = _TILE // T.m
    COLUMNS: tl.constexpr = (N + T.n - 1) // T.n
    part, column = tile_coordinates(tl.program_id(0), tl.num_programs(0) // COLUMNS, COLUMNS)
    tile = tiles_ptr + 4 * (part // PARTS)
    group, row = tl.load(tile).to(tl.int64), tl.load(tile + 1) + part % PARTS * T.m
    row_end = tl.load(tile + 2)
    xw, ww = Window(group, row, row_end, 0, K), Window(group, column * T.n, N, 0, K)
    height = tl.minimum(row_end - row, T.m)
    for level in tl.static_range(tl.constexpr(T.levels)):
        if (height <= T.m >> level) & (height > (T.m >> (level + 1) if level + 1 < T.levels else 0)):
            _rows_tile(
                x, xw, w, ww, update, bias_ptr, bias_stride, out_ptr, X, W, HOW, RANK, T.m >> level, T.n,
                min(T.k << level, _STEP),
            )  # fmt: skip


@triton.jit
def _window_of(group, channels, end, K: tl.constexpr):
    """Makes a window on any rows. Its start is a column: each row's number less its place in the tile."""
    return Window(group, (channels - tl.arange(0, channels.shape[0]))[:, None], end, 0, K)


@triton.jit
def _fused_gemm(
    x_boxes, x_packed, w_boxes, w_packed, x, tokens_ptr, w, update, tiles_ptr, io, N: tl.constexpr,
    K: tl.constexpr, RANK: tl.constexpr, EPILOGUE: tl.constexpr, ACT: tl.constexpr, PAIRED: tl.constexpr,
    BY_CHANNEL: tl.constexpr, X: tl.constexpr, W: tl.constexpr, HOW: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`_scaled_gemm` with a gather, any epilogue and packed scales, for scales that all multiply elements."""
    COLUMNS: tl.constexpr = (N + T.n - 1) // T.n
    m, n = tile_coordinates(tl.program_id(0), tl.num_programs(0) // COLUMNS, COLUMNS)
    tile = tiles_ptr + 4 * m
    group, first, end = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    rows = first + tl.arange(0, _TILE)
    sources = tl.minimum(rows, end - 1)  # past the group's end its last row repeats
    if tokens_ptr is not None:
        sources = tl.load(tokens_ptr + sources)
    channels, real = weight_channels(n, tl.arange(0, T.n), io.width, ACT, PAIRED, T.n)
    xw, ww = _window_of(group, sources, 0, K), _window_of(group, channels, N, K)
    channels, real = channels[None, :], real[None, :]
    if HOW.packed:
        stack = group.to(tl.int32)
        w_source = weight_source(w_boxes, (0, 0, 0), stack, n, channels, real, False)
        left = (x_boxes, (first,), 0, ()), x_packed, m
        right = w_source, w_packed, (stack * COLUMNS + n) * (T.n // _TILE)
        acc = _contract(x, xw, w, ww, K, X, W, HOW, _TILE, T.n, T.k, left, right)
    else:
        acc = _contract(x, xw, w, ww, K, X, W, HOW, _TILE, T.n, T.k)
    if BY_CHANNEL:
        acc *= tl.load(w.factor + group * w.factor_stride + channels * w.factor_channel_stride, real, 0.0)
    if update is not None:
        own = rows[:, None]
        acc = add_update(acc, update.u, own, own < end, update.b, group * N + channels, real, RANK)
    finish_tile(acc, group, rows, end, n, io, EPILOGUE, ACT, PAIRED)


@triton.jit
def _columns_window(bounds, group, outer, outer_end, C: tl.constexpr):
    """Returns a group's rows as a wgrad's window. A cast pads groups to whole tiles, so it needs no mask."""
    if C.mask_k:
        return Window(group, outer, outer_end, tl.load(bounds), tl.load(bounds + 1))
    else:
        return Window(group, outer, outer_end, tl.load(bounds + 2) * _TILE, tl.load(bounds + 3) * _TILE)


@triton.jit
def _scaled_wgrad(
    dy_boxes, dy_packed, x_boxes, x_packed, dy, x, out_ptr, groups_ptr, N: tl.constexpr, K: tl.constexpr,
    DY: tl.constexpr, X: tl.constexpr, HOW: tl.constexpr, T: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = (N + T.m - 1) // T.m
    COLUMNS: tl.constexpr = (K + T.n - 1) // T.n
    group = (tl.program_id(0) // (ROWS * COLUMNS)).to(tl.int64)
    row, column = tile_coordinates(tl.program_id(0) % (ROWS * COLUMNS), ROWS, COLUMNS)
    bounds = groups_ptr + 4 * group
    length = (tl.load(bounds + 3) - tl.load(bounds + 2)) * _TILE
    dyw = _columns_window(bounds, group, row * T.m, N, DY)
    xw = _columns_window(bounds, group, column * T.n, K, X)
    if HOW.packed:
        left = (dy_boxes, (row * T.m,), 0, ()), dy_packed, row * (T.m // _TILE)
        right = (x_boxes, (column * T.n,), 0, ()), x_packed, column * (T.n // _TILE)
        acc = _contract(dy, dyw, x, xw, length, DY, X, HOW, T.m, T.n, T.k, left, right)
    else:
        acc = _contract(dy, dyw, x, xw, length, DY, X, HOW, T.m, T.n, T.k)
    acc = tl.where(length > 0, acc, 0.0)  # whatever an empty group's scales hold
    rows, columns = row * T.m + tl.arange(0, T.m)[:, None], column * T.n + tl.arange(0, T.n)[None, :]
    store_or_add(out_ptr + (group * N + rows) * K + columns, acc, (rows < N) & (columns < K), ADDS)


class _Storage(NamedTuple):
    """Holds the properties of an operand that a kernel is specialised on."""

    format: Format | None  # None if the data is plain or decoded
    dtype: torch.dtype
    axis: int | None  # None for a plain tensor
    factors: int  # the axes of its global scale


def _storage(t: Tensor | Quantized) -> _Storage:
    if isinstance(t, Tensor):
        return _Storage(None, t.dtype, None, 0)
    factors = 0 if t.global_scale is None else t.global_scale.ndim
    return _Storage(None if t.scale is None else t.format, t.data.dtype, t.axis, factors)


@functools.cache
def _specialise(
    left: _Storage, right: _Storage, N: int, K: int, wgrad: bool, target: Target, words: bool, rounding: bool
) -> tuple[Coding, Coding, _Method, Tiling]:
    """Picks a kernel's constants. `words`: the weight is `in_words`. `rounding`: the result is bf16."""
    crosswise = not wgrad and right.axis != -1
    A = decode.coding(left.format, False, left.factors)
    B = decode.coding(right.format, crosswise, right.factors)
    how = route(left.format, None if crosswise else right.format, target.capability)
    plain = {kind.dtype for kind in (left, right) if kind.format is None}
    # Decoded values pass fp16's range, but TF32 holds both. The interpreter has no bf16 dot.
    wide = bool(plain - {torch.bfloat16}) or not target.capability
    precision = "ieee" if torch.float32 in plain else "tf32"
    blocks_of_fp8 = B.element == "e4m3" and B.scale_outer == B.scale_k == STEP
    if blocks_of_fp8 and words and rounding and plain == {torch.bfloat16} and not 0 < target.capability < 89:
        B = replace(B, scaled_at="tile", packing=2)  # scaled sums would need a second accumulator
    T = choose_tiles(how, A, B, wgrad, wide, target)
    dtype = tl.float32 if wide else tl.bfloat16
    units = how is Route.FP8 and scales_in_warps(target.capability)
    packed = how is Route.BLOCK_SCALED and target.descriptors and not target.warp_mma
    method = _Method(how.name, dtype, precision, T.stages, target.capability == 90, units, packed)
    if wgrad:
        A = replace(A, mask_outer=N % T.m != 0, mask_k=left.axis is None)
        B = replace(B, mask_outer=K % T.n != 0, mask_k=right.axis is None)
    else:
        A = replace(A, aligned=False, mask_k=K % max(STEP, T.k) != 0)
        words = words and how is Route.DECODED and not crosswise and B.packing == 2
        B = replace(B, mask_outer=N % T.n != 0, mask_k=A.mask_k, in_words=words)
    return A, B, method, T


def _boxes(t: Tensor, fits: bool, *box: int) -> object:
    """Returns a descriptor of a matrix of elements or, if TMA cannot read it, the matrix."""
    return described(t, *box) if fits and fits_tma(t) else t


def gemm(a: Operand, w: Operand, plan: Plan, epilogue: Epilogue, target: Target) -> Outputs:
    """The weight's blocks may lie along either axis. One [N, K] serves all groups."""
    x, weight, bias = a.values, w.values, epilogue.bias
    M, N, K = a.height, weight.shape[-2], x.shape[1] if isinstance(x, Tensor) else x.length
    words = isinstance(weight, Quantized) and decode.in_words(weight)
    rounding = epilogue.dtype == torch.bfloat16
    X, W, how, T = fixed = _specialise(_storage(x), _storage(weight), N, K, False, target, words, rounding)
    pointers = [decode.pointers(t, columns=False, has_fp8=target.capability >= 89) for t in (x, weight)]
    if W.scaled_at == "tile":
        pointers[1] = decode.in_pairs(pointers[1], W.crosswise)
    if a.tokens is not None or epilogue.activation is not None or how.packed:
        work = tile_work(a.data, M, N, plan, epilogue, min(T.n // 2, DERIVATIVE_COLUMNS))
        by_channel = W.factors == 2
        sources: tuple[object, ...] = (None,) * 4
        if how.packed:
            pairs, (rows, stack) = work.activation if work.paired else None, pointers
            same, box = X.packing == W.packing, replace(T, k=T.k // W.packing)  # or fp4 would need padding
            apart = pairs is not None and not pairs.interleaved
            boxes = weight_boxes(stack.data, apart, box, target) if same and stack.data.ndim == 3 else None
            sources = (
                _boxes(rows.data, same and a.tokens is None, T.m, box.k),
                block_scales.pack(rows, X, (1, len(plan.tiles) * T.m, K), (T.m, T.k), (plan.tiles, a.tokens)),
                boxes or stack.data,
                block_scales.pack(stack, W, (len(plan.groups), N, K), (T.n, T.k), pairs=pairs),
            )
        X, W = replace(X, mask_outer=False), replace(W, factors=0) if by_channel else W
        operands = *sources, pointers[0], a.tokens, pointers[1], epilogue.update, plan.tiles, work.io, N, K
        finishing = epilogue.rank, work.function, work.activation, work.paired, by_channel
        arguments, grid = (*operands, *finishing, X, W, how, T), (plan.tiles.shape[0] * cdiv(N, T.n),)
        launch(_fused_gemm, grid, a.data.device, *arguments, num_warps=_FUSED_WARPS, num_stages=T.stages)
        return work.outputs
    out = a.data.new_empty((M, N), dtype=epilogue.dtype)
    grid = (plan.tiles.shape[0] * (TILE_ROWS // T.m) * cdiv(N, T.n) if M else 0,)
    biases = (None, 0) if bias is None else (bias.contiguous(), N)
    args = *pointers, epilogue.update, *biases, out, plan.tiles, N, K, epilogue.rank, *fixed
    launch(_scaled_gemm, grid, out.device, *args, num_warps=T.warps, num_stages=T.stages)
    return Outputs(out)


def wgrad(dy: Operand, x: Operand, plan: Plan, dw: Tensor, adds: bool, target: Target) -> None:
    assert plan.alignment == TILE_ROWS
    (G, N, K), operands = dw.shape, (dy.values, x.values)
    fixed = _specialise(_storage(dy.values), _storage(x.values), N, K, True, target, False, False)
    DY, X, how, T = fixed
    pointers = [decode.pointers(t, columns=True, has_fp8=target.capability >= 89) for t in operands]
    sources: list[object] = [] if how.packed else [None] * 4
    if how.packed:
        for op, C, width, side in zip(pointers, (DY, X), (N, K), (T.m, T.n), strict=True):
            sources.append(_boxes(op.data.T, DY.packing == X.packing, side, T.k // C.packing))
            sources.append(block_scales.pack(op, C, (1, width, len(op.data) * C.packing), (side, T.k)))
    grid = (G * cdiv(N, T.m) * cdiv(K, T.n),)
    args = *sources, *pointers, dw, plan.groups, N, K, *fixed, adds
    launch(_scaled_wgrad, grid, dw.device, *args, num_warps=T.warps, num_stages=T.stages)
