"""A projection's LoRA: the thin GEMMs, whose results join the main ones. No recipe casts them.

Forward, `u = scale * x @ a.T` joins as `u @ b.T`. Backward, `v = scale * dy @ b` joins as `v @ a`.
Then `da = v.T @ x` and `db = dy.T @ u`.
"""

from torch import Tensor

from moe_gg.kernels.epilogue.request import Update
from moe_gg.kernels.gemm import thin
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.layers.experts.run import Run
from moe_gg.lora import LoRA
from moe_gg.runtime.crossing import crosses

crosses(LoRA)


def shrink(x: Operand, lora: LoRA | None, p: Tensor | None, run: Run) -> tuple[Tensor | None, Tensor | None]:
    """Return u, and u times the router's weights p, which the gradient of b needs."""
    if lora is None:
        return None, None
    u, pu = run.target.pick(thin.shrink, thin.shrink_torch)(x, lora.a, lora.scale, p, run.plan, run.target)
    return u, pu


def update(u: Tensor | None, lora: LoRA | None, run: Run) -> Update | None:
    """Return the two operands that the main GEMM adds to its sum."""
    if u is None or lora is None:
        return None
    return Update(u, run.target.pick(thin.pack, thin.pack_torch)(lora.b, 2, run.dtype))


def backward(
    dy: Operand, u: Tensor | None, lora: LoRA | None, trains_b: bool, run: Run
) -> tuple[Update | None, Tensor | None]:
    """Return the update of the input's gradient, and the gradient of b if that trains."""
    if u is None or lora is None:
        return None, None
    transposed = LoRA(lora.b.mT, lora.a.mT, lora.scale)
    if thin.shares_read(u, run.target):  # even if b is frozen, which then changes no bit of the others
        v, db = thin.backward(dy, u, lora.b, lora.scale, run.plan, run.target)
    else:
        v, _ = shrink(dy, transposed, None, run)
        gradient = run.target.pick(thin.gradient, thin.gradient_torch)
        db = gradient(dy, u, lora.b, run.plan, run.target) if trains_b else None
    return update(v, transposed, run), db if trains_b else None


def a_gradient(x: Operand, v: Update | None, lora: LoRA | None, run: Run) -> Tensor:
    assert v is not None and lora is not None
    return run.target.pick(thin.gradient, thin.gradient_torch)(x, v.u, lora.a.mT, run.plan, run.target).mT
