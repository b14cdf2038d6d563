"""What `swap` recognises, refuses and reports."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from support import relative_error
from torch import nn

import moe_gg
from moe_gg import Activation, reference
from moe_gg.integrations.swap.activation import recognise

tiny_models = pytest.importorskip("tiny_models")
moe = pytest.importorskip("transformers.integrations.moe")
Loop = tiny_models.Loop
FIRST, SECOND = (f"model.layers.{layer}.mlp.experts" for layer in range(2))
IDS = torch.arange(3, 27).view(2, 12)


@moe.use_experts_implementation
class Interfaced(Loop):
    pass


def interfaced(gate=None):
    return Interfaced(types.SimpleNamespace(_experts_implementation="eager"), gate)


def with_activation(activation):
    experts = interfaced()
    vars(experts)["_apply_gate"] = experts.gate = activation
    return experts


def with_norm():
    experts = interfaced()
    experts.has_post_expert_norm, experts.gain = True, nn.Parameter(torch.randn(4, 16))
    experts._apply_post_expert_norm = lambda y, ids: F.rms_norm(y, (16,)) * experts.gain[ids]
    return experts


class LearnedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(()))  # SwiGLU, until it is trained

    def forward(self, h):
        gate, up = h.chunk(2, -1)
        return gate * (self.alpha * gate).sigmoid() * up


def clamped_after(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate).clamp(max=3) * up.clamp(-3, 3)


KNOWN_GATES = [
    *map(Activation.load, ["swiglu", "geglu", "reglu", "relu2", "gelu", "silu"]),
    *(Activation(limit=limit) for limit in (10.0, 3000.0)),
    Activation("gelu_tanh"),
    Activation(limit=7.0, alpha=1.702, offset=1.0, interleaved=True),
    Activation("gelu", limit=0.5, offset=-0.5),
    Activation(gated=False, alpha=1.702),
]
NEAR_MISSES = {
    "clamped after": clamped_after,
    "flipped": lambda h: Activation()(h.flip(-1)),
    "scaled": lambda h: 1.001 * Activation()(h),
    "result clamped": lambda h: Activation()(h).clamp(max=500),
    "clamped from below": lambda h: Activation()(h.clamp(min=-20)),
    "zeros": lambda h: h[:, :3] * 0,
}


@pytest.mark.parametrize("activation", KNOWN_GATES, ids=str)
def test_known_gates_are_recognised_exactly(activation):
    assert recognise(activation, 6, activation.gated) == activation


@pytest.mark.parametrize("gate", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_are_not(gate):
    assert recognise(gate, 6, True) is None


@pytest.mark.parametrize(
    ("build", "path"),
    [
        (lambda: with_activation(Activation("gelu", limit=2.0)), "fused"),
        (lambda: Loop(None, Activation(limit=2.0)), "fused"),
        (lambda: interfaced(clamped_after), "unfused (the activation has code of its own)"),
        (lambda: with_activation(LearnedGate()), "unfused (the activation may be learned)"),
        (with_norm, "unfused (a norm follows each expert)"),
    ],
    ids=["interface", "off_interface", "unknown_gate", "learned_gate", "post_norm"],
)
def test_unseen_families_with_sentinels_and_an_idle_expert(build, path, device, dirty_memory):
    experts = build().to(device)
    x, weights = (torch.randn(9, width, device=device, requires_grad=True) for width in (16, 3))
    ids = torch.tensor([0, 2, 3, 4], device=device)[torch.randint(4, (9, 3))]  # 4 is on another rank

    def run():
        out = experts(x, ids, weights)
        return out, *torch.autograd.grad(out.square().sum(), [x, weights, *experts.parameters()])

    want, report = run(), moe_gg.swap(experts)
    assert report.layers[0].path == path and path in str(report)
    assert all(relative_error(got, each) < 1e-5 for got, each in zip(run(), want, strict=True))
    nothing = experts(x[:0], ids[:0], weights[:0])
    assert not any(g.any() for g in torch.autograd.grad(nothing.sum(), [*experts.parameters()]))


def test_the_clamp_survives():
    experts = tiny_models.build("deepseek_v4", swiglu_limit=10.0).model.layers[1].mlp.experts
    nn.init.constant_(experts.gate_up_proj, 20 / tiny_models.HIDDEN)
    nn.init.constant_(experts.down_proj, 1 / tiny_models.WIDTH)
    assert moe_gg.swap(experts).layers[0].activation == Activation(limit=10.0)
    out = experts(torch.ones(1, tiny_models.HIDDEN), torch.zeros(1, 1).long(), torch.ones(1, 1))
    assert out[0, 0].item() == pytest.approx(99.995, abs=1e-3)


class ScalesItsInput(Loop):
    def forward(self, x, ids, weights):
        loop, slots = super().forward, zip(ids.split(1, 1), weights.split(1, 1), strict=True)
        return sum(loop(x * p, i, p**0) for i, p in slots)


def test_swapping_nothing_is_an_error():
    with pytest.raises(ValueError, match="nothing to swap in Linear"):
        moe_gg.swap(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="nothing to swap"):
        moe_gg.swap(ScalesItsInput(None))
    with pytest.raises(ValueError, match="names every"):
        moe_gg.swap(tiny_models.build("qwen3_moe"), skip="experts")


def test_the_report_lists_every_layer():
    model = tiny_models.build("qwen3_moe")
    model.odd = type("OddExperts", (ScalesItsInput,), {})(None)
    assert str(moe_gg.swap(model, "fp8", skip=["layers.0"])).splitlines() == [
        "moe_gg swapped 1 of 3 expert modules",
        "  fused; fp8, emulated; backend torch; adapter interface",
        f"    {SECOND}",
        "  skipped, left as they were",
        f"    {FIRST}",
        "  not recognised, left as they were",
        "    odd",
    ]


@pytest.mark.parametrize("skip", ["layers.0", [0], ["*s.0.mlp"], (FIRST,)])
def test_a_skipped_layer_is_untouched_even_if_swapped_before(skip):
    model = tiny_models.build("qwen3_moe")
    want = model(IDS, output_hidden_states=True).hidden_states
    moe_gg.swap(model, "nvfp4")
    assert moe_gg.swap(model, "fp8", skip=skip).skipped == (FIRST,)
    got = model(IDS, output_hidden_states=True).hidden_states
    assert torch.equal(got[1], want[1]) and 1e-4 < relative_error(got[2], want[2]) < 0.1


def test_a_model_that_shares_the_config_is_not_switched():
    model = tiny_models.build("qwen3_moe")
    other = type(model)(model.config)
    want = other(IDS).logits
    moe_gg.swap(model, "fp8")
    assert torch.equal(other(IDS).logits, want) and other.config._experts_implementation == "eager"


def bypass(model):
    experts = model.get_submodule(SECOND)
    experts.forward = types.MethodType(lambda self, x, ids, weights: x, experts)


def quantise(model):
    experts = model.get_submodule(SECOND)
    experts.gate_up_proj.data = experts.gate_up_proj.data.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (bypass, {}, f"cannot swap {SECOND}: its forward bypasses.*skip="),
        (quantise, {}, f"cannot swap {SECOND}: its weights are already quantised"),
        (id, {"skip": ["layers.10"]}, "skip='layers.10' matches no experts"),
        (id, {"recipe": "fp7"}, "recipe must be"),
        (id, {"backend": "cuda"}, "backend must be"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(spoil, options, message):
    model = tiny_models.build("qwen3_moe")
    spoil(model)
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        moe_gg.swap(model, **options)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "dbrx"])
def test_unswap_leaves_no_trace(family):
    model = tiny_models.build(family)
    before = [dict(vars(module)) for module in model.modules()]
    moe_gg.swap(model)
    moe_gg.swap(model, "fp8")
    moe_gg.unswap(model)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize("hooks_first", [False, True])
def test_adapters_keep_accelerates_hooks(hooks_first):
    hooks = pytest.importorskip("accelerate.hooks")
    experts, calls = Loop(None), []
    hook = hooks.ModelHook()
    hook.post_forward = lambda module, out: calls.append(1) or out
    inputs = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    want = experts(*inputs)
    steps = [lambda: moe_gg.swap(experts, "fp8"), lambda: hooks.add_hook_to_module(experts, hook)]
    for step in steps[:: -1 if hooks_first else 1]:
        step()
    assert 1e-3 < relative_error(experts(*inputs), want) < 0.2
    moe_gg.unswap(experts)
    assert torch.equal(experts(*inputs), want) and len(calls) == 2


def test_our_own_layers_change_recipe():
    layer, x = moe_gg.MoE(32, 32, 4, 2, shared_hidden_dim=32), torch.randn(8, 32)
    fp8 = moe_gg.MoE(32, 32, 4, 2, shared_hidden_dim=32, recipe="fp8")
    fp8.load_state_dict(copy.deepcopy(layer.state_dict()))
    want = layer(x)
    assert [each.name for each in moe_gg.swap(layer, "fp8").layers] == ["experts", "shared"]
    assert torch.equal(layer(x), fp8(x)) and not torch.equal(layer(x), want)
    moe_gg.unswap(layer)
    assert torch.equal(layer(x), want)


def test_one_slot_with_unit_weights_as_expert_parallelism_sends():
    experts = interfaced()
    moe_gg.swap(experts)
    for tokens in 1, 7:
        inputs = torch.randn(tokens, 16), torch.randint(4, (tokens, 1)), torch.ones(tokens, 1)
        want = reference.moe_experts(*inputs, experts.gate_up_proj, experts.down_proj)
        assert relative_error(experts(*inputs), want) < 1e-5
