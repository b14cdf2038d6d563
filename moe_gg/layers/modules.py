"""Look inside other libraries' wrappers, and replace a module's methods in a way that can be undone."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from moe_gg.runtime.torch_private import WRAPPED, forward_hooks

# What peft, checkpointing, FSDP1 and `torch.compile` call the module inside their wrappers.
WRAPPERS = ("base_layer", "original_module", *WRAPPED)
Listener = Callable[[nn.Module, str, nn.Module], object]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")  # transformers is never imported to ask


def unwrapped(module: nn.Module) -> nn.Module:
    while True:
        for name, child in module.named_children():
            if name in WRAPPERS:
                module = child
                break
        else:
            return module


def outer_path(name: str, wrappers: Sequence[str] = WRAPPERS) -> str:
    """Return the name of the outermost wrapper around the module that has this name."""
    path = name.split(".")
    while path and path[-1] in wrappers:
        path.pop()
    return ".".join(path)


def options_of(module: nn.Module) -> Any:
    """Return what holds `recipe`, `weight_casts` and such: a swapped module's state, or else the module."""
    return vars(module).get("moe_gg", module)


@contextlib.contextmanager
def attributes(holder: object, **values: object) -> Iterator[None]:
    """Set these attributes for the length of the block, whatever is assigned inside it."""
    own = vars(holder)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def origin(function: object) -> str:
    """Name the Python module in which a callable was written, whatever `functools.wraps` says."""
    while isinstance(function, partial):
        function = function.func
    function = function.__func__ if isinstance(function, MethodType) else function
    return _written_in(function) if isinstance(function, FunctionType) else type(function).__module__


@torch.compiler.assume_constant_result
def _written_in(function: FunctionType) -> str:
    return function.__globals__["__name__"]


class Method:
    """A function bound to a module. It makes no cycle, in which weights would wait for the collector.

    A module holds its bound `call`: Dynamo would compile each layer anew for any other kind of callable.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module | None) -> None:
        self.function, self.module = function, weakref.ref(module)

    def call(self, *args: object, **kwargs: object) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[type["Method"], tuple[object, ...]]:
        return Method, (self.function, self.module())


def _is_ours(value: object) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, Method)


def _forward_slot(module: nn.Module) -> str:
    """accelerate's hooks take the place of `forward`, and call `_old_forward`."""
    hooked = "_old_forward" in vars(module) and origin(module.forward).startswith("accelerate.")
    return "_old_forward" if hooked else "forward"


def has_our_forward(module: nn.Module) -> bool:
    return _is_ours(vars(module).get(_forward_slot(module)))


def foreign_forward(module: nn.Module) -> Callable[..., object] | None:
    """Return what another library has put in place of the class's forward, if anything."""
    forward = vars(module).get(_forward_slot(module))
    own = _is_ours(forward) or getattr(forward, "__func__", None) is type(module).forward
    return None if own else forward


def patch(module: nn.Module, **methods: Callable[..., object]) -> None:
    """Give this one module other methods. They survive deepcopy and pickling."""
    for name, function in methods.items():
        vars(module)[_forward_slot(module) if name == "forward" else name] = Method(function, module).call


def remove_hooks(module: nn.Module, kind: type) -> None:
    """Remove the module's forward hooks that are methods of that class."""
    for hooks in forward_hooks(module):
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), kind)]:
            del hooks[key]


def wrap(owner: object, **functions: Callable[..., object]) -> None:
    """Put each function around a class's or a module's own, which becomes its first argument."""
    for name, ours in functions.items():
        setattr(owner, name, _around(ours, getattr(owner, name)))


def _around(ours: Callable[..., object], stock: Callable[..., object]) -> Callable[..., object]:
    return wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


def unpatch(module: nn.Module) -> None:
    own = vars(module)
    for name in [name for name, value in own.items() if _is_ours(value)]:
        del own[name]
        if name == "_old_forward":
            own[name] = MethodType(type(module).forward, module)


_listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    """Call `listener(parent, name, child)` whenever any module gets a child, as a wrapper does when built."""
    if not _listeners:
        register_module_module_registration_hook(_tell_listeners)
    if listener not in _listeners:
        _listeners.append(listener)


def _tell_listeners(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None:
        for listener in _listeners:
            listener(parent, name, child)
