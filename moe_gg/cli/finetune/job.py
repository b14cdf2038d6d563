"""One fine-tuning run from start to end. All that can be refused is checked before the weights download."""

import hashlib
import importlib.util
import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import torch
from datasets import Dataset

from moe_gg.cli.finetune.config import Config
from moe_gg.cli.finetune.documents import Encoder, as_dataset, hold_out
from moe_gg.cli.finetune.examples import Example, read_examples
from moe_gg.cli.finetune.memory import choose_experts
from moe_gg.cli.finetune.model import Outline, load_model, outline_of, padding_tokenizer
from moe_gg.cli.finetune.run_folder import RunFolder, default_path
from moe_gg.cli.finetune.trainer import make_trainer
from moe_gg.cli.tokens import check_vocabulary
from moe_gg.cli.train import ranks
from moe_gg.cli.train.run_folder import locked
from moe_gg.recipe import Recipe

_MAY_CHANGE = ("subset", "split", "eval_every", "save_minutes", "out")  # when a run resumes


def _digest(examples: list[Example]) -> str:
    """Identifies the data by its content, whatever its file's name and format."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example[1:], sort_keys=True, default=str).encode())
    return digest.hexdigest()


def _settings(config: Config, examples: list[Example], others: list[Example]) -> dict[str, object]:
    """Returns all that a resumed run must share with its checkpoint."""
    return {key: value for key, value in asdict(config).items() if key not in _MAY_CHANGE} | {
        "data": _digest(examples),
        "held_out": _digest(others) if others else config.held_out_share,
        "recipe": Recipe.load(config.recipe).spec,
        "processes": ranks.world_size(),
    }


def _documents(
    config: Config, outline: Outline, encoder: Encoder, examples: list[Example], others: list[Example]
) -> tuple[Dataset, Dataset]:
    """Returns the documents to train on, and those held out."""
    train, held_out = hold_out(encoder.encode(examples), config.held_out_share or 0, config.seed)
    held_out += encoder.encode(others) if others else []
    largest = torch.tensor([document.max() for group in train + held_out for document in group])
    check_vocabulary(largest, outline.embedding, config.model)
    ranks.say(f"{len(train):,} examples to train on, and {len(held_out):,} held out")
    return as_dataset(train), as_dataset(held_out)


def finetune(config: Config, device: torch.device) -> None:
    with ranks.together():
        if config.optimizer == "adamw_8bit" and importlib.util.find_spec("bitsandbytes") is None:
            raise ValueError("--optimizer adamw_8bit needs bitsandbytes: pip install bitsandbytes")
        examples = read_examples(config.data, config.subset, config.split)
        files = [config.held_out] if config.held_out_share is None else []
        others = read_examples(files, config.subset, config.split)
        outline = outline_of(config.model)
        choice = choose_experts(outline, config, device)
        config = replace(config, experts=choice.experts)
        settings = _settings(config, examples, others)
        path = Path(config.out) if config.out else default_path(config.model, settings)
        if path.is_dir():
            RunFolder(path, settings)  # This refuses a stranger's folder before a lock is put in it.
    with locked(path):
        with ranks.together():
            folder = RunFolder(path, settings)
        if folder.trained.exists():
            ranks.say("this run has already finished; choose another --out to start afresh")
        else:
            with ranks.together():
                tokenizer = padding_tokenizer(config.model)
                encoder = Encoder(tokenizer, config.length, folder.started)
                documents = _documents(config, outline, encoder, examples, others)
                del examples, others
                ranks.say(choice.summary)
                model, packs = load_model(config, outline, device)
                if ranks.rank() == 0:
                    folder.begin()
            trainer = make_trainer(config, model, tokenizer, documents, packs, folder, device)
            ranks.say(f"resuming from {folder.checkpoint}" if folder.checkpoint else f"training in {path}")
            trainer.train(folder.checkpoint and str(folder.checkpoint))
            trainer.save_model(str(saved := folder.checkpoints / "final"))
            with ranks.together():
                if ranks.rank() == 0:
                    folder.finish(saved)
    ranks.say(folder.summary())
    if config.rank:
        export = ["moe-gg", "export", str(folder.trained), str(path / "served")]
        export += ["--merge"] * (not outline.stacks)  # Servers take no LoRA on these families' experts.
        ranks.say(f"the adapter is in {folder.trained}. To serve it, run:\n  {shlex.join(export)}")
    else:
        serve = shlex.join(["vllm", "serve", str(folder.trained)])
        ranks.say(f"the model is in {folder.trained}, and needs no export. To serve it, run:\n  {serve}")
