"""Addressing and packing tokens for expert parallelism, against a Python loop."""

import pytest
import torch

from moe_gg.kernels import dispatch
from moe_gg.kernels.plan import make_plan
from moe_gg.runtime.target import target_of

CASES = {  # T, D, K, L, P, and the dtypes of x and p
    "odd sizes": (50, 259, 3, 2, 4, torch.bfloat16, torch.float32),
    "one rank": (9, 16, 4, 8, 1, torch.float32, torch.bfloat16),
    "more ranks than lanes": (20, 8, 1, 1, 40, torch.float16, torch.float16),
    "no tokens": (0, 16, 2, 2, 2, torch.bfloat16, torch.float32),
}


@pytest.mark.parametrize("case", CASES)
def test_each_rank_gets_its_tokens_once_and_in_order(case, backend, device, dirty_memory):
    T, D, K, L, P, x_dtype, p_dtype = CASES[case]
    x, p = torch.randn(T, D, device=device).to(x_dtype), torch.rand(T, K, device=device).to(p_dtype)
    ids = torch.randint(-1, L * P + 1, (T, K), device=device)
    ids[::7, 0] += 2**32
    target = target_of(x.device, backend)
    ranks, counts = target.pick(dispatch.address, dispatch.address_torch)(ids, L, P)
    plan = make_plan(ranks, P, T * min(P, K), target)
    packed = target.pick(dispatch.pack, dispatch.pack_torch)(x, p, ids, plan, L)

    tokens, local, wanted_counts = [], [], []
    for rank in range(P):
        own = [[i - rank * L if i // L == rank else -1 for i in row] for row in ids.tolist()]
        sent = [t for t in range(T) if max(own[t]) >= 0]
        tokens, local = tokens + sent, local + [own[t] for t in sent]
        wanted_counts.append([len(sent), sum(i >= 0 for row in own for i in row)])
    got_x, got_p, got_ids = dispatch.fields(packed[: len(tokens)], x, p)
    assert counts.tolist() == wanted_counts and packed.shape[1] % 128 == 0
    assert torch.equal(got_x, x[tokens]) and torch.equal(got_p, p[tokens]) and got_ids.tolist() == local
