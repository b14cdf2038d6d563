"""`LoRA` in the functions, against the looped reference."""

import math

import pytest
import torch
from cases import GPT_OSS, experts_inputs, run, uneven
from hypothesis import given, settings
from hypothesis import strategies as st
from lora_cases import check_lora, taking_factors, with_factors
from support import relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_gg
from moe_gg import Activation, LoRA, reference
from moe_gg.kernels.gemm import thin
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.plan import plan_routes_torch
from moe_gg.recipe import PRESETS
from moe_gg.runtime.target import FALLBACKS, Target

pytestmark = pytest.mark.usefixtures("dirty_memory")
BF16 = torch.bfloat16
WEIGHTS = "w_up", "w_down"


def frozen(inputs):
    return {name: inputs[name] for name in WEIGHTS}


def test_the_reference_is_the_merged_weight():
    inputs = with_factors(experts_inputs("cpu", torch.float64), 3, dtype=torch.float64)
    ups, downs = ((inputs.pop(f"B{name}"), inputs.pop(f"A{name}")) for name in ("up", "down"))
    updates = {"lora_up": LoRA(*ups[::-1], 2.0), "lora_down": LoRA(*downs[::-1], -0.5)}
    merged = {
        "w_up": inputs["w_up"] + 2 * torch.bmm(*ups),
        "w_down": inputs["w_down"] - torch.bmm(*downs) / 2,
    }
    want = reference.moe_experts(**inputs | merged)
    assert relative_error(reference.moe_experts(**inputs, **updates), want) < 1e-13
    assert relative_error(moe_gg.moe_experts(**inputs, **updates), want) < 1e-13


@pytest.mark.slow_except("torch", "swiglu")
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "relu2", GPT_OSS], ids=str)
def test_activations_with_biases_and_a_trained_base(device, backend, activation):
    inputs = experts_inputs(device, BF16, T=80, gated=Activation.load(activation).gated, bias=True)
    check_lora("moe_experts", with_factors(inputs, 16), backend, activation=activation)


@pytest.mark.gpu_except("torch", "1", "24", "128")
@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("rank", [1, 8, 24, 48, 128, 200])
def test_ranks_over_a_frozen_base(device, backend, rank):
    inputs = with_factors(experts_inputs(device, BF16, T=200, D=144, F=272, E=3), rank)
    check_lora("moe_experts", inputs, backend, frozen=frozen(inputs))


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize(
    "dtype, factors", [(BF16, BF16), (torch.float16, torch.float32), (torch.float32, torch.float32)], ids=str
)
def test_dtypes(device, backend, dtype, factors):
    check_lora("moe_experts", with_factors(experts_inputs(device, dtype, T=60), 4, dtype=factors), backend)


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("on", ["up", "down"])
def test_one_projection_alone(device, backend, on):
    check_lora("moe_experts", with_factors(experts_inputs(device, BF16, T=60), 8, on=[on]), backend)


@pytest.mark.slow_except("torch")
@given(
    st.lists(st.sampled_from([0, 1, 130, 129]), min_size=1, max_size=3),
    st.integers(17, 70),
    st.integers(1, 20),
)
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
def test_sorted_rows_with_empty_groups_and_odd_widths(device, backend, sizes, width, rank):
    torch.manual_seed(0)
    inputs = experts_inputs(device, BF16, T=sum(sizes) + 3, D=width, F=width + 3, E=len(sizes), K=1)
    inputs = {"sizes": torch.tensor(sizes, device=device)} | {k: inputs[k] for k in ("x", *WEIGHTS)}
    check_lora("grouped_experts", with_factors(inputs, rank), backend)


def test_no_tokens(device, backend):
    inputs = with_factors(experts_inputs(device, BF16, T=0), 4)
    ours = run(taking_factors(moe_gg.moe_experts), inputs, backend=backend)
    assert all(ours[name].shape == inputs[name].shape and not ours[name].any() for name in ("Aup", "Bdown"))


@pytest.mark.slow_except("torch", "stacked")
@pytest.mark.parametrize("base", ["stacked", "shared", "shared_frozen"])
def test_grouped_gemm(device, backend, base):
    options = {"device": device, "dtype": BF16}
    inputs = {"x": uneven(90, 48, **options), "w": uneven(3, 80, 48, std=0.15, **options)}
    inputs = with_factors(inputs, 5, on=[""]) | {"sizes": torch.tensor([30, 0, 55], device=device)}
    inputs |= {"bias": uneven(3, 80, **options)} | ({} if base == "stacked" else {"w": inputs["w"][0]})
    check_lora("grouped_gemm", inputs, backend, frozen={"w": inputs["w"]} if "frozen" in base else None)


@pytest.mark.gpu_except("torch", "fp8", "nvfp4")
@pytest.mark.slow_except("torch-fp8")
@pytest.mark.parametrize("recipe", [name for name in PRESETS if name != "bf16"])
def test_no_recipe_casts_the_update(device, backend, recipe):
    """With a base of zeros the casts have nothing to round, and a real base adds only its own error."""
    inputs = with_factors(experts_inputs(device, BF16, T=100, D=128, F=128, E=2), 16)
    zeros = {name: torch.zeros_like(inputs[name]) for name in WEIGHTS}
    factors = {name: t for name, t in inputs.items() if name not in WEIGHTS}
    ours, loop = (
        taking_factors(moe_gg.moe_experts, recipe=recipe, backend=backend),
        taking_factors(reference.moe_experts),
    )
    exact = run(loop, inputs | zeros, dtype=torch.float64)
    for name, got in run(lambda **t: ours(**t, **zeros), factors).items():
        assert relative_error(got, exact[name]) < 0.012, name
    exact, bound = run(loop, inputs, dtype=torch.float64), 0.4 if "fp4" in recipe else 0.13
    for name, got in run(ours, inputs).items():
        assert relative_error(got, exact[name]) < bound, name


