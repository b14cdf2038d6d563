"""Recognise the function between an expert's projections by evaluating it, since configs misname it.

Only a library's own code is fused, since that reads nothing but its module's attributes. Those are compared
on each call. Any other activation runs as it is between two GEMMs, which is always right.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.activation import FUNCTIONS, Activation
from moe_gg.integrations.swap.probing import agree, in_mode, isolated, response, sample
from moe_gg.layers.modules import origin
from moe_gg.runtime.torch_private import HOOKS

Function = Callable[[Tensor], Tensor]

UNKNOWN = "unknown activation"

_MAGNITUDES = (0.1, 1.0, 4.0, 16.0, 1e2, 1e4)
_SMALL, _HUGE = 0.25, 1e6  # below and above any clamp
_LIBRARIES = ("transformers.", "torch.", "torchtitan.", "moe_gg.", "builtins")
_PARTITIONERS = ("torch.distributed.", "deepspeed.", "moe_gg.")
_CONSTANTS = (type(None), bool, int, float, str, Activation)


def is_hooked(module: nn.Module) -> bool:
    """Say whether a module has a hook that may read or change values, unlike those that gather parameters."""
    for table in HOOKS:
        for hook in getattr(module, table).values():
            if not (getattr(hook, "__module__", None) or "").startswith(_PARTITIONERS):
                return True
    return False


def settings_of(holder: object) -> list[str]:
    """Name an object's own constants and functions, but not those that torch or DeepSpeed count with."""
    own = [name for name, value in vars(holder).items() if isinstance(value, _CONSTANTS) or callable(value)]
    return [name for name in own if not name.startswith(("_", "ds_", "training", "forward", "extra_repr"))]


class Fused:
    """An `Activation` that stands for a module's own while the named attributes keep their values."""

    def __init__(self, activation: Activation, holder: object, names: Iterable[str]) -> None:
        self.activation = activation
        found = {name: getattr(holder, name) for name in names}
        self.names = {
            n: ["forward", *settings_of(v)] if isinstance(v, nn.Module) else [] for n, v in found.items()
        }
        self.values = self.read(holder)

    def read(self, holder: object) -> list[object]:
        """A method stands as its name and line, so that a pickle notices a class patched since."""
        values: list[object] = []
        for name, inner in self.names.items():
            parts = [value := getattr(holder, name, None)]
            if isinstance(value, nn.Module):
                parts = [is_hooked(value)]
                for each in inner:
                    parts.append(getattr(value, each, None))
            for part in parts:
                if isinstance(part, MethodType):
                    values += part.__func__.__code__.co_name, part.__func__.__code__.co_firstlineno
                else:
                    values += isinstance(part, Tensor), part.func if isinstance(part, partial) else part
        return values


class _Reads:
    """Stands for a method's `self`, and notes the attributes that the method reads."""

    def __init__(self, holder: object, found: dict[str, object]) -> None:
        vars(self).update(_holder=holder, _found=found)

    def __getattr__(self, name: str) -> Any:
        return self._found.setdefault(name, getattr(self._holder, name))


def _obstacle(value: object) -> str | None:
    """Say why an activation that reads this value cannot be fused."""
    if isinstance(value, Tensor):
        return "the activation may be learned"
    if not isinstance(value, nn.Module):
        stock = callable(value) and origin(value).startswith(_LIBRARIES)
        return None if stock or isinstance(value, _CONSTANTS) else "the activation has code of its own"
    if [*value.parameters(), *value.buffers()]:
        return "the activation may be learned"
    if is_hooked(value):
        return "the activation has hooks"
    return UNKNOWN if [*value.children()] else _obstacle(value.forward)


def examine(
    holder: object, name: str, width: int, gated: bool, around: Callable[..., Function] = partial
) -> Fused | str:
    """Recognise `around(holder.name)` in training and in evaluation, or say why it cannot be fused."""
    function = getattr(holder, name)
    found = {name: function}
    if reason := _obstacle(function):
        return reason
    if isinstance(function, MethodType):
        function = partial(function.__func__, _Reads(holder, found))
    activations = set()
    for training in True, False:
        with in_mode(holder, training) if isinstance(holder, nn.Module) else contextlib.nullcontext():
            activations.add(recognise(around(function), width, gated))
    if reason := next(filter(None, map(_obstacle, found.values())), None):
        return reason
    if len(activations) > 1:
        return "the activation differs in training"
    return Fused(activation, holder, found) if (activation := activations.pop()) else UNKNOWN


@isolated()
def recognise(function: Function, width: int, gated: bool) -> Activation | None:
    """Find the Activation that has the function's values and gradient on rows of `width` columns."""
    rows = max(2, 1024 // width)
    h = torch.stack([sample(rows, width) * magnitude for magnitude in _MAGNITUDES])

    def on_rows(h: Tensor) -> Tensor:
        return function(h.flatten(0, 1)).unflatten(0, h.shape[:2])

    try:
        generator = torch.get_rng_state()
        inferred, (want, gradient) = on_rows(h.clone()), response(on_rows, h)
        if not (agree(inferred, want) and torch.equal(torch.get_rng_state(), generator)):
            return None
        alike = (each for each in _candidates(function, width, gated) if agree(each(h), want))
        return next((each for each in alike if agree(response(each, h)[1], gradient, 1e-4)), None)
    except Exception:  # the function needs tensors of its own, or a GPU
        return None


def _candidates(function: Function, width: int, gated: bool) -> Iterator[Activation]:
    """Yield the activations with the constants that `function` would have if it were one."""
    for interleaved in (False, True) if gated else (False,):

        def at(g: float, up: float, interleaved: bool = interleaved) -> float:
            pair = torch.tensor([[g, up]], dtype=torch.float32, device="cpu")
            h = pair.repeat(1, width // 2) if interleaved else pair.repeat_interleave(width // 2, 1)
            return function(h if gated else pair[:, :1].repeat(1, width))[0, 0].item()

        value = (at(_SMALL, _SMALL) - at(_SMALL, 0)) / _SMALL if gated else at(_SMALL, 0)
        if not 0 < value < math.inf:
            continue
        offset = _rounded(at(_SMALL, 0) / value) if gated else 0.0
        reach = _rounded(at(_SMALL, _HUGE) / value - offset) if gated else _HUGE
        limit = reach if 0 < reach < _HUGE / 2 else None
        for name in FUNCTIONS:
            yield Activation(name, gated, limit, 1.0, offset, interleaved)
        if value < _SMALL:
            alpha = _rounded(math.log(value / (_SMALL - value)) / _SMALL)
            yield Activation("silu", gated, limit, alpha, offset, interleaved)


def _rounded(estimate: float) -> float:
    return float(f"{estimate:.5g}")
