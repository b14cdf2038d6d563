"""A model's layers as two CUDA graphs, forward and backward, for steps whose pace the host would set.

Nothing that a caller gets lies in a graph's memory: outputs and gradients are copies.
"""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.integrations.replay.steering import tensors_in
from moe_gg.integrations.step.nests import map_tensors
from moe_gg.integrations.step.padding import rounded_up
from moe_gg.integrations.step.snapshot import Snapshot
from moe_gg.layers.modules import attributes
from moe_gg.layers.router.swapped import current

Inputs = dict[str, Tensor]
_DUE = 3  # steps that had no graph of about their length, after which more are expected
_STRETCH = 1.25  # a graph is of about a row's length up to this ratio
_SPACING = 1.15  # the ratio between neighbouring graphs' lengths, where rows vary
_REACH = 2  # those graphs reach from this many times the mean length down to as small a part of it
_MOST_GRAPHS = 32


class _Turn:
    """One replayed forward pass. Its activations lie in the graphs' shared memory until its backward."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: "Graph", graphs: "Graphs", *tensors: Tensor) -> tuple[Tensor, ...]:
        """Tie the outputs of a graph that has been launched to its inputs and parameters."""
        ctx.graph, ctx.turn = graph, _Turn()
        graphs.turn = weakref.ref(ctx.turn)
        outputs = tuple(t.clone() for t in tensors_in(graph.output))
        ctx.mark_non_differentiable(*(t for t, d in zip(outputs, graph.d_outputs, strict=True) if d is None))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.turn is None:
            raise RuntimeError(
                "a step in CUDA graphs has one backward pass. For more, compile with cuda_graphs=False"
            )
        for static, given in zip(ctx.graph.d_outputs, d_outputs, strict=True):
            if static is not None:
                static.copy_(given)
        ctx.graph.backward.replay()
        gradients, ctx.turn, ctx.graph = ctx.graph.gradients, None, None
        return None, None, *(None if each is None else each.clone() for each in gradients)


@contextlib.contextmanager
def _fresh_leaves(snapshot: Snapshot) -> Iterator[list[Tensor]]:
    """Give the model new Parameters on the same memory. The old autograd nodes belong to another stream."""
    fresh: dict[int, Tensor] = {id(p): nn.Parameter(p.detach()) for p in snapshot.trainable()}
    before = [(table, dict(table)) for table in snapshot.tensor_tables]
    try:
        for table, held in before:
            table.update({name: fresh.get(id(t), t) for name, t in held.items()})
        yield [*fresh.values()]
    finally:
        for table, held in before:
            table.update(held)


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graph:
    """Both passes of `run` at one shape."""

    def __init__(self, run: Callable[[Inputs], object], inputs: Inputs, snapshot: Snapshot) -> None:
        self.run, self.snapshot = run, snapshot
        self.inputs = {name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in inputs.items()}

    def rehearse(self) -> None:
        """Run both passes to no effect. They may compile or tune a kernel, which a capture must not."""
        with (
            self._leaves(lambda *_: None) as inputs,
            torch.random.fork_rng([torch.cuda.current_device()]),
            attributes(current, counted=False),
        ):
            outputs = [*tensors_in(self.run(inputs))]
            self.d_outputs = [torch.zeros_like(t) if t.requires_grad else None for t in outputs]
            self._backward(outputs)

    def capture(self, pool: Any, shared: dict[int, Tensor]) -> None:
        """The first graph leaves its gradients in `shared`, where they were made. Later ones copy to them."""
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.gradients: list[Tensor | None] = [None] * (len(self.inputs) + len(self.snapshot.trainable()))
        self.counts = [tally.bins for tally in self.snapshot.tallies if tally.bins is not None]

        def keep(index: int, gradient: Tensor) -> None:
            parameter = index - len(self.inputs)
            place = gradient if parameter < 0 else shared.setdefault(parameter, gradient)
            self.gradients[index] = place if place is gradient else place.copy_(gradient)

        capturing = partial(torch.cuda.graph, pool=pool, capture_error_mode="thread_local")
        with self._leaves(keep) as inputs:
            with capturing(self.forward):
                self.counts_before = torch.cat(self.counts) if self.counts else None
                output = self.run(inputs)
            with capturing(self.backward):
                self._backward([*tensors_in(output)])
        self.output = map_tensors(Tensor.detach, output)
        del self.run  # which holds a batch

    def uncount(self) -> None:
        """Take the forward pass that has just been replayed out of the experts' load."""
        if self.counts_before is not None:
            for bins, before in zip(
                self.counts, self.counts_before.split([*map(len, self.counts)]), strict=True
            ):
                bins.copy_(before)

    @contextlib.contextmanager
    def _leaves(self, take: Callable[[int, Tensor], None]) -> Iterator[Inputs]:
        """Yield the inputs. Each gradient, of theirs or of a parameter, goes to `take` once it is whole."""

        def move(index: int, leaf: Any) -> None:
            take(index, leaf.grad)
            leaf.grad = None

        inputs = {name: t.detach().requires_grad_(t.requires_grad) for name, t in self.inputs.items()}
        with _fresh_leaves(self.snapshot) as parameters:
            for index, leaf in enumerate([*inputs.values(), *parameters]):
                if leaf.requires_grad:
                    leaf.register_post_accumulate_grad_hook(partial(move, index))
            yield inputs

    def _backward(self, outputs: list[Tensor]) -> None:
        pairs = [(t, d) for t, d in zip(outputs, self.d_outputs, strict=True) if d is not None]
        with torch.autocast("cuda", enabled=False):
            torch.autograd.backward([t for t, _ in pairs], [d for _, d in pairs])


