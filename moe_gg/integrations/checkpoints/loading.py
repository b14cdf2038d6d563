"""Load a pretrained model whose experts are packed, or are to be. Only a call imports transformers."""

import copy
import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from moe_gg.integrations.checkpoints.layouts import DAMAGED, Layout, check_shape, layout_of
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.swap.sites import Skip, patterns
from moe_gg.integrations.swap.swap import swap
from moe_gg.recipe import Recipe
from moe_gg.runtime.releases import internals_of, require
from moe_gg.runtime.target import checked_backend

_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_FOR_THE_MODEL = ("dtype", "torch_dtype", "quantization_config")
_SHARDING = ("distributed_config", "tp_plan", "tp_size", "device_mesh")
_NOT_WITH_PACKING = ("quantization_config", *_SHARDING, "gguf_file")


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
    layers, and experts named in `skip`, are decoded. `auto_class` is `AutoModelForCausalLM` by default.
    """
    wanted, recipe, skip = Request.load(experts), Recipe.load(recipe), patterns(skip)
    checked_backend(backend)
    try:
        from transformers import AutoModelForCausalLM
    except ImportError as error:
        raise ImportError("from_pretrained needs transformers: pip install 'moe-gg[transformers]'") from error
    require("transformers", "5.17")
    from moe_gg.integrations.checkpoints.damage import naming_damaged_files

    with_info = kwargs.pop("output_loading_info", False)
    new_head = kwargs.pop("ignore_mismatched_sizes", False)
    config, kwargs = read_config(path, kwargs)
    hub = {name: kwargs[name] for name in _HUB if name in kwargs}
    with naming_damaged_files(path, **hub):
        layout = _take_layout(path, config, hub)
    if layout or wanted.format:
        if given := [name for name in _NOT_WITH_PACKING if kwargs.get(name) is not None]:
            raise ValueError(f"{given[0]}= cannot be used while experts are packed or decoded. Leave it out")
        with internals_of("transformers", "pack or decode experts while loading"):
            from moe_gg.integrations.checkpoints.quantizer import LoadingConfig
        kwargs["quantization_config"] = LoadingConfig(layout, wanted, skip)
    kwargs.setdefault("use_kernels", False)  # a hub kernel on the block would bypass the experts
    kwargs.update(output_loading_info=True, ignore_mismatched_sizes=True)  # for `_check_complete`
    load = (auto_class or AutoModelForCausalLM).from_pretrained
    with naming_damaged_files(path, **hub):
        model, info = load(path, config=config, **kwargs)
    _check_complete(model, info, new_head)
    swap(model, recipe, skip=skip, backend=backend)
    return (model, info) if with_info else model


def read_config(path: str | PathLike[str], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a private copy of the config, updated from `kwargs`, and the arguments left for the model."""
    from transformers import AutoConfig, PreTrainedConfig

    if isinstance(given := kwargs.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(given), kwargs
    kept = {name: kwargs.pop(name) for name in _FOR_THE_MODEL if name in kwargs}
    shared = {name: kwargs[name] for name in (*_HUB, "trust_remote_code", "code_revision") if name in kwargs}
    try:
        config, unused = AutoConfig.from_pretrained(given or path, return_unused_kwargs=True, **kwargs)
    except (OSError, ImportError):
        raise
    except Exception as error:  # A wrong entry can raise anything.
        cause = " ".join(str(error).split())
        raise ValueError(f"cannot use the config.json of {given or path}: {cause}") from error
    return config, {name: value for name, value in unused.items() if name in kwargs} | shared | kept


def _take_layout(path: str | PathLike[str], config: Any, hub: dict[str, Any]) -> Layout | None:
    """Return the checkpoint's layout, and remove `quantization_config` so that transformers ignores it."""
    from transformers.utils import cached_file

    entries = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    if stored := entries[0] or entries[1]:
        return layout_of(stored.to_dict() if hasattr(stored, "to_dict") else stored)
    beside = cached_file(  # where modelopt's earlier releases put it
        path,
        "hf_quant_config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    return None if beside is None else layout_of(json.loads(Path(beside).read_text("utf-8-sig")))


def _check_complete(model: Any, info: dict[str, Any], new_head: bool) -> None:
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
    for key in filter(is_pretrained, sorted(info["missing_keys"])):
        raise ValueError(f"the checkpoint has nothing that fits {key}, which would be random. {DAMAGED}")
    loaded = model.state_dict().keys()
    for key in sorted(info["unexpected_keys"]):
        if re.sub(r"_scales?(_inv)?$", "", key) in loaded:
            raise ValueError(
                f"the checkpoint has {key}, but config.json has no quantization_config. {DAMAGED}"
            )
