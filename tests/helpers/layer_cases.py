"""A small layer and one step of it, for the tests of what the layer guarantees."""

import pytest
import torch

import moe_gg
from moe_gg.recipe import PRESETS

ON_GPU = torch.cuda.is_available()
# On a GPU, widths that reach the fastest kernels; in the interpreter, the least work.
TOKENS, DIM, HIDDEN, EXPERTS, TOP_K = (300, 256, 128, 4, 2) if ON_GPU else (20, 64, 16, 3, 2)


def pairs(turn):
    """bf16 on both backends. Off a GPU, where kernels are slow, only the `turn`th other recipe runs them."""
    cases = [("bf16", "torch"), ("bf16", "triton")]
    for index, recipe in enumerate(list(PRESETS)[1:]):
        if index == turn and not ON_GPU:
            cases.append(pytest.param(recipe, "triton", marks=pytest.mark.slow))
        else:
            cases.append((recipe, "triton" if ON_GPU else "torch"))
    return pytest.mark.parametrize("recipe, backend", cases)


def make_layer(recipe, backend, device, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    options |= {"recipe": recipe, "backend": backend, "device": device, "dtype": dtype}
    return moe_gg.MoE(DIM, HIDDEN, EXPERTS, TOP_K, **options)


def make_tokens(device, tokens=TOKENS, dtype=torch.bfloat16):
    return torch.randn(tokens, DIM, device=device, dtype=dtype, requires_grad=True)


def step(layer, x, forward=None, seed=1):
    """The output, then the gradients of x and of each parameter that trains."""
    if seed is not None:
        torch.manual_seed(seed)
    out = layer(x) if forward is None else forward(x)
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, x.detach().flip(1).to(out.dtype))]


def assert_identical(got, want):
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert theirs.any() and torch.equal(ours, theirs), f"result {index}"
