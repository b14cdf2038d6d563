"""Packed bytes are never taken for numbers: each use gives the right result, or stops before any damage."""

import copy
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")

import tiny_models
from loaded import assert_same_bits, expert_weights
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import moe_gg


def build(experts=None, seed=0, family="qwen3_moe"):
    model = tiny_models.build(family, seed)
    moe_gg.swap(model, experts=experts)
    return model


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [(None, "fp8_128x128"), ("fp8_128x128", None), ("mxfp4", "nvfp4"), ("nvfp4", "mxfp4")],
)
def test_a_state_dict_of_another_kind_is_refused_before_anything_is_loaded(saved, loaded, strict):
    model = build(loaded)
    with pytest.raises(ValueError, match="packed"):
        model.load_state_dict(build(saved, seed=1).state_dict(), strict=strict)
    with pytest.raises(ValueError, match="packed"):
        name = "model.layers.1.mlp.experts"
        model.get_submodule(name).load_state_dict(build(saved, seed=1).get_submodule(name).state_dict())
    assert_same_bits(model, build(loaded))


def test_a_state_dict_of_the_same_kind_loads_in_any_number_of_parts():
    model, other = build("nvfp4"), build("nvfp4", seed=1)
    for key, tensor in other.state_dict().items():
        model.load_state_dict({key: tensor}, strict=False)
    assert_same_bits(model, other)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("experts", ["nvfp4", "fp8_128x128"])
def test_parameters_are_counted_as_weights(experts, family):
    floats, packed = build(family=family), build(experts, family=family)
    assert packed.num_parameters() == floats.num_parameters()
    assert packed.num_parameters(exclude_embeddings=True) == floats.num_parameters(exclude_embeddings=True)
    frozen = sum(each.numel() for each in expert_weights(floats).values())
    assert packed.num_parameters(True) == floats.num_parameters() - frozen


def test_peft_counts_them_so_too():
    adapted = pytest.importorskip("adapted")
    counts = [adapted.with_lora(build(each)).get_nb_trainable_parameters() for each in (None, "nvfp4")]
    assert counts[0] == counts[1]


def test_an_average_is_refused_and_its_remedy_works():
    model = build("nvfp4")
    with pytest.raises(ValueError, match="AveragedModel.*ParameterList"):
        AveragedModel(model)
    trained = nn.ParameterList(p for p in model.parameters() if p.requires_grad)
    average, before = AveragedModel(trained, multi_avg_fn=get_ema_multi_avg_fn(0.5)), copy.deepcopy(trained)
    average.update_parameters(trained)
    trained[0].data.mul_(3)
    average.update_parameters(trained)
    assert torch.allclose(average.module[0], 2 * before[0])


def test_trl_sends_vllm_floats_or_nothing():
    generation = pytest.importorskip("trl.generation.vllm_generation")
    adapted = pytest.importorskip("adapted")

    def sent(model):
        sync = object.__new__(generation.VLLMGeneration)  # with no server
        sync.model, sync._dist = (
            model,
            SimpleNamespace(is_fsdp=False, gather_params=lambda _: torch.no_grad()),
        )
        return sync._iter_named_params()

    model = adapted.with_lora(build("fp8_128x128"))
    with pytest.raises(ValueError, match='vLLM.*experts="bf16"'):
        next(sent(model))
    moe_gg.swap(model, experts="bf16")
    got = dict(sent(model))["model.layers.0.mlp.experts.1.down_proj.weight"].clone()
    assert torch.allclose(got, model.merge_and_unload().model.layers[0].mlp.experts.down_proj[1], atol=1e-6)


def test_decoded_experts_train_though_other_weights_are_frozen():
    model = build("nvfp4")
    model.model.layers[0].mlp.gate.requires_grad_(False)
    moe_gg.swap(model, experts="bf16")
    assert model.model.layers[0].mlp.experts.down_proj.requires_grad
