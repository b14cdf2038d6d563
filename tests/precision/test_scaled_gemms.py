"""GEMMs of quantised operands, against fp64 GEMMs of the same operands decoded."""

from dataclasses import replace

import pytest
import torch
from ops import opcheck
from support import relative_error

from moe_gg import Format, quantize, reference, scaled_grouped_gemm, scaled_grouped_wgrad
from moe_gg.formats import FORMATS, Quantized
from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.gemm import grouped
from moe_gg.kernels.gemm.operands import Operand, Route, describe, route
from moe_gg.kernels.plan import plan_groups_torch
from moe_gg.runtime.target import target_of

SIZES = [130, 0, 3, 44]  # two tiles, an idle group, and heights that take each of the kernel's levels
ROWS = sum(SIZES) + 6
E5M2 = Format("e5m2", "tensor")
PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SAME = ["fp8", "fp8_rowwise", "fp8_tensorwise", "mxfp8", "mxfp4", "nvfp4"]


def cast(t, format, **options):
    return t.to(PLAIN[format]) if format in PLAIN else quantize(t, format, backend="torch", **options)


def exact(t):
    return t.dequantize(torch.float32).double() if isinstance(t, Quantized) else t.double()


def make_rows(width, device, sizes=SIZES):
    """Rows of unlike sizes, groups 2^6 apart, and NaN in the rows that no group owns."""
    sizes = torch.tensor(sizes)
    gain = torch.cat(
        [(2.0 ** (6 * (torch.arange(len(sizes)) % 2))).repeat_interleave(sizes), torch.full([6], torch.nan)]
    )
    return (
        (torch.randn(len(gain), width) * (gain * (0.5 + torch.rand(len(gain))))[:, None])
        .bfloat16()
        .to(device)
    )


def make_weights(N, K, device, groups=4):
    return (torch.randn(groups, N, K) * 2.0 ** -torch.arange(groups).view(-1, 1, 1)).bfloat16().to(device)


