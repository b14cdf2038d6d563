"""`moe_gg.parity` and `moe-gg parity --model`, on tiny models."""

import math
import re
from pathlib import Path

import pytest
import torch
from parity_faults import FAULTS, with_fault
from support import relative_error
from torch import nn

import moe_gg
from moe_gg import MoE, RoutingConfig, parity
from moe_gg.cli import main, parity_model
from moe_gg.layers import moe
from moe_gg.recipe import PRESETS

tiny_models = pytest.importorskip("tiny_models")
TOKENS = torch.randint(3, 128, (2, 24), generator=torch.Generator().manual_seed(0))


def loss_of(model):
    return model(TOKENS, labels=TOKENS, use_cache=False).loss


def swapped(family="mixtral", *args, **options):
    model = tiny_models.build(family)
    moe_gg.swap(model, *args, **options)
    return model


def gradients(model):
    model.zero_grad()
    loss_of(model).backward()
    return {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.slow_except("bf16", "fp8")
@pytest.mark.parametrize("recipe", PRESETS)
def test_each_recipe_holds_and_its_errors_are_those_against_the_stock_model(recipe):
    model, stock = swapped(), tiny_models.build("mixtral")
    report = parity(model, loss_of, recipe)
    assert report.holds and [layer.recipe for layer in report.layers] == [recipe] * 2, report
    assert report.reference_loss == pytest.approx(loss_of(stock).item(), rel=1e-6)
    assert report.errors.keys() == dict(model.named_parameters()).keys()
    for layer in report.layers:
        (bound,) = set(layer.gradient_bounds.values())
        assert len(layer.gradients) == 4 and bound < 0.9, "zeros must miss it"
        assert recipe == "bf16" or min(layer.gradients.values()) > 0.1 * bound
    if recipe == "fp8":
        with moe_gg.record_routing(stock) as routing:
            want = gradients(stock)
        moe_gg.swap(model, recipe)
        with moe_gg.replay_routing(model, routing.expert_ids):
            errors = {name: relative_error(got, want[name]) for name, got in gradients(model).items()}
        assert report.errors == pytest.approx(errors, rel=1e-3)


@pytest.mark.slow_except("fp8")
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_layer_and_no_other(fault, recipe, monkeypatch):
    model = swapped("mixtral", recipe)
    with_fault(monkeypatch, fault, model.model.layers[0].mlp.experts.down_proj)
    report = parity(model, loss_of)
    assert [layer.holds for layer in report.layers] == [False, True] and not report
    assert "FAILED in 1 of 2" in str(report) and re.search(r"layers\.0.*MISS", str(report))


@pytest.mark.slow
@pytest.mark.parametrize("family", "gpt_oss llama4_text dbrx aria_text longcat_flash".split())
def test_every_adapter_is_compared_with_an_uncast_reference(family):
    report = parity(swapped(family, "fp8"), loss_of)
    assert report.holds and all(layer.output > 0.01 for layer in report.layers), report
    assert report.reference_loss == pytest.approx(loss_of(tiny_models.build(family)).item(), rel=1e-5)


@pytest.mark.slow
def test_a_hash_router_needs_no_steering_and_a_layer_that_a_tight_clamp_spoils_can_be_skipped():
    report = parity(swapped("deepseek_v4", "fp8"), loss_of)
    missed = [layer.name for layer in report.layers if not layer.holds]
    assert all(0.01 < layer.output < layer.output_bound for layer in report.layers), report
    assert f"keep in bf16: {report.layers[0].name}" in str(report)
    assert parity(swapped("deepseek_v4", "bf16"), loss_of).holds
    assert len(moe_gg.swap(tiny_models.build("deepseek_v4"), "fp8", skip=missed[:1]).layers) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_on_packed_experts_under_checkpointing_and_autocast(reentrant):
    peft, targets = pytest.importorskip("peft"), ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(swapped("qwen3_moe", experts="nvfp4"), config)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report = parity(model, torch.autocast("cpu", torch.bfloat16)(loss_of))
    assert report.holds and len(report.errors) == 8, report
    for layer in report.layers:
        assert [error > 1e-4 for name, error in layer.gradients.items() if "lora" in name] == [True] * 4


def test_own_layers_are_compared_and_left_as_they_were(monkeypatch, device):
    routing = RoutingConfig(balance_loss=0.1, bias_rate=0.1, capacity_factor=1.0)
    layer = MoE(64, 32, 4, 2, shared_hidden_dim=32, bias=True, routing=routing, backend="torch")
    moe_gg.set_aux_loss_scale(layer, 1)
    model, x = nn.Sequential(nn.BatchNorm1d(64), layer).to(device), torch.randn(64, 64, device=device)
    model(x).sum().backward()

    def state():
        load, held = moe_gg.routing_stats(model)["1"].load, [each.grad for each in model.parameters()]
        return [each.clone() for each in (*model.state_dict().values(), *held, load, torch.get_rng_state())]

    before, names = state(), [set(vars(each)) for each in model.modules()]
    report = parity(model, lambda model: model(x).square().mean(), "nvfp4")
    assert report.holds and [each.name for each in report.layers] == ["1.experts", "1.shared"], report
    assert all(each.output > 0.05 for each in report.layers)
    assert all(map(torch.equal, state(), before)) and layer.recipe.name == "bf16"
    assert [set(vars(each)) for each in model.modules()] == names

    monkeypatch.setattr(moe, "grouped_experts", lambda x, *args, **options: x * math.nan)
    assert [each.holds for each in parity(model, lambda model: model(x).nansum()).layers] == [True, False]


def test_a_swapped_model_is_left_as_it_was_also_after_a_refusal():
    model = swapped("mixtral", "fp8", skip=[0])
    shown, want = str(model), loss_of(model)
    assert [layer.name for layer in parity(model, loss_of, "bf16").layers] == ["model.layers.1.mlp.experts"]
    for wrong, message in [
        (lambda model: model(TOKENS), "must return the loss"),
        (lambda model: loss_of(model) + loss_of(model), "layers.1.mlp.experts ran twice"),
        (lambda model: loss_of(model).detach(), "no gradient"),
        (lambda model: model.lm_head.weight.sum(), "ran none of the model's experts"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            parity(model, wrong)
    assert str(model) == shown and loss_of(model) == want
    assert all(each.grad is None for each in model.parameters())
    moe_gg.unswap(model)
    with pytest.raises(ValueError, match="swap it first"):
        parity(model, loss_of)


def test_the_documented_example_prints_its_verdict(capsys):
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(report = moe_gg.parity.*?)```", page, re.DOTALL)[1]
    exec(example, {"moe_gg": moe_gg, "model": swapped(), "tokens": TOKENS})
    assert capsys.readouterr().out.startswith("fp8: parity holds")


def test_drift_is_the_divergence_from_the_reference_and_the_share_of_new_experts():
    ours = torch.tensor([[0.5, 0.5], [0.9, 0.1], [0.2, 0.8]]).log(), torch.tensor([[1, 0], [2, 3]])
    reference = torch.tensor([[0.5, 0.5], [0.5, 0.5], [0.2, 0.8]]).log(), torch.tensor([[0, 1], [2, 4]])
    got = parity_model.drift(parity_model.Prediction(2.5, *ours), parity_model.Prediction(2.0, *reference))
    assert got == pytest.approx((0.5, 0, 0.5 * math.log(0.25 / 0.09) / 3, 0.25))


@pytest.fixture
def command(tmp_path):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    tiny_models.build("granitemoe").save_pretrained(tmp_path / "model")
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("experts take turns, " * 9)
    words = [
        "--model",
        tmp_path / "model",
        "--data",
        tmp_path / "text.txt",
        "--tokens",
        48,
        "--device",
        "cpu",
    ]
    return lambda *more: main(["parity", *map(str, (*words, *more))])


def mean_kl(output, recipe):
    return float(re.search(rf"^{recipe} +holds .* (\S+) +\S+%$", output, re.MULTILINE)[1])


def test_the_command_gives_a_row_for_each_recipe_and_fails_on_a_fault(command, capsys, monkeypatch):
    assert command("--recipe", "bf16", "fp8") == 0
    output = capsys.readouterr().out
    assert "48 tokens" in output and output.count("model.layers.1.block_sparse_moe.experts ") == 2
    assert mean_kl(output, "bf16") < 1e-6 < 1e-4 < mean_kl(output, "fp8")
    with_fault(monkeypatch, "exchanged_experts")
    assert command("--recipe", "bf16") == 1 and "bf16    FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_counts_packing_in_the_drift_and_draws(command, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("--recipe", "bf16", "--experts", "nvfp4", "--plot", tmp_path / "errors.png") == 0
    assert mean_kl(capsys.readouterr().out, "bf16") > 1e-3
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_refuses_what_it_would_not_use(tmp_path, capsys):
    for words, cause in [
        (["--model", tmp_path, "--steps", 3], "neither a config file nor --steps"),
        (["--model", tmp_path, "--tokens", 1], "--tokens"),
        (["--model", tmp_path, "--experts", "fp7"], "fp7"),
        (["--model", tmp_path, "--recipe", "fp8", "fp7"], "fp7"),
        (["--experts", "nvfp4"], "--experts needs --model"),
        (["--recipe", "fp8", "mxfp8"], "several recipes need --model"),
        (["--recipe", "fp8", tmp_path / "absent.toml"], "No such file"),  # taken as the config
    ]:
        assert main(["parity", *map(str, words)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
