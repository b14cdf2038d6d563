"""A token's output has the same bits in any batch, with gradients or without."""

from dataclasses import replace

import numpy
import pytest
import torch
from lora_cases import taking_factors, with_factors
from support import relative_error

import moe_gg
from moe_gg import MoE, Recipe, RoutingConfig, explain, quantize
from moe_gg.kernels.gemm import select
from moe_gg.kernels.router.logits import router_logits
from moe_gg.recipe import PRESETS, Cast

ON_GPU = torch.cuda.is_available()
BF16, FP32 = torch.bfloat16, torch.float32
# On a GPU, 64 experts take both of the router's tiles, and 2 in 64 of 16,384 tokens are enough rows an expert
# for frozen weights to be decoded first.
TOKENS, DIM, HIDDEN, EXPERTS = (16384, 1024, 256, 64) if ON_GPU else (20, 64, 32, 3)
BATCHES = [slice(-1, None), slice(3, 19), slice(1000, 1300)] if ON_GPU else [slice(-1, None)]
INVARIANT = ["bf16", "fp8", "fp8_rowwise", "mxfp8", "mxfp4"]


@pytest.fixture(autouse=True)
def exact_interpreter(monkeypatch):
    """The interpreter multiplies tiles with BLAS, whose fp32 sums on some CPUs depend on a row's place."""
    matmul = numpy.matmul
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype: matmul(a, b, dtype="float64").astype(dtype))


def changed_batches(forward, *by_token):
    """The smaller batches whose results, with gradients or without, are not those of the whole."""
    x, *others = by_token
    whole = forward(x.clone().requires_grad_(), *others)
    assert whole.any() and whole.isfinite().all()
    modes = [torch.no_grad, torch.enable_grad] if ON_GPU else [torch.no_grad]
    changed = []
    for batch in BATCHES + [slice(None)] * ON_GPU:
        for mode in modes:
            with mode():
                part = forward(x[batch].clone().requires_grad_(), *(each[batch] for each in others))
            if not torch.equal(part, whole[batch]):
                changed.append((batch, mode.__name__, f"{(part != whole[batch]).float().mean():.2%} differ"))
    return changed


def tokens(device, dtype=BF16):
    """Of unlike sizes, so that a scale shared between them would show."""
    return (torch.randn(TOKENS, DIM, device=device) * torch.rand(TOKENS, 1, device=device)).to(dtype)


def layer(device, hidden=HIDDEN, dtype=BF16, **options):
    return MoE(DIM, hidden, EXPERTS, 2, backend="triton", device=device, dtype=dtype, **options)


@pytest.mark.gpu_except("bf16", "fp8")
@pytest.mark.parametrize("recipe", INVARIANT)
def test_the_layer(recipe, device):
    assert not changed_batches(layer(device, recipe=recipe), tokens(device))


@pytest.mark.gpu_except("fp8_tensorwise")
@pytest.mark.parametrize("recipe", sorted(PRESETS.keys() - INVARIANT))
def test_a_scale_that_spans_tokens_shows(recipe, device):
    assert changed_batches(layer(device, recipe=recipe), tokens(device))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_wide_experts_which_copy_their_rows_first(recipe):
    assert not changed_batches(layer("cuda", 1536, recipe=recipe), tokens("cuda"))


@pytest.mark.gpu
def test_the_portable_kernels(monkeypatch):
    monkeypatch.setenv("MOE_GG_GLUON", "0")
    assert not changed_batches(layer("cuda"), tokens("cuda"))


@pytest.mark.gpu
def test_biases_a_shared_expert_a_mask_and_given_experts():
    routing = RoutingConfig("sigmoid", groups=4, top_groups=2)
    moe, x = layer("cuda", bias=True, shared_hidden_dim=HIDDEN, routing=routing), tokens("cuda")
    mask, ids = torch.arange(TOKENS, device="cuda") % 7 > 0, moe.router(x.flip(0))[0]
    assert not changed_batches(lambda x, mask: moe(x, mask=mask), x, mask)
    assert not changed_batches(lambda x, ids: moe(x, expert_ids=ids), x, ids)


@pytest.mark.gpu
def test_fp32_weights_under_autocast():
    with torch.autocast("cuda", BF16):
        assert not changed_batches(layer("cuda", dtype=FP32), tokens("cuda", FP32))


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [None, "mxfp4", "nvfp4", "fp8_128x128"])
def test_lora_on_plain_and_frozen_weights(stored, monkeypatch):
    monkeypatch.setattr(select, "SM90_UNPACK_FROM_ROWS", select.UNPACK_FROM_ROWS)
    moe, x = layer("cuda"), tokens("cuda")
    weights = dict(zip(["w_up", "w_down"], (w.detach() for w in moe.experts.weights()[:2]), strict=True))
    arguments = with_factors(weights, 16) | {
        name: quantize(w, stored) for name, w in weights.items() if stored
    }
    experts = taking_factors(moe_gg.moe_experts)

    def forward(x):
        ids, p = moe.router(x)
        return experts(x=x, expert_ids=ids, expert_weights=p, **arguments)

    assert not changed_batches(forward, x)


@pytest.mark.gpu_except("odd-bf16", "odd-mixed")
@pytest.mark.parametrize(
    ("dim", "experts", "x_dtype", "w_dtype"),
    [
        pytest.param(200, 35, BF16, BF16, id="odd-bf16"),
        pytest.param(200, 35, BF16, FP32, id="odd-mixed"),
        pytest.param(2048, 128, BF16, BF16, id="qwen3-bf16"),
        pytest.param(2048, 128, FP32, FP32, id="qwen3-fp32"),
        pytest.param(4096, 8, torch.float16, torch.float16, id="mixtral-fp16"),
        pytest.param(7168, 256, BF16, BF16, id="dsv3-bf16"),
    ],
)
def test_the_routers_logits(dim, experts, x_dtype, w_dtype, device):
    x = torch.randn(TOKENS, dim, device=device, dtype=x_dtype)
    w = torch.randn(experts, dim, device=device, dtype=w_dtype)
    assert not changed_batches(lambda x: router_logits(x.detach(), w), x)
    # Tensor cores truncate their sums: up to 2^-23 for each 16 terms. fp32 operands' sums restart every 64.
    bound = 2**-20 if w_dtype == FP32 else 2**-23 * dim / 16
    assert relative_error(router_logits(x, w), x.double() @ w.double().T) < bound


def test_explain_knows_which_recipes_and_backends_have_it(device):
    assert [name for name in PRESETS if explain(name, "triton", device).batch_invariant] == INVARIANT
    assert "batch invariant: yes" in str(explain("fp8", "triton", device))
    assert "batch invariant: no, an expert's tokens share a scale" in str(explain("nvfp4", "triton", device))
    assert "torch chooses" in explain("bf16", "torch", device).batch_dependence
    fp8 = Recipe.load("fp8").forward
    noisy = Recipe("noisy", replace(fp8, right=Cast(fp8.right.format, "stochastic")))
    assert "stochastic" in explain(noisy, "triton", device).batch_dependence
