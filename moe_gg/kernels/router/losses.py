"""The router's auxiliary losses, computed wholly in backward: their values, and their gradient.

A loss returned from forward would have no gradient under reentrant checkpointing. Both balancing losses are
linear in the probabilities, with a slope per expert that the slot counts give.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gg.kernels.language import narrow
from moe_gg.kernels.router import scores
from moe_gg.kernels.router.scores import Routing, log_scores, softmax
from moe_gg.kernels.router.top_k import count_in_backward, slot_counts
from moe_gg.runtime import tl, triton
from moe_gg.runtime.crossing import crosses
from moe_gg.runtime.launch import cdiv, launch, power_of_two

LOSSES = ("balance_loss", "sequence_loss", "z_loss")


@crosses
class Losses(NamedTuple):
    sequences: tuple[int, int] | Tensor  # how many, and their length; or, for the fallback, each token's [T]
    mask: Tensor | None  # [T]: which tokens are real
    scale: Tensor  # [1]
    coefficients: tuple[float, float, float]  # of the LOSSES
    score: str


@triton.jit
def _block(mask_ptr, S, BLOCK_T: tl.constexpr):
    """Returns this program's sequence and tokens, which of them exist, and which are not masked."""
    blocks = tl.cdiv(S, BLOCK_T)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    places = tl.program_id(0) % blocks * BLOCK_T + tl.arange(0, BLOCK_T)
    tokens, inside = sequence * S + places, places < S
    real = inside
    if mask_ptr is not None:
        real = tl.load(mask_ptr + tokens, inside, 0) != 0
    return sequence, tokens, inside, real


