"""The portable kernels of the unquantised layer."""

import torch
from pretend import GPUS

from moe_gg import Activation
from moe_gg.kernels import dispatch, held_sms, permute, plan
from moe_gg.kernels.epilogue.alone import finish
from moe_gg.kernels.epilogue.request import Epilogue
from moe_gg.kernels.gemm.grouped import gemm, wgrad
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.runtime.target import target_of

T, D, F, E, K = 256, 512, 256, 4, 2
IDS = torch.zeros(T, K, dtype=torch.int32)
PLAN, P, SWIGLU = plan.plan_routes_torch(IDS, E), torch.ones(T, K), Activation()
TENSOR_CORES = dict.fromkeys(GPUS, "mma.sync.aligned.m16n8k16") | {90: "wgmma.mma_async", 100: "tcgen05.mma"}


def target(gluon=True):
    found = target_of(IDS.device)
    return found._replace(gluon=found.gluon and gluon)


def multiply(a, w, gluon=True, tokens=None, **epilogue):
    return gemm(
        Operand(a, tokens), Operand(w), PLAN, Epilogue(**{"dtype": a.dtype} | epilogue), target(gluon)
    )


def weight_gradient(dy, x, gluon=True, dtype=torch.bfloat16):
    """An operand of T rows is gathered."""
    dy, x = (Operand(t, PLAN.tokens if t.shape[0] == T else None) for t in (dy, x))
    return wgrad(dy, x, PLAN, target(gluon), dtype)


def layer_gemms(gluon):
    """Launches each kind of GEMM of a layer in turn."""
    x, h, a = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(T, D), (T * K, 2 * F), (T * K, F)])
    w_up, w_down = x.new_empty(E, 2 * F, D), x.new_empty(E, D, F)
    yield multiply(x, w_up, gluon, PLAN.tokens, activation=SWIGLU)
    yield multiply(a, w_down, gluon)
    yield multiply(x, w_down.mT, gluon, PLAN.tokens, activation=SWIGLU, h=h, p=P)
    yield weight_gradient(h, x, gluon)


def case_gemms(capability):
    for _ in layer_gemms(gluon=False):
        yield TENSOR_CORES[capability]
    rows = torch.empty(T * K, D, dtype=torch.bfloat16)
    weight_gradient(rows, rows, gluon=False, dtype=torch.float32)  # the most shared memory
    yield "cp.async.bulk.tensor" if capability >= 90 else "cp.async.cg"
    multiply(rows, rows.new_empty(E, 2 * F, D), gluon=False, activation=Activation(interleaved=True))
    yield TENSOR_CORES[capability]
    for width in 32, 64, 128:  # the narrower tiles
        multiply(torch.empty(T, D).half(), torch.empty(E, width, D).half(), gluon=False)
        yield TENSOR_CORES[capability]
    multiply(torch.empty(T, D), torch.empty(E, F, D))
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
    permute.zero_tail(y, PLAN)
    permute.sum_by_slot(P, P, PLAN.rows, torch.float32)
    a = finish(y, PLAN, Epilogue(y.dtype, activation=SWIGLU), target()).a
    finish(a, PLAN, Epilogue(y.dtype, activation=SWIGLU, h=y, p=P), target())
    permute.combine(y, PLAN.rows.view(T, K), P)
    yield "ld.global.v4"


def case_dispatch(capability):
    dispatch.address(IDS.long(), 2, 2)
    dispatch.pack(torch.empty(T, D, dtype=torch.bfloat16), P, IDS.long(), PLAN, 1)
    yield "st.global.v4"


def case_held_sms(capability):
    held_sms.hold(IDS[0], 16, 1.0)
    yield "ld.volatile.global"
