"""Stop a model whose swapped experts no longer run on moe_gg.

A new `forward` may wrap the old one, as parallelism's do, or bypass it, as Liger's and hub kernels' do. Only
running it tells which. So a hook on the block looks at the forwards that lead to the experts, and if one of
them is new, a second hook checks that the call came through. A usual call has no side effect to trace.
"""

import torch
from torch import nn

from moe_gg.layers.modules import (
    foreign_forward,
    has_our_forward,
    origin,
    outer_path,
    remove_hooks,
    unwrapped,
)
from moe_gg.runtime.torch_private import forward_hooks

_STOCK = ("transformers.", "moe_gg.")


class Guard:
    """Watches the way from a block to one experts module. It refers to no module."""

    def __init__(self, block: nn.Module, path: list[str], name: str) -> None:
        self.path, self.name, self.active, self.waiting = path, name, True, False
        route = self.route(block)
        self.origins = [] if any(map(foreign_forward, route)) else [origin(each.forward) for each in route]
        # A block of the user's own might read the weights itself. Its first call shows that.
        self.proven = all(origin(type(each).forward).startswith(_STOCK) for each in route[:-1])

    def route(self, block: nn.Module) -> list[nn.Module]:
        route = [block]
        for name in self.path:
            route.append(unwrapped(getattr(route[-1], name)))
        return route

    def before(self, block: nn.Module, args: object) -> None:
        if self.active:
            route = self.route(block)
            if "moe_gg" not in vars(route[-1]):
                raise self.error("another module has been put in its place")
            trusted = self.proven or torch.compiler.is_compiling()
            if not trusted or [origin(each.forward) for each in route] != self.origins:
                self.waiting = True

    def reached(self) -> None:
        self.waiting, self.proven = False, True

    def after(self, block: nn.Module, args: tuple[object, ...], output: object) -> None:
        if not self.waiting:
            return
        self.waiting = False
        idle = any(output is each for each in args)  # the block had no work for its experts
        for depth, module in enumerate(self.route(block)):
            ours = has_our_forward(module)
            culprit = origin(foreign_forward(module) or type(module).forward)
            known = (self.proven or idle) and self.origins[depth : depth + 1] == [culprit]
            if not (ours or known or culprit.startswith(_STOCK)):
                raise self.error(f"the forward of {type(module).__name__}, from {culprit}, bypasses it")

    def error(self, cause: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name} was given to moe_gg but did not run on it: {cause}. Give Liger swiglu=False, load "
            "with use_kernels=False, or hand these experts over with moe_gg.unswap or swap's skip="
        )


def guard(model: nn.Module, owner: str, levels: int = 1) -> Guard:
    """Guard the experts that have the name `owner`, from the module that lies so many levels above them."""
    where, path = outer_path(owner), list[str]()
    for _ in range(levels):
        parent, _, name = where.rpartition(".")
        if where and type(model.get_submodule(parent)).forward is not nn.Module.forward:
            where, path = outer_path(parent), [name, *path]
    block = unwrapped(model.get_submodule(where))
    made = Guard(block, path, owner or type(model).__name__)
    # torch numbers hooks by process, so a later hook could take the number of an unpickled one.
    before, after = forward_hooks(block)
    key = ".".join(["moe_gg", *path])
    before[key], after[key] = made.before, made.after
    return made


def unguard(model: nn.Module) -> None:
    """Remove the guards inside the model, and silence those that watch its experts from outside."""
    for module in model.modules():
        if (state := vars(module).get("moe_gg")) and state.guard:
            state.guard.active = False
        remove_hooks(module, Guard)
