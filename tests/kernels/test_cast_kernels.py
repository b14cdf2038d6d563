"""The Triton casts give the bits of their fallbacks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

from moe_gg import Activation
from moe_gg.formats import FORMATS, Format, round_up, stored_values
from moe_gg.kernels.cast import fallback
from moe_gg.kernels.cast import launcher as casts
from moe_gg.kernels.epilogue.alone import finish
from moe_gg.kernels.epilogue.request import Casts, Epilogue
from moe_gg.kernels.plan import COMPACT_ROWS, plan_groups_torch, plan_routes_torch
from moe_gg.recipe import PRESETS, Cast, Product
from moe_gg.runtime.target import FALLBACKS, target_of

pytestmark = pytest.mark.usefixtures("dirty_memory")

ROW_CASTS = {name: Cast(format) for name, format in FORMATS.items() if format.block_rows == 1} | {
    "e5m2_tensor": Cast(Format("e5m2", "tensor")),
    "fp8_pow2_stochastic": Cast(Format("e4m3", 128, "pow2"), "stochastic"),
    "mxfp8_floor": Cast(Format("e4m3", 32, "floor")),
    "mxfp4_training": PRESETS["mxfp4"].wgrad.left,
    "nvfp4_training": PRESETS["nvfp4"].wgrad.left,
}
CASTS = ROW_CASTS | {name: Cast(format) for name, format in FORMATS.items() if format.block_rows > 1}


MX = {name: CASTS[name] for name in ("mxfp8", "mxfp8_floor", "mxfp4", "mxfp4_training")}


def varied(*shape, device, dtype=torch.bfloat16):
    """Rows and columns of different sizes, so that a scale in the wrong place shows."""
    sizes = 2 ** (2 * torch.randn(*shape[:-1], 1)) * 2 ** torch.randn(shape[-1])
    return (torch.randn(shape) * sizes).to(device, dtype)


def assert_same(got, want, plan=None, inexact=False):
    """Compares all that is defined: the rows that have a group, or the tiles in use."""
    assert (got.format, got.shape, got.axis, got.length) == (want.format, want.shape, want.axis, want.length)
    for name in ("data", "scale", "global_scale"):
        a, b = getattr(got, name), getattr(want, name)
        assert (a is None) == (b is None)
        if a is None:
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if plan is not None and name != "global_scale":
            if got.axis == -1:
                a, b = (t[: plan.groups[-1, 1]] for t in (a, b))
            elif name == "data" or got.format.span:
                a, b = (t[: len(t) // len(plan.tiles) * plan.groups[-1, 3]] for t in (a, b))
        if inexact and name == "data":  # by value: a clamped gradient is a zero of either sign
            a, b = a.float(), b.float()
        if a.element_size() == 1:
            a, b = a.view(torch.uint8), b.view(torch.uint8)
        # A last bit of a sigmoid, or of a Hadamard sum, now and then decides a rounding.
        assert (a != b).sum() <= (1 + 5e-3 * a.numel() if inexact or got.hadamard else 0), name
    got, want = got.dequantize(), want.dequantize()
    assert torch.equal(got, want) or relative_error(got, want) < 0.01


def check_rows(x, plan, rows, columns, **options):
    options["seed"] = torch.randint(-(2**63), 2**63 - 1, (1,), device=x.device)
    got, want = (f(x, plan, rows, columns, **options) for f in (casts.cast_rows, fallback.cast_rows_torch))
    for cast, a, b in zip((rows, columns), got, want, strict=True):
        assert (a is None) == (b is None) == (cast is None)
        if cast is not None:
            assert_same(a, b, plan)


def check_weight(w, cast, **options):
    options["seed"] = torch.randint(-(2**63), 2**63 - 1, (1,), device=w.device)
    assert_same(casts.cast_weight(w, cast, **options), fallback.cast_weight_torch(w, cast, **options))


@pytest.mark.slow_except("fp8", "mxfp4_training")
@pytest.mark.parametrize("name", ROW_CASTS)
def test_grouped_rows_along_both_axes(name, device):
    x = varied(190, 171, device=device)
    x[177:] = torch.nan
    plan = plan_groups_torch(torch.tensor([133, 133, 134, 177], device=device), len(x))
    check_rows(x, plan, ROW_CASTS[name], ROW_CASTS[name])


@pytest.mark.slow_except("fp8-False", "mxfp8-True")
@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("name", ["fp8", "fp8_rowwise", "mxfp8", "mxfp4", "nvfp4"])
def test_gathered_gradients_of_each_recipe(name, decoded, device):
    plan = plan_routes_torch(torch.randint(-1, 3, (70, 2), device=device), 3)
    rows, columns = PRESETS[name].dgrad.left, PRESETS[name].wgrad.left
    check_rows(varied(70, 144, device=device), plan, rows, columns, gather=True, decoded=decoded)


@pytest.mark.slow_except("fp8-True")
@pytest.mark.parametrize(("rows", "gather"), [(None, True), ("fp8", True), ("fp8", False)])
def test_fp8_in_whole_blocks(rows, gather, device):
    plan = plan_routes_torch(torch.randint(-1, 2, (210, 2), device=device), 3)
    x = varied(210 if gather else 420, 256, device=device)
    check_rows(x, plan, CASTS.get(rows), CASTS["fp8"], gather=gather)


@pytest.mark.slow_except("256", "171")
@pytest.mark.parametrize("width", [256, 144, 171])
def test_grouped_columns_in_square_blocks(width, device):
    plan = plan_routes_torch(torch.randint(-1, 2, (210, 2), device=device), 3)
    check_rows(varied(210, width, device=device), plan, None, CASTS["fp8_128x128"], gather=True)


@pytest.mark.slow_except("fp8-True")
@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("name", ["fp8", "fp8_128x128", "fp8_rowwise", "fp8_tensorwise"])
def test_compact_columns_hold_the_padded_ones_bytes(name, gather, device):
    ids = torch.arange(6, device=device).repeat_interleave(
        torch.tensor([17, 0, 1, 143, 16, 31], device=device)
    )
    plan, x = plan_routes_torch(ids[:, None], 6), varied(len(ids), 144, device=device)
    compact, padded = (
        casts.cast_rows(x, each, None, CASTS[name], gather=gather)[1]
        for each in (plan._replace(alignment=COMPACT_ROWS), plan)
    )
    assert len(compact.data) == len(x) + 6 * 16
    for group, (first, end, tile, end_tile) in enumerate(plan.groups.tolist()):
        start, count = (first // 16 + group) * 16, round_up(end - first, 16)
        got, want = compact.data[start:][:count], padded.data[128 * tile :][:count]
        assert torch.equal(got.float(), want.float())
        scales = slice(tile, end_tile) if compact.format.span else group
        assert torch.equal(compact.scale[scales], padded.scale[scales])


@pytest.mark.slow_except("fp8")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["fp8", "fp8_rowwise", "nvfp4"])
def test_both_layouts_of_a_weight_from_one_read(name, transposed, device):
    w, recipe = varied(2, 150, 139, device=device, dtype=torch.float32), PRESETS[name]
    w, both, decoded = w.mT if transposed else w, (recipe.forward.right, recipe.dgrad.right), name == "nvfp4"
    for got, source, cast in zip(casts.cast_weight_both(w, both, decoded), (w, w.mT), both, strict=True):
        assert_same(got, fallback.cast_weight_torch(source, cast, decoded=decoded))


@pytest.mark.slow_except("fp8_128x128", "nvfp4_16x16-False")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", CASTS)
def test_weights(name, transposed, device):
    w = varied(2, 150, 139, device=device)
    check_weight(w.mT if transposed else w, CASTS[name])


@pytest.mark.parametrize("transposed", [False, True])
def test_square_blocks_of_aligned_fp32_weights(transposed, device):
    w = varied(2, 128, 128, device=device).float()
    check_weight(w.mT if transposed else w, CASTS["nvfp4_16x16"])


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("largest", [1.0, 2.0**-108, 2.0**-115])
def test_subnormal_nvfp4_scales(largest, decoded, device):
    sizes = largest * 2.0 ** -torch.arange(0, 24, 0.5, device=device)[:, None]
    check_weight(torch.randn(1, 48, 64, device=device) * sizes, CASTS["nvfp4"], decoded=decoded)


@pytest.mark.slow_except("fp8_128x128")
@pytest.mark.parametrize("shape", [(1, 300, 64), (9, 20, 64)], ids=["by channels", "by experts"])
@pytest.mark.parametrize("name", ["fp8_128x128", "fp8_tensorwise", "nvfp4_16x16", "nvfp4_training"])
def test_a_weight_that_the_fallback_casts_in_pieces(name, shape, device):
    check_weight(varied(*shape, device=device), CASTS[name])


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4_training", "nvfp4_16x16"])
def test_decoded_weights_are_the_packed_ones_decoded(name, device):
    w, seed = varied(2, 40, 75, device=device).mT, torch.tensor([7], device=device)
    check_weight(w, CASTS[name], decoded=True)
    packed, decoded = (casts.cast_weight(w, CASTS[name], seed=seed, decoded=d) for d in (False, True))
    assert torch.equal(stored_values(packed), decoded.data.float())


@pytest.mark.slow_except("mxfp4_training")
@pytest.mark.parametrize("name", MX)
def test_mx_rewritten_as_fp8(name, device):
    gemm = Product(MX[name], MX[name]).as_fp8("dgrad")
    plan = plan_routes_torch(torch.randint(-1, 2, (70, 2), device=device), 2)
    check_rows(varied(70, 144, device=device), plan, gemm.left, gemm.left, gather=True)
    check_weight(varied(1, 100, 139, device=device).mT, gemm.right)


@pytest.mark.parametrize("name", MX)
def test_rewriting_moves_only_values_far_below_their_blocks_largest(name):
    """Each becomes a nearest value of E4M3's grid, whose subnormals are 2^-9 of the scale apart."""
    w = varied(1, 128, 256, device="cpu") * 2.0 ** torch.arange(0, -16, -2).repeat_interleave(32)
    seed, gemm = torch.tensor([7]), Product(MX[name], MX[name]).as_fp8("dgrad")
    exact = stored_values(mx := fallback.cast_weight_torch(w, MX[name], seed=seed))
    factor = 1 if mx.global_scale is None else mx.global_scale
    for cast in gemm.left, gemm.right:
        q = fallback.cast_weight_torch(w, cast, seed=seed)
        assert (q.data.dtype, q.global_scale) == (torch.float8_e4m3fn, None)
        scale = (q.scale / factor).repeat_interleave(cast.format.block_rows, 1).repeat_interleave(128, 2)
        assert (scale.frexp().mantissa == 0.5).all()
        error, representable = (q.data.float() - exact / scale).abs(), exact / scale % 2**-9 == 0
        assert not error[representable].any() and error.max() <= 2**-10
        assert relative_error(q.dequantize(), mx.dequantize()) < 1e-4


