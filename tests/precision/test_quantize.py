"""`quantize` and `quantize_both`, as users call them."""

import io
from dataclasses import replace
from functools import partial

import pytest
import torch
from ops import opcheck
from support import relative_error, sqnr

from moe_gg import Format, Quantized, quantize, quantize_both
from moe_gg.formats import FORMATS

GROUPABLE = [name for name, format in FORMATS.items() if format.block_rows == 1]
MXFP4_FLOOR = Format("e2m1", 32, "floor")


def least_sqnr(name):
    """Of one cast of Gaussian values: 3 dB above a GEMM's, less a margin."""
    return 17.5 if FORMATS[name].element == "e2m1" else 30.5


def stored(q):
    parts = q.data, q.scale, q.global_scale
    return [
        part.view(torch.uint8) if part.element_size() == 1 else part for part in parts if part is not None
    ]


def same(a, b):
    return all(torch.equal(x, y) for x, y in zip(stored(a), stored(b), strict=True))


@pytest.mark.slow_except("torch", "shape0-fp8", "shape1-nvfp4")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(70, 141), (2, 45, 67)])
@pytest.mark.usefixtures("dirty_memory")
def test_round_trip_along_each_axis(name, shape, backend, device):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    for axis, q in zip((-1, -2), quantize_both(x, name.upper(), backend=backend), strict=True):
        assert (q.shape, q.format, q.axis % x.ndim, q.ends) == (shape, FORMATS[name], axis % x.ndim, None)
        assert least_sqnr(name) < sqnr(q.dequantize(), x) < least_sqnr(name) + 4
        assert torch.equal(q.mT.dequantize(), q.dequantize().mT)
        assert same(q, quantize(x, name, axis=axis, backend="torch"))


@pytest.mark.slow_except("torch", "fp8")
@pytest.mark.parametrize("name", GROUPABLE)
@pytest.mark.usefixtures("dirty_memory")
def test_no_scale_spans_two_groups_or_sees_the_rows_of_none(name, backend, device):
    x = torch.randn(40, 64, device=device, dtype=torch.bfloat16)
    x[:20] *= 2.0**14
    x[20:32] *= 2.0**-10
    x[32:] = torch.nan
    sizes = torch.tensor([20, 0, 12], device=device)
    for axis, q in zip((-1, 0), quantize_both(x, name, sizes=sizes, backend=backend), strict=True):
        values = q.dequantize()
        assert q.ends.tolist() == [20, 20, 32]
        assert torch.equal(values[20:32], quantize(x[20:32], name, axis=axis, backend="torch").dequantize())
        assert sqnr(values[20:32], x[20:32]) > least_sqnr(name) - 1
        assert not values[32:].any()
        assert same(q, quantize(x, name, axis=axis, ends=sizes.cumsum(0), backend="torch"))


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("name", FORMATS)
def test_scaling_by_a_power_of_two_scales_the_result(name, backend, device):
    """Each weight of the stack has another size, so a scale shared between them would fail too."""
    powers = 2.0 ** torch.tensor([0, -100, -66, -33, -14, 12, 100], device=device)[:, None, None]
    x = torch.randn(4, 32, device=device)
    x[1] = 0
    values = quantize((x * powers).bfloat16(), name, backend=backend).dequantize()
    assert torch.equal(values, values[0] * powers)
    assert sqnr(values[0], x) > least_sqnr(name) - 2 and not values[:, 1].any()


@pytest.mark.parametrize(("power", "least"), [(-16, 17.5), (-17, 17)])
def test_nvfp4_keeps_rows_far_below_the_largest(power, least, backend, device):
    x = torch.randn(64, 256, device=device)
    x[32:] *= 2.0**power
    assert sqnr(quantize(x, "nvfp4", backend=backend).dequantize()[32:], x[32:]) > least


