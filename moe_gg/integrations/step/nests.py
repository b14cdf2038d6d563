"""Tensors inside tuples, lists and mappings, such as a model's output."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Rebuild a nest with `function` of each tensor in its place."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        kind: Any = type(value)
        return kind(**{name: map_tensors(function, part) for name, part in value.items()})
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, part) for part in value)
    return value
