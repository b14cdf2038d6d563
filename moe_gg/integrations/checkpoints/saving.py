"""Save a model that has packed experts, and load a saved model back into a swapped one, as `Trainer` does.

`save_pretrained` writes the family's published keys, with each expert apart. `Trainer` hands those keys to
`load_state_dict(strict=False)`, which would skip them all and keep the base experts.
"""

import copy
import inspect
import os
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from moe_gg.formats import Format
from moe_gg.integrations.checkpoints import adapters
from moe_gg.integrations.checkpoints.description import described, distinct_packed, undescribed
from moe_gg.integrations.checkpoints.layouts import Layout
from moe_gg.integrations.checkpoints.settings import settings_for
from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap.peft import DECODE
from moe_gg.integrations.swap.probing import stand_in
from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import listen
from moe_gg.runtime.releases import internals_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Result = TypeVar("_Result")
_PACKED_KEY = re.compile(r"\.experts\.(\d+\.\w+\.(weight_\w+|scale)|\w+_blocks)$")
_DECODED = (
    "no published layout holds these experts, as for NVFP4 with a global scale for each row, so they are "
    "saved decoded. Load the result with experts= to pack them anew"
)

listen(adapters.watch_peft)
adapters.watch_peft()


def save_pretrained(
    stock: Callable[..., None], model: "PreTrainedModel", *args: object, **kwargs: object
) -> None:
    """Save packed experts in a published layout. The folder's files are replaced once all are written."""
    if not storage.packed_modules(model):
        if described(model.config):  # it shares its config with a packed model, or was built from one's
            model = stand_in(model, config=undescribed(model.config))
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    options, folder = call.arguments, Path(call.arguments["save_directory"])
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves only the adapter
        stock(model, *args, **kwargs)
        return adapters.write_record(model, folder) if options.get("is_main_process", True) else None
    with internals_of("transformers", "save packed experts"):
        tensors, config = _published(model, options.get("state_dict") or model.state_dict())
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        staged = Path(scratch, folder.resolve().name)  # `push_to_hub` names the repository after the folder
        options.update(self=stand_in(model, config=config), save_directory=staged)
        options.update(state_dict=tensors, save_original_format=False)
        stock(*call.args, **call.kwargs)
        _move_in(staged, folder, options.get("variant"))


def _published(model: "PreTrainedModel", state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], object]:
    """Return the tensors to save, and a copy of the config that says how they are packed."""
    from torch.distributed.tensor import DTensor
    from transformers.integrations.accelerate import load_offloaded_parameter
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    from moe_gg.integrations.checkpoints import writer

    modules = distinct_packed(model)
    state = {key: load_offloaded_parameter(model, key) if t.is_meta else t for key, t in state.items()}
    # FSDP2's shards are gathered, as on every rank that calls this.
    state = {key: t.full_tensor().cpu() if isinstance(t, DTensor) else t for key, t in state.items()}
    state, packed = {storage.plain(key): t for key, t in state.items()}, {}
    for path, module in storage.packed_by_key(model).items():
        weights = {}
        for name, format in storage.formats_of(module).items():
            keys = [f"{path}.{name}{end}" for end in storage.SUFFIXES if hasattr(module, name + end)]
            if lacking := [key for key in keys if key not in state or state[key].dtype != torch.uint8]:
                raise ValueError(f"the state_dict to save lacks the packed bytes of {lacking[0]}")
            weights[name] = storage.view(format, *map(state.pop, keys))
        if path in modules:
            packed[path] = module, weights
    names, layouts = writer.Names(model), writer.layouts_for(packed)
    tensors = names.floats(remove_tied_weights_from_state_dict(state, model))
    floats = [key for key, t in tensors.items() if t.ndim > 1]
    for path, (module, weights) in packed.items():
        if path in layouts:
            tensors |= writer.published(names, path, module, weights, layouts[path])
            continue
        warnings.warn(_DECODED, stacklevel=1)
        tensors |= (decoded := writer.decoded(names, path, module, weights, module.moe_gg_float.dtype))
        floats += decoded
    config = undescribed(model.config)
    if layouts:
        downs = {path: each["down_proj"] for path, each in layouts.items()}
        config.quantization_config = settings_for(downs, floats, names.stored_apart)
        if config.quantization_config["quant_method"] != "fp8":
            vars(config).pop("expert_dtype", None)  # DeepSeek-V4's word for its own layouts
    return tensors, config


