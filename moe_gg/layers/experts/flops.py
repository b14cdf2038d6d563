"""The matrix work of the experts' passes, for `FlopCounterMode`: a row for each of the caller's slots."""

from typing import Any

from torch import Tensor

from moe_gg.layers.experts.passes import Inputs, Needs, Settings
from moe_gg.layers.experts.projection import Projection


def _per_row(projection: Projection, main: int, by_a: int, by_b: int) -> int:
    """For so many products with the weight, and with each factor."""
    flops = main * projection.weight.shape[1] * projection.weight.shape[2]
    if (lora := projection.lora) is not None:
        flops += lora.a.shape[1] * (by_a * lora.a.shape[2] + by_b * lora.b.shape[1])
    return 2 * flops


def forward(settings: Settings, inputs: Inputs, routes: Tensor, num_rows: int, keep: bool) -> int:
    flops = sum(_per_row(each, 1, 1, 1) for each in (inputs.up, inputs.down) if each)
    return (num_rows - inputs.spare_rows) * flops


def backward(
    settings: Settings, inputs: Inputs, dout: Tensor, needs: Needs, _: Any, h: Any, *rest: Any
) -> int:
    flops = 0
    for each, wanted, dgrad in (inputs.up, needs.up, bool(needs.x)), (inputs.down, needs.down, True):
        if each is not None:
            dw, da, db = bool(wanted.weight), bool(wanted.a), bool(wanted.b)
            flops += _per_row(each, dgrad + dw, dgrad + da, (dgrad or da) + db)
    return ((inputs.x if h is None else h).shape[0] - inputs.spare_rows) * flops
