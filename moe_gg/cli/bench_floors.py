"""Names the steps in a layer's kernel trace, each with the least time that its FLOPs or bytes allow."""

import re
from typing import NamedTuple

from moe_gg.cli.bench_shapes import Shape
from moe_gg.cli.bench_timing import Ceilings


class Kernel(NamedTuple):
    name: str
    ms: float
    step: str = ""
    floor_ms: float | None = None


# A pattern for kernels' names, and the steps that their launches run, in order.
_LAUNCHES = [
    ("GroupProblemShape", "up, down, down wgrad, down dgrad, up wgrad, up dgrad"),
    ("^(?!triton_)(?!.*(cast|gather))\\w*rows\\w*$", "up, down, down dgrad, up dgrad"),
    ("^\\w*(contraction|wgrad)\\w*$", "down wgrad, up wgrad"),
    ("^_combine$", "combine, combine"),
    ("^_gather$", "gather, gather, , gather"),  # the third takes the router's weights
    ("^_activate_cast$", "activation"),
    ("^_?activate_backward_cast$", "activation grad"),
    ("^cast_tiles$", "cast w_up, cast rows, cast w_down, cast w_down, cast both ways, cast w_up, cast rows"),
    ("^cast_tiles$", "cast w_up, cast x, cast w_down, cast w_down, cast dy, cast rows, cast w_up, cast rows"),
]


def _floors(shape: Shape, active: int, ceilings: Ceilings, fp8: bool) -> dict[str, float]:
    """ms per step. Each operand is read once and each result written once; `active` experts have rows."""
    tokens, dim, hidden, experts, _ = shape
    width, rate = (1, ceilings.fp8) if fp8 else (2, ceilings.bf16)
    x, y, a, w = tokens * dim, shape.rows * dim, shape.rows * hidden, dim * hidden
    products = {  # in units of rows x dim x hidden; elements read; bf16 elements written
        "up": (2, x + 2 * w * active, 2 * a),
        "down": (1, a + w * active, y),
        "down dgrad": (1, x + w * active, a),
        "down wgrad": (1, x + a, w * experts),
        "up dgrad": (2, 2 * a + 2 * w * active, y),
        "up wgrad": (2, 2 * a + x, 2 * w * experts),
    }
    floors = {
        step: max(2 * size * y * hidden / rate, (width * read + 2 * written) / ceilings.copy) / 1e9
        for step, (size, read, written) in products.items()
    }
    nbytes = dict.fromkeys(("combine", "gather"), 2 * (x + y))
    if fp8:
        nbytes |= {
            **dict.fromkeys(("cast x", "cast dy"), 3 * x),  # each token once
            "cast rows": 2 * x + y,
            "cast both ways": 2 * (x + y),
            "activation": 5 * a,
            "activation grad": 11 * a,
        }
        nbytes |= {"cast w_up": 6 * w * experts, "cast w_down": 3 * w * experts}
    return floors | {step: size / ceilings.copy / 1e9 for step, size in nbytes.items()}


def name_steps(
    trace: list[tuple[str, float]], shape: Shape, active: int, ceilings: Ceilings, fp8: bool = False
) -> list[Kernel]:
    """A kernel is left unnamed unless it was launched as often as expected."""
    floors = _floors(shape, active, ceilings, fp8)
    named = [""] * len(trace)
    for pattern, steps in _LAUNCHES:
        found = [i for i, (name, _) in enumerate(trace) if re.search(pattern, name)]
        if len(found) == len(steps.split(", ")):
            for i, step in zip(found, steps.split(", "), strict=True):
                named[i] = step
    return [Kernel(*launch, step, floors.get(step)) for launch, step in zip(trace, named, strict=True)]
