"""Load a pretrained model whose experts are packed, or are to be. Only a call imports transformers."""

import copy
import re
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from moe_gg.integrations.checkpoints.adapters import Adapter
from moe_gg.integrations.checkpoints.damage import (
    check_unquantised,
    find_file,
    naming_damaged_files,
    read_json,
    weight_files,
)
from moe_gg.integrations.checkpoints.layouts import DAMAGED, check_shape
from moe_gg.integrations.checkpoints.settings import Settings, UnknownLayout, layouts_of
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.swap.sites import Skip, patterns
from moe_gg.integrations.swap.swap import swap
from moe_gg.recipe import Recipe
from moe_gg.runtime.releases import internals_of, require
from moe_gg.runtime.target import checked_backend

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_FOR_THE_MODEL = ("dtype", "torch_dtype", "quantization_config")
_SHARDING = ("distributed_config", "tp_plan", "tp_size", "device_mesh")
_NOT_WITH_PACKING = ("quantization_config", *_SHARDING, "gguf_file")
# Model types that transformers lacks, whose weights and arithmetic are those of one that it has.
_SAME_AS = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}


def from_pretrained(
    path: str | PathLike[str],
    *,
    experts: str | None = None,
    recipe: str | PathLike[str] | Recipe = "bf16",
    skip: Skip = (),
    backend: str = "auto",
    auto_class: Any = None,
    **kwargs: Any,
) -> Any:
    """Load a model with transformers' `from_pretrained`, which gets `kwargs`, and `swap` its experts.

    By default quantised experts stay as stored, packed and frozen. `experts="nvfp4"`, "mxfp4" or
    "fp8_128x128" packs them while they load, and "bf16" decodes them to the model's dtype. Other quantised
    layers, and experts named in `skip`, are decoded. A multimodal model loads whole, unless `auto_class`
    says otherwise. An adapter's folder gives a `PeftModel`, whose base is packed as it was in training.
    """
    wanted, recipe, skip = Request.load(experts), Recipe.load(recipe), patterns(skip)
    checked_backend(backend)
    require_transformers("from_pretrained")
    hub = {name: kwargs[name] for name in _HUB if name in kwargs}
    if not find_file(path, "config.json", hub) and (adapter := Adapter.find(path, hub)):
        options = {"experts": experts, "recipe": recipe, "skip": skip, "backend": backend}
        return _with_adapter(adapter, auto_class, options | kwargs)
    with_info = kwargs.pop("output_loading_info", False)
    new_head = kwargs.pop("ignore_mismatched_sizes", False)
    config, kwargs = read_config(path, kwargs)
    settings, auto_class = take_settings(path, config, hub), auto_class or class_for(config)
    given = [name for name in _NOT_WITH_PACKING if kwargs.get(name) is not None]
    if given and (settings or wanted.format):
        raise ValueError(f"{given[0]}= cannot be used while experts are packed or decoded. Leave it out")
    kwargs.setdefault("use_kernels", False)  # a hub kernel on the block would bypass the experts
    kwargs.update(config=config, output_loading_info=True, ignore_mismatched_sizes=True)  # checked below
    load = naming_damaged_files(path, **hub)(partial(auto_class.from_pretrained, path, **kwargs))
    try:
        layouts = layouts_of(settings)
    except UnknownLayout as unknown:
        with internals_of("transformers", "have it decode a checkpoint"):
            from moe_gg.integrations.checkpoints import checkpoint, foreign
        foreign.check_known(settings := settings or {}, experts, unknown)
        config.quantization_config = {**settings, "dequantize": True}
        with foreign.decoding(unknown):
            foreign.check_scales(checkpoint.Checkpoint(weight_files(path, hub), ()), settings)
            model, info = load()
            foreign.finish(model, info)
    else:
        if layouts or wanted.format:
            with internals_of("transformers", "pack or decode experts while loading"):
                from moe_gg.integrations.checkpoints.quantizer import LoadingConfig
            load = partial(load, quantization_config=LoadingConfig(layouts, wanted, skip))
        (model, info), experts = load(), None
        if not layouts and not wanted.format:
            check_unquantised(path, hub)
    _check_complete(model, info, new_head)
    swap(model, recipe, experts=experts, skip=skip, backend=backend)
    return (model, info) if with_info else model


def require_transformers(feature: str) -> None:
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError(f"{feature} needs transformers: pip install 'moe-gg[transformers]'") from error
    require("transformers", "5.17")


