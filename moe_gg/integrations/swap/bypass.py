"""Stop a model whose swapped experts no longer run on moe_gg.

A new `forward` may wrap the old one, as parallelism's do, or bypass it, as Liger's and hub kernels' do.
Only running it tells which, so hooks on the experts and on their block check that a call came through.
"""

import functools
import inspect
import re
import threading
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
from torch import nn

from moe_gg.integrations.swap.sites import WRAPPERS, foreign_forward, has_our_forward, origin, patch
from moe_gg.runtime.torch_private import forward_hooks, never_compile_alone, untraced

_TRACED = "traced"

# A compiled graph does not report its calls, so forwards that were once traced through to us are believed.
_traced_routes: set[tuple[Any, ...]] = set()


class _Call(threading.local):
    reached: bool | str = False

    def __reduce__(self) -> tuple[type["_Call"], tuple[()]]:
        return _Call, ()


class Watch:
    """What one experts module, as `moe_gg_watch`, shares with the hooks. It refers to no module."""

    def __init__(self, name: str) -> None:
        self.name, self.active, self.call = name, True, _Call()

    def before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(_note, self, False)
        else:
            self.call.reached = False

    def reached(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(_note, self, _TRACED)
        else:
            self.call.reached = True

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(_verify, self, module)
        elif self.call.reached is not True:
            _verify(self, module)


# Beside a graph break a hook must run as Python: compiled on its own, it would be empty.
never_compile_alone(Watch.before)
never_compile_alone(Watch.after)


def watch(owner: nn.Module, name: str, callers: Iterable[nn.Module]) -> None:
    """From now on, a call of `owner` or of one of `callers` is expected to reach moe_gg."""
    if "moe_gg_watch" not in vars(owner):
        patch(owner, moe_gg_watch=Watch(name or type(owner).__name__))
    each: Watch = vars(owner)["moe_gg_watch"]
    for module in owner, *callers:
        if type(module).forward is not nn.Module.forward:
            # torch numbers hooks by process, so a later hook could take the number of an unpickled one.
            key: Any = f"moe_gg {next(n for n, inner in module.named_modules() if inner is owner)}"
            before, after = forward_hooks(module)
            before[key], after[key] = each.before, each.after


def unwatch(module: nn.Module) -> None:
    """Remove the module's hooks, and silence those that belong with them on the modules around it."""
    for hooks in forward_hooks(module):
        for key, hook in [*hooks.items()]:
            if isinstance(each := getattr(hook, "__self__", None), Watch):
                each.active = False
                del hooks[key]


def callers(model: nn.Module, found: str, owner: str) -> list[nn.Module]:
    """The modules from the block that holds `found` down to `owner`, by their names in `model`."""
    block, path = found.split("."), owner.split(".")
    while block and block[-1] in WRAPPERS:
        block.pop()
    depths = range(max(len(block) - 1, 0), len(path))
    return [model.get_submodule(".".join(path[:depth])) for depth in depths if path[depth] not in WRAPPERS]


def _note(watch: Watch, reached: bool | str) -> None:
    watch.call.reached = reached


@torch.compiler.disable
def _verify(watch: Watch, module: nn.Module) -> None:
    if not watch.active:
        return
    path = next((name for name, m in module.named_modules() if vars(m).get("moe_gg_watch") is watch), None)
    if path is None:
        raise _taken(watch, "another module has been put in its place")
    parts = path.split(".") if path else []
    route = [module.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    codes = tuple(getattr(each.forward, "__code__", type(each)) for each in route)
    if watch.call.reached == _TRACED:
        _traced_routes.add(codes)
    if watch.call.reached or codes in _traced_routes:
        return
    for each, child in zip(route, [*parts, None], strict=True):
        if child not in WRAPPERS and not _cannot_bypass(each, child):
            culprit = origin(foreign_forward(each) or type(each).forward)
            raise _taken(watch, f"the forward of {type(each).__name__}, from {culprit}, bypasses it")


def _taken(watch: Watch, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{watch.name} was given to moe_gg but did not run on it: {cause}. Give Liger swiglu=False, load "
        "with use_kernels=False, or leave these experts to the other code with moe_gg.unswap or swap's skip="
    )


def _cannot_bypass(module: nn.Module, child: str | None) -> bool:
    """Whether its forward can only have had no work for the experts, or have run them compiled."""
    if has_our_forward(module):
        return True
    replaced = foreign_forward(module)
    if replaced is not None and not origin(replaced).startswith("transformers.distributed."):
        return False
    forward = type(module).forward
    if child is None:
        return origin(forward) == "transformers.integrations.moe"
    return hasattr(forward, "__code__") and _only_calls(forward.__code__, child)


@functools.cache
def _only_calls(code: CodeType, child: str) -> bool:
    """Whether the code calls that attribute, and neither looks inside it nor hands it on."""
    try:
        return set(re.findall(rf"\.{re.escape(child)}\b(.?)", inspect.getsource(code))) == {"("}
    except OSError:
        return False
