"""The plain kernels of the unquantised layer."""

import os

import torch

from moe_gg import Activation
from moe_gg.kernels import activations, combine, plan, products

T, D, F, E, K = 256, 512, 256, 4, 2
IDS = torch.zeros(T, K, dtype=torch.int32)
PLAN, P, SWIGLU = plan.plan_routes_torch(IDS, E), torch.ones(T, K), Activation()
TENSOR_CORES = {80: "mma.sync.aligned.m16n8k16", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


def layer_products(dtype=torch.bfloat16):
    """Launches each kind of product of a layer in turn."""
    x, h, a = (torch.empty(shape, dtype=dtype) for shape in [(T, D), (T * K, 2 * F), (T * K, F)])
    w_up, w_down = torch.empty(E, 2 * F, D, dtype=dtype), torch.empty(E, D, F, dtype=dtype)
    yield products.multiply_activate(x, w_up, PLAN, SWIGLU, keep=True, gather=True)
    yield products.multiply(a, w_down, PLAN)
    yield products.multiply_activate_backward(x, w_down.mT, PLAN, SWIGLU, h, P, gather=True)
    yield products.weight_gradient(h, x, PLAN, gather=(False, True))


def case_products(capability):
    os.environ["MOE_GG_GLUON"] = "0"
    for _ in layer_products():
        yield TENSOR_CORES[capability]
    for width in 32, 64, 128:  # the narrower tiles
        products.multiply(torch.empty(T, D).half(), torch.empty(E, width, D).half(), PLAN)
        yield TENSOR_CORES[capability]
    products.multiply(torch.empty(T, D), torch.empty(E, F, D), PLAN)
    yield "fma.rn.f32"


def case_bounds(capability):
    plan.plan_groups(IDS[0], T)
    yield "__assertfail"
    plan.plan_groups(IDS[0].long(), T, merged=True)
    yield "__assertfail"
    plan.plan_padded(IDS[0], T)
    yield "__assertfail"


def case_rows(capability):
    y = torch.empty(T * K, D, dtype=torch.bfloat16)
    plan.plan_routes(IDS, E)
    combine.zero_tail(y, PLAN)
    combine.sum_by_slot(P, PLAN.rows, torch.float32)
    activations.activate_backward(activations.activate(y, PLAN, SWIGLU), PLAN, SWIGLU, y, P)
    combine.combine(y, PLAN.rows.view(T, K), P)
    yield "ld.global.v4"
