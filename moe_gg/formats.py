"""Number formats, and the quantised tensor that holds values in one.

A value is `element * scale * global_scale`. Scales cover blocks along one axis, the one that a GEMM
contracts, and the elements are contiguous along it. Below, a *row* is one vector along that axis: a token's
row, a weight's output channel or, for a cast along axis 0, a column.

docs/recipes.md has the shapes of the data and the scales. The kernels also rely on the following.

- E2M1 and int4 (stored plus 8) are packed in uint8 along the axis, with the even element in the low bits.
- Rows start a multiple of 16 bytes apart. Scales are contiguous, except that the fp32 scales of rows are
  block-major, with strides (1, M rounded up to 16).
- In a cast along axis 0, each group is padded with zeros to a multiple of 128. Without `ends` nothing is
  padded, and the cast is the `.mT` of one along axis -1. What follows the last group is always undefined.
- A Hadamard transform pads the axis to a multiple of its size; GEMMs must contract all of `Quantized.length`.
- `global_scale` is None, fp32 [G] ([1] without groups), or [G, N] by output channel, which `.mT` keeps as is.
"""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

GROUP_ALIGNMENT = 128  # rows; every block length and every Hadamard size divides it
HADAMARD_SIZES = (16, 32, 64)
_MOST_PIECES, _SMALLEST_PIECE = 8, 4096  # the latter in elements


class Element(NamedTuple):
    """The grid of an element type, and the dtype that stores it."""

    largest: float
    smallest_normal: float
    mantissa_bits: int
    dtype: torch.dtype


ELEMENTS = {
    "e4m3": Element(448.0, 2.0**-6, 3, torch.float8_e4m3fn),
    "e5m2": Element(57344.0, 2.0**-14, 2, torch.float8_e5m2),
    "e2m1": Element(6.0, 1.0, 1, torch.uint8),
    "int4": Element(7.0, 8.0, 3, torch.uint8),  # all below the smallest normal, where the step is 1
}

Block = int | tuple[int, int] | str
_Choice = TypeVar("_Choice")


class _Rule(NamedTuple):
    dtype: torch.dtype
    elements: tuple[str, ...]
    blocks: tuple[Block, ...]


_FP32_RULE = _Rule(torch.float32, ("e4m3", "e5m2"), (128, (128, 128), "row", "tensor"))
_MX_RULE = _Rule(torch.float8_e8m0fnu, ("e4m3", "e5m2", "e2m1"), (32,))
_RULES = {
    "exact": _FP32_RULE,
    "pow2": _FP32_RULE,
    "rceil": _MX_RULE,
    "floor": _MX_RULE,
    "nvfp4": _Rule(torch.float8_e4m3fn, ("e2m1",), (16, (16, 16))),
}
# int4 is only ever read, so its scales have a dtype and no rule that picks them.
_INT4_RULES = {
    name: _Rule(dtype, ("int4",), (32, 128))
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32))
}


def choose(what: str, value: object, choices: Collection[_Choice]) -> _Choice:
    """Returns the member of `choices` that `value` names, ignoring letter case."""
    wanted = value.lower() if isinstance(value, str) else value
    for choice in choices:
        if choice == wanted:
            return choice
    raise ValueError(f"{what} must be one of {', '.join(repr(c) for c in choices)}; got {value!r}")