def class_for(config: "PreTrainedConfig", adapter: Adapter | None = None) -> Any:
    """Return the auto class that loads all of a model, or as much of it as an adapter was made for."""
    import transformers

    whole = config.get_text_config() is not config and not (adapter and adapter.is_for_text_alone())
    if whole and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _with_adapter(adapter: Adapter, auto_class: Any, options: dict[str, Any]) -> Any:
    from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftConfig, PeftModel
    from transformers import GenerationConfig

    if options.pop("output_loading_info", False):
        raise ValueError("output_loading_info= cannot be used with an adapter's folder. Leave it out")
    trainable, record = options.pop("is_trainable", False), adapter.record
    options |= {"subfolder": "", "revision": adapter.config.get("revision")}  # those given were the adapter's
    if options["experts"] is None and record.experts:
        options = {"dtype": record.dtype} | options | {"experts": record.experts}
        options["skip"] = options["skip"] or record.skip
    if auto_class is None:
        hub = {name: options[name] for name in (*_HUB, "trust_remote_code") if name in options}
        auto_class = class_for(read_config(adapter.base, hub)[0], adapter)
    base = from_pretrained(adapter.base, auto_class=auto_class, **options)
    if adapter.generation and not options.get("generation_config"):
        base.generation_config = GenerationConfig.from_pretrained(adapter.generation.parent)
    config = PeftConfig.from_pretrained(folder := str(adapter.weights.parent))
    config.inference_mode = not trainable
    model = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(base, config)
    loaded = model.load_adapter(folder, "default", is_trainable=trainable)
    if lost := [key for key in loaded.unexpected_keys if "lora_" in key]:  # peft would pass over them
        raise ValueError(
            f"{type(base).__name__} has no place for the adapter's {lost[0]}. Check auto_class=. "
            "If export wrote this adapter, it is for servers: load the one that was trained"
        )
    return model


def read_config(
    path: str | PathLike[str], kwargs: dict[str, Any]
) -> tuple["PreTrainedConfig", dict[str, Any]]:
    """Return a private copy of the config, updated from `kwargs`, and the arguments left for the model."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    if isinstance(given := kwargs.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(given), kwargs
    kept = {name: kwargs.pop(name) for name in _FOR_THE_MODEL if name in kwargs}
    shared = {name: kwargs[name] for name in (*_HUB, "trust_remote_code", "code_revision") if name in kwargs}
    try:
        entries, unused = PreTrainedConfig.get_config_dict(given or path, **kwargs)
        if (kind := _SAME_AS.get(entries.get("model_type"))) and not kwargs.get("trust_remote_code"):
            entries.pop("auto_map", None)
            entries["model_type"] = kind
            config, unused = CONFIG_MAPPING[kind].from_dict(entries, return_unused_kwargs=True, **unused)
        else:
            config, unused = AutoConfig.from_pretrained(given or path, return_unused_kwargs=True, **kwargs)
    except (OSError, ImportError):
        raise
    except Exception as error:  # A wrong entry can raise anything.
        cause = " ".join(str(error).split())
        raise ValueError(f"cannot use the config.json of {given or path}: {cause}") from error
    return config, {name: value for name, value in unused.items() if name in kwargs} | shared | kept


def take_settings(
    path: str | PathLike[str], config: "PreTrainedConfig", hub: dict[str, Any]
) -> Settings | None:
    """Return the checkpoint's `quantization_config`, and remove it so that transformers ignores it."""
    entries = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    if stored := entries[0] or entries[1]:
        return stored.to_dict() if hasattr(stored, "to_dict") else stored
    beside = find_file(path, "hf_quant_config.json", hub)  # where modelopt's earlier releases put it
    return None if beside is None else read_json(beside)


def _check_complete(model: "PreTrainedModel", info: dict[str, Any], new_head: bool) -> None:
    """Refuse missing or misshapen weights, which transformers only logs. A new task's head may be random."""
    pretrained = {*model.base_model.modules(), model.get_output_embeddings()}

    def is_pretrained(key: str) -> bool:
        return model.get_submodule(key.rpartition(".")[0]) in pretrained

    for key, found, expected in sorted(info["mismatched_keys"]):
        if is_pretrained(key):
            check_shape(key, found, expected)
        elif not new_head:
            raise ValueError(
                f"{key} is {list(found)} in the checkpoint, and {list(expected)} in the model. For a new, "
                "random head, pass ignore_mismatched_sizes=True"
            )
    if key := min(filter(is_pretrained, info["missing_keys"]), default=None):
        raise ValueError(f"the checkpoint has nothing that fits {key}, which would be random. {DAMAGED}")
    loaded = model.state_dict().keys()
    for key in sorted(info["unexpected_keys"]):
        if re.sub(r"_scales?(_inv)?$", "", key) in loaded:
            raise ValueError(
                f"the checkpoint has {key}, but config.json has no quantization_config. {DAMAGED}"
            )
