"""A projection's three GEMMs under a recipe: what is cast for each, and when."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.formats import Quantized, round_up
from moe_gg.kernels import layout, permute
from moe_gg.kernels.cast.fallback import along_last_axis, cast_rows_torch, cast_weight_torch
from moe_gg.kernels.cast.launcher import cast_rows, cast_weight
from moe_gg.kernels.epilogue.request import Casts, Epilogue
from moe_gg.kernels.gemm.grouped import gemm, wgrad
from moe_gg.kernels.gemm.operands import Operand
from moe_gg.kernels.gemm.recast import can_recast, recast, recast_torch
from moe_gg.kernels.gemm.select import (
    casts_tokens,
    casts_weight,
    compacts_columns,
    copies_first,
    decodes,
    transposes_first,
    unpacks_first,
)
from moe_gg.kernels.gemm.unpack import transpose_blocks, unpack, unpack_for_gemm, unpack_torch
from moe_gg.kernels.plan import COMPACT_ROWS
from moe_gg.layers.experts.run import Run
from moe_gg.lora import LoRA
from moe_gg.recipe import Cast, Product
from moe_gg.runtime.crossing import crosses
from moe_gg.runtime.launch import cdiv

_WGRAD_TILE = 256  # columns


@crosses
class Projection(NamedTuple):
    """`x @ weight[g].T + bias[g]`. In backward the weight alone is transposed, as dgrad multiplies by it."""

    weight: Any  # [G, N, K]: a tensor, or a Quantized that stands for its values
    bias: Tensor | None = None
    lora: LoRA | None = None


@crosses
class Wanted(NamedTuple):
    """The dtypes of a projection's gradients, or None for those that are not wanted."""

    transposed: bool  # whether the weight was passed as an `.mT` view, as its gradient then is
    traced_parameter: bool  # whether a compiled graph was handed the Parameter itself
    weight: torch.dtype | None
    bias: torch.dtype | None
    a: torch.dtype | None
    b: torch.dtype | None


def by_expert(t: Tensor, casts: Product | None, run: Run, for_wgrad: bool = False) -> Operand:
    """Put the rows of t in the plan's order, for a GEMM with these casts, and perhaps for wgrad as well."""
    t, tokens = t.to(run.dtype), run.plan.tokens
    if t.stride(1) != 1 or t.stride(0) == 0:
        t = t.clone(memory_format=torch.contiguous_format)
    # The portable wgrad needs a copy in any case.
    shared = for_wgrad and not (casts or run.recipe.wgrad or run.target.gluon) and run.target.kernels
    if tokens is not None and (shared or copies_first(casts, run.h_width)):
        return Operand(run.target.pick(permute.gather_rows, permute.gather_rows_torch)(t, tokens, run.plan))
    return Operand(t, tokens)


def weight_for(projection: Projection, casts: Product | None, run: Run) -> Operand:
    w = projection.weight
    if isinstance(w, Quantized):
        if (ready := _from_packed(w, casts, run)) is not None:
            return Operand(ready)
        w = run.target.pick(unpack, unpack_torch)(w, torch.bfloat16, run.plan, run.target)
    if casts is None:
        return Operand(w.to(run.dtype))
    if projection.lora is None and casts_weight(casts, w, run.dtype, run.target):
        return Operand(w, format=casts.right.format)
    make, decoded = run.target.pick(cast_weight, cast_weight_torch), decodes(casts, run.target)
    return Operand(make(w, casts.right, plan=run.plan, seed=run.seed(casts.right), decoded=decoded))


def _from_packed(w: Quantized, casts: Product | None, run: Run) -> Tensor | Quantized | None:
    """Return a packed weight as its GEMM reads it, or None if it has to be decoded and then cast."""
    if casts is None:
        first = unpacks_first(w, run.num_rows, run.dtype, run.target)
        return unpack_for_gemm(w, run.plan, run.target) if first else w
    if can_recast(w, casts.right):
        return run.target.pick(recast, recast_torch)(w, run.plan, run.target)
    # A stored weight has not been through the rounding that `via` asks for.
    if casts.right.via or (w.format, w.hadamard) != (casts.right.format, casts.right.hadamard):
        return None
    if w.axis == -1:
        return w
    # Square blocks are the same along either axis, and elements of a whole byte are easily transposed.
    if w.format.block_rows == 1 or w.format.packing > 1 or w.hadamard:
        return None
    first = transposes_first(w, casts, run.num_rows, run.dtype, run.target)
    return run.target.pick(transpose_blocks, along_last_axis)(w) if first else w


def cast(
    x: Operand, casts: Product | None, run: Run, columns: Cast | None = None, meets: Operand | None = None
) -> list[Operand]:
    """Cast x along its rows for a GEMM, and by `columns` for wgrad: from one read, if that can be.

    Given the weight that x `meets`, a token may be cast once for all its experts.
    """
    wgrad_casts, both = run.recipe.wgrad if columns else None, [x, x]
    if isinstance(x.values, Quantized):
        return both
    if casts and meets and casts_tokens(casts, x, meets, run.h_width, run.dtype, run.target):
        q: Any = cast_weight(x.data[None], casts.left)
        q, casts = replace(q, data=q.data[0], scale=q.scale[0], shape=q.shape[1:]), None
        both[0] = Operand(q, x.tokens)
    by_rows = casts.left if casts else None
    decoded = [decodes(each, run.target) for each in (casts, wgrad_casts) if each]
    reads = [(by_rows, None), (None, columns)] if any(decoded) != all(decoded) else [(by_rows, columns)]
    for pair, decode in zip(reads, decoded, strict=False):
        made = run.target.pick(cast_rows, cast_rows_torch)(
            x.data, run.plan, *pair, gather=x.tokens is not None, seed=run.seed(*pair), decoded=decode
        )
        both = [old if new is None else Operand(new) for old, new in zip(both, made, strict=True)]
    return both


