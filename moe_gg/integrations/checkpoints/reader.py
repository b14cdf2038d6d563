"""Read a model's experts and quantised layers from a checkpoint, one parameter at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_gg.formats import Format, Quantized
from moe_gg.integrations.checkpoints.checkpoint import Checkpoint, Stored
from moe_gg.integrations.checkpoints.layouts import DAMAGED, Layout, Origin, check_shape, compact
from moe_gg.integrations.checkpoints.sources import Keys, Source, check_experts, find_sources
from moe_gg.integrations.packed import packing, storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.integrations.swap.sites import Skip, named_in

_THREADS = 4  # as many as transformers' own loader has


def _ahead(read: Callable[[slice], Tensor], batches: list[slice]) -> Iterator[Tensor]:
    """Yield what each batch reads, while threads read the next few."""
    with ThreadPoolExecutor(_THREADS) as pool:
        waiting = deque(pool.submit(read, batch) for batch in batches[:_THREADS])
        for batch in batches[_THREADS:]:
            waiting.append(pool.submit(read, batch))
            yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


class Reader:
    """Fills a model that is on the meta device. The constructor checks the keys, and decides the formats.

    These tables go by parameter name:
        like: the model's tensors on the meta device, which give shapes and dtypes.
        found: the stored weights of each parameter that the checkpoint has.
        sources: the part of `found` that the reader loads. transformers loads the rest.
        experts: the module of each expert weight.
        formats: the format of each expert weight that ends up packed.
        tied: the weight that an expert weight shares, where the checkpoint has only the other.
    """

    def __init__(
        self, model: PreTrainedModel, checkpoint: Checkpoint, keys: Keys, wanted: Request, skip: Skip
    ) -> None:
        self.model, self.checkpoint, self.like = model, checkpoint, keys.tensors
        modules = {path: module for path, module in model.named_modules() if on_interface(module)}
        if not modules and not wanted.floats:
            remedy = 'Pass experts="bf16" to decode them' if checkpoint.layouts else "Leave experts= out"
            raise ValueError(
                f"{type(model).__name__} has no experts on transformers' experts interface, and only those "
                f"can be packed. {remedy}"
            )
        self.experts = {f"{p}.{name}": m for p, m in modules.items() for name in storage.projections(m)}
        self.found = found = find_sources(checkpoint, keys)
        self.sources = {t: s for t, s in found.items() if t in self.experts or s.is_quantised}
        for target in self.experts.keys() & self.sources.keys():
            concatenated = self.experts[target].is_concatenated
            check_experts(target, self.sources[target], len(self.like[target]), concatenated)
        pairs = [pair for each in model.all_tied_weights_keys.items() for pair in (each, each[::-1])]
        self.tied = {a: b for a, b in pairs if a in self.experts and a not in found and b in found}
        skipped = named_in(skip, [*modules]) if modules else set()
        self.formats: dict[str, Format] = {}
        for path, module in modules.items():
            if path not in skipped and f"{path}.down_proj" not in self.tied:
                self.formats |= self._formats(path, module, wanted)

    def _formats(self, path: str, module: InterfaceExperts, wanted: Request) -> dict[str, Format]:
        targets = [f"{path}.{name}" for name in storage.projections(module)]
        if wanted.format and (reason := packing.odd_width(module, wanted.format)):
            raise ValueError(f"cannot pack {path}: {reason}")
        sources = [self.sources[target] for target in targets if target in self.sources]
        if wanted == Request() and any(each.ends_inside_a_block() for each in sources):
            for source in sources:
                source.by_rows()
        formats = {t: format for t in targets if (format := wanted.instead_of(self._stored_format(t)))}
        if any(each.is_quantised for each in sources) and not wanted.floats and len(formats) < len(targets):
            if missing := [target for target in targets if target not in self.sources]:
                raise ValueError(f"the checkpoint has nothing for {missing[0]}. {DAMAGED}")
            raise ValueError(
                f"{path} cannot stay as stored: only some of its weights are quantised, or their formats do "
                'not fit one stack. Pass experts="bf16" to decode them, or "fp8_128x128", "nvfp4" or "mxfp4" '
                "to quantise them anew"
            )
        return formats

    def _is_turned(self, target: str) -> bool | None:
        if target not in self.experts or target not in self.sources:
            return None
        return self.sources[target].is_turned(self.experts[target].is_transposed, self.like[target].shape)

    def _stored_format(self, target: str) -> Format | None:
        return self.sources[target].joined_format(self._is_turned(target)) if target in self.sources else None

    def origin(self, target: str) -> Layout | None:
        """Return the layout that writes a weight just as it was read, if it stays packed as stored."""
        if target not in self.formats or self._stored_format(target) != self.formats[target]:
            return None
        source, checkpoint = self.sources[target], self.checkpoint
        first, layout = source.every[0], source.every[0].layout
        assert layout is not None
        headers = zip(layout.parts, map(checkpoint.header, first.keys), strict=False)
        parts = tuple(part._replace(dtypes=(dtype,), shape=shape) for part, (dtype, shape) in headers)
        beside = source.unused + [each.keys[-1] for each in source.every if layout.divides]
        names = tuple(each.name for each in source.pieces())
        origin = Origin(target.rpartition(".")[0], names, {key: checkpoint.tensor(key) for key in beside})
        return replace(
            layout, parts=parts, turned=layout.turned or bool(self._is_turned(target)), origin=origin
        )

    @torch.no_grad()
    def read(self, target: str, device: torch.device) -> dict[str, Tensor]:
        """Return the tensors that the source of the parameter `target` makes, under the model's keys."""
        try:
            return self._read(target, self.found[target], self.like[target].dtype, device)
        finally:
            self.checkpoint.release()

    def _read(
        self, target: str, source: Source, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Tensor]:
        if (format := self._stored_format(target)) is not None:
            module, stack = self.experts[target], self._stack(target, source, format, device)
            if target in self.formats:
                return self._held(target, packing.packed(stack, self.formats[target]))
            return {target: packing.decoded(module, stack, dtype)}
        if self._is_turned(target) is not None:
            shape, read = self._joined_shape(target, source), partial(self._values, target, dtype, device)
            if target not in self.formats:
                return {target: storage.oriented(self.experts[target], read(slice(None))).contiguous()}
            values = _ahead(read, packing.batches(shape, device))  # one layer's floats can take 20 GiB
            return self._held(target, packing.packed_in_batches(values, shape, device, self.formats[target]))
        tensors: dict[str, Tensor] = {}
        for name, weight in self._converted(target, source, dtype, device).items():
            check_shape(name, weight.shape, self.like[name].shape)
            if name in self.formats:
                w_ENK = storage.oriented(self.experts[name], weight)
                tensors |= self._held(name, packing.packed(w_ENK, self.formats[name]))
            else:
                tensors[name] = weight
        return tensors

    def _joined_shape(self, target: str, source: Source) -> tuple[int, ...]:
        """Return the parameter's shape as [E, out, in], and check that its stored pieces fill that shape."""
        expected = storage.oriented(self.experts[target], self.like[target]).shape
        shape = source.every[0].shape
        *stacked, N, K = (1, 1, *shape)[-max(2, len(shape)) :]
        N, K = (K, N) if self._is_turned(target) else (N, K)
        check_shape(target, (*(stacked or expected[:1]), N * len(source.weights), K), expected)
        return expected

    def _stack(self, target: str, source: Source, format: Format, device: torch.device) -> Quantized:
        """Join the stored pieces' bytes into one quantised stack, without decoding them."""
        shapes = storage.shapes(format, self._joined_shape(target, source))
        pieces = [*map(self.checkpoint.parts, source.pieces())]
        if self._is_turned(target):  # a square block keeps its scale
            turned = storage.view(format, *pieces[0]).mT.parts.values()
            pieces = [[compact(part).view(torch.uint8) for part in turned]]
        axis, columns = len(source.every[0].shape) - 2, zip(*pieces, shapes, strict=True)
        joined = (torch.cat(parts, axis).view(shape).to(device) for *parts, shape in columns)
        return storage.view(format, *joined)

    def _values(self, target: str, dtype: torch.dtype, device: torch.device, experts: slice) -> Tensor:
        """Read some of a parameter's experts as floats [E, out, in]."""
        source = self.sources[target]

        def read(piece: Stored, experts: slice = slice(None)) -> Tensor:
            return self.checkpoint.floats(piece, dtype, device, experts)

        if len(source.every[0].shape) == 2:
            N, K = source.every[0].shape
            return torch.cat([*map(read, source.pieces(experts))]).view(-1, N * len(source.weights), K)
        stacks = [read(piece, experts) for piece in source.pieces()]
        if self._is_turned(target):
            return stacks[0].mT
        return stacks[0] if len(stacks) == 1 else torch.cat(stacks, 1)

    def _converted(
        self, target: str, source: Source, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Tensor]:
        """Read the source as floats, and put them together with the family's converter."""
        load = partial(self.checkpoint.floats, dtype=dtype, device=device)
        if source.converter is None:
            values, layout = load(source.every[0]), source.every[0].layout
            return {target: values.mT.contiguous() if layout and layout.turned else values}
        converter = deepcopy(source.converter)
        for pattern, weights in source.weights.items():
            for weight in weights:
                converter.add_tensor(target, weight.name, pattern, partial(load, weight))
        return converter.convert(target, model=self.model, config=self.model.config)

    def _held(self, target: str, parts: list[Tensor]) -> dict[str, Tensor]:
        """Register a weight's packed parts on its module, and return them under their keys."""
        storage.hold(self.experts[target], target.rpartition(".")[2], [part.to("meta") for part in parts])
        return {target + suffix: part for suffix, part in zip(storage.SUFFIXES, parts, strict=False)}
