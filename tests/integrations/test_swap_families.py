"""A swapped model computes what the stock one does, for 26 families; and our router what theirs do."""

import copy

import pytest
import torch
from support import relative_error

import moe_gg
from moe_gg import RoutingConfig
from moe_gg.layers.router.module import Router

tiny_models = pytest.importorskip("tiny_models")
UNFUSED = {"dbrx", "jetmoe", "aria_text"}  # Aria is fused once transformers puts it on the interface


def logits_and_gradients(model):
    torch.manual_seed(1)  # PhiMoE samples its routing
    ids = torch.randint(3, tiny_models.VOCAB, (2, 12)).to(model.device)
    model.zero_grad()
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    return {"logits": out.logits} | {
        name: p.grad for name, p in model.named_parameters() if p.grad is not None
    }


def assert_same(got, want, tolerance):
    assert got.keys() == want.keys()
    for name in want:
        if want[name].abs().max() > 1e-7:  # some gradients are zero but for rounding
            assert relative_error(got[name], want[name]) < tolerance, name
        else:
            assert got[name].abs().max() < 1e-6, name


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_fp32_matches_eager(family, device):
    model = tiny_models.build(family).to(device)
    parameters, keys = [*model.parameters()], [*model.state_dict()]
    want = logits_and_gradients(model)
    report = moe_gg.swap(model, backend="torch")
    assert not report.unrecognised and (family in UNFUSED or all(layer.fused for layer in report.layers))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [*model.state_dict()] == keys
    assert_same(logits_and_gradients(model), want, 1e-4)

    moe_gg.swap(model, "fp8", backend="torch")  # shows that the swapped code is what runs
    assert 1e-4 < relative_error(logits_and_gradients(model)["logits"], want["logits"]) < 0.5
    moe_gg.unswap(model)
    assert_same(logits_and_gradients(model), want, 1e-5)


def test_transposed_interleaved_clamped_experts_match_eager_through_triton(device):
    model = tiny_models.build("gpt_oss", num_hidden_layers=1, num_local_experts=3, intermediate_size=32).to(
        device
    )
    want = logits_and_gradients(model)
    assert moe_gg.swap(model, backend="triton").layers[0].backend == "triton"
    assert_same(logits_and_gradients(model), want, 1e-4)


class ReplayTopK(torch.overrides.TorchFunctionMode):
    """Records each top-k's choices, then repeats them, since one flipped choice outweighs all rounding."""

    def __init__(self):
        self.recorded, self.replaying = [], None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        if self.replaying is None:
            self.recorded.append((args[0].detach(), result.indices))
            return result
        scores = args[0].detach().float().nan_to_num(0, 0, 0)
        shapes = scores.shape, result.indices.shape
        alike = [(seen, ids) for seen, ids in self.recorded if (seen.shape, ids.shape) == shapes]
        _, ids = min(alike, key=lambda pair: relative_error(scores, pair[0].nan_to_num(0, 0, 0)))
        return torch.return_types.topk((args[0].gather(-1, ids), ids))


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_bf16_is_as_accurate_as_eager_and_fp8_trains(family):
    # PhiMoE's routing is not a top-k that can be replayed: one layer keeps its inputs the same.
    model = tiny_models.build(family, **{"num_hidden_layers": 1} if family == "phimoe" else {})
    model = model.to("cuda", torch.bfloat16)
    with ReplayTopK() as routing:
        exact = logits_and_gradients(copy.deepcopy(model).float())
        routing.replaying = True
        eager = logits_and_gradients(model)
        assert moe_gg.swap(model).layers[0].backend == "triton"
        ours = logits_and_gradients(model)
    for name, want in exact.items():
        if want.numel() >= 64 and want.abs().max() > 1e-7:  # a few numbers' error is too noisy to compare
            allowed = 2 if want.numel() > tiny_models.HIDDEN else 3
            assert relative_error(ours[name], want) < allowed * relative_error(eager[name], want), name

    moe_gg.swap(model.float(), "fp8")
    ids, losses = torch.randint(3, tiny_models.VOCAB, (2, 12), device="cuda"), []
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.dim() == 3 or family == "dbrx"], lr=3e-3
    )
    for _ in range(2):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            losses.append(model(ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0] - 0.05


@pytest.mark.parametrize(
    ("family", "options", "config"),
    [
        ("mixtral", {}, RoutingConfig()),
        ("qwen3_moe", {}, RoutingConfig()),
        ("qwen3_moe", {"norm_topk_prob": False}, RoutingConfig(renormalize=False)),
        ("deepseek_v2", {}, RoutingConfig("softmax", False, 2.5, groups=4, top_groups=2, group_top=1)),
        ("deepseek_v3", {}, RoutingConfig("sigmoid", True, 2.5, groups=4, top_groups=2)),
    ],
)
def test_our_router_gives_their_ids_and_weights(family, options, config, backend, device):
    theirs = tiny_models.build(family, **options).model.layers[-1].mlp.gate.to(device)
    ours = Router(tiny_models.HIDDEN, tiny_models.EXPERTS, 2, config, backend=backend, device=device)
    bias = getattr(theirs, "e_score_correction_bias", torch.zeros(tiny_models.EXPERTS))
    ours.load_state_dict({"weight": theirs.weight, "selection_bias": bias})
    x = torch.randn(2, 50, tiny_models.HIDDEN, device=device)
    (ids, weights), (_, want, want_ids) = ours(x), theirs(x)
    (ids, order), (want_ids, want_order) = ids.sort(), want_ids.sort()
    assert torch.equal(ids, want_ids)
    assert relative_error(weights.gather(1, order), want.gather(1, want_order)) < 1e-6
