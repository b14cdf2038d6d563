"""peft's LoRA on our experts over two ranks, against stock peft in one process on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from support import relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import moe_gg

pytest.importorskip("peft")
tiny_models = pytest.importorskip("tiny_models")
from adapted import IDS, decoded_copy, never_added, with_lora  # noqa: E402


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def by_layer(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in *model.model.model.layers, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def by_experts(model):
    for layer in model.model.model.layers:
        fully_shard(layer.mlp.experts, mesh=init_device_mesh("cpu", (2,)))
    return by_layer(model)


def in_bf16(model):
    return by_layer(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def gradients_of_two_steps(model, ids):
    factors, seen = [p for p in model.parameters() if p.requires_grad], []
    optimizer = torch.optim.SGD(factors, lr=0.01)
    for _ in range(2):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        seen += [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad.clone() for p in factors]
        optimizer.step()
        optimizer.zero_grad()
    return seen


def compare():
    for experts in None, "nvfp4":
        # Every token takes every expert, so that rounding cannot flip a choice.
        stock = tiny_models.build("qwen3_moe", num_experts_per_tok=tiny_models.EXPERTS)
        moe_gg.swap(ours := copy.deepcopy(stock), experts=experts)
        want = gradients_of_two_steps(with_lora(decoded_copy(ours, stock)), IDS)
        assert len(want) == 16 and all(each.any() for each in want)
        for spread, tolerance in (ddp, 1e-4), (by_layer, 1e-4), (by_experts, 1e-4), (in_bf16, 0.1):
            model = with_lora(copy.deepcopy(ours))
            model.gradient_checkpointing_enable({"use_reentrant": False})
            with never_added():
                got = gradients_of_two_steps(spread(model), IDS[dist.get_rank(), None])
            errors = [relative_error(*pair) for pair in zip(got, want, strict=True)]
            assert max(errors) < tolerance, (experts, spread.__name__, errors)

    layer = with_lora(moe_gg.MoE(16, 8, 4, 2))
    fully_shard(layer.model.experts.lora_A["default"], mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="wrap each decoder layer"):
        layer(torch.randn(3, 16))

    layer = with_lora(moe_gg.MoE(16, 8, 4, 2))
    moe_gg.expert_parallel(layer, init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="take no LoRA"):
        layer(torch.randn(3, 16))


@pytest.mark.slow
def test_ddp_and_fsdp2_on_float_and_packed_experts():
    on_ranks(2, compare)
