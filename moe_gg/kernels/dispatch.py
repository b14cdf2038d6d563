"""Fills the dispatch buffer of expert parallelism: P ranks, L experts on each.

Each row holds the bytes of a token, its K weights and its K ids, so one collective carries them all.
"""

import torch
from torch import Tensor

from moe_gg.kernels.plan import Plan
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two

_LINE_BYTES, _FIELD_BYTES = 128, 16  # the GEMMs gather from the buffer, so each row starts a cache line
_SLOTS, _TILE = 128, (8, 256)
_ROWS, _COLUMNS = map(tl.constexpr, _TILE)


@triton.jit
def _owners(ids_ptr, slots, mask, L, P):
    ids = tl.load(ids_ptr + slots, mask, -1)
    return tl.where((ids >= 0) & (ids < L * P), ids.to(tl.int32) // L, -1)


@triton.jit(do_not_specialize=["R", "L", "P"])
def _address(
    ids_ptr, ranks_ptr, counts_ptr, R, L, P, K: tl.constexpr, BINS: tl.constexpr, SLOTS: tl.constexpr
):
    slots = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    owners = _owners(ids_ptr, slots, slots < R, L, P)
    first = owners >= 0
    for back in tl.static_range(1, K):
        first &= owners != _owners(ids_ptr, slots - back, (slots < R) & (slots % K >= back), L, P)
    tl.store(ranks_ptr + slots, tl.where(first, owners, -1), slots < R)
    tokens = tl.histogram(tl.maximum(owners, 0), BINS, first)
    rows = tl.histogram(tl.maximum(owners, 0), BINS, owners >= 0)
    tl.atomic_add(counts_ptr + 2 * tl.arange(0, BINS), tokens, tokens > 0, sem="relaxed")
    tl.atomic_add(counts_ptr + 2 * tl.arange(0, BINS) + 1, rows, rows > 0, sem="relaxed")


def address(ids_TK: Tensor, L: int, P: int) -> tuple[Tensor, Tensor]:
    """Returns each slot's rank, or -1 if it has none or an earlier slot takes the token there already.

    The second result, int32 [P, 2], counts each rank's tokens, and their slots that name its experts.
    """
    ids, R = ids_TK.contiguous(), ids_TK.numel()
    ranks_TK, counts_P2 = ids.new_empty(ids.shape, dtype=torch.int32), ids.new_zeros(P, 2, dtype=torch.int32)
    sizes = R, L, P, ids.shape[1], max(32, power_of_two(P)), _SLOTS
    launch(_address, (cdiv(R, _SLOTS),), ids.device, ids, ranks_TK, counts_P2, *sizes)
    return ranks_TK, counts_P2


def address_torch(ids_TK: Tensor, L: int, P: int) -> tuple[Tensor, Tensor]:
    owned_PTK = ids_TK // L == torch.arange(P, device=ids_TK.device)[:, None, None]
    first_PTK = owned_PTK & (owned_PTK.cumsum(2) == 1)
    counts_P2 = torch.stack([first_PTK.sum((1, 2)), owned_PTK.sum((1, 2))], 1)
    return torch.where(first_PTK.any(0), ids_TK // L, -1).int(), counts_P2.int()


def _spans(x_TD: Tensor, p_TK: Tensor) -> list[int]:
    """Returns the sizes in bytes of a row's token, weights and ids, each followed by its padding's."""
    x, p, ids = x_TD.shape[1] * x_TD.itemsize, p_TK.shape[1] * p_TK.itemsize, p_TK.shape[1] * 4
    spans = [x, -x % _FIELD_BYTES, p, -p % _FIELD_BYTES, ids]
    return [*spans, -sum(spans) % _LINE_BYTES]


def fields(buffer: Tensor, x_TD: Tensor, p_TK: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views a dispatch buffer as tokens, weights and int32 ids. x and p give the widths and dtypes."""
    x, p, ids = buffer.split_with_sizes(_spans(x_TD, p_TK), 1)[::2]
    return x.view(x_TD.dtype), p.view(p_TK.dtype), ids.view(torch.int32)


def _empty(x_TD: Tensor, p_TK: Tensor, plan: Plan) -> Tensor:
    assert plan.tokens is not None
    return x_TD.new_empty(plan.tokens.shape[0], sum(_spans(x_TD, p_TK)), dtype=torch.uint8)


@triton.jit(do_not_specialize=["L", "P"])
def _pack(sources, targets, strides, slots_ptr, groups_ptr, D, L, P, K: tl.constexpr, SLOTS: tl.constexpr):
    x_ptr, p_ptr, ids_ptr = sources
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    live = rows < tl.load(groups_ptr + 4 * P - 3)
    slots = tl.load(slots_ptr + rows, live, 0)
    tokens = (slots // K).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    mask = live & (columns < D)
    tl.store(targets[0] + rows * strides[0] + columns, tl.load(x_ptr + tokens * D + columns, mask), mask)
    if tl.program_id(1) == 0:
        k = tl.arange(0, SLOTS)[None, :]
        real = live & (k < K)
        tl.store(targets[1] + rows * strides[1] + k, tl.load(p_ptr + tokens * K + k, real), real)
        ids = tl.load(ids_ptr + tokens * K + k, real, -1) - _owners(ids_ptr, slots, live, L, P) * L
        ids = tl.where((ids >= 0) & (ids < L), ids, -1).to(tl.int32)
        tl.store(targets[2] + rows * strides[2] + k, ids, real)


def pack(x_TD: Tensor, p_TK: Tensor, ids_TK: Tensor, plan: Plan, L: int) -> Tensor:
    """Fills a buffer by a plan of `address`'s ranks. Ids become local to the receiving rank, or -1."""
    buffer, D, K, P = _empty(x_TD, p_TK, plan), x_TD.shape[1], ids_TK.shape[1], plan.groups.shape[0]
    sources, targets = tuple(t.contiguous() for t in (x_TD, p_TK, ids_TK)), fields(buffer, x_TD, p_TK)
    places = sources, targets, tuple(t.stride(0) for t in targets), plan.slots, plan.groups
    grid = cdiv(buffer.shape[0], _TILE[0]), cdiv(D, _TILE[1])
    launch(_pack, grid, buffer.device, *places, D, L, P, K, power_of_two(K))
    return buffer


def pack_torch(x_TD: Tensor, p_TK: Tensor, ids_TK: Tensor, plan: Plan, L: int) -> Tensor:
    buffer = _empty(x_TD, p_TK, plan)
    ids = ids_TK[plan.tokens] - ids_TK.flatten()[plan.slots][:, None] // L * L
    contents = x_TD[plan.tokens], p_TK[plan.tokens], ids.where((ids >= 0) & (ids < L), -1)
    for field, content in zip(fields(buffer, x_TD, p_TK), contents, strict=True):
        field.copy_(content)
    return buffer
