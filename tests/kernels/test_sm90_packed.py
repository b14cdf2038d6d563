"""Hopper's GEMMs that take packed weights through registers: four-bit ones, and fp8 ones in dgrad."""

from dataclasses import replace

import pytest
import torch
from cases import GPT_OSS, experts_inputs, run
from lora_cases import check_lora, packed, taking_factors, with_factors
from support import relative_error

import moe_gg
from moe_gg.kernels.gemm import select
from moe_gg.runtime import launch_cache, target
from moe_gg.runtime.target import target_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
BF16 = torch.bfloat16
# Tiles of every height, on either side of each edge, and an idle expert.
ROWS = [130, 0, 1100, 64, 65, 1, 32, 33, 225, 384]


@pytest.fixture
def hopper():
    if not target_of(torch.device("cuda")).gluon:
        pytest.skip("needs Hopper")


def case(kind, rank=16, D=672, F=288, **options):
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS))
    ids = ids[torch.randperm(len(ids))].view(-1, 2)
    inputs = with_factors(experts_inputs("cuda", BF16, D=D, F=F, E=len(ROWS), ids=ids, **options), rank)
    return inputs, {name: packed(inputs.pop(name), kind) for name in ("w_up", "w_down")}


def same_bits(got, want):
    return want["out"].any() and all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize(
    ("kind", "rank", "activation", "bias"),
    [
        ("nvfp4", 16, "swiglu", False),
        ("nvfp4_by_channel", 8, "swiglu", True),
        ("mxfp4", 24, GPT_OSS, True),
        ("int4_32_bf16", 80, "swiglu", False),
        ("int4_128_bf16", 16, "swiglu", False),
    ],
)
def test_output_and_gradients(kind, rank, activation, bias, dirty_memory):
    inputs, frozen = case(kind, rank, bias=bias)
    check_lora("moe_experts", inputs, "triton", frozen=frozen, activation=activation)


@pytest.mark.parametrize("size", [2.0**-40, 1.0, 2.0**40])
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_every_weight_is_decoded_exactly(kind, size):
    w = packed(torch.randn(2, 288, 352, device="cuda") * size, kind)
    if w.global_scale is not None:  # a power of two, so that the values fit bf16
        w = replace(w, global_scale=w.global_scale.log2().ceil().exp2())
    for each in w, w.mT:
        length = each.shape[2]
        x, sizes = torch.eye(length, device="cuda", dtype=BF16), torch.tensor([0, length], device="cuda")
        assert torch.equal(moe_gg.scaled_grouped_gemm(x, each, sizes=sizes).float(), each.dequantize()[1].T)


@pytest.mark.parametrize(("kind", "recipe"), [("nvfp4", "bf16"), ("fp8_128x128", "fp8")])
def test_bits_repeat_however_the_tiles_are_shared_out(kind, recipe, monkeypatch):
    inputs, frozen = case(kind, D=768, F=384)
    experts, d_out = taking_factors(moe_gg.moe_experts, **frozen), torch.randn_like(inputs["x"])
    first, found = run(experts, inputs, d_out, recipe=recipe), target_of(torch.device("cuda"))
    for sms in found.sms, 2, 6:
        monkeypatch.setattr(target, "_kernels_on", lambda *_, sms=sms: found._replace(sms=sms))
        assert all(same_bits(run(experts, inputs, d_out, recipe=recipe), first) for _ in range(30))


@pytest.mark.parametrize(("D", "F"), [(768, 384), (656, 272)])
def test_fp8_gives_the_same_whether_the_loop_or_a_copy_transposes(D, F, monkeypatch, dirty_memory):
    inputs, frozen = case("fp8_128x128", 24, D, F)
    experts, d_out = taking_factors(moe_gg.moe_experts, **frozen), torch.randn_like(inputs["x"])
    in_loop = run(experts, inputs, d_out, recipe="fp8")
    monkeypatch.setattr(select, "TRANSPOSE_FROM_ROWS", 0)
    launch_cache.entries.clear()
    first = run(experts, inputs, d_out, recipe="fp8")
    assert max(relative_error(in_loop[name], first[name]) for name in first) < 1e-3