def spoil_unowned(q, sizes):
    """Fill with 0xFF, a NaN or a large value in every format, whatever lies past the last group."""
    if isinstance(q, Quantized):
        end = sum(sizes) if q.axis == -1 else sum(-(-size // 128) * 128 for size in sizes)
        q.data.view(torch.uint8)[end if q.axis == -1 else end // q.format.packing :] = 0xFF
        if q.axis == -1 or q.format.span:
            first = end if q.axis == -1 else end // q.format.span
            scale = q.scale if q.scale.dtype == torch.float32 else q.scale.view(torch.uint8)
            scale[first:] = torch.nan if scale.is_floating_point() else 0xFF
    return q


def tolerances(device, *operands):
    """By result dtype. Hopper's fp8 sums keep about 14 bits, and Gluon gives only 16-bit results."""
    fp32_scaled = [q for q in operands if isinstance(q, Quantized) and q.scale.dtype == torch.float32]
    if device == "cpu" or not fp32_scaled:
        return {torch.float32: 5e-6}
    if fp32_scaled[-1].axis == -2:  # these elements are scaled, then rounded to bf16
        return {torch.float32: 3e-3}
    return {torch.float32: 5e-4, torch.bfloat16: 3e-3}


def check_gemm(x_q, w_q, backend, device, sizes=SIZES):
    counts, parts = torch.tensor(sizes, device=device), [*sizes, x_q.shape[0] - sum(sizes)]
    want = reference.grouped_gemm(exact(x_q), exact(w_q), sizes=counts)
    for dtype, bound in tolerances(device, x_q, w_q).items():
        got = scaled_grouped_gemm(x_q, w_q, sizes=counts, out_dtype=dtype, backend=backend)
        for a, b in zip(got.split(parts), want.split(parts), strict=True):
            assert relative_error(a, b) < bound


def check_wgrad(dy_q, x_q, backend, device, sizes=SIZES):
    dys, xs = (exact(t)[: sum(sizes)].split(sizes) for t in (dy_q, x_q))
    for dtype, bound in tolerances(device, dy_q, x_q).items():
        got = scaled_grouped_wgrad(dy_q, x_q, out_dtype=dtype, backend=backend)
        for dw, dy, x in zip(got, dys, xs, strict=True):
            assert relative_error(dw, dy.T @ x) < bound


@pytest.fixture
def sizes(device):
    return torch.tensor(SIZES, device=device)


@pytest.mark.parametrize(
    ("left", "right", "N", "K"),
    [
        ("fp8", "fp8_128x128", 136, 320),
        ("fp8", "fp8", 24, 1025),
        ("fp8_rowwise", "fp8_rowwise", 136, 161),
        (E5M2, "fp8_tensorwise", 40, 256),
        ("mxfp8", "mxfp8", 33, 161),
        ("mxfp4", "mxfp4", 33, 161),
        ("nvfp4", "nvfp4_16x16", 40, 176),
        (Format("e5m2", 32), "mxfp4", 16, 64),
        ("fp8", "nvfp4", 16, 144),
        ("nvfp4", "bf16", 16, 144),
        ("bf16", "mxfp4", 136, 512),
        ("bf16", "nvfp4", 24, 192),
        ("bf16", "fp8_128x128", 136, 144),
        ("fp16", "mxfp8", 16, 96),
        ("fp32", "fp8_rowwise", 16, 96),
    ],
    ids=str,
)
def test_rows(left, right, N, K, sizes, backend, device, dirty_memory):
    x_q = spoil_unowned(cast(make_rows(K, device), left, sizes=sizes), SIZES)
    check_gemm(x_q, cast(make_weights(N, K, device), right), backend, device)


@pytest.mark.slow_except("torch", "nvfp4")
@pytest.mark.parametrize("format", FORMATS)
def test_rows_times_transposed_weights(format, backend, device):
    check_gemm(make_rows(136, device), cast(make_weights(136, 145, device), format).mT, backend, device)


@pytest.mark.parametrize(
    ("left", "right"),
    [*zip(SAME, SAME, strict=True), (E5M2, "fp8_tensorwise"), ("bf16", "nvfp4"), ("fp8", "bf16")],
    ids=str,
)
def test_wgrad(left, right, sizes, backend, device, dirty_memory):
    dy_q = spoil_unowned(cast(make_rows(130, device), left, axis=0, sizes=sizes), SIZES)
    x_q = spoil_unowned(
        cast(make_rows(17 if "mx" in right else 24, device), right, axis=0, sizes=sizes), SIZES
    )
    check_wgrad(dy_q, x_q, backend, device)


def test_hadamard_padding_is_contracted(sizes, backend, device):
    x, dy = make_rows(72, device), make_rows(24, device)
    options = {"hadamard": 64, "backend": "torch"}
    x_q, w_q = (
        quantize(x, "mxfp8", sizes=sizes, **options),
        quantize(make_weights(24, 72, device), "mxfp8", **options),
    )
    got = scaled_grouped_gemm(x_q, w_q, out_dtype=torch.float32, backend=backend)
    assert relative_error(got, reference.grouped_gemm(exact(x_q), exact(w_q), sizes=sizes)) < 2e-3
    columns = [quantize(t, "mxfp8", axis=0, sizes=sizes, **options) for t in (dy, x)]
    got = scaled_grouped_wgrad(*columns, backend=backend)
    assert relative_error(got[2], dy[130:133].double().T @ x[130:133].double()) < 0.05


def test_shared_weight_and_ungrouped_rows(backend, device):
    x, w = make_rows(48, device)[: sum(SIZES)], make_weights(20, 48, device)[0]
    check_gemm(cast(x, "nvfp4"), cast(w, "nvfp4"), backend, device)
    check_gemm(cast(x, "fp8_128x128"), cast(w, "fp8"), backend, device)


@pytest.mark.parametrize("dtype", PLAIN.values(), ids=str)
def test_bias_follows_the_global_scales(backend, dtype, sizes, device):
    x_q, w_q = cast(make_rows(48, device), "nvfp4", sizes=sizes), cast(make_weights(20, 48, device), "nvfp4")
    bias = (30 * torch.randn(20, 4, device=device)).to(dtype).T
    plan, target = plan_groups_torch(x_q.ends, ROWS), target_of(x_q.device, backend)
    got = grouped.gemm(Operand(x_q), Operand(w_q), plan, Epilogue(dtype, bias), target).y
    want = reference.grouped_gemm(exact(x_q), exact(w_q), sizes=sizes, bias=bias.double())
    assert got.dtype == dtype
    assert relative_error(got[:-6], want[:-6]) < max(torch.finfo(dtype).eps, 5e-6)


@pytest.mark.parametrize("format", ["fp8", "fp8_rowwise", "nvfp4"])
def test_no_rows(format, backend, device, dirty_memory):
    sizes = torch.zeros(2, dtype=torch.int32, device=device)
    x, w_q = torch.ones(0, 32, device=device).bfloat16(), cast(make_weights(16, 32, device, 2), format)
    assert scaled_grouped_gemm(cast(x, format, sizes=sizes), w_q, backend=backend).shape == (0, 16)
    columns = cast(x, format, axis=0, sizes=sizes)
    assert torch.equal(scaled_grouped_wgrad(columns, columns, backend=backend), x.new_zeros(2, 32, 32))


@pytest.mark.parametrize("format", ["fp8", "fp8_rowwise", "mxfp4"])
def test_any_strides(format, sizes, backend, device):
    def restride(q):
        flip = lambda t: torch.stack([t.view(torch.uint8) if t.itemsize == 1 else t] * 2, -1).mT  # noqa: E731
        data, scale = (flip(t.mT)[..., 0, :].mT.view(t.dtype) for t in (q.data, q.scale))
        return replace(q, data=data, scale=scale)

    x, w_q = make_rows(160, device), restride(cast(make_weights(20, 160, device), format))
    check_gemm(restride(cast(x, format, sizes=sizes)), w_q, backend, device)
    check_wgrad(x[:, :40:2], restride(cast(x[:, :24], format, axis=0, sizes=sizes)), backend, device)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_decoded_registers_are_not_reused_early(format, device):
    """That race spoils a few tiles in a few runs, so many tiles run, several times."""
    sizes = [300, 40, 20, 128] * 16
    x, w_q = make_rows(192, device, sizes), cast(torch.randn(len(sizes), 24, 192, device=device), format)
    for _ in range(10):
        check_gemm(x, w_q, "triton", device, sizes)


def test_offsets_past_int32(device):
    """A short view with a huge stride: only the pages that it touches take memory on a CPU."""
    w_q = cast(make_weights(16, 32, device, 3), "mxfp8")
    space = torch.empty(2**31 + 2**12, dtype=torch.uint8, device=device)
    far = space.as_strided((3, 16, 32), (2**30, 32, 1)).copy_(w_q.data.view(torch.uint8))
    x = make_rows(32, device, [1, 1, 1])[:3]
    check_gemm(x, replace(w_q, data=far.view(w_q.data.dtype)), "triton", device, [1, 1, 1])
    x_q = cast(x, "mxfp8")
    far = space.as_strided((3, 32), (2**30, 1)).copy_(x_q.data.view(torch.uint8))
    check_gemm(replace(x_q, data=far.view(x_q.data.dtype)), w_q, "triton", device, [1, 1, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["scale", "global_scale"])
def test_scales_whose_offsets_pass_int32(part, device):
    """The last output channel's scale lies more than 2^31 elements after the first's."""
    x_q, w_q = (cast(torch.randn(*shape, 128, device=device), "fp8_rowwise") for shape in ([3], [1, 16]))
    near = w_q.scale if part == "scale" else 1 + torch.rand(1, 16, device=device)
    far = near.new_empty_strided(near.shape, (1, 2**31 // 14, 1)[: near.ndim]).copy_(near)
    check_gemm(x_q, replace(w_q, **{part: far}), "triton", device, [3])


def test_fp8_with_a_global_scale(sizes, backend, device):
    """Hopper's fp8 kernels apply no global scale, so they must not be chosen."""
    w_q = cast(make_weights(16, 128, device), "fp8_128x128")
    scaled = replace(w_q, global_scale=2 + torch.rand(4, device=device))
    assert [describe(Operand(q), False, True).aligned for q in (w_q, scaled)] == [True, False]
    check_gemm(cast(make_rows(128, device), "fp8", sizes=sizes), scaled, backend, device)


@pytest.mark.parametrize("format", ["fp8", "fp8_rowwise", "fp8_tensorwise"])
def test_long_fp8_sums_reach_fp32(format, backend, device):
    """Without promotion Hopper is 33% low at 65,536. The interpreter has no short accumulator to test."""
    length = 65536 if device == "cuda" else 1024
    ones = torch.ones(length, 16, device=device).bfloat16()
    columns = cast(ones, format, axis=0, sizes=torch.tensor([length], device=device))
    positive, sizes = (
        cast(torch.rand(16, length, device=device).bfloat16(), format),
        columns.ends.clamp(max=16),
    )
    weights = cast(positive.dequantize()[None], "fp8_128x128" if format == "fp8" else format)
    for dtype, bound in tolerances(device, columns).items():
        dw = scaled_grouped_wgrad(columns, columns, out_dtype=dtype, backend=backend)
        assert relative_error(dw, torch.full_like(dw, length)) < 2 * bound
        y = scaled_grouped_gemm(positive, weights, sizes=sizes, out_dtype=dtype, backend=backend)
        assert relative_error(y, exact(positive) @ exact(weights)[0].T) < 2 * bound


@pytest.mark.slow_except("torch", "fp8")
@pytest.mark.parametrize("format", SAME)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
def test_range_and_non_finite_values(format, backend, device):
    sizes = torch.tensor([4, 4], device=device)
    x, w = torch.randn(8, 64, device=device).bfloat16(), make_weights(16, 64, device, 2)

    def gemm(x, w):
        return scaled_grouped_gemm(cast(x, format, sizes=sizes), cast(w, format), backend=backend)

    base = gemm(x, w)
    assert torch.equal(gemm(x * 2.0**-70, w * 2.0**40), base * 2.0**-30)
    for bad in torch.nan, torch.inf:
        x[1, 5] = bad
        got = gemm(x, w)
        assert not got[1].isfinite().any()
        assert torch.equal(got[4:], base[4:])


@pytest.mark.parametrize("format", [Format("e4m3", 32), Format("e5m2", 32), "mxfp4", "nvfp4"], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
def test_every_code_decodes_exactly(format, device):
    w_q = cast(torch.ones(1, 256, 32, device=device).bfloat16(), format)
    w_q.data.view(torch.uint8)[0, :, 0] = torch.arange(256, device=device)
    identity, sizes = torch.eye(32, device=device).bfloat16(), torch.tensor([32], device=device)
    got = scaled_grouped_gemm(identity, w_q, sizes=sizes, out_dtype=torch.float32, backend="triton")
    torch.testing.assert_close(got[0], w_q.dequantize()[0, :, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("both", [False, True])
def test_subnormal_nvfp4_scales_decode_exactly(both, dtype, backend, device):
    w_q = cast(torch.randn(1, 16, 32, device=device).bfloat16(), "nvfp4")
    w_q.scale.view(torch.uint8)[0] = torch.arange(16, device=device)[:, None]
    w_q = replace(w_q, global_scale=torch.ones(1, device=device))
    x, sizes = 2688 * torch.eye(32, device=device, dtype=dtype), torch.tensor([32], device=device)
    x_q = cast(x, "nvfp4") if both else x
    got = scaled_grouped_gemm(x_q, w_q, sizes=sizes, out_dtype=torch.float32, backend=backend)
    assert got[:, 1:8].any(0).all() and torch.equal(got, 2688 * w_q.dequantize()[0].T)


def test_registered_op(sizes, device):
    x = make_rows(32, device).nan_to_num()
    x_q, columns = cast(x, "nvfp4", sizes=sizes), cast(x, "fp8", axis=0, sizes=sizes)
    w_q = cast(make_weights(16, 32, device), "mxfp4")
    assert opcheck(lambda: scaled_grouped_gemm(x_q, w_q, backend="triton")) == {"scaled_gemm"}
    assert opcheck(lambda: scaled_grouped_wgrad(x, columns, backend="triton")) == {"scaled_gemm"}


@pytest.mark.slow_except("triton-fp8")
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_fullgraph(format, sizes, backend, device):
    def both(x_q, w_q, columns):
        return scaled_grouped_gemm(x_q, w_q, backend=backend), scaled_grouped_wgrad(
            columns, columns, backend=backend
        )

    x = make_rows(32, device)
    args = (
        cast(x, format, sizes=sizes),
        cast(make_weights(16, 32, device), format),
        cast(x, format, axis=0, sizes=sizes),
    )
    for got, want in zip(
        torch.compile(both, fullgraph=True, backend="aot_eager")(*args), both(*args), strict=True
    ):
        assert want.any() and torch.equal(got, want)


@pytest.mark.slow
def test_inductor(sizes, device):
    x = make_rows(64, device)
    check_gemm(cast(x, "nvfp4", sizes=sizes), cast(make_weights(16, 64, device), "mxfp4"), "inductor", device)
    columns = cast(x, "fp8_rowwise", axis=0, sizes=sizes)
    check_wgrad(columns, columns, "inductor", device)


def test_bad_input_is_named(sizes, device):
    x, w = make_rows(32, device), make_weights(16, 32, device)
    x_q, w_q, columns = cast(x, "fp8", sizes=sizes), cast(w, "fp8"), cast(x, "fp8", axis=0, sizes=sizes)
    cases = {
        "neither x_q nor w_q": lambda: scaled_grouped_gemm(x, w, sizes=sizes),
        "w_q must come from quantize": lambda: scaled_grouped_gemm(x_q, w_q.data),
        r"x_q must be \[M, K\]": lambda: scaled_grouped_gemm(x[:, :16], w_q, sizes=sizes),
        "axis=-1; got axis=0": lambda: scaled_grouped_gemm(columns, w_q),
        "exactly one of sizes and ends": lambda: scaled_grouped_gemm(x, w_q),
        "w_q holds 3 groups": lambda: scaled_grouped_gemm(x_q, w[:3]),
        "x_q was cast with other groups": lambda: scaled_grouped_gemm(x_q, w_q, sizes=sizes[:3]),
        "w_q was cast as grouped rows": lambda: scaled_grouped_gemm(x_q, x_q),
        "Hadamard transform cancels only": lambda: scaled_grouped_gemm(x_q, cast(w, "fp8", hadamard=16)),
        r"w_q\.scale must be": lambda: scaled_grouped_gemm(x_q, replace(w_q, scale=w_q.scale[:, :8])),
        r"x_q\.data must be": lambda: scaled_grouped_wgrad(
            columns, replace(columns, data=columns.data[:128])
        ),
        "out_dtype must be": lambda: scaled_grouped_gemm(x_q, w_q, out_dtype=torch.int32),
        "x_q requires a gradient": lambda: scaled_grouped_gemm(x.clone().requires_grad_(), w_q, sizes=sizes),
        "dy_q must be cast along each group's rows": lambda: scaled_grouped_wgrad(x_q, columns),
        "different groups": lambda: scaled_grouped_wgrad(columns, cast(x, "fp8", axis=0, sizes=sizes[:2])),
    }
    for message, call in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_routes():
    fp8, mxfp4, nvfp4 = FORMATS["fp8"], FORMATS["mxfp4"], FORMATS["nvfp4"]
    gpus = 80, 89, 90, 100
    assert [route(fp8, fp8, c) for c in gpus] == [Route.DECODED, Route.FP8, Route.FP8, Route.FP8]
    assert [route(nvfp4, nvfp4, c) for c in gpus] == [*[Route.DECODED] * 3, Route.BLOCK_SCALED]
    assert route(FORMATS["mxfp8"], mxfp4, 100) is route(mxfp4, mxfp4, 120) is Route.BLOCK_SCALED
    assert route(FORMATS["mxfp8"], mxfp4, 120) is Route.DECODED
    assert route(mxfp4, nvfp4, 100) is route(None, mxfp4, 100) is route(fp8, None, 90) is Route.DECODED
