"""Tie a replay to the autograd graph of the forward passes that it steered.

Activation checkpointing runs a layer again during backward, perhaps after the replay has ended, or next to
passes that routed freely. So a recomputation is steered only if the replay has marked the node that asks.

- Checkpoints inside the model: when the model returns, the nodes between its inputs and outputs are marked.
- A checkpoint around the model unpacks its inputs just before it recomputes, and our hook marks that node.
  If a second checkpoint or an offloading hook hides the inputs from our hook, the replay raises.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from moe_gg.integrations.replay.blocks import Block
from moe_gg.integrations.replay.steering import Steer, attached, tensors_in
from moe_gg.layers.modules import attributes, origin
from moe_gg.runtime.torch_private import in_backward, keeps_graph, running_node, saved_hooks, version_of

_UNFOLLOWED = (
    "replay_routing cannot tell which pass a recomputation repeats, if a checkpoint around the model is "
    "nested or offloaded. Give replay_routing the module that contains the checkpoints"
)
_replays: "weakref.WeakSet[SteeredPasses]" = weakref.WeakSet()


class _Token:
    """An object that only the autograd graph holds, so that a weak reference tells when backward is over."""


class SteeredPasses:
    """Steers the forward passes inside `opened`, and their recomputations whenever those come."""

    def __init__(self, models: Sequence[nn.Module], blocks: Sequence[Block], steer: Steer) -> None:
        self._blocks, self._steer = blocks, steer
        self._hooked = {*models, *(block.module for block in blocks)}
        self._is_open, self._is_late, self._opened_in_backward = False, False, in_backward()
        self._checkpointed = False  # whether any block may have run inside a checkpoint
        # Passes that may lie in a checkpoint whose nodes have no mark. A reentrant one leaves them no graph.
        self._doubtful, self._graphless = weakref.WeakSet[_Token](), 0
        self._outermost: dict[int, nn.Module] = {}  # the running module, by thread
        self._running: set[int] = set()  # the threads inside a marked node, and so in any nested checkpoint
        self._late = contextlib.ExitStack()  # holds the hooks for a backward pass after the replay
        _replays.add(self)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        graph, (pack, unpack) = _Token(), saved_hooks() or (_keep, _restore)
        self._graph = weakref.ref(graph)
        weakref.finalize(graph, self._late.close).atexit = False
        hooks = saved_tensors_hooks(partial(self._pack, pack, graph), partial(self._unpack, unpack))
        with self._attach(exclusive=True), hooks, attributes(self, _is_open=True, _graphless=0):
            yield
        if self._doubtful:
            self._follow_backward()

    def _attach(self, exclusive: bool) -> contextlib.ExitStack:
        with contextlib.ExitStack() as undo:
            undo.enter_context(attached(self._blocks, self._steer, self._steers, exclusive))
            for module in self._hooked:
                undo.enter_context(module.register_forward_pre_hook(self._before))
                undo.enter_context(
                    module.register_forward_hook(self._after, with_kwargs=True, always_call=True)
                )
            return undo.pop_all()

    def _follow_backward(self) -> None:
        """Hook the model again after the replay has ended, until its graph is gone."""
        if self._checkpointed and not (self._is_open or self._is_late):
            self._is_late = True
            self._late.enter_context(self._attach(exclusive=False))

    def _recomputes(self) -> bool:
        """A replay that is itself inside a checkpoint runs its own forward passes during backward."""
        return in_backward() and not (self._is_open and self._opened_in_backward)

    def _owner(self, replays: Iterable["SteeredPasses"]) -> "SteeredPasses | None":
        """Return the first of the replays that steers any of this replay's modules."""
        return next((each for each in replays if each._hooked & self._hooked), None)

    def _steers(self) -> bool:
        if not self._recomputes():
            if not in_backward():
                self._running.clear()  # a backward that failed never left its node
            self._checkpointed |= _is_hidden() or not torch.is_grad_enabled()
            return self._is_open
        running = [each for each in list(_replays) if get_ident() in each._running]
        owner = self._owner(_marks(running_node()) + running)
        if owner is None and (self._doubtful or self._graphless):
            raise RuntimeError(_UNFOLLOWED)
        return owner is self

    def _pack(
        self, pack: Callable[[Tensor], object], graph: _Token, t: Tensor
    ) -> tuple[object, _Token | None]:
        return pack(t), None if self._recomputes() else graph  # the recomputed pass may be another's

    def _unpack(self, unpack: Callable[..., Tensor], packed: tuple[object, _Token | None]) -> Tensor:
        if packed[1] is not None and (node := running_node()) is not None:
            _marks(node).append(self)
            self._follow_backward()
        return unpack(packed[0])

    def _before(self, module: nn.Module, _: object) -> None:
        self._outermost.setdefault(get_ident(), module)

    def _after(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if self._outermost.get(get_ident()) is not module:
            return
        del self._outermost[get_ident()]
        recomputes, hidden, inputs = self._recomputes(), _is_hidden(), [*tensors_in((args, kwargs))]
        steered = self in _marks(running_node()) if recomputes else self._is_open
        if not steered or get_ident() in self._running:
            return
        if not torch.is_grad_enabled():
            if any(t.is_floating_point() for t in inputs):  # or else no gradient could come back through it
                if hidden or recomputes:
                    raise RuntimeError(_UNFOLLOWED)
                self._graphless += 1
        elif recomputes and not hidden:
            self._graphless = max(self._graphless - 1, 0)
        elif self._checkpointed:
            self._mark(inputs, output, doubtful=hidden)

    def _mark(self, inputs: list[Tensor], output: object, doubtful: bool) -> None:
        """Mark the nodes between a pass's inputs and its output."""
        doubts = [_Token()] if doubtful else []
        self._doubtful.update(doubts)
        seen, todo = {None, *(t.grad_fn for t in inputs)}, [t.grad_fn for t in tensors_in(output)]
        while todo:
            node = todo.pop()
            if node and node not in seen and node.next_functions:  # a parameter's node serves every pass
                seen.add(node)
                if self._owner(_marks(node)) is None:
                    _marks(node).append(self)
                    node.register_prehook(partial(self._enter_node, doubts))
                    node.register_hook(partial(self._leave_node, [self._graph()]))
                todo.extend(following for following, _ in node.next_functions)

    def _enter_node(self, doubts: list[_Token], _: object) -> None:
        doubts.clear()  # a checkpoint around the pass has recomputed it by now, or will do so in this node
        self._running.add(get_ident())
        self._follow_backward()

    def _leave_node(self, held: list[_Token | None], *_: object) -> None:
        self._running.discard(get_ident())
        if not keeps_graph():
            held.clear()


def _marks(node: Any) -> list[SteeredPasses]:
    return node.metadata.setdefault("moe_gg_replays", [])


def _is_hidden() -> bool:
    """Say whether saved tensors go to other hooks than a replay's: a checkpoint's, or some that offload."""
    return (hooks := saved_hooks()) is not None and origin(hooks[0]) != __name__


def _keep(t: Tensor) -> tuple[Tensor, int]:
    return (t if t.grad_fn is None else t.detach()), version_of(t)


def _restore(kept: tuple[Tensor, int]) -> Tensor:
    t, version = kept
    if version_of(t) != version:  # torch leaves this check to the hooks
        raise RuntimeError(
            f"a tensor of shape {list(t.shape)} that is needed for gradient computation has been "
            "modified by an inplace operation"
        )
    return t