def device_obstacle(device: torch.device) -> str | None:
    """Say why no graph can be captured or replayed on the device now."""
    if device.type != "cuda" or device.index != torch.cuda.current_device():
        return "the model is not on the current CUDA device"
    return "the step is inside a graph of yours" if torch.cuda.is_current_stream_capturing() else None


def lengths_for(rows: list[int]) -> set[int]:
    """Return the lengths of graphs for rows like these. If they vary, so will the later ones, and further."""
    if max(rows) <= _SPACING * min(rows):
        return {max(rows)}
    mean = sum(rows) / len(rows)
    longest, shortest = max(_REACH * mean, *rows), min(mean / _REACH, *rows)
    spaced = (longest / _SPACING**index for index in range(_MOST_GRAPHS // 2))
    return {rounded_up(round(length)) for length in spaced if length >= shortest}


class Graphs:
    """One model's graphs, by shape. They share one pool of memory, since only one step runs at a time."""

    def __init__(self) -> None:
        self.patience = 1
        self.turn: Callable[[], _Turn | None] = lambda: None
        self.clear()

    def clear(self) -> None:
        """Drop every graph. Each time that wastes a capture, the next must wait twice as long."""
        self.patience *= 2 if getattr(self, "by_key", None) else 1
        self.by_key: dict[tuple[Hashable, int], Graph] = {}  # by kind of batch, and length
        self.gradients: dict[int, Tensor] = {}  # by the parameter's index
        self.missed: dict[Hashable, list[int]] = defaultdict(list)  # by kind, rows that had no close graph
        self.last: Graph | None = None  # the one that was replayed last
        self.reserved = self.tokens = 0

    @property
    def busy(self) -> bool:
        """Whether a forward pass still awaits its backward."""
        return self.turn() is not None

    def serving(self, kind: Hashable, length: int) -> int | None:
        """Return the length of the shortest graph that has room for the row."""
        return min((n for each, n in self.by_key if each == kind and n >= length), default=None)

    def due(self, kind: Hashable, length: int) -> set[int]:
        """Note a step, and return the lengths that should be captured now, which are mostly none."""
        if len(self.by_key) >= _MOST_GRAPHS or (self.serving(kind, length) or torch.inf) <= _STRETCH * length:
            return set()
        self.missed[kind].append(length)
        return lengths_for(self.missed.pop(kind)) if len(self.missed[kind]) >= _DUE * self.patience else set()

    def capture(
        self, kind: Hashable, lengths: set[int], make: Callable[[int], Graph], fits_beside: bool
    ) -> None:
        """Capture the lengths, longest first: a pool's blocks serve smaller shapes, and never larger ones.

        fits_beside: whether a rehearsal has room beside the present graphs.
        """
        present = {n for each, n in self.by_key if each == kind}
        if max(lengths) > self.tokens or not fits_beside:
            self.clear()
            self.pool, lengths, present = torch.cuda.graph_pool_handle(), lengths | present, set()
        graphs = {length: make(length) for length in sorted(lengths - present, reverse=True)}
        torch.cuda.empty_cache()
        for graph in graphs.values():
            graph.rehearse()
        if not present:  # a wait for the device would spoil the process in the middle of a capture
            with _without_waiting():
                graphs[min(graphs)].rehearse()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for length, graph in graphs.items():
            graph.capture(self.pool, self.gradients)
            self.by_key[kind, length], self.tokens = graph, max(self.tokens, length)
        self.reserved += max(torch.cuda.memory_reserved() - before, 0)

    def replay(self, kind: Hashable, length: int, snapshot: Snapshot, inputs: Inputs) -> object:
        graph = self.last = self.by_key[kind, length]
        with torch.no_grad():
            for name, static in graph.inputs.items():
                static.copy_(inputs[name])
        graph.forward.replay()
        outputs = _Replay.apply(graph, self, *inputs.values(), *snapshot.trainable())
        copies = dict(zip(tensors_in(graph.output), outputs, strict=True))
        return map_tensors(copies.__getitem__, graph.output)
