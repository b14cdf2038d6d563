"""What must keep working around a swapped model."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg

tiny_models = pytest.importorskip("tiny_models")
transformers = pytest.importorskip("transformers")
ROOT = Path(__file__).parents[2]
IDS = torch.arange(3, 27).view(2, 12)
LOAD = {"use_kernels": False}


def pair(family="qwen3_moe", recipe="bf16", device="cpu", **config):
    stock = tiny_models.build(family, **config).to(device)
    swapped = copy.deepcopy(stock)
    moe_gg.swap(swapped, recipe)
    return stock, swapped


def gradients(model, **options):
    model.zero_grad()
    ids = IDS.to(next(model.parameters()).device)
    model(input_ids=ids, labels=ids, use_cache=False, **options).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def worst(got, want):
    assert got.keys() == want.keys()
    return max(relative_error(got[name], want[name]) for name in want)


@pytest.mark.parametrize("family", ["qwen3_moe", "dbrx"])
def test_autocast_computes_in_bf16_and_keeps_the_callers_dtypes(family, device):
    ours = next(m for m in pair(family, device=device)[1].modules() if type(m).__name__.endswith("Experts"))
    x, ids = torch.randn(24, 64, device=device), torch.randint(8, (24, 2), device=device)
    weights = torch.rand(24, 2, device=device, dtype=torch.bfloat16)
    want = ours(x, ids, weights)
    with torch.autocast(device, torch.bfloat16):
        out = ours(x, ids, weights)
    out.sum().backward()
    assert out.dtype == torch.float32 and 1e-3 < relative_error(out, want) < 2e-2
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in ours.parameters())


def test_frozen_experts_pass_gradients_to_the_router(device):
    stock, swapped = pair(device=device)
    for model in stock, swapped:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("experts" not in name)
    assert worst(gradients(swapped), gradients(stock)) < 1e-4


@pytest.mark.parametrize("swap_first", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_the_experts(family, swap_first):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, swapped = pair(family)
    if not swap_first:
        moe_gg.unswap(swapped)
    stock, swapped = with_lora(stock), with_lora(swapped)
    if not swap_first:
        assert len(moe_gg.swap(swapped).layers) == 2
    want = gradients(stock)
    assert len(want) == 8 and all(gradient.any() for gradient in want.values())
    assert worst(gradients(swapped), want) < 1e-4
    moe_gg.swap(swapped, "fp8")
    with moe_gg.reuse_weight_casts(swapped):
        assert 1e-3 < worst(gradients(swapped), want) < 0.5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_copy_stays_fused_inside_lora_and_checkpointing():
    peft = pytest.importorskip("peft")
    results = []
    for model in copy.deepcopy(pair()):
        torch.manual_seed(1)
        model.gradient_checkpointing_enable()
        config = peft.LoraConfig(
            r=4, target_modules=[], target_parameters=["experts.gate_up_proj"], init_lora_weights=False
        )
        results.append(gradients(peft.get_peft_model(model, config)))
    assert len(results[0]) == 4 and worst(*results) < 1e-4
    assert model.model.layers[0].mlp.experts.base_layer.moe_gg.fused.activation == moe_gg.Activation()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_stochastic_rounding(reentrant, device):
    plain = pair(recipe="nvfp4", device=device)[1]
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    results = []
    for model, seed in (plain, 1), (checkpointed, 1), (plain, 2):
        torch.manual_seed(seed)
        results.append(gradients(model))
    assert worst(results[1], results[0]) < 1e-5 and worst(results[2], results[0]) > 1e-2


def test_swapping_and_a_plain_recipe_draw_no_random_numbers():
    model = tiny_models.build("qwen3_moe")
    before = torch.get_rng_state()
    moe_gg.swap(model, "fp8")
    gradients(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_models_own_auxiliary_loss_still_trains():
    stock, swapped = pair("mixtral")
    want = gradients(stock, output_router_logits=True)
    assert worst(gradients(swapped, output_router_logits=True), want) < 1e-4 < worst(gradients(swapped), want)


def test_weight_casts_are_kept_only_inside_the_scope(device):
    model, ids = pair(recipe="fp8", device=device)[1], IDS.to(device)
    weight = model.model.layers[1].mlp.experts.down_proj
    with moe_gg.reuse_weight_casts(model):
        before = model(ids).logits
        weight.data.mul_(
            2
        )  # breaks the promise, to show the cache; as a fused optimizer, it keeps `_version`
        assert torch.equal(model(ids).logits, before)
    assert relative_error(model(ids).logits, before) > 0.05


def test_checkpoints_are_stock_and_load_by_name(tmp_path):
    import moe_gg.integrations.transformers

    for model, folder in zip(pair(recipe="fp8"), ("stock", "swapped"), strict=True):
        model.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "swapped" / file.name).read_bytes() == file.read_bytes()
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "swapped", experts_implementation="moe_gg", **LOAD)
    want = gradients(load(tmp_path / "swapped", experts_implementation="eager", **LOAD))
    assert worst(gradients(model), want) < 1e-4
    assert model.model.layers[0].mlp.experts.moe_gg.fused.activation == moe_gg.Activation()
    moe_gg.unswap(model)
    assert model.config._experts_implementation != "moe_gg" and worst(gradients(model), want) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_copies_use_their_own_weights(family):
    model = pair(family, "fp8")[1]
    want, copies = model(IDS).logits, [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(torch.equal(each(IDS).logits, want) for each in copies)


@pytest.mark.slow
def test_a_pickle_runs_in_a_process_that_imported_nothing(tmp_path):
    experts = pair(recipe="fp8")[1].model.layers[0].mlp.experts
    inputs = torch.randn(5, 64), torch.randint(8, (5, 2)), torch.rand(5, 2)
    torch.save((experts, inputs, experts(*inputs)), tmp_path / "saved")
    script = (
        "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert m(*x).allclose(y)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_swapping_on_the_meta_device(family):
    stock = tiny_models.build(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_models.config(family))
        layer = moe_gg.swap(model).layers[0]
    assert layer.fused and "meta" in layer.backend
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    model.model.rotary_emb = stock.model.rotary_emb
    assert worst(gradients(model), gradients(stock)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "jetmoe"])
def test_generate(family, device):
    stock, swapped = pair(family, device=device)
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with torch.inference_mode():
        got, want = (
            model.eval().generate(IDS[:1].to(device), **options).logits for model in (swapped, stock)
        )
    assert relative_error(torch.cat(got), torch.cat(want)) < 1e-4


@pytest.mark.gpu
def test_generate_does_not_switch_a_swapped_model_to_batched_mm():
    model = tiny_models.build("qwen3_moe").to("cuda", torch.bfloat16).eval()
    models = [model, copy.deepcopy(model)]
    model.set_experts_implementation("grouped_mm")
    for each in models:
        moe_gg.swap(each, "fp8")
    assert torch.equal(*(each.generate(IDS[:1].cuda(), max_new_tokens=4, do_sample=False) for each in models))


@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "dbrx", "by_name"])
def test_compiles_whole(family, device):
    import moe_gg.integrations.transformers  # noqa: F401

    torch.compiler.reset()
    depth = {"n_layers" if family == "dbrx" else "num_hidden_layers": 1}
    stock = tiny_models.build("deepseek_v3" if family == "by_name" else family, **depth).to(device)
    model = copy.deepcopy(stock)
    if family == "by_name":
        model.set_experts_implementation("moe_gg")
    else:
        moe_gg.swap(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert worst(gradients(model), gradients(stock)) < 1e-4


def test_trainer_with_bf16_and_checkpointing(tmp_path):
    """Every token takes every expert: near ties that rounding flips can move the third loss by 4%."""
    pytest.importorskip("accelerate")
    schedule = dict(max_steps=3, gradient_accumulation_steps=2, learning_rate=3e-3, logging_steps=1)
    running = dict(bf16=True, gradient_checkpointing=True, use_cpu=not torch.cuda.is_available())
    losses = []
    for model in pair("mixtral", num_experts_per_tok=tiny_models.EXPERTS):
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", **schedule, **running)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in IDS] * 8
        )
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history[:3]])
    assert losses[1] == pytest.approx(losses[0], rel=0.005) and losses[1][2] < 0.8 * losses[1][0]
