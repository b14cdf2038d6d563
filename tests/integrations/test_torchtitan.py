"""The override against torchtitan's own RoutedExperts."""

import inspect
import runpy
import sys
from dataclasses import dataclass, make_dataclass

import pytest
import torch
from support import relative_error

torchtitan = pytest.importorskip("torchtitan")

import torch_remat as remat  # noqa: E402
from torchtitan.config.override import OverrideConfig, apply_overrides  # noqa: E402
from torchtitan.models.base.module import Module  # noqa: E402
from torchtitan.models.common import activation  # noqa: E402
from torchtitan.models.common.linear import GroupedLinear  # noqa: E402
from torchtitan.models.common.moe import RoutedExperts, token_dispatcher  # noqa: E402
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher  # noqa: E402

TAKES_A_MAP = "routing_map_TE" in inspect.signature(RoutedExperts.forward).parameters  # from 0.5 on


class Model(Module):
    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        experts: RoutedExperts.Config


class Converted(GroupedLinear):
    @dataclass(kw_only=True, slots=True)
    class Config(GroupedLinear.Config):
        pass


class SumsOnly(LocalTokenDispatcher):
    """Behaves as 0.5's HybridEP: it hands on the scores, and has spare rows whose gradient is garbage."""

    @dataclass(kw_only=True, slots=True)
    class Config(LocalTokenDispatcher.Config):
        pass

    def dispatch(self, *args):
        rows, sizes, local = super().dispatch(*args)
        scores = torch.nn.functional.pad(local.topk_scores_experts_sorted_N, (0, 8))
        metadata = token_dispatcher.EPDispatchMetadata(
            state=local.token_indices_experts_sorted_N, scores_R=scores
        )
        return torch.nn.functional.pad(rows, (0, 0, 0, 8), value=torch.nan), sizes, metadata

    def combine(self, rows, metadata, x):
        rows.register_hook(lambda grad: torch.cat([grad[:-8], grad[-8:] * torch.nan]))
        return torch.zeros_like(x).index_add(0, metadata.state, rows[:-8])


class Squashed(Module):
    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        pass

    def __init__(self, config):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.empty(32))

    def forward(self, rows):
        return torch.nn.functional.rms_norm(rows, (32,), self.gain)


def build(
    gate=activation.SwiGLU, linear=GroupedLinear, dispatcher=LocalTokenDispatcher, after=None, **override
):
    experts = RoutedExperts.Config(
        w13=linear.Config(group_size=4, in_features=32, out_features=48, num_linears=2),
        w2=linear.Config(group_size=4, in_features=48, out_features=32),
        token_dispatcher=dispatcher.Config(num_experts=4, top_k=2),
        activation_fn=gate.Config(),
        output_postprocess=after,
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
    chosen = torch.nn.functional.one_hot(ids, 4).any(1)
    out = wrap(module.to(device))(x, scores, ids, chosen if TAKES_A_MAP else chosen.sum(0))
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


@pytest.mark.skipif(not TAKES_A_MAP, reason="before 0.5, every combine applies the scores")
@pytest.mark.parametrize("after", [None, Squashed.Config()], ids=["plain", "postprocessed"])
def test_scores_that_the_dispatcher_leaves_to_the_experts(after, device):
    ours = build(dispatcher=SumsOnly, after=after, recipe="bf16")
    errors = map(relative_error, run(ours, device), run(build(after=after), device))
    assert all(error < 0.02 for error in errors)


def test_the_arguments_have_the_names_that_torchtitan_shards_them_by():
    assert inspect.signature(build(recipe="bf16").forward) == inspect.signature(build().forward)


def test_other_releases_are_refused_by_name(monkeypatch):
    monkeypatch.delitem(sys.modules, "moe_gg.integrations.torchtitan", raising=False)
    monkeypatch.setattr(torchtitan, "__version__", "0.9.1")
    monkeypatch.setattr(token_dispatcher, "EPDispatchMetadata", make_dataclass("Later", ["state", "gains_R"]))
    with pytest.raises(ImportError, match="cannot run on 0.9.1: its routed experts have gains_R$"):
        runpy.run_module("moe_gg.integrations.torchtitan")
    monkeypatch.setattr(torchtitan, "__version__", "0.2.0")
    monkeypatch.setitem(sys.modules, "torchtitan.config.override", None)
    with pytest.raises(ImportError, match="supports torchtitan 0.4 and 0.5, and cannot run on 0.2.0"):
        runpy.run_module("moe_gg.integrations.torchtitan")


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
