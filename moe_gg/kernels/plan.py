"""Where each group's rows are, and the list of row tiles. Built and read on the device only."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg import formats
from moe_gg.kernels.language import ASSERTING, require
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, launch_if, power_of_two
from moe_gg.runtime.target import Target
from moe_gg.runtime.torch_private import assert_async

TILE_ROWS = formats.GROUP_ALIGNMENT
COMPACT_ROWS = 16  # a TMA load starts on 16 bytes
_TILE, _COMPACT = tl.constexpr(TILE_ROWS), tl.constexpr(COMPACT_ROWS)
_CHUNK = 128  # slots ranked at a time, each against all the others
_MOST_SPANS = 256  # every program of the sort reads every other's counts
BAD_ENDS = "moe_gg: sizes must not be negative, ends must not decrease, and neither may pass the last row"
BAD_COUNTS = "moe_gg: valid_rows must be counts from 0 to the rows of a group"
_BAD_ENDS, _BAD_COUNTS = tl.constexpr(BAD_ENDS), tl.constexpr(BAD_COUNTS)


class Plan(NamedTuple):
    """Rows sorted by group, with no padding. Rows from `ends[-1]` on belong to no group. All int32.

    A slot is a place in the flattened [T, K] expert ids. Only a routed plan has `tokens`, `slots` and `rows`.
    """

    groups: Tensor  # [G, 4]: first row, end row, first tile, end tile
    tiles: Tensor  # [max_tiles, 4]: group, first row, the group's end row, spare; 0 if unused
    tokens: Tensor | None = None  # [M]: the token of each row
    slots: Tensor | None = None  # [M]: the slot of each row
    rows: Any = None  # [T * K]: the row of each slot, or -1 if it is skipped
    alignment: int = TILE_ROWS  # what a cast of columns pads each group's data to; or COMPACT_ROWS

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:-1]

    @property
    def ends(self) -> Tensor:
        return self.groups[:, 1]

    @property
    def end_tiles(self) -> Tensor:
        return self.groups[:, 3]


def max_tiles(num_rows: int, num_groups: int) -> int:
    return num_rows // TILE_ROWS + num_groups  # a group ends in at most one partial tile


@triton.jit
def compact_place(group, row, end):
    """Returns where a row lies in a compact cast of columns, and the padded count of rows up to `end`.

    Each group starts one unit further on than its rows alone need, which leaves room for the padding.
    """
    return (row // _COMPACT + group) * _COMPACT, (end - row + _COMPACT - 1) // _COMPACT * _COMPACT


@triton.jit
def _write_schedule(groups_ptr, tiles_ptr, starts, ends, G, num_tiles, BINS: tl.constexpr):
    """Writes a plan's groups and tiles, which the programs share out. Past group G, starts equal ends."""
    STEP: tl.constexpr = (4096 + BINS - 1) // BINS
    g = tl.arange(0, BINS)
    counts = (ends - starts + _TILE - 1) // _TILE
    end_tiles = tl.cumsum(counts, 0)
    first_tiles = end_tiles - counts
    mine = (g < G) & (tl.program_id(0) == 0)
    tl.store(groups_ptr + 4 * g, starts, mine)
    tl.store(groups_ptr + 4 * g + 1, ends, mine)
    tl.store(groups_ptr + 4 * g + 2, first_tiles, mine)
    tl.store(groups_ptr + 4 * g + 3, end_tiles, mine)
    for first in range(tl.program_id(0) * STEP, num_tiles, tl.num_programs(0) * STEP):
        t = first + tl.arange(0, STEP)
        owns = (first_tiles[None, :] <= t[:, None]) & (t[:, None] < end_tiles[None, :])
        row = (starts - first_tiles * _TILE)[None, :] + t[:, None] * _TILE
        tl.store(tiles_ptr + 4 * t, tl.sum(tl.where(owns, g[None, :], 0), 1), t < num_tiles)
        tl.store(tiles_ptr + 4 * t + 1, tl.sum(tl.where(owns, row, 0), 1), t < num_tiles)
        tl.store(tiles_ptr + 4 * t + 2, tl.sum(tl.where(owns, ends[None, :], 0), 1), t < num_tiles)
        tl.store(tiles_ptr + 4 * t + 3, 0, t < num_tiles)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["G", "M", "num_tiles"])
