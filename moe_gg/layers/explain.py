"""Which kernels a recipe's three products run on, for a backend and a device."""

import os
from dataclasses import dataclass

import torch

from moe_gg.backends import resolve_backend
from moe_gg.kernels import hopper
from moe_gg.kernels.runtime import gpu
from moe_gg.kernels.scaled import Route, route
from moe_gg.recipe import OPERANDS, Cast, Product, Recipe


@dataclass(frozen=True)
class ProductPath:
    """One product: its operands' formats and what multiplies them.

    An emulated product has the recipe's rounding error, but not the speed of its formats' tensor cores.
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
    forward: ProductPath
    dgrad: ProductPath
    wgrad: ProductPath

    @property
    def emulated(self) -> bool:
        """Whether any product is."""
        return any(getattr(self, name).emulated for name in OPERANDS)

    def __str__(self) -> str:
        lines = [f"  {name + ':':<9}{getattr(self, name)}" for name in OPERANDS]
        return "\n".join([f"recipe {self.recipe}, backend {self.backend}, on {self.device}", *lines])


def explain(
    recipe: str | os.PathLike[str] | Recipe = "bf16",
    backend: str = "auto",
    device: str | torch.device | None = None,
) -> Explanation:
    """How each product of `recipe` runs for bf16 inputs on `device`: by default the GPU, if there is one."""
    recipe = Recipe.load(recipe)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} GPUs")
    backend = resolve_backend(backend, torch.empty(0, dtype=torch.bfloat16, device=device))
    capability = gpu(device).capability if backend == "triton" else None
    where = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    plain, gluon = "Triton kernels" if capability else "Triton's interpreter", ""
    if backend != "triton":
        plain = "torch operations" + (" compiled by Inductor" if backend == "inductor" else "")
    elif hopper.available(device):
        gluon = "Gluon kernels (plain Triton for unaligned widths)"
    paths = [
        _path(names, getattr(recipe, name), capability, plain, gluon) for name, names in OPERANDS.items()
    ]
    return Explanation(recipe.name, backend, where, *paths)


def _path(
    names: tuple[str, str], product: Product | None, capability: int | None, plain: str, gluon: str
) -> ProductPath:
    if product is None:
        return ProductPath(f"{names[0]} and {names[1]} not cast", gluon or plain, False)
    left, right = product.left, product.right
    how = route(left.format, right.format, capability)
    operands = f"{names[0]} {_cast(left)}, {names[1]} {_cast(right)}"
    if left.hadamard:
        operands += f", Hadamard {left.hadamard}"
    # Gluon's fp8 loops take no transform, and blockwise weights only in square blocks.
    if how is Route.FP8 and (left.hadamard or (names[1] == "w" and right.format.span > right.format.lines)):
        gluon = ""
    return ProductPath(operands, f"{gluon or plain}, {how.value}", not how.native)


def _cast(cast: Cast) -> str:
    format = cast.format
    block = f"{format.lines}x{format.span}" if format.span else f"per {format.block}"
    return f"{format.element} {block}" + (" stochastic" if cast.stochastic else "")
