"""The router's kernels, for the default rule and for DeepSeek's."""

import torch

from moe_gg.kernels.dense import product
from moe_gg.kernels.router_losses import add_losses
from moe_gg.kernels.top_k import top_k, top_k_backward


def case_products(capability):
    x, w, dlogits = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(64, 512), (128, 512), (64, 128)])
    for a, b, dtype in (x, w.T, torch.float32), (dlogits, w, x.dtype), (dlogits.T, x, x.dtype):
        product(a, b, dtype)
        yield "mma"


def case_top_k(capability):
    rules = (128, "softmax", True, 1, 1), (256, "sigmoid", True, 8, 4), (60, "sqrt_softplus", False, 1, 1)
    for experts, score, renormalize, groups, top_groups in rules:
        logits, load = torch.empty(64, experts), torch.zeros(experts, dtype=torch.int64)
        ids, weights = top_k(logits, torch.zeros(experts), 8, score, renormalize, 1.0, groups, top_groups, 2)
        yield None
        top_k_backward(weights, weights, ids, logits, load, score, renormalize, 1.0, torch.bfloat16)
        yield None
        mask = torch.ones(1, 64, dtype=torch.bool) if groups > 1 else None
        add_losses(
            logits[None],
            logits[None],
            ids[None],
            mask,
            torch.ones(1),
            torch.zeros(4),
            [0.1] * 3,
            score,
            torch.bfloat16,
        )
        yield None
