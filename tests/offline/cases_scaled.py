"""The GEMMs of quantised operands, on each route that a GPU has."""

from dataclasses import replace

import torch
from cases_layer import PLAN as ROUTED
from cases_layer import SWIGLU, E, K, P, T, target
from pretend import GPUS

from moe_gg import quantize
from moe_gg.kernels.cast.fallback import cast_rows_torch, cast_weight_torch
from moe_gg.kernels.epilogue.request import Epilogue, Update
from moe_gg.kernels.gemm import grouped
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.plan import plan_groups_torch
from moe_gg.layers.explain import gemm_path
from moe_gg.recipe import PRESETS, Cast

X, W = torch.ones(32, 1024, dtype=torch.bfloat16), torch.ones(2, 320, 1024, dtype=torch.bfloat16)
PLAN = plan_groups_torch(torch.tensor([16, 32]), 32)
BF16 = dict.fromkeys(GPUS, "f32.bf16.bf16.f32") | {90: "k16.f32.bf16.bf16", 100: "kind::f16"}
FP8 = {89: "f32.e4m3.e4m3.f32", 90: "k32.f32.e4m3.e4m3", 100: "kind::f8f6f4", 120: "mxf8f6f4.block_scale"}
BLOCK_SCALED = ("mxfp8", "mxf8f6f4"), ("mxfp4", "mxf4"), ("nvfp4", "mxf4nvf4")


def is_native(recipe):
    """What `explain` says, which the instructions must bear out."""
    return not gemm_path("dgrad", PRESETS[recipe].dgrad, target()).emulated


def multiply(x, w):
    grouped.gemm(Operand(x), Operand(w), PLAN, Epilogue(torch.bfloat16), target(gluon=False))


def gemm(left, right):
    x = X if left is None else cast_rows_torch(X, PLAN, Cast(left), None)[0]
    multiply(x, cast_weight_torch(W, Cast(right)))


def wgrad(format):
    columns = Operand(cast_rows_torch(X, PLAN, None, Cast(format))[1])
    grouped.wgrad(columns, columns, PLAN, target(gluon=False), torch.bfloat16)


def case_fp8(capability):
    instruction = (FP8 if is_native("fp8") else BF16)[capability]
    gemm("fp8", "fp8_128x128")
    yield instruction
    wgrad("fp8")
    yield instruction
    if capability == 90:
        gemm(PRESETS["fp8_tensorwise"].dgrad.left.format, "fp8_tensorwise")
        yield "k32.f32.e5m2.e4m3"
    if capability == 120:
        gemm(PRESETS["fp8_tensorwise"].dgrad.left.format, "fp8_tensorwise")
        yield "f32.e5m2.e4m3.f32.ue8m0"


def case_block_scaled(capability):
    for format, kind in BLOCK_SCALED:
        if is_native(format):
            kind = "mxf4nvf4" if (kind, capability) == ("mxf4", 120) else kind  # one instruction serves both
            gemm(format, format)
            yield f"kind::{kind}.block_scale"
            wgrad(format)
            yield f"kind::{kind}.block_scale"
    if not is_native("nvfp4"):
        wgrad("nvfp4")
        yield BF16[capability]


def case_fused(capability):
    """sm_100's block-scaled GEMMs, with each epilogue. NVFP4's has a LoRA, and a scale per channel."""
    if capability != 100:
        return
    x, h = torch.ones(T, 1024), torch.empty(T * K, 1024, dtype=torch.bfloat16)
    update = Update(h.new_empty(T * K, 16), h.new_empty(E, 512, 16))
    for format, kind in BLOCK_SCALED:
        w = cast_weight_torch(torch.ones(E, 512, 1024), Cast(format))
        a, more = Operand(quantize(x, format, backend="torch"), ROUTED.tokens), {}
        if format == "nvfp4":
            a, more = Operand(cast_rows_torch(h, ROUTED, Cast(format), None)[0]), {"update": update}
            w = replace(w, global_scale=torch.ones(E, 512))
        for derivative in {}, {"h": h, "p": P}:
            epilogue = Epilogue(h.dtype, activation=SWIGLU, **derivative, **more)
            grouped.gemm(a, Operand(w), ROUTED, epilogue, target())
            yield f"kind::{kind}.block_scale"


def case_frozen_weights(capability):
    gemm(None, "mxfp4")
    yield BF16[capability]
    if capability == 90:
        w = cast_weight_torch(W.mT, Cast("nvfp4"))
        multiply(X, w.mT)
        yield BF16[capability]
