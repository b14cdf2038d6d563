"""GEMMs with weights as checkpoints store them, decoded in the loop or first, under a LoRA."""

from dataclasses import replace

import pytest
import torch
from cases import GPT_OSS, experts_inputs, run
from lora_cases import check_lora, packed, taking_factors, with_factors
from support import relative_error

import moe_gg
from moe_gg import reference
from moe_gg.kernels.gemm import select
from moe_gg.kernels.gemm.recast import recast, recast_torch
from moe_gg.kernels.gemm.unpack import unpack
from moe_gg.kernels.plan import plan_groups_torch
from moe_gg.runtime.target import target_of

pytestmark = pytest.mark.usefixtures("dirty_memory")
BF16 = torch.bfloat16
KINDS = ["mxfp4", "nvfp4", "nvfp4_by_channel", "fp8_128x128", "fp8_rowwise", "int4_32_bf16", "int4_128_fp32"]


@pytest.mark.gpu_except("torch", "loop", "nvfp4_by_channel")
@pytest.mark.slow_except("torch", "triton-nvfp4_by_channel-loop")
@pytest.mark.parametrize("when", ["loop", "first"])
@pytest.mark.parametrize("kind", KINDS)
def test_output_and_gradients(device, backend, kind, when, monkeypatch):
    monkeypatch.setenv("MOE_GG_GLUON", "0")  # Hopper's own kernel has its tests
    monkeypatch.setattr(select, "UNPACK_FROM_ROWS", 0 if when == "first" else 10**6)
    ids = torch.tensor([0] * 140 + [2] * 20)[torch.randperm(160), None]
    inputs = with_factors(experts_inputs(device, BF16, D=160, F=96, E=3, ids=ids), 8)
    frozen = {name: packed(inputs[name], kind) for name in ("w_up", "w_down")}
    check_lora("moe_experts", inputs, backend, frozen=frozen)


@pytest.mark.gpu_except("mxfp4", "fp8_128x128")
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_gpt_oss_widths_with_biases(device, kind):
    """They are multiples of 64 and no more."""
    inputs = with_factors(experts_inputs(device, BF16, T=150, D=320, F=192, E=3, bias=True), 16)
    frozen = {name: packed(inputs[name], kind) for name in ("w_up", "w_down")}
    check_lora(
        "moe_experts", inputs, "triton", frozen=frozen, activation=GPT_OSS if kind == "mxfp4" else "swiglu"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_unpacking_rounds_each_value_once(device, kind):
    q = packed(torch.randn(2, 20, 288, device=device), kind)
    plan = plan_groups_torch(torch.tensor([1, 2], device=device), 2)
    target = target_of(q.device, "triton")
    assert torch.equal(unpack(q, BF16, plan, target), q.dequantize().bfloat16())
    assert torch.equal(unpack(q.mT, torch.float16, plan, target), q.dequantize().half().mT)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "fp8" not in kind])
def test_four_bits_go_straight_to_fp8(device, kind):
    q = packed(torch.randn(2, 138, 164, device=device), kind)
    q = replace(q, data=q.data.contiguous())  # its rows are not whole words
    plan, target = plan_groups_torch(torch.tensor([1, 2], device=device), 2), target_of(q.device, "triton")
    for w in q, q.mT:
        got, want = recast(w, plan, target), recast_torch(w, plan, target)
        assert got.axis == want.axis == -1 and torch.equal(got.dequantize(), want.dequantize())
        assert relative_error(got.dequantize(), w.dequantize()) <= (0 if kind == "mxfp4" else 0.03)


@pytest.mark.gpu_except("torch", "fp8")
@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensorwise", "nvfp4"])
@pytest.mark.parametrize("kind", ["fp8_128x128", "nvfp4_by_channel", "int4_32_bf16"])
def test_under_a_recipe_with_an_idle_expert(device, backend, kind, recipe):
    inputs = with_factors(experts_inputs(device, BF16, D=128, F=128, E=3, ids=[[0, 2]] * 40), 8)
    frozen = {name: packed(inputs.pop(name), kind) for name in ("w_up", "w_down")}
    ours = run(taking_factors(moe_gg.moe_experts, **frozen), inputs, recipe=recipe, backend=backend)
    values = {name: q.dequantize(torch.float64) for name, q in frozen.items()}
    exact = run(taking_factors(reference.moe_experts, **values), inputs, dtype=torch.float64)
    assert all(relative_error(ours[k], exact[k]) < (0.35 if recipe == "nvfp4" else 0.13) for k in exact)
