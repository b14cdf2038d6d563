"""Repeating a pass without the Python that chose its kernels.

What a pass allocates and launches follows from the shapes, strides and dtypes of its inputs, never from their
values. So the second call of a kind is recorded, and later ones only allocate and launch. On a slow host that
Python would otherwise take longer than the kernels do. A pass that runs any torch kernel is not replayed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moe_gg.kernels.runtime import listener

Tensors = Sequence[Tensor | None]
_Builder = Callable[[list[int]], Any]  # from the buffers' addresses to a kernel argument
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_MOST_TAPES = 256


class _Address(NamedTuple):
    value: int

    def data_ptr(self) -> int:
        return self.value


class _Launch(NamedTuple):
    allocate: list[tuple[Any, Any, torch.dtype]]  # shape, strides and dtype of the buffers that come first
    run: Callable[..., None]
    arguments: _Builder
    release: list[int]  # buffers that nothing later reads


class _Tape(TorchDispatchMode):
    """Buffers are numbered: the inputs, then what the pass allocates."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.complete = True
        self.launches: list[_Launch] = []
        self.results: list[tuple[int, Any] | None] = []  # a buffer, and how to view it if not as it is
        self._extents = [_extent(t) for t in inputs]
        self._num_inputs = len(inputs)
        self._allocated: list[tuple[Any, Any, torch.dtype]] = []
        self._pending = 0
        self._by_storage: dict[int, int] = {}
        self._last_use: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in _ALLOCATIONS:
            self._by_storage[result.data_ptr()] = len(self._extents)
            self._extents.append(_extent(result))
            self._allocated.append((result.shape, result.stride(), result.dtype))
        elif not (
            op.is_view and _shares_storage(result, args[0])
        ):  # in inference mode, `to` counts as a view
            self.complete = False
        return result

    def _locate(self, t: Tensor) -> tuple[int, int]:
        """The buffer that t lies in, and how many bytes in."""
        own = self._by_storage.get(t.untyped_storage().data_ptr())
        found = (
            [i for i in range(self._num_inputs) if t.data_ptr() in self._extents[i]] if own is None else [own]
        )
        if len(found) != 1 or t.numel() == 0:  # inputs that overlap now need not do so next time
            self.complete = False
            return 0, 0
        self._last_use[found[0]] = len(self.launches)
        return found[0], t.data_ptr() - self._extents[found[0]].start

    def _builder(self, value: Any) -> _Builder | None:
        """None for a constant. No builder holds a tensor."""
        if isinstance(value, Tensor):
            buffer, offset = self._locate(value)
            return lambda addresses: addresses[buffer] + offset
        if isinstance(getattr(value, "base", None), Tensor):
            return _descriptor_builder(value, *self._locate(value.base))
        if isinstance(value, tuple):
            builders = [(i, builder) for i, builder in enumerate(map(self._builder, value)) if builder]
            return _tuple_builder(value, builders) if builders else None
        return None

    def on_launch(self, compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        builder = self._builder(arguments)
        if compiled is None or builder is None:
            self.complete = False
            return
        self.launches.append(_Launch(self._allocated[self._pending :], compiled[(*grid, 1, 1)], builder, []))
        self._pending = len(self._allocated)

    def finish(self, results: Tensors) -> None:
        self.complete &= self._pending == len(self._allocated)
        for t in results:
            if t is None:
                self.results.append(None)
                continue
            buffer = self._locate(t)[0]
            if (
                buffer < self._num_inputs
                or self._allocated[buffer - self._num_inputs][2].itemsize != t.itemsize
            ):
                self.complete = False
                return
            as_it_is = self._allocated[buffer - self._num_inputs] == (t.shape, t.stride(), t.dtype)
            self.results.append(
                (buffer, None if as_it_is else (t.dtype, t.shape, t.stride(), t.storage_offset()))
            )
        for buffer, last in self._last_use.items():
            if last < len(self.launches):
                self.launches[last].release.append(buffer)

    def play(self, addresses: list[int], device: torch.device) -> list[Tensor | None]:
        buffers: list[Any] = [None] * len(addresses)
        for allocate, run, arguments, release in self.launches:
            for shape, strides, dtype in allocate:
                buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
                addresses.append(buffers[-1].data_ptr())
            run(*arguments(addresses))
            for buffer in release:
                buffers[buffer] = None
        return [result and _view(buffers[result[0]], result[1]) for result in self.results]


def _view(buffer: Tensor, how: Any) -> Tensor:
    if how is None:
        return buffer
    return (buffer if buffer.dtype == how[0] else buffer.view(how[0])).as_strided(*how[1:])


def _shares_storage(views: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    address = source.untyped_storage().data_ptr()
    return all(
        v.untyped_storage().data_ptr() == address for v in ([views] if isinstance(views, Tensor) else views)
    )


def _extent(t: Tensor | None) -> range:
    if t is None or t.numel() == 0:
        return range(0)
    last = sum((n - 1) * stride for n, stride in zip(t.shape, t.stride(), strict=True))
    return range(t.data_ptr(), t.data_ptr() + (last + 1) * t.itemsize)


def _tuple_builder(value: tuple[Any, ...], builders: list[tuple[int, _Builder]]) -> _Builder:
    constants = [None if i in dict(builders) else part for i, part in enumerate(value)]

    def build(addresses: list[int]) -> tuple[Any, ...]:
        parts = constants.copy()
        for i, builder in builders:
            parts[i] = builder(addresses)
        return tuple(parts)

    return build


def _descriptor_builder(descriptor: Any, buffer: int, offset: int) -> _Builder:
    kind, fields = type(descriptor), vars(descriptor) | {"base": None}

    def build(addresses: list[int]) -> Any:
        fresh = object.__new__(kind)
        vars(fresh).update(fields, base=_Address(addresses[buffer] + offset))
        return fresh

    return build


_tapes: dict[Hashable, _Tape | None] = {}  # None after the first call of a kind


def run(
    function: Callable[[], Tensors], inputs: Tensors, settings: Hashable, device: torch.device
) -> Tensors:
    """`function()`, which reads no tensors but `inputs` and depends on nothing else but `settings`."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(function, inputs, settings, device)
    addresses = [0 if t is None else t.data_ptr() for t in inputs]
    layouts = [
        t is None or (t.shape, t.stride(), t.dtype, at % 16) for t, at in zip(inputs, addresses, strict=True)
    ]
    key = settings, device, *layouts
    tape = _tapes.get(key)
    if tape is not None:
        return tape.play(addresses, device) if tape.complete else function()
    if key not in _tapes:
        if len(_tapes) >= _MOST_TAPES:
            _tapes.clear()
        _tapes[key] = None
        return function()
    tape = _Tape(inputs)
    listener.on_launch = tape.on_launch
    try:
        with tape:
            results = function()
    finally:
        listener.on_launch = None
    tape.finish(results)
    _tapes[key] = tape
    return results
