"""Choose the layers to checkpoint, from what a layer of each kind was last seen to keep for backward."""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

_USABLE = 0.95  # of the memory that the process may have. The rest is for the allocator's gaps
_WORKING = 3  # a layer's recomputation and backward need this many times what it keeps


class Recompute(enum.IntEnum):
    """What a layer computes again in backward. Each level keeps less than the last, and takes longer."""

    NOTHING = 0
    POINTWISE = 1  # norms, rotations and casts
    GEMMS = 2  # all but attention, whose time grows with the square of the length
    EVERYTHING = 3


_SHARES = 1, 0.6, 0.15, 0  # of a layer's activations, guessed for each level until it has been measured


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
    """Decides as one forward pass goes: a layer takes the cheapest level at which all that remain would fit.

    So the last layers keep the most, and backward has freed that before it recomputes the others. A kind of
    layer that has never been measured keeps everything once, which takes less than its recomputation would.
    """

    def __init__(
        self,
        costs: dict[Hashable, float],
        kinds: Sequence[Hashable],
        tokens: int,
        levels: Sequence[Recompute],
        room: Callable[[float, float], bool],
    ) -> None:
        """The plan updates `costs`, the bytes a token by kind and level.

        `room` says whether so many kept bytes fit, with so many for one layer's backward.
        """
        self.costs, self.kinds, self.tokens, self.room = costs, kinds, tokens, room
        self.measured: set[Hashable] = set()
        self.levels = levels
        self.lowest, self.now = 0, len(levels) - 1  # places in `levels`

    def level(self, index: int) -> Recompute:
        if (self.kinds[index], Recompute.NOTHING) not in self.costs or index == len(self.kinds) - 1:
            return Recompute.NOTHING
        cheaper = range(self.lowest, self.now)
        self.now = next((place for place in cheaper if self._fits(index, self.levels[place])), self.now)
        self.lowest = max(self.lowest, self.now - 1)  # each level is compiled, so a pass takes only two
        return self.levels[self.now]

    def _fits(self, index: int, level: Recompute) -> bool:
        largest = max(self.costs.get((kind, Recompute.NOTHING), 0) for kind in set(self.kinds))
        kept = sum(self.costs.get((kind, level), _SHARES[level] * largest) for kind in self.kinds[index:])
        return self.room(kept * self.tokens, _WORKING * largest * self.tokens)

    @contextlib.contextmanager
    def measuring(self, index: int, level: Recompute, device: torch.device) -> Iterator[None]:
        """Wraps a layer. The first of each kind is measured at each level."""
        if (key := (self.kinds[index], level)) in self.measured and key in self.costs:
            yield
            return
        before, guessed = allocated_bytes(device), key not in self.costs
        yield
        self.costs[key] = max(allocated_bytes(device) - before, 0) / self.tokens
        self.measured.add(key)
        if guessed:
            self.now = len(self.levels) - 1
