"""Runs the lines of docs/integrations.md for each training framework that is installed.

Axolotl and ms-swift pin their own releases of transformers and TRL, so each needs an environment of its own.
"""

import copy
import importlib.util
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "integrations.md").read_text(encoding="utf-8")
NAME = "Qwen/Qwen3-30B-A3B"
QUESTIONS = [[{"role": "user", "content": f"who takes token {i}?"}] for i in range(8)]
ANSWERS = [[{"role": "assistant", "content": f"expert {i} takes it"}] for i in range(8)]
REFUSAL = [{"role": "assistant", "content": "NO IDEA"}]
CHATS = [{"messages": question + answer} for question, answer in zip(QUESTIONS, ANSWERS, strict=True)]
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "USE_HF": "1", "CUDA_VISIBLE_DEVICES": ""}


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def blocks(heading):
    section = PAGE.partition(f"\n### {heading}\n")[2].partition("\n##")[0]
    return re.findall(r"^```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


@pytest.fixture
def tiny_checkpoint(tmp_path, monkeypatch):
    """Changes to a folder in which the page's model is a tiny one of its family, beside `chat.jsonl`."""
    import tiny_models
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    monkeypatch.chdir(tmp_path)
    tiny_models.build("qwen3_moe", vocab_size=320).save_pretrained(NAME)
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet())]
    tokenizer = Qwen2Tokenizer({token: i for i, token in enumerate(tokens)}, [], eos_token="<|im_end|>")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained(NAME)
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, CHATS)))


@pytest.fixture
def run_trl(tiny_checkpoint):
    """Runs one of the page's examples for three steps, and returns their logs."""
    import datasets

    imports, _, sft = blocks("TRL")[0].rpartition("\n\n")
    preferences = {"prompt": QUESTIONS, "chosen": ANSWERS, "rejected": [REFUSAL] * 8}
    names = {
        "conversations": datasets.Dataset.from_list(CHATS),
        "preferences": datasets.Dataset.from_dict(preferences),
    }
    exec(imports, names)
    short = {"max_steps": 3, "logging_steps": 1, "learning_rate": 3e-3, "save_strategy": "no"}
    for config in "SFTConfig", "DPOConfig":
        names[config] = partial(names[config], use_cpu=not torch.cuda.is_available(), bf16=False, **short)

    def run(index, old="", new=""):
        torch.manual_seed(0)
        exec([sft, *blocks("TRL")[1:]][index].replace(old, new), names)
        return names["trainer"].state.log_history[:3]

    return run


@needs("trl")
@pytest.mark.parametrize("index", [0, 1], ids=["SFT", "DPO"])
def test_trl_with_lora_gives_the_losses_of_stock_experts(run_trl, index, monkeypatch):
    ours, load = run_trl(index), moe_gg.from_pretrained

    def decoded_stock(name, **options):
        moe_gg.swap(model := load(name, **options), experts="bf16")
        moe_gg.unswap(model)
        return model

    monkeypatch.setattr(moe_gg, "from_pretrained", decoded_stock)
    for got, want in zip(ours, run_trl(index), strict=True):
        assert (got["loss"], got["grad_norm"]) == pytest.approx((want["loss"], want["grad_norm"]), rel=1e-3)
    assert ours[2]["loss"] < 0.99 * ours[0]["loss"]


@needs("trl")
def test_dpo_starts_level_only_with_a_reference_of_the_same_recipe(run_trl):
    first, _, last = run_trl(2)
    assert abs(first["rewards/margins"]) < 1e-5 and last["rewards/margins"] > 0.1
    assert abs(run_trl(2, "model, reference,", "model, None,")[0]["rewards/margins"]) > 1e-3


def train(command):
    """Runs a shell command that trains for three steps, and returns their losses and whether it swapped."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, env=os.environ | OFFLINE | path, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"\{'loss': '(.*?)'", done.stdout + done.stderr)]
    assert len(losses) == 3 and losses[2] < 0.95 * losses[0]
    return losses, "moe_gg swapped 2 of 2" in done.stdout


@needs("axolotl")
def test_axolotl_gives_the_losses_of_stock_experts(tiny_checkpoint):
    plugin, lines, command = blocks("Axolotl")
    Path("moe_gg_axolotl.py").write_text(plugin)
    usual = f"""
