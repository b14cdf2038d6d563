"""The MoE module: its parameters, and how it joins the router, the experts and the shared expert."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import relative_error

import moe_gg
from moe_gg import MoE, RoutingConfig, reference


def random_layer(**options):
    layer = MoE(24, 40, 4, 2, bias=True, shared_hidden_dim=16, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def test_checkpoint_keys():
    shapes = {key: list(value.shape) for key, value in random_layer().state_dict().items()}
    assert shapes == {
        "router.weight": [4, 24],
        "router.selection_bias": [4],
        "experts.gate_up_proj": [4, 80, 24],
        "experts.down_proj": [4, 24, 40],
        "experts.gate_up_proj_bias": [4, 80],
        "experts.down_proj_bias": [4, 24],
        "shared.gate_up_proj": [32, 24],
        "shared.down_proj": [24, 16],
        "shared.gate_up_proj_bias": [32],
        "shared.down_proj_bias": [24],
    }
    ungated = MoE(24, 40, 4, 2, activation="relu2", recipe="nvfp4")
    assert [*ungated.state_dict()] == [
        "router.weight",
        "router.selection_bias",
        "experts.up_proj",
        "experts.down_proj",
    ]


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_output_and_gradients_match_the_reference(activation, backend, device):
    layer = random_layer(activation=activation, backend=backend, device=device)
    exact = copy.deepcopy(layer).double()
    x, upstream = torch.randn(2, 2, 9, 24, device=device)
    x, x64 = x.clone().requires_grad_(), x.double().requires_grad_()
    out = layer(x)
    out.backward(upstream)

    w_up, w_down, b_up, b_down = exact.experts.weights()
    want = reference.moe(
        x64, exact.router.weight, w_up, w_down, 2, b_up=b_up, b_down=b_down, activation=activation
    )
    w_up, w_down, b_up, b_down = exact.shared.weights()
    want = want + F.linear(exact.shared.activation(F.linear(x64, w_up, b_up)), w_down, b_down)
    want.backward(upstream.double())
    assert relative_error(out, want) < 1e-5 and relative_error(x.grad, x64.grad) < 1e-5
    for (name, ours), theirs in zip(layer.named_parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5, name


def test_padding_gives_zeros_and_no_gradient(backend, device):
    padded = random_layer(backend=backend, device=device)
    alone = copy.deepcopy(padded)
    x, mask = torch.randn(2, 5, 24, device=device), torch.rand(2, 5, device=device) < 0.5
    out, want = padded(x.where(mask[..., None], torch.nan), mask=mask), alone(x[mask])
    out.sum().backward()
    want.sum().backward()
    assert not out[~mask].any() and relative_error(out[mask], want) < 1e-5
    for ours, theirs in zip(padded.parameters(), alone.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5


def test_the_reference_routes_in_fp32_under_autocast_and_skips_slots():
    layer, x = MoE(64, 8, 64, 4), torch.randn(500, 64)
    weights = layer.router.weight, *layer.experts.weights()[:2]
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(layer(x), reference.moe(x, *weights, 4)) < 0.01
    ids = torch.randint(-20, 84, (500, 4))
    ours, looped = layer(x, expert_ids=ids), reference.moe(x, *weights, 4, expert_ids=ids)
    assert relative_error(ours, looped) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.sum(), weights[0])[0] for y in (ours, looped))) < 1e-5


def test_replay_holds_the_routing_fixed(device):
    layer, x = random_layer(device=device), torch.randn(2, 5, 24, device=device)
    ids, before = layer.router(x)[0], layer(x)
    layer.router.selection_bias[0] = 10
    assert relative_error(layer(x), before) > 0.1
    assert relative_error(layer(x, expert_ids=ids.view(2, 5, 2).int()), before) < 1e-6


@pytest.mark.parametrize("shape", [(24,), (0, 24), (2, 0, 24), (1, 2, 3, 24)])
def test_any_leading_shape_keeps_every_parameter_in_the_graph(shape, backend, device):
    layer = random_layer(backend=backend, device=device, routing=RoutingConfig(sequence_loss=0.1))
    moe_gg.set_aux_loss_scale(layer, 1)
    out = layer(torch.randn(shape, device=device))
    out.sum().backward()
    assert out.shape == shape
    assert all(p.grad.isfinite().all() and p.grad.any() == (0 not in shape) for p in layer.parameters())


def test_numpy_numbers_and_a_recipe_set_by_name(device):
    def build(integer, real):
        torch.manual_seed(1)
        routing = RoutingConfig(scale=real(2), groups=integer(2), z_loss=real(0.5))
        return MoE(
            *map(integer, (24, 40, 4, 2)), shared_hidden_dim=integer(16), routing=routing, device=device
        )

    plain, layer, x = build(int, float), build(np.int64, np.float32), torch.randn(5, 24, device=device)
    layer.experts.recipe = "bf16"
    moe_gg.set_aux_loss_scale(torch.nn.ModuleList([plain, layer]), 1)
    assert repr(layer) == repr(plain) and torch.equal(layer(x), plain(x))


def test_assigned_settings_take_effect(device):
    routing = RoutingConfig("sigmoid", scale=2.0)
    layer, x = random_layer(device=device), torch.randn(9, 24, device=device)
    built = MoE(24, 40, 4, 3, bias=True, shared_hidden_dim=16, routing=routing, recipe="fp8", backend="torch")
    built.to(device).load_state_dict(layer.state_dict())
    layer.recipe, layer.backend, layer.routing, layer.top_k = "fp8", "torch", routing, 3
    assert torch.equal(layer(x), built(x)) and repr(layer) == repr(built)
    assert (layer.recipe.name, layer.backend, layer.routing, layer.top_k) == ("fp8", "torch", routing, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("recipe", "fp7"),
        ("backend", "cuda"),
        ("top_k", 1),
        ("routing", "sigmoid"),
        ("bias_rate", 0.1),
        ("num_experts", 8),
        ("activation", torch.nn.GELU()),
    ],
)
def test_assignments_that_could_have_no_effect_are_refused(name, value):
    layer = random_layer()
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        setattr(layer, name, value)
    assert repr(layer) == repr(random_layer())


def test_a_subclass_keeps_its_own_attributes():
    class Scaled(MoE):
        def forward(self, x):
            return self.activation(super().forward(x)) * self.scale

    layer, x = Scaled(24, 40, 4, 2), torch.randn(3, 24)
    layer.scale, layer.activation = 2, torch.nn.Tanh()
    assert torch.equal(layer(x), MoE.forward(layer, x).tanh() * 2)


def test_meta_initialisation(device, request):
    options = {"bias": True, "shared_hidden_dim": 16, "routing": RoutingConfig(z_loss=1.0)}
    with torch.device("meta"):
        layer = MoE(24, 40, 4, 2, **options)
    moe_gg.set_aux_loss_scale(layer, 0.5)
    assert layer.experts.down_proj.is_meta
    request.getfixturevalue("dirty_memory")  # only now: `with torch.device` remembers `torch.empty` for good
    layer.to_empty(device=device)
    built = MoE(24, 40, 4, 2, **options, device=device)
    moe_gg.set_aux_loss_scale(built, 0.5)
    for each in layer, built:
        torch.manual_seed(1)
        each.reset_parameters()
        each(torch.randn(6, 24, device=device)).sum().backward()
    assert all(
        torch.equal(a, b)
        for a, b in zip(layer.state_dict().values(), built.state_dict().values(), strict=True)
    )
    assert torch.equal(layer.router.weight.grad, built.router.weight.grad)
    assert moe_gg.routing_stats(layer)[""].load.sum() == 12


@pytest.mark.gpu
def test_a_step_with_every_routing_option_replays_in_a_cuda_graph():
    routing = RoutingConfig("sigmoid", True, 2.0, 2, 1, 1.0, 0.1, 0.1, 0.1, 0.01)
    layer = random_layer(routing=routing, device="cuda", dtype=torch.bfloat16)
    moe_gg.set_aux_loss_scale(layer, 1)
    eager, x = copy.deepcopy(layer), torch.randn(2, 50, 24, device="cuda", dtype=torch.bfloat16)

    def step(layer):
        gradients = torch.autograd.grad(layer(x).square().sum(), [*layer.parameters()])
        moe_gg.update_balance(layer)
        return gradients

    step(copy.deepcopy(layer))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients = step(layer)
    for scale in 1.0, 4.0:
        x.normal_()
        moe_gg.set_aux_loss_scale(torch.nn.ModuleList([layer, eager]), scale)
        graph.replay()
        assert all(torch.equal(a, b) for a, b in zip(gradients, step(eager), strict=True))
    assert torch.equal(layer.router.selection_bias, eager.router.selection_bias)
    assert moe_gg.routing_stats(layer)[""].load.sum() == 400


BAD_SIZES = {"hidden_dim": 0, "dim": 2.5, "top_k": 5, "shared_hidden_dim": -1}
BAD_CHOICES = {"routing": "softmax", "activation": "tanh", "recipe": "fp7", "backend": "cuda"}


@pytest.mark.parametrize(("name", "value"), [*BAD_SIZES.items(), *BAD_CHOICES.items()])
def test_bad_arguments_are_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        MoE(**{"dim": 8, "hidden_dim": 8, "num_experts": 4, "top_k": 2, name: value})