def test_a_small_update_survives_fp8(device, backend):
    """One of 1% of an fp8 weight would be rounded away if it were added to that."""
    options = {"sizes": torch.tensor([40], device=device), "recipe": "fp8", "backend": backend}
    x, w = torch.randn(40, 128, device=device).bfloat16(), torch.randn(1, 128, 128, device=device) / 11
    factors = with_factors({"w": w}, 8, on=[""], size=0.01)
    w, (a, b) = moe_gg.quantize(w, "fp8_128x128"), (factors["A"], factors["B"])
    base, updated = (
        moe_gg.grouped_gemm(x, w, lora=lora, out_dtype=torch.float32, **options)
        for lora in (None, LoRA(a, b))
    )
    assert relative_error(updated - base, x.float() @ (b[0] @ a[0]).T) < 0.01


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("trained", ["Aup", "Bup", "Adown", "Bdown"])
def test_one_factor_trains_alone(device, backend, trained):
    inputs = with_factors(experts_inputs(device, BF16, T=20), 4)
    function = taking_factors(moe_gg.moe_experts, backend=backend)
    others = {name: t for name, t in inputs.items() if name != trained}
    alone = run(lambda **t: function(**t, **others), {trained: inputs[trained]})
    assert alone[trained].any() and torch.equal(alone[trained], run(function, inputs)[trained])


def test_gradients_have_the_factors_strides(device):
    inputs = with_factors(experts_inputs(device, BF16, T=20), 4)
    ours = run(taking_factors(moe_gg.moe_experts), inputs, backend="triton")
    assert all(ours[name].stride() == inputs[name].stride() for name in ("Aup", "Bup", "Adown", "Bdown"))


def test_nothing_of_a_weights_size_is_made(device, backend):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            known = {t.untyped_storage().data_ptr() for t in tree_leaves(args) if isinstance(t, torch.Tensor)}
            made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            new = [t.numel() for t in made if t.untyped_storage().data_ptr() not in known]
            self.largest = max([self.largest, *new])
            return result

    inputs = with_factors(experts_inputs(device, BF16, T=8, D=256, F=128, E=2), 8)
    function = taking_factors(moe_gg.moe_experts, **frozen(inputs), backend=backend)
    with Sizes() as sizes:
        run(function, {name: t for name, t in inputs.items() if name not in WEIGHTS})
    assert 0 < sizes.largest <= inputs["w_down"].numel() // 4


def test_inference_has_the_bits_of_training(device, backend):
    inputs = with_factors(experts_inputs(device, BF16, T=20), 4)
    function = taking_factors(moe_gg.moe_experts, backend=backend)
    with torch.inference_mode():
        out = function(**inputs)
    assert torch.equal(out, run(function, inputs)["out"])


def test_autocast_keeps_fp32_gradients(device):
    inputs = with_factors(experts_inputs(device, torch.float32, T=40), 4)
    exact = run(taking_factors(reference.moe_experts), inputs, dtype=torch.float64)
    with torch.autocast(device, BF16):
        ours = run(taking_factors(moe_gg.moe_experts), inputs)
    assert ours["out"].dtype == BF16 and ours["Aup"].dtype == ours["Bdown"].dtype == torch.float32
    assert all(relative_error(ours[name], exact[name]) < 0.02 for name in exact)


REFUSED = {
    "must be a moe_gg.LoRA": lambda a, b: (a, b),
    r"lora_up.a must be \[E, r, in\], here \[4, any, 64\]": lambda a, b: LoRA(a.mT, b),
    r"lora_up.b must be \[E, out, r\], here \[4, 96, 2\]": lambda a, b: LoRA(a[:, :2], b),
    "lora_up.a is torch.float64, which is wider": lambda a, b: LoRA(a.double(), b),
    "lora_up.b must be a bf16": lambda a, b: LoRA(a, None),
    "lora_up.b is on meta": lambda a, b: LoRA(a, b.to("meta")),
    "from 1 to 512; got 0": lambda a, b: LoRA(a[:, :0], b[..., :0]),
    "from 1 to 512; got 520": lambda a, b: LoRA(a.repeat(1, 130, 1), b.repeat(1, 1, 130)),
    "scale must be a Python number": lambda a, b: LoRA(a, b, torch.ones(())),
    "scale must be finite": lambda a, b: LoRA(a, b, math.nan),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(device, message):
    inputs = with_factors(experts_inputs(device, BF16, T=4), 4, on=["up"])
    lora = REFUSED[message](inputs.pop("Aup"), inputs.pop("Bup"))
    with pytest.raises((TypeError, ValueError), match=message):
        moe_gg.moe_experts(**inputs, lora_up=lora)


@pytest.mark.parametrize("gathered", [False, True])
def test_a_factors_gradient_as_ampere_loads_it(device, gathered):
    plan = plan_routes_torch(torch.tensor([[0, 2]] * 70 + [[2, -1]] * 9, device=device), 3)
    x = Operand(uneven(158, 200, device=device, dtype=BF16), plan.tokens if gathered else None)
    u, like = uneven(158, 16, device=device, dtype=BF16), torch.empty(3, 200, 12, device=device)
    got = thin.gradient(x, u, like, plan, Target(80))
    want = thin.gradient_torch(x._replace(values=x.values.double()), u.double(), like, plan, FALLBACKS)
    assert relative_error(got, want[..., :12]) < 1e-5
