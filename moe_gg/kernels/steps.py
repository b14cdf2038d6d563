"""The steps of a pass, as Triton launchers or as their twins, and how a recipe chooses among them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import FORMATS, Quantized
from moe_gg.kernels import activations, cast, cast_activations, combine, hopper, plan, products, scaled
from moe_gg.kernels.cast_twins import along_last_axis
from moe_gg.kernels.plan import TILE_ROWS, Plan
from moe_gg.kernels.runtime import gpu
from moe_gg.recipe import PRESETS, Cast, Product, Recipe

# Gathering slows the product by about a sixth, and saves a cast of K copies of each token. On an H100 that
# gains 7% of a layer where h is 512 wide and 2% at 1536, and loses 5% at 28672.
_GATHER_FP8_BELOW = 2048


class Steps(NamedTuple):
    plan_routes: Callable[..., Plan]
    plan_groups: Callable[..., Plan]
    multiply: Callable[..., Tensor]
    multiply_activate: Callable[..., Any]
    multiply_activate_backward: Callable[..., Any]
    weight_gradient: Callable[..., Tensor]
    activate: Callable[..., Tensor]
    activate_backward: Callable[..., Any]
    cast_rows: Callable[..., Any]
    cast_weight: Callable[..., Quantized]
    scaled_rows: Callable[..., Tensor]
    scaled_wgrad: Callable[..., Tensor]
    gather_rows: Callable[..., Tensor]
    combine: Callable[..., Tensor]
    zero_tail: Callable[..., Tensor]
    sum_by_slot: Callable[..., Tensor]


TRITON = Steps(
    plan_routes=plan.plan_routes,
    plan_groups=plan.plan_groups,
    multiply=products.multiply,
    multiply_activate=products.multiply_activate,
    multiply_activate_backward=products.multiply_activate_backward,
    weight_gradient=products.weight_gradient,
    activate=activations.activate,
    activate_backward=activations.activate_backward,
    cast_rows=cast.cast_rows,
    cast_weight=cast.cast_weight,
    scaled_rows=scaled.scaled_rows,
    scaled_wgrad=scaled.scaled_wgrad,
    gather_rows=combine.gather_rows,
    combine=combine.combine,
    zero_tail=combine.zero_tail,
    sum_by_slot=combine.sum_by_slot,
)
TORCH = Steps(
    plan_routes=plan.plan_routes_torch,
    plan_groups=plan.plan_groups_torch,
    multiply=products.multiply_torch,
    multiply_activate=products.multiply_activate_torch,
    multiply_activate_backward=products.multiply_activate_backward_torch,
    weight_gradient=products.weight_gradient_torch,
    activate=activations.activate_torch,
    activate_backward=activations.activate_backward_torch,
    cast_rows=cast.cast_rows_torch,
    cast_weight=cast.cast_weight_torch,
    scaled_rows=scaled.scaled_rows_torch,
    scaled_wgrad=scaled.scaled_wgrad_torch,
    gather_rows=combine.gather_rows_torch,
    combine=combine.combine_torch,
    zero_tail=combine.zero_tail_torch,
    sum_by_slot=combine.sum_by_slot_torch,
)


class Wanted(NamedTuple):
    """The dtype of each input's gradient, or None to skip it; then whether each weight is an `.mT` view."""

    x: torch.dtype | None
    p: torch.dtype | None
    w_up: torch.dtype | None
    w_down: torch.dtype | None
    b_up: torch.dtype | None
    b_down: torch.dtype | None
    up_transposed: bool
    down_transposed: bool


class Gathered(NamedTuple):
    """The rows `source[plan.tokens]`, which a product reads in place."""

    source: Any  # a tensor or, for Hopper's fp8 product, a Quantized


Weight = Tensor | Quantized
Operand = Tensor | Quantized | Gathered


def is_decoded(product: Product, device: torch.device, twins: bool) -> bool:
    """Whether the casts write bf16, which holds MX and NVFP4 values exactly, for the bf16 kernels."""
    left, right = product.left.format, product.right.format
    if torch.float32 in (left.scale_dtype, right.scale_dtype):
        return False
    return twins or not scaled.route(left, right, _capability(device)).native


@torch.compiler.assume_constant_result
def _capability(device: torch.device) -> int:
    return gpu(device).capability


