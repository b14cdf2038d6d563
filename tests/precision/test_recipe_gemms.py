"""Each recipe's three GEMMs have the noise that its formats predict; frozen weights; `explain`."""

import pytest
import torch
from cases import experts_inputs, run, uneven
from support import relative_error, sqnr

from moe_gg import Recipe, explain, grouped_gemm, moe_experts, quantize, reference
from moe_gg.formats import FORMATS, Format
from moe_gg.layers.explain import gemm_path
from moe_gg.recipe import PRESETS, Cast, Product
from moe_gg.runtime.target import FALLBACKS, Target


def uniform(format):
    gemm = Product(Cast(format), Cast(format))
    return Recipe("uniform", gemm, gemm, gemm)


# Forward, dgrad and wgrad in dB, for Gaussian operands cast per expert and multiplied in fp64.
# An uncast GEMM is left with the rounding of its result to bf16.
EXPECTED = {
    "fp8": ("fp8", 28.7, 28.7, 28.8),
    "fp8_rowwise": ("fp8_rowwise", 28.5, 28.5, 28.5),
    "fp8_tensorwise": ("fp8_tensorwise", 28.5, 24.6, 24.6),
    "mxfp8": ("mxfp8", 28.5, 28.5, 28.5),
    "mxfp4": ("mxfp4", 55.6, 12.4, 12.6),
    "nvfp4": ("nvfp4", 16.7, 15.1, 15.6),
    "mxfp8 floor": (uniform(Format("e4m3", 32, "floor")), 27.6, 27.6, 27.6),
    "mxfp4 nearest": (uniform("mxfp4"), 15.8, 15.8, 15.8),
    "nvfp4 nearest": (uniform("nvfp4"), 17.4, 17.4, 17.4),
}


@pytest.mark.slow_except("torch", "fp8")
@pytest.mark.parametrize("name", EXPECTED)
def test_sqnr_of_each_gemm(name, backend, device):
    if device == "cpu" and backend == "triton" and name not in PRESETS:
        pytest.skip("slow in the interpreter, and the presets run the same kernels")
    recipe, *expected = EXPECTED[name]
    width, sizes = (512, [300, 0, 77, 391, 256]) if device == "cuda" else (128, [250, 0, 77])
    inputs = {
        "x": torch.randn(sum(sizes), width, device=device).bfloat16(),
        "w": torch.randn(len(sizes), width, width, device=device).bfloat16(),
        "sizes": torch.tensor(sizes, device=device),
    }
    got = run(grouped_gemm, inputs, recipe=recipe, backend=backend)
    want = run(reference.grouped_gemm, inputs, dtype=torch.float64)
    assert [sqnr(got[key], want[key]) for key in ("out", "x", "w")] == pytest.approx(expected, abs=0.5)
    assert not got["w"][1].any()


@pytest.mark.slow_except("torch", "mxfp4")
@pytest.mark.parametrize("format", FORMATS)
def test_frozen_weight_gives_x_its_gradient(format, backend, device):
    w_q = quantize(uneven(3, 40, 160, device=device, dtype=torch.bfloat16), format, backend="torch")
    inputs = {
        "x": uneven(50, 160, device=device, dtype=torch.bfloat16),
        "sizes": torch.tensor([40, 0, 7], device=device),
    }
    got = run(grouped_gemm, inputs, w=w_q, backend=backend)
    want = run(reference.grouped_gemm, inputs, dtype=torch.float64, w=w_q.dequantize(torch.float64))
    for name in "out", "x":
        assert relative_error(got[name], want[name]) < 4e-3
        assert not got[name][47:].any()


@pytest.mark.slow_except("torch", "mxfp4")
@pytest.mark.parametrize(
    ("format", "recipe", "bound"),
    [("mxfp4", "bf16", 0.01), ("nvfp4", "bf16", 0.01), ("fp8_128x128", "fp8", 0.08)],
)
def test_frozen_experts(format, recipe, bound, backend, device):
    inputs = experts_inputs(device, torch.bfloat16, T=40, bias=True)
    frozen = {name: quantize(inputs.pop(name), format, backend="torch") for name in ("w_up", "w_down")}
    got = run(moe_experts, inputs, recipe=recipe, backend=backend, **frozen)
    decoded = {name: q.dequantize(torch.float64) for name, q in frozen.items()}
    for name, want in run(reference.moe_experts, inputs, dtype=torch.float64, **decoded).items():
        assert relative_error(got[name], want) < bound, name


def test_explain_on_a_cpu():
    found = explain("MXFP4", "auto", "cpu")
    assert (found.backend, found.forward.emulated, found.dgrad.emulated, found.emulated) == (
        "torch",
        False,
        True,
        True,
    )
    assert "dy e2m1 1x32 stochastic" in str(found) and "Hadamard 64" in str(found)
    assert not explain("bf16", "inductor", "cpu").emulated
    with pytest.raises(ValueError, match="recipe must be one of"):
        explain("fp7")
    with pytest.raises(ValueError, match="device is cuda:99"):
        explain("fp8", device="cuda:99")


@pytest.mark.parametrize(
    ("capability", "native"),
    [
        (80, []),
        (89, ["fp8", "fp8_rowwise", "fp8_tensorwise"]),
        (90, ["fp8", "fp8_rowwise", "fp8_tensorwise"]),
        (100, PRESETS),
    ],
)
def test_explain_knows_what_a_gpu_emulates(capability, native):
    for name, gemm in ((name, PRESETS[name].dgrad) for name in PRESETS):
        emulated = gemm_path("dgrad", gemm, Target(capability)).emulated
        assert emulated == (name != "bf16" and name not in native)
        assert gemm_path("dgrad", gemm, FALLBACKS).emulated == (name != "bf16")


def test_explain_names_the_kernels():
    def kernels(recipe, gemm, gluon=True):
        return gemm_path(gemm, getattr(Recipe.load(recipe), gemm), Target(90, gluon=gluon)).kernels

    assert kernels("fp8", "dgrad") == "Gluon kernels (Triton kernels for unaligned widths), fp8 tensor cores"
    assert kernels("nvfp4", "wgrad").endswith("decoded to bf16")
    assert (
        kernels(uniform("fp8"), "forward")
        == kernels("fp8", "dgrad", False)
        == "Triton kernels, fp8 tensor cores"
    )
