"""`moe_experts` and `grouped_experts` against the looped reference."""

from dataclasses import replace

import pytest
import torch
from cases import GPT_OSS, assert_as_accurate, check, experts_inputs, run
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error
from torch.autograd import forward_ad

import moe_gg
from moe_gg import Activation, Recipe, reference
from moe_gg.runtime.target import Target, target_of

pytestmark = pytest.mark.usefixtures("dirty_memory")
BF16 = torch.bfloat16
ROWS_PER_EXPERT = {
    "no_tokens": [0, 0, 0],
    "idle_experts": [5, 0, 3, 0],
    "one_takes_all": [0, 300, 0],
    "tile_edges": [127, 128, 129, 64, 65],
}
ACTIVATIONS = [
    *("swiglu", "geglu", "reglu", "relu2", "gelu", "silu", GPT_OSS),
    *(Activation("gelu_tanh", limit=1.0), Activation("relu2", gated=False, limit=1.0)),
]


def routed(sizes):
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return ids[torch.randperm(len(ids)), None]


@pytest.mark.slow_except("torch", "swiglu")
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_with_biases(device, backend, activation):
    inputs = experts_inputs(device, BF16, gated=Activation.load(activation).gated, bias=True)
    check("moe_experts", inputs, backend, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_fallbacks_are_exact_in_fp64(device, activation):
    inputs = experts_inputs(device, torch.float64, gated=Activation.load(activation).gated, bias=True)
    ours, loop = (run(f, inputs, activation=activation) for f in (moe_gg.moe_experts, reference.moe_experts))
    assert all(relative_error(ours[name], loop[name]) < 1e-13 for name in loop)


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(device, backend, dtype):
    check("moe_experts", experts_inputs(device, dtype, bias=True), backend)


@pytest.mark.slow_except("torch", "no_tokens", "idle_experts")
@pytest.mark.parametrize("sizes", ROWS_PER_EXPERT.values(), ids=ROWS_PER_EXPERT)
def test_awkward_groups(device, backend, sizes):
    inputs = experts_inputs(device, BF16, E=len(sizes), ids=routed(sizes), bias=True)
    ours = check("moe_experts", inputs, backend)
    for name in ("w_up", "w_down", "b_up", "b_down"):
        assert [bool(gradient.any()) for gradient in ours[name]] == [size > 0 for size in sizes]


@pytest.mark.slow_except("torch", "33-129")
@pytest.mark.parametrize(("D", "F"), [(1025, 7), (33, 129), (272, 144), (8, 264)])
def test_odd_widths(device, backend, D, F):
    check("moe_experts", experts_inputs(device, BF16, T=70, D=D, F=F, E=2), backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chip", [Target(80, 108, 163 * 1024), Target(89, 128, 99 * 1024), Target(90, 132, 227 * 1024)], ids=str
)
def test_every_plain_tile_choice(device, monkeypatch, chip):
    if device == "cuda" and chip.shared_memory > target_of(torch.device(device)).shared_memory:
        pytest.skip("these tiles need more shared memory")
    for module in "passes", "run":
        monkeypatch.setattr(f"moe_gg.layers.experts.{module}.target_of", lambda device, backend: chip)
    for D, F in (272, 144), (48, 16):
        check("moe_experts", experts_inputs(device, BF16, D=D, F=F, E=3, ids=routed([129, 0, 64])), "triton")


@pytest.mark.slow_except("torch")
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 140), min_size=1, max_size=4), st.integers(0, 9), st.sampled_from([16, 40, 75])
)
def test_sorted_rows(device, backend, sizes, unowned, width):
    torch.manual_seed(0)
    inputs = experts_inputs(device, BF16, T=sum(sizes) + unowned, D=width, E=len(sizes), K=1, bias=True)
    del inputs["expert_ids"], inputs["expert_weights"]
    inputs["x"][sum(sizes) :] = torch.nan
    check("grouped_experts", inputs | {"sizes": torch.tensor(sizes, device=device)}, backend)


@pytest.mark.slow_except("torch")
def test_transposed_weights_get_gradients_in_their_own_layout(device, backend):
    inputs = experts_inputs(device, BF16, D=144, F=160)
    inputs |= {name: inputs[name].mT.contiguous().mT for name in ("w_up", "w_down")}
    for activation in "swiglu", GPT_OSS:
        ours = check("moe_experts", inputs, backend, activation=activation)
        assert ours["w_up"].mT.is_contiguous() and ours["w_down"].mT.is_contiguous()


@pytest.mark.slow_except("torch")
def test_every_argument_may_be_strided(device, backend):
    def strided(t):
        return torch.stack([torch.zeros_like(t), t], -1)[..., 1]

    inputs = {name: strided(t) for name, t in experts_inputs(device, BF16, bias=True).items()}
    check("moe_experts", inputs, backend, torch.ones((), dtype=BF16, device=device).expand(150, 64))


def test_skipped_slots_have_no_output_and_no_gradient(device, backend):
    inputs = experts_inputs(device, BF16, ids=[[0, -1], [4, 2**40], [3, 1], [-7, 3]] * 9, bias=True)
    inputs["x"][1] = inputs["expert_weights"][0, 1] = torch.nan
    ours = check("moe_experts", inputs, backend)
    assert not ours["out"][1].any() and not ours["x"][1].any()
    assert (ours["expert_weights"] != 0)[:4].tolist() == [[1, 0], [0, 0], [1, 1], [0, 1]]


