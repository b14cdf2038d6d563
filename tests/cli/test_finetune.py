"""`moe-gg finetune` trains as stock TRL and peft do, resumes after a kill, and leads to a served model."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import relative_error

import moe_gg
from moe_gg.cli import main

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
import datasets  # noqa: E402
import tiny_chat  # noqa: E402
import transformers  # noqa: E402
from tiny_chat import finetune  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOAD = {"experts_implementation": "eager", "use_kernels": False}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # Stock TRL then reports nothing to the hub.


def stock_trainer(folder, rank, experts, held_out, **options):
    """TRL and peft alone, on the weights that the command trains on. TRL needs the answers marked."""
    decoded = moe_gg.from_pretrained(folder / "model", experts=experts)
    moe_gg.swap(decoded, experts="bf16")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **LOAD)
    model.load_state_dict(decoded.state_dict())
    transformers.set_seed(0)
    if rank:
        targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        targets["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, **targets))
    options |= {"learning_rate": 1e-2, "max_length": 64, "assistant_only_loss": True, "seed": 0}
    options |= {
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    config = trl.SFTConfig(folder / "stock", router_aux_loss_coef=0.0 if rank else None, **options)
    train, held_out = map(datasets.Dataset.from_list, (tiny_chat.conversations(16), held_out))
    return trl.SFTTrainer(model, config, None, train, held_out, tiny_chat.tokenizer(tiny_chat.MARKED))


@pytest.mark.slow_except("nvfp4")
@pytest.mark.parametrize(("rank", "experts"), [(4, "nvfp4"), (0, "bf16")])
def test_losses_equal_those_of_stock_trl_and_peft(rank, experts, tmp_path):
    held_out = tiny_chat.conversations(3, seed=1)
    flags = ["--held-out", tiny_chat.write_lines(tmp_path / "held.jsonl", held_out), "--rank", rank]
    flags += ["--experts", experts, *"--steps 4 --batch 2 --accumulate 2 --eval-every 9".split()]
    ours = finetune(tmp_path / "run", *tiny_chat.save(tmp_path), *flags)

    sizes = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    # Padding would count in the balance loss of full training.
    stock = stock_trainer(tmp_path, rank, experts, held_out, packing=True, padding_free=not rank, **sizes)
    stock.train()
    assert ours["losses"] == pytest.approx([each["loss"] for each in stock.state.log_history[:4]], rel=1e-4)
    # In two epochs, each token chooses two experts in each layer. Some filler is counted too.
    tokens = 2 * sum(map(len, stock.train_dataset["input_ids"]))
    assert [2 * tokens <= sum(load) < 3 * tokens for load in ours["expert_load"]] == [True, True]
    stock.aux_loss_enabled = False
    (_, before), (_, after) = ours["held_out"]
    assert after == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4) and after < 0.9 * before


@pytest.mark.slow_except("gpt_oss")
@pytest.mark.parametrize("family", ["gpt_oss", "lfm2_moe"])
def test_documents_in_one_step_do_not_see_each_other(family, tmp_path):
    """GPT-OSS's own mask ignores documents, and LFM2's convolutions would carry one into the next."""
    arguments = tiny_chat.save(tmp_path, family)
    ours = finetune(tmp_path / "run", *arguments, *"--held-out 0 --batch 16 --rank 2".split())

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **LOAD)
    tokenizer, losses = tiny_chat.tokenizer(tiny_chat.MARKED), []
    for row in tiny_chat.conversations(16):
        one = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
        ids, answer = torch.tensor(one["input_ids"]), torch.tensor(one["assistant_masks"]).bool()
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[answer[1:]].tolist()
    assert ours["losses"] == pytest.approx([sum(losses) / len(losses)], rel=1e-5)


def test_trl_and_peft_leave_every_part_of_the_compiled_step_in_use(tmp_path, monkeypatch):
    """A hook or an argument of theirs would cost only speed, which no loss shows."""
    reports = []
    monkeypatch.setattr("moe_gg.integrations.step.step.device_obstacle", lambda _: None)
    monkeypatch.setattr(
        "moe_gg.integrations.step.step._Call._capture", lambda call, _: reports.append(str(call.step.report))
    )
    finetune(tmp_path / "run", *tiny_chat.save(tmp_path), *"--rank 2 --steps 4 --experts nvfp4".split())
    assert "2 of 2 compiled whole" in reports[0] and "stock" not in reports[0]


class Killed(BaseException):
    pass


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("rank", [2, 0])
def test_a_run_killed_while_saving_resumes_to_the_same_losses(rank, tmp_path, monkeypatch, capsys):
    arguments = [*tiny_chat.save(tmp_path), *f"--rank {rank} --steps 5 --batch 4 --save-minutes 0".split()]
    arguments += ["--eval-every", "3"]
    whole, out = finetune(tmp_path / "whole", *arguments), tmp_path / "killed"
    save = transformers.TrainerState.save_to_json

    def die_in_the_fourth(state, path):
        save(state, path)
        if state.global_step == 4:
            Path(path).write_text(Path(path).read_text()[:99])
            raise Killed

    with monkeypatch.context() as patches, pytest.raises(Killed):
        patches.setattr(transformers.TrainerState, "save_to_json", die_in_the_fourth)
        finetune(out, *arguments)
    assert main(["finetune", *arguments, "--out", str(out), "--seed", "1"]) == 2
    assert "holds a run with another seed" in capsys.readouterr().err

    resumed = finetune(out, *arguments)
    assert "resuming from " + str(out / "checkpoints/checkpoint-3") in capsys.readouterr().out
    assert (resumed["losses"], resumed["held_out"]) == (whole["losses"], whole["held_out"])
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert not (out / "checkpoints").exists() and files[out / "results.png"].startswith(b"\x89PNG")
    finetune(out, *arguments)
    assert "already finished" in capsys.readouterr().out
    assert files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_the_printed_command_exports_a_model_that_answers(tmp_path, capsys, monkeypatch):
    """As in a base model, the template ends an answer with a token at which the model does not stop."""
    monkeypatch.chdir(tmp_path)
    arguments = tiny_chat.save(Path(), eos_token_id=3)
    arguments += "--experts nvfp4 --steps 16 --batch 3 --rank 8".split()
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.add_special_tokens({"eos_token": "\3"})
    tokenizer.save_pretrained("model")
    Path("model/preprocessor_config.json").write_text("{}")
    assert main(["finetune", *arguments, "--eval-every", "16"]) == 0
    said = capsys.readouterr().out
    assert "rounded to nvfp4" in said and "tokens/s" in said
    _, *export = shlex.split(said.splitlines()[-1])
    assert main(export) == 0

    assert Path(export[1], "preprocessor_config.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(export[2], "base"))
    assert tokenizer.eos_token == "</s>"  # for the servers
    prompt = tokenizer.apply_chat_template(
        tiny_chat.turn("say cdefg", "")[:1], add_generation_prompt=True, return_tensors="pt"
    )
    for folder in export[1], Path(export[2], "adapter"):
        tokens = moe_gg.from_pretrained(folder).generate(**prompt, max_new_tokens=9)
        assert tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]) == "CDEFG</s>"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_two_processes_train_as_one_does(tmp_path):
    arguments = [*tiny_chat.save(tmp_path), *"--experts nvfp4 --rank 2 --steps 2 --save-minutes 0".split()]
    one = finetune(tmp_path / "one", *arguments, "--batch", "4")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*torchrun, "-m", "moe_gg", "finetune", *arguments, "--batch", "2", "--out", tmp_path / "two"]
    said = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    two = json.loads((tmp_path / "two/results.json").read_text())
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-4) and said.count("moe-gg export") == 1
    for key in "held_out", "expert_load":
        assert relative_error(torch.tensor(two[key]).float(), torch.tensor(one[key]).float()) < 0.02


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rank 0 --experts nvfp4", "--rank 0 cannot train them"),
        ("--experts int3", "experts must be one of"),
        ("--steps 0", "--steps must be at least 1"),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--held-out 5", "a share from 0 to under 1"),
        ("--length 5", "no answer starts within --length 5"),
        ("--out model", "holds chat_template.jinja, which is not this run's"),
        ("--learning-rate 1e9 --rank 0 --held-out 0", "diverged at step"),
    ],
)
def test_a_run_that_cannot_work_is_refused_in_one_line(flags, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["finetune", *tiny_chat.save(tmp_path), *flags.split()]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path("model").glob(".*"))
