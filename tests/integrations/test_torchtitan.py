"""The override against torchtitan's own RoutedExperts."""

from dataclasses import dataclass

import pytest
import torch
from support import relative_error

pytest.importorskip("torchtitan")

import torch_remat as remat  # noqa: E402
from torchtitan.config.override import OverrideConfig, apply_overrides  # noqa: E402
from torchtitan.models.base.module import Module  # noqa: E402
from torchtitan.models.common import activation  # noqa: E402
from torchtitan.models.common.linear import GroupedLinear  # noqa: E402
from torchtitan.models.common.moe import RoutedExperts  # noqa: E402
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher  # noqa: E402


class Model(Module):
    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        experts: RoutedExperts.Config


class Converted(GroupedLinear):
    @dataclass(kw_only=True, slots=True)
    class Config(GroupedLinear.Config):
        pass


def build(gate=activation.SwiGLU, linear=GroupedLinear, **override):
    experts = RoutedExperts.Config(
        w13=linear.Config(group_size=4, in_features=32, out_features=48, num_linears=2),
        w2=linear.Config(group_size=4, in_features=48, out_features=32),
        token_dispatcher=LocalTokenDispatcher.Config(num_experts=4, top_k=2),
        activation_fn=gate.Config(),
    )
    config = Model.Config(experts=experts)
    if override:
        apply_overrides(
            OverrideConfig(imports=[("moe_gg.integrations.torchtitan.routed_experts", override)]), config
        )
    module = config.experts.build()
    torch.manual_seed(1)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def run(module, device, wrap=lambda forward: forward):
    torch.manual_seed(2)
    x, scores = (torch.randn(20, width, device=device, requires_grad=True) for width in (32, 2))
    ids = torch.rand(20, 3, device=device).topk(2).indices  # the last expert is idle
    out = wrap(module.to(device))(x, scores, ids, ids.flatten().bincount(minlength=4))
    out.backward(torch.randn_like(out))
    return out, x.grad, scores.grad, *(parameter.grad for parameter in module.parameters())


def worst(got, want):
    return max(relative_error(a, b) for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("gate", [activation.SwiGLU, activation.ClampedSwiGLU, activation.SiTUGLU])
def test_matches_torchtitan(gate, backend, device):
    ours, theirs = build(gate, backend=backend), build(gate)
    assert (ours.activation is None) == (gate is activation.SiTUGLU)
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    # At a clamp, a rounding of h switches a gradient on or off.
    assert worst(run(ours, device), run(theirs, device)) < (
        0.06 if gate is activation.ClampedSwiGLU else 0.015
    )


def test_the_recipe_reaches_the_experts(device):
    assert 0.02 < worst(run(build(recipe="fp8"), device), run(build(), device)) < 0.15


@pytest.mark.parametrize("saved", [[], ["*"]], ids=["recomputed", "saved"])
def test_selective_checkpointing(saved, device):
    module = build(recipe="bf16")
    module.configure_remat_regions(saved)
    assert worst(run(module, device, remat.checkpoint()), run(build(recipe="bf16"), device)) < 1e-6


def test_converted_linears_are_refused():
    with pytest.raises(ValueError, match="would bypass Converted"):
        build(linear=Converted, recipe="bf16")


class Doubled(activation.SwiGLU):
    def __call__(self, gate_up, *, offsets=None):
        return 2 * self._activation_fn(*gate_up.unbind(-2))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.activation_fn, "alpha", 0.3),
        lambda module: setattr(module, "activation_fn", Doubled(None)),
    ],
    ids=["setting", "own_call"],
)
def test_an_activation_changed_later_is_followed(change, device):
    ours, theirs = (build(activation.ClampedSwiGLU, **options) for options in ({"recipe": "bf16"}, {}))
    change(ours), change(theirs)
    assert worst(run(ours, device), run(theirs, device)) < 0.06


def test_hooks_on_a_bypassed_projection_are_refused(device):
    module = build(recipe="bf16")
    module.w2.register_forward_hook(lambda module, args, out: 2 * out)
    with pytest.raises(ValueError, match="would bypass the hooks"):
        run(module, device)
