"""What other GPUs would launch, run on this machine: their tiles, stages, routes and decoders."""

import collections
from dataclasses import replace

import pytest
import torch
from cases import GPT_OSS, check, experts_inputs, run, uneven
from support import relative_error

import moe_gg
from moe_gg import Activation, Quantized, quantize
from moe_gg.kernels.cast.fallback import cast_rows_torch
from moe_gg.kernels.epilogue.request import Epilogue, Update
from moe_gg.kernels.gemm import grouped, portable, portable_quantized, select, thin
from moe_gg.kernels.gemm.operands import Operand, route
from moe_gg.kernels.plan import plan_routes_torch
from moe_gg.recipe import Cast
from moe_gg.runtime import target, triton
from moe_gg.runtime.launch import listener
from moe_gg.runtime.target import FALLBACKS, Target, target_of

pytestmark = pytest.mark.usefixtures("dirty_memory")
BF16, SWIGLU = torch.bfloat16, Activation()
# Two tiles, an idle expert, and heights for each of the decoding kernel's levels.
SIZES = [150, 0, 50, 128]
E, R, T = len(SIZES), sum(SIZES), sum(SIZES) // 2
# A decoded weight, both halves of h and each result are rounded to bf16, by 0.002 each.
BOUND = 0.008


def routes(device):
    ids = torch.arange(E).repeat_interleave(torch.tensor(SIZES))
    return ids[torch.randperm(R)].view(T, 2).to(device)


@pytest.fixture
def plan(device):
    return plan_routes_torch(routes(device), E)


@pytest.fixture
def draw(device):
    return lambda *shape: uneven(*shape, device=device, dtype=BF16, std=shape[-1] ** -0.5 if shape[2:] else 1)


@pytest.fixture
def launched(monkeypatch):
    """Each kernel that was launched, compiled. The interpreter gives None."""
    kernels = []
    monkeypatch.setattr(listener, "on_launch", lambda compiled, grid, arguments: kernels.append(compiled))
    return kernels


@pytest.fixture(params=[86])
def small_card(request, monkeypatch, device, launched):
    """The launchers see a card with 99 KiB, and Triton gives their GEMMs that card's `mma.sync`."""
    if target_of(torch.device(device)).capability < min(request.param, 89):
        pytest.skip("needs fp8")
    card = Target(request.param, 84, 99 * 1024)
    monkeypatch.setattr(target, "_kernels_on", lambda device, gluon: card)
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setattr("moe_gg.runtime.launch._launched", {})
    for module in portable, portable_quantized, thin:  # the caches in memory ignore that variable
        for kernel in vars(module).values():
            if isinstance(kernel, triton.JITFunction):
                monkeypatch.setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder))
    yield card
    assert launched and not any("wgmma" in kernel.asm["ptx"] for kernel in launched)


def epilogue_of(kind, N, draw, activation=SWIGLU):
    """With a LoRA's update."""
    plain = Epilogue(BF16, update=Update(draw(R, 16), draw(E, N, 16)))
    if kind == "derivative":
        return plain._replace(activation=activation, h=draw(R, N * (1 + activation.gated)), p=draw(T, 2))
    return plain._replace(bias=draw(E, N), activation=activation if kind == "activation" else None)


def exact(value):
    if isinstance(value, Operand | Update | Epilogue):
        return type(value)(*map(exact, value))
    if isinstance(value, Quantized):
        return value.dequantize(torch.float32).double()
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if value is BF16 else value


def check_rows(a, w, plan, epilogue, chosen):
    got = grouped.gemm(a, Operand(w), plan, epilogue, chosen)
    want = grouped.gemm(exact(a), Operand(exact(w)), plan, exact(epilogue), FALLBACKS)
    if want.dp is not None:
        got, want = (each._replace(dp=each.dp.sum(1)) for each in (got, want))
    for name, ours, fallbacks in zip(want._fields, got, want, strict=True):
        assert (ours is None and fallbacks is None) or relative_error(ours, fallbacks) < BOUND, name


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "activation", "derivative"])
def test_plain_rows_on_99_kib(small_card, plan, draw, kind):
    """sm_89 and sm_120 choose as sm_86 does, here and wherever they are not named."""
    w = draw(E, 464, 288).mT if kind == "derivative" else draw(E, 288, 464)
    check_rows(Operand(draw(T, 464), plan.tokens), w, plan, epilogue_of(kind, 288, draw), small_card)


@pytest.mark.gpu
@pytest.mark.parametrize(("N", "K"), [(272, 336), (64, 32)])
def test_plain_gradients_on_99_kib(small_card, draw, device, N, K):
    inputs = {"x": draw(R, K), "w": draw(E, N, K), "sizes": torch.tensor(SIZES, device=device)}
    check("grouped_gemm", inputs, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 128])
