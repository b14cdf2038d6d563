"""The launch cache repeats a launcher's allocations and launches without the Python that chose them.

On a slow host that Python takes longer than the kernels do. What a launcher allocates and launches follows
from the shapes, strides and dtypes of its inputs, never from their values. Those make up the call's *kind*.
The second call of a kind is recorded, and later ones launch from the cache. A call that runs any torch kernel
is not cached, though the `Op`s inside it may be.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from moe_gg.formats import Quantized
from moe_gg.runtime import TritonKernel
from moe_gg.runtime.launch import cdiv, listener
from moe_gg.runtime.target import target_of
from moe_gg.runtime.tensors import Handover
from moe_gg.runtime.torch_private import DispatchMode, raw_stream
from moe_gg.runtime.triton_private import Arguments, Grid, binder, changed_descriptor

Tensors = Sequence[Tensor | None]
_Builder = Callable[[dict[int, int]], object]  # makes a kernel argument from the buffers' addresses
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]  # shape, strides and dtype
_View = tuple[torch.Size, tuple[int, ...], torch.dtype, int | torch.SymInt]  # a layout and a storage offset
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_Record = TypeVar("_Record", bound=type)
_CONSTANTS: set[type] = {type(None), bool, int, float, str, torch.dtype}
_MOST_ENTRIES = 1024
_SMALL = 2**20  # temporaries of fewer bytes share one allocation


class _Address(int):
    data_ptr = int.__int__


@dataclass(eq=False)
class _Launch:
    bind: Callable[[int, Arguments], Callable[[], None]]
    arguments: Callable[[dict[int, int]], Arguments]
    buffers: list[int]  # the buffers that the arguments point into
    allocate: list[tuple[int, _Layout]]  # the buffers that this launch is the first to need
    release: list[int] = field(default_factory=list)  # buffers that nothing later reads

    def __post_init__(self) -> None:
        self.select = itemgetter(*self.buffers, self.buffers[0])  # one twice, so as always to give a tuple


@functools.lru_cache(2**14)
def _bound(launch: _Launch, addresses: tuple[int, ...], stream: int) -> Callable[[], None]:
    """Binds a launch to addresses. Torch's allocator reuses addresses each step, so the cache mostly hits."""
    return launch.bind(stream, launch.arguments(dict(zip(launch.buffers, addresses, strict=False))))