@pytest.mark.slow_except("nvfp4")
@pytest.mark.parametrize("name", ["fp8", "e5m2_tensor", "mxfp8", "mxfp8_floor", "mxfp4", "nvfp4"])
def test_every_finite_bf16_value(name, device):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    values = torch.where(values.isfinite(), values, 0)
    check_weight(values.view(4, 32, 512), CASTS[name])


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 15, 33, 127, 128, 129]), min_size=1, max_size=3),
    spare=st.integers(0, 3),
    width=st.integers(1, 140),
    layout=st.sampled_from(["contiguous", "transposed", "sliced", "broadcast"]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    rows=st.sampled_from([None, *ROW_CASTS]),
    columns=st.sampled_from([None, *ROW_CASTS]),
)
def test_any_shape_and_strides(sizes, spare, width, layout, dtype, rows, columns, device):
    torch.manual_seed(0)
    x = varied(sum(sizes) + spare, 2 * width, device=device, dtype=dtype)
    x = {
        "contiguous": x[:, :width].contiguous(),
        "transposed": x[:, :width].T.contiguous().T,
        "sliced": x[:, 1::2],
        "broadcast": x[:, :1].expand(-1, width),
    }[layout]
    plan = plan_groups_torch(torch.tensor(sizes, device=device).cumsum(0), len(x))
    check_rows(x, plan, ROW_CASTS.get(rows), ROW_CASTS.get(columns))