def _is_stored(t: Operand) -> bool:
    return isinstance(t, Quantized) and t.scale is not None


def _values(t: Operand) -> Tensor:
    return t.source if isinstance(t, Gathered) else t.data if isinstance(t, Quantized) else t


class Pass:
    """Casts and products over one plan. Each picks the most fused step that its operands allow."""

    def __init__(
        self, steps: Steps, plan: Plan, recipe: Recipe, dtype: torch.dtype, seeds: Tensor | None
    ) -> None:
        self.steps, self.plan, self.recipe, self.dtype = steps, plan, recipe, dtype
        self._twins = steps.multiply is TORCH.multiply
        self._seeds = [] if seeds is None else list(seeds.split(1))

    def _seed(self, *casts: Cast | None) -> Tensor | None:
        return self._seeds.pop() if any(cast is not None and cast.stochastic for cast in casts) else None

    def _decoded(self, product: Product) -> bool:
        return is_decoded(product, self.plan.groups.device, self._twins)

    def cast(
        self, x: Operand, rows: Product | None, wgrad_side: str | None = None
    ) -> tuple[Operand, Operand]:
        """x as the left operand of `rows`, and as the "left" or "right" one of wgrad, from one read."""
        wgrad = self.recipe.wgrad if wgrad_side else None
        if rows is not None and wgrad is not None and self._decoded(rows) != self._decoded(wgrad):
            return self.cast(x, rows)[0], self.cast(x, None, wgrad_side)[1]
        either = rows or wgrad
        if either is None or isinstance(x, Quantized):
            return x, x
        column_cast = None if wgrad is None else wgrad.left if wgrad_side == "left" else wgrad.right
        casts = None if rows is None else rows.left, column_cast
        by_rows, by_columns = self.steps.cast_rows(
            _values(x), self.plan, *casts,
            gather=isinstance(x, Gathered), seed=self._seed(*casts), decoded=self._decoded(either),
        )  # fmt: skip
        return x if by_rows is None else by_rows, x if by_columns is None else by_columns

    def cast_input(
        self, x: Operand, w: Weight, h_width: int, product: Product | None, wgrad_side: str | None = None
    ) -> tuple[Operand, Operand]:
        """`cast`, for an x that is to meet w. Where a narrow product can gather, each token is cast once."""
        gluon = None if self._twins else hopper.module("fp8", w.device)
        if gluon and isinstance(x, Gathered) and product is not None and product == PRESETS["fp8"].forward:
            (T, D), tokens = x.source.shape, self.plan.tokens
            if h_width < _GATHER_FP8_BELOW and D % 16 == 0 and tokens is not None and len(tokens) > T:
                q = self.steps.cast_weight(x.source[None], product.left)
                assert q.scale is not None
                q = replace(q, data=q.data[0], scale=q.scale[0], shape=(T, D))
                if gluon.accepts(q, w, self.dtype):
                    return Gathered(q), self.cast(x, None, wgrad_side)[1]
        return self.cast(x, product, wgrad_side)

    def weight(self, w: Weight, product: Product | None) -> Weight:
        """w as the right operand of `product`. A quantised w stands for its values."""
        if product is None:
            return w if isinstance(w, Quantized) else w.to(self.dtype)
        if isinstance(w, Quantized):
            if _is_cast_by(w, product.right):
                return along_last_axis(w)
            w = w.dequantize(torch.bfloat16)
        seed, decoded = self._seed(product.right), self._decoded(product)
        return self.steps.cast_weight(w, product.right, plan=self.plan, seed=seed, decoded=decoded)

    def _options(self, a: Operand, b: Operand) -> dict[str, Any]:
        """For the unquantised products: what to gather, and the global scales of decoded operands."""
        return {"gather": isinstance(a, Gathered), "scale": scaled.global_factor(a, b)}

    def multiply(
        self, a: Operand, w: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        if isinstance(a, Gathered) and isinstance(a.source, Quantized):
            gluon: Any = hopper.module("fp8", w.device)
            return gluon.scaled_rows(a.source, w, self.plan, bias, dtype, self.plan.tokens)
        if _is_stored(a) or _is_stored(w):
            a = self.steps.gather_rows(a.source, self.plan) if isinstance(a, Gathered) else a
            return self.steps.scaled_rows(a, w, self.plan, bias=bias, out_dtype=dtype)
        options = self._options(a, w)
        return self.steps.multiply(_values(a), _values(w), self.plan, bias=bias, out_dtype=dtype, **options)

    def _fuses(self, casts: list[Cast | None], activation: Activation, h_width: int) -> bool:
        """Whether the step that makes the activation, or its gradient, can cast it too."""
        width = h_width // (1 + activation.gated)
        return not self._twins and any(casts) and cast_activations.fuses(casts, activation, width)

    def multiply_activate(
        self, x: Operand, w: Weight, bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor | None, Operand]:
        """h if it is to be kept, and the activation as the down projection's operand."""
        product, plan = self.recipe.forward, self.plan
        if not (_is_stored(x) or _is_stored(w)):
            h, a = self.steps.multiply_activate(
                _values(x), _values(w), plan, activation, keep=keep, bias=bias, out_dtype=self.dtype,
                **self._options(x, w),
            )  # fmt: skip
            return h, self.cast(a, product)[0]
        if product is not None and self._fuses([product.left], activation, w.shape[1]):
            gluon = hopper.module("fp8", w.device)
            rows, tokens = (x.source, plan.tokens) if isinstance(x, Gathered) else (x, None)
            if gluon and gluon.accepts(rows, w, self.dtype) and product.left.format == FORMATS["fp8"]:
                return gluon.multiply_activate(rows, w, plan, activation, bias, self.dtype, keep, tokens)
            h = self.multiply(x, w, bias)
            a = cast_activations.activate_cast(
                h, plan, activation, product.left, decoded=self._decoded(product)
            )
        else:
            h = self.multiply(x, w, bias)
            a = self.cast(self.steps.activate(h, plan, activation), product)[0]
        return h if keep else None, a

    def multiply_activate_backward(
        self, dy: Operand, w: Weight, activation: Activation, h: Tensor, p: Tensor | None, wanted: Wanted
    ) -> tuple[Tensor | None, Any, Any, Tensor | None]:
        """dh, its casts if made on the way (then dh only for a bias), p * a, and the parts of dp."""
        if not (_is_stored(dy) or _is_stored(w)):
            dh, a, dp = self.steps.multiply_activate_backward(
                _values(dy), _values(w), self.plan, activation, h, p, **self._options(dy, w)
            )
            return dh, None, a, dp
        da, dgrad, wgrad = self.multiply(dy, w), self.recipe.dgrad, self.recipe.wgrad
        if dgrad is not None and wgrad is not None and not (self._decoded(dgrad) or self._decoded(wgrad)):
            casts = [dgrad.left, wgrad.left if wanted.w_up else None, wgrad.right if wanted.w_down else None]
            if self._fuses(casts, activation, h.shape[1]):
                dh, rows, columns, a, dp = cast_activations.activate_backward_cast(
                    da, self.plan, activation, h, p, *casts, keep_dh=wanted.b_up is not None
                )
                return dh, (rows, columns), a, dp
        dh, a, dp = self.steps.activate_backward(da, self.plan, activation, h, p)
        return dh, None, a, dp

    def weight_gradient(
        self, dy: Operand, x: Operand, dtype: torch.dtype, transposed: bool = False
    ) -> Tensor:
        """`transposed` lays the result out like a weight that was passed as an `.mT` view."""
        if transposed:
            return self.weight_gradient(x, dy, dtype).mT
        if _is_stored(dy):  # as under autocast, a wider gradient is rounded to the layer's dtype first
            return self.steps.scaled_wgrad(dy, x, self.plan, out_dtype=self.dtype).to(dtype)
        plan = self.plan
        if isinstance(dy, Quantized):  # columns are padded to whole tiles
            plan = self.steps.plan_groups(plan.groups[:, 3] * TILE_ROWS, dy.data.shape[0])
        options = self._options(dy, x) | {"gather": (isinstance(dy, Gathered), isinstance(x, Gathered))}
        return self.steps.weight_gradient(_values(dy), _values(x), plan, out_dtype=dtype, **options)


def _is_cast_by(w: Quantized, cast: Cast) -> bool:
    """Square blocks are the same along either axis, and elements of a whole byte are easily transposed."""
    fits = w.axis == -1 or (w.format.lines > 1 and w.format.packing == 1 and not w.hadamard)
    return fits and w.format == cast.format and w.hadamard == cast.hadamard
