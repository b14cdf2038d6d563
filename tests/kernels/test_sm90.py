"""What only Hopper's kernels have: pairs of blocks, a schedule that runs ahead, and fp8 that gathers."""

import pytest
import torch
from cases import check, experts_inputs, run
from support import relative_error

import moe_gg
from moe_gg.kernels.gemm import select
from moe_gg.runtime import launch_cache, target, triton_private
from moe_gg.runtime.target import target_of

pytestmark = pytest.mark.gpu
# Odd and even numbers of row tiles, an idle expert, two bands, and several tiles for every block.
ROWS = [130, 0, 3100, 64, 129, 1, 700, 384]


@pytest.fixture
def inputs():
    if not target_of(torch.device("cuda")).gluon:
        pytest.skip("needs Hopper")
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS))
    ids = ids[torch.randperm(len(ids))].view(-1, 2)
    return experts_inputs("cuda", torch.bfloat16, D=1280, F=768, E=len(ROWS), ids=ids)


def assert_same_bits(got, want):
    assert want["out"].any() and [name for name in want if not torch.equal(got[name], want[name])] == []


def test_many_uneven_tiles(inputs, dirty_memory):
    check("moe_experts", inputs, "triton")


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_blocks_give_the_same_bits_alone_and_in_pairs(inputs, recipe, monkeypatch):
    """Alone they use no inline addresses, and here the launch cache uses Triton's own launcher."""
    from moe_gg.kernels.gemm.sm90 import multicast

    def alone(kernel, tiles, *args, launch=multicast.launch_persistent, **options):
        launch(kernel, tiles._replace(in_pairs=False), *args, **options)

    paired = run(moe_gg.moe_experts, inputs, recipe=recipe)
    monkeypatch.setattr(multicast, "launch_persistent", alone)
    monkeypatch.setattr(triton_private, "KNOWN_INTERNALS", False)
    launch_cache.entries.clear()
    for _ in range(3):
        assert_same_bits(run(moe_gg.moe_experts, inputs, recipe=recipe), paired)


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_no_race_shows_in_many_steps(inputs, recipe):
    d_out = torch.randn_like(inputs["x"])
    first = run(moe_gg.moe_experts, inputs, d_out, recipe=recipe)
    for _ in range(100):
        assert_same_bits(run(moe_gg.moe_experts, inputs, d_out, recipe=recipe), first)


def test_fp8_gives_the_same_bits_whether_the_cast_or_the_gemm_gathers(inputs, monkeypatch):
    in_gemm = run(moe_gg.moe_experts, inputs, recipe="fp8")
    monkeypatch.setattr(select, "GATHER_CASTS_BELOW", 0)
    assert_same_bits(run(moe_gg.moe_experts, inputs, recipe="fp8"), in_gemm)


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_tiles_claimed_by_ticket_give_the_same_bits(inputs, recipe, monkeypatch):
    """With few SMs each block has many tiles, and draws for them."""
    strided, found = run(moe_gg.moe_experts, inputs, recipe=recipe), target_of(torch.device("cuda"))
    for sms in 2, 6, 14:
        monkeypatch.setattr(target, "_kernels_on", lambda *_, sms=sms: found._replace(sms=sms))
        assert_same_bits(run(moe_gg.moe_experts, inputs, recipe=recipe), strided)


def test_fp8_weight_gradients_with_square_blocks_on_either_side(inputs):
    want = run(moe_gg.moe_experts, inputs, recipe="fp8", backend="torch")
    turned = inputs | {name: inputs[name].mT.contiguous().mT for name in ("w_up", "w_down")}
    for each in inputs, turned:
        got = run(moe_gg.moe_experts, each, recipe="fp8")
        assert max(relative_error(got[name], want[name]) for name in ("w_up", "w_down")) < 0.025