class Entry(DispatchMode):
    """The recording of one kind of call. Its buffers are numbered: inputs first, then allocations."""

    def __init__(self, key: Hashable, inputs: Tensors) -> None:
        super().__init__()
        self.recorded, self.complete, self._key = False, True, key
        self.last_found = 0
        self._launches: list[_Launch] = []
        self._results: list[tuple[int, _View | None] | None] = []  # a buffer, and its view if it needs one
        self._extents = [_extent(t) for t in inputs]
        self._num_inputs = len(inputs)
        self._layouts: dict[int, _Layout] = {}  # of the allocated buffers
        self._pending: list[tuple[int, _Layout]] = []  # allocated since the last launch
        self._by_storage: dict[int, int] = {}
        self._last_use: dict[int, int] = {}
        self._arena: dict[int, int] = {}  # where each small temporary starts in their one allocation
        self._arena_bytes = 0

    def __enter__(self) -> Self:
        listener.on_launch = self.on_launch
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        listener.on_launch = None
        super().__exit__(*exception)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in _ALLOCATIONS:
            buffer = self._by_storage[result.data_ptr()] = len(self._extents)
            self._extents.append(_extent(result))
            self._layouts[buffer] = result.shape, result.stride(), result.dtype
            self._pending.append((buffer, self._layouts[buffer]))
        else:  # in inference mode even a `to` that copies counts as a view
            self.complete &= op.is_view and _shares_storage(result, args[0])
        return result

    def _locate(self, t: Tensor) -> tuple[int, int]:
        """Returns the buffer that holds t, and t's offset in bytes."""
        own = self._by_storage.get(t.untyped_storage().data_ptr())
        inputs = [i for i in range(self._num_inputs) if t.data_ptr() in self._extents[i]]
        found = inputs if own is None else [own]
        if len(found) != 1 or t.numel() == 0:  # inputs that overlap now need not do so next time
            self.complete = False
            return 0, 0
        self._last_use[found[0]] = len(self._launches)
        return found[0], t.data_ptr() - self._extents[found[0]].start

    def _builder(self, value: object) -> _Builder | None:
        """Returns how to rebuild an argument, or None for a constant. No builder keeps a tensor alive."""
        if isinstance(value, Tensor):
            buffer, offset = self._locate(value)
            return lambda addresses: addresses[buffer] + offset
        if isinstance(base := getattr(value, "base", None), Tensor):
            blank, (buffer, offset) = changed_descriptor(value, base=None), self._locate(base)
            return lambda addresses: changed_descriptor(blank, base=_Address(addresses[buffer] + offset))
        return self._tuple_builder(value) if isinstance(value, tuple) else None

    def _tuple_builder(self, value: Arguments) -> Callable[[dict[int, int]], Arguments] | None:
        builders = {i: builder for i, builder in enumerate(map(self._builder, value)) if builder}
        constants = [None if i in builders else part for i, part in enumerate(value)]

        def build(addresses: dict[int, int]) -> Arguments:
            parts = constants.copy()
            for i, builder in builders.items():
                parts[i] = builder(addresses)
            return tuple(parts)

        return build if builders else None

    def on_launch(self, compiled: TritonKernel, grid: Grid, arguments: Arguments) -> None:
        builder = self._tuple_builder(arguments)
        buffers = [buffer for buffer, last in self._last_use.items() if last == len(self._launches)]
        self.complete &= compiled is not None and builder is not None
        if self.complete and builder is not None:
            bind = functools.partial(binder(compiled), grid)
            self._launches.append(_Launch(bind, builder, buffers, self._pending))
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
                self._arena_bytes += cdiv(size, 512) * 512
            elif last < len(self._launches):
                self._launches[last].release.append(buffer)
        for buffer in self._last_use.keys() - self._layouts.keys() if self.complete else ():
            self._launches[self._last_use[buffer]].release.append(buffer)
        for launch in self._launches:
            launch.allocate = [each for each in launch.allocate if each[0] not in self._arena]
        self.recorded, entries[self._key] = True, self

    def _result(self, t: Tensor) -> tuple[int, _View | None]:
        buffer, layout = self._locate(t)[0], (t.shape, t.stride(), t.dtype)
        self.complete &= buffer in self._layouts and self._layouts[buffer][2].itemsize == t.itemsize
        return buffer, None if self._layouts.get(buffer) == layout else (*layout, t.storage_offset())

    def launch(self, inputs: list[Tensor], addresses: list[int]) -> Tensors | Tensor | None:
        """Empties `inputs`, so that one which nothing else holds is freed after its last use."""
        device = inputs[0].device
        stream, buffers = raw_stream(device), dict(enumerate(inputs))
        inputs.clear()
        addresses += [0] * len(self._layouts)
        if self._arena:
            arena = torch.empty(self._arena_bytes, dtype=torch.uint8, device=device)
            start = arena.data_ptr()
            for buffer, offset in self._arena.items():
                addresses[buffer] = start + offset
        for launch in self._launches:
            for buffer, (shape, strides, dtype) in launch.allocate:
                buffers[buffer] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                addresses[buffer] = buffers[buffer].data_ptr()
            _bound(launch, launch.select(addresses), stream)()
            for buffer in launch.release:
                del buffers[buffer]
        results = [result and _view(buffers[result[0]], result[1]) for result in self._results]
        return results[0] if self._single else results


def _view(buffer: Tensor, how: _View | None) -> Tensor:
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


entries: dict[Hashable, Entry | None] = {}  # None after the first call of a kind
_clock = itertools.count(1)


def holds_no_tensor(record: _Record) -> _Record:
    """Marks a hashable NamedTuple as free of tensors, so that `collect` need not look inside it."""
    _CONSTANTS.add(record)
    return record


def collect(values: Iterable[object], kind: list[object], inputs: list[Tensor]) -> None:
    """Adds the tensors among the values to `inputs`, and all else that a call may depend on to `kind`."""
    for value in values:
        if type(value) in _CONSTANTS:
            kind.append(value)
        elif isinstance(value, tuple) or type(value) is Handover:
            collect(value, kind, inputs)
        elif isinstance(value, Tensor):
            inputs.append(value)
            kind += value.shape, value.stride(), value.dtype, value.get_device()
        elif type(value) is Quantized:
            kind.append((value.format.spec, value.axis, value.hadamard, value.hadamard_seed, value.shape))
            collect((value.data, value.scale, value.global_scale, value.ends is None), kind, inputs)
        else:
            kind.append(value)


def find(
    kind: list[object], inputs: list[Tensor], addresses: list[int], device: torch.device
) -> Entry | None:
    """Returns the call's entry, which is blank on a kind's second call, or None to launch uncached."""
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    key = device, target_of(device), autocast, *kind, *[address % 16 for address in addresses]
    try:
        entry = entries.get(key)
    except TypeError:  # an unhashable argument has the wrong type, and the launcher will say so
        return None
    if entry is not None:
        entry.last_found = next(_clock)
        return entry if entry.complete else None
    if key in entries:
        return Entry(key, inputs)
    if len(entries) >= _MOST_ENTRIES:
        _forget_half()
    entries[key] = None
    return None


def _forget_half() -> None:
    """Evicts the least recently used half, so that one-off kinds (new token counts) spare those in use."""
    by_age = sorted(entries.copy().items(), key=lambda item: item[1].last_found if item[1] else 0)
    for key, _ in by_age[: len(by_age) // 2]:
        entries.pop(key, None)