def test_a_repeated_id_counts_twice(device, backend):
    inputs = experts_inputs(device, torch.float32, ids=[[1, 1]])
    inputs["expert_weights"] = torch.tensor([[0.25, 0.5]], device=device)
    once = reference.grouped_experts(
        inputs["x"], inputs["w_up"][1:2], inputs["w_down"][1:2], sizes=torch.tensor([1])
    )
    assert relative_error(moe_gg.moe_experts(**inputs, backend=backend), 0.75 * once) < 1e-5


def test_slots_are_summed_in_fp32(device, backend):
    def full(*shape, value):
        return torch.full(shape, value, dtype=BF16, device=device)

    p = torch.tensor([[256.0] + [1.0] * 7], dtype=BF16, device=device)
    weights = full(8, 16, 16, value=1 / 16), full(8, 16, 16, value=1 / 16)
    ids = torch.arange(8, device=device)[None]
    out = moe_gg.moe_experts(full(1, 16, value=1), ids, p, *weights, activation="relu2", backend=backend)
    assert out.unique().tolist() == [264]


def test_leading_axes_are_kept(device, backend):
    inputs = experts_inputs(device, BF16, T=12)
    batched = inputs | {
        name: inputs[name].unflatten(0, (3, 4)) for name in ("x", "expert_ids", "expert_weights")
    }
    assert check("moe_experts", batched, backend)["out"].shape == (3, 4, 64)


@pytest.mark.parametrize(
    "spoil",
    [torch.zeros_like, lambda t: 2 * t, lambda t: t[[1, 0, *range(2, len(t))]]],
    ids=["zero", "twice", "swap"],
)
def test_the_check_fails_on_wrong_answers(spoil):
    inputs = experts_inputs("cpu", BF16)
    inputs |= {name: 0.02 * inputs[name] for name in ("x", "w_up", "w_down")}
    eager, exact = run(reference.moe_experts, inputs), run(reference.moe_experts, inputs, dtype=torch.float64)
    assert_as_accurate(eager, eager, exact)
    for name in exact:
        with pytest.raises(AssertionError, match=name):
            assert_as_accurate(eager | {name: spoil(eager[name])}, eager, exact)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda t: t.long()),
        ("expert_ids", lambda t: t.float()),
        ("expert_ids", lambda t: t[1:]),
        ("expert_weights", lambda t: t[:, :1]),
        ("expert_weights", lambda t: t.to("meta")),
        ("w_up", lambda t: t[:, 1:]),
        ("w_up", lambda t: t.float()),
        ("w_up", lambda t: None),
        ("w_down", lambda t: t[0]),
        ("w_down", lambda t: t.to("meta")),
        ("b_up", lambda t: t[0]),
        ("b_down", lambda t: t[:, 1:]),
        ("activation", lambda _: "swish"),
        ("backend", lambda _: "cuda"),
        ("recipe", lambda _: "fp7"),
    ],
)
def test_errors_name_the_argument(device, name, spoil):
    inputs = experts_inputs(device, BF16, bias=True)
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        moe_gg.moe_experts(**inputs | {name: spoil(inputs.get(name))})


@pytest.mark.parametrize("name", ["x", "expert_ids", "expert_weights", "w_up", "w_down"])
@pytest.mark.parametrize("training", [True, False])
def test_a_numpy_array_is_called_one(device, name, training):
    inputs = experts_inputs(device, torch.float32)
    with torch.set_grad_enabled(training), pytest.raises(TypeError, match=f"^{name} .*got ndarray"):
        moe_gg.moe_experts(**inputs | {name: inputs[name].detach().cpu().numpy()})


def test_second_derivatives_are_refused(device):
    inputs = experts_inputs(device, torch.float32)
    out = moe_gg.moe_experts(**inputs | {"x": inputs["x"].requires_grad_()})
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(out.sum(), inputs["x"], create_graph=True)


@pytest.mark.slow_except("w_up-forward")
@pytest.mark.parametrize("uncast", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize("frozen", ["w_up", "w_down"])
def test_fp8_with_one_product_uncast_and_one_weight_frozen(device, uncast, frozen):
    inputs = experts_inputs(device, BF16, T=40, D=128, F=128, E=2, bias=True)
    recipe, weight = replace(Recipe.load("fp8"), **{uncast: None}), {frozen: inputs.pop(frozen)}
    exact = run(reference.moe_experts, inputs, dtype=torch.float64, **{frozen: weight[frozen].double()})
    ours, fallbacks = (
        run(moe_gg.moe_experts, inputs, recipe=recipe, backend=backend, **weight)
        for backend in ("triton", "torch")
    )
    for name in exact:
        assert relative_error(ours[name], exact[name]) < 0.09, name
        assert relative_error(ours[name], fallbacks[name]) < 0.03, name


@pytest.mark.slow_except("torch")
@torch.no_grad()
def test_without_gradients_the_result_is_the_same_and_tangents_are_still_refused(device, backend):
    inputs = experts_inputs(device, BF16)
    with torch.enable_grad():
        want = run(moe_gg.moe_experts, inputs, backend=backend)["out"]
    assert want.any() and torch.equal(moe_gg.moe_experts(**inputs, backend=backend), want)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        moe_gg.moe_experts(**inputs | {"x": forward_ad.make_dual(inputs["x"], inputs["x"])}, backend=backend)
