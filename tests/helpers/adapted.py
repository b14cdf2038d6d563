"""Models under peft's LoRA, and how one on our experts is compared with one on stock peft."""

from unittest import mock

import peft
import torch
from support import relative_error
from torch.nn.utils import parametrize

from moe_gg.integrations.packed import storage

IDS = torch.arange(3, 51).view(2, 24)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def config(**options):
    """Both factors are random, so that a lost or misplaced update shows."""
    usual = dict(r=4, lora_alpha=12, target_modules=[], target_parameters=STACKS, init_lora_weights=False)
    return peft.LoraConfig(**usual | options)


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def decoded_copy(packed, stock):
    """`stock`, given the values that the experts of `packed` hold."""
    for name, module in packed.named_modules():
        for weight in storage.projections(module) if storage.is_packed(module) else ():
            values = storage.weight(module, weight).dequantize()
            stock.get_parameter(f"{name}.{weight}").data.copy_(values.mT if module.is_transposed else values)
    return stock


def never_added():
    """Inside, it is an error for peft to add an update to an expert's weight."""
    register = parametrize.register_parametrization

    def only_biases(module, name, *args, **kwargs):
        assert name.endswith("bias") or "Router" in type(module).__name__, f"peft added its update to {name}"
        return register(module, name, *args, **kwargs)

    return mock.patch.object(parametrize, "register_parametrization", only_biases)


def results(model, ids=IDS):
    """The logits and the gradients."""
    model.zero_grad()
    ids = ids.to(next(model.parameters()).device)
    out = model(input_ids=ids, labels=ids, use_cache=False)
    out.loss.backward()
    return {"logits": out.logits} | {
        name: p.grad for name, p in model.named_parameters() if p.grad is not None
    }


def assert_alike(ours, stock):
    """Returns our logits."""
    want = results(stock)
    with never_added():
        got = results(ours)
    assert got.keys() == want.keys() and len(want) > 2 and all(each.any() for each in want.values())
    assert max(relative_error(got[name], want[name]) for name in want) < 1e-4
    return got["logits"]