@dataclass(frozen=True)
class Format:
    """An element type, the block that shares a scale, and the rule that picks the scale.

    `block` is a length along the axis, a square such as (128, 128), "row" (a whole row) or "tensor" (a
    whole group). `scale_rule` is "exact" or "pow2" (fp32 scales), "rceil" or "floor" (MX, E8M0 scales) or
    "nvfp4" (E4M3 scales under a global one); by default it is the block's usual rule. For "int4", which
    checkpoints hold and nothing casts to, it names the scales' dtype: "bf16", "fp16" or "fp32".
    """

    element: str
    block: Block
    scale_rule: str = ""
    spec: str = field(init=False, repr=False, compare=False)  # for `from_spec`: ops cannot take objects

    def __post_init__(self) -> None:
        block = tuple(self.block) if isinstance(self.block, list) else self.block
        if isinstance(block, tuple) and len(block) == 2 and block[0] == 1:
            block = block[1]
        rules = _INT4_RULES if str(self.element).lower() == "int4" else _RULES
        block = choose("block", block, {block: None for rule in rules.values() for block in rule.blocks})
        fitting = [name for name, rule in rules.items() if block in rule.blocks]
        usual = "pow2" if block == "row" else fitting[0]
        rule = choose(f"scale_rule for block {block!r}", self.scale_rule or usual, fitting)
        element = choose(f"element for block {block!r}", self.element, rules[rule].elements)
        object.__setattr__(self, "element", element)
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "scale_rule", rule)
        object.__setattr__(self, "spec", f"{element} {rule} {self.block_rows} {self.span or block}")

    @staticmethod
    def load(format: "str | Format") -> "Format":
        """Returns the format of that name. A recipe's name stands for its activations' format."""
        return format if isinstance(format, Format) else FORMATS[choose("format", format, FORMATS)]

    @staticmethod
    @functools.cache
    def from_spec(spec: str) -> "Format":
        element, rule, outer, span = spec.split()
        return Format(element, (int(outer), int(span)) if span.isdigit() else span, rule)

    @property
    def span(self) -> int:
        """The number of a row's elements that share a scale; 0 stands for all of them."""
        if isinstance(self.block, str):
            return 0
        return self.block[1] if isinstance(self.block, tuple) else self.block

    @property
    def block_rows(self) -> int:
        """The number of rows that share one stored scale."""
        return self.block[0] if isinstance(self.block, tuple) else 1

    @property
    def spans_group(self) -> bool:
        """Whether some scale follows the largest value of a whole group."""
        return self.block == "tensor" or self.scale_rule == "nvfp4"

    @property
    def packing(self) -> int:
        """Elements in a byte."""
        return 2 if self.element in ("e2m1", "int4") else 1

    @property
    def dtype(self) -> torch.dtype:
        return ELEMENTS[self.element].dtype

    @property
    def scale_dtype(self) -> torch.dtype:
        return (_INT4_RULES if self.element == "int4" else _RULES)[self.scale_rule].dtype


FORMATS = {
    "fp8": Format("e4m3", 128),
    "fp8_128x128": Format("e4m3", (128, 128)),
    "fp8_rowwise": Format("e4m3", "row"),
    "fp8_tensorwise": Format("e4m3", "tensor"),
    "mxfp8": Format("e4m3", 32),
    "mxfp4": Format("e2m1", 32),
    "nvfp4": Format("e2m1", 16),
    "nvfp4_16x16": Format("e2m1", (16, 16)),
}


def as_bytes(x: Tensor) -> Tensor:
    """Views narrow floats as uint8, which every part of torch and Triton can handle."""
    return x.view(torch.uint8) if x.element_size() == 1 and x.is_floating_point() else x


def is_transposed(w: Tensor) -> bool:
    """Whether a stack of weights is the `.mT` view of one that is contiguous along its last axis."""
    return w.ndim == 3 and w.stride(1) == 1 and w.stride(2) != 1


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


