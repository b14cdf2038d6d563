"""Translate between a config's `quantization_config` and the layouts of the checkpoint's weights."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from moe_gg.formats import Format
from moe_gg.integrations.checkpoints.layouts import COMPRESSED, DAMAGED, LAYOUTS, Layout

Settings = Mapping[str, Any]
_MODELOPT = {
    "nvfp4": ["modelopt_nvfp4", "modelopt_nvfp4_stacks"],
    "w4a16_nvfp4": ["modelopt_nvfp4", "modelopt_nvfp4_stacks"],
    "fp8": ["fp8_tensors", "modelopt_fp8_stacks"],
    "mxfp8": ["mxfp8", "mxfp8_inv"],
}
_BY_STRATEGY = {"block": "compressed_blocks", "channel": "fp8_channels", "tensor": "fp8_tensors"}
_TRANSFORMERS_DECODES = ("mxfp4-pack-quantized", "pack-quantized")
_EXCLUDED = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")


class UnknownLayout(ValueError):
    """The checkpoint may be sound, but moe_gg has no layout for it."""

    def __init__(self, cause: str) -> None:
        remedy = 'Use an unquantised release of the model, with experts="nvfp4" if it is too large'
        super().__init__(f"cannot read this checkpoint: {cause}. {remedy}")


def layouts_of(config: Settings | None) -> tuple[Layout, ...]:
    """Return the layouts that a `quantization_config` allows. The tensors show which weight has which."""
    if not config:
        return ()
    if not isinstance(config, Mapping):
        raise ValueError(f"quantization_config must be a JSON object; got {config!r}. Mend config.json")
    try:
        if config.get("load_with") == "moe_gg.from_pretrained":
            return (_own(config),)
        config = {**config, **(config.get("quantization") or {})}  # as in modelopt's hf_quant_config.json
        method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
        # The cache's scales are not loaded, so a saved config must not call for them.
        config = {key: v for key, v in config.items() if key != "quantization" and "kv_cache" not in key}
        config["quant_method"] = _setting({"quant_method": method}, "quant_method", *_READERS)
        rows = _READERS[config["quant_method"]](config)
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"quantization_config has an entry of the wrong type ({error}). Mend config.json"
        ) from error
    if not rows:
        raise UnknownLayout("its quantization_config gives no format for any weight")
    return tuple(replace(LAYOUTS[name], settings=settings) for name, settings in rows.items())


def settings_for(packed: Mapping[str, Layout], floats: Iterable[str], apart: bool) -> dict[str, Any]:
    """Return the `quantization_config` for experts' layouts, by module, and the keys of float matrices.

    `apart` says whether transformers expects this family's experts to be stored apart.
    """
    settings: dict[str, Any] = dict(next(iter(packed.values())).settings or {})
    if settings["quant_method"] != COMPRESSED:
        return _excluding(settings, floats, packed.values())
    groups = {}
    for index, layout in enumerate({repr(each.settings): each for each in packed.values()}.values()):
        target = _pattern([path for path in packed if packed[path].settings == layout.settings])
        groups[f"group_{index}"] = {"targets": [rf"re:{target}\.\d+\.\w+$"], **(layout.settings or {})}
        del groups[f"group_{index}"]["quant_method"]
    written = {
        "quant_method": COMPRESSED,
        "quantization_status": "compressed",
        "format": settings["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [rf"re:(?!{_pattern(packed)}(\.|$)).*"],  # SGLang refuses a layer that is in neither list
    }
    known = settings["format"] in _TRANSFORMERS_DECODES or settings["weights"].get("strategy") == "channel"
    if not (known and apart and len(groups) == 1) or any(".experts." in key for key in floats):
        # transformers' own loader would drop NVFP4's global scales, or draw some experts anew.
        # It prefers a nested config, which servers do not read, so this one stops it with an error.
        written["quantization_config"] = {"config_groups": "use moe_gg.from_pretrained"}
    return written


def _excluding(settings: dict[str, Any], floats: Iterable[str], packed: Iterable[Layout]) -> dict[str, Any]:
    """Add the modules of the float matrices to those that a source's settings exclude."""
    modules = {key.rpartition(".")[0] for key in floats if not key.endswith("bias")} | {"lm_head"}
    modules |= {re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", each) for each in modules}
    # To a server an entry covers the modules inside it too, so none may lie around packed experts.
    paths = [each.origin.names[0].split(".") for each in packed if each.origin]
    modules -= {".".join(path[:length]) for path in paths for length in range(len(path))}
    for given in filter(lambda given: isinstance(given, list), [settings.pop(key, ()) for key in _EXCLUDED]):
        modules |= {*map(str, given)}
    if isinstance(layers := settings.get("quantized_layers"), Mapping):
        settings["quantized_layers"] = {name: each for name, each in layers.items() if name not in modules}
    entries = ["ignore"] * ("quant_algo" in settings)
    entries += ["modules_to_not_convert"] * (not settings["quant_method"].startswith("modelopt"))
    return copy.deepcopy(settings) | {entry: sorted(modules) for entry in entries}


def _pattern(paths: Collection[str]) -> str:
    """Match experts by their layer's number, since each server has its own names for the modules around."""
    numbers = sorted({int(number) for path in paths for number in re.findall(r"\.(\d+)\.", path)[-1:]})
    return rf"(?!.*mtp).*\.({'|'.join(map(str, numbers))})\.(\w+\.)*experts"


def _setting(config: Settings, key: str, *known: object) -> Any:
    """Return a setting in lower case, or refuse an unknown value. None in `known` lets it be absent."""
    value = config.get(key)
    if (found := value.lower() if isinstance(value, str) else value) not in known:
        readable = " or ".join(repr(each) for each in known if each is not None) or "none"
        raise UnknownLayout(f"its quantization_config has {key}={value!r}, and moe_gg reads {readable}")
    return found


def _groups(config: Settings) -> list[Settings]:
    """List the settings of each group of quantised weights, with the group itself under "group"."""
    groups = (config.get("config_groups") or {}).values()
    return [
        {"format": group.get("format") or config.get("format"), **group["weights"], "group": group}
        for group in groups
        if isinstance(group, Mapping) and group.get("weights")
    ]


def _fp8(config: Settings) -> dict[str, Settings]:
    _setting(config, "weight_block_size", [128, 128], (128, 128), None)
    _setting(config, "fmt", "e4m3", "float8_e4m3fn", None)
    _setting(config, "expert_dtype", "fp8", "fp4", None)
    rows = dict.fromkeys(["fp8", "v4_fp8", "v4_fp4", "fp8_tensors_inv"], config)
    return rows | (_modelopt(config) if "quant_algo" in config else {})


def _modelopt(config: Settings) -> dict[str, Settings]:
    mixed = _setting(config, "quant_algo", *_MODELOPT, "mixed_precision") == "mixed_precision"
    for group in _groups(config):
        _setting(group, "type", "float", None)
        _setting(group, "symmetric", True, None)
        _setting(group, "group_size", *((16, None) if group.get("num_bits") == 4 else (32, None)))
    layers = (config.get("quantized_layers") or {}).values() if mixed else [config]
    return {name: config for layer in layers for name in _MODELOPT[_setting(layer, "quant_algo", *_MODELOPT)]}


def _compressed_group(group: Settings) -> str:
    _setting(group, "actorder", "weight", "static", False, None)  # the others store columns out of order
    rows = {name: row.settings for name, row in LAYOUTS.items() if row.settings and "weights" in row.settings}
    format = _setting(group, "format", *{row["format"]: None for row in rows.values()})
    if format == "float-quantized":
        name = _BY_STRATEGY[_setting(group, "strategy", *_BY_STRATEGY)]
        group = {**group, "strategy": None}
    elif format == "pack-quantized":
        name = f"int4_{_setting(group, 'group_size', 32, 128):.0f}"
    else:
        name = next(name for name, row in rows.items() if row["format"] == format)
    written: Settings = rows.get(name, rows["fp8_channels"])
    for key in sorted(written["weights"].keys() - {"scale_dtype"}):
        _setting(group, key, written["weights"][key], None)
    return name


def _compressed_tensors(config: Settings) -> dict[str, Settings]:
    _setting(config, "transform_config", {}, None)  # rotations of the activations, which the model lacks
    _setting(config.get("sparsity_config") or {}, "format", "dense", None)
    rows: dict[str, Settings] = {}
    for each in sorted(_groups(config), key=lambda each: "experts" in str(each["group"].get("targets"))):
        scheme = {key: each["group"].get(key) for key in ("weights", "input_activations")}
        rows[_compressed_group(each)] = {"quant_method": COMPRESSED, "format": each["format"], **scheme}
    return rows  # of two groups with one layout, the experts' has come last


def _own(config: Settings) -> Layout:
    formats = {}
    for name, spec in config.get("formats", {}).items():
        try:
            formats[name] = Format.from_spec(str(spec))
        except ValueError as error:
            raise ValueError(f"config.json gives {name} the unknown format {spec!r}. {DAMAGED}") from error
    return replace(LAYOUTS["own"], formats=formats)


_READERS: dict[str, Callable[[Settings], dict[str, Settings]]] = {
    "mxfp4": lambda config: {"mxfp4": config},
    "fp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    COMPRESSED: _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
}
