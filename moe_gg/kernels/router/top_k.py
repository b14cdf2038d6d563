"""From router logits to chosen experts and their weights, and back to the logits' gradient.

Weights come from log scores, so renormalising is a softmax over the K chosen and never divides 0 by 0.
Ties go to the lowest id and NaN ranks last, so any floats give K distinct experts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.kernels.language import narrow
from moe_gg.kernels.router import scores
from moe_gg.kernels.router.scores import Routing, Rule, log_scores, softmax, softplus
from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import cdiv, launch, power_of_two


@triton.jit
def _first_largest(keys, labels):
    """Each row's largest key, and the lowest label that has it."""
    largest = tl.max(keys, 1)[:, None]
    return largest, tl.min(tl.where(keys == largest, labels, 1 << 30), 1)[:, None]


@triton.jit
def _ranked(keys):
    """NaN and -inf become finite and last, which leaves -inf to mean "not eligible"."""
    return tl.where(keys > -1e38, keys, -1e38)


@triton.jit
def _keep_best_groups(
    keys, experts, E: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr
):
    group_of = experts // (E // GROUPS)
    group_keys = tl.full(keys.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        members = tl.where(group_of == group, keys, float("-inf"))
        total = tl.zeros((keys.shape[0], 1), tl.float32)
        for _ in tl.static_range(GROUP_TOP):
            largest, expert = _first_largest(members, experts)
            members = tl.where(experts == expert, float("-inf"), members)
            total += largest
        group_keys = tl.where(group_of == group, _ranked(total), group_keys)
    for _ in range(TOP_GROUPS):
        best = _first_largest(group_keys, group_of)[1]
        group_keys = tl.where(group_of == best, float("-inf"), group_keys)
    return tl.where(group_keys == float("-inf"), keys, float("-inf"))


@triton.jit(do_not_specialize=["T"])
def _top_k_kernel(
    logits_ptr, bias_ptr, ids_ptr, weights_ptr, T, scale,
    E: tl.constexpr, K: tl.constexpr, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts, slots = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    rows_ptr = logits_ptr + tl.minimum(tokens, T - 1) * E
    logits = tl.load(rows_ptr + experts, experts < E, float("-inf"))
    if SCORE == "softmax":
        shift = tl.max(logits, 1)[:, None]
        powers = tl.exp(logits - shift)
        total = tl.sum(powers, 1)[:, None]
        values = powers / total
    elif SCORE == "sigmoid":
        values = tl.sigmoid(logits)
    else:
        values = tl.sqrt(softplus(logits))

    keys = _ranked(values + tl.load(bias_ptr + experts, experts < E, 0.0).to(tl.float32))
    keys = tl.where(experts < E, keys, float("-inf"))
    if TOP_GROUPS < GROUPS:
        keys = _keep_best_groups(keys, experts, E, GROUPS, TOP_GROUPS, GROUP_TOP)
    ids = tl.zeros((BLOCK_T, BLOCK_K), tl.int32)
    for slot in range(K):
        expert = _first_largest(keys, experts)[1]
        keys = tl.where(experts == expert, float("-inf"), keys)
        ids = tl.where(slots == slot, expert, ids)

    chosen = tl.where(slots < K, log_scores(tl.load(rows_ptr + ids), SCORE), float("-inf"))
    if RENORMALIZE:
        weights = softmax(chosen)
    elif SCORE == "softmax":
        weights = tl.exp(chosen - shift) / total
    else:
        weights = tl.exp(chosen)
    inside = (tokens < T) & (slots < K)
    tl.store(ids_ptr + tokens * K + slots, ids, inside)
    tl.store(weights_ptr + tokens * K + slots, weights * scale, inside)


@triton.jit(do_not_specialize=["T"])
def _top_k_backward_kernel(
    dweights_ptr, weights_ptr, ids_ptr, logits_ptr, load_ptr, dlogits_ptr, T, scale,
    E: tl.constexpr, K: tl.constexpr, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts, slots = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    at, inside = tokens * K + slots, (tokens < T) & (slots < K)
    ids = tl.load(ids_ptr + at, inside, -1)
    ids = tl.where((ids >= 0) & (ids < E), ids, -1).to(tl.int32)
    weights = tl.load(weights_ptr + at, inside, 0.0)
    dchosen = tl.where(ids >= 0, weights * tl.load(dweights_ptr + at, inside, 0.0), 0.0)
    if RENORMALIZE:
        dchosen -= weights * (tl.sum(dchosen, 1)[:, None] / scale)

    dlog = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)  # the gradient of every log score
    for slot in range(K):
        expert = tl.sum(tl.where(slots == slot, ids, 0), 1)[:, None]
        dlog += tl.where(experts == expert, tl.sum(tl.where(slots == slot, dchosen, 0.0), 1)[:, None], 0.0)
    if SCORE != "softmax" or not RENORMALIZE:
        logits = tl.load(logits_ptr + tl.minimum(tokens, T - 1) * E + experts, experts < E, float("-inf"))
        if SCORE == "softmax":
            dlog -= softmax(logits) * tl.sum(dchosen, 1)[:, None]
        else:
            dlog *= scores.log_score_slope(logits, SCORE)
    dlogits = narrow(dlog, dlogits_ptr.dtype.element_ty)
    tl.store(dlogits_ptr + tokens * E + experts, dlogits, (tokens < T) & (experts < E))
    if load_ptr is not None:
        flat = tl.reshape(tl.where(weights == weights, ids, -1), (BLOCK_T * BLOCK_K,))
        counts = tl.histogram(flat, BLOCK_E, mask=flat >= 0).to(tl.int64)
        tl.atomic_add(load_ptr + tl.arange(0, BLOCK_E), counts, counts > 0, sem="relaxed")


def top_k(logits: Tensor, bias: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """Chooses int64 ids [T, K], best first, and their fp32 weights, from fp32 logits [T, E] and bias [E]."""
    (T, E), (k, score, renormalize, scale, *grouping) = logits.shape, rule
    ids, weights = logits.new_empty((T, k), dtype=torch.int64), logits.new_empty((T, k))
    block_e = max(32, power_of_two(E))
    block_t = max(1, 1024 // block_e)  # H100, 16384 x 128: 13 us with one warp, 30 us with four
    arguments = logits.contiguous(), bias.contiguous(), ids, weights, T, scale
    constants = E, k, score, renormalize, *grouping, block_t, block_e, power_of_two(k)
    launch(_top_k_kernel, (cdiv(T, block_t),), logits.device, *arguments, *constants, num_warps=1)
    return ids, weights


def top_k_backward(
    dweights: Tensor, routing: Routing, load: Tensor | None, rule: Rule, dtype: torch.dtype
) -> Tensor:
    """Returns the logits' gradient in `dtype`, and adds each expert's slots to the int64 `load`, if given."""
    T, E = routing.logits.shape
    dlogits = routing.logits.new_empty((T, E), dtype=dtype)
    block_e = max(32, power_of_two(E))
    block_t = max(1, 4096 // block_e)
    arguments = *(t.contiguous() for t in (dweights, *routing[::-1])), load, dlogits, T, rule.scale
    constants = E, rule.k, rule.score, rule.renormalize, block_t, block_e, power_of_two(rule.k)
    launch(_top_k_backward_kernel, (cdiv(T, block_t),), dlogits.device, *arguments, *constants)
    return dlogits


def slot_weights(logits: Tensor, ids: Tensor, rule: Rule) -> Tensor:
    """The weights of the given ids: 0 for an id outside [0, E)."""
    real = (ids >= 0) & (ids < logits.shape[1])
    chosen = scores.log_scores_torch(logits, rule.score).gather(1, ids.where(real, 0)).where(real, -torch.inf)
    return ((chosen.softmax(-1) if rule.renormalize else chosen.exp()) * rule.scale).where(real, 0)


def slot_counts(ids: Tensor, num_experts: int) -> Tensor:
    """Counts the slots of each expert [..., E], from ids [..., slots]."""
    real = (ids >= 0) & (ids < num_experts)
    return ids.new_zeros((*ids.shape[:-1], num_experts)).scatter_add(-1, ids.where(real, 0), real.long())


def load_of(ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """Counts slots per expert [E]. A token with NaN weights counts for none: its ids are just the lowest."""
    return slot_counts(ids.masked_fill(weights.isnan(), -1).flatten(), num_experts)


@torch.library.custom_op("moe_gg::count_in_backward", mutates_args=("total",))
def count_in_backward(total: Tensor, amount: Tensor, gradient: Tensor) -> None:
    """Does `total += amount`. The unused `gradient` keeps a compiler from reading `total` in forward."""
    total.add_(amount)


def _ranked_torch(keys: Tensor) -> Tensor:
    return keys.where(keys > -1e38, -1e38)


def _largest(keys: Tensor, k: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :k].contiguous()


def top_k_torch(logits: Tensor, bias: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    k, score, _, _, groups, top_groups, group_top = rule
    if score == "sqrt_softplus":
        values = F.softplus(logits).sqrt()
    else:
        values = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    keys = _ranked_torch(values + bias)
    if top_groups < groups:
        members = keys.unflatten(1, (groups, -1))
        group_keys = _ranked_torch(members.topk(group_top).values.sum(-1))
        kept = slot_counts(_largest(group_keys, top_groups), groups) > 0
        keys = members.where(kept[..., None], -torch.inf).flatten(1)
    ids = _largest(keys, k)
    return ids, slot_weights(logits, ids, rule)


def top_k_backward_torch(
    dweights: Tensor, routing: Routing, load: Tensor | None, rule: Rule, dtype: torch.dtype
) -> Tensor:
    (logits, ids, weights), (_, score, renormalize, scale, *_) = routing, rule
    real = (ids >= 0) & (ids < logits.shape[1])
    dchosen = (weights * dweights).where(real, 0)
    if renormalize:
        dchosen = dchosen - weights * dchosen.sum(-1, keepdim=True) / scale
    dlog = torch.zeros_like(logits).scatter_add(1, ids.where(real, 0), dchosen.where(real, 0))
    if score != "softmax":
        dlog = dlog * scores.log_score_slope_torch(logits, score)
    elif not renormalize:
        dlog = dlog - logits.softmax(-1) * dchosen.sum(-1, keepdim=True)
    if load is not None:
        count_in_backward(load, load_of(ids, weights, logits.shape[1]), dweights)
    return dlog.to(dtype)
