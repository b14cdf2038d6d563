"""The bounds that `parity` takes from a layer's own data: wide where the recipe is noisy, and only there."""

import pytest
import torch
from cases import experts_inputs, run
from lora_cases import taking_factors, with_factors
from parity_faults import FAULTS
from support import relative_error

from moe_gg import Activation, MoE, Recipe, moe_experts, parity, reference
from moe_gg.integrations.parity import noisy
from moe_gg.layers import moe
from moe_gg.recipe import PRESETS


def with_noise(x, expert_ids, expert_weights, w_up, w_down, *, recipe, **given):
    given = dict.fromkeys(["b_up", "b_down", "lora_up", "lora_down"]) | given
    options = {"recipe": Recipe.load(recipe), "activation": Activation.load("swiglu")}
    return noisy.moe_experts(x, expert_ids, expert_weights, w_up, w_down, **options, **given)


def test_with_no_cast_the_noisy_loops_are_the_reference():
    inputs = with_factors(experts_inputs("cpu", torch.float32, bias=True), 4)
    inputs["expert_ids"][0, 0] = -1
    got = run(taking_factors(with_noise), inputs, recipe="bf16")
    for name, want in run(taking_factors(reference.moe_experts), inputs).items():
        assert relative_error(got[name], want) < 3e-5, name


@pytest.mark.parametrize("recipe", list(PRESETS)[1:])
def test_their_noise_is_as_large_as_the_recipes(recipe):
    inputs = experts_inputs("cpu", torch.float32, T=256, D=128, F=128)
    want = run(reference.moe_experts, inputs)
    real, modelled = run(moe_experts, inputs, recipe=recipe), run(with_noise, inputs, recipe=recipe)
    for name in want:
        errors = [relative_error(each[name], want[name]) for each in (real, modelled)]
        assert errors[1] == pytest.approx(errors[0], rel=0.3, abs=1e-4), name


def with_a_massive_token(recipe):
    """As at a language model's first token: a huge activation, and a gradient far below its neighbours'."""
    torch.manual_seed(0)
    layer, x, dy = MoE(64, 64, 2, 2, recipe=recipe), torch.randn(32, 64), torch.randn(32, 64)
    x[0] *= 30
    dy[0] /= 1000
    return parity(layer, lambda layer: (layer(x) * dy).sum())


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4"])
def test_a_massive_token_widens_the_bound_of_the_gradients_that_it_spoils(recipe):
    report = with_a_massive_token(recipe)
    (layer,) = report.layers
    assert report.holds and layer.widened and str(report).count("WIDENED") == 2, report
    assert (
        2
        < layer.gradients["down_proj"]
        < layer.gradient_bounds["down_proj"]
        < 3 * layer.gradients["down_proj"]
    )
    assert layer.gradient_bounds["input x"] < 0.9 and "down_proj  WIDENED" in str(report)


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_it_hides_no_fault_from_a_finer_recipe(recipe, monkeypatch):
    (layer,) = with_a_massive_token(recipe).layers
    assert layer.holds and not layer.widened
    for fault in FAULTS.values():

        def faulty(x, ids, p, up, down, fault=fault, **options):
            x, p, up, down = fault(x, p, up, down)
            return moe_experts(x, ids, p, up, down, **options)

        monkeypatch.setattr(moe, "moe_experts", faulty)
        assert not with_a_massive_token(recipe).holds
