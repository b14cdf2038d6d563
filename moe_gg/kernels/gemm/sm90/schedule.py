"""Decides which tile a persistent block does next. One role decides ahead, and tells the others by mailbox.

The loaders cannot decide: their reads would queue behind their gathers, and empty the ring at each tile.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_gg.kernels.gemm.sm90 import multicast
from moe_gg.kernels.gemm.sm90.multicast import TileCount
from moe_gg.kernels.gemm.sm90.pipeline import ROWS, VECTOR, barriers, by_thread, sync_threads, threads
from moe_gg.kernels.plan import TILE_ROWS, Plan, compact_place
from moe_gg.runtime.launch import cdiv

_SLOTS, _LEAD = gl.constexpr(4), gl.constexpr(2)  # jobs in the mailbox, and how far ahead they are posted
_TALLEST_BAND = gl.constexpr(22)
_HIDES_TICKET = gl.constexpr(512)  # a tile that contracts no more than this would wait for its ticket


class Schedule(NamedTuple):
    """In `gemm`, tiles follow the plan's rows and contract `length`. In `wgrad`, dw has `height` rows."""

    groups: Tensor
    tiles: Tensor
    num_groups: int
    column_tiles: int
    length: int | None
    height: int | None
    tokens: Tensor | None = None  # if an operand is gathered
    alignment: int | None = None  # the plan's, if a wgrad's operands are casts of columns


class Job(NamedTuple):
    group: gl.tensor  # negative after the last tile
    row: gl.tensor
    end: gl.tensor  # of the group's rows
    n: gl.tensor  # the tile's number across
    start: gl.tensor  # of the contraction
    stop: gl.tensor
    shared: gl.tensor  # whether the other block of a pair has the same group and n
    last_token: gl.tensor  # that a wgrad gathers
    data_stop: gl.tensor  # where `stop` lies in the data of a wgrad's casts


_FIELDS = gl.constexpr(len(Job._fields))


def gemm_schedule(plan: Plan, width: int, length: int, tokens: Tensor | None) -> tuple[Schedule, TileCount]:
    across = cdiv(width, 256)
    schedule = Schedule(plan.groups, plan.tiles, plan.groups.shape[0], across, length, None, tokens)
    return schedule, TileCount(plan.tiles.shape[0] * across, True)


def wgrad_schedule(
    plan: Plan, height: int, width: int, tokens: Tensor | None = None, alignment: int | None = None
) -> tuple[Schedule, TileCount]:
    """Both blocks of a pair must contract equally many rows, so no pair may straddle two groups."""
    G, down, across = plan.groups.shape[0], cdiv(height, TILE_ROWS), cdiv(width, 256)
    schedule = Schedule(plan.groups, plan.tiles, G, across, None, height, tokens, alignment)
    return schedule, TileCount(G * down * across, down * across % 2 == 0)


@gluon.jit
def _survey(schedule):
    """Returns the number of tiles, and the group to begin with: the longest, which must not come last."""
    if schedule.height is None:
        return gl.load(schedule.groups + 4 * schedule.num_groups - 1) * schedule.column_tiles, gl.to_tensor(0)
    else:
        best = threads().to(gl.int64) * 0
        for first in range(0, schedule.num_groups, best.shape[0]):
            g = gl.minimum(first + threads(), schedule.num_groups - 1)
            size = gl.load(schedule.groups + 4 * g + 1) - gl.load(schedule.groups + 4 * g)
            best = gl.maximum(best, size.to(gl.int64) << 32 | g)
        count = schedule.num_groups * gl.cdiv(schedule.height, ROWS) * schedule.column_tiles
        return gl.to_tensor(count), gl.max(best, 0).to(gl.int32)


@gluon.jit
def _in_bands(tile, row_tiles, column_tiles):
    """Walks a group in bands of about 16 row tiles, so that the tiles in flight form a square in L2.

    On an H100, pairing up the partly filled tiles gains 1% at 256 rows a group, and loses 1% on wide experts.
    """
    band = 2 * gl.cdiv(row_tiles, 2 * gl.cdiv(row_tiles, _TALLEST_BAND))
    first = tile // (band * column_tiles) * band
    height, within = gl.minimum(row_tiles - first, band), tile - first * column_tiles
    return (first + within % height) * ROWS, within // height


