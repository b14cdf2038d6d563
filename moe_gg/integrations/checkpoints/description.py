"""Keep the config of a model in memory saying how its experts are packed."""

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_gg.integrations.checkpoints.layouts import origin_of
from moe_gg.integrations.checkpoints.settings import settings_for
from moe_gg.integrations.packed import storage
from moe_gg.layers.modules import is_transformers_model
from moe_gg.runtime.releases import internals_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Description(dict[str, Any]):
    """The `quantization_config` that moe_gg gives a packed model in memory."""

    def to_dict(self) -> dict[str, Any]:
        """peft and others take a loaded model's `quantization_config` for an object with this method."""
        return copy.deepcopy({**self})


def described(config: "PreTrainedConfig") -> list["PreTrainedConfig"]:
    """Return those of a config and its text config that hold a `Description`."""
    configs = [config, config.get_text_config()]
    return [each for each in configs if isinstance(vars(each).get("quantization_config"), Description)]


def undescribed(config: "PreTrainedConfig") -> "PreTrainedConfig":
    """Return a copy of the config without its `Description`."""
    config = copy.deepcopy(config)
    for each in described(config):
        vars(each).pop("quantization_config", None)
    return config


def describe(root: nn.Module, repacked: bool) -> None:
    """Have the config of each transformers model in `root` say how it is packed, as a saved one does."""
    if not is_transformers_model(root):
        if storage.is_packed(root):  # the model around it is out of reach, so only the format can be named
            config = getattr(root.config, "_config", root.config)
            if hasattr(config, "get_text_config") and (repacked or not described(config)):
                config.quantization_config = Description(_formats_only([root]))
        for child in root.children():
            describe(child, repacked)
    elif repacked or not described(root.config):
        _describe_model(root)


def _describe_model(model: "PreTrainedModel") -> None:
    for each in described(model.config):
        vars(each).pop("quantization_config", None)
    if modules := distinct_packed(model):
        with internals_of("transformers", "describe packed experts"):
            model.config.quantization_config = Description(_settings(model, modules))


def _formats_only(modules: Iterable[nn.Module]) -> dict[str, object]:
    formats = {storage.name_of(f) for module in modules for f in storage.formats_of(module).values()}
    return {"quant_method": "moe_gg", "experts": sorted(formats)}


def _settings(model: "PreTrainedModel", modules: Mapping[str, storage.InterfaceExperts]) -> dict[str, object]:
    """Work out the `quantization_config` from shapes alone."""
    from moe_gg.integrations.checkpoints import writer

    packed = {
        path: (module, {name: storage.weight(module, name).to("meta") for name in storage.formats_of(module)})
        for path, module in modules.items()
    }
    layouts = writer.layouts_for(packed)
    origins = (layout for module in modules.values() for layout in origin_of(module).values())
    if len(layouts) < len(modules) or any(each.format is None for each in origins):
        return _formats_only(modules.values())  # Bits from moe_gg's own layout may fit no published one.

    names, state = writer.Names(model), model.state_dict()
    floats = {
        storage.plain(key): torch.empty(t.shape, device="meta")
        for key, t in state.items()
        if isinstance(t, torch.Tensor) and t.ndim > 1 and t.dtype != torch.uint8 and "lora_" not in key
    }
    downs = {path: each["down_proj"] for path, each in layouts.items()}
    return settings_for(downs, names.floats(floats), names.stored_apart)


def distinct_packed(model: "PreTrainedModel") -> dict[str, storage.InterfaceExperts]:
    """Return the packed modules by key, less those whose weights transformers ties to another's."""
    modules, tied = storage.packed_by_key(model), getattr(model, "all_tied_weights_keys", {})
    for path, module in [*modules.items()]:
        source = modules.get(tied.get(f"{path}.down_proj", "").removesuffix(".down_proj"))
        if source is not None and source.down_proj is module.down_proj:
            del modules[path]
    return modules
