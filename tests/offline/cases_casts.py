import torch
from cases_layer import target

from moe_gg import Activation
from moe_gg.kernels.cast.launcher import cast_rows, cast_weight, zero_undefined
from moe_gg.kernels.epilogue.alone import finish
from moe_gg.kernels.epilogue.request import Casts, Epilogue
from moe_gg.kernels.plan import plan_routes_torch
from moe_gg.recipe import PRESETS, as_fp8

X, W = torch.empty(256, 256, dtype=torch.bfloat16), torch.empty(2, 256, 256, dtype=torch.bfloat16)
PLAN = plan_routes_torch(torch.zeros(256, 2, dtype=torch.int64), 2)
SEED = torch.zeros(1, dtype=torch.int64)
WIDE_STORE = "st.global.v4"


def gradients(name, **options):
    recipe = PRESETS[name]
    return cast_rows(X, PLAN, recipe.dgrad.left, recipe.wgrad.left, gather=True, seed=SEED, **options)


def case_fp8(capability):
    rows, _ = gradients("fp8")
    yield "cvt.rn.satfinite.e4m3x2.f32" if capability >= 89 else WIDE_STORE
    if capability == 90:
        cast_weight(W, PRESETS["fp8"].forward.right)
        yield "ld.global.v4"
        cast_weight(W.mT, PRESETS["fp8"].dgrad.right)
        yield WIDE_STORE
        gradients("fp8_rowwise")
        yield WIDE_STORE
        zero_undefined(rows, PLAN)
        yield None


def case_activation(capability):
    cast, h = PRESETS["fp8"].forward.left, torch.empty(512, 256, dtype=torch.bfloat16)
    if capability == 90:
        finish(h, PLAN, Epilogue(h.dtype, None, Activation(), casts=Casts(cast)), target())
        yield WIDE_STORE
    if capability >= 90:  # Gluon on sm_90, whose square blocks `cases_sm90` has; plain Triton on sm_100
        da, p = h[:, :128].contiguous(), torch.empty(256, 2)
        casts = Casts(cast if capability == 90 else PRESETS["fp8"].wgrad.right, cast, cast)
        finish(da, PLAN, Epilogue(h.dtype, None, Activation(), False, casts, h, p), target())
        yield "cp.async" if capability == 90 else WIDE_STORE


def case_fp32_weights(capability):
    """fp32 is loaded four values to a thread, which spreads a square block unevenly over the lanes."""
    if capability == 90:
        cast_weight(W.float().mT, PRESETS["nvfp4"].dgrad.right, decoded=True)
        yield "shfl"


def case_fp4(capability):
    """Decoded where the GPU emulates the recipe, and packed where it has the tensor cores."""
    gradients("mxfp4" if capability == 80 else "nvfp4", decoded=capability < 100)
    yield "mma"


def case_mxfp4_as_fp8(capability):
    if capability in (89, 90):
        cast_weight(W.mT, as_fp8(PRESETS["mxfp4"]).dgrad.right, seed=SEED)
        yield "cvt.rn.satfinite.e4m3x2.f32"
