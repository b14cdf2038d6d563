"""One forward pass through the decoder layers: each compiled, and checkpointed if it must be."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_gg.integrations.step import attention, shortcuts
from moe_gg.integrations.step.compiled import Compiler, kind_of
from moe_gg.integrations.step.hooks import foreign_hook
from moe_gg.integrations.step.memory import Plan, Recompute
from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import attributes, foreign_forward, unwrapped


class Layer(NamedTuple):
    """A decoder layer. A trace would unroll a recurrent one's loop, so only its MoE `blocks` are compiled.

    The same goes for a layer that has a hook inside, or a forward from another library.
    """

    module: nn.Module
    kind: Hashable
    blocks: dict[nn.Module, Hashable] | None  # None if the whole layer is compiled
    shortcuts: shortcuts.Forwards


def _is_customised(module: nn.Module) -> bool:
    """Say whether a compiled forward would skip someone's code. The module's own hooks run outside it."""
    return bool(foreign_forward(module) or foreign_hook([*module.modules()][1:]))


def describe(backbone: nn.Module, stack: nn.ModuleList, with_shortcuts: bool) -> list[Layer]:
    layers = []
    for index, module in enumerate(map(unwrapped, stack)):
        blocks = None
        if attention.mixes_otherwise(backbone, module, index) or _is_customised(module):
            parts = (part for part in module.children() if not _is_customised(part))
            blocks = {part: kind_of(part) for part in parts if any(map(state_of, part.modules()))}
        layers.append(
            Layer(module, kind_of(module), blocks, shortcuts.find(module) if with_shortcuts else {})
        )
    return layers


def users_checkpoint(module: Any) -> Callable[..., Any] | None:
    """Return the function that transformers would checkpoint this layer with, if it has been asked to."""
    enabled = module.training and getattr(module, "gradient_checkpointing", False)
    return module._gradient_checkpointing_func if enabled else None


def _is_plain(function: Callable[..., Any]) -> bool:
    """A checkpoint that offloads, or has a policy of its own, must be called as it is."""
    return (
        isinstance(function, partial)
        and function.func is checkpoint
        and "context_fn" not in function.keywords
    )


@dataclass
class Pass:
    """`compiler` is None while the layers must run eagerly. `config` is given if they use our attention."""

    layers: list[Layer]
    compiler: Compiler | None
    config: object | None
    plan: Plan | None  # or else the first `fixed` layers are checkpointed
    fixed: int = 0
    checkpointed: list[Recompute] = field(default_factory=list)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the model's own forward calls `call` for each layer, and checkpoints none itself."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._settings())
            for index, (module, *_) in enumerate(self.layers):
                call = partial(self.call, index, module.forward, users_checkpoint(module))
                undo.enter_context(attributes(module, forward=call, gradient_checkpointing=False))
            yield

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Autocast's cache would outlive a CUDA graph's capture, and changing it would compile again."""
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with contextlib.nullcontext() if self.config is None else attention.chosen(self.config):
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)

    def call(
        self,
        index: int,
        stock: Callable[..., object],
        users: Callable[..., Any] | None,
        x: Tensor,
        *args: object,
        **kwargs: object,
    ) -> object:
        layer, training = self.layers[index], torch.is_grad_enabled()
        if training and not x.requires_grad and any(p.requires_grad for p in layer.module.parameters()):
            x = x.detach().requires_grad_()  # or the first layer would be a kind of its own
        level = Recompute.EVERYTHING if users or index < self.fixed else Recompute.NOTHING
        level = self.plan.level(index) if self.plan else level if training else Recompute.NOTHING
        asked = self.compiler.asked() if self.compiler else ()
        with self.plan.measuring(index, level, x.device) if self.plan else contextlib.nullcontext():
            if level == Recompute.NOTHING:
                return self._run(layer, stock, asked, x, *args, **kwargs)
            return self._checkpoint(layer, level, stock, users, asked, (x, *args), kwargs)

    def _checkpoint(
        self, layer: Layer, level: Recompute, stock: Callable[..., object], users: Callable[..., Any] | None,
        asked: tuple[str, ...], args: tuple[object, ...], kwargs: dict[str, object],
    ) -> object:  # fmt: skip
        if self.compiler and layer.blocks is None and (users is None or _is_plain(users)):
            # Inside the compiled graph, a checkpoint recomputes only what backward reads.
            with self._shortened(layer):
                out = self.compiler.attempt(layer.module, layer.kind, asked, level, args, kwargs)
            if out is not None:
                self.checkpointed.append(level)
                return out
        self.checkpointed.append(Recompute.EVERYTHING)

        def again(*args: object) -> object:  # backward calls it too, when the pass has ended
            with self._settings(), attributes(layer.module, gradient_checkpointing=False):
                return self._run(layer, stock, asked, *args, **kwargs)

        return users(again, *args) if users else checkpoint(again, *args, use_reentrant=False)

    def _shortened(self, layer: Layer) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        for module, forward in layer.shortcuts.items():
            undo.enter_context(attributes(module, forward=forward))
        return undo

    def _run(
        self,
        layer: Layer,
        stock: Callable[..., object],
        asked: tuple[str, ...],
        *args: object,
        **kwargs: object,
    ) -> object:
        if self.compiler is None:
            return stock(*args, **kwargs)
        with self._shortened(layer) as undo:
            if layer.blocks is None:
                return self.compiler.run(layer.module, layer.kind, asked, *args, **kwargs)
            for block, kind in layer.blocks.items():
                undo.enter_context(attributes(block, forward=partial(self.compiler.run, block, kind, asked)))
            return stock(*args, **kwargs)
