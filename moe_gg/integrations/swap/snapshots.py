"""Notice, in a few microseconds, that something a fused gate stands for has been changed."""

from collections.abc import Iterator
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from moe_gg.runtime.torch_private import HOOKS, children

_METHODS = ("forward", "_apply_gate", "_activation_fn")
_BOOKKEEPING = {*vars(nn.Module()), *vars(nn.Module), "extra_repr", "weight_casts", "parametrizations"}
_BOOKKEEPERS = ("__", "moe_gg", "_moe_gg", "ds_")  # DeepSpeed counts calls in attributes


class Snapshot:
    """The settings, methods and hooks of an object and of the callables that it holds.

    It does not refer to the object, whose weights would otherwise wait for the garbage collector.
    """

    def __init__(self, holder: Any, outer: tuple[Any, ...] = ()) -> None:
        kind, inner = type(holder), children(holder)
        held = {
            name: value
            for name, value in {**vars(kind), **vars(holder), **inner}.items()
            if name not in _BOOKKEEPING and not name.startswith(_BOOKKEEPERS)
        }
        self._children = [name for name in held if name in inner]
        self._names = [name for name, value in held.items() if name not in inner and _is_setting(value)]
        self._methods = [name for name in _METHODS if hasattr(kind, name)]
        # The outermost forward is the watch's business.
        self._names += [name for name in self._methods if outer or name != "forward"]
        self._is_inner_module = bool(outer) and isinstance(holder, nn.Module)
        functions = *held.values(), *(getattr(kind, name) for name in self._methods)
        self._lookups = [each for function in functions for each in _lookups(function, held.get("config"))]
        self._cells = [cell for function in functions for cell in _cells(function) if cell != CellType()]
        outer = (*outer, holder)
        self._parts = [(each, Snapshot(each, outer)) for each in held.values() if _has_settings(each, outer)]
        self._values = self._read(holder)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy is probed again: the process that opens it may have patched its classes."""
        return type(None), ()

    def _read(self, holder: Any) -> list[Any]:
        own, kind = vars(holder), type(holder)
        values: list[Any] = [*map(own.get, self._names)]
        values += [getattr(kind, name, None) for name in self._methods]
        if self._lookups:
            values += [scope.get(name) for scope, name in self._lookups]
        values += [cell.cell_contents for cell in self._cells]
        for table in [value for value in values if type(value) in (dict, list)]:
            values += table.values() if isinstance(table, dict) else table
            values.append(...)  # marks its end
        if self._children:
            values += map(children(holder).get, self._children)
        if self._is_inner_module:
            values += len(children(holder)), *[len(own[name]) for name in HOOKS]
        return values

    def holds(self, holder: Any) -> bool:
        same = all(map(is_, self._read(holder), self._values))
        return same and all(snapshot.holds(part) for part, snapshot in self._parts)


def _is_setting(value: Any) -> bool:
    return value is None or callable(value) or isinstance(value, int | float | str | tuple | list | dict)


def _has_settings(value: Any, outer: tuple[Any, ...]) -> bool:
    if isinstance(value, FunctionType | MethodType | type) or any(value is each for each in outer):
        return False
    return callable(value) and hasattr(value, "__dict__")


def _cells(function: Any) -> tuple[Any, ...]:
    return getattr(getattr(function, "__func__", function), "__closure__", None) or ()


def _lookups(function: Any, config: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals and the config's entries that a function names."""
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        for scope in function.__globals__, getattr(getattr(config, "_config", config), "__dict__", {}):
            yield from (
                (scope, n) for n in function.__code__.co_names if n in scope and _is_setting(scope[n])
            )