base_model: {NAME}
datasets: [{{path: chat.jsonl, type: chat_template}}]
dataset_num_proc: 1
micro_batch_size: 8
gradient_accumulation_steps: 1
max_steps: 3
logging_steps: 1
learning_rate: 0.01
bf16: false
seed: 1
"""
    Path("config.yml").write_text(usual + lines)
    ours, swapped = train(command)
    Path("config.yml").write_text(usual + lines.partition("\n")[2])
    assert swapped and train(command) == (pytest.approx(ours, rel=1e-3), False)


@needs("swift")
def test_ms_swift_gives_the_losses_of_stock_experts(tiny_checkpoint):
    plugin, command = blocks("ms-swift")
    Path("moe_gg_swift.py").write_text(plugin)
    command = command.strip() + " --max_steps 3 --logging_steps 1 --learning_rate 0.01 --report_to none"
    command += " --use_cpu true --torch_dtype float32 --bf16 false --fp16 false --check_model false"
    ours, swapped = train(command)
    stock = command.replace(" --callbacks moe_gg", "")
    assert swapped and train(stock) == (pytest.approx(ours, rel=1e-3), False)


def assert_as_a_plain_loop(train, fp16=False):
    """`train(model, batches)` takes three steps of two micro-batches with the page's layer and loss."""
    routing = moe_gg.RoutingConfig(balance_loss=0.01, bias_rate=1e-3)
    plain, steps = moe_gg.MoE(64, 128, 8, 2, routing=routing), torch.randn(3, 2, 32, 64)
    start = copy.deepcopy(plain.state_dict())
    trained = train(copy.deepcopy(plain), steps.flatten(0, 1)).state_dict()

    optimizer = torch.optim.AdamW(plain.parameters())
    moe_gg.set_aux_loss_scale(plain, 0.5)
    for step in steps:
        for x in step:
            with torch.autocast("cpu", torch.float16, enabled=fp16):
                loss = (plain(x) - x).square().mean()
            (loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        moe_gg.update_balance(plain)
    for name, want in plain.state_dict().items():
        moved = trained[name] - start[name]
        assert moved.any() and relative_error(moved, want - start[name]) < (0.05 if fp16 else 1e-4), name


@needs("lightning")
@pytest.mark.parametrize("fp16", [False, True])
def test_lightning_ends_in_the_weights_of_a_plain_loop(fp16):
    import lightning

    def fit(layer, batches):
        exec(blocks("Lightning")[0], names := {})
        (model := names["Model"]()).layer.load_state_dict(layer.state_dict())
        scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=1)
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler) if fp16 else None
        options = {"accelerator": "cpu", "barebones": True, "max_epochs": 1, "accumulate_grad_batches": 2}
        lightning.Trainer(plugins=precision, **options).fit(model, iter(batches))
        return model.layer

    assert_as_a_plain_loop(fit, fp16)


@needs("accelerate")
def test_the_lines_for_accelerate_in_the_routing_page_end_in_the_weights_of_a_plain_loop():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    page = (DOCS / "routing.md").read_text(encoding="utf-8")
    lines = re.search(r"```python\n(with accelerator.*?)```", page, re.DOTALL)[1]

    def fit(layer, batches):
        accelerator = Accelerator(gradient_accumulation_steps=2, device_placement=False)
        layer.register_forward_hook(lambda _, inputs, y: (y - inputs[0]).square().mean())
        model, optimizer = accelerator.prepare(layer, torch.optim.AdamW(layer.parameters()))
        names = {"accelerator": accelerator, "model": model, "optimizer": optimizer}
        for batch in batches:
            exec(lines, globals() | names | {"batch": batch})
        return layer

    AcceleratorState._reset_state(True)  # an earlier Trainer's precision would last
    assert_as_a_plain_loop(fit)
