import torch
from pretend import GPUS

from moe_gg.kernels.operators import jagged, static

MMA = dict.fromkeys(GPUS, "mma.sync") | {90: "wgmma", 100: "tcgen05.mma"}


def case_static(capability):
    x, odd = torch.ones(2, 64, 64, dtype=torch.bfloat16)
    static.static_gemms([x], [x])
    yield MMA[capability]
    static.static_gemms([x.T], [x.T])
    yield "cp.async"
    static.static_gemms([odd[1:, 1:]], [odd[1:, 1:]])
    yield MMA[capability]
    if capability == 80:  # fp32 uses no tensor cores, so one GPU stands for all
        static.static_gemms([x.float()], [x.float()])
        yield "fma.rn.f32"


def case_jagged(capability):
    v, a = torch.ones(8, 32, dtype=torch.bfloat16), torch.ones(64, 256, dtype=torch.bfloat16)
    offsets = torch.zeros(5, dtype=torch.int64)
    out = jagged.jagged_forward(v, a, offsets)
    yield "ld.global.v4"
    jagged.jagged_forward(v, a, offsets)
    yield "__assertfail"
    jagged.jagged_backward(out, v, a, offsets, True, True)
    yield "st.global.v4"
