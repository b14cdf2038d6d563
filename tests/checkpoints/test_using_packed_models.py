"""`Trainer`, `generate()` and the fp8 recipe on a model whose experts are packed."""

import pytest
import torch

pytest.importorskip("transformers")

from loaded import IDS, assert_same_bits, expert_weights, stock
from published import LAYOUTS
from support import relative_error
from transformers import Trainer, TrainingArguments

import moe_gg
from moe_gg.layers.experts import passes


@pytest.mark.slow_except("mxfp4", "modelopt")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_generate_gives_the_decoded_models_tokens(layout, checkpoint):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    want = stock(checkpoint(layout) / "decoded").generate(IDS, **options)
    assert torch.equal(moe_gg.from_pretrained(checkpoint(layout) / "packed").generate(IDS, **options), want)


def train(model, folder, **options):
    pytest.importorskip("accelerate")
    arguments = TrainingArguments(
        folder, max_steps=4, learning_rate=3e-3, logging_steps=1, use_cpu=True, report_to=[], **options
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.slow_except("mxfp4")
@pytest.mark.parametrize("layout", ["mxfp4", "modelopt"])
def test_trainer_trains_the_other_weights_as_it_does_around_frozen_floats(layout, checkpoint, tmp_path):
    model, floats = (
        moe_gg.from_pretrained(checkpoint(layout) / "packed"),
        stock(checkpoint(layout) / "decoded"),
    )
    for name, parameter in floats.named_parameters():
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    got, want = train(model, tmp_path / "ours"), train(floats, tmp_path / "stock")
    assert got[-1] < 0.9 * got[0] and relative_error(got, want) < 1e-3
    assert_same_bits(moe_gg.from_pretrained(tmp_path / "ours" / "checkpoint-4"), model)


@pytest.mark.slow
def test_trainer_resumes(checkpoint, tmp_path):
    first, second = (moe_gg.from_pretrained(checkpoint("compressed_nvfp4") / "packed") for _ in range(2))
    train(first, tmp_path, save_steps=2)
    train(second, tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_bits(second, first)


@pytest.mark.slow
def test_trainer_trains_lora_as_stock_peft_does_on_the_decoded_model(checkpoint, tmp_path):
    peft = pytest.importorskip("peft")

    def losses(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
        return train(peft.get_peft_model(model, config), tmp_path)

    folder = checkpoint("modelopt")
    got, want = losses(moe_gg.from_pretrained(folder / "packed")), losses(stock(folder / "decoded"))
    assert got[-1] < got[0] and relative_error(got.diff(), want.diff()) < 1e-2


def test_the_fp8_recipe_multiplies_by_the_stored_bytes(checkpoint, device, monkeypatch):
    folder, seen, rows = checkpoint("fp8"), set(), passes.gemm
    model = moe_gg.from_pretrained(folder / "packed", recipe="fp8", backend="torch", device_map=device)

    def watched(x, w, *args):
        seen.add(w.data.data_ptr())
        return rows(x, w, *args)

    monkeypatch.setattr(passes, "gemm", watched)
    got, want = model(IDS.to(device)).logits, stock(folder / "decoded")(IDS).logits
    assert seen == {t.data_ptr() for t in expert_weights(model).values()}
    assert 1e-3 < relative_error(got, want) < 0.2


@pytest.mark.slow
def test_a_packed_block_traces_whole(checkpoint):
    block = moe_gg.from_pretrained(checkpoint("modelopt") / "packed").model.layers[0].mlp
    x = torch.randn(1, 9, 64, requires_grad=True)
    got, want = torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x)
    assert relative_error(got, want) < 1e-6
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want))) < 1e-6
