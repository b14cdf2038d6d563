"""Which tile a persistent block does next. The loaders decide, and tell the other warps through a mailbox.

A job is a tile's group, first row, end of the group's rows, column tile, and its contraction's two ends.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_gg.kernels.hopper.pipeline import ROWS, barriers, sync_threads
from moe_gg.kernels.main_loops import tile_coordinates
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.kernels.runtime import cdiv

_SLOTS = gl.constexpr(4)
_FIELDS = gl.constexpr(6)


class Schedule(NamedTuple):
    """Tiles follow the plan's rows, with contractions of one `length`; or each group has `height` rows."""

    groups: Tensor
    tiles: Tensor
    num_groups: int
    column_tiles: int
    length: int | None
    height: int | None


def rows_schedule(plan: Plan, width: int, length: int) -> tuple[Schedule, int]:
    """The schedule, and the most tiles that it can have."""
    across = cdiv(width, 256)
    return Schedule(plan.groups, plan.tiles, plan.groups.shape[0], across, length, None), plan.tiles.shape[
        0
    ] * across


def contraction_schedule(plan: Plan, height: int, width: int) -> tuple[Schedule, int]:
    G, across = plan.groups.shape[0], cdiv(width, 256)
    return Schedule(plan.groups, plan.tiles, G, across, None, height), G * cdiv(height, TILE_ROWS) * across


@gluon.constexpr_function
def _by_thread(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def _threads():
    return gl.arange(0, 32 * gl.num_warps(), _by_thread(gl.num_warps()))


@gluon.jit
def survey(schedule):
    """The number of tiles, and the group to begin with: the longest, which must not be left for last."""
    if schedule.height is None:
        return gl.load(schedule.groups + 4 * schedule.num_groups - 1) * schedule.column_tiles, gl.to_tensor(0)
    else:
        best = _threads().to(gl.int64) * 0
        for first in range(0, schedule.num_groups, best.shape[0]):
            g = gl.minimum(first + _threads(), schedule.num_groups - 1)
            size = gl.load(schedule.groups + 4 * g + 1) - gl.load(schedule.groups + 4 * g)
            best = gl.maximum(best, size.to(gl.int64) << 32 | g)
        count = schedule.num_groups * gl.cdiv(schedule.height, ROWS) * schedule.column_tiles
        return gl.to_tensor(count), gl.max(best, 0).to(gl.int32)


@gluon.jit
def locate(schedule, tile, count, first_group, PADDED: gl.constexpr):
    """With PADDED, a group's contraction runs over its whole row tiles."""
    if schedule.height is None:
        m, n = tile_coordinates(tile, count // schedule.column_tiles, schedule.column_tiles)
        entry = schedule.tiles + 4 * m
        return (
            gl.load(entry),
            gl.load(entry + 1),
            gl.load(entry + 2),
            n,
            gl.to_tensor(0),
            gl.to_tensor(schedule.length),
        )
    else:
        row_tiles = gl.cdiv(schedule.height, ROWS)
        group = (first_group + tile // (row_tiles * schedule.column_tiles)) % schedule.num_groups
        m, n = tile_coordinates(tile % (row_tiles * schedule.column_tiles), row_tiles, schedule.column_tiles)
        bounds, unit = schedule.groups + 4 * group + 2 * PADDED, ROWS if PADDED else 1
        return (
            group,
            m * ROWS,
            gl.to_tensor(schedule.height),
            n,
            gl.load(bounds) * unit,
            gl.load(bounds + 1) * unit,
        )


@gluon.jit
def draw(schedule):
    """Ask for the tile after this one. Ragged contractions differ in cost, so blocks draw tickets."""
    if schedule.height is None:
        return gl.to_tensor(0)
    else:
        zeros = 0 * _threads()
        return gl.atomic_add(schedule.tiles + 3 + zeros, zeros + 1, _threads() == 0, sem="relaxed")


@gluon.jit
def next_tile(schedule, tile, count, ticket):
    """The counter is a spare field of the plan. Each tile draws once, and the last draw resets it."""
    if schedule.height is None:
        return tile + gl.num_programs(0)
    else:
        drawn = gl.max(gl.where(_threads() == 0, ticket, 0), 0)
        gl.store(schedule.tiles + 3, 0, drawn == count - 1)
        return gl.num_programs(0) + drawn


@gluon.jit
def mailbox(READERS: gl.constexpr):
    jobs = gl.allocate_shared_memory(gl.int32, [_SLOTS * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return jobs, barriers(_SLOTS, 1), barriers(_SLOTS, READERS)


@gluon.jit
def post(mail, turn, job):
    """A job whose group is negative is the last."""
    jobs, posted, read = mail
    mbarrier.wait(read.index(turn % _SLOTS), (turn // _SLOTS & 1) ^ 1)
    for i in gl.static_range(len(job)):
        jobs.index(turn % _SLOTS * _FIELDS + i).store(
            gl.full([1], job[i], gl.int32, _by_thread(gl.num_warps()))
        )
    sync_threads()
    mbarrier.arrive(posted.index(turn % _SLOTS))


@gluon.jit
def receive(mail, turn):
    jobs, posted, read = mail
    mbarrier.wait(posted.index(turn % _SLOTS), turn // _SLOTS & 1)
    job = ()
    for i in gl.static_range(_FIELDS):
        job = job + (gl.max(jobs.index(turn % _SLOTS * _FIELDS + i).load(_by_thread(gl.num_warps())), 0),)
    sync_threads()
    mbarrier.arrive(read.index(turn % _SLOTS))
    return job


@gluon.jit
def run_loader(schedule, mail, LOAD: gl.constexpr, arguments, PADDED: gl.constexpr):
    """Call `LOAD(job, stage, phase, *arguments)` for each of this block's tiles."""
    count, first_group = survey(schedule)
    tile, turn, stage, phase = gl.program_id(0), 0, 0, 1
    while tile < count:
        ticket = draw(schedule)
        job = locate(schedule, tile, count, first_group, PADDED)
        post(mail, turn, job)
        stage, phase = LOAD(job, stage, phase, *arguments)
        tile, turn = next_tile(schedule, tile, count, ticket), turn + 1
    post(mail, turn, (gl.to_tensor(-1),))
