"""What the tests of checkpoints ask of a loaded model."""

import tiny_models
import torch
from transformers import AutoModelForCausalLM

from moe_gg.integrations.packed import storage

IDS = torch.randint(3, tiny_models.VOCAB, (2, 12), generator=torch.Generator().manual_seed(0))


def stock(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


def packed_modules(model):
    return {name: module for name, module in model.named_modules() if storage.is_packed(module)}


def expert_weights(model):
    weights = {key: t for key, t in model.state_dict().items() if key.endswith("_proj") and t.ndim == 3}
    assert weights
    return weights


def response(model):
    """The logits, and the gradient of the embedding, which has passed through every layer."""
    ids = IDS.to(model.device)
    out = model(ids, labels=ids, use_cache=False)
    return out.logits, *torch.autograd.grad(out.loss, model.get_input_embeddings().weight)


def assert_same_bits(got, want):
    got, want = got.state_dict(), want.state_dict()
    assert got.keys() == want.keys()
    for key in want:
        assert got[key].dtype == want[key].dtype and torch.equal(got[key].cpu(), want[key].cpu()), key
