"""The layouts in which checkpoints store quantised weights. Each is a row that serves reading and writing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_gg.formats import FORMATS, Format
from moe_gg.integrations.packed.storage import SUFFIXES

DAMAGED = "The files are incomplete, or are not those of this config.json: get them again"
COMPRESSED = "compressed-tensors"
_INT4_SCALES = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}  # safetensors' names, and int4's scale rules
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I32": torch.int32}
_DTYPES |= {"U8": torch.uint8, "I8": torch.int8}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}


def check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if [*found] != [*expected]:
        raise ValueError(f"{name} is {[*found]} in the checkpoint, and {[*expected]} in the model. {DAMAGED}")


def compact(t: Tensor) -> Tensor:
    """Copy a tensor. Unlike `contiguous`, this also resets the strides of axes of length 1."""
    return t.clone(memory_format=torch.contiguous_format)


class Part(NamedTuple):
    """Describes one tensor of a quantised weight. It is written in the first of `dtypes`."""

    suffix: str
    dtypes: tuple[str, ...]
    shape: tuple[int, ...] | None = None  # known once the tensor has been found in a checkpoint

    def key(self, weight: str) -> str:
        """Append the suffix to a weight's name. A suffix that starts with a dot replaces ".weight"."""
        return (weight.removesuffix(".weight") if self.suffix.startswith(".") else weight) + self.suffix


class Origin(NamedTuple):
    """Where a checkpoint held one weight of an experts module."""

    path: str  # the module's name in the model that was loaded
    names: tuple[str, ...]  # of the stored weights, in the order of the rows
    beside: Mapping[str, Tensor]  # what the module does not hold, such as the activations' scales, by key


@dataclass(frozen=True, eq=False)
class Layout:
    """A layout stores each quantised weight in `parts`: codes, scales and, for NVFP4, a global scale."""

    name: str
    format: Format | None  # None in moe_gg's own layout, whose parts are the bytes that a module holds
    parts: tuple[Part, ...]
    settings: Mapping[str, object] | None = None  # for `quantization_config`; if None, a source gives them
    divides: bool = False  # whether values are divided by the global scale, and not multiplied
    stacked: bool = False  # experts lie in one stack, whose axes do not follow the model's floats
    one_scale: bool = False  # a matrix has one scale, which a module repeats for each output channel
    formats: Mapping[str, Format] = field(default_factory=dict)  # by weight, where `format` is None
    turned: bool = False  # a stack lies as [E, in, out]
    rows_per_scale: int = 1  # a module repeats each stored scale for so many output channels
    origin: Origin | None = None

    @property
    def is_compressed(self) -> bool:
        """Whether the layout is written as one of compressed-tensors'."""
        return self.settings is not None and self.settings["quant_method"] == COMPRESSED

    def format_of(self, name: str, scales_dtype: str) -> Format:
        if self.format is None:
            if name not in self.formats:
                raise ValueError(f"config.json names no format for {name}. {DAMAGED}")
            return self.formats[name]
        if self.format.element == "int4":
            return Format("int4", self.format.block, _INT4_SCALES[scales_dtype])
        return self.format

    def by_rows(self) -> "Layout":
        """Repeat each square block's scale for its rows, so that a matrix may end inside a block."""
        return replace(self, format=_ROWS_OF_BLOCKS, rows_per_scale=_BLOCKS.block_rows)

    def held(self, index: int, stored: Tensor, format: Format, rows: Sequence[int]) -> Tensor:
        """Turn a stored part into the bytes that a module holds. `rows` is the weight's shape less K."""
        stored = stored.mT if self.turned and stored.ndim == 3 else stored
        if self.format is None or index == 0:
            return stored.contiguous().view(torch.uint8).flatten(len(rows) - (index == 2))
        if index == 2:
            stored = (1 / stored.float() if self.divides else stored.float()).reshape(-1, 1)
            stored = stored.expand(math.prod(rows[:-1]), rows[-1]).reshape(*rows)
        else:
            stored = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
            if self.one_scale:
                stored = stored.reshape(-1, *[1] * len(rows)).expand(*rows, 1)
            stored = stored.to(format.scale_dtype)
            if self.rows_per_scale > 1:
                stored = stored.repeat_interleave(self.rows_per_scale, -2)[..., : rows[-1], :]
        return compact(stored).view(torch.uint8)

    def stored(self, index: int, held: Tensor, format: Format) -> Tensor:
        """Undo `held`, into a tensor of its own."""
        dtype, shape = _DTYPES[self.parts[index].dtypes[0]], self.parts[index].shape
        if index == 2:
            held = (1 / held.view(torch.float32) if self.divides else held.view(torch.float32)).to(dtype)
        elif index == 1:
            as_floats = torch.float8_e8m0fnu if dtype == torch.uint8 else dtype
            held = held.view(format.scale_dtype)[..., :: self.rows_per_scale, :].to(as_floats)
        elif self.parts[0].suffix == "_blocks":
            held = held.unflatten(-1, (-1, 16))
        if index == 2 or (index == 1 and self.one_scale):
            shape = (1,) if shape is None else shape
            held = held.flatten()[:: held.numel() // math.prod(shape)].reshape(shape)
        elif self.turned:
            held = held.mT
        return compact(held).view(dtype)


def origin_of(module: nn.Module) -> Mapping[str, Layout]:
    """Return the layout that each of a module's weights was read from, if they stay packed as stored."""
    return vars(module).get("moe_gg_origin", {})


def _compressed(format: str, bits: int, strategy: str, inputs: object = None, **weights: object) -> dict:
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "strategy": strategy} | weights
    return {"quant_method": COMPRESSED, "format": format, "weights": weights, "input_activations": inputs}


