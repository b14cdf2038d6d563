"""Work out how a checkpoint stores its quantised weights from the `quantization_config` of its config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from moe_gg.formats import FORMATS, Format
from moe_gg.integrations.packed.storage import SUFFIXES

OWN_METHOD, _LOADER = "moe_gg", "moe_gg.from_pretrained"
_FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}  # safetensors' names, and int4's scale rules
DAMAGED = "The files are incomplete, or are not those of this config.json: get them again"
_REMEDY = 'Use an unquantised release of the model, with experts="nvfp4" if it is too large'


def check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if [*found] != [*expected]:
        raise ValueError(f"{name} is {[*found]} in the checkpoint, and {[*expected]} in the model. {DAMAGED}")


class Part(NamedTuple):
    """Describes one tensor of a quantised weight. Its key is the weight's name followed by `suffix`."""

    suffix: str
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """A layout stores each quantised weight in `parts`: codes, scales and, for NVFP4, a global scale."""

    name: str
    format: Format | None
    parts: tuple[Part, ...]
    divides: bool = False  # whether values are divided by the global scale, and not multiplied
    stacked: bool = False  # experts lie as [E, out, in], whichever way the model holds its floats
    formats: Mapping[str, Format] = field(default_factory=dict)  # by weight, where `format` is None

    def format_of(self, name: str, scales_dtype: str) -> Format:
        if self.format is None:
            if name not in self.formats:
                raise ValueError(f"config.json names no format for {name}. Save the model again")
            return self.formats[name]
        if self.format.element == "int4":
            return Format("int4", self.format.block, _FLOATS[scales_dtype])
        return self.format


_BYTES, _E4M3 = ("U8",), ("F8_E4M3",)
_MXFP4 = Layout("MXFP4", FORMATS["mxfp4"], (Part("_blocks", _BYTES), Part("_scales", _BYTES)), stacked=True)
_FP8 = Layout(
    "block fp8", FORMATS["fp8_128x128"], (Part("", _E4M3), Part("_scale_inv", (*_FLOATS, "F8_E8M0")))
)
_NVFP4, _SCALE = FORMATS["nvfp4"], Part("_scale", _E4M3)
_MODELOPT = Layout("modelopt's NVFP4", _NVFP4, (Part("", _BYTES), _SCALE, Part("_scale_2", ("F32",))))
_COMPRESSED_PARTS = Part("_packed", _BYTES), _SCALE, Part("_global_scale", (*_FLOATS,))
_COMPRESSED_NVFP4 = Layout("compressed-tensors' NVFP4", _NVFP4, _COMPRESSED_PARTS, divides=True)
_INT4 = Layout("int4", None, (Part("_packed", ("I32",)), Part("_scale", (*_FLOATS,))))
_OWN = Layout("moe_gg's layout", None, tuple(Part(suffix, _BYTES) for suffix in SUFFIXES), stacked=True)


def own_config(formats: Mapping[str, Format]) -> dict[str, Any]:
    """Return the `quantization_config` to save with a model, given its packed weights' formats by name.

    transformers passes over a method that it does not know, and would take fp8 codes for the weights, since
    their shapes fit. It stops at a config that names no method.
    """
    method = {"quant_method": OWN_METHOD} if any(each.packing > 1 for each in formats.values()) else {}
    return method | {"load_with": _LOADER, "formats": {name: each.spec for name, each in formats.items()}}


def layout_of(config: Mapping[str, Any]) -> Layout:
    """Return the layout that a `quantization_config` describes. The tensors show which are quantised."""
    if not isinstance(config, Mapping):
        raise ValueError(f"quantization_config must be a JSON object; got {config!r}. Mend config.json")
    try:
        if config.get("load_with") == _LOADER:
            return _own(config)
        config = {**config, **(config.get("quantization") or {})}  # as in modelopt's hf_quant_config.json
        method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
        return _READERS[_setting({"quant_method": method}, "quant_method", *_READERS)](config)
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"quantization_config has an entry of the wrong type ({error}). Mend config.json"
        ) from error


def _setting(config: Mapping[str, Any], key: str, *known: Any) -> Any:
    """Return a setting in lower case, or refuse an unknown value. None in `known` lets it be absent."""
    value = config.get(key)
    if (found := value.lower() if isinstance(value, str) else value) not in known:
        readable = " or ".join(repr(each) for each in known if each is not None) or "none"
        raise ValueError(
            f"cannot read this checkpoint: its quantization_config has {key}={value!r}, and moe_gg reads "
            f"{readable}. {_REMEDY}"
        )
    return found


def _groups(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List the settings of each group of quantised weights."""
    groups = (config.get("config_groups") or {}).values()
    return [
        {"format": group.get("format") or config.get("format"), **group["weights"]}
        for group in groups
        if isinstance(group, Mapping) and group.get("weights")
    ]


def _fp8(config: Mapping[str, Any]) -> Layout:
    _setting(config, "weight_block_size", [128, 128], (128, 128))
    _setting(config, "fmt", "e4m3", "float8_e4m3fn", None)
    _setting(config, "expert_dtype", "fp8", None)
    return _FP8


def _modelopt(config: Mapping[str, Any]) -> Layout:
    _setting(config, "quant_algo", "nvfp4")
    for group in config, *_groups(config):
        _check_nvfp4(group)
    return _MODELOPT


def _check_nvfp4(group: Mapping[str, Any]) -> None:
    _setting(group, "num_bits", 4, None)
    _setting(group, "type", "float", None)
    _setting(group, "group_size", 16, None)
    _setting(group, "symmetric", True, None)


def _compressed_group(group: Mapping[str, Any]) -> Layout:
    _setting(group, "actorder", "weight", "static", False, None)  # the others store columns out of order
    if _setting(group, "format", "pack-quantized", "nvfp4-pack-quantized") == "nvfp4-pack-quantized":
        _check_nvfp4(group)
        return _COMPRESSED_NVFP4
    _setting(group, "num_bits", 4)
    _setting(group, "type", "int", None)
    _setting(group, "symmetric", True, None)
    _setting(group, "strategy", "group", None)
    size = _setting(group, "group_size", 32, 128)
    return replace(_INT4, name=f"int4 in groups of {size}", format=Format("int4", size))


def _compressed_tensors(config: Mapping[str, Any]) -> Layout:
    _setting(config, "transform_config", {}, None)  # rotations of the activations, which the model lacks
    _setting(config.get("sparsity_config") or {}, "format", "dense", None)
    layouts = {layout.name: layout for layout in map(_compressed_group, _groups(config))}
    if len(layouts) != 1:
        raise ValueError(
            "cannot read this checkpoint: moe_gg needs one format for its quantised weights, and its "
            f"config_groups give {' and '.join(layouts) or 'none'}. {_REMEDY}"
        )
    return next(iter(layouts.values()))


def _own(config: Mapping[str, Any]) -> Layout:
    formats = {}
    for name, spec in config.get("formats", {}).items():
        try:
            formats[name] = Format.from_spec(str(spec))
        except ValueError as error:
            raise ValueError(
                f"config.json gives {name} the unknown format {spec!r}. Save the model again"
            ) from error
    return replace(_OWN, formats=formats)


_READERS = {
    "mxfp4": lambda config: _MXFP4,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
}
