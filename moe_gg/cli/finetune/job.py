"""One fine-tuning run from start to end. All that can be refused is checked before the weights download."""

import hashlib
import importlib.util
import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from datasets import Dataset

from moe_gg.cli.finetune.config import Config
from moe_gg.cli.finetune.documents import Encoder, as_dataset, hold_out
from moe_gg.cli.finetune.examples import Example, read_examples
from moe_gg.cli.finetune.memory import Choice, choose_experts
from moe_gg.cli.finetune.model import (
    Outline,
    load_model,
    outline_of,
    padding_tokenizer,
    save_for_serving,
    stop_at,
)
from moe_gg.cli.finetune.run_folder import RunFolder, default_path
from moe_gg.cli.finetune.trainer import make_trainer
from moe_gg.cli.tokens import check_vocabulary
from moe_gg.cli.train import ranks
from moe_gg.cli.train.run_folder import locked
from moe_gg.recipe import Recipe

_MAY_CHANGE = ("subset", "split", "eval_every", "save_minutes", "out")  # when a run resumes


class _Data(NamedTuple):
    train: list[Example]
    held_out: list[Example]  # empty unless --held-out names a file


def _digest(examples: list[Example]) -> str:
    """Identifies the data by its content, whatever its file's name and format."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example[1:], sort_keys=True, default=str).encode())
    return digest.hexdigest()


def _settings(config: Config, data: _Data) -> dict[str, object]:
    """Returns all that a resumed run must share with its checkpoint."""
    return {key: value for key, value in asdict(config).items() if key not in _MAY_CHANGE} | {
        "data": _digest(data.train),
        "held_out": _digest(data.held_out) if data.held_out else config.held_out_share,
        "recipe": Recipe.load(config.recipe).spec,
        "processes": ranks.world_size(),
    }


def _documents(config: Config, outline: Outline, encoder: Encoder, data: _Data) -> tuple[Dataset, Dataset]:
    """Returns the documents to train on, and those held out."""
    train, held_out = hold_out(encoder.encode(data.train), config.held_out_share or 0, config.seed)
    held_out += encoder.encode(data.held_out) if data.held_out else []
    largest = torch.tensor([document.max() for group in train + held_out for document in group])
    check_vocabulary(largest, outline.embedding, config.model)
    ranks.say(f"{len(train):,} examples to train on, and {len(held_out):,} held out")
    return as_dataset(train), as_dataset(held_out)


def _train(
    config: Config, outline: Outline, data: _Data, choice: Choice, folder: RunFolder, device: torch.device
) -> None:
    with ranks.together():
        tokenizer = padding_tokenizer(config.model)
        encoder = Encoder(tokenizer, config.length, folder.started)
        documents = _documents(config, outline, encoder, data)
        has_answers = any(example.answers for example in data.train)
        for examples in data:
            examples.clear()  # The tokens take far less memory.
        ranks.say(choice.summary)
        model, packs = load_model(config, outline, device)
        if has_answers and encoder.end_of_turn is not None:
            stop_at(encoder.end_of_turn, model, tokenizer)
        if ranks.rank() == 0:
            folder.begin()
    trainer = make_trainer(config, model, tokenizer, documents, packs, folder, device)
    ranks.say(f"resuming from {folder.checkpoint}" if folder.checkpoint else f"training in {folder.path}")
    trainer.train(folder.checkpoint and str(folder.checkpoint))
    trainer.save_model(str(saved := folder.checkpoints / "final"))
    with ranks.together():
        if ranks.rank() == 0:
            save_for_serving(saved, model, config.model)
            folder.finish(saved)


def _next_step(config: Config, outline: Outline, folder: RunFolder) -> str:
    if not config.rank:
        serve = shlex.join(["vllm", "serve", str(folder.trained)])
        return f"the model is in {folder.trained}, and needs no export. To serve it, run:\n  {serve}"
    export = ["moe-gg", "export", str(folder.trained), str(folder.path / "served")]
    if not outline.stacks:  # Servers take no LoRA on these families' experts.
        export.append("--merge")
    return f"the adapter is in {folder.trained}. To serve it, run:\n  {shlex.join(export)}"


def finetune(config: Config, device: torch.device) -> None:
    with ranks.together():
        if config.optimizer == "adamw_8bit" and importlib.util.find_spec("bitsandbytes") is None:
            raise ValueError("--optimizer adamw_8bit needs bitsandbytes: pip install bitsandbytes")
        held_out = [config.held_out] if config.held_out_share is None else []
        data = _Data(*(read_examples(each, config.subset, config.split) for each in (config.data, held_out)))
        outline = outline_of(config.model)
        choice = choose_experts(outline, config, device)
        config = replace(config, experts=choice.experts)
        settings = _settings(config, data)
        path = Path(config.out) if config.out else default_path(config.model, settings)
        if path.is_dir():
            RunFolder(path, settings)  # This refuses a stranger's folder before a lock is put in it.
    with locked(path):
        with ranks.together():
            folder = RunFolder(path, settings)
        if folder.trained.exists():
            ranks.say("this run has already finished; choose another --out to start afresh")
        else:
            _train(config, outline, data, choice, folder, device)
    ranks.say(folder.summary())
    ranks.say(_next_step(config, outline, folder))