def _move_in(staged: Path, folder: Path, variant: str | None) -> None:
    """Move a finished save into place, and remove earlier weights that a loader could take instead."""
    new, infix = {file.name for file in staged.iterdir()}, re.escape(f".{variant}") if variant else ""
    shard = r"(-\d{5}(-of-\d{5})?)?"
    weights = re.compile(rf"model{infix}{shard}\.safetensors|model\.safetensors\.index{infix}\.json")
    for name in sorted(new, key=lambda name: name.endswith(".json")):
        os.replace(staged / name, folder / name)
    for file in [*folder.iterdir()] if new else ():  # other ranks write nothing
        if file.name not in new and weights.fullmatch(file.name):
            file.unlink()


def refuse_packed(stock: Callable[..., dict[str, Tensor]], model: nn.Module, *args: object) -> object:
    """Refuse a packed model. TRL converts each tensor so for vLLM, and would send bytes as weights."""
    if storage.packed_modules(model):
        raise ValueError(
            "packed experts cannot be handed over a tensor at a time, as for vLLM: their bytes would be "
            f"taken for weights, and an adapter's update would be lost. Go without vLLM, or {DECODE}"
        )
    return stock(model, *args)


def load_state_dict(
    stock: Callable[..., _Result],
    model: "PreTrainedModel",
    state_dict: Mapping[str, Tensor],
    *args: bool,
    **kwargs: bool,
) -> _Result:
    if any(map(state_of, model.modules())) and not state_dict.keys() <= model.state_dict().keys():
        with internals_of("transformers", "load a checkpoint that has its family's published keys"):
            state_dict = _under_the_models_keys(model, _packed_as_held(model, dict(state_dict)))
    return stock(model, state_dict, *args, **kwargs)


def _packed_as_held(model: "PreTrainedModel", given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join the packed experts that `save_pretrained` cut up. What a shard lacks keeps its present bits."""
    from moe_gg.integrations.checkpoints import writer

    modules, own = distinct_packed(model), {storage.plain(key): key for key in model.state_dict()}
    packed = {
        path: (module, {name: storage.weight(module, name) for name in storage.formats_of(module)})
        for path, module in modules.items()
        if not module.down_proj.is_meta
    }
    names = writer.Names(model)
    for path, layouts in writer.layouts_for(packed).items():
        for name, w in packed[path][1].items():
            parts, layout = [part.to("cpu", copy=True) for part in storage.parts_of(w)], layouts[name]
            pieces = writer.pieces(names, path, modules[path], name, storage.view(w.format, *parts), layout)
            if _take(given, pieces, layout, w.format):
                keys = (own[f"{path}.{name}{suffix}"] for suffix in storage.SUFFIXES[: len(parts)])
                given.update(zip(keys, parts, strict=True))
            for key in layout.origin.beside if layout.origin else ():
                given.pop(key, None)
    for key in given.keys() - own.values():
        if _PACKED_KEY.search(key) or (".experts." in key and given[key].element_size() == 1):
            raise ValueError(
                f"{key} is packed in the state_dict, in a layout that the model's experts do not have. Load "
                "the checkpoint's folder with moe_gg.from_pretrained"
            )
    return given


def _take(
    given: dict[str, Tensor], pieces: Iterable[tuple[str, Sequence[Tensor]]], layout: Layout, format: Format
) -> bool:
    """Move the tensors that `given` has for these pieces into their bytes, and say whether it had any."""
    count = len(given)
    for name, views in pieces:
        given.pop(f"{name}_shape", None)
        for index, (part, view) in enumerate(zip(layout.parts, views, strict=True)):
            if (found := given.pop(part.key(name), None)) is None:
                continue
            like = layout.stored(index, view, format)
            if (found.dtype, found.shape) != (like.dtype, like.shape):
                raise ValueError(
                    f"{name} is packed as {storage.name_of(format)}, and the state_dict holds floats or "
                    f"another format for it. Load the model in that format, or for floats {DECODE}"
                )
            view.copy_(layout.held(index, found, format, views[0].shape[:-1]))
    return len(given) < count


def _under_the_models_keys(model: "PreTrainedModel", given: Mapping[str, Tensor]) -> dict[str, Tensor]:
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
