"""Read a model's experts and quantised layers from a checkpoint, one parameter at a time."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gg.formats import Format, Quantized
from moe_gg.integrations.checkpoints.checkpoint import Checkpoint
from moe_gg.integrations.checkpoints.layouts import DAMAGED, check_shape
from moe_gg.integrations.checkpoints.sources import Keys, Source, check_experts, find_sources
from moe_gg.integrations.packed import packing, storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.integrations.swap.sites import Skip, named_in


class Reader:
    """Fills a model that is on the meta device. The constructor checks the keys, and decides the formats.

    Three tables go by parameter name. `sources` has what the reader loads, and transformers loads the rest.
    `experts` has the module of each expert weight, and `formats` the format of each that ends up packed.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint, keys: Keys, wanted: Request, skip: Skip) -> None:
        self.model, self.checkpoint, self.like = model, checkpoint, keys.tensors
        modules = {path: module for path, module in model.named_modules() if on_interface(module)}
        if not modules and not wanted.floats:
            remedy = 'Pass experts="bf16" to decode them' if checkpoint.layout else "Leave experts= out"
            raise ValueError(
                f"{type(model).__name__} has no experts on transformers' experts interface, and only those "
                f"can be packed. {remedy}"
            )
        self.experts = {f"{p}.{name}": m for p, m in modules.items() for name in storage.projections(m)}
        found = find_sources(checkpoint, keys)
        self.sources = {t: s for t, s in found.items() if t in self.experts or s.is_quantised}
        for target in self.experts.keys() & self.sources.keys():
            check_experts(target, self.sources[target], len(self.like[target]))
        skipped = named_in(skip, [*modules]) if modules else set()
        self.formats: dict[str, Format] = {}
        for path in (path for path in modules if path not in skipped):
            self.formats |= self._formats(path, modules[path], wanted)

    def _formats(self, path: str, module: Any, wanted: Request) -> dict[str, Format]:
        targets = [f"{path}.{name}" for name in storage.projections(module)]
        if wanted.format and (reason := packing.odd_width(module, wanted.format)):
            raise ValueError(f"cannot pack {path}: {reason}")
        formats = {t: format for t in targets if (format := wanted.instead_of(self._stored_format(t)))}
        quantised = any(self.sources[t].is_quantised for t in targets if t in self.sources)
        if quantised and not wanted.floats and len(formats) < len(targets):
            if missing := [target for target in targets if target not in self.sources]:
                raise ValueError(f"the checkpoint has nothing for {missing[0]}. {DAMAGED}")
            raise ValueError(
                f"{path} cannot stay as stored: only some of its weights are quantised, or their blocks do "
                'not fit one stack, as when one would span gate and up. Pass experts="bf16" to decode them, '
                'or "fp8_128x128", "nvfp4" or "mxfp4" to quantise them anew'
            )
        return formats

    def _stored_format(self, target: str) -> Format | None:
        layout = self.checkpoint.layout
        if layout is None or target not in self.experts or target not in self.sources:
            return None
        return self.sources[target].stacked_format(self.experts[target].is_transposed, layout.stacked)

    @torch.no_grad()
    def read(self, target: str, device: torch.device) -> dict[str, Tensor]:
        """Return the tensors that the source of the parameter `target` makes, under the model's keys."""
        source, dtype = self.sources[target], self.like[target].dtype
        if (format := self._stored_format(target)) is not None:
            module, stack = self.experts[target], self._stack(target, source, format, device)
            if target in self.formats:
                return self._held(target, packing.packed(stack, self.formats[target]))
            return {target: packing.decoded(module, stack, dtype)}
        if target in self.formats and source.is_apart and not self.experts[target].is_transposed:
            return self._held(target, self._streamed(target, source, dtype, device))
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
        *stacked, N, K = source.every[0].shape
        check_shape(target, (*(stacked or expected[:1]), N * len(source.weights), K), expected)
        return expected

    def _stack(self, target: str, source: Source, format: Format, device: torch.device) -> Quantized:
        """Join the stored pieces' bytes into one quantised stack, without decoding them."""
        shapes = storage.shapes(format, self._joined_shape(target, source))
        columns = zip(*map(self.checkpoint.parts, source.pieces()), shapes, strict=True)
        return storage.view(format, *(torch.cat(parts).view(shape).to(device) for *parts, shape in columns))

    def _streamed(
        self, target: str, source: Source, dtype: torch.dtype, device: torch.device
    ) -> list[Tensor]:
        """Pack separately stored experts as they are read, since one layer's floats can take 20 GiB."""
        shape = self._joined_shape(target, source)

        def read(experts: slice) -> Tensor:
            pieces = [self.checkpoint.floats(piece, dtype, device) for piece in source.pieces(experts)]
            return torch.cat(pieces).view(-1, *shape[1:])

        return packing.packed_in_batches(read, shape, device, self.formats[target])

    def _converted(
        self, target: str, source: Source, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Tensor]:
        """Read the source as floats, and put them together with the family's converter."""
        load = partial(self.checkpoint.floats, dtype=dtype, device=device)
        if source.converter is None:
            return {target: load(source.every[0])}
        converter = deepcopy(source.converter)
        for pattern, weights in source.weights.items():
            for weight in weights:
                converter.add_tensor(target, weight.name, pattern, partial(load, weight))
        return converter.convert(target, model=self.model, config=self.model.config)

    def _held(self, target: str, parts: list[Tensor]) -> dict[str, Tensor]:
        """Register a weight's packed parts on its module, and return them under their keys."""
        storage.hold(self.experts[target], target.rpartition(".")[2], [part.to("meta") for part in parts])
        return {target + suffix: part for suffix, part in zip(storage.SUFFIXES, parts, strict=False)}
