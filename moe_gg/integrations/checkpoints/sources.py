"""Match a checkpoint's stored weights to a model's parameters, by the family's own conversions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from moe_gg.formats import Format
from moe_gg.integrations.checkpoints.checkpoint import UNUSED, Checkpoint, Stored
from moe_gg.integrations.checkpoints.layouts import DAMAGED
from moe_gg.integrations.checkpoints.settings import UnknownLayout

# Quantisers store each expert apart, as [out, in], even in a family whose own files stack them.
_APART = [
    WeightConverter(
        [rf"\.experts\.*.{part}\.weight" for part in parts],
        f".experts.{name}",
        [MergeModulelist(0), Concatenate(1)][: len(parts)],
    )
    for name, *parts in [
        ("gate_up_proj", "gate_proj", "up_proj"),
        ("gate_up_proj", "gate_up_proj"),
        ("down_proj", "down_proj"),
    ]
]


def _steps(converter: object) -> list[tuple[type, int | None]]:
    return [(type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", ())]


def only_stacks(converter: object) -> bool:
    """Say whether a conversion takes each expert's matrices separately, and does no more than stack them."""
    return _steps(converter) in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def usual_conversions(model: PreTrainedModel) -> list[WeightTransform]:
    """Return the conversions by which transformers saves a model that it did not load."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in conversions if not isinstance(each, PrefixChange)]


def conversions_to_save(
    model: PreTrainedModel, conversions: list[WeightTransform], checkpoint: Checkpoint
) -> list[WeightTransform]:
    """Return the conversions that give the checkpoint's keys. Those of moe_gg's layout are no family's."""
    if checkpoint.is_own:
        return usual_conversions(model)
    return [each for each in conversions if each.was_used()]