@triton.jit(do_not_specialize=["S"])
def _count_kernel(
    ids_ptr, mask_ptr, counts_ptr, S,
    E: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A row of counts is E slot counts, then real tokens. Row 0 has the totals, then non-empty sequences."""
    sequence, tokens, _, real = _block(mask_ptr, S, BLOCK_T)
    slots, experts = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_E)
    ids = tl.load(ids_ptr + tokens[:, None] * K + slots, real[:, None] & (slots < K), -1)
    ids = tl.reshape(tl.where((ids >= 0) & (ids < E), ids, -1).to(tl.int32), (BLOCK_T * BLOCK_K,))
    counts, num_real = tl.histogram(ids, BLOCK_E, mask=ids >= 0), tl.sum(real.to(tl.int32))
    own_ptr = counts_ptr + (sequence + 1) * (E + 2)
    tl.atomic_add(own_ptr + experts, counts, counts > 0, sem="relaxed")
    tl.atomic_add(counts_ptr + experts, counts, counts > 0, sem="relaxed")
    tl.atomic_add(counts_ptr + E, num_real, sem="relaxed")
    first = (tl.atomic_add(own_ptr + E, num_real, sem="relaxed") == 0) & (num_real > 0)
    tl.atomic_add(counts_ptr + E + 1, first.to(tl.int32), sem="relaxed")


@triton.jit
def _slope(row_ptr, E: tl.constexpr, BLOCK_E: tl.constexpr):
    experts = tl.arange(0, BLOCK_E)
    counts = tl.load(row_ptr + experts, experts < E, 0).to(tl.float32)
    return (counts * (E / (tl.maximum(tl.sum(counts), 1.0) * tl.maximum(tl.load(row_ptr + E), 1))))[None, :]


@triton.jit(do_not_specialize=["S"])
def _losses_kernel(
    dlogits_ptr, logits_ptr, mask_ptr, counts_ptr, scale_ptr, out_ptr, parts_ptr, S, balance, sequence, z,
    E: tl.constexpr, SCORE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    index, tokens, inside, real = _block(mask_ptr, S, BLOCK_T)
    experts = tl.arange(0, BLOCK_E)[None, :]
    at, inside, real = tokens[:, None] * E + experts, inside[:, None] & (experts < E), real[:, None]
    logits = tl.where(experts < E, tl.load(logits_ptr + at, real & (experts < E), 0.0), float("-inf"))
    num_real, num_sequences = tl.load(counts_ptr + E), tl.load(counts_ptr + E + 1)

    probs = tl.where(real, softmax(log_scores(logits, SCORE)), 0.0)
    overall = _slope(counts_ptr, E, BLOCK_E)
    own = _slope(counts_ptr + (index + 1) * (E + 2), E, BLOCK_E) / tl.maximum(num_sequences, 1)
    balance_parts, sequence_parts = tl.sum(probs * overall, 1)[:, None], tl.sum(probs * own, 1)[:, None]
    gradient = probs * (balance * (overall - balance_parts) + sequence * (own - sequence_parts))
    if SCORE != "softmax":
        gradient *= scores.log_score_slope(logits, SCORE)

    shift = tl.max(logits, 1)[:, None]
    powers = tl.exp(logits - shift)
    total = tl.sum(powers, 1)[:, None]
    log_total = tl.where(real, shift + tl.log(total), 0.0)
    share = log_total / tl.maximum(num_real, 1)
    gradient += powers * (2 * z * share / total)

    gradient = tl.load(dlogits_ptr + at, inside, 0.0) + tl.load(scale_ptr) * gradient
    tl.store(out_ptr + at, narrow(gradient, out_ptr.dtype.element_ty), inside)
    parts_ptr += 4 * tl.program_id(0).to(tl.int64)
    tl.store(parts_ptr, tl.sum(balance_parts))
    tl.store(parts_ptr + 1, tl.sum(sequence_parts))
    tl.store(parts_ptr + 2, tl.sum(log_total * share))
    tl.store(parts_ptr + 3, ((tl.program_id(0) == 0) & (num_real > 0)).to(tl.float32))


@triton.jit(do_not_specialize=["num_parts"])
def _sum_kernel(parts_ptr, sums_ptr, num_parts, BLOCK: tl.constexpr):
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)
    acc = tl.zeros((BLOCK, 4), tl.float32)
    for first in range(0, num_parts, BLOCK):
        acc += tl.load(parts_ptr + 4 * (first + rows) + columns[None, :], first + rows < num_parts, 0.0)
    values = tl.sum(acc, 0)
    finite = tl.sum(tl.abs(values), 0) < float("inf")
    tl.store(sums_ptr + columns, tl.load(sums_ptr + columns) + tl.where(finite, values, 0.0))


def add_losses(dlogits: Tensor, routing: Routing, sums: Tensor, losses: Losses, dtype: torch.dtype) -> Tensor:
    """Returns `dlogits` [T, E] plus the gradient of the losses.

    `sums` [4] gains the three losses' values, and 1 if there was a real token; or nothing, if one overflowed.
    """
    (logits, ids, _), ((B, S), mask, scale, coefficients, score) = routing, losses
    E, k, mask = logits.shape[1], ids.shape[1], None if mask is None else mask.contiguous()
    block_e = max(32, power_of_two(E))
    block_t = max(1, 1024 // block_e)
    programs = B * cdiv(S, block_t)
    counts = logits.new_zeros((B + 1, E + 2), dtype=torch.int32)
    out, parts = logits.new_empty(logits.shape, dtype=dtype), logits.new_empty((programs, 4))
    counting = ids.contiguous(), mask, counts, S, E, k, 128, block_e, power_of_two(k)
    launch(_count_kernel, (B * cdiv(S, 128),), logits.device, *counting)
    arguments = dlogits.contiguous(), logits.contiguous(), mask, counts, scale, out, parts, S, *coefficients
    launch(_losses_kernel, (programs,), logits.device, *arguments, E, score, block_t, block_e, num_warps=1)
    launch(_sum_kernel, (1,), logits.device, parts, sums, programs, 1024)
    return out


def _document_counts(ids_TK: Tensor, real_T: Tensor, documents_T: Tensor, E: int) -> tuple[Tensor, ...]:
    """Counts, for each token, its document's slots per expert and real tokens; and the non-empty documents.

    Only the device knows the number of documents, so there is room for one a token.
    """
    counts_TE = slot_counts(ids_TK, E)
    counts_TE = torch.zeros_like(counts_TE).index_add(0, documents_T, counts_TE)
    tokens_T = torch.zeros_like(documents_T).index_add(0, documents_T, real_T.long())
    return counts_TE[documents_T], tokens_T[documents_T, None], (tokens_T > 0).sum()


def add_losses_torch(
    dlogits: Tensor, routing: Routing, sums: Tensor, losses: Losses, dtype: torch.dtype
) -> Tensor:
    documents, mask, scale, (balance, sequence, z), score = losses
    sequences = (1, dlogits.shape[0]) if isinstance(documents, Tensor) else documents
    logits, ids = routing.logits.unflatten(0, sequences), routing.ids.unflatten(0, sequences)
    E = dlogits.shape[1]
    real = (logits.new_ones(sequences, dtype=torch.bool) if mask is None else mask.view(sequences))[..., None]
    ids = ids.where(real, -1)
    counts, tokens = slot_counts(ids.flatten(1), E)[:, None], real.sum(1, keepdim=True)
    own_counts, own_tokens, number = counts, tokens, (tokens > 0).sum()
    if isinstance(documents, Tensor):
        own_counts, own_tokens, number = _document_counts(ids[0], real.flatten(), documents, E)

    def slope(counts: Tensor, tokens: Tensor) -> Tensor:
        return E * counts.to(logits.dtype) / (counts.sum(-1, keepdim=True) * tokens).clamp(min=1)

    probs = scores.log_scores_torch(logits, score).softmax(-1).where(real, 0)
    overall, own = slope(counts.sum(0), tokens.sum()), slope(own_counts, own_tokens) / number.clamp(min=1)
    balance_parts, sequence_parts = ((probs * each).sum(-1, keepdim=True) for each in (overall, own))
    gradient = probs * (balance * (overall - balance_parts) + sequence * (own - sequence_parts))
    if score != "softmax":
        gradient = gradient * scores.log_score_slope_torch(logits, score)

    log_total = logits.logsumexp(-1, keepdim=True).where(real, 0)
    share = log_total / tokens.sum().clamp(min=1)
    gradient = gradient + (logits.softmax(-1) * (2 * z * share)).where(real, 0)
    totals = [each.sum() for each in (balance_parts, sequence_parts, log_total * share)]
    values = torch.stack([*totals, real.any().to(logits.dtype)]).float()
    count_in_backward(sums, values.where(values.isfinite().all(), 0), dlogits)
    return (dlogits + scale * gradient.flatten(0, 1)).to(dtype)
