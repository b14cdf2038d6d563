"""The router against a plain statement of its rules, and on logits that break naive ones."""

import copy
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from ops import opcheck
from support import relative_error

from moe_gg import RoutingConfig, set_aux_loss_scale
from moe_gg.kernels.router import logits as products
from moe_gg.kernels.router import top_k as steps
from moe_gg.kernels.router.scores import SCORES as SCORE_NAMES
from moe_gg.kernels.router.scores import Rule
from moe_gg.layers.router.module import Router

SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: F.softplus(z).sqrt(),
}
RULES = {  # experts, top-k, config
    "default": (8, 2, RoutingConfig()),
    "softmax_raw": (12, 3, RoutingConfig(renormalize=False, scale=2.0)),
    "softmax_groups_by_max": (12, 3, RoutingConfig(groups=3, top_groups=2, group_top=1)),
    "sigmoid_groups": (20, 4, RoutingConfig("sigmoid", scale=2.5, groups=5, top_groups=2)),
    "sigmoid_raw": (5, 1, RoutingConfig("sigmoid", renormalize=False)),
    "sqrt_softplus": (6, 6, RoutingConfig("sqrt_softplus", scale=1.5)),
    "sqrt_softplus_raw": (130, 5, RoutingConfig("sqrt_softplus", renormalize=False)),
}


