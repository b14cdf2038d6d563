"""A swapped transformers model under transformers' own expert parallelism, FSDP and ZeRO-3's partitioning."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from support import relative_error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import moe_gg

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def step(model, tokens):
    out = model(tokens, labels=tokens)
    out.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return out.logits, {n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in gradients.items()}


def both_ways(folder):
    from transformers.distributed import DistributedConfig

    rank = dist.get_rank()
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    tokens = torch.randint(64, (2, 9))
    logits, gradients = step(load(folder, experts_implementation="eager"), tokens)

    sharded = load(folder)
    moe_gg.swap(sharded)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    later = hasattr(DistributedConfig, "ep_size")
    split = {"ep_size": 2, "tp_plan": {}} if later else {"enable_expert_parallel": True}
    parallel = load(folder, distributed_config=DistributedConfig(tp_size=2, **split))
    moe_gg.swap(parallel)

    for model, part, experts in (sharded, slice(rank, rank + 1), 8), (parallel, slice(None), 4):
        with mock.patch("moe_gg.integrations.swap.state.moe_experts", wraps=moe_gg.moe_experts) as fused:
            got_logits, got = step(model, tokens[part])
        assert [len(call.args[3]) for call in fused.call_args_list] == [experts] * 2
        assert relative_error(got_logits, logits[part]) < 1e-5
        for name, want in gradients.items():
            assert relative_error(got[name], want) < 1e-4, name


def test_a_swapped_model_matches_one_process(tmp_path):
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path)
    on_ranks(2, both_ways, tmp_path)


def like_zero3(model):
    """As DeepSpeed: a parameter is empty, with its shape in `ds_shape`, outside its module's forward."""
    whole = {p: p.data for p in model.parameters()}

    def fill(module, *_):
        for p in module.parameters(recurse=False):
            p.data = whole[p]

    def empty(module, *_):
        for p in module.parameters(recurse=False):
            p.ds_shape, p.data = whole[p].shape, torch.empty(0)

    for module in model.modules():
        if module._parameters:
            empty(module)
            module.register_forward_pre_hook(fill)
            module.register_forward_hook(empty)
    return model


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in *(m for m in model.modules() if type(m).__name__.endswith("Experts")), model:
        fully_shard(module, mesh=mesh)
    return model


def swap_partitioned():
    tokens, routed = torch.arange(3, 27).view(2, 12), (torch.randn(5, 16), torch.randint(4, (5, 2)))
    partitions = like_zero3, fsdp1, lambda model: fsdp1(model, use_orig_params=True), fsdp2
    for family in "qwen3_moe", "gpt_oss", "llama4_text", "dbrx", "plain":
        inputs = (*routed, torch.ones(5, 2)) if family == "plain" else (tokens,)
        stock = tiny_models.Loop(None) if family == "plain" else tiny_models.build(family)
        for partition in partitions:
            model = partition(copy.deepcopy(stock))
            for recipe, low, high in ("bf16", 0, 1e-4), ("fp8", 1e-4, 0.5):
                assert moe_gg.swap(model, recipe).layers[0].fused == (family != "dbrx")
                with torch.no_grad():
                    error = relative_error(model(*inputs)[0], stock(*inputs)[0])
                assert low <= error < high, (family, partition, recipe)


@pytest.mark.slow
def test_swapping_after_the_parameters_are_partitioned():
    on_ranks(2, swap_partitioned)
