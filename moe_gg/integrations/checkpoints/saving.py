"""Save a model that has packed experts, and load a saved model back into a swapped one, as `Trainer` does.

For float experts, `save_pretrained` writes the family's published keys, with each expert apart. `Trainer`
hands those keys to `load_state_dict(strict=False)`, which would skip them all and keep the base experts.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from moe_gg.integrations.checkpoints.layouts import own_config
from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap.peft import DECODE
from moe_gg.integrations.swap.probing import stand_in
from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import attributes
from moe_gg.runtime.releases import internals_of

_Result = TypeVar("_Result")


def save_pretrained(stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Save packed experts under the `state_dict`'s keys, since the family's conversions know no scales.

    The config names the formats only while it is written, since other models may share it.
    """
    packed = storage.packed_modules(model).items()
    formats = {f"{path}.{name}": f for path, each in packed for name, f in storage.formats_of(each).items()}
    if not formats:
        return stock(model, *args, **kwargs)
    with attributes(model.config, quantization_config=own_config(formats)):
        stock(model, *args, **kwargs | {"save_original_format": False})


def refuse_packed(stock: Callable[..., dict[str, Tensor]], model: nn.Module, *args: object) -> object:
    """Refuse a packed model. TRL converts each tensor so for vLLM, and would send bytes as weights."""
    if storage.packed_modules(model):
        raise ValueError(
            "packed experts cannot be handed over a tensor at a time, as for vLLM: their bytes would be "
            f"taken for weights, and an adapter's update would be lost. Go without vLLM, or {DECODE}"
        )
    return stock(model, *args)


def load_state_dict(
    stock: Callable[..., _Result], model: Any, state_dict: Mapping[str, Tensor], *args: bool, **kwargs: bool
) -> _Result:
    if any(map(state_of, model.modules())) and not state_dict.keys() <= model.state_dict().keys():
        with internals_of("transformers", "load a checkpoint that has its family's published keys"):
            state_dict = _under_the_models_keys(model, state_dict)
    return stock(model, state_dict, *args, **kwargs)


def _under_the_models_keys(model: Any, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

    from moe_gg.integrations.checkpoints.sources import Keys

    conversions = get_model_conversion_mapping(model, add_legacy=False)
    keys, loaded = Keys(model, conversions), dict[str, Tensor]()
    pieces: dict[str, dict[str, Tensor]] = defaultdict(dict)
    saver = stand_in(model, _weight_conversions=conversions)
    for key, tensor in given.items():
        target, pattern = (key, None) if key in keys.tensors else keys.target(key)
        if target not in keys.tensors:
            loaded[key] = tensor
        elif pattern is None or not keys.tensors[target].is_floating_point():  # packed: refused further on
            loaded[target] = tensor
        else:
            pieces[target][key] = tensor
    for target, parts in pieces.items():
        converter = copy.deepcopy(keys.by_pattern[keys.target(next(iter(parts)))[1]])
        if len(converter.target_patterns) == 1 and not keys.tensors[target].is_meta:
            # One shard may hold only some of a parameter's experts. The others keep their present values.
            present = {target: keys.tensors[target].to(next(iter(parts.values())).device)}
            parts = revert_weight_conversion(saver, present) | parts
        renamed = {keys.renamed(key): (keys.target(key)[1], tensor) for key, tensor in parts.items()}
        for key in sorted(renamed, key=dot_natural_key):
            converter.add_tensor(target, key, *renamed[key])
        loaded |= converter.convert(target, model=model, config=model.config)
    return loaded
