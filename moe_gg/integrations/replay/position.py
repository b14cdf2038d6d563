"""Where a transformers model's current pass lies in its sequences, and which of its tokens are padding."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from moe_gg.integrations.replay.blocks import Block


class Pass:
    """The running call of a transformers model.

    start: the position of its first token, or None outside such a model.
    cached: whether the call was given a cache.
    interleaved: whether another call has come between this one and the last that used its cache.
    """

    interleaved: bool

    def __init__(self) -> None:
        self._caches: weakref.WeakSet[object] = weakref.WeakSet()
        self._last_cache: int | None = None  # its id
        self.end()

    def begin(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        # The cache's argument is named differently between releases.
        cache = next((each for each in given.values() if hasattr(each, "get_seq_length")), None)
        self._mask = given.get("attention_mask")
        self.cached = cache is not None
        self.start: int | None = 0 if cache is None else _length(cache)
        self.interleaved |= bool(self.start) and cache in self._caches and id(cache) != self._last_cache
        self._last_cache = id(cache)
        if cache is not None:
            self._caches.add(cache)
            vars(cache)["reorder_cache"] = _refuse_beams

    def end(self, *_: object) -> None:
        self.start, self.cached, self.interleaved, self._mask = None, False, False, None

    def release(self) -> None:
        for cache in self._caches:
            vars(cache).pop("reorder_cache", None)

    def real(self, batch: int, length: int) -> Tensor | None:
        """Return a [batch, length] mask that is False for padding, or None if the call does not say."""
        if not isinstance(self._mask, Tensor) or self._mask.shape != (batch, (self.start or 0) + length):
            return None
        return self._mask[:, self.start :] != 0


def _length(cache: Any) -> int:
    """Count a cache's tokens. Its own answer is its first layer's, and linear attention keeps no tokens."""
    layers = (each for each in getattr(cache, "layers", ()) if hasattr(each, "get_seq_length"))
    return int(cache.get_seq_length() or max((each.get_seq_length() for each in layers), default=0))


def _refuse_beams(*_: object) -> NoReturn:
    raise ValueError(
        "beam search moves sequences between rows, so their routing cannot be followed. Use num_beams=1"
    )


def decoders(model: nn.Module, blocks: Sequence[Block]) -> list[nn.Module]:
    """Return the transformers models in `model` that hold some of the blocks."""
    routed = {block.module for block in blocks}
    models = (each for each in model.modules() if hasattr(type(each), "base_model_prefix"))
    return [each for each in models if not routed.isdisjoint(each.modules())]


@contextlib.contextmanager
def following_passes(model: nn.Module, blocks: Sequence[Block]) -> Iterator[Pass]:
    current = Pass()
    with contextlib.ExitStack() as undo:
        undo.callback(current.release)
        for module in decoders(model, blocks):
            undo.enter_context(module.register_forward_pre_hook(current.begin, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(current.end, always_call=True))
        yield current