@dataclass
class Source:
    """Holds one parameter's stored weights: for each pattern of `converter`, one, or one for each expert."""

    converter: WeightConverter | None
    weights: dict[str, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    unused: list[str] = field(default_factory=list)

    @property
    def every(self) -> list[Stored]:
        return [weight for weights in self.weights.values() for weight in weights]

    @property
    def keys(self) -> list[str]:
        return [key for weight in self.every for key in weight.keys] + self.unused

    @property
    def is_quantised(self) -> bool:
        return any(weight.format for weight in self.every)

    def pieces(self, experts: slice = slice(None)) -> list[Stored]:
        """List the weights in the order of the parameter's rows: each expert's gate, then its up."""
        patterns = self.converter.source_patterns if self.converter else self.weights
        columns = (self.weights[pattern][experts] for pattern in patterns)
        return [piece for expert in zip(*columns, strict=True) for piece in expert]

    def is_turned(self, transposed: bool, shape: Sequence[int]) -> bool | None:
        """Say whether experts are stored as [in, out], or None if the family's converter must join them.

        `shape` is that of the model's floats, which are [E, in, out] if `transposed`.
        """
        first, steps = self.every[0], _steps(self.converter)
        if len(first.shape) != 3:
            plainly = self.converter in _APART or (only_stacks(self.converter) and not transposed)
            return False if plainly else None
        if first.layout and first.layout.stacked:
            return False
        if self.converter and steps == [(Transpose, None)]:
            return (first.shape != shape or not self.converter.operations[0].check_dims) != transposed
        return transposed if not steps or (steps == [(Concatenate, 1)] and not transposed) else None

    def ends_inside_a_block(self) -> bool:
        """Say whether gate and up are stored apart, in square blocks that do not divide their rows."""
        first = self.every[0]
        return len(self.weights) > 1 and bool(first.format and first.shape[-2] % first.format.block_rows)

    def by_rows(self) -> None:
        """Have the weights' square blocks read with a scale for each output channel."""
        for weights in self.weights.values():
            for index, weight in enumerate(weights):
                if weight.layout and weight.format and weight.format.block_rows > 1:
                    layout = weight.layout.by_rows()
                    weights[index] = replace(weight, format=layout.format, layout=layout)

    def joined_format(self, turned: bool | None) -> Format | None:
        """Return the weights' format, if their bytes can be joined into [E, out, in] without decoding."""
        formats, first = {weight.format for weight in self.every}, self.every[0]
        if len(formats) > 1 or first.format is None or turned is None:
            return None
        fits = not self.ends_inside_a_block() and (not turned or first.format.block_rows > 1)
        return first.format if fits else None


class Keys:
    """Maps a checkpoint's keys to a model's, as transformers' loader does."""

    def __init__(self, model: PreTrainedModel, conversions: list[WeightTransform]) -> None:
        self.tensors: dict[str, Tensor] = model.state_dict()
        self.prefix: str = model.base_model_prefix
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.by_pattern = {p: each for each in (*self.converters, *_APART) for p in each.source_patterns}

    def renamed(self, key: str) -> str:
        """Apply the family's renamings to a key, as the loader does before any converter sees the key."""
        return rename_source_key(key, self.renamings, [])[0]

    def target(self, key: str) -> tuple[str, str | None]:
        """Return the model's key for a stored key, which the model may lack, and the converter's pattern."""
        target, pattern = rename_source_key(key, self.renamings, self.converters, self.prefix, self.tensors)
        if target in self.tensors or key in self.tensors:
            return (target, pattern) if target in self.tensors else (key, None)
        apart = rename_source_key(key, self.renamings, _APART, self.prefix, self.tensors)
        return apart if apart[0] in self.tensors else (target, pattern)


def find_sources(checkpoint: Checkpoint, keys: Keys) -> dict[str, Source]:
    """Return the source of each float parameter for which the checkpoint has weights, by name."""
    sources: dict[str, Source] = {}
    others = []
    for key in sorted(checkpoint.files, key=dot_natural_key):
        target, pattern = keys.target(checkpoint.name_of(key))
        if target not in keys.tensors:
            codes = checkpoint.missing_codes(key)
            if codes and keys.target(checkpoint.name_of(codes))[0] in keys.tensors:
                raise ValueError(f"the checkpoint has {key}, but lacks {codes}. {DAMAGED}")
            others.append(key)
        elif keys.tensors[target].is_floating_point():
            source = sources.setdefault(target, Source(keys.by_pattern.get(pattern)))
            if source.converter is not keys.by_pattern.get(pattern) or (source.every and not pattern):
                raise ValueError(f"{key} and {source.every[0].name} both give {target}. {DAMAGED}")
            source.weights[pattern or key].append(checkpoint.find(key))
    _place(others, sources)
    return sources


def _place(others: list[str], sources: dict[str, Source]) -> None:
    """Refuse a tensor that the model has no use for, if it may be part of a weight's encoding."""
    quantised_last = sorted(sources.values(), key=lambda source: source.is_quantised)
    beside = {w.name.rpartition(".")[0]: (w, source) for source in quantised_last for w in source.every}
    known = {key for source in sources.values() for key in source.keys}
    for key in others:
        module, _, name = key.rpartition(".")
        if key in known or module not in beside:
            continue
        weight, source = beside[module]
        if name.endswith(UNUSED):
            source.unused.append(key)
        elif weight.format or name == "scale" or key.startswith(f"{weight.name}_"):
            raise ValueError(
                f"the checkpoint has {key}, which config.json's quantization_config does not account for, "
                f"so {weight.name} could be misread. Use a checkpoint in a layout that moe_gg reads"
            )


def check_experts(target: str, source: Source, count: int, concatenated: bool) -> None:
    """Check that separately stored experts are all there and alike. transformers stacks any it finds."""
    if source.converter is None:
        return
    if source.converter in _APART and len(source.weights) > 1 and not concatenated:
        raise UnknownLayout(f"{target} alternates the rows of gate and up, and the files hold them apart")
    for pattern in (each for each in source.converter.source_patterns if "*" in each):
        weights, wanted = source.weights[pattern], range(count * len(source.converter.target_patterns))
        numbers = [int(re.findall(r"\.(\d+)\.", weight.name)[-1]) for weight in weights]
        if missing := sorted({*wanted} - {*numbers}):
            piece = pattern.rpartition("*.")[2].replace("\\", "")
            raise ValueError(f"the checkpoint lacks {piece} of expert {missing[0]} for {target}. {DAMAGED}")
        if len(weights) > len(wanted):
            raise ValueError(
                f"{target} has {len(wanted)} experts, not the checkpoint's {len(weights)}. {DAMAGED}"
            )
    if len(source.converter.target_patterns) == 1:
        first = source.every[0]
        for weight in source.every:
            if weight.shape != first.shape:
                raise ValueError(
                    f"{weight.name} holds a weight {list(weight.shape)}, but {first.name} one "
                    f"{list(first.shape)}. {DAMAGED}"
                )
