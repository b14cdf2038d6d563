"""Flattens a call's arguments into those of a registered op, and rebuilds them.

Their structure is passed as text, an entry for each value, outer ones first. Dynamo may make a number
symbolic, so none goes into the text. Tabs separate the entries: Inductor copies the text into comments of the
code that it writes, where a line break would be a syntax error.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_gg.activation import Activation
from moe_gg.formats import Format, Quantized
from moe_gg.recipe import Cast, Recipe
from moe_gg.runtime.tensors import Handover

Integers = Sequence[int | torch.SymInt] | None
Floats = Sequence[float] | None
_Entry = tuple[str, Any]  # the kind of a value, and its constant, dtype or number of parts
_Record = TypeVar("_Record", bound=type)
_DATACLASSES = {
    Cast: ("format", "rounding", "hadamard", "seed"),
    Quantized: tuple(Quantized.__dataclass_fields__),
}
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (Activation, Format, Recipe, *_DATACLASSES)}
_CONSTANTS = {"None": None, "True": True, "False": False}


def crosses(record: _Record) -> _Record:
    """Registers a NamedTuple, so that it can be among a registered op's arguments."""
    assert record.__name__ not in _TYPES
    _TYPES[record.__name__] = record
    return record


class Flat(NamedTuple):
    entries: list[str]
    tensors: list[Tensor]
    integers: list[int | torch.SymInt]
    floats: list[float]


def flatten(value: Any, flat: Flat) -> None:
    parts: Sequence[object] = ()
    value = value.pop() if isinstance(value, Handover) else value
    if isinstance(value, Tensor):
        # Inductor cannot handle every narrow float. Not as uint8, which packed weights are views of: Inductor
        # would fold the two views, and under a checkpoint try to recompute the weight itself.
        narrow = value.itemsize == 1 and value.is_floating_point()
        flat.tensors.append(value.view(torch.int8) if narrow else value)
        entry = f"tensor {value.dtype}"
    elif value is None or isinstance(value, bool | torch.dtype):
        entry = f"constant {value}"
    elif isinstance(value, str):
        entry = f"text {value}"
    elif isinstance(value, Activation | Format | Recipe):
        entry = f"{type(value).__name__} {value.spec}"
    elif isinstance(value, float):
        flat.floats.append(value)
        entry = "float "
    elif isinstance(value, int | torch.SymInt):
        flat.integers.append(value)
        entry = "integer "
    else:
        fields = _DATACLASSES.get(type(value))
        parts = value if fields is None else [getattr(value, name) for name in fields]
        entry = f"{type(value).__name__} {len(parts)}"
    flat.entries.append(entry)
    for part in parts:
        flatten(part, flat)


@functools.cache
def _parsed(text: str) -> list[_Entry]:
    parsed: list[_Entry] = []
    for kind, _, rest in (entry.partition(" ") for entry in text.split("\t")):
        if kind in ("constant", "tensor"):
            parsed.append((kind, _CONSTANTS[rest] if rest in _CONSTANTS else getattr(torch, rest[6:])))
        elif hasattr(_TYPES.get(kind), "from_spec"):
            parsed.append(("constant", _TYPES[kind].from_spec(rest)))
        else:
            parsed.append(("constant" if kind == "text" else kind, rest))
    return parsed


def unflatten(text: str, tensors: list[Tensor], integers: Integers, floats: Floats) -> Any:
    leaves = {"integer": iter(integers or ()), "float": iter(floats or ()), "tensor": iter(tensors)}
    return _build(iter(_parsed(text)), leaves)


def _build(entries: Iterator[_Entry], leaves: Mapping[str, Iterator[Any]]) -> object:
    kind, rest = next(entries)
    if kind == "constant":
        return rest
    if kind in leaves:
        leaf = next(leaves[kind])
        return leaf.view(rest) if kind == "tensor" and leaf.dtype != rest else leaf
    parts = [_build(entries, leaves) for _ in range(int(rest))]
    return _TYPES[kind](*parts) if kind in _TYPES else tuple(parts)
