"""Repeating a launcher without the Python that chose its kernels.

What a launcher allocates and launches follows from the shapes, strides and dtypes of its inputs, never from
their values. So the second call of a kind is recorded, and later ones only allocate and launch. On a slow
host that Python would take longer than the kernels do. A call that runs any torch kernel is not replayed,
though the calls to `run` inside it may be.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moe_gg.formats import Quantized
from moe_gg.kernels import hopper, runtime

Tensors = Sequence[Tensor | None]
_Builder = Callable[[dict[int, int]], Any]  # from the buffers' addresses to a kernel argument
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_MOST_TAPES = 256
_SMALL = 2**20  # temporaries of fewer bytes share one allocation


class _Address(int):
    data_ptr = int.__int__


@dataclass(eq=False)
class _Launch:
    bind: Callable[[int, tuple[Any, ...]], Callable[[], None]]
    arguments: _Builder
    buffers: list[int]  # those that the arguments lie in
    allocate: list[Any]  # the number, shape, strides and dtype of each buffer that it is the first to need
    release: list[int] = field(default_factory=list)  # buffers that nothing later reads

    def __post_init__(self) -> None:
        self.select = itemgetter(*self.buffers, self.buffers[0])  # one twice, so as always to give a tuple


@functools.lru_cache(2**14)
def _bound(launch: _Launch, addresses: tuple[int, ...], stream: int) -> Callable[[], None]:
    """Torch's allocator hands out the same addresses step after step, so most launches are found here."""
    return launch.bind(stream, launch.arguments(dict(zip(launch.buffers, addresses, strict=False))))


def _tuple_builder(value: tuple[Any, ...], builders: dict[int, _Builder]) -> _Builder:
    constants = [None if i in builders else part for i, part in enumerate(value)]

    def build(addresses: dict[int, int]) -> tuple[Any, ...]:
        parts = constants.copy()
        for i, builder in builders.items():
            parts[i] = builder(addresses)
        return tuple(parts)

    return build


def _descriptor_builder(descriptor: Any, buffer: int, offset: int) -> _Builder:
    kind, fields = type(descriptor), vars(descriptor) | {"base": None}

    def build(addresses: dict[int, int]) -> Any:
        fresh = object.__new__(kind)
        vars(fresh).update(fields, base=_Address(addresses[buffer] + offset))
        return fresh

    return build


