"""A projection's LoRA: the thin products, whose results join the main ones. No recipe casts them.

Forward, `u = scale * x @ a.T` joins as `u @ b.T`. Backward, `v = scale * dy @ b` joins as `v @ a`.
Then `da = v.T @ x` and `db = dy.T @ u`.
"""

from typing import Any

from torch import Tensor

from moe_gg.kernels.epilogue.request import Update
from moe_gg.kernels.gemm import thin
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.layers.experts.run import Run
from moe_gg.lora import LoRA
from moe_gg.runtime.crossing import crosses

crosses(LoRA)


def forward(x: Operand, lora: LoRA | None, p: Tensor | None, run: Run) -> tuple[Update | None, Tensor | None]:
    """The update of the product of x; and u, times the router's weights p, for the gradient of b."""
    if lora is None:
        return None, None
    pack, shrink = run.target.pick((thin.pack, thin.shrink), (thin.pack_torch, thin.shrink_torch))
    u, pu = shrink(x, pack(lora.a, 1, run.dtype), lora.scale, p, run.plan, run.target)
    return Update(u, pack(lora.b, 2, run.dtype)), pu


def backward(dy: Operand, lora: LoRA | None, run: Run) -> Update | None:
    """The update of the input's gradient."""
    return lora and forward(dy, LoRA(lora.b.mT, lora.a.mT, lora.scale), None, run)[0]


def a_gradient(x: Operand, update: Any, lora: Any, run: Run) -> Tensor:
    gradient = run.target.pick(thin.gradient, thin.gradient_torch)
    return gradient(x, update.u, lora.a.mT, run.plan, run.target).mT


def b_gradient(dy: Operand, u: Tensor, lora: Any, run: Run) -> Tensor:
    return run.target.pick(thin.gradient, thin.gradient_torch)(dy, u, lora.b, run.plan, run.target)