def pieces(shape: tuple[int, ...], axis: int, unit: int = 1) -> list[slice]:
    """Cuts an axis into slices of whole `unit`s, so that a weight is widened to fp32 a piece at a time."""
    length, count = shape[axis], max(1, min(math.prod(shape) // _SMALLEST_PIECE, _MOST_PIECES))
    step = round_up((length + count - 1) // count, unit)
    return [slice(i * step, min((i + 1) * step, length)) for i in range(count) if i == 0 or i * step < length]


def mix(h: Tensor) -> Tensor:
    """Hashes 32 bits to 32 bits, in int64, where no multiplication overflows."""
    h = (h ^ (h >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    h = (h ^ (h >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return h ^ (h >> 15)


def sign_offset(seed: int) -> int:
    """Sign i of a Hadamard transform is the low bit of `mix(i + sign_offset(seed))`."""
    return 1 + seed % 2**24 * 64


def hadamard_matrix(size: int, seed: int, device: torch.device) -> Tensor:
    """Returns `diag(signs) @ H` in fp32, with entries of 1 and -1: divide by `sqrt(size)` for a rotation."""
    i = torch.arange(size, device=device)
    bits = i[:, None] & i
    bits = bits ^ (bits >> 4)
    bits = bits ^ (bits >> 2)
    flips = bits ^ (bits >> 1) ^ mix(i + sign_offset(seed))[:, None]
    return 1.0 - 2.0 * (flips & 1).float()


def row_groups(ends: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Returns each row's group, and whether it has one. Rows past the last group count as that group's."""
    row = torch.arange(num_rows, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends.contiguous(), row, right=True).clamp(max=ends.shape[0] - 1), row < ends[-1]


def padded_starts(ends: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where each group starts among the rows, and in the padded layout of columns."""
    sizes = torch.diff(ends, prepend=ends.new_zeros(1)).long()
    padded = (sizes + GROUP_ALIGNMENT - 1) // GROUP_ALIGNMENT * GROUP_ALIGNMENT
    return ends - sizes, padded.cumsum(0) - padded


def _elements(data: Tensor, element: str) -> Tensor:
    """Decodes stored elements to fp32, unpacking the last axis."""
    if data.dtype != torch.uint8:
        return data.float()
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).int()
    if element == "int4":
        return codes.float() - 8
    magnitude = codes & 7
    normal = ((magnitude + 252) << 22).view(torch.float32)
    return torch.where(magnitude < 2, magnitude * 0.5, normal) * (1 - (codes >> 3) * 2)


def convert_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes `scale.to(dtype)`. Inductor can neither read nor write E8M0, so that takes a registered op."""
    crosses = (scale.dtype == torch.float8_e8m0fnu) != (dtype == torch.float8_e8m0fnu)
    return _convert(scale, dtype) if crosses else scale.to(dtype)


@torch.library.custom_op("moe_gg::convert_scale", mutates_args=())
def _convert(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return scale.to(dtype, memory_format=torch.contiguous_format)


_convert.register_fake(lambda scale, dtype: scale.new_empty(scale.shape, dtype=dtype))


def _moved(t: Tensor, device: torch.device | str | int, non_blocking: bool) -> Tensor:
    """Moves t with its strides. `Tensor.to` would drop the padding that aligns rows for the kernels."""
    if t.new_empty(0, device=device).device == t.device or 0 in t.stride():
        return t.to(device, non_blocking=non_blocking)
    return t.new_empty_strided(t.shape, t.stride(), device=device).copy_(t, non_blocking)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor of shape `shape`, stored in `format` with blocks along `axis`.

    `format` may be given by name. `axis` is -1, or the axis before it: 0 for a matrix and -2 for a stack of
    weights. `ends` holds the end row of each group of a grouped matrix. `hadamard` is the size of the
    transform that the values went through, if any. A `scale` of None marks `data` as already decoded, but
    for `global_scale`.
    """

    data: Tensor
    scale: Tensor | None
    global_scale: Tensor | None
    format: Format
    shape: tuple[int, ...]
    axis: int = -1
    ends: Tensor | None = None
    hadamard: int | None = None
    hadamard_seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            object.__setattr__(self, "format", Format.load(self.format))

    @property
    def parts(self) -> dict[str, Any]:
        """The tensors that are not None, by field name."""
        parts = {"data": self.data, "scale": self.scale, "global_scale": self.global_scale, "ends": self.ends}
        return {name: part for name, part in parts.items() if part is not None}

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Quantized":
        """Returns the same bits on `device`. For another dtype, use `dequantize`."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"Quantized.to takes a device; for the values in {device}, call dequantize")
        moved: dict[str, Any] = {name: _moved(t, device, non_blocking) for name, t in self.parts.items()}
        return replace(self, **moved)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def length(self) -> int:
        """Stored elements in a row, padding included."""
        if self.axis != -1 and self.ends is not None:
            return self.data.shape[0] * (1 if self.scale is None else self.format.packing)
        return round_up(self.shape[self.axis], self.hadamard or 1)

    @property
    def mT(self) -> "Quantized":
        """A view with the last two axes swapped. Blocks keep their elements, so `axis` changes."""
        if self.ends is not None:
            raise ValueError("a grouped quantised tensor cannot be transposed: its groups run along the rows")
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        scale = None if self.scale is None else self.scale.mT
        axis = -1 if self.axis != -1 else 0 if self.ndim == 2 else -2
        return replace(self, data=self.data.mT, scale=scale, shape=shape, axis=axis)

    def check_parts(self, name: str, scale_dtype: torch.dtype) -> None:
        """Refuses data or scales whose shape, dtype or device disagrees with `shape` and `format`."""
        format, stack, length = self.format, self.shape[:-2], self.length
        rows, blocks = self.shape[-2 if self.axis == -1 else -1], 1
        if self.axis != -1 and self.ends is not None:
            blocks = self.ends.shape[0]
            length = GROUP_ALIGNMENT * (self.shape[0] // GROUP_ALIGNMENT + blocks)
        blocks = -(-length // format.span) if format.span else blocks
        for part, t, dtype, across, along in (
            ("data", self.data, format.dtype, rows, -(-length // format.packing)),
            ("scale", self.scale, scale_dtype, -(-rows // format.block_rows), blocks),
        ):
            shape = (*stack, across, along) if self.axis == -1 else (*stack, along, across)
            if t is None or t.dtype != dtype or tuple(t.shape) != shape or t.device != self.device:
                found = None if t is None else f"{t.dtype} {tuple(t.shape)} on {t.device}"
                wanted = f"{dtype} {shape} on {self.device} for {format}"
                raise ValueError(f"{name}.{part} must be {wanted}; got {found}")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values in their original shape, with any transform undone. Rows of no group are 0."""
        if self.scale is not None:  # unlike the kernels, this reads scales of any float dtype
            is_float = self.scale.is_floating_point()
            self.check_parts("Quantized", self.scale.dtype if is_float else self.format.scale_dtype)
        if self.ends is not None or self.hadamard or torch.compiler.is_compiling():  # a compiler fuses
            return self._rearranged(stored_values(self)).to(dtype)
        out = self.data.new_empty(self.shape if self.axis == -1 else self.mT.shape, dtype=dtype)
        out = out if self.axis == -1 else out.mT
        for rows in pieces(self.shape, -2, self.format.packing):
            out[..., rows, :] = self._rearranged(stored_values(self, rows), rows)
        return out

    def _rearranged(self, values: Tensor, rows: slice | None = None) -> Tensor:
        """Undoes the transform and padding of the stored values of `rows`, and applies `global_scale`."""
        if self.hadamard:
            vectors = values if self.axis == -1 else values.mT
            matrix = hadamard_matrix(self.hadamard, self.hadamard_seed, self.device)
            segments = vectors.unflatten(-1, (vectors.shape[-1] // self.hadamard, self.hadamard))
            # In fp64, which neither autocast nor TF32 narrows.
            vectors = (segments.double() @ matrix.T.double() * self.hadamard**-0.5).flatten(-2).float()
            values = vectors if self.axis == -1 else vectors.mT
        if self.ends is None:
            values = values[..., : self.shape[-2], : self.shape[-1]]
            if (factor := self.global_scale) is None:
                return values
            if factor.ndim <= 1:
                return values * factor.view(-1, *[1] * (self.ndim - 1))
            if self.axis != -1:
                return values * factor[:, None]
            return values * (factor if rows is None else factor[:, rows])[..., None]
        group, owned = row_groups(self.ends, self.shape[0])
        if self.axis != -1:
            starts, padded = padded_starts(self.ends)
            position = torch.arange(self.shape[0], device=self.device) + (padded - starts)[group]
            values = values[torch.where(owned, position, 0)]
        if self.global_scale is not None:
            values = values * self.global_scale[group, None]
        return torch.where(owned[:, None], values[:, : self.shape[1]], 0)


torch.serialization.add_safe_globals([Quantized, Format])  # plain data, which `torch.load` may build


def stored_values(q: Quantized, rows: slice | None = None) -> Tensor:
    """Returns `element * scale` in fp32, in the stored layout: padded, transformed, with no `global_scale`.

    `rows` picks a slice of the last axis but one. Where that axis is packed, it starts at a whole byte.
    """
    if q.scale is None:
        return (q.data if rows is None else q.data[..., rows, :]).float()
    data, scale = (q.data, q.scale) if q.axis == -1 else (q.data.mT, q.scale.mT)
    scale, packing = convert_scale(scale, torch.float32), q.format.packing
    outer, positions = torch.arange(data.shape[-2], device=q.device), torch.arange(q.length, device=q.device)
    if rows is not None and q.axis == -1:
        data, outer = data[..., rows, :], outer[rows]
    elif rows is not None:
        data, positions = data[..., rows.start // packing : -(-rows.stop // packing)], positions[rows]
    scale = scale[..., outer // q.format.block_rows, :]
    if q.format.span:
        scale = scale[..., positions // q.format.span]
    elif q.axis != -1 and q.ends is not None:
        scale = scale[:, torch.searchsorted(padded_starts(q.ends)[1], positions, right=True) - 1]
    values = _elements(data, q.format.element)[..., : positions.shape[0]] * scale
    return values if q.axis == -1 else values.mT
