"""The MX recipes on fp8 tensor cores agree with their exact emulation."""

import pytest
import torch
from cases import experts_inputs, run
from support import relative_error

from moe_gg import MoE, Recipe, grouped_gemm, moe_experts, quantize, reuse_weight_casts
from moe_gg.formats import Format
from moe_gg.kernels.gemm import select
from moe_gg.layers.explain import gemm_path
from moe_gg.recipe import PRESETS, Cast, Product, as_fp8
from moe_gg.runtime import launch_cache
from moe_gg.runtime.target import FALLBACKS, Target, target_of

pytestmark = pytest.mark.usefixtures("dirty_memory")
ALL_MXFP4 = Recipe("all mxfp4", *[Product(Cast("mxfp4"), Cast("mxfp4"))] * 3)


@pytest.fixture
def both_ways(monkeypatch, device):
    """Calls a function with MX rewritten as fp8, and then decoded to bf16, from the same seed."""
    if 0 < target_of(torch.device(device)).capability < 89:
        pytest.skip("needs fp8")

    def call(function, rewrites):
        monkeypatch.setattr(select, "rewrites_mx", lambda target: rewrites and target.kernels)
        launch_cache.entries.clear()
        torch.manual_seed(1)
        return function()

    return lambda function: [call(function, rewrites) for rewrites in (True, False)]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_each_gemm(recipe, both_ways, device):
    """The experts differ by 2^20, so a scale that spanned two of them would show."""
    x, w = torch.randn(150, 144, device=device), torch.randn(3, 80, 144, device=device)
    x[131:] *= 2**-20
    inputs = {"x": x, "w": w, "sizes": torch.tensor([131, 0, 19], device=device)}
    got, want = both_ways(lambda: run(grouped_gemm, inputs, recipe=recipe, backend="triton"))
    for name, parts in {"out": [slice(131), slice(131, None)], "x": [...], "w": [0, 2]}.items():
        assert all(relative_error(got[name][at], want[name][at]) < 1e-3 for at in parts), name


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", ALL_MXFP4], ids=["mxfp8", "mxfp4", "nearest"])
def test_the_experts(recipe, both_ways, device):
    """A sum that ends on the other side of a bf16 step now and then changes the next cast's rounding."""
    inputs = experts_inputs(device, torch.bfloat16, T=300, D=256, F=128)
    got, want = both_ways(lambda: run(moe_experts, inputs, recipe=recipe, backend="triton"))
    for name in want:
        assert relative_error(got[name], want[name]) < (0.02 if recipe == "mxfp8" else 0.1), name


@pytest.mark.parametrize("format", ["mxfp4", Format("e4m3", (128, 128), "pow2")], ids=["mxfp4", "fp8"])
def test_a_frozen_weight_is_rounded_as_the_recipe_says(format, both_ways, device):
    w = quantize(torch.randn(1, 32, 64, device=device), format, backend="torch")
    x, sizes = torch.randn(8, 64, device=device), torch.tensor([8], device=device)
    got, want = both_ways(lambda: grouped_gemm(x, w, sizes=sizes, recipe=ALL_MXFP4, backend="triton"))
    assert relative_error(got, want) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", ALL_MXFP4], ids=["mxfp8", "nearest"])
def test_reused_casts_change_no_bit(recipe, both_ways, device):
    layer = MoE(64, 32, 2, 2, recipe=recipe, backend="triton", device=device, dtype=torch.bfloat16)
    x = torch.randn(8, 64, device=device, dtype=torch.bfloat16, requires_grad=True)

    def step():
        out = layer(x)
        return out, *torch.autograd.grad(out, x, x.detach())

    def compare():
        with reuse_weight_casts(layer):
            reused = step()
        assert all(a.any() and torch.equal(a, b) for a, b in zip(reused, step(), strict=True))

    both_ways(compare)


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_a_massive_channel_leaves_the_others_gradients_alone(recipe, both_ways, device):
    x, w = torch.randn(16, 32, device=device), torch.randn(1, 16, 32, device=device)
    x[0, 0] = 2.0**24
    inputs, only_wgrad = {"x": x, "w": w}, Recipe("only wgrad", wgrad=PRESETS[recipe].wgrad)
    options = {"sizes": torch.tensor([16], device=device), "recipe": only_wgrad, "backend": "triton"}
    got, want = both_ways(lambda: run(grouped_gemm, inputs, **options)["w"][..., 1:])
    assert relative_error(got, want) < 1e-3


def test_only_mx_without_e5m2_is_rewritten_and_only_where_fp8_is_the_best_there_is():
    assert [name for name, recipe in PRESETS.items() if as_fp8(recipe) != recipe] == ["mxfp8", "mxfp4"]
    wide = Product(Cast(Format("e5m2", 32)), Cast("mxfp8"))
    assert wide.as_fp8("dgrad") == wide and not select.rewrites_mx(FALLBACKS)
    assert [n for n in (80, 86, 89, 90, 100, 103, 120) if select.rewrites_mx(Target(n))] == [89, 90]


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_explain_says_so(recipe):
    path = gemm_path("dgrad", PRESETS[recipe].dgrad, Target(90, gluon=True))
    assert path.emulated and "1x32" in path.operands and path.kernels.startswith("Gluon kernels")
    assert path.kernels.endswith("1x128 and e4m3 128x128 with power-of-two scales, fp8 tensor cores")
