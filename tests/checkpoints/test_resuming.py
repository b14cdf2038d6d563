"""What `save_pretrained` wrote under the family's published keys loads back into a swapped model."""

import pytest
import torch

pytest.importorskip("transformers")

import tiny_models
from loaded import IDS, assert_same_bits
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import moe_gg


@pytest.mark.slow_except("qwen3_moe", "mixtral-20KB", "granitemoe-1GB")
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_every_weight_comes_back_from_whole_files_and_from_shards(family, shard, tmp_path):
    saved, model = tiny_models.build(family), tiny_models.build(family, seed=1)
    saved.save_pretrained(tmp_path, max_shard_size=shard)
    moe_gg.swap(model)
    for file in tmp_path.glob("*.safetensors"):
        assert not model.load_state_dict(load_file(file), strict=False).unexpected_keys
    assert_same_bits(model, saved)


def test_a_checkpoint_of_floats_is_refused_by_packed_experts(tmp_path):
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path)
    model = moe_gg.from_pretrained(tmp_path, experts="fp8_128x128")
    with pytest.raises(ValueError, match="is packed as fp8_128x128"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)


def test_a_full_fine_tune_resumes_and_reloads_its_best_model(tmp_path):
    pytest.importorskip("accelerate")
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path / "base")
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]

    def train(resume=None, **options):
        model = moe_gg.from_pretrained(tmp_path / "base")
        arguments = TrainingArguments(
            tmp_path / "run",
            max_steps=4,
            save_steps=2,
            learning_rate=3e-3,
            use_cpu=True,
            report_to=[],
            **options,
        )
        Trainer(model, arguments, train_dataset=data, eval_dataset=data).train(resume)
        return model

    whole = train()
    assert_same_bits(train(str(tmp_path / "run" / "checkpoint-2")), whole)
    # The highest loss counts as the best, so the best model is not the last.
    best = train(load_best_model_at_end=True, eval_strategy="steps", eval_steps=2, greater_is_better=True)
    assert_same_bits(best, moe_gg.from_pretrained(tmp_path / "run" / "checkpoint-2"))
    assert not torch.equal(*(each.model.layers[0].mlp.experts.down_proj for each in (best, whole)))


def test_a_name_that_transformers_lacks_costs_only_that_feature(tmp_path, monkeypatch):
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path)
    model = moe_gg.from_pretrained(tmp_path)
    monkeypatch.delattr("transformers.core_model_loading.dot_natural_key")
    with pytest.raises(ImportError, match="cannot load a checkpoint .* with transformers 5.*dot_natural_key"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    monkeypatch.setattr("transformers.__version__", "5.16.0")
    with pytest.raises(ImportError, match="needs transformers 5.17 or later"):
        moe_gg.from_pretrained(tmp_path)
