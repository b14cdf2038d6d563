"""Choose the layers to checkpoint, from what a layer of each kind was last seen to keep for backward."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

_USABLE = 0.9  # of the memory that the process may have. The rest is for the allocator's gaps
_WORKING = 3  # a layer's recomputation and backward need this many times what it keeps


def allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def free_bytes(device: torch.device) -> float:
    """Return the room that other processes and `set_per_process_memory_fraction` leave to this one."""
    if device.type != "cuda":
        return torch.inf
    free, total = torch.cuda.mem_get_info(device)
    limit = min(
        free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
    )
    return _USABLE * limit - allocated_bytes(device)


class Plan:
    """Decides as one forward pass goes: a layer keeps its activations once all that remain can keep theirs.

    So the last layers keep them, and backward has freed those before it recomputes the others. A kind of
    layer that has never been measured keeps them once, which takes less than its recomputation would.
    """

    def __init__(
        self,
        costs: dict[Hashable, float],
        kinds: Sequence[Hashable],
        tokens: int,
        room: Callable[[int], bool],
    ) -> None:
        """The plan updates `costs`, the bytes a token by kind. `room` says whether so many bytes fit."""
        self.costs, self.kinds, self.tokens, self.room = costs, kinds, tokens, room
        self.measured: set[Hashable] = set()
        self.rest_fits = False

    def checkpoints(self, index: int) -> bool:
        if self.rest_fits or self.kinds[index] not in self.costs or index == len(self.kinds) - 1:
            return False
        largest = max(self.costs.get(kind, 0) for kind in self.kinds)
        kept = sum(self.costs.get(kind, largest) for kind in self.kinds[index:])
        self.rest_fits = self.room(int((kept + _WORKING * largest) * self.tokens))
        return not self.rest_fits

    @contextlib.contextmanager
    def measuring(self, index: int, device: torch.device) -> Iterator[None]:
        """Wraps a layer that keeps its activations. The first of each kind is measured."""
        if (kind := self.kinds[index]) in self.measured and kind in self.costs:
            yield
            return
        before = allocated_bytes(device)
        yield
        self.costs[kind] = max(allocated_bytes(device) - before, 0) / self.tokens
        self.measured.add(kind)
        self.rest_fits = False