def cast_gradient(
    dy: Operand, dgrad: Product | None, wanted: Wanted, run: Run, meets: Operand | None = None
) -> list[Operand]:
    """Cast dy for dgrad, and for wgrad if the weight's gradient is wanted."""
    casts = run.recipe.wgrad
    return cast(dy, dgrad, run, casts.left if casts and wanted.weight else None, meets)


def cast_input(x: Operand, run: Run) -> Operand:
    """Cast x for wgrad."""
    return cast(x, None, run, run.recipe.wgrad.right if run.recipe.wgrad else None)[1]


def derivative_casts(up: Wanted, down: Wanted, run: Run) -> Casts:
    """Ask for dh and p * a as the GEMMs that are still to come will read them."""
    dgrad, wgrad = run.recipe.dgrad, run.recipe.wgrad
    if not (dgrad and wgrad) or decodes(dgrad, run.target) or decodes(wgrad, run.target):
        return Casts()
    columns = wgrad.right if down.weight else None, wgrad.left if up.weight else None
    return Casts(columns[0], dgrad.left, columns[1], keeps_a=bool(down.a))


def with_alignment(run: Run, *projections: Projection | None) -> Run:
    """Return the run, with a plan that says how far the casts for wgrad pad each group."""
    if (casts := run.recipe.wgrad) is None:
        return run
    widths = [width for each in projections if each for width in each.weight.shape[1:]]
    compact = compacts_columns(casts, widths, run.num_rows // run.plan.groups.shape[0], run.target)
    return run._replace(plan=run.plan._replace(alignment=COMPACT_ROWS)) if compact else run


def weight_gradient(
    dy: Operand, x: Operand, wanted: Wanted, into: Tensor | None, run: Run, overwrite: bool = False
) -> Tensor | None:
    left, right = (x, dy) if wanted.transposed else (dy, x)
    assert wanted.weight is not None
    dw = wgrad(left, right, run.plan, run.target, wanted.weight if into is None else into, overwrite)
    return None if into is not None else dw.mT if wanted.transposed else dw


def can_wait(dy: Operand, a: Operand, x_TD: Tensor, wanted: Wanted, run: Run) -> bool:
    """Whether the down projection's wgrad is to come last, after the up projection's two GEMMs.

    That lowers the peak memory if its operands and dx together are smaller than its result, and if `a` and dx
    together are smaller than dh, which a gate makes twice as large as `a`.
    """
    if not run.target.kernels:
        return False
    assert wanted.weight is not None
    dw_bytes = run.plan.groups.shape[0] * dy.values.shape[1] * a.values.shape[1] * wanted.weight.itemsize
    return dy.data.nbytes + a.data.nbytes + x_TD.nbytes < dw_bytes and x_TD.nbytes < a.data.nbytes


def up_weight_gradient(
    dh: Operand, x_TD: Tensor, wanted: Wanted, into: Tensor | None, run: Run, is_last: bool
) -> Tensor | None:
    """Do `weight_gradient` for the tokens. The last GEMM sets the peak memory, so it copies them by bands.

    A band and dx together are smaller than a whole copy in expert order would be.
    """
    casts, (T, D), E = run.recipe.wgrad, x_TD.shape, run.plan.groups.shape[0]
    copies = run.plan.tokens is not None and copies_first(casts, run.h_width)
    if not (is_last and copies and run.target.kernels) or D % 16:  # a band of dw must stay aligned
        return weight_gradient(dh, cast_input(by_expert(x_TD, casts, run), run), wanted, into, run)
    shape, axis = ((E, D, run.h_width), 1) if wanted.transposed else ((E, run.h_width, D), 2)
    dw = x_TD.new_empty(shape, dtype=wanted.weight) if into is None else into
    band = round_up(cdiv(D, 2 if run.num_rows > 2 * T else 3), _WGRAD_TILE)
    for x, part in zip(x_TD.split(band, 1), dw.split(band, axis), strict=True):
        weight_gradient(dh, by_expert(x, None, run), wanted, part, run, overwrite=into is None)
    return None if into is not None else dw.mT if wanted.transposed else dw


def bias_gradient(dy: Operand, p: Tensor | None, wanted: Wanted, run: Run) -> Tensor | None:
    """A bias is a weight whose input is always 1, here times the router's weight."""
    if wanted.bias is None:
        return None
    if p is None or run.plan.slots is None:
        fill = run.target.pick(layout.fill, layout.fill_torch)
        column = fill(dy.data.new_empty(dy.height, 1, dtype=run.dtype), 1.0)
    else:
        gather = run.target.pick(permute.gather_rows, permute.gather_rows_torch)
        column = gather(p.reshape(-1, 1).to(run.dtype), run.plan.slots, run.plan)
    return wgrad(dy, Operand(column), run.plan, run.target, wanted.bias)[..., 0]


def router_gradient(parts: Tensor, dy: Operand, bias: Tensor | None, dtype: torch.dtype, run: Run) -> Tensor:
    """Return `dp = <da, a> + <dy, bias>` by slot, given the first term in `parts` by row."""
    second = None
    if bias is not None:
        row = Operand(bias[:, None].to(run.dtype))
        second = gemm(dy, row, run.plan, Epilogue(parts.dtype), run.target).y
    sum_by_slot = run.target.pick(permute.sum_by_slot, permute.sum_by_slot_torch)
    return sum_by_slot(parts, second, run.plan.rows, dtype)
