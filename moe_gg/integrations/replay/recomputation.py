"""Tie a replay to the autograd graph of the forward passes that it steered.

Activation checkpointing runs a layer again during backward, perhaps after the replay has ended, or next to
passes that routed freely. So the graph's nodes are marked with their replay, and a recomputation is steered
if the node that asked for it is marked. Two means mark them, and each covers the other's gap:

- A checkpoint unpacks its saved inputs just before it recomputes, so an unpack hook marks the running node.
  Other saved-tensor hooks, such as those that offload activations, hide ours.
- When the model returns, the nodes between its inputs and outputs are marked. This misses a checkpoint around
  the model.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from moe_gg.integrations.replay.blocks import Block
from moe_gg.integrations.replay.steering import Steer, attached
from moe_gg.runtime.torch_private import (
    in_backward,
    keeps_graph,
    running_node,
    saves_through_hooks,
    version_of,
)

_OWNER = "moe_gg_replay"  # the key of the mark in a node's metadata


class _Saved(threading.local):
    count = 0  # of the tensors that this thread has saved through any replay's hooks


_saved = _Saved()
_replays: "weakref.WeakSet[SteeredPasses]" = weakref.WeakSet()


class _Call:
    """A steered call of a block that backward may run again."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.nodes = 0  # how many of its own nodes backward has yet to pass
        self.marked = False  # whether every node that could ask for it is known to be marked


class _Graph:
    """Only the autograd graph holds this object, so its end means that nothing can be recomputed."""


