"""Opens the pickles of earlier releases. No other file knows their names or their state."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# From a module that pickles name to the one that now has its contents, both under `moe_gg`.
_MOVED = {
    "integrations.adapters": "integrations.swap.families",
    "integrations.running": "integrations.swap.forward",
    "integrations.lending": "integrations.swap.peft",
    "integrations.swapping.bypass": "integrations.swap.bypass",
    "layers.expert_parallel": "layers.parallel.expert_parallel",
    "layers.router": "layers.router.module",
    "layers.tally": "layers.router.statistics",
    "layers.training.loans": "layers.peft",
}


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"moe_gg.{module}"), name)


for _old, _new in _MOVED.items():
    vars(sys.modules.setdefault(f"moe_gg.{_old}", ModuleType(_old)))["__getattr__"] = partial(_find, _new)
