"""Notice that a model has changed since the last step. A CUDA graph would go on as if it had not."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from moe_gg.integrations.step.hooks import hook_origins
from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import foreign_forward, origin
from moe_gg.runtime.torch_private import is_under_fsdp, own_buffers, own_parameters

_KNOWN_HOOKS = ("transformers.", "peft.", "moe_gg.")


class _Same:
    """Equals only one tensor. To compare values would read memory, which FSDP may have freed."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self.tensor


def _copied(table: object) -> object:
    copied = copy.copy(table)
    if isinstance(copied, dict | list):
        for key, value in [*(copied.items() if isinstance(copied, dict) else enumerate(copied))]:
            if isinstance(value, Tensor):
                copied[key] = _Same(value)
    return copied


class Tables:
    """Copies of dicts, lists and sets, apart from those that hold the modules' parameters and buffers."""

    def __init__(self, tables: Sequence[object], modules: list[nn.Module]) -> None:
        of_tensors = {id(table) for each in modules for table in (own_parameters(each), own_buffers(each))}
        self.empty = [table for table in tables if not table]
        self.filled = [table for table in tables if table and id(table) not in of_tensors]
        self.copies = [*map(_copied, self.filled)]

    def hold(self) -> bool:
        try:
            return not any(self.empty) and self.copies == self.filled
        except RuntimeError:  # a tensor has taken the place of a number
            return False


class Snapshot:
    """The attributes of a model's modules, and where its tensors lie. It holds no parameter or buffer."""

    def __init__(self, model: nn.Module) -> None:
        modules = [*model.modules()]
        self.tensor_tables = [
            table for m in modules for table in (own_parameters(m), own_buffers(m)) if table
        ]
        self.places, self.trains = self._places(), bool(self.trainable())
        states = [state for state in map(state_of, modules) if state]
        tables: list[object] = [vars(each) for each in (*modules, *states, model.config)]
        tables += [v for each in modules for v in vars(each).values() if isinstance(v, dict | list | set)]
        self.tables = Tables(tables, modules)
        self.tallies = [state.tally for state in states if state.tally]

        self.obstacle: str | None = None  # to CUDA graphs
        foreign = [*hook_origins(modules[1:]), *map(origin, filter(None, map(foreign_forward, modules[1:])))]
        if source := next((each for each in foreign if not each.startswith(_KNOWN_HOOKS)), None):
            self.obstacle = f"a graph would skip a hook from {source}"
        elif any(map(is_under_fsdp, modules)):
            self.obstacle = "FSDP moves the weights between steps"
        elif any(state.weight_casts for state in states):
            self.obstacle = "a graph would not reuse the weights' casts"

    def _places(self) -> list[object]:
        tensors = (t for table in self.tensor_tables for t in table.values() if t is not None)
        return [(t.data_ptr(), t.numel(), t.dtype, t.requires_grad) for t in tensors]

    def in_place(self) -> bool:
        """Say whether the memory that a graph reads is still the model's: the quick part of `holds`."""
        return self._places() == self.places

    def holds(self) -> bool:
        return self.tables.hold() and self.in_place()

    def trainable(self) -> list[Tensor]:
        found = {
            id(t): t
            for table in self.tensor_tables
            for t in table.values()
            if t is not None and t.requires_grad
        }
        return [*found.values()]
