"""Which kernels a recipe's three GEMMs run on, for a backend and a device."""

import os
from dataclasses import dataclass

import torch

from moe_gg.kernels.gemm.operands import Kind, Problem, Route
from moe_gg.kernels.gemm.select import decodes, rewrites_mx, select
from moe_gg.recipe import OPERANDS, Cast, Product, Recipe
from moe_gg.runtime import triton_private
from moe_gg.runtime.target import Target, checked_backend, resolve_backend, target_of, triton_obstacle


@dataclass(frozen=True)
class GemmPath:
    """One GEMM: its operands' formats and what multiplies them.

    An emulated GEMM has the recipe's rounding error, but runs on the tensor cores of another format.
    """

    operands: str
    kernels: str
    emulated: bool

    def __str__(self) -> str:
        return f"{self.operands} -> {self.kernels} ({'emulated' if self.emulated else 'native'})"


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it, or read its fields."""

    recipe: str
    backend: str
    device: str
    forward: GemmPath
    dgrad: GemmPath
    wgrad: GemmPath
    reason: str | None = None  # why "auto" passed over the kernels on a GPU
    batch_dependence: str | None = None  # why a token's output may change with the rest of its batch

    @property
    def batch_invariant(self) -> bool:
        """Whether a token's output has the same bits in any batch."""
        return self.batch_dependence is None

    @property
    def emulated(self) -> bool:
        """Whether any of the three GEMMs is emulated."""
        return any(getattr(self, name).emulated for name in OPERANDS)

    def __str__(self) -> str:
        lines = [f"  {name + ':':<9}{getattr(self, name)}" for name in OPERANDS]
        if self.reason:
            lines.insert(0, f"  no kernels: {self.reason}")
        invariant = "yes" if self.batch_invariant else f"no, {self.batch_dependence}"
        lines.append(f"  batch invariant: {invariant}")
        return "\n".join([f"recipe {self.recipe}, backend {self.backend}, on {self.device}", *lines])


def explain(
    recipe: str | os.PathLike[str] | Recipe = "bf16",
    backend: str = "auto",
    device: str | torch.device | None = None,
) -> Explanation:
    """Says how each GEMM of `recipe` runs for bf16 inputs on `device`, by default the GPU if there is one."""
    recipe = Recipe.load(recipe)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} GPUs")
    chooses = checked_backend(backend) == "auto" and device.type == "cuda"
    reason = triton_obstacle(device, torch.bfloat16) if chooses else None
    backend = resolve_backend(backend, torch.empty(0, dtype=torch.bfloat16, device=device))
    where = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    target = target_of(device, backend)
    forward, dgrad, wgrad = (gemm_path(name, getattr(recipe, name), target, backend) for name in OPERANDS)
    dependence = _batch_dependence(recipe.forward, target)
    return Explanation(recipe.name, backend, where, forward, dgrad, wgrad, reason, dependence)


def _batch_dependence(forward: Product | None, target: Target) -> str | None:
    if forward and forward.left.format.spans_group:
        return "an expert's tokens share a scale"
    if forward and (forward.left.stochastic or forward.right.stochastic):
        return "forward rounds stochastically"
    return None if target.kernels else "torch chooses its order of summation by the batch"


def gemm_path(name: str, gemm: Product | None, target: Target, backend: str = "triton") -> GemmPath:
    """Describes the kernels that `select` chooses for aligned operands."""
    names, kinds = OPERANDS[name], [Kind(torch.bfloat16)] * 2
    written = gemm.as_fp8(name) if gemm and rewrites_mx(target) else gemm
    if written is not None and not decodes(written, target):
        kinds = [Kind(cast.format.dtype, cast.format) for cast in (written.left, written.right)]
    problem = Problem(name == "wgrad", kinds[0], kinds[1], torch.bfloat16)
    choice = select(problem, target)
    kernels = choice.name if target.capability or not target.kernels else "Triton's interpreter"
    if backend == "inductor":
        kernels += " compiled by Inductor"
    elif (other := select(problem._replace(left=kinds[0]._replace(aligned=False)), target)) != choice:
        kernels += f" ({other.name} for unaligned widths)"
    if gemm is None:
        return GemmPath(f"{names[0]} and {names[1]} not cast", kernels, False)
    operands = f"{names[0]} {_cast(gemm.left)}, {names[1]} {_cast(gemm.right)}"
    if gemm.left.hadamard:
        operands += f", Hadamard {gemm.left.hadamard}"
    if written and written != gemm:
        left, right = (_cast(Cast(cast.format)) for cast in (written.left, written.right))
        kernels += f", rewritten as {left} and {right} with power-of-two scales"
    how = choice.route or Route.DECODED
    if how is Route.FP8 and triton_private.widens_fp8(target.capability):
        return GemmPath(operands, f"{kernels}, widened to fp16 by Triton {triton_private.VERSION}", True)
    return GemmPath(operands, f"{kernels}, {how.value}", not how.native or written != gemm)


def _cast(cast: Cast) -> str:
    format = cast.format
    block = f"{format.block_rows}x{format.span}" if format.span else f"per {format.block}"
    return f"{format.element} {block}" + (" stochastic" if cast.stochastic else "")