def _plan_groups(
    bounds_ptr, stride, groups_ptr, tiles_ptr, G, M, num_tiles, BINS: tl.constexpr, LAYOUT: tl.constexpr
):
    """Plans from clamped bounds, so kernels that run before the host sees the assertion stay in bounds."""
    g = tl.arange(0, BINS)
    given = tl.load(bounds_ptr + g.to(tl.int64) * stride, g < G, 0)
    if LAYOUT == "tiled":
        given *= _TILE
    ends = tl.minimum(tl.maximum(given, 0), M).to(tl.int32)
    if LAYOUT != "padded":
        ends = tl.associative_scan(ends, 0, _larger)
    changed = tl.sum(((ends != given) & (g < G)).to(tl.int32))
    if LAYOUT == "merged":
        ends, G = tl.zeros_like(ends) + tl.max(ends), 1
    if LAYOUT == "padded":
        starts = tl.minimum(g, G - 1) * M
        ends += starts
    else:
        starts = tl.where(g > 0, tl.gather(ends, tl.maximum(g - 1, 0), 0), 0)
    _write_schedule(groups_ptr, tiles_ptr, starts, ends, G, num_tiles, BINS)
    require((changed == 0) | (tl.program_id(0) > 0), _BAD_COUNTS if LAYOUT == "padded" else _BAD_ENDS)


def _lengths(num_groups: int, num_rows: int, num_slots: int | None) -> list[int]:
    routes = [] if num_slots is None else [num_rows, num_rows, num_slots]
    return [4 * num_groups, 4 * max_tiles(num_rows, num_groups), *routes]


def new_buffer(like: Tensor, num_groups: int, num_rows: int, num_slots: int | None) -> Tensor:
    """Allocates a plan. The kernels keep it in one tensor, cheaper to allocate and save than five."""
    size = sum([cdiv(n, 4) * 4 for n in _lengths(num_groups, num_rows, num_slots)])
    return like.new_empty(size, dtype=torch.int32)


def _from_buffer(buffer: Tensor, num_groups: int, num_rows: int, num_slots: int | None) -> Plan:
    lengths = _lengths(num_groups, num_rows, num_slots)
    parts = buffer.split([cdiv(n, 4) * 4 for n in lengths])  # each starts on 16 bytes
    groups, tiles, *routes = (part[:n] for part, n in zip(parts, lengths, strict=True))
    return Plan(groups.view(-1, 4), tiles.view(-1, 4), *routes)