class SteeredPasses:
    """Steers the forward passes inside `opened`, and their recomputations whenever those come."""

    def __init__(self, models: Sequence[nn.Module], blocks: Sequence[Block], steer: Steer) -> None:
        self._blocks, self._steer, self._mark = blocks, steer, object()
        self._indices = dict.fromkeys(models) | {block.module: i for i, block in enumerate(blocks)}
        self._is_open, self._opened_in_backward = False, in_backward()
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()  # held by their nodes, or by `_graphless`
        self._graphless: list[_Call] = []  # calls that left no nodes, as under a reentrant checkpoint
        self._at_entry: dict[nn.Module, tuple[int, list[_Call]]] = {}  # `_saved.count`, and calls since
        self._running: dict[int, bool] = {}  # by thread inside a marked node: whether its graph is retained
        self._late: contextlib.ExitStack | None = None  # the hooks, during a backward after the replay
        _replays.add(self)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        graph, saved, hidden = _Graph(), _saved.count, saves_through_hooks()
        self._graph = weakref.ref(graph)
        weakref.finalize(graph, self._detach).atexit = False
        with self._attach(exclusive=True) as undo:
            if not hidden:  # ours would replace the caller's
                undo.enter_context(saved_tensors_hooks(partial(self._pack, graph), self._unpack))
            undo.callback(setattr, self, "_is_open", False)
            self._is_open = True
            yield
        if (hidden or _saved.count == saved) and not all(call.marked for call in self._calls):
            self._follow_backward()  # no unpack hook of ours will announce a recomputation

    def _attach(self, exclusive: bool) -> contextlib.ExitStack:
        with contextlib.ExitStack() as undo:
            undo.enter_context(attached(self._blocks, self._steer, self._steers, exclusive))
            for module in self._indices:
                undo.enter_context(module.register_forward_pre_hook(self._before))
                undo.enter_context(module.register_forward_hook(self._after, with_kwargs=True))
            return undo.pop_all()

    def _detach(self) -> None:
        late, self._late = self._late, None
        if late is not None:
            late.close()

    def _follow_backward(self) -> None:
        """After the replay has ended, keep the hooks on the model only while a recomputation may come."""
        if not self._calls:
            self._detach()
        elif not self._is_open and self._late is None:
            self._late = self._attach(exclusive=False)

    def _steers(self, index: int) -> bool:
        if not in_backward():
            self._running.clear()  # a backward that failed never left its node
            return self._is_open
        owner, thread = _metadata(running_node()).get(_OWNER), threading.get_ident()
        if owner is self._mark or thread in self._running:  # a nested checkpoint's nodes have no mark
            return True
        if self._is_open and self._opened_in_backward:  # the replay is itself inside a checkpoint
            return True
        unclaimed = owner is None and not any(thread in each._running for each in list(_replays))
        if unclaimed and any(call.index == index and not call.marked for call in self._calls):
            raise RuntimeError(
                f"cannot tell whether this recomputation of {self._blocks[index].name} repeats a pass that "
                "replay_routing steered. Give replay_routing the module that contains the checkpoints"
            )
        return False

    def _pack(self, graph: _Graph, t: Tensor) -> tuple[Tensor, int, _Graph | None]:
        _saved.count += 1
        owner = None if in_backward() else graph  # the pass that backward recomputes may be another's
        return (t if t.grad_fn is None else t.detach()), version_of(t), owner

    def _unpack(self, packed: tuple[Tensor, int, _Graph | None]) -> Tensor:
        t, version, owner = packed
        if version_of(t) != version:  # torch leaves this check to the hooks
            raise RuntimeError(
                f"a tensor of shape {list(t.shape)} that is needed for gradient computation has been "
                "modified by an inplace operation"
            )
        if owner is not None and (node := running_node()) is not None:
            _metadata(node).setdefault(_OWNER, self._mark)
            self._follow_backward()
        return t

    def _before(self, module: nn.Module, _: object) -> None:
        self._at_entry[module] = _saved.count, []

    def _after(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        (saved, inner), index = self._at_entry.pop(module, (_saved.count, [])), self._indices[module]
        unhooked = _saved.count > saved  # so the module did not run inside a checkpoint
        checkpointed = not unhooked and (saves_through_hooks() or not torch.is_grad_enabled())
        if in_backward():
            if index is not None and torch.is_grad_enabled() and self._steers(index):
                self._finish_graphless(index, checkpointed)
        elif self._is_open and index is not None and checkpointed:
            self._calls.add(call := _Call(index))
            for _, calls in self._at_entry.values():
                calls.append(call)
            if not self._mark_nodes((args, kwargs), output, call):
                self._graphless.append(call)
        elif inner:
            outermost = self._mark_nodes((args, kwargs), output, None) and unhooked
            floats = any(t.is_floating_point() for t in _tensors((args, kwargs)))
            scoring = not (floats or torch.is_grad_enabled())  # no checkpoint is around such a pass
            for call in inner:
                call.marked |= outermost or scoring

    def _finish_graphless(self, index: int, checkpointed: bool) -> None:
        """Note a call's recomputation. If that was checkpointed in its turn, another is to come."""
        if calls := [call for call in reversed(self._graphless) if call.index == index]:
            call, thread = min(calls, key=lambda call: call.marked), threading.get_ident()
            call.marked |= not checkpointed or thread in self._running
            if not (checkpointed or keeps_graph() or self._running.get(thread)):
                self._graphless.remove(call)

    def _mark_nodes(self, inputs: object, output: object, call: _Call | None) -> bool:
        """Mark the nodes between a module's inputs and its output, and return whether there are any."""
        seen = {t.grad_fn for t in _tensors(inputs)}
        todo = [t.grad_fn for t in _tensors(output) if t.grad_fn is not None]
        found = not seen.issuperset(todo)
        while todo:
            node = todo.pop()
            if node not in seen and node.next_functions:  # a parameter's node serves every pass
                seen.add(node)
                if _OWNER not in _metadata(node):
                    _metadata(node)[_OWNER] = self._mark
                    node.register_prehook(self._enter_node)
                    node.register_hook(partial(self._leave_node, [call, self._graph()]))
                    if call is not None:
                        call.nodes += 1
                todo.extend(following for following, _ in node.next_functions if following is not None)
        return found

    def _enter_node(self, _: object) -> None:
        self._running[threading.get_ident()] = keeps_graph()
        self._follow_backward()

    def _leave_node(self, held: list[object], *_: object) -> None:
        self._running.pop(threading.get_ident(), None)
        if held and isinstance(held[0], _Call):
            held[0].nodes -= 1
            held[0].marked |= held[0].nodes <= 0
        if not keeps_graph():
            held.clear()
        if not self._calls:
            self._detach()


def _metadata(node: Any) -> dict[str, object]:
    return node.metadata  # torch's annotation takes this attribute for a method


def _tensors(value: object) -> Iterator[Tensor]:
    """Yield each tensor in a nest of sequences, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors([*value.values()])
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors(part)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
