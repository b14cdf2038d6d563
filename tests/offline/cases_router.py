"""The router's kernels, for the default rule and for DeepSeek's."""

import torch

from moe_gg.kernels.router.logits import matmul, router_logits
from moe_gg.kernels.router.losses import Losses, add_losses
from moe_gg.kernels.router.scores import Routing, Rule
from moe_gg.kernels.router.top_k import top_k, top_k_backward


def case_gemms(capability):
    x, w, dlogits = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(64, 512), (128, 512), (64, 128)])
    for a, b in (dlogits, w), (dlogits.T, x):
        matmul(a, b, x.dtype)
        yield "mma"


def case_logits(capability):
    """Few tokens and many must take the same instruction, or their bits could differ."""
    x, w = (torch.empty(rows, 512, dtype=torch.bfloat16) for rows in (16384, 128))
    for operands in (x[:1], w), (x, w), (x[:1], w.float()):
        router_logits(*operands)
        yield {90: "wgmma", 100: "tcgen05.mma"}.get(capability, "mma.sync")


def case_top_k(capability):
    rules = (128, "softmax", True, 1, 1), (256, "sigmoid", True, 8, 4), (60, "sqrt_softplus", False, 1, 1)
    for experts, score, renormalize, groups, top_groups in rules:
        logits, load = torch.empty(64, experts), torch.zeros(experts, dtype=torch.int64)
        rule = Rule(8, score, renormalize, 1.0, groups, top_groups)
        routing = Routing(logits, *top_k(logits, torch.zeros(experts), rule))
        yield None
        top_k_backward(routing.weights, routing, load, rule, torch.bfloat16)
        yield None
        mask = torch.ones(64, dtype=torch.bool) if groups > 1 else None
        losses = Losses((1, 64), mask, torch.ones(1), (0.1,) * 3, score)
        add_losses(logits, routing, torch.zeros(4), losses, torch.bfloat16)
        yield None