def save_plan(plan: Plan, target: Target) -> list[Any]:
    """Returns the tensors to save for backward: the kernels' one buffer, or the fallbacks' five."""
    if not target.kernels:
        return [*plan.tensors]
    return [plan.groups.as_strided([plan.groups.untyped_storage().nbytes() // 4], [1])]


def restore_plan(saved: Sequence[Any], num_groups: int, num_rows: int, p_TK: Tensor | None) -> Plan:
    if len(saved) > 1:
        return Plan(*saved)
    return _from_buffer(saved[0], num_groups, num_rows, None if p_TK is None else p_TK.numel())


def _empty(like: Tensor, num_groups: int, num_rows: int, num_slots: int | None = None) -> Plan:
    if num_rows >= 2**30:
        raise ValueError(f"a call takes fewer than 2**30 rows; got {num_rows}")
    return _from_buffer(new_buffer(like, num_groups, num_rows, num_slots), num_groups, num_rows, num_slots)


def _plan_bounds(bounds: Tensor, limit: int, num_rows: int, layout: str) -> Plan:
    G = bounds.shape[0]
    groups, tiles = _empty(bounds, 1 if layout == "merged" else G, num_rows)[:2]
    args = bounds, bounds.stride(0), groups, tiles, G, limit, tiles.shape[0]
    grid, bins = (min(cdiv(tiles.shape[0], 32), 128),), max(32, power_of_two(G))
    launch(_plan_groups, grid, bounds.device, *args, BINS=bins, LAYOUT=layout, **ASSERTING)
    return Plan(groups, tiles)


def plan_groups(ends: Tensor, num_rows: int, merged: bool = False) -> Plan:
    """Plans rows that are already sorted by group; if `merged`, as one group of them all.

    Ends that decrease or pass `num_rows` fail an assertion on the device.
    """
    return _plan_bounds(ends, num_rows, num_rows, "merged" if merged else "packed")


def plan_padded(valid_rows: Tensor, rows_per_group: int) -> Plan:
    """Plans groups that start every `rows_per_group` rows. Only the GEMM kernels can skip the gaps."""
    return _plan_bounds(valid_rows, rows_per_group, rows_per_group * len(valid_rows), "padded")


def plan_tiled(plan: Plan, num_rows: int) -> Plan:
    """Plans the same groups, with each one's rows padded to whole tiles."""
    return _plan_bounds(plan.end_tiles, num_rows, num_rows, "tiled")


def plan_tiled_torch(plan: Plan, num_rows: int) -> Plan:
    return plan_groups_torch(plan.end_tiles * TILE_ROWS, num_rows)


def plan_groups_torch(ends: Tensor, num_rows: int, merged: bool = False) -> Plan:
    clamped = ends.clamp(0, num_rows).long().cummax(0).values
    assert_async((clamped == ends).all(), BAD_ENDS)
    return _schedule_torch(clamped[-1:] if merged else clamped, num_rows)


def _schedule_torch(ends: Tensor, num_rows: int) -> Plan:
    starts = F.pad(ends, (1, 0))[:-1]
    counts = (ends - starts + TILE_ROWS - 1) // TILE_ROWS
    end_tiles = counts.cumsum(0)
    first_tiles = end_tiles - counts
    t = torch.arange(max_tiles(num_rows, ends.shape[0]), device=ends.device)
    g = torch.searchsorted(end_tiles, t, right=True).clamp(max=ends.shape[0] - 1)
    tiles = torch.stack([g, starts[g] + (t - first_tiles[g]) * TILE_ROWS, ends[g], torch.zeros_like(g)], 1)
    groups = torch.stack([starts, ends, first_tiles, end_tiles], 1)
    return Plan(groups.int(), torch.where(t[:, None] < end_tiles[-1], tiles, 0).int())


@triton.jit
def _load_ids(ids_ptr, slot, R, E):
    ids = tl.load(ids_ptr + slot, slot < R, -1)
    routed = (ids >= 0) & (ids < E)
    return tl.where(routed, ids, 0).to(tl.int32), routed


@triton.jit
def _span_counts(ids_ptr, R, E, span, BINS: tl.constexpr, CHUNK: tl.constexpr):
    counts = tl.zeros([BINS], tl.int32)
    for first in range(tl.program_id(0) * span, (tl.program_id(0) + 1) * span, CHUNK):
        ids, routed = _load_ids(ids_ptr, first + tl.arange(0, CHUNK), R, E)
        counts += tl.histogram(ids, BINS, routed)
    return counts


@triton.jit(do_not_specialize=["R", "E", "span"])
def _count_routes(ids_ptr, counts_ptr, R, E, span, BINS: tl.constexpr, CHUNK: tl.constexpr):
    counts = _span_counts(ids_ptr, R, E, span, BINS, CHUNK)
    tl.store(counts_ptr + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["R", "M", "E", "K", "span", "num_tiles"])
def _place_routes(
    ids_ptr, counts_ptr, groups_ptr, tiles_ptr, tokens_ptr, slots_ptr, rows_ptr, R, M, E, K, span, num_tiles,
    BINS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    STEP: tl.constexpr = (8192 + BINS - 1) // BINS
    sizes, earlier = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    if tl.num_programs(0) == 1:  # saves a launch when decoding
        sizes = _span_counts(ids_ptr, R, E, span, BINS, CHUNK)
    else:
        for first in range(0, tl.num_programs(0), STEP):
            other = first + tl.arange(0, STEP)[:, None]
            at = other * BINS + tl.arange(0, BINS)[None, :]
            counts = tl.load(counts_ptr + at, other < tl.num_programs(0), 0)
            sizes += tl.sum(counts, 0)
            earlier += tl.sum(tl.where(other < tl.program_id(0), counts, 0), 0)
    ends = tl.cumsum(sizes, 0)
    kept_starts, kept_ends = tl.minimum(ends - sizes, M), tl.minimum(ends, M)
    _write_schedule(groups_ptr, tiles_ptr, kept_starts, kept_ends, E, num_tiles, BINS)

    next_rows = ends - sizes + earlier
    i = tl.arange(0, CHUNK)
    for first in range(tl.program_id(0) * span, (tl.program_id(0) + 1) * span, CHUNK):
        slot = first + i
        ids, routed = _load_ids(ids_ptr, slot, R, E)
        ahead = (tl.where(routed, ids, -1)[:, None] == ids[None, :]) & (i[:, None] < i[None, :])
        row = tl.gather(next_rows, ids, 0) + tl.sum(ahead.to(tl.int32), 0)
        next_rows += tl.histogram(ids, BINS, routed)
        routed &= row < M
        tl.store(rows_ptr + slot, tl.where(routed, row, -1), slot < R)
        tl.store(slots_ptr + row, slot, routed)
        tl.store(tokens_ptr + row, slot // K, routed)


def plan_routes(ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Plan:
    """Sorts the slots by expert into `num_rows` rows, by a stable counting sort. Bad ids get no row."""
    ids, R, device = ids_TK.contiguous(), ids_TK.numel(), ids_TK.device
    num_rows = R if num_rows is None else num_rows
    plan = _empty(ids, num_experts, num_rows, R)
    span = _CHUNK * max(1, cdiv(R, _CHUNK * _MOST_SPANS))
    grid, bins = (max(1, cdiv(R, span)),), max(32, power_of_two(num_experts))
    counts = plan.groups.new_empty(grid[0], bins)
    launch_if(R > span, _count_routes, grid, device, ids, counts, R, num_experts, span, bins, _CHUNK)
    sizes = R, num_rows, num_experts, ids.shape[1], span, plan.tiles.shape[0]
    launch(_place_routes, grid, device, ids, counts, *plan.tensors, *sizes, bins, _CHUNK)
    return plan


def plan_routes_torch(ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Plan:
    ids, num_rows = ids_TK.flatten(), ids_TK.numel() if num_rows is None else num_rows
    routed = (ids >= 0) & (ids < num_experts)
    ordered, slots = torch.where(routed, ids, num_experts).int().sort(stable=True)
    experts = torch.arange(num_experts, device=ids.device, dtype=torch.int32)
    ends = torch.searchsorted(ordered, experts, right=True).clamp(max=num_rows)
    groups, tiles = _schedule_torch(ends, num_rows)[:2]
    rows = torch.empty_like(slots).scatter(0, slots, torch.arange(ids.shape[0], device=ids.device))
    rows, slots = torch.where(routed & (rows < num_rows), rows, -1).int(), slots[:num_rows].int()
    return Plan(groups, tiles, slots // ids_TK.shape[1], slots, rows)


def make_plan(index: Tensor, num_groups: int, num_rows: int, target: Target) -> Plan:
    """Plans from expert ids [T, K], or from groups' ends. Groups that share a single weight are merged."""
    if index.ndim == 2:
        return target.pick(plan_routes, plan_routes_torch)(index, num_groups, num_rows)
    return target.pick(plan_groups, plan_groups_torch)(index, num_rows, num_groups < index.shape[0])


def row_groups(plan: Plan, num_rows: int) -> tuple[Tensor, Tensor]:
    """Returns each row's group (the last for rows that have none), and whether it has one."""
    return formats.row_groups(plan.groups[:, 1], num_rows)


def pad_to_tiles(x: Tensor, plan: Plan) -> Tensor:
    """Lays x out as a cast of columns, for the fallbacks: each group is zero-padded to whole tiles."""
    source = plan.tiles[:, 1:2] + torch.arange(TILE_ROWS, device=x.device)
    source = torch.where(source < plan.tiles[:, 2:3], source, x.shape[0])  # padding reads an added row
    return F.pad(x, (0, 0, 0, 1))[source.flatten()]
