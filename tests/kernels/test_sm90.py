"""What only Hopper's kernels have: pairs of blocks, a schedule that runs ahead, and fp8 that gathers."""

from functools import partial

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


@pytest.fixture(autouse=True)
def needs_hopper():
    if not target_of(torch.device("cuda")).gluon:
        pytest.skip("needs Hopper")


def uneven_inputs(D=1280, F=768, **options):
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS))
    ids = ids[torch.randperm(len(ids))].view(-1, 2)
    return experts_inputs("cuda", torch.bfloat16, D=D, F=F, E=len(ROWS), ids=ids, **options)


@pytest.fixture
def inputs():
    return uneven_inputs()


def assert_same_bits(got, want):
    assert want["out"].any() and [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.parametrize(("D", "F"), [(1280, 768), (1344, 384), (368, 1584)])
def test_many_uneven_tiles(D, F, dirty_memory):
    """The later widths end in narrow tiles, and give a gradient an odd number of tiles down."""
    check("moe_experts", uneven_inputs(D, F), "triton")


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


@pytest.mark.parametrize(
    ("recipe", "D", "F", "bias"),
    [
        ("fp8", 1280, 768, False),
        ("fp8", 656, 272, True),
        ("mxfp8", 768, 384, False),
        ("fp8_rowwise", 656, 272, False),
        ("fp8_tensorwise", 768, 384, False),
    ],
)
@pytest.mark.parametrize("threshold", ["CAST_FROM_ROWS", "COMPACT_BELOW_ROWS"])
def test_the_same_bits_on_either_side_of_a_threshold(
    threshold, recipe, D, F, bias, monkeypatch, dirty_memory
):
    """With few rows the GEMM casts the weights itself, and the casts of columns are compact."""
    inputs = uneven_inputs(D, F, bias=bias)
    experts = partial(run, moe_gg.moe_experts, inputs, torch.randn_like(inputs["x"]), recipe=recipe)
    monkeypatch.setattr(select, threshold, 0)
    first = experts()
    monkeypatch.setattr(select, threshold, sum(ROWS))
    launch_cache.entries.clear()
    for _ in range(50):
        assert_same_bits(experts(), first)


@pytest.mark.parametrize(
    ("recipe", "T", "D", "F", "E", "K"),
    [
        ("fp8", 512, 2048, 768, 128, 8),
        ("fp8_rowwise", 512, 2048, 768, 128, 8),
        ("bf16", 4096, 4096, 2048, 16, 4),
        ("bf16", 4096, 4096, 2048, 16, 2),
        ("bf16", 8192, 4096, 2048, 8, 2),
    ],
)
def test_the_peak_is_below_that_of_dh_and_a_copy_of_x(recipe, T, D, F, E, K):
    """Any grouped GEMM without a gather holds those beside the results and the weights' gradients."""
    layer = moe_gg.MoE(D, F, E, K, recipe=recipe, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(T, D, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())
    assert torch.cuda.max_memory_allocated() - before < 2 * (3 * E * D * F + T * D + T * K * (2 * F + D))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_weight_spoils_its_block_when_the_gemm_casts_it(value):
    w = uneven_inputs()["w_up"]
    w[2, 200, 700] = value
    x, sizes = torch.randn(8, 1280).to(w), torch.ones(8, dtype=torch.int32, device="cuda")
    want = torch.ones(8, 1536, dtype=torch.bool, device="cuda")
    want[2, 128:256] = False
    assert torch.equal(moe_gg.grouped_gemm(x, w, sizes=sizes, recipe="fp8").isfinite(), want)


def test_fp8_gives_the_same_bits_whether_the_cast_or_the_gemm_gathers(inputs, monkeypatch):
    in_gemm = run(moe_gg.moe_experts, inputs, recipe="fp8")
    monkeypatch.setattr(select, "COPY_FROM_WIDTH", 0)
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
