"""A call's arguments as the flat ones of a registered op, and back.

Their structure crosses as text, a line for each value, outer ones first. Dynamo may make a number symbolic,
so none goes into the text.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Format, Quantized, as_bytes
from moe_gg.recipe import Cast, Recipe

_Record = TypeVar("_Record", bound=type)
_DATACLASSES = {
    Cast: ("format", "rounding", "hadamard", "seed"),
    Quantized: tuple(Quantized.__dataclass_fields__),
}
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (Activation, Format, Recipe, *_DATACLASSES)}
_CONSTANTS = {"None": None, "True": True, "False": False}


def crosses(record: _Record) -> _Record:
    """For a NamedTuple that is among an op's arguments."""
    assert record.__name__ not in _TYPES
    _TYPES[record.__name__] = record
    return record


class Flat(NamedTuple):
    lines: list[str]
    tensors: list[Tensor]
    integers: list[Any]
    floats: list[float]


def flatten(value: Any, flat: Flat) -> None:
    parts: Any = ()
    if isinstance(value, Tensor):
        flat.tensors.append(as_bytes(value))  # Inductor cannot handle every narrow float
        line = f"tensor {value.dtype}"
    elif value is None or isinstance(value, bool | torch.dtype):
        line = f"constant {value}"
    elif isinstance(value, str):
        line = f"text {value}"
    elif isinstance(value, Activation | Format | Recipe):
        line = f"{type(value).__name__} {value.spec}"
    elif isinstance(value, float):
        flat.floats.append(value)
        line = "float "
    elif isinstance(value, int | torch.SymInt):
        flat.integers.append(value)
        line = "integer "
    else:
        fields = _DATACLASSES.get(type(value))
        parts = value if fields is None else [getattr(value, name) for name in fields]
        line = f"{type(value).__name__} {len(parts)}"
    flat.lines.append(line)
    for part in parts:
        flatten(part, flat)


@functools.cache
def _parsed(text: str) -> list[tuple[str, Any]]:
    parsed: list[tuple[str, Any]] = []
    for kind, _, rest in (line.partition(" ") for line in text.split("\n")):
        if kind in ("constant", "tensor"):
            parsed.append((kind, _CONSTANTS[rest] if rest in _CONSTANTS else getattr(torch, rest[6:])))
        elif hasattr(_TYPES.get(kind), "from_spec"):
            parsed.append(("constant", _TYPES[kind].from_spec(rest)))
        else:
            parsed.append(("constant" if kind == "text" else kind, rest))
    return parsed


def unflatten(
    text: str, tensors: list[Tensor], integers: list[Any] | None, floats: list[float] | None
) -> Any:
    leaves: dict[str, Iterator[Any]] = {"integer": iter(integers or ()), "float": iter(floats or ())}
    return _build(iter(_parsed(text)), leaves | {"tensor": iter(tensors)})


def _build(lines: Iterator[tuple[str, Any]], leaves: dict[str, Iterator[Any]]) -> Any:
    kind, rest = next(lines)
    if kind == "constant":
        return rest
    if kind in leaves:
        leaf = next(leaves[kind])
        return leaf.view(rest) if kind == "tensor" and leaf.dtype != rest else leaf
    parts = [_build(lines, leaves) for _ in range(int(rest))]
    return _TYPES[kind](*parts) if kind in _TYPES else tuple(parts)
