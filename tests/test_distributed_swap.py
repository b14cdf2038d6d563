"""A swapped transformers model under transformers' own expert parallelism, and under FSDP2."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from support import relative_error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import moe_gg

transformers = pytest.importorskip("transformers")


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
    parallel = load(folder, distributed_config=DistributedConfig(tp_size=2, enable_expert_parallel=True))
    moe_gg.swap(parallel)

    for model, part, experts in (sharded, slice(rank, rank + 1), 8), (parallel, slice(None), 4):
        with mock.patch("moe_gg.integrations.running.moe_experts", wraps=moe_gg.moe_experts) as fused:
            got_logits, got = step(model, tokens[part])
        assert [len(call.args[3]) for call in fused.call_args_list] == [experts] * 2
        assert relative_error(got_logits, logits[part]) < 1e-5
        for name, want in gradients.items():
            assert relative_error(got[name], want) < 1e-4, name


def test_a_swapped_model_matches_one_process(tmp_path):
    from tiny_models import build

    build("qwen3_moe").save_pretrained(tmp_path)
    on_ranks(2, both_ways, tmp_path)
