"""The Gluon kernels. This fails under a Triton release that they are not enabled for."""

from dataclasses import replace

import torch
from cases_layer import PLAN, SWIGLU, D, E, F, K, P, T, layer_products

from moe_gg import Activation, Recipe
from moe_gg.kernels import cast, cast_activations, hopper, products, runtime

BF16 = torch.bfloat16
SPECIALISED = "multicast::cluster" if runtime.KNOWN_INTERNALS else "setmaxnreg"


def case_bf16(capability):
    if capability != 90:
        return
    for _ in layer_products():
        yield SPECIALISED
    x, h, deep = torch.empty(T, D, dtype=BF16), torch.empty(T * K, 2 * F, dtype=BF16), 8192
    products.weight_gradient(x, h, PLAN, gather=(True, False))
    yield SPECIALISED
    products.weight_gradient(h, h, PLAN)
    yield "m64n256k16.f32.bf16.bf16"
    products.weight_gradient(h[:, :128], h, PLAN)  # too short for a pair of blocks
    yield "setmaxnreg"
    w_down = torch.empty(E, deep, F, dtype=BF16)
    products.multiply_activate_backward(torch.empty(T * K, deep, dtype=BF16), w_down.mT, PLAN, SWIGLU, h, P)
    yield SPECIALISED
    clamped = Activation(limit=7.0, alpha=1.702, offset=1.0, interleaved=True)
    w_up, bias = torch.empty(E, D, 2 * F).half().mT, torch.empty(E, 2 * F).half()
    products.multiply_activate(x.half(), w_up, PLAN, clamped, keep=True, gather=True, bias=bias)
    yield "m64n256k16.f32.f16.f16"


def case_fp8(capability):
    if capability != 90:
        return
    gluon, x, w = hopper.module("fp8", PLAN.groups.device), torch.ones(T * K, D), torch.ones(E, 2 * F, D)
    for name, left in ("fp8_tensorwise", "e5m2"), ("fp8", "e4m3"):
        recipe = Recipe.load(name)
        rows, columns = cast.cast_rows_torch(x, PLAN, recipe.dgrad.left, recipe.wgrad.right)
        w_q = cast.cast_weight_torch(w, recipe.dgrad.right)
        gluon.scaled_rows(rows, w_q, PLAN, None, BF16)
        yield f"m64n128k32.f32.{left}.e4m3"
        gluon.scaled_wgrad(columns, columns, PLAN, BF16)
        yield "m64n128k32.f32.e4m3.e4m3"
    gluon.multiply_activate(rows, w_q, PLAN, SWIGLU, None, BF16, True)
    yield "cvt.rn.satfinite.e4m3x2"
    tokens_q = replace(rows, data=rows.data[:T], scale=rows.scale[:T].contiguous(), shape=(T, D))
    gluon.multiply_activate(tokens_q, w_q, PLAN, SWIGLU, None, BF16, True, PLAN.tokens)
    yield "cp.async.cg"
    da, h = torch.empty(T * K, F, dtype=BF16), torch.empty(T * K, 2 * F, dtype=BF16)
    cast_activations.activate_backward_cast(da, PLAN, SWIGLU, h, P, *[recipe.dgrad.left] * 3, keep_dh=False)
    yield "cp.async"
