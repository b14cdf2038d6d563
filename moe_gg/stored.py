"""Opens the pickles of earlier releases. No other file knows their names or their state.

A pickle names a class by its module, so each module that has moved gets a stand-in that finds its names. The
first such name also wraps `nn.Module.__setstate__`, which then brings each module up to date as it is opened.
"""

import functools
import importlib
import sys
import weakref
from types import ModuleType
from typing import Any

from torch import nn

from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.install import connect, install
from moe_gg.integrations.swap.state import Swapped, state_of
from moe_gg.layers.modules import remove_hooks
from moe_gg.layers.parallel.expert_parallel import Replicas
from moe_gg.layers.router.statistics import Tally

# From a module that pickles name to the one that has its classes now. None stands for patches, made anew.
_MOVED = {
    "layers.expert_parallel": "layers.parallel.expert_parallel",
    "layers.router": "layers.router.module",
    "layers.tally": "stored",
    "layers.training.replicas": "layers.parallel.expert_parallel",
    "layers.training.loans": None,
    "integrations.adapters": None,
    "integrations.lending": None,
    "integrations.running": None,
    "integrations.swapping.bypass": None,
}
_opened: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules that had patches


class _Patch:
    """Stands for any class or function with which a release patched a model, and keeps its attributes."""

    def __init__(self, *_: object) -> None:
        pass

    def before(self) -> None:
        """The name of a hook, as `after` is."""

    after = before


class _EarlierTally(Tally):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release did not note whether the auxiliary losses' scale had been set."""
        self.__class__ = Tally  # type: ignore[assignment]
        self.__setstate__({"scaled": bool(state["aux_scale"] != 1)} | state)


def find(module: str | None, name: str) -> object:
    """Return what a pickle means by a name in one of the modules that have moved."""
    if name.startswith("__") or (module is None and name[0].islower() and name != "lend"):
        raise AttributeError(name)
    _upgrade_from_now_on()
    if module == "stored":
        return _EarlierTally
    if module == "layers.router.module" and name != "Router":
        module = "layers.router.config"
    return _Patch if module is None else getattr(importlib.import_module(f"moe_gg.{module}"), name)


@functools.cache
def _upgrade_from_now_on() -> None:
    stock = nn.Module.__setstate__

    def set_state(module: nn.Module, state: dict[str, object]) -> None:
        stock(module, state)
        _upgrade(module)

    nn.Module.__setstate__ = set_state  # type: ignore[method-assign, assignment]


def _upgrade(module: nn.Module) -> None:
    """Take the earlier patches off, and swap again. A module's children have been opened before it."""
    own = vars(module)
    options, formats = own.get("moe_gg_options"), own.pop("moe_gg_formats", None)
    replaced = own.pop("_moe_gg_replaced", {})
    if "recipe" in replaced:  # the experts of a `moe_gg.MoE`
        own["moe_gg_before_swap"] = {name: replaced.pop(name)[0] for name in ("recipe", "backend")}
    for name, before in replaced.items():
        if name == "forward" and "_old_forward" in own:
            own["_old_forward"] = type(module).forward.__get__(module)
        else:
            own.pop(name, None)
            own.update(zip([name], before, strict=False))  # `before` is empty if it had no value
    if own.pop("moe_gg_loans", None) or own.pop("_activate_lora", None) or options:
        _opened.add(module)
    remove_hooks(module, _Patch)
    if type(module).__name__ == "_ShardedExperts":
        own.setdefault("replicas", Replicas([], None))
    if options:
        own.pop("moe_gg_options", None)
        by_name = replaced.keys().isdisjoint(("config", "forward"))
        own["moe_gg"] = Swapped("", options.recipe, options.backend, formats=formats, by_name=by_name)
    if any(each in _opened for each in module.modules()):
        waiting = [state for state in map(state_of, module.modules()) if state and not state.family]
        if waiting and (site := find_site(module)) and (state := state_of(site.owner)):
            install(site, state.recipe, state.backend, state.by_name)
        connect(module)


for _earlier, _now in _MOVED.items():
    _module = sys.modules.setdefault(f"moe_gg.{_earlier}", ModuleType(f"moe_gg.{_earlier}"))
    vars(_module)["__getattr__"] = functools.partial(find, _now)
