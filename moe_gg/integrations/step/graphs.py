"""A model's layers as two CUDA graphs, forward and backward, for steps whose pace the host would set.

Nothing that a caller gets lies in a graph's memory: outputs and gradients are copies.
"""

import contextlib
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.integrations.step.nests import map_tensors, tensors_in
from moe_gg.integrations.step.snapshot import Snapshot

Inputs = dict[str, Tensor]
_DUE = 3  # steps that a graph would have served, after which more are expected
_OWN = 16  # steps of one length in a longer graph, after which that length gets its own
_STRETCH = 1.25  # filler may make a row this many times as long, so that it fits a graph
_MOST_GRAPHS = 32


class _Turn:
    """One replayed forward pass. Its activations lie in the graphs' shared memory until its backward."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: "Graph", graphs: "Graphs", *tensors: Tensor) -> tuple[Tensor, ...]:
        for static, given in zip(graph.inputs.values(), tensors, strict=False):
            static.detach().copy_(given)
        graph.forward.replay()
        ctx.graph, ctx.graphs, ctx.turn = graph, graphs, _Turn()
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
    """Both passes of `run` at one shape. All shapes share `buffers` for the parameters' gradients."""

    def __init__(
        self,
        run: Callable[[Inputs], object],
        inputs: Inputs,
        snapshot: Snapshot,
        buffers: list[Tensor],
        pool: Any,
    ) -> None:
        self.inputs = {name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in inputs.items()}
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        places = [*(torch.empty_like(t) for t in self.inputs.values()), *buffers]
        self.gradients: list[Tensor | None] = [None] * len(places)
        # A rehearsal finds a wait for the device, which would spoil the process in the middle of a capture.
        with _fresh_leaves(snapshot) as parameters, torch.random.fork_rng([torch.cuda.current_device()]):
            with _without_waiting():
                leaves = self._leaves(parameters, places)
                outputs = tensors_in(run(dict(zip(self.inputs, leaves, strict=False))))
                self.d_outputs = [torch.zeros_like(t) if t.requires_grad else None for t in outputs]
                self._backward(outputs)
        del outputs
        capturing = partial(torch.cuda.graph, pool=pool, capture_error_mode="thread_local")
        with _fresh_leaves(snapshot) as parameters:
            leaves = self._leaves(parameters, places)
            with capturing(self.forward):
                output = run(dict(zip(self.inputs, leaves, strict=False)))
            with capturing(self.backward):
                self._backward(tensors_in(output))
        self.output = map_tensors(Tensor.detach, output)

    def _leaves(self, parameters: list[Tensor], places: list[Tensor]) -> list[Tensor]:
        """Each gradient is moved to its place as soon as it is whole, so the graph need not hold it."""

        def move(index: int, leaf: Tensor) -> None:
            self.gradients[index], leaf.grad = places[index].copy_(leaf.grad), None  # type: ignore[arg-type]

        leaves = [*(t.detach().requires_grad_(t.requires_grad) for t in self.inputs.values()), *parameters]
        for index, leaf in enumerate(leaves):
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(partial(move, index))
        return leaves

    def _backward(self, outputs: list[Tensor]) -> None:
        pairs = [(t, d) for t, d in zip(outputs, self.d_outputs, strict=True) if d is not None]
        with torch.autocast("cuda", enabled=False):
            torch.autograd.backward([t for t, _ in pairs], [d for _, d in pairs])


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
        self.buffers: list[Tensor] = []
        self.missed: Counter[tuple[Hashable, int]] = Counter()  # the steps that had no graph
        self.stretched: Counter[tuple[Hashable, int]] = Counter()  # and those that had a longer one
        self.reserved = self.tokens = 0

    @property
    def busy(self) -> bool:
        """Whether a forward pass still awaits its backward."""
        return self.turn() is not None

    def choose(self, kind: Hashable, length: int, stretches: bool, fits: Callable[[int], bool]) -> int | None:
        """Return the length of the graph that a step should replay, which may be yet to capture, or None.

        A length is captured only after a step has run at it, since that may compile or tune a kernel.
        """
        key, stretch = (kind, length), _STRETCH if stretches else 1
        if key in self.by_key:
            return length
        room = len(self.by_key) < _MOST_GRAPHS
        if longer := [n for each, n in self.by_key if each == kind and length < n <= stretch * length]:
            self.stretched[key] += 1
            if not (room and self.stretched[key] >= _OWN * self.patience and fits(length)):
                return min(longer)
            if self.missed[key]:
                return length
        else:
            near = {n: count for (each, n), count in self.missed.items() if each == kind}
            near = {n: count for n, count in near.items() if length / stretch <= n <= stretch * length}
            due = sum(near.values()) + 1 >= _DUE * self.patience
            if room and due and length <= max(near) and fits(max(near)):
                return max(near)
        self.missed[key] += 1
        return None

    def capture(
        self, kind: Hashable, length: int, run: Callable[[Inputs], object], inputs: Inputs, snapshot: Snapshot
    ) -> None:
        if length > self.tokens:  # a pool's blocks serve smaller shapes, and never larger ones
            self.by_key, self.pool, self.reserved, self.tokens = {}, torch.cuda.graph_pool_handle(), 0, length
        self.buffers = self.buffers or [torch.empty_like(p) for p in snapshot.trainable()]
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self.by_key[kind, length] = Graph(run, inputs, snapshot, self.buffers, self.pool)
        self.reserved += max(torch.cuda.memory_reserved() - before, 0)

    def replay(self, kind: Hashable, length: int, inputs: Inputs, parameters: list[Tensor]) -> object:
        graph = self.by_key[kind, length]
        outputs = iter(_Replay.apply(graph, self, *inputs.values(), *parameters))
        return map_tensors(lambda _: next(outputs), graph.output)