def _int4(size: int) -> Layout:
    settings = _compressed("pack-quantized", 4, "group", type="int", group_size=size)
    parts = Part("_packed", ("I32",)), _FLOAT_SCALES
    return Layout(f"int4 in groups of {size}", Format("int4", size), parts, settings)


_NVFP4, _MXFP4, _BLOCKS = FORMATS["nvfp4"], FORMATS["mxfp4"], FORMATS["fp8_128x128"]
_CHANNELS, _ROWS_OF_BLOCKS = Format("e4m3", "row", "exact"), Format("e4m3", 128, "exact")
_BYTES, _E8M0, _FLOATS = ("U8",), ("U8", "F8_E8M0"), (*_INT4_SCALES,)
_FP8_CODES, _FP4_CODES = Part("", ("F8_E4M3",)), Part("_packed", _BYTES)
_FLOAT_SCALES, _E4M3_SCALES = Part("_scale", _FLOATS), Part("_scale", ("F8_E4M3",))
_MX_SCALES = Part("_scale", _E8M0)
_DYNAMIC = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
_BY_128, _BY_32 = ({**_DYNAMIC, "strategy": "group", "group_size": size} for size in (128, 32))

# Experts without a layout of their source's are written in the first row that has settings and holds them.
LAYOUTS = {
    "mxfp4": Layout(
        "MXFP4",
        _MXFP4,
        (Part("_blocks", _BYTES), Part("_scales", _E8M0)),
        {"quant_method": "mxfp4"},
        stacked=True,
    ),
    "compressed_nvfp4": Layout(
        "compressed-tensors' NVFP4",
        _NVFP4,
        (_FP4_CODES, _E4M3_SCALES, Part("_global_scale", _FLOATS)),
        _compressed("nvfp4-pack-quantized", 4, "tensor_group", group_size=16),
        divides=True,
    ),
    "compressed_mxfp4": Layout(
        "compressed-tensors' MXFP4",
        _MXFP4,
        (_FP4_CODES, _MX_SCALES),
        _compressed("mxfp4-pack-quantized", 4, "group", group_size=32, scale_dtype="torch.uint8"),
    ),
    "compressed_blocks": Layout(
        "compressed-tensors' block fp8",
        _BLOCKS,
        (_FP8_CODES, _FLOAT_SCALES),
        _compressed("float-quantized", 8, "block", _BY_128, block_structure=[128, 128]),
    ),
    "fp8_channels": Layout(
        "fp8 by channel",
        _CHANNELS,
        (_FP8_CODES, _FLOAT_SCALES),
        _compressed("float-quantized", 8, "channel", {**_DYNAMIC, "strategy": "token"}),
    ),
    "mxfp8": Layout(
        "MXFP8",
        FORMATS["mxfp8"],
        (_FP8_CODES, _MX_SCALES),
        _compressed("mxfp8-quantized", 8, "group", _BY_32, group_size=32, scale_dtype="torch.uint8"),
    ),
    "int4_32": _int4(32),
    "int4_128": _int4(128),
    "fp8": Layout("block fp8", _BLOCKS, (_FP8_CODES, Part("_scale_inv", (*_FLOATS, *_E8M0)))),
    "v4_fp8": Layout("DeepSeek-V4's fp8", _BLOCKS, (_FP8_CODES, Part(".scale", (*_FLOATS, *_E8M0)))),
    "v4_fp4": Layout("DeepSeek-V4's MXFP4", _MXFP4, (Part("", ("I8",)), Part(".scale", _E8M0))),
    "modelopt_nvfp4": Layout(
        "modelopt's NVFP4", _NVFP4, (Part("", _BYTES), _E4M3_SCALES, Part("_scale_2", ("F32",)))
    ),
    "modelopt_nvfp4_stacks": Layout(
        "modelopt's stacked NVFP4",
        _NVFP4,
        (Part("", _BYTES), Part("_weight_scale", ("F8_E4M3",)), Part("_weight_scale_2", ("F32",))),
        stacked=True,
        turned=True,
    ),
    "modelopt_fp8_stacks": Layout(
        "modelopt's stacked fp8",
        _CHANNELS,
        (_FP8_CODES, Part("_weight_scale", _FLOATS)),
        stacked=True,
        one_scale=True,
        turned=True,
    ),
    "fp8_tensors": Layout("fp8 by tensor", _CHANNELS, (_FP8_CODES, _FLOAT_SCALES), one_scale=True),
    "fp8_tensors_inv": Layout(
        "fp8 by tensor", _CHANNELS, (_FP8_CODES, Part("_scale_inv", _FLOATS)), one_scale=True
    ),
    "mxfp8_inv": Layout("MiniMax's MXFP8", FORMATS["mxfp8"], (_FP8_CODES, Part("_scale_inv", _E8M0))),
    "own": Layout("moe_gg's layout", None, tuple(Part(suffix, _BYTES) for suffix in SUFFIXES), stacked=True),
}