@gluon.jit
def _locate(schedule, tile, first_group):
    """Returns a job's first six fields. A wgrad of casts contracts its group's whole row tiles."""
    across = schedule.column_tiles
    if schedule.height is None:
        group = gl.load(schedule.tiles + 4 * (tile // across))
        bounds = schedule.groups + 4 * group
        first = gl.load(bounds + 2)
        row, n = _in_bands(tile - first * across, gl.load(bounds + 3) - first, across)
        return group, gl.load(bounds) + row, gl.load(bounds + 1), n, 0, schedule.length
    else:
        down = gl.cdiv(schedule.height, ROWS)
        group = (first_group + tile // (down * across)) % schedule.num_groups
        row, n = _in_bands(tile % (down * across), down, across)
        PADDED: gl.constexpr = schedule.alignment is not None
        bounds, unit = schedule.groups + 4 * group + 2 * PADDED, ROWS if PADDED else 1
        return group, row, schedule.height, n, gl.load(bounds) * unit, gl.load(bounds + 1) * unit


@gluon.jit
def _draw(schedule, link, draws):
    """Draws a ticket for a block's (or pair's) next tile, from a counter in a spare field of the plan.

    Tickets even the load: tiles differ in cost, and a block whose SM another kernel holds starts last.
    """
    zeros = 0 * threads()
    draws &= (threads() == 0) & (gl.program_id(0) % 2 == 0 if len(link) else True)
    return draws, gl.atomic_add(schedule.tiles + 3 + zeros, zeros + 1, draws, sem="relaxed")


@gluon.jit
def _redeem(schedule, link, ticket, count, turn):
    """Returns the tile that a ticket stands for. The last ticket resets the counter."""
    if len(link):
        ticket = 2 * (ticket + multicast.collect(link, turn)) + gl.program_id(0) % 2
    gl.store(schedule.tiles + 3, 0, ticket == count - 1)
    return gl.num_programs(0) + ticket


@gluon.jit
def mailbox(READERS: gl.constexpr, GATHERED: gl.constexpr):
    """Allocates shared memory for the jobs, their barriers, and the first tokens that each job gathers."""
    jobs = gl.allocate_shared_memory(gl.int32, [_SLOTS * _FIELDS, 1], VECTOR)
    tokens = gl.allocate_shared_memory(gl.int32, [2 * _SLOTS, ROWS if GATHERED else 1], VECTOR)
    return jobs, barriers(_SLOTS, 1), barriers(_SLOTS, READERS), tokens


@gluon.jit
def first_tokens(mail, turn):
    """Returns a job's first tokens. They have twice the slots, to outlast the loader's work on the job."""
    return mail[3].index(turn % (2 * _SLOTS))


@gluon.jit
def _write_job(schedule, mail, link, tile, turn, count, first_group):
    group, row, end, n, start, stop = _locate(schedule, gl.minimum(tile, count - 1), first_group)
    shared, last_token, data_stop = 1, 0, 0
    if len(link) > 0:  # one tile too many is the last one again, with no rows
        other = _locate(schedule, gl.minimum(tile ^ 1, count - 1), first_group)
        shared, row = ((other[0] == group) & (other[3] == n)).to(gl.int32), gl.where(tile < count, row, end)
    if schedule.alignment is not None:
        bounds, compact = schedule.groups + 4 * group, schedule.alignment < ROWS
        place, length = compact_place(group, gl.load(bounds), gl.load(bounds + 1))
        stop, data_stop = gl.where(compact, start + length, stop), gl.where(compact, place + length, stop)
    if schedule.tokens is not None:
        first, limit = (row, end) if schedule.height is None else (start, stop)
        if schedule.height is not None:
            last_token = gl.load(schedule.tokens + stop - 1, stop > start, 0)
        rows = first + gl.arange(0, ROWS, by_thread(gl.num_warps()))
        first_tokens(mail, turn).store(gl.load(schedule.tokens + rows, rows < limit, last_token))
    _write(mail, turn, (group, row, end, n, start, stop, shared, last_token, data_stop))


@gluon.jit
def _write(mail, turn, fields):
    for i in gl.static_range(len(fields)):
        value = gl.full([1], fields[i], gl.int32, by_thread(gl.num_warps()))
        mail[0].index(turn % _SLOTS * _FIELDS + i).store(value)


@gluon.jit
def receive(mail, turn):
    jobs, posted, read, _ = mail
    mbarrier.wait(posted.index(turn % _SLOTS), turn // _SLOTS & 1)
    fields = ()
    for i in gl.static_range(_FIELDS):
        fields += (gl.max(jobs.index(turn % _SLOTS * _FIELDS + i).load(by_thread(gl.num_warps())), 0),)
    sync_threads()
    mbarrier.arrive(read.index(turn % _SLOTS))
    return Job(*fields)


@gluon.jit
def follow(mail, pair, WORK: gl.constexpr, arguments):
    """Call `state = WORK(job, state, *arguments)` for each of this block's jobs."""
    multicast.meet(pair)
    turn, state = 0, 0
    job = receive(mail, turn)
    while job.group >= 0:
        state = WORK(job, state, *arguments)
        turn += 1
        job = receive(mail, turn)


@gluon.jit
def run_scheduler(schedule, mail, pair, WORK: gl.constexpr, arguments):
    """Does `follow` in the role that also posts the jobs. The blocks of a pair take neighbouring tiles."""
    link = multicast.meet(pair)
    count, first_group = _survey(schedule)
    tile, turn, state, group = gl.program_id(0), 0, 0, 0
    many = count > (_LEAD + 2) * gl.num_programs(0)  # that many tiles are claimed before any is done
    if schedule.height is None:
        many &= schedule.length > _HIDES_TICKET
    while group >= 0:
        wanted = (tile & -2 if len(link) else tile) < count
        drew, tickets = _draw(schedule, link, wanted & many)  # it arrives while the job is looked up
        mbarrier.wait(mail[2].index(turn % _SLOTS), turn // _SLOTS & 1 ^ 1)
        if wanted:
            _write_job(schedule, mail, link, tile, turn, count, first_group)
        else:
            _write(mail, turn, (-1,))
        sync_threads()
        mbarrier.arrive(mail[1].index(turn % _SLOTS))
        ticket = gl.max(gl.where(drew, tickets, 0), 0)
        if len(link) > 0 and wanted & many:
            multicast.post(link, turn, ticket)
        if turn >= _LEAD:
            job = receive(mail, turn - _LEAD)
            group = job.group
            if group >= 0:
                state = WORK(job, state, *arguments)
        if wanted:
            tile = _redeem(schedule, link, ticket, count, turn) if many else tile + gl.num_programs(0)
        turn += 1
