"""Find what to train in a model of any supported family, and load the model with its adapter."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from moe_gg.cli.finetune.config import Config
from moe_gg.cli.tokens import load_tokenizer
from moe_gg.integrations.checkpoints.adapters import GENERATION
from moe_gg.integrations.checkpoints.damage import find_file
from moe_gg.integrations.checkpoints.loading import class_for, from_pretrained, read_config, take_settings
from moe_gg.integrations.checkpoints.settings import Settings
from moe_gg.integrations.packed import storage
from moe_gg.integrations.step.compile import compile
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.integrations.swap.state import state_of
from moe_gg.integrations.swap.swap import swap

_ATTENTION = re.compile("(Attention|MLA|DeltaNet)$")  # the ends of their classes' names


class Outline(NamedTuple):
    """What a model's config says of it, with no weight read."""

    quantization: Settings | None
    embedding: nn.Embedding
    weights: int
    layers: int
    width: int
    multimodal: bool
    stacks: list[torch.Size]  # the shapes [E, out, in] of the experts' weights that can be packed
    target_modules: list[str]
    target_parameters: list[str]
    adapter_per_rank: int  # weights of LoRA, for each unit of its rank


def outline_of(name: str) -> Outline:
    """Builds the model on the meta device. LoRA goes on the decoder's attention and routed experts."""
    config, _ = read_config(name, {})
    quantization = take_settings(name, config, {})
    with torch.device("meta"):
        model = class_for(config).from_config(config)
    swapped = {layer.name: model.get_submodule(layer.name) for layer in swap(model).layers}
    decoder = re.split(r"\.\d+\.", next(iter(swapped)))[0]
    layers = model.get_submodule(decoder)
    matrices = {
        f"{path}.{child}": linear.weight
        for path, module in layers.named_modules(prefix=decoder)
        if _ATTENTION.search(type(module).__name__)
        for child, linear in module.named_children()
        if type(linear) is nn.Linear
    }
    experts = {
        f"{path}.{weight}": module.get_parameter(weight)
        for path, module in swapped.items()
        if (state := state_of(module))
        for weight in state.lora_stacks.names
    }
    stacks = [
        storage.oriented(module, getattr(module, weight)).shape
        for module in filter(on_interface, swapped.values())
        for weight in storage.projections(module)
    ]
    shapes = [weight.shape for weight in (matrices | experts).values()]
    return Outline(
        quantization,
        embedding := model.get_input_embeddings(),
        sum(weight.numel() for weight in model.parameters()),
        len(layers),
        embedding.embedding_dim,
        config.get_text_config() is not config,
        stacks,
        [*matrices],
        [*experts],
        sum(shape[:-2].numel() * sum(shape[-2:]) for shape in shapes),
    )


def padding_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(name)
    if tokenizer.pad_token is None and tokenizer.eos_token is None:  # Padding has no label, so any will do.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def stop_at(token: int, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Makes generation stop at the token that ends an answer. A base model stops only at a text's end.

    The token becomes the tokenizer's `eos_token`, which servers obey and `Trainer` adds to the model's.
    """
    stops = model.generation_config.eos_token_id
    if token not in (stops if isinstance(stops, list) else [stops]):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(token)


def save_for_serving(folder: Path, model: PreTrainedModel, name: str) -> None:
    """Adds the files that `Trainer` leaves out: the stop tokens, and a multimodal model's processors."""
    model.generation_config.to_json_file(folder / GENERATION)
    for processor in "processor", "preprocessor", "video_preprocessor":
        if file := find_file(name, f"{processor}_config.json", {}):
            shutil.copyfile(file, folder / file.name)


def load_model(config: Config, outline: Outline, device: torch.device) -> tuple[nn.Module, bool]:
    """Returns the model to train, and whether it can keep apart the documents that share a sequence."""
    on_gpu = device.type == "cuda"
    # Trained weights are in fp32, because bf16 would round small updates away. peft sees to the adapter's.
    dtype = torch.bfloat16 if on_gpu and config.rank else torch.float32
    model = from_pretrained(
        config.model, experts=config.experts, recipe=config.recipe, dtype=dtype, device_map=device
    )
    set_seed(config.seed)
    if config.rank:
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.rank,
            lora_alpha=2 * config.rank,
            target_modules=outline.target_modules,
            target_parameters=outline.target_parameters,
        )
        with device:
            model = get_peft_model(model, lora)
    # On a CPU, Inductor takes minutes and a C++ compiler, and free memory cannot be measured.
    report = compile(model) if on_gpu else compile(model, disable=True, checkpointing=True)
    packs = not (report.attention.startswith("as stock") or outline.multimodal)
    if packs:  # Some families' own masks, such as GPT-OSS's, would let documents see each other.
        model.moe_gg_step.separates_documents = True
    return model, packs
