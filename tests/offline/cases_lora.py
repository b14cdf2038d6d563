"""LoRA, over plain and packed weights: both passes of a layer, with the kernels that the GPU would get."""

import torch

from moe_gg import Activation, LoRA, Recipe, quantize
from moe_gg.layers.experts import passes
from moe_gg.layers.experts.passes import Activated, Needs
from moe_gg.layers.experts.projection import Projection, Wanted
from moe_gg.layers.experts.run import Settings

BF16, FP32 = torch.bfloat16, torch.float32
E, D, F = 32, 512, 256


def step(rank, format=None, recipe="bf16", tokens=256, dtype=BF16):
    def projection(N, K):
        w = torch.ones(E, N, K, dtype=dtype)
        lora = LoRA(torch.empty(E, rank, K), torch.empty(N, rank, E).permute(2, 0, 1), 2.0)
        return Projection(quantize(w, format, backend="torch") if format else w, None, lora)

    x, ids = torch.empty(tokens, D, dtype=dtype), torch.zeros(tokens, 2, dtype=torch.int64)
    p, up, down = torch.empty(tokens, 2), projection(2 * F, D), projection(D, F)
    settings = Settings(Recipe.load(recipe), Activation(), "triton", dtype, dtype, training=True)
    *a, h, u_up, u_down, plan = passes.experts_up(settings, x, p, up, down.lora, ids, ids.numel(), None)
    out = passes.experts_down(settings, Activated(*a), p, down, None, plan)
    up, down = (each._replace(weight=each.weight.mT) for each in (up, down))
    factors = Wanted(False, False, None, None, FP32, FP32)
    needs = Needs(dtype, FP32, factors, factors)
    passes.experts_backward(settings, x, p, up, down, out, needs, None, None, None, h, u_up, u_down, plan)


def case_plain(capability):
    step(16)
    yield None
    step(128)
    yield None


def case_fp8(capability):
    step(32, "fp8_128x128", "fp8")
    yield None


def case_packed(capability):
    for format in "nvfp4", "fp8_128x128":
        step(16, format)
        yield None
    step(16, "nvfp4", tokens=2**14)
    yield None
