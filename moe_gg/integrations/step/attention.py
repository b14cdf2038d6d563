"""Causal attention that knows documents, windows and sinks, and needs no dense mask.

Each token attends to a range of tokens that ends with itself, so one integer a token describes the mask.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from moe_gg.integrations.step.hooks import foreign_hook
from moe_gg.integrations.step.padding import BLOCK
from moe_gg.layers.checks import autocast_dtype
from moe_gg.layers.modules import attributes

NAME = "moe_gg"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_DROPOUTS = ("attention_dropout", "attn_pdrop")
_make_mask: ContextVar[Callable[..., object]] = ContextVar("make_mask")


class Mask(NamedTuple):
    """With no `first`, each token attends to all before it in its sequence."""

    first: Tensor | None = None  # [L]: the first token that each token attends to, in every sequence
    blocks: BlockMask | None = None


class Traits(NamedTuple):
    """What a model's own attention does that ours must match."""

    needs_blocks: bool  # even whole sequences need `flex_attention`: for sinks, or for capped scores
    flash: bool  # it looks for documents even beside a mask of ones
    padding_attends: bool  # a token that may attend to nothing attends to everything
    rope_by_length: bool  # the batch's largest position sets the rotary embedding's frequencies


def traits_of(backbone: Any) -> Traits:
    implementation = backbone.config._attn_implementation
    sinks = any(isinstance(getattr(each, "sinks", None), Tensor) for each in backbone.modules())
    ropes = "".join(str(vars(each).get("rope_type", "")) for each in backbone.modules())
    return Traits(
        needs_blocks=sinks or bool(getattr(backbone.config, "attn_logit_softcapping", None)),
        flash="flash" in implementation,
        padding_attends=implementation == "eager" and not sinks,
        rope_by_length="dynamic" in ropes or "longrope" in ropes,
    )


def mixes_otherwise(backbone: Any, layer: nn.Module, index: int) -> bool:
    """Say whether tokens reach each other in this layer by another way than attention."""
    kinds = getattr(backbone.config, "layer_types", None) or ()
    recurrent = index < len(kinds) and any(word in kinds[index] for word in ("linear", "mamba", "conv"))
    return recurrent or any(isinstance(each, nn.Conv1d) for each in layer.modules())


def obstacle(backbone: Any, layers: nn.ModuleList) -> str | None:
    """Say why a family's masks cannot be replaced. If flash attention can serve it, they can."""
    config, kinds = backbone.config, set(getattr(backbone.config, "layer_types", None) or ())
    if any(mixes_otherwise(backbone, layer, index) for index, layer in enumerate(layers)):
        return "some layers are recurrent or convolutional, so sequences cannot share a row"
    flags = (
        getattr(backbone, name, False) for name in ("_supports_flash_attn", "_supports_attention_backend")
    )
    if not all(flags) or kinds - _ATTENTION_LAYERS or not getattr(config, "is_causal", True):
        return "its masks are more than causal ones with a window"
    if any(vars(each).get(name) for each in layers.modules() for name in _DROPOUTS):
        return "it has dropout, which flex_attention lacks"
    if source := foreign_hook([*backbone.modules()][1:]):
        return f"a hook from {source} would see the batch in another shape"
    return None


@functools.cache
def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, lambda **given: _make_mask.get()(**given))


def chosen(config: object) -> contextlib.AbstractContextManager[None]:
    """Make the model's layers call `attend`. Outside, as in `generate()`, they keep their own attention."""
    return attributes(config, _attn_implementation_internal=NAME)


@contextlib.contextmanager
def masks_from(make_mask: Callable[..., object]) -> Iterator[None]:
    token = _make_mask.set(make_mask)
    try:
        yield
    finally:
        _make_mask.reset(token)


def mask_for(
    first: Tensor | None,
    always_blocks: bool,
    *,
    q_length: int,
    device: torch.device,
    local_size: int | None = None,
    **_: object,
) -> Mask:
    """Make the mask for one kind of layer. transformers gives the keyword arguments."""
    window = local_size if local_size is not None and local_size < q_length else None
    if first is None and window is None and not always_blocks:
        return Mask()
    places = torch.arange(q_length, device=device, dtype=torch.int32)
    first = torch.zeros_like(places) if first is None else first.int()
    first = first if window is None else torch.maximum(first, places - window + 1)
    return Mask(first, _block_mask(first) if first.is_cuda else None)


def _block_mask(first: Tensor) -> BlockMask:
    """List the tiles that each tile reads. `first` never decreases, so its ends in a tile decide."""
    tiles = torch.arange(len(first) // BLOCK, device=first.device)
    whole = (tiles < tiles[:, None]) & (tiles * BLOCK >= first[BLOCK - 1 :: BLOCK, None])
    partly = (tiles <= tiles[:, None]) & (tiles >= first[::BLOCK, None] // BLOCK) & ~whole

    def listed(read: Tensor) -> tuple[Tensor, Tensor]:
        order = read.int().argsort(dim=1, descending=True, stable=True)
        return read.sum(1).int()[None, None], order.int()[None, None]

    def attends(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[query])

    return BlockMask.from_kv_blocks(*listed(partly), *listed(whole), BLOCK_SIZE=BLOCK, mask_mod=attends)


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, *,
    scaling: float | None = None, s_aux: Tensor | None = None, softcap: float | None = None, **_: object,
) -> tuple[Tensor, None]:  # fmt: skip
    """Attend on [B, heads, L, dim], as transformers' interface asks. `s_aux` holds the heads' sinks."""
    dtype, grouped = autocast_dtype(query) or query.dtype, query.shape[1] != key.shape[1]
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    first, blocks = attention_mask
    if first is None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=grouped)
    elif blocks is None or min(q.shape[-1], v.shape[-1]) < 16:
        out = attend_torch(q, k, v, first, scaling, s_aux, softcap)
    else:
        flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
        capped = None if softcap is None else lambda score, *_: softcap * torch.tanh(score / softcap)
        out, aux = flex(q, k, v, capped, blocks, scaling, grouped, return_aux=AuxRequest(lse=True))
        if s_aux is not None:  # a sink is one more term of the softmax's sum, with no value
            out = (out * torch.sigmoid(aux.lse - s_aux[:, None].float())[..., None]).to(dtype)
    return out.transpose(1, 2).contiguous(), None


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def attend_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    """The fallback, for CPUs: `flex_attention` has no backward there."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    places = torch.arange(q.shape[2], device=q.device)
    scores = scores.masked_fill((places > places[:, None]) | (places < first[:, None]), -torch.inf)
    # With no sink, one of the least weight takes the whole of a token that attends to nothing.
    sinks = scores.new_full((1,), torch.finfo(scores.dtype).min) if sinks is None else sinks.float()
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return scores.softmax(3)[..., :-1].to(v.dtype) @ v


class _Answer(Exception):
    """Carries what a mask has shown out of the model's forward pass."""


def separates_documents(forward: Callable[..., object], backbone: Any) -> bool:
    """Ask the model whether two tokens at position 0 see each other. No layer runs."""
    device = backbone.get_input_embeddings().weight.device

    def answer(mask_function: Callable[..., Tensor], **_: object) -> None:
        zero = torch.zeros((), dtype=torch.int64, device=device)
        raise _Answer(not mask_function(zero, zero, zero + 1, zero))

    zeros = torch.zeros(1, 2, dtype=torch.int64, device=device)
    try:
        with chosen(backbone.config), masks_from(answer), torch.no_grad():
            forward(input_ids=zeros, position_ids=zeros, use_cache=False)
    except _Answer as found:
        return found.args[0]
    return False
