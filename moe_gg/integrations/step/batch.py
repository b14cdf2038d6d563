"""The arguments of one call of the decoder, and how its tokens are laid out."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gg.integrations.step import padding
from moe_gg.integrations.step.attention import Traits
from moe_gg.integrations.step.nests import map_tensors

Arguments = dict[str, Any]
_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids")


def tokens_of(given: Arguments) -> Tensor:
    """Return the ids [B, L] or the embeddings [B, L, D], whichever were given."""
    return given["inputs_embeds" if "inputs_embeds" in given else "input_ids"]


def _is_literal(value: object) -> bool:
    """Say whether the value's `repr` tells it from every other, as a large tensor's does not."""
    if isinstance(value, Mapping | tuple | list):
        return all(map(_is_literal, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, int | float | str)


class Batch(NamedTuple):
    """With a `row`, the real tokens run as one sequence, which filler can bring to any length."""

    given: Arguments
    our_attention: bool = False
    row: padding.Row | None = None

    @property
    def length(self) -> int:
        """The tokens that the layers must run on."""
        return padding.rounded_up(self.row.kept) if self.row else tokens_of(self.given).shape[:2].numel()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.given.items() if isinstance(value, Tensor)}

    @property
    def constants(self) -> Arguments:
        return {name: value for name, value in self.given.items() if not isinstance(value, Tensor)}

    def fixed_in_graph(self) -> str | None:
        """Name an argument that a CUDA graph could neither take as an input nor tell from the next step's."""
        device = tokens_of(self.given).device
        for name, value in self.given.items():
            if not (value.device == device if isinstance(value, Tensor) else _is_literal(value)):
                return name
        return None

    @property
    def kind(self) -> Hashable:
        """All that a CUDA graph fixes, apart from a row's length."""
        free = 2 if self.row else 0
        layouts = [(name, t.shape[free:], t.dtype, t.requires_grad) for name, t in self.tensors.items()]
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return *layouts, self.our_attention, repr(self.constants), autocast

    def inputs(self, length: int) -> tuple[dict[str, Tensor], padding.Row | None]:
        """Return the tensors as laid out, and their row at that length."""
        if self.row is None:
            return self.tensors, None
        row = self.row.filled(length, tokens_of(self.given).device)
        gathered = {name: row.gather(t) for name, t in self.tensors.items()}
        return gathered | {"first": row.first, "real": row.real()}, row

    def run(self, length: int, decoder: Callable[[dict[str, Tensor]], object]) -> object:
        """Call `decoder` on the tensors as laid out, and give its output the batch's own shape."""
        inputs, row = self.inputs(length)
        return decoder(inputs) if row is None else map_tensors(row.scatter, decoder(inputs))


def lay_out(given: Arguments, scored: Tensor | None, traits: Traits, separates: Callable[[], bool]) -> Batch:
    """Prepare a batch for our attention, or leave it as it is if it needs the model's own.

    scored: which positions have a label, if the call has labels.
    separates: says whether the model keeps packed documents apart.
    """
    tokens, mask, positions = tokens_of(given), given.get("attention_mask"), given.get("position_ids")
    kept = {name: value for name, value in given.items() if name not in (*_FOR_FLASH, "attention_mask")}
    B, L = tokens.shape[:2]
    if (
        any(isinstance(value, Tensor | dict | list) for name, value in kept.items() if name not in _BY_TOKEN)
        or (positions is not None and positions.shape not in ((1, L), (B, L)))
        or (mask is not None and not (isinstance(mask, Tensor) and mask.shape == (B, L)))
        or not given.get("is_causal", True)
        or (traits.flash and positions is None and "cu_seq_lens_q" in given)  # only these mark the documents
    ):
        return Batch(given)
    real = torch.ones(B, L, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    starts = padding.real_starts(real)
    if (starts.sum(1) > 1).any() or not real.any():  # a window would count the padding inside a sequence
        return Batch(given)
    if scored is not None and scored.shape == (B, L):
        if (scored & ~(real if traits.padding_attends else padding.kept_tokens(real))).any():
            return Batch(given)  # the loss reads padding
    if traits.rope_by_length:
        places = (torch.arange(L, device="cpu") if positions is None else positions.cpu()).expand(B, L)
        if places[real].max() < places.max():
            return Batch(given)
    if positions is not None and (mask is None or (traits.flash and real.all())):
        documents = padding.document_starts(positions.cpu()).expand(B, L)
        if documents[:, 1:].any() and (traits.flash or separates()):
            starts = documents
    if real.all() and not starts[:, 1:].any() and L % padding.BLOCK == 0:
        return Batch(kept, True)
    kept.setdefault("position_ids", torch.arange(L, device=tokens.device)[None])
    return Batch(kept, True, padding.row_of(real, starts))