class _Tape(TorchDispatchMode):
    """Buffers are numbered: the inputs, then what the call allocates."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.complete = True
        self._launches: list[_Launch] = []
        self._results: list[tuple[int, Any] | None] = []  # a buffer, and how to view it if not as it is
        self._extents = [_extent(t) for t in inputs]
        self._num_inputs = len(inputs)
        self._layouts: dict[int, tuple[Any, Any, torch.dtype]] = {}  # of the allocated buffers
        self._pending: list[Any] = []
        self._by_storage: dict[int, int] = {}
        self._last_use: dict[int, int] = {}
        self._arena: dict[int, int] = {}  # where each small temporary starts in their one allocation
        self._arena_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in _ALLOCATIONS:
            buffer = self._by_storage[result.data_ptr()] = len(self._extents)
            self._extents.append(_extent(result))
            self._layouts[buffer] = result.shape, result.stride(), result.dtype
            self._pending.append((buffer, *self._layouts[buffer]))
        else:  # in inference mode even a `to` that copies counts as a view
            self.complete &= op.is_view and _shares_storage(result, args[0])
        return result

    def _locate(self, t: Tensor) -> tuple[int, int]:
        """The buffer that t lies in, and how many bytes in."""
        own = self._by_storage.get(t.untyped_storage().data_ptr())
        inputs = [i for i in range(self._num_inputs) if t.data_ptr() in self._extents[i]]
        found = inputs if own is None else [own]
        if len(found) != 1 or t.numel() == 0:  # inputs that overlap now need not do so next time
            self.complete = False
            return 0, 0
        self._last_use[found[0]] = len(self._launches)
        return found[0], t.data_ptr() - self._extents[found[0]].start

    def _builder(self, value: Any) -> _Builder | None:
        """None for a constant. No builder holds a tensor."""
        if isinstance(value, Tensor):
            buffer, offset = self._locate(value)
            return lambda addresses: addresses[buffer] + offset
        if isinstance(getattr(value, "base", None), Tensor):
            return _descriptor_builder(value, *self._locate(value.base))
        if isinstance(value, tuple):
            builders = {i: builder for i, builder in enumerate(map(self._builder, value)) if builder}
            return _tuple_builder(value, builders) if builders else None
        return None

    def on_launch(self, compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        builder = self._builder(arguments)
        buffers = [buffer for buffer, last in self._last_use.items() if last == len(self._launches)]
        self.complete &= compiled is not None and builder is not None
        if self.complete and builder is not None:
            self._launches.append(_Launch(runtime.binder(compiled, grid), builder, buffers, self._pending))
            self._pending = []

    def finish(self, results: Tensors | Tensor) -> None:
        self._single = isinstance(results, Tensor)
        results = [results] if isinstance(results, Tensor) else results
        self.complete &= not self._pending
        self._results = [None if t is None else self._result(t) for t in results]
        for buffer in self._layouts.keys() & self._last_use.keys():
            last, size = self._last_use[buffer], len(self._extents[buffer])
            if last < len(self._launches) and size < _SMALL:
                self._arena[buffer] = self._arena_bytes
                self._arena_bytes += runtime.cdiv(size, 512) * 512
            elif last < len(self._launches):
                self._launches[last].release.append(buffer)
        for launch in self._launches:
            launch.allocate = [each for each in launch.allocate if each[0] not in self._arena]

    def _result(self, t: Tensor) -> tuple[int, Any]:
        buffer, layout = self._locate(t)[0], (t.shape, t.stride(), t.dtype)
        self.complete &= buffer in self._layouts and self._layouts[buffer][2].itemsize == t.itemsize
        return buffer, None if self._layouts.get(buffer) == layout else (*layout, t.storage_offset())

    def play(self, addresses: list[int], device: torch.device) -> Any:
        stream, buffers = runtime.current_stream(device), {}
        addresses += [0] * len(self._layouts)
        if self._arena:
            arena = torch.empty(self._arena_bytes, dtype=torch.uint8, device=device)
            start = arena.data_ptr()
            for buffer, offset in self._arena.items():
                addresses[buffer] = start + offset
        for launch in self._launches:
            for buffer, shape, strides, dtype in launch.allocate:
                buffers[buffer] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                addresses[buffer] = buffers[buffer].data_ptr()
            _bound(launch, launch.select(addresses), stream)()
            for buffer in launch.release:
                del buffers[buffer]
        results = [result and _view(buffers[result[0]], result[1]) for result in self._results]
        return results[0] if self._single else results


def _view(buffer: Tensor, how: Any) -> Tensor:
    if how is None:
        return buffer
    shape, strides, dtype, offset = how
    return (buffer if buffer.dtype == dtype else buffer.view(dtype)).as_strided(shape, strides, offset)


def _shares_storage(views: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    views = [views] if isinstance(views, Tensor) else views
    return all(view.untyped_storage().data_ptr() == source.untyped_storage().data_ptr() for view in views)


def _extent(t: Tensor | None) -> range:
    if t is None or t.numel() == 0:
        return range(0)
    last = sum((n - 1) * stride for n, stride in zip(t.shape, t.stride(), strict=True))
    return range(t.data_ptr(), t.data_ptr() + (last + 1) * t.itemsize)


_tapes: dict[Hashable, _Tape | None] = {}  # None after the first call of a kind


def run(function: Callable[..., Tensors | Tensor], *args: Any) -> Any:
    """`function(*args)`, which depends only on autocast and on args: tensors, Quantized or hashable."""
    if runtime.listener.on_launch is not None:  # part of a call that is being recorded
        return function(*args)
    kind: list[Any] = [function]
    inputs, addresses = [], []
    for value in args:
        parts: Any = (value,)
        if type(value) is Quantized:
            kind.append((value.format.spec, value.axis, value.hadamard, value.hadamard_seed, value.shape))
            parts = value.data, value.scale, value.global_scale, value.ends is None
        for part in parts:
            if isinstance(part, Tensor):
                inputs.append(part)
                addresses.append(part.data_ptr())
                part = part.shape, part.stride(), part.dtype, part.get_device(), addresses[-1] % 16
            kind.append(part)
    device = inputs[0].device
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(function, *args)
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    key = device, hopper.available(device), autocast, *kind
    try:
        tape = _tapes.get(key)
    except TypeError:  # an argument of the wrong type, which the function will name
        return function(*args)
    if tape is not None:
        return tape.play(addresses, device) if tape.complete else function(*args)
    if key not in _tapes:
        if len(_tapes) >= _MOST_TAPES:
            _tapes.clear()
        _tapes[key] = None
        return function(*args)
    tape = _Tape(inputs)
    runtime.listener.on_launch = tape.on_launch
    try:
        with tape:
            results = function(*args)
    finally:
        runtime.listener.on_launch = None
    tape.finish(results)
    _tapes[key] = tape
    return results