@pytest.mark.parametrize(("span", "rule"), [(32, "bf16"), (128, "fp16"), (32, "fp32")])
def test_int4_decodes_exactly_along_each_axis(span, rule):
    format, codes = Format("int4", span, rule), torch.randint(16, (2, 24, 160))
    scale = torch.randn(2, 24, -(-160 // span)).to(format.scale_dtype)
    q = Quantized((codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scale, None, format, (2, 24, 160))
    want = (codes - 8) * scale.float().repeat_interleave(span, -1)[..., :160]
    assert torch.equal(q.dequantize(), want) and torch.equal(q.mT.dequantize(), want.mT)
    assert Format.from_spec(format.spec) == format


def test_a_global_scale_for_each_channel_follows_its_channel():
    q = replace(quantize(torch.randn(2, 96, 96), "nvfp4"), global_scale=None)  # decoded in several pieces
    factors = torch.rand(2, 96)
    want, q = q.dequantize() * factors[..., None], replace(q, global_scale=factors)
    assert torch.equal(q.dequantize(), want) and torch.equal(q.mT.dequantize(), want.mT)


def test_parts_that_do_not_fit_the_format_are_not_decoded():
    x = torch.randn(8, 64)
    q, nvfp4 = quantize(x, "mxfp8"), quantize(x, "nvfp4")
    for wrong, part in [
        (replace(q, scale=q.scale.view(torch.uint8)), "scale"),  # as checkpoints hold it
        (replace(q, data=q.data.view(torch.uint8)), "data"),
        (replace(q, format="fp8"), "scale"),
        (replace(nvfp4, format="mxfp4"), "scale"),
    ]:
        with pytest.raises(ValueError, match=f"Quantized.{part} must be"):
            wrong.dequantize()
    assert relative_error(replace(q, scale=q.scale.float()).dequantize(), x) < 0.04
    assert relative_error(replace(nvfp4, global_scale=nvfp4.global_scale[0]).dequantize(), x) < 0.12


def test_a_format_is_given_by_name():
    q = quantize(torch.randn(2, 32, 64), "mxfp4")
    assert torch.equal(replace(q, format="MXFP4").dequantize(), q.dequantize())
    with pytest.raises(ValueError, match="format must be one of"):
        replace(q, format="fp6")


@pytest.mark.parametrize("name", GROUPABLE)
def test_survives_saving_and_moving_with_its_layout(name, device):
    x, sizes = torch.randn(40, 70), torch.tensor([9, 20])
    for q in quantize_both(x, name, sizes=sizes, hadamard=16):
        torch.save({"q": q}, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))["q"].to(device)
        assert same(loaded.to("cpu"), q) and torch.equal(loaded.to("cpu").dequantize(), q.dequantize())
        for place, moved in (device, loaded), ("meta", q.to("meta")):
            layouts = {key: (part.device.type, part.stride()) for key, part in moved.parts.items()}
            assert layouts == {key: (place, part.stride()) for key, part in q.parts.items()}
    with pytest.raises(TypeError, match="call dequantize"):
        q.to(torch.float32)


@pytest.mark.slow_except("torch", "fp8")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
def test_zeros_stay_zero_and_overflow_stays_visible(name, backend, device):
    x = torch.randn(5, 4, 32, device=device, dtype=torch.bfloat16)
    x[0], x[1, 2, 3], x[2, 2, 3], x[3, 2, 3] = 0, torch.nan, torch.inf, -torch.inf
    for q in quantize_both(x, name, backend=backend):
        values = q.dequantize()
        assert not values[0].any()
        assert not values[1:4, 2, 3].isfinite().any()
        assert sqnr(values[4], x[4]) > least_sqnr(name) - 2


@pytest.mark.parametrize("shape", [(0, 32), (5, 0), (0, 4, 32), (2, 0, 32)])
@pytest.mark.parametrize("name", ["fp8", "fp8_tensorwise", "nvfp4"])
@pytest.mark.usefixtures("dirty_memory")
def test_empty_tensors(name, shape, backend, device):
    x = torch.ones(shape, device=device)
    groups = {"sizes": torch.tensor([len(x), 0], device=device)} if x.ndim == 2 else {}
    for options in {}, groups:
        for q in quantize_both(x, name, backend=backend, **options):
            assert q.dequantize().shape == shape


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("size", [16, 32, 64])
def test_hadamard_spreads_an_outlier_cancels_in_gemms_and_is_undone(size, backend, device):
    x, sizes = torch.randn(50, 75, device=device, dtype=torch.bfloat16), torch.tensor([19, 31], device=device)
    for q in quantize_both(x, "mxfp8", sizes=sizes, hadamard=size, backend=backend):
        assert sqnr(q.dequantize(), x) > 30.5
    q = quantize(torch.eye(size, device=device), "fp8", hadamard=size, backend=backend)
    rotation = q.data.float() * q.scale
    assert relative_error(rotation.abs(), torch.full_like(rotation, size**-0.5)) < 2e-3
    assert relative_error(rotation @ rotation.T, torch.eye(size)) < 4e-3
    assert rotation[:, 0].min() < 0 < rotation[:, 0].max()  # the random signs


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("format", ["mxfp4", MXFP4_FLOOR, "nvfp4", "fp8", Format("e5m2", "row")], ids=str)
def test_stochastic_mean_converges_to_the_input(format, backend, device):
    row = torch.randn(32, device=device).clamp(-3, 3)
    row[::16] = 3.5  # NVFP4's block scales are then exact, so that nothing clips
    x = row.expand(2048, -1)
    values = quantize(x, format, rounding="stochastic", backend=backend).dequantize()
    assert relative_error(values.mean(0), row) < 2 * relative_error(values, x) / len(x) ** 0.5


def test_stochastic_errors_are_independent(backend, device):
    x = torch.full((256, 256), 1.25, device=device)
    x[::32], x[:, ::32] = 6, 6
    casts = quantize_both(x, "mxfp4", rounding="stochastic", backend=backend)
    rows, columns = ((q.dequantize() - x)[x != 6].view(248, 248) * 4 for q in casts)
    assert rows.unique().tolist() == columns.unique().tolist() == [-1, 1]
    for pair in rows, rows * columns, rows * columns.T, rows[1:] * rows[:-1], rows[:, 1:] * rows[:, :-1]:
        assert pair.mean().abs() < 0.02
    for axis in 0, 1:
        assert 0.7 < rows.sum(axis).var() / 248 < 1.4


def test_noise_follows_torchs_generator(backend, device):
    def cast():
        return quantize(x, "nvfp4", rounding="stochastic", backend=backend)

    x = torch.randn(16, 64, device=device)
    torch.manual_seed(1)
    first, second = cast(), cast()
    torch.manual_seed(1)
    assert same(first, cast()) and not same(first, second)


@pytest.mark.gpu
def test_noise_changes_between_graph_replays(backend):
    x, graph = torch.randn(16, 64, device="cuda"), torch.cuda.CUDAGraph()
    quantize(x, "nvfp4", rounding="stochastic", backend=backend)
    with torch.cuda.graph(graph):
        q = quantize(x, "nvfp4", rounding="stochastic", backend=backend)
    graph.replay()
    first = q.dequantize()
    graph.replay()
    assert not torch.equal(first, q.dequantize()) and min(sqnr(first, x), sqnr(q.dequantize(), x)) > 15


@pytest.mark.gpu
def test_offsets_past_int32():
    storage = torch.empty(2**31 + 256, device="cuda", dtype=torch.bfloat16)
    for shape, strides in ((3, 128), (2**30, 1)), ((128, 3), (1, 2**30)), ((3, 2, 64), (2**30, 64, 1)):
        x = storage.as_strided(shape, strides).normal_()
        assert all(map(same, quantize_both(x, "fp8"), quantize_both(x.contiguous(), "fp8", backend="torch")))


@pytest.mark.slow
def test_traces_as_one_graph_for_any_row_count(backend, device):
    def cast(x, sizes):
        return quantize_both(x, "nvfp4", sizes=sizes, hadamard=16, backend=backend)

    compiled = torch.compile(cast, fullgraph=True, backend="aot_eager")
    for rows in 40, 150:
        x, sizes = torch.randn(rows, 48, device=device), torch.tensor([9, rows - 12], device=device)
        assert all(map(same, compiled(x, sizes), cast(x, sizes)))


@pytest.mark.slow
def test_inductor_equals_torch(device):
    x, sizes = torch.randn(40, 64, device=device, dtype=torch.bfloat16), torch.tensor([9, 20], device=device)
    results = []
    for backend in "torch", "inductor":
        torch.manual_seed(0)
        results.append(quantize_both(x, "mxfp4", sizes=sizes, rounding="stochastic", backend=backend))
    assert all(map(same, *results))


@pytest.mark.slow_except("mxfp8")
@pytest.mark.parametrize(
    ("name", "shape", "ends"),
    [("fp8", (20, 150), [3, 15]), ("nvfp4", (20, 50), None), ("mxfp8", (2, 9, 40), None)],
)
def test_registered_op(name, shape, ends, device):
    x, ends = torch.randn(shape, device=device), ends and torch.tensor(ends, device=device)
    call = partial(quantize_both, x, name, ends=ends, backend="triton")
    assert opcheck(call, test_utils=("test_schema", "test_faketensor")) == {"cast"}


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (torch.ones(4, 32), "fp6", {}, "format must be one of 'fp8'.*got 'fp6'"),
        (torch.ones(4, 32), Format("int4", 32), {}, 'nothing is cast to int4.*use "nvfp4"'),
        (torch.ones(4, 32), "fp8", {"rounding": None}, "rounding must be one of 'nearest', 'stochastic'"),
        (torch.ones(4, 32), "fp8", {"hadamard": 24}, "hadamard must be one of 16, 32, 64; got 24"),
        (torch.ones(2, 4, 32), "fp8", {"axis": 0}, "axis must be one of the last two"),
        (
            torch.ones(2, 4, 32),
            "fp8",
            {"sizes": torch.tensor([2, 2])},
            "a stack is grouped by its first axis",
        ),
        (torch.ones(4, 32), "nvfp4_16x16", {"sizes": torch.tensor([2, 2])}, "are for weights"),
        (torch.ones(4, 32), "fp8", {"sizes": torch.tensor([2, 3])}, "cover 5 rows"),
        (torch.ones(32), "fp8", {}, "must be a matrix"),
        (torch.ones(4, 32).int(), "fp8", {}, "floating-point tensor.*int32"),
    ],
)
def test_bad_arguments_are_named(x, format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize(x, format, **options)
