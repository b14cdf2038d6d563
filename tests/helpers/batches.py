"""Batches in each layout that trainers make, and how a compiled model is compared with an eager one."""

import copy

import tiny_models
import torch
from support import relative_error

import moe_gg

LAYOUTS = ["rows", "right", "left", "packed"]


def batch(layout, device="cpu", seed=0, length=None):
    length = length or (128 if layout == "rows" else 40)
    ids = torch.randint(3, tiny_models.VOCAB, (3, length), generator=torch.Generator().manual_seed(seed))
    made = {"input_ids": ids, "labels": ids}
    if layout == "packed":
        sizes = [length // 4, 1, length - length // 4 - 1]
        places = torch.stack([torch.cat([torch.arange(n) for n in sizes[i:] + sizes[:i]]) for i in range(3)])
        made |= {"position_ids": places, "labels": ids.where(places > 0, -100)}
    elif layout != "rows":
        real = torch.arange(length) < torch.tensor([[length], [length // 2], [3]])
        real = real.flip(1) if layout == "left" else real
        made = {"input_ids": ids * real, "attention_mask": real.long(), "labels": ids.where(real, -100)}
    return {name: t.to(device) for name, t in made.items()}


def pair(family="qwen3_moe", device="cpu", adapt=lambda model: model, sizes=None, **options):
    """An eager model and a compiled one, both swapped."""
    eager = tiny_models.build(family, use_cache=False, **sizes or {}).to(device)
    moe_gg.swap(eager)
    ours = copy.deepcopy(eager := adapt(eager))
    return eager, ours, moe_gg.compile(ours, **{"backend": "eager"} | options)


def results(model, given, **options):
    """The loss, the logits of the real tokens, and the gradients."""
    model.zero_grad()
    out = model(**given, **options)
    out.loss.backward()
    real = given.get("attention_mask", torch.ones_like(given["input_ids"])).bool()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": out.loss, "logits": out.logits[real]} | gradients


def assert_same(ours, eager, given, tolerance=2e-4, **options):
    got, want = results(ours, given, **options), results(eager, given, **options)
    assert got.keys() == want.keys() and len(want) > 3
    # A gradient that cancels, as a key's bias does, is only rounding.
    floor = 1e-5 * max(each.norm() for name, each in want.items() if name not in ("loss", "logits"))
    errors = {name: relative_error(got[name], want[name]) for name in want if want[name].norm() > floor}
    assert max(errors.values()) < tolerance, max(errors.items(), key=lambda each: each[1])


def assert_same_load(ours, eager):
    """A near tie may move a slot or two to another expert."""
    got, want = (torch.stack([each.load for each in moe_gg.routing_stats(m).values()]) for m in (ours, eager))
    assert got.sum() == want.sum() > 0 and (got - want).abs().sum() <= 8