def test_thin_gemms_on_99_kib(small_card, plan, draw, rank):
    gathered, a, p = Operand(draw(T, 528), plan.tokens), draw(E, rank, 528), draw(T, 2)
    got = thin.shrink(gathered, a, 0.5, p, plan, small_card)
    want = thin.shrink_torch(exact(gathered), exact(a), 0.5, p, plan, FALLBACKS)
    for x in gathered, Operand(draw(R, 528)):
        got.append(thin.gradient(x, got[0], a.mT, plan, small_card))
        want.append(thin.gradient_torch(exact(x), exact(got[0]), exact(a.mT), plan, FALLBACKS))
    assert all(relative_error(ours, fallbacks) < BOUND for ours, fallbacks in zip(got, want, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("crosswise", [False, True], ids=["forward", "dgrad"])
@pytest.mark.parametrize(
    ("small_card", "format"),
    [(86, "nvfp4"), (86, "mxfp4"), (86, "fp8_128x128"), (89, "nvfp4"), (89, "fp8_128x128")],
    indirect=["small_card"],
)
def test_packed_weights_on_99_kib(small_card, plan, draw, format, crosswise):
    w = quantize(draw(E, 384, 384), format, backend="torch")
    epilogue = epilogue_of("plain", 384, draw)
    check_rows(Operand(draw(R, 384)), w.mT if crosswise else w, plan, epilogue, small_card)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("small_card", "left", "right"),
    [
        (86, "fp8", "fp8_128x128"),
        (86, "fp8_rowwise", "fp8_rowwise"),
        (89, "fp8", "fp8_128x128"),
        (120, "mxfp4", "mxfp4"),
    ],
    indirect=["small_card"],
)
def test_cast_operands_on_99_kib(small_card, plan, draw, device, left, right):
    """MXFP4 stands for sm_120's NVFP4, whose block-scaled GEMM Triton cannot emulate."""
    sizes, x = torch.tensor(SIZES, device=device), draw(R, 528)
    w = quantize(draw(E, 272, 528), right, backend="torch")
    check_rows(Operand(quantize(x, left)), w, plan, epilogue_of("plain", 272, draw), small_card)
    columns = [quantize(t, left, axis=0, sizes=sizes, backend="torch") for t in (draw(R, 272), x)]
    got, want = (moe_gg.scaled_grouped_wgrad(*columns, backend=each) for each in ("triton", "torch"))
    assert relative_error(got, want) < BOUND


@pytest.fixture
def three_sms(device, monkeypatch):
    """Hopper's portable tiles, so few blocks that each takes several, and the descriptors of each launch."""
    if target_of(torch.device(device)).warp_mma:
        pytest.skip("this GPU has too little shared memory")
    described, launch = [], portable.launch

    def noting(kernel, grid, device, *args, **options):
        described.append(sum(hasattr(arg, "block_shape") for arg in args))
        launch(kernel, grid, device, *args, **options)

    monkeypatch.setattr(portable, "launch", noting)
    return Target(90, 3, 227 * 1024), described


@pytest.mark.parametrize(
    ("kind", "activation", "turned", "gathered", "descriptors"),
    [
        ("plain", None, True, False, 2),
        ("activation", SWIGLU, False, True, 1),
        ("activation", SWIGLU, True, False, 0),
        ("activation", GPT_OSS, True, False, 2),
        ("derivative", SWIGLU, False, False, 2),
    ],
    ids=lambda value: getattr(value, "function", value),
)
def test_rows_by_descriptors(three_sms, plan, draw, kind, activation, turned, gathered, descriptors):
    w = draw(E, 72, 272).mT if turned else draw(E, 272, 72)
    a = Operand(draw(T, 72), plan.tokens) if gathered else Operand(draw(R, 72))
    check_rows(a, w, plan, epilogue_of(kind, 272, draw, activation)._replace(update=None), three_sms[0])
    assert three_sms[1] == [descriptors]


def test_descriptors_keep_groups_and_other_rows_apart(three_sms, plan, draw):
    """Group 2 and the rows of no group are NaN. The results' fresh memory is NaN too, but with other bits."""
    (machine, described), w = three_sms, draw(E, 136, 264)
    dy, x = draw(R + 9, 136), draw(R + 9, 264)
    for t in dy, x:
        t[150:200] = t[R:] = torch.nan
    y = grouped.gemm(Operand(x), Operand(w), plan, Epilogue(BF16), machine).y
    dw = grouped.wgrad(Operand(dy), Operand(x), plan, machine, BF16)
    for group, rows in (0, slice(150)), (3, slice(200, R)):
        assert relative_error(y[rows], exact(x[rows]) @ exact(w[group]).T) < BOUND
        assert relative_error(dw[group], exact(dy[rows]).T @ exact(x[rows])) < BOUND
    assert described == [2, 3] and not dw[1].any() and (y[R:].view(torch.int16) == -1).all()


@pytest.fixture
def as_sm100(monkeypatch, device):
    """`select` chooses as for sm_100, and the fused kernel, which here decodes, has its launches noted."""
    machine = target_of(torch.device(device))._replace(gluon=False)
    fused, launch = [], portable_quantized.launch

    def noting(kernel, grid, device, *args, **options):
        if kernel is portable_quantized._fused_gemm:
            fused.append(dict(zip(kernel.arg_names, args, strict=True)))
        launch(kernel, grid, device, *args, **options)

    if machine.warp_mma:
        pytest.skip("this GPU has too few registers for the fused kernel")
    monkeypatch.setattr(portable_quantized, "launch", noting)
    monkeypatch.setattr(target, "_kernels_on", lambda device, gluon: machine)
    monkeypatch.setattr(select, "route", lambda left, right, capability: route(left, right, 100))
    select.select.cache_clear()
    yield machine, fused
    select.select.cache_clear()


@pytest.mark.slow_except("mxfp8")
@pytest.mark.parametrize(
    ("format", "kind", "activation"),
    [
        ("mxfp8", "activation", SWIGLU),
        ("mxfp4", "activation", GPT_OSS),
        ("mxfp4", "derivative", SWIGLU),
        ("nvfp4", "activation", SWIGLU),
        ("nvfp4", "derivative", Activation.load("relu2")),
    ],
    ids=lambda value: getattr(value, "function", value),
)
def test_sm100_gathers_and_fuses(as_sm100, plan, draw, format, kind, activation):
    """NVFP4's rows have a scale per expert, so they are not gathered. Its weight has one per channel."""
    (machine, fused), w = as_sm100, quantize(draw(E, 160, 160), format, backend="torch")
    if format == "nvfp4":
        a = Operand(cast_rows_torch(draw(R, 160), plan, Cast(format), None)[0])
        w = replace(w, global_scale=w.global_scale[:, None] * (1 + draw(E, 160).float().abs()))
    else:
        a = Operand(quantize(draw(T, 160), format, backend="torch"), plan.tokens)
    check_rows(a, w, plan, epilogue_of(kind, 160, draw, activation), machine)
    assert [(each["tokens_ptr"] is a.tokens, each["ACT"]) for each in fused] == [(True, activation)]


@pytest.fixture
def sm100(device):
    """The interpreter reads as sm_100 does, and decodes where that multiplies."""
    if target_of(torch.device(device)).capability // 10 not in (0, 10):
        pytest.skip("needs sm_100's block-scaled tensor cores")
    return Target(100, 3, 227 * 1024)


def blocks_apart(t):
    """Neighbouring blocks of 16 get other scales, so that one which is out of place shows."""
    return t * 2 ** torch.randint(3, (*t.shape[:-1], t.shape[-1] // 16)).repeat_interleave(16, -1).to(t) / 4


@pytest.mark.parametrize(
    ("left", "right", "kind", "activation", "gathered"),
    [
        ("mxfp8", "mxfp8", "activation", SWIGLU, True),
        ("mxfp4", "mxfp4", "activation", GPT_OSS, False),
        ("mxfp8", "mxfp4", "derivative", SWIGLU, False),
        ("nvfp4", "nvfp4_16x16", "plain", None, False),
    ],
    ids=lambda value: getattr(value, "function", value),
)
def test_sm100_reads_packed_scales(sm100, plan, draw, left, right, kind, activation, gathered):
    w = quantize(blocks_apart(draw(E, 288, 288)), right, backend="torch")
    if gathered:
        a = Operand(quantize(blocks_apart(draw(T, 288)), left, backend="torch"), plan.tokens)
    else:
        a = Operand(cast_rows_torch(blocks_apart(draw(R, 288)), plan, Cast(left), None)[0])
    check_rows(a, w, plan, epilogue_of(kind, 288, draw, activation), sm100)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_sm100_reads_packed_scales_in_wgrad(sm100, plan, draw, format):
    dy, x = (blocks_apart(draw(width, R + 8))[:, :R].T for width in (144, 272))
    dy, x = (Operand(cast_rows_torch(t, plan, None, Cast(format))[1]) for t in (dy, x))
    got, want = (grouped.wgrad(dy, x, plan, each, torch.float32) for each in (sm100, FALLBACKS))
    assert relative_error(got, want) < 1e-5 and not got[1].any()


@pytest.mark.gpu
def test_sm100_casts_each_token_once_and_leaves_the_derivative_with_its_casts(as_sm100, device):
    """The fallbacks round alike, but for sums on either side of a step. Both are 0.06 from the reference."""
    inputs = experts_inputs(device, BF16, D=160, F=128, E=E, ids=routes(device))
    ours, fallbacks = (
        run(moe_gg.moe_experts, inputs, recipe="mxfp8", backend=b) for b in ("triton", "torch")
    )
    assert all(relative_error(ours[name], fallbacks[name]) < 0.02 for name in fallbacks)
    assert [(each["tokens_ptr"] is None, each["ACT"]) for each in as_sm100[1]] == [
        (False, SWIGLU),
        (False, None),
    ]
