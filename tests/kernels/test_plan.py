import pytest
import torch
from unasserted import drop_assertions

from moe_gg.kernels import plan as plans

ROUTERS = {"torch": plans.plan_routes_torch, "triton": plans.plan_routes}
GROUPERS = {"torch": plans.plan_groups_torch, "triton": plans.plan_groups}


def schedule(ends, length):
    groups, tiles = [], []
    for g, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        first = len(tiles)
        tiles += [[g, row, end, 0] for row in range(start, end, 128)]
        groups.append([start, end, first, len(tiles)])
    return groups, tiles + [[0] * 4] * (length - len(tiles))


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(0, 2, 3), (1, 1, 1), (300, 3, 5), (200, 4, 70)])
def test_routes_are_a_stable_sort_that_skips_bad_ids(device, backend, monkeypatch, tokens, top_k, experts):
    monkeypatch.setattr(plans, "_MOST_SPANS", 3)
    ids = torch.randint(-1, experts + 1, (tokens, top_k))
    ids[5:6] = 2**32  # would be expert 0 if narrowed first
    flat = ids.flatten().tolist()
    slots = sorted((s for s, e in enumerate(flat) if 0 <= e < experts), key=flat.__getitem__)
    plan = ROUTERS[backend](ids.to(device), experts, ids.numel())
    assert plan.slots[: len(slots)].tolist() == slots
    assert plan.tokens[: len(slots)].tolist() == [s // top_k for s in slots]
    assert plan.rows.tolist() == [slots.index(s) if s in slots else -1 for s in range(len(flat))]
    ends = [sum(flat[s] <= e for s in slots) for e in range(experts)]
    assert (plan.groups.tolist(), plan.tiles.tolist()) == schedule(ends, len(plan.tiles))


@pytest.mark.parametrize(
    ("ends", "clamped"),
    [([0, 127, 255, 384], [0, 127, 255, 384]), ([300, 2], [300, 300]), ([-4, 9, 2**40], [0, 9, 400])],
)
def test_ends_are_clamped_to_the_rows(device, backend, monkeypatch, ends, clamped):
    drop_assertions(monkeypatch)
    plan = GROUPERS[backend](torch.tensor(ends, device=device), 400)
    assert (plan.groups.tolist(), plan.tiles.tolist()) == schedule(clamped, len(plan.tiles))


def test_merged_groups_are_planned_as_one(device, backend):
    plan = GROUPERS[backend](torch.tensor([0, 100, 100, 300], device=device), 400, True)
    assert (plan.groups.tolist(), plan.tiles.tolist()) == schedule([300], plans.max_tiles(400, 1))
