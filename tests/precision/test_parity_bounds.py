"""`parity` judges bias as well as noise, by bounds that the data cannot widen."""

import math

import pytest
import torch
from parity_faults import FAULTS

from moe_gg import MoE, moe_experts, parity
from moe_gg.integrations.parity.bounds import deviation
from moe_gg.layers import moe
from moe_gg.recipe import PRESETS


def report_of(recipe, tokens=64, seed=0, massive=False):
    """`massive` makes the first token as in a language model: a huge activation with a tiny gradient."""
    torch.manual_seed(seed)
    layer, x, dy = MoE(64, 64, 2, 2, recipe=recipe), torch.randn(tokens, 64), torch.randn(tokens, 64)
    if massive:
        x[0] *= 30
        dy[0] /= 1000
    return parity(layer, lambda layer: (layer(x) * dy).sum())


def with_fault(monkeypatch, fault):
    def faulty(x, ids, p, up, down, **options):
        x, p, up, down = fault(x, p, up, down)
        return moe_experts(x, ids, p, up, down, **options)

    monkeypatch.setattr(moe, "moe_experts", faulty)


def with_scaled_gradient(monkeypatch, index, factor):
    def fault(*tensors):
        t = tensors[index]
        return *tensors[:index], t.detach() + factor * (t - t.detach()), *tensors[index + 1 :]

    with_fault(monkeypatch, fault)


def test_the_error_and_the_slope():
    want, across = torch.tensor([3.0, 4.0]), torch.tensor([-4.0, 3.0])
    assert deviation(0.5 * want + 1.2 * across, want) == pytest.approx((1.3, 0.5, 2))
    assert deviation(None, want)[:2] == (1, 0) and deviation(None, 0 * want).share(1e-9) == 0
    assert deviation(want, None).share(9) == deviation(want * math.nan, want).share(9) == math.inf
    assert deviation(want[:1] * 0.6, want[:1]).share(9) > 1, "even one number's slope is bounded"


@pytest.mark.parametrize("recipe", PRESETS)
def test_a_scaled_gradient_misses(recipe, monkeypatch):
    for index, name in enumerate(["input x", "input expert_weights", "gate_up_proj", "down_proj"]):
        for factor in 0, -1, 0.5, 1.5:
            with_scaled_gradient(monkeypatch, index, factor)
            report = report_of(recipe)
            assert not report.holds and f"{name}  MISS" in str(report), report
            assert report.layers[0].deviations[name].slope == pytest.approx(factor, abs=0.15)


@pytest.mark.parametrize("tokens", [8, 256])
@pytest.mark.parametrize("recipe", ["fp8", "mxfp4", "nvfp4"])
def test_noise_alone_does_not_miss(recipe, tokens):
    assert all(report_of(recipe, tokens, seed).holds for seed in range(10))


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4"])
def test_a_layer_that_the_recipe_ruins_misses_and_is_to_stay_in_bf16(recipe, monkeypatch):
    report = report_of(recipe, massive=True)
    assert not report.holds and report.layers[0].gradients["down_proj"] > 1, report
    assert "down_proj  MISS" in str(report) and "keep in bf16: experts" in str(report)
    with_scaled_gradient(monkeypatch, 3, 0)
    assert not report_of(recipe, massive=True).holds


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_a_massive_token_hides_no_fault_from_a_finer_recipe(recipe, monkeypatch):
    assert report_of(recipe, massive=True).holds
    for fault in FAULTS.values():
        with_fault(monkeypatch, fault)
        assert not report_of(recipe, massive=True).holds
