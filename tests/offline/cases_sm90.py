"""The Gluon kernels. This fails under a Triton release that they are not enabled for."""

from dataclasses import replace

import torch
from cases_layer import PLAN, SWIGLU, D, E, F, K, P, T, layer_gemms, multiply, target, weight_gradient

from moe_gg import Activation, Recipe, quantize
from moe_gg.kernels.cast.fallback import cast_rows_torch, cast_weight_torch
from moe_gg.kernels.cast.launcher import cast_rows
from moe_gg.kernels.epilogue.alone import finish
from moe_gg.kernels.epilogue.request import Casts, Epilogue, Update
from moe_gg.kernels.gemm.grouped import gemm
from moe_gg.kernels.gemm.operands import Operand

BF16 = torch.bfloat16
SPECIALISED = "multicast::cluster"


def case_bf16(capability):
    for _ in layer_gemms(gluon=True):
        yield SPECIALISED
    x, h, deep = torch.empty(T, D, dtype=BF16), torch.empty(T * K, 2 * F, dtype=BF16), 8192
    weight_gradient(x, h)
    yield SPECIALISED
    weight_gradient(h, h)
    yield "m64n256k16.f32.bf16.bf16"
    weight_gradient(h, x, dtype=torch.empty(E, 2 * F, D))
    yield "cp.reduce.async.bulk.tensor"
    weight_gradient(h[:, :128], h)  # too short for a pair of blocks
    yield "setmaxnreg"
    multiply(h.new_empty(T * K, deep), h.new_empty(E, deep, F).mT, activation=SWIGLU, h=h, p=P)
    yield SPECIALISED
    clamped = Activation(limit=7.0, alpha=1.702, offset=1.0, interleaved=True)
    w_up, bias = torch.empty(E, D, 2 * F).half().mT, torch.empty(E, 2 * F).half()
    multiply(x.half(), w_up, tokens=PLAN.tokens, activation=clamped, bias=bias)
    yield "m64n256k16.f32.f16.f16"
    weight_gradient(h[:, :384], h[:, :320])  # an odd number of tiles down, and a narrow one across
    yield "m64n64k16.f32.bf16.bf16"
    multiply(h, h.new_empty(E, 384, 2 * F))
    yield "m64n128k16.f32.bf16.bf16"


def case_packed(capability):
    """Weights that reach the tensor cores through registers, along the contraction and across it."""
    x, h, w = torch.ones(T * K, D, dtype=BF16), torch.empty(T * K, 2 * D, dtype=BF16), torch.ones(E, D, D)
    plain = Epilogue(BF16, update=Update(x.new_empty(T * K, 16), x.new_empty(E, D, 16)))
    tokens, w_q = Operand(x[:T], PLAN.tokens), quantize(w, "nvfp4", backend="torch")
    gemm(tokens, Operand(w_q), PLAN, plain._replace(activation=SWIGLU), target())
    yield "m64n32k16.f32.bf16.bf16"
    gemm(tokens, Operand(w_q.mT), PLAN, plain._replace(activation=SWIGLU, h=h, p=P), target())
    yield "ldmatrix.sync.aligned.m8n8.x4.trans"
    x_q = cast_rows_torch(x, PLAN, Recipe.load("fp8").dgrad.left, None)[0]
    gemm(Operand(x_q), Operand(quantize(w, "fp8_128x128", backend="torch").mT), PLAN, plain, target())
    yield "m64n64k32.f32.e4m3.e4m3"


def case_casting(capability):
    """Casts of gathered rows, and the GEMM that casts its weight, along the contraction and across it."""
    x, w, fp8 = torch.ones(T, D, dtype=BF16), torch.ones(E, D, D, dtype=BF16), Recipe.load("fp8")
    for casts in (fp8.dgrad.left, fp8.wgrad.left), (None, fp8.wgrad.right):
        cast_rows(x, PLAN, *casts, gather=True)
        yield "max.NaN.xorsign.abs.bf16x2"
    x_q, squares = quantize(x, "fp8", backend="torch"), fp8.forward.right.format
    x_q = replace(x_q, scale=x_q.scale.contiguous())
    tokens, rows = (
        Operand(x_q, PLAN.tokens),
        Operand(cast_rows_torch(x, PLAN, fp8.dgrad.left, None, gather=True)[0]),
    )
    for a, weight, bias in (tokens, w, x[:E]), (tokens, w.mT, None), (rows, w, None), (rows, w.mT, None):
        gemm(a, Operand(weight, format=squares), PLAN, Epilogue(BF16, bias), target(), in_loop=True)
        yield "m64n64k32.f32.e4m3.e4m3"


def case_fp8(capability):
    x, w = torch.ones(T * K, D), torch.ones(E, 2 * F, D)
    for name, left in ("fp8_tensorwise", "e5m2"), ("fp8", "e4m3"):
        recipe = Recipe.load(name)
        x_q, columns = cast_rows_torch(x, PLAN, recipe.dgrad.left, recipe.wgrad.right)
        w_q = Operand(cast_weight_torch(w, recipe.dgrad.right))
        gemm(Operand(x_q), w_q, PLAN, Epilogue(BF16), target())
        yield f"m64n128k32.f32.{left}.e4m3"
        dy = cast_rows_torch(x, PLAN, None, recipe.wgrad.left)[1]
        weight_gradient(columns, columns) if name != "fp8" else weight_gradient(dy, dy)
        yield "m64n128k32.f32.e4m3.e4m3"
    weight_gradient(dy, columns)
    yield "m64n128k32.f32.e4m3.e4m3"
    weight_gradient(columns, dy, dtype=torch.empty(E, D, D))
    yield "cp.reduce.async.bulk.tensor"
    cast = recipe.dgrad.left
    activating = Epilogue(BF16, activation=SWIGLU, casts=Casts(cast))
    gemm(Operand(x_q), w_q, PLAN, activating, target())
    yield "cvt.rn.satfinite.e4m3x2"
    tokens_q = replace(x_q, data=x_q.data[:T], scale=x_q.scale[:T].contiguous(), shape=(T, D))
    gemm(Operand(tokens_q, PLAN.tokens), w_q, PLAN, activating, target())
    yield "cp.async.cg"
    da, h = torch.empty(T * K, F, dtype=BF16), torch.empty(T * K, 2 * F, dtype=BF16)
    finish(
        da, PLAN, Epilogue(BF16, None, SWIGLU, False, Casts(recipe.wgrad.right, cast, cast), h, P), target()
    )
    yield "cp.async"