@pytest.mark.slow_except("few-True-False")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("ids", [[7, 2], [0, 0, 2], [1] * 130 + [6]], ids=["a token", "few", "two tiles"])
def test_given_a_plan_only_experts_with_rows_are_cast(ids, routed, transposed, device, dirty_memory):
    w, ids = varied(8, 128, 128, device=device), torch.tensor(ids, device=device)
    w, sizes = w.mT if transposed else w, ids.bincount(minlength=8)
    plan = plan_routes_torch(ids[None], 8) if routed else plan_groups_torch(sizes.cumsum(0), len(ids))
    some, whole = (casts.cast_weight(w, CASTS["fp8"], plan=p).dequantize() for p in (plan, None))
    assert torch.equal(some[sizes > 0], whole[sizes > 0]) and whole.any() and some[sizes == 0].isnan().all()


def test_stochastic_rounding_without_a_seed_is_an_error(device):
    for cast_weight in casts.cast_weight, fallback.cast_weight_torch:
        with pytest.raises(ValueError, match="needs a seed"):
            cast_weight(torch.ones(1, 4, 32, device=device), CASTS["mxfp4_training"])


@pytest.mark.slow_except("activation1")
@pytest.mark.parametrize(
    ("activation", "width", "name", "weighted", "decoded", "square"),
    [
        (Activation(), 256, "fp8", True, False, True),
        (Activation("gelu"), 128, "fp8", False, False, False),
        (Activation(), 128, "mxfp8_as_fp8", True, False, False),
        (Activation("relu2", gated=False), 139, "fp8", False, False, True),
        (Activation(limit=1.0, alpha=1.702, offset=1.0), 128, "mxfp8", True, True, False),
    ],
)
def test_casts_fused_with_the_activation(activation, width, name, weighted, decoded, square, device):
    gemm = PRESETS["mxfp8"].wgrad.as_fp8("wgrad") if name == "mxfp8_as_fp8" else PRESETS[name].wgrad
    cast, plan = gemm.left, plan_routes_torch(torch.randint(-1, 2, (220, 2), device=device), 3)
    end, p = plan.groups[-1, 1], torch.rand(220, 2, device=device) if weighted else None
    h = torch.randn(440, width * (1 + activation.gated), device=device, dtype=torch.bfloat16)
    da = varied(440, width, device=device)
    h[end:], da[end:] = torch.nan, torch.nan
    forward = Epilogue(h.dtype, None, activation, casts=Casts(cast, decoded=decoded))
    a_cast = gemm.right if square else cast
    backward = Epilogue(h.dtype, None, activation, not weighted, Casts(a_cast, cast, cast), h, p)

    def cast_both(x, decoded=False):
        return fallback.cast_rows_torch(x, plan, cast, cast, decoded=decoded)

    a_rows = finish(h, plan, forward, target_of(h.device)).a_cast
    assert_same(a_rows, cast_both(finish(h, plan, forward, FALLBACKS).a, decoded)[0], plan, inexact=True)
    dh, a, dp, *_ = finish(da, plan, backward, FALLBACKS)
    kept, _, dp_parts, dh_casts, a_columns = finish(da, plan, backward, target_of(h.device))
    fallbacks = *cast_both(dh), fallback.cast_rows_torch(a, plan, None, a_cast)[1]
    for ours, wanted in zip([*dh_casts, a_columns], fallbacks, strict=True):
        assert_same(ours, wanted, plan, inexact=True)
    if weighted:
        assert kept is None and relative_error(dp_parts[:end].sum(1), dp[:end, 0]) < 1e-5
    else:
        assert dp_parts is None and relative_error(kept[:end], dh[:end]) < 1e-3
