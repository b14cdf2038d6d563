"""Padding a batch to a count that has a tape changes nothing that a caller can see."""

from functools import partial

import pytest
import torch
from cases import experts_inputs, run
from lora_cases import taking_factors, with_factors
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe_gg
from moe_gg.kernels import permute
from moe_gg.layers.experts import padding
from moe_gg.layers.experts.passes import Inputs
from moe_gg.runtime import launch_cache

experts = partial(moe_gg.moe_experts, backend="triton")


@pytest.fixture(autouse=True)
def in_the_interpreter_too(monkeypatch):
    monkeypatch.setattr(padding, "_plays_tapes", lambda *_: True)


def added(tokens, width=8, skipped=0):
    x, p = torch.empty(tokens, width, device="meta"), torch.empty(tokens, 2, device="meta")
    return padding.tokens_to_add(None, Inputs(x, p, None), 2 * tokens - skipped)


def test_there_are_few_counts_and_little_padding():
    counts = {tokens: tokens + added(tokens) for tokens in range(8193)}
    assert len({*counts.values()}) == 81
    assert all(tokens <= padded <= tokens + max(31, tokens // 16) for tokens, padded in counts.items())
    assert added(8191, 2048) == 1 and added(8193, 2048) == added(8191, skipped=1) == 0


@pytest.mark.gpu_except("bf16")
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "fp8_tensorwise", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_no_bit_changes(recipe, lora, device, dirty_memory, monkeypatch):
    inputs = experts_inputs(device, torch.bfloat16, T=37, D=128, F=128, E=2, bias=True)
    function, inputs = (taking_factors(experts), with_factors(inputs, 8)) if lora else (experts, inputs)

    def results():
        torch.manual_seed(0)
        return run(function, inputs, recipe=recipe)

    padded = results()
    monkeypatch.setattr(padding, "_MOST_ELEMENTS", 0)
    assert padded["out"].untyped_storage().nbytes() == 64 * 128 * 2
    for name, want in results().items():
        assert want.any() and torch.equal(padded[name], want), name


def test_a_counted_and_checkpointed_forward_is_as_any_other(device):
    """The counter is gone when the checkpoint runs again, and the result may be changed in place."""
    inputs = experts_inputs(device, torch.bfloat16, T=5, E=2)
    x, flops = inputs.pop("x").requires_grad_(), 6 * 5 * 2 * 64 * 48
    with FlopCounterMode(display=False) as counter:
        out = checkpoint(experts, x, **inputs, use_reentrant=False)
    assert counter.get_total_flops() == flops
    (checkpointed,) = torch.autograd.grad(out.add_(1).sum(), x)
    with FlopCounterMode(display=False) as counter:
        experts(x, **inputs).sum().backward()
    assert counter.get_total_flops() == 2 * flops
    assert x.grad.any() and torch.equal(checkpointed, x.grad)


def test_a_count_that_needs_no_padding_compiles_it_for_both_passes(device, monkeypatch):
    kinds = []

    def note(kernel, device, sources, outs, widths, *rest):
        kinds.append(([t.dtype for t in sources], widths))

    monkeypatch.setattr(permute, "compile_kernel", note)
    run(experts, experts_inputs(device, torch.bfloat16, T=32, E=2))
    half = torch.bfloat16
    assert kinds == [([half, half, torch.int64], (64, 2, 2)), ([half] * 3, (64, 2, 64))]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_new_counts_play_the_same_two_tapes(recipe, monkeypatch):
    batches = [experts_inputs("cuda", torch.bfloat16, T=T, D=256, F=128) for T in (300, 320, 289, 319)]
    played = [run(experts, each, recipe=recipe) for each in batches]
    assert [each.complete and each.last_found > 0 for each in launch_cache.entries.values()] == [True] * 2
    monkeypatch.setattr(padding, "_MOST_ELEMENTS", 0)
    for inputs, got in zip(batches, played, strict=True):
        assert all(torch.equal(got[name], t) for name, t in run(experts, inputs, recipe=recipe).items())