def plain_route(logits, bias, k, config, ids=None):
    scores = SCORES[config.score](logits)
    if ids is None:
        members = (scores + bias).unflatten(1, (config.groups, -1))
        rating = members.topk(config.group_top).values.sum(-1)
        cut = rating.topk(config.top_groups).values[:, -1:]
        ids = members.masked_fill((rating < cut)[..., None], -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    return ids, config.scale * weights / (weights.sum(-1, keepdim=True) if config.renormalize else 1)


def logits_router(experts, k, config, backend, device):
    """A router whose logits are its input."""
    router = Router(experts, experts, k, config, backend=backend, device=device)
    torch.nn.init.eye_(router.weight)
    return router


@pytest.mark.parametrize("replay", [False, True], ids=["chosen", "replayed"])
@pytest.mark.parametrize("rule", RULES)
def test_ids_weights_and_gradients(rule, replay, backend, device, dirty_memory):
    experts, k, config = RULES[rule]
    router = Router(24, experts, k, config, backend=backend, device=device)
    router.selection_bias.normal_(std=0.1)
    x = (3 * torch.randn(70, 24, device=device)).requires_grad_()
    given_ids = torch.randint(experts, (70, k), device=device) if replay else None  # with repeats
    upstream = torch.randn(70, k, device=device)
    ids, weights = router(x, expert_ids=given_ids)
    weights.backward(upstream)

    x64, w64 = (t.detach().double().requires_grad_() for t in (x, router.weight))
    want_ids, want = plain_route(x64 @ w64.T, router.selection_bias, k, config, given_ids)
    want.backward(upstream.double())
    assert torch.equal(ids, want_ids)
    assert relative_error(weights, want) < 2e-6
    assert relative_error(x.grad, x64.grad) < 1e-5
    assert relative_error(router.weight.grad, w64.grad) < 1e-5
    assert torch.equal(router.tally.pending, ids.flatten().bincount(minlength=experts))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_logits_are_fp32_under_autocast_and_no_copy_of_x_is_saved(weight_dtype, backend, device):
    router = Router(256, 16, 4, RoutingConfig(), backend=backend, device=device, dtype=weight_dtype)
    x = torch.randn(40, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        with torch.autocast(device, torch.bfloat16):
            ids, weights = router(x)
    weights[:, 0].sum().backward()
    x64, w64 = (t.detach().double().requires_grad_() for t in (x, router.weight))
    want_ids, want = plain_route(x64 @ w64.T, 0, 4, RoutingConfig())
    want[:, 0].sum().backward()
    assert torch.equal(ids, want_ids) and weights.dtype == torch.float32
    assert relative_error(weights, want) < 1e-5
    assert relative_error(x.grad, x64.grad) < 6e-3 and relative_error(router.weight.grad, w64.grad) < 6e-3
    assert all(t is x or t is router.weight or t.numel() <= 40 * 16 for t in saved)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    row=st.lists(
        st.floats(width=32) | st.sampled_from([float("nan"), -200.0, 0.0]), min_size=12, max_size=12
    ),
    score=st.sampled_from(SCORE_NAMES),
    top_groups=st.sampled_from([1, 3]),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_floats_give_distinct_eligible_experts(row, score, top_groups, backend, device):
    choose = steps.top_k if backend == "triton" else steps.top_k_torch
    logits, bias = torch.tensor([row], device=device), torch.zeros(12, device=device)
    ids = choose(logits, bias, Rule(4, score, groups=3, top_groups=top_groups))[0][0].tolist()
    assert len(set(ids)) == 4 and all(0 <= expert < 12 for expert in ids)
    assert len({expert // 4 for expert in ids}) <= top_groups


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_token_stays_nan_and_leaves_the_others_alone(score, backend, device):
    router = logits_router(8, 2, RoutingConfig(score), backend, device)
    x = torch.randn(5, 8, device=device)
    clean_ids, clean = router(x)
    x[0] = torch.nan
    ids, weights = router(x)
    assert ids[0].tolist() == [0, 1] and weights[0].isnan().all()
    assert torch.equal(ids[1:], clean_ids[1:]) and torch.equal(weights[1:], clean[1:])


@pytest.mark.parametrize("logit", [-200.0, 0.0, 200.0])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_equal_logits_go_to_the_lowest_ids_with_finite_gradients(score, logit, backend, device):
    router = logits_router(8, 2, RoutingConfig(score, groups=4, top_groups=2), backend, device)
    x = torch.full((3, 8), logit, device=device, requires_grad=True)
    ids, weights = router(x)
    weights[:, 0].sum().backward()
    x64 = x.detach().double().requires_grad_()
    plain_route(x64, 0, 2, router.config, ids)[1][:, 0].sum().backward()
    assert ids.tolist() == [[0, 1]] * 3
    assert relative_error(weights, torch.full_like(weights, 0.5)) < 1e-6
    assert (x.grad - x64.grad).abs().max() < 1e-6


def test_padding_is_not_routed_counted_or_read(backend, device):
    config = RoutingConfig(balance_loss=0.1, sequence_loss=0.2, z_loss=0.3, capacity_factor=1.0)
    padded = Router(16, 4, 2, config, backend=backend, device=device)
    set_aux_loss_scale(padded, 1)
    alone = copy.deepcopy(padded)
    x = torch.randn(2, 140, 16, device=device)
    mask = torch.zeros(2, 140, dtype=torch.bool, device=device)
    mask[1, 2:] = True
    ids, weights = padded(x.where(mask[..., None], torch.nan), mask=mask)
    want_ids, want = alone(x[mask])
    weights.square().sum().backward()
    want.square().sum().backward()
    real = mask.flatten()
    assert (ids[~real] == -1).all() and not weights[~real].any()
    assert torch.equal(ids[real], want_ids) and relative_error(weights[real], want) < 1e-6
    assert relative_error(padded.weight.grad, alone.weight.grad) < 1e-5
    assert torch.equal(padded.tally.pending, alone.tally.pending)
    assert relative_error(padded.tally.losses, alone.tally.losses) < 1e-5


def test_capacity_keeps_each_experts_first_slots(backend, device):
    router = logits_router(4, 2, RoutingConfig(capacity_factor=1.1), backend, device)
    x = torch.tensor([[3.0, 2, 0, 0]] * 4 + [[3.0, 0, 2, 0]], device=device, requires_grad=True)
    ids, weights = router(x)  # ceil(1.1 * 5 * 2 / 4) = 3 slots an expert
    weights[:, 0].sum().backward()
    assert ids.tolist() == [[0, 1]] * 3 + [[-1, -1], [-1, 2]]
    assert torch.equal(weights > 0, ids >= 0) and weights[4, 1].item() == pytest.approx(weights[0, 1].item())
    assert x.grad[:3].any() and not x.grad[3:].any()
    assert router.tally.dropped == 3 and router.tally.pending.tolist() == [5, 4, 1, 0]


def test_replay_under_a_capacity_repeats_the_weights_gradients_and_counts(backend, device):
    config = RoutingConfig(capacity_factor=1.0, balance_loss=0.1)
    first = Router(16, 8, 3, config, backend=backend, device=device)
    set_aux_loss_scale(first, 1)
    second, x = copy.deepcopy(first), torch.randn(64, 16, device=device) + 1
    ids, weights = first(x)
    again_ids, again = second(x, expert_ids=ids)
    for each in weights, again:
        each.square().sum().backward()
    assert (ids == -1).any() and torch.equal(again_ids, ids) and relative_error(again, weights) < 1e-6
    assert relative_error(second.weight.grad, first.weight.grad) < 1e-5
    assert (
        torch.equal(second.tally.pending, first.tally.pending) and second.tally.dropped == first.tally.dropped
    )
    assert relative_error(second.eval()(x, expert_ids=ids)[1], weights) < 1e-6
    second.selection_bias.normal_()
    assert torch.equal(second.train()(x, expert_ids=ids)[0], ids)


def test_evaluation_drops_nothing(backend, device):
    router = logits_router(4, 2, RoutingConfig(capacity_factor=0.5), backend, device).eval()
    ids, weights = router(torch.tensor([[3.0, 3, 0, 0]] * 8, device=device))
    assert ids.tolist() == [[0, 1]] * 8 and weights.tolist() == [[0.5, 0.5]] * 8


def test_top_1_must_say_whether_to_renormalise():
    for config in RoutingConfig(), replace(RoutingConfig(), z_loss=0.1), copy.deepcopy(RoutingConfig()):
        with pytest.raises(ValueError, match="top_k=1.*renormalize"):
            Router(4, 8, 1, config)
        assert config.renormalize and asdict(config)["renormalize"] is True
    for renormalize in False, True:
        router = Router(4, 8, 1, RoutingConfig(renormalize=renormalize))
        router(torch.randn(5, 4))[1].sum().backward()
        assert router.weight.grad.any() != renormalize


def test_replayed_ids_outside_the_range_get_no_weight(backend, device):
    router = logits_router(4, 2, RoutingConfig(), backend, device)
    x = torch.randn(3, 4, device=device, requires_grad=True)
    _, weights = router(x, expert_ids=torch.tensor([[2, 4], [-1, 2**32 + 1], [0, 1]], device=device))
    weights[:, 0].sum().backward()
    assert weights[:2].tolist() == [[1, 0], [0, 0]]
    assert x.grad[2].any() and not x.grad[:2].any()
    assert router.tally.pending.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (0, 3, 8)])
def test_no_tokens_give_zero_gradients(shape, backend, device):
    config = RoutingConfig(balance_loss=1, sequence_loss=1, z_loss=1, capacity_factor=1, groups=2)
    router = Router(8, 4, 2, config, backend=backend, device=device)
    set_aux_loss_scale(router, 1)
    ids, weights = router(torch.randn(shape, device=device))
    weights.sum().backward()
    assert ids.shape == (0, 2) and not router.weight.grad.any() and router.tally.losses.isfinite().all()


def test_second_derivatives_are_refused(backend, device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    weights = logits_router(4, 2, RoutingConfig(), backend, device)(x)[1]
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(weights.square().sum(), x, create_graph=True)


def test_ops_pass_opcheck(device):
    config = RoutingConfig("sigmoid", groups=2, balance_loss=0.1)
    router, x = Router(16, 8, 2, config, backend="triton", device=device), torch.randn(5, 16, device=device)
    set_aux_loss_scale(router, 1)
    checked = opcheck(lambda: router(x)[1].square().sum().backward())
    assert checked == {"router_logits", "top_k", "top_k_backward", "add_losses"}


EVERYTHING = RoutingConfig(
    "sigmoid", groups=2, capacity_factor=1.0, balance_loss=0.1, sequence_loss=0.2, z_loss=0.01
)


@pytest.mark.slow_except("default")
@pytest.mark.parametrize("config", [RoutingConfig(), EVERYTHING], ids=["default", "everything"])
def test_compiles_whole_and_once_for_all_token_counts(config, backend, device):
    torch.compiler.reset()
    eager = Router(16, 8, 2, config, backend=backend, device=device, dtype=torch.bfloat16)
    set_aux_loss_scale(eager, 1)
    router = copy.deepcopy(eager)
    compiled = torch.compile(router, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        xs = [torch.randn(2, tokens, 16, device=device, dtype=torch.bfloat16) for tokens in (5, 7, 11)]
        for x in xs:
            torch._dynamo.mark_dynamic(x, 1)
        for each in compiled, eager:  # several forwards before one backward, as when a layer is reused
            sum(each(x)[1].square().sum() for x in xs).backward()
    assert relative_error(router.weight.grad, eager.weight.grad) < 1e-2
    assert torch.equal(router.tally.pending, eager.tally.pending) and router.tally.pending.sum() == 92
    assert router.tally.dropped == eager.tally.dropped
    assert relative_error(router.tally.losses, eager.tally.losses) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "tanh"}, "score must be one of"),
        ({"renormalize": "false"}, "renormalize"),
        ({"scale": 0}, "scale"),
        ({"capacity_factor": -1.0}, "capacity_factor"),
        ({"z_loss": float("nan")}, "z_loss"),
        ({"bias_rate": "0.1"}, "bias_rate"),
        ({"groups": 0}, "groups"),
        ({"groups": 2, "top_groups": 3}, "top_groups=3"),
        ({"groups": 3}, "does not divide num_experts=8"),
        ({"groups": 8}, "top_k=2 is more than the 1"),
    ],
)
def test_bad_configs_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Router(4, 8, 2, RoutingConfig(**options))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(3, 5), {}, r"x must have shape \[..., 4\]"),
        (torch.ones(3, 4).numpy(), {}, "x must be a tensor"),
        (torch.ones(3, 4), {"mask": [1, 1, 1]}, "mask must be a tensor"),
        (torch.ones(3, 4), {"expert_ids": [[0, 1]] * 3}, "expert_ids must be a tensor"),
        (torch.ones(3, 4).long(), {}, "x must be floating point"),
        (torch.ones(3, 4, device="meta"), {}, "x is on meta"),
        (torch.ones(2, 3, 4), {"mask": torch.ones(3, 2).bool()}, r"mask must have shape \[2, 3\]"),
        (torch.ones(3, 4), {"mask": torch.zeros(3)}, "mask must hold booleans"),
        (torch.ones(3, 4), {"expert_ids": torch.zeros(3, 3).long()}, r"expert_ids must have shape \[3, 2\]"),
        (torch.ones(3, 4), {"expert_ids": torch.zeros(3, 2)}, "expert_ids must hold integers"),
    ],
)
def test_bad_inputs_are_named(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Router(4, 8, 2, RoutingConfig())(x, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_small_products_have_a_kernel_of_their_own(dtype, device, dirty_memory, monkeypatch):
    monkeypatch.delattr(products, "matmul_torch")
    x, w = (torch.randn(rows, 200, device=device, dtype=torch.bfloat16) for rows in (37, 70))
    for a, b in (x, w.T), (x.T, x[:, :5]), (x[:1, :70], w):
        got = products.matmul(a, b, dtype)
        assert got.dtype == dtype
        assert relative_error(got, a.double() @ b.double()) < (1e-6 if dtype == torch.float32 else 3e-3)
