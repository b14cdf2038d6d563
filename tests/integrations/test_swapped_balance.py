"""The load and the selection biases of swapped models, against the ids that their experts were given."""

import copy
import pickle

import pytest
import torch

import moe_gg

transformers = pytest.importorskip("transformers")
import tiny_models  # noqa: E402
from batches import batch  # noqa: E402

from moe_gg.integrations.transformers import MoECallback  # noqa: E402


def swapped(family="qwen3_moe"):
    model = tiny_models.build(family, use_cache=False).cpu()
    moe_gg.swap(model)
    return model


def true_loads(model, given):
    """Count the real tokens' slots in a pass that has no gradients, and so is not counted."""
    real = given.get("attention_mask", torch.ones_like(given["input_ids"])).flatten().bool()
    model, loads = copy.deepcopy(model), []

    def note(experts, args):
        ids = args[1].view(len(real), -1)[real].flatten()
        if len(args) == 3:  # some releases give LongCat's identity experts dummy ids, with weight 0
            ids = ids[args[2][real].flatten() != 0]
        loads.append(ids.bincount(minlength=getattr(experts, "total_experts", tiny_models.EXPERTS)).tolist())

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            vars(module)["forward"] = lambda *args, m=module, f=module.forward: (note(m, args), f(*args))[1]
    with torch.no_grad():
        model(**given)
    return loads


def loads(model, **options):
    return [stats.load.tolist() for stats in moe_gg.routing_stats(model, **options).values()]


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "dbrx", "longcat_flash"])
def test_the_load_is_that_of_the_real_tokens(family):
    model, given = swapped(family), batch("left")
    keys, want = set(model.state_dict()), true_loads(model, given)
    assert loads(model) == [[0] * len(each) for each in want]
    model(**given).loss.backward()
    with torch.no_grad():
        model(**given)
    model.eval()(**given)
    assert loads(model, reset=True) == want and not any(map(any, loads(model)))
    assert set(model.state_dict()) == keys


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_counts_once_and_a_copy_on_its_own(reentrant):
    original, given = swapped(), batch("right")
    model = pickle.loads(pickle.dumps(original))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**given).loss.backward()
    assert loads(model) == true_loads(original, given) and not any(map(any, loads(original)))
    assert [*moe_gg.routing_stats(model)] == ["model.layers.0.mlp", "model.layers.1.mlp"]


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_counts_without_its_padding():
    model, given = swapped(), batch("right")
    want = true_loads(model, given)
    torch.compile(model, backend="eager")(**given).loss.backward()
    assert loads(model) == want


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_a_compiled_step_counts_no_padding_filler_or_rehearsal(layout, device):
    """On a GPU, the later steps replay a CUDA graph."""
    model, given = swapped().to(device), batch(layout, device)
    want, on_gpu = true_loads(model, given), model.device.type == "cuda"
    report = moe_gg.compile(model, checkpointing=1, **{} if on_gpu else {"disable": True})
    for _ in range(5):
        model(**given).loss.backward()
        assert loads(model, reset=True) == want
    assert report.cuda_graphs.startswith("captured") == on_gpu


def biases(model):
    return [t for name, t in model.state_dict().items() if name.endswith(("correction_bias", "expert_bias"))]


def steps(load):
    return (sum(load) - torch.tensor(load) * len(load)).sign()


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe", "lfm2_moe", "minimax_m2"])
def test_update_balance_moves_each_bias_against_its_load(family):
    model, given = swapped(family), batch("right")
    before, want = copy.deepcopy(biases(model)), true_loads(model, given)
    model(**given).loss.backward()
    assert loads(model, reset=True) == want
    for _ in range(2):  # the second call has nothing to act on
        moe_gg.update_balance(model, bias_rate=0.01)
    for bias, start, load in zip(biases(model), before, want, strict=True):
        torch.testing.assert_close((bias - start).flatten(), 0.01 * steps(load))


def test_small_steps_add_up_in_a_bf16_bias():
    model = swapped("deepseek_v3").bfloat16()
    bias, block = biases(model)[0].fill_(0.5), model.model.layers[0].mlp
    for _ in range(8):
        block.experts(torch.randn(4, 64).bfloat16(), torch.tensor([[0, 1]] * 4), torch.ones(4, 2))
        moe_gg.update_balance(model)
    assert torch.equal(bias, torch.tensor([0.492] * 2 + [0.508] * 6).bfloat16())


def test_a_bias_that_is_missing_or_would_be_lost_is_refused():
    peft = pytest.importorskip("peft")
    with pytest.raises(ValueError, match="no selection bias"):
        moe_gg.update_balance(swapped())
    with pytest.raises(ValueError, match="JetMoE"):
        moe_gg.routing_stats(swapped("jetmoe"))
    with pytest.raises(ValueError, match="modules_to_save"):
        moe_gg.update_balance(
            peft.get_peft_model(swapped("glm4_moe"), peft.LoraConfig(target_modules=["q_proj"]))
        )
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"])
    model = peft.get_peft_model(swapped("glm4_moe"), config)
    before = copy.deepcopy(peft.get_peft_model_state_dict(model))
    model(**batch("right")).loss.backward()
    moe_gg.update_balance(model)
    changed = [key for key, t in peft.get_peft_model_state_dict(model).items() if not t.equal(before[key])]
    assert len(changed) == 2 and all(key.endswith("correction_bias") for key in changed)


@pytest.mark.parametrize("rate", [0, 0.01])
def test_the_callback_logs_the_load_and_moves_the_bias_only_if_asked(rate, tmp_path):
    model, given = swapped("deepseek_v3"), batch("right")
    before, want = copy.deepcopy(biases(model)), true_loads(model, given)
    rows = [{name: t[i] for name, t in given.items()} for i in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    run = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[MoECallback(bias_rate=rate)])
    run.train()
    worst = max(max(load) * len(load) / sum(load) for load in want)
    assert run.state.log_history[0]["moe_max_load"] == pytest.approx(worst)
    torch.testing.assert_close(biases(model)[1] - before[1], float(rate) * steps(want[1]))
