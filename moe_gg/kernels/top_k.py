"""From router logits to chosen experts and their weights, and back to the logits' gradient.

Weights come from log scores, so renormalising is a softmax over the K chosen and never divides 0 by 0.
Ties go to the lowest id and NaN ranks last, so any floats give K distinct experts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gg.kernels.runtime import cdiv, launch, narrow, power_of_two, tl, triton

SCORES = ("softmax", "sigmoid", "sqrt_softplus")


@triton.jit
def _softplus(z):
    # Kahan's log1p: the quotient cancels the rounding of 1 + u.
    u = tl.exp(-tl.abs(z))
    rounded = (1.0 + u) - 1.0
    log1p = tl.where(rounded == 0.0, u, tl.log(1.0 + u) * (u / tl.where(rounded == 0.0, 1.0, rounded)))
    return tl.maximum(z, 0.0) + log1p


@triton.jit
def _log_scores(z, SCORE: tl.constexpr):
    """The log of each score; for softmax, up to a constant of the row."""
    if SCORE == "sigmoid":
        z = -_softplus(-z)
    elif SCORE == "sqrt_softplus":
        z = 0.5 * tl.where(z < -20.0, z, tl.log(_softplus(tl.where(z < -20.0, 0.0, z))))
    return z


@triton.jit
def _log_score_slope(z, SCORE: tl.constexpr):
    if SCORE == "sigmoid":
        return tl.sigmoid(-z)
    else:
        z = tl.where(z < -20.0, -20.0, z)  # the slope has reached 1/2
        return 0.5 * tl.sigmoid(z) / _softplus(z)


@triton.jit
def _softmax(z):
    powers = tl.exp(z - tl.max(z, 1)[:, None])
    return powers / tl.sum(powers, 1)[:, None]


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
        scores = powers / total
    elif SCORE == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = tl.sqrt(_softplus(logits))

    keys = _ranked(scores + tl.load(bias_ptr + experts, experts < E, 0.0).to(tl.float32))
    keys = tl.where(experts < E, keys, float("-inf"))
    if TOP_GROUPS < GROUPS:
        keys = _keep_best_groups(keys, experts, E, GROUPS, TOP_GROUPS, GROUP_TOP)
    ids = tl.zeros((BLOCK_T, BLOCK_K), tl.int32)
    for slot in range(K):
        expert = _first_largest(keys, experts)[1]
        keys = tl.where(experts == expert, float("-inf"), keys)
        ids = tl.where(slots == slot, expert, ids)

    chosen = tl.where(slots < K, _log_scores(tl.load(rows_ptr + ids), SCORE), float("-inf"))
    if RENORMALIZE:
        weights = _softmax(chosen)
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
            dlog -= _softmax(logits) * tl.sum(dchosen, 1)[:, None]
        else:
            dlog *= _log_score_slope(logits, SCORE)
    dlogits = narrow(dlog, dlogits_ptr.dtype.element_ty)
    tl.store(dlogits_ptr + tokens * E + experts, dlogits, (tokens < T) & (experts < E))
    if load_ptr is not None:
        flat = tl.reshape(tl.where(weights == weights, ids, -1), (BLOCK_T * BLOCK_K,))
        counts = tl.histogram(flat, BLOCK_E, mask=flat >= 0).to(tl.int64)
        tl.atomic_add(load_ptr + tl.arange(0, BLOCK_E), counts, counts > 0, sem="relaxed")


def top_k(
    logits: Tensor, bias: Tensor, k: int, score: str, renormalize: bool, scale: float,
    groups: int, top_groups: int, group_top: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """int64 ids [T, K], best first, and their fp32 weights, from fp32 logits [T, E] and a bias [E]."""
    T, E = logits.shape
    ids, weights = logits.new_empty((T, k), dtype=torch.int64), logits.new_empty((T, k))
    block_e = max(32, power_of_two(E))
    block_t = max(1, 1024 // block_e)  # H100, 16384 x 128: 13 us with one warp, 30 us with four
    launch(
        _top_k_kernel, (cdiv(T, block_t),), logits.device,
        logits.contiguous(), bias.contiguous(), ids, weights, T, scale,
        E, k, score, renormalize, groups, top_groups, group_top, block_t, block_e, power_of_two(k),
        num_warps=1,
    )  # fmt: skip
    return ids, weights


def top_k_backward(
    dweights: Tensor, weights: Tensor, ids: Tensor, logits: Tensor, load: Tensor | None,
    score: str, renormalize: bool, scale: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The logits' gradient in `dtype`. Adds `load_of` the slots to the int64 `load`, if given."""
    (T, E), k = logits.shape, ids.shape[1]
    dlogits = logits.new_empty((T, E), dtype=dtype)
    block_e = max(32, power_of_two(E))
    block_t = max(1, 4096 // block_e)
    launch(
        _top_k_backward_kernel, (cdiv(T, block_t),), logits.device,
        dweights.contiguous(), weights.contiguous(), ids.contiguous(), logits.contiguous(), load, dlogits,
        T, scale, E, k, score, renormalize, block_t, block_e, power_of_two(k),
    )  # fmt: skip
    return dlogits


def log_scores(logits: Tensor, score: str) -> Tensor:
    """The log of every expert's score."""
    if score == "softmax":
        return logits.log_softmax(-1)
    if score == "sigmoid":
        return F.logsigmoid(logits)
    return 0.5 * torch.where(logits < -40, logits, F.softplus(logits.clamp(min=-40), threshold=40).log())


def log_score_slope(logits: Tensor, score: str) -> Tensor:
    """The derivative of `log_scores`, for the scores that depend on one logit each."""
    if score == "sigmoid":
        return (-logits).sigmoid()
    return 0.5 * (F.logsigmoid(logits) - 2 * log_scores(logits, score)).exp()


def slot_weights(logits: Tensor, ids: Tensor, score: str, renormalize: bool, scale: float) -> Tensor:
    """The weights of the given ids: 0 for an id outside [0, E)."""
    real = (ids >= 0) & (ids < logits.shape[1])
    chosen = log_scores(logits, score).gather(1, ids.where(real, 0)).where(real, -torch.inf)
    return ((chosen.softmax(-1) if renormalize else chosen.exp()) * scale).where(real, 0)


def slot_counts(ids: Tensor, num_experts: int) -> Tensor:
    """Slots per expert [..., E], from ids [..., slots]."""
    real = (ids >= 0) & (ids < num_experts)
    return ids.new_zeros((*ids.shape[:-1], num_experts)).scatter_add(-1, ids.where(real, 0), real.long())


def load_of(ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """Slots per expert [E]. A token that has overflowed chose nothing: its NaN logits name the lowest ids."""
    return slot_counts(ids.masked_fill(weights.isnan(), -1).flatten(), num_experts)


@torch.library.custom_op("moe_gg::count_in_backward", mutates_args=("total",))
def count_in_backward(total: Tensor, amount: Tensor, gradient: Tensor) -> None:
    """`total += amount`. Unless it seems to need a gradient, a compiler may read `total` in forward."""
    total.add_(amount)


def _ranked_torch(keys: Tensor) -> Tensor:
    return keys.where(keys > -1e38, -1e38)


def _largest(keys: Tensor, k: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :k].contiguous()


def top_k_torch(
    logits: Tensor, bias: Tensor, k: int, score: str, renormalize: bool, scale: float,
    groups: int, top_groups: int, group_top: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if score == "sqrt_softplus":
        scores = F.softplus(logits).sqrt()
    else:
        scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    keys = _ranked_torch(scores + bias)
    if top_groups < groups:
        members = keys.unflatten(1, (groups, -1))
        group_keys = _ranked_torch(members.topk(group_top).values.sum(-1))
        kept = slot_counts(_largest(group_keys, top_groups), groups) > 0
        keys = members.where(kept[..., None], -torch.inf).flatten(1)
    ids = _largest(keys, k)
    return ids, slot_weights(logits, ids, score, renormalize, scale)


def top_k_backward_torch(
    dweights: Tensor, weights: Tensor, ids: Tensor, logits: Tensor, load: Tensor | None,
    score: str, renormalize: bool, scale: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    real = (ids >= 0) & (ids < logits.shape[1])
    dchosen = (weights * dweights).where(real, 0)
    if renormalize:
        dchosen = dchosen - weights * dchosen.sum(-1, keepdim=True) / scale
    dlog = torch.zeros_like(logits).scatter_add(1, ids.where(real, 0), dchosen.where(real, 0))
    if score != "softmax":
        dlog = dlog * log_score_slope(logits, score)
    elif not renormalize:
        dlog = dlog - logits.softmax(-1) * dchosen.sum(-1, keepdim=True)
    if load is not None:
        count_in_backward(load, load_of(ids, weights, logits.shape[1]), dweights)
    return dlog.to(dtype)


top_k_op = torch.library.custom_op("moe_gg::top_k", top_k, mutates_args=())
top_k_backward_op = torch.library.custom_op("moe_gg::top_k_backward", top_k_backward, mutates_args=("load",))


@top_k_op.register_fake
def _(logits: Tensor, bias: Tensor, k: int, *rule: object) -> tuple[Tensor, Tensor]:
    return logits.new_empty((logits.shape[0], k), dtype=torch.int64), logits.new_empty((logits.shape[0], k))


@top_k_backward_op.register_fake
def _(
    dweights: Tensor, weights: Tensor, ids: Tensor, logits: Tensor, load: Tensor | None,
    score: str, renormalize: bool, scale: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return logits.new_empty(logits.shape, dtype=dtype)
