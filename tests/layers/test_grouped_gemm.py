"""`grouped_gemm` against the looped reference."""

import pytest
import torch
from cases import check, run, uneven
from support import relative_error
from unasserted import drop_assertions

import moe_gg

pytestmark = pytest.mark.usefixtures("dirty_memory")
BF16 = torch.bfloat16


def gemm_inputs(device, sizes, *, N=48, K=64, unowned=0, shared=False, bias=None):
    options = {"device": device, "dtype": BF16}
    inputs = {
        "x": uneven(sum(sizes) + unowned, K, **options),
        "w": uneven(*[] if shared else [len(sizes)], N, K, **options),
        "sizes": torch.tensor(sizes, device=device),
    }
    return inputs if bias is None else inputs | {"bias": uneven(*bias, **options)}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("bias", [None, (48,), (4, 48)])
def test_shared_and_stacked_weights_and_biases(device, backend, shared, bias):
    check("grouped_gemm", gemm_inputs(device, [44, 0, 1, 183], unowned=3, shared=shared, bias=bias), backend)


def test_no_rows_give_zero_gradients(device, backend):
    ours = check("grouped_gemm", gemm_inputs(device, [0, 0]), backend)
    assert ours["out"].shape == (0, 48) and ours["w"].shape == (2, 48, 64) and not ours["w"].any()


def test_rows_that_no_group_owns(device, backend):
    inputs, d_out = gemm_inputs(device, [4, 6], unowned=6, bias=(2, 48)), torch.randn(16, 48).bfloat16()
    inputs["x"][10:] = d_out[10:] = torch.nan
    inputs["ends"] = inputs.pop("sizes").cumsum(0).int()
    ours = check("grouped_gemm", inputs, backend, d_out)
    assert not ours["out"][10:].any() and not ours["x"][10:].any()


def test_a_width_of_1025(device, backend):
    x, w = torch.ones(5, 1025, device=device), torch.ones(2, 3, 1025, device=device)
    y = moe_gg.grouped_gemm(x, w, sizes=torch.tensor([2, 3], device=device), backend=backend)
    assert y.unique().tolist() == [1025]


def test_a_gradient_of_stride_zero(device, backend):
    x, w = (
        torch.ones(shape, dtype=BF16, device=device, requires_grad=True) for shape in [(8, 16), (2, 16, 16)]
    )
    moe_gg.grouped_gemm(x, w, sizes=torch.tensor([3, 5], device=device), backend=backend).sum().backward()
    assert x.grad.unique().tolist() == [16] and [g.unique().tolist() for g in w.grad] == [[3], [5]]


def test_fp32_output_is_not_rounded_to_bf16(device, backend):
    inputs = gemm_inputs(device, [70, 9])
    ours = run(moe_gg.grouped_gemm, inputs, out_dtype=torch.float32, backend=backend)
    exact = run(moe_gg.reference.grouped_gemm, inputs, dtype=torch.float64)
    assert relative_error(ours["out"], exact["out"]) < 1e-6
    assert ours["w"].dtype == BF16 and relative_error(ours["w"], exact["w"]) < 4e-3


@pytest.mark.parametrize("name", ["x", "w"])
def test_offsets_past_int32(device, name):
    """A short view with a huge stride. Untouched pages of the buffer cost no memory on the CPU."""
    inputs = gemm_inputs(device, [1, 1, 1])
    t, stride = inputs[name], 2**30 + 64
    buffer = torch.UntypedStorage(2 * (2 * stride + t[0].numel()), device=device)
    inputs[name] = t.new_zeros(0).set_(buffer, 0, t.shape, (stride, *t.stride()[1:])).copy_(t)
    check("grouped_gemm", inputs, "triton")


@pytest.mark.gpu
def test_rows_past_int32():
    T, D = 2**16 + 64, 4096
    x = torch.randn(T, D, device="cuda", dtype=BF16)
    w_up, w_down = (
        torch.randn(shape, device="cuda", dtype=BF16) / 16 for shape in [(8, 256, D), (8, D, 128)]
    )
    ids, p = torch.arange(8, device="cuda").expand(T, 8), torch.rand(T, 8, device="cuda")
    for recipe, bound in ("bf16", 0.01), ("fp8", 0.1):
        inputs = {"x": x, "expert_ids": ids, "expert_weights": p, "w_up": w_up, "w_down": w_down}
        d_out = torch.zeros_like(x)
        d_out[-256:] = x[:256]
        ours = run(moe_gg.moe_experts, inputs, d_out, recipe=recipe)
        inputs |= {name: inputs[name][-256:] for name in ("x", "expert_ids", "expert_weights")}
        for name, want in run(moe_gg.reference.moe_experts, inputs, d_out[-256:], torch.float32).items():
            assert relative_error(ours[name][-len(want) :], want) < bound, (recipe, name)


def test_sizes_in_a_numpy_array_are_called_that():
    with pytest.raises(TypeError, match=r"^sizes .*got ndarray"):
        moe_gg.grouped_gemm(torch.ones(8, 4), torch.ones(2, 4, 4), sizes=torch.tensor([4, 4]).numpy())


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"ends": [6, 2]}, "ends must"),
        ({"ends": [4, 12]}, "ends cover 12 rows"),
        ({"sizes": [9, -1]}, "sizes must not be negative"),
        ({"sizes": [4.0, 4.0]}, "sizes must be an int"),
        ({"sizes": [4, 4], "ends": [4, 8]}, "exactly one"),
        ({}, "exactly one"),
        ({"sizes": [4, 2, 2]}, r"w must be \[G, N, K\]"),
    ],
)
def test_bad_groups_are_refused_where_checking_is_free(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe_gg.grouped_gemm(
            torch.ones(8, 4), torch.ones(2, 4, 4), **{k: torch.tensor(v) for k, v in groups.items()}
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("ends", "clamped"), [([6, 2], [6, 6]), ([4, 12], [4, 8]), ([-3, 5], [0, 5])])
def test_bad_ends_on_the_gpu_stay_inside_the_buffers(backend, monkeypatch, ends, clamped):
    drop_assertions(monkeypatch)
    inputs = gemm_inputs("cuda", [4, 4])
    del inputs["sizes"]
    good = check("grouped_gemm", inputs | {"ends": torch.tensor(clamped, device="cuda")}, backend)
    bad = run(moe_gg.grouped_gemm, inputs, ends=torch.tensor(ends, device="cuda"), backend=backend)
    assert all(torch.equal(good[name], bad[name]) for name in good)
