"""The experts' passes as ops: the layouts that a trace sees, and their work for `FlopCounterMode`."""

from functools import partial

import torch
from torch import Tensor

from moe_gg.kernels.cast.launcher import allocate_grouped
from moe_gg.kernels.gemm.select import decodes, recipe_on
from moe_gg.kernels.gemm.thin import padded_rank
from moe_gg.kernels.plan import new_buffer, restore_plan
from moe_gg.layers.experts import passes
from moe_gg.layers.experts.passes import Activated, Leaves, Needs
from moe_gg.layers.experts.projection import Projection, Wanted
from moe_gg.layers.experts.run import Settings
from moe_gg.layers.experts.weight_cache import adding_in_place, with_cached_casts
from moe_gg.lora import LoRA
from moe_gg.runtime.op import Op
from moe_gg.runtime.target import target_of


def _up_layout(
    settings: Settings, x: Tensor, p: Tensor | None, up: Projection, down_lora: LoRA | None,
    routes: Tensor, R: int, _: object,
) -> list[Tensor | None]:  # fmt: skip
    def rows(width: int) -> Tensor:
        return x.new_empty(R, width, dtype=settings.dtype)

    def u(lora: LoRA | None) -> Tensor | None:
        return lora and rows(padded_rank(lora.a.shape[1]))

    (E, width, _), activation, target = up.weight.shape, settings.activation, target_of(x.device)
    casts = recipe_on(settings.recipe, target).forward
    buffer = new_buffer(routes, E, R, None if p is None else p.numel())
    if activation is None:
        h, a = None, passes.activated(x.new_empty(x.shape[0], width, dtype=settings.out_dtype), None)
    else:
        h, values, plan = rows(width), rows(width // (1 + activation.gated)), restore_plan([buffer], E, R, p)
        decoded = casts is not None and decodes(casts, target)
        cast = allocate_grouped(x, (R, values.shape[1]), plan, casts.left if casts else None, -1, decoded)
        a = passes.activated(cast.result or values, u(down_lora))
    kept = (h, u(up.lora), u(down_lora)) if settings.training else (None, None, None)
    return [*a, *kept, buffer]


def _down_layout(settings: Settings, a: Activated, p: Tensor | None, down: Projection, *_: object) -> Tensor:
    return a.data.new_empty((a.data if p is None else p).shape[0], down.weight.shape[1], dtype=settings.dtype)


def _backward_layout(
    _: Settings, x: Tensor, p: Tensor | None, up: Projection, down: Projection | None, dout: Tensor,
    needs: Needs, *rest: object,
) -> Leaves[Tensor | None]:  # fmt: skip
    def like(t: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
        return None if t is None or dtype is None else x.new_empty(t.shape, dtype=dtype)

    def gradients(each: Projection, wanted: Wanted) -> tuple[Tensor | None, ...]:
        dw = like(each.weight if wanted.transposed else each.weight.mT, wanted.weight)
        dw = dw.mT if dw is not None and wanted.transposed else dw
        da = torch.empty_like(each.lora.a.mT).mT if each.lora and wanted.a else None
        db = torch.empty_like(each.lora.b) if each.lora and wanted.b else None
        return dw, like(each.bias, wanted.bias), da, db

    first, second = gradients(up, needs.up), gradients(down or up, needs.down)
    return Leaves(like(x, needs.x), like(p, needs.p), *first, *second)


def _lora_flops(lora: LoRA | None, by_a: int, by_b: int) -> int:
    """Count one row's work in so many GEMMs with each factor."""
    return 0 if lora is None else 2 * lora.a.shape[1] * (by_a * lora.a.shape[2] + by_b * lora.b.shape[1])


def _flops(projection: Projection, by_weight: int, by_a: int, by_b: int) -> int:
    _, N, K = projection.weight.shape
    return 2 * by_weight * N * K + _lora_flops(projection.lora, by_a, by_b)


def _up_flops(
    _: Settings, x: Tensor, p: object, up: Projection, lora: LoRA | None, routes: Tensor, R: int, __: object
) -> int:
    return R * (_flops(up, 1, 1, 1) + _lora_flops(lora, 1, 0))  # `lora` is the down projection's


def _down_flops(_: Settings, a: Activated, p: object, down: Projection, *rest: object) -> int:
    return a.data.shape[0] * _flops(down, 1, 0, 1)


def _backward_flops(
    _: Settings, x: Tensor, p: object, up: Projection, down: Projection | None, dout: Tensor, needs: Needs,
    up_sum: object, down_sum: object, seeds: object, h: Tensor | None, *rest: object,
) -> int:  # fmt: skip
    flops = 0
    for each, wanted, dgrad in (up, needs.up, bool(needs.x)), (down, needs.down, True):
        if each is not None:
            dw, da, db = bool(wanted.weight), bool(wanted.a), bool(wanted.b)
            flops += _flops(each, dgrad + dw, dgrad + da, (dgrad or da) + db)
    return (x if h is None else h).shape[0] * flops


UP = Op(passes.experts_up, prepare=with_cached_casts, fake=_up_layout, flops=_up_flops)
DOWN = Op(passes.experts_down, prepare=with_cached_casts, fake=_down_layout, flops=_down_flops)
BACKWARD = Op(
    passes.experts_backward,
    prepare=partial(with_cached_casts, dgrad=True),
    around=adding_in_place,
    fake=_backward_layout,
    flops=_backward_flops,
)
