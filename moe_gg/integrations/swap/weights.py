"""Pack or decode a swapped module's weights, and keep a `state_dict` of the other kind out of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_gg.integrations.packed import packing, storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.integrations.swap.peft import DECODE
from moe_gg.integrations.swap.sites import Site


def obstacle(name: str, site: Site, request: Request) -> str | None:
    """Say why `repack` cannot meet the request, and give the remedy."""
    module, present = site.owner, storage.format_of(site.owner)
    if request.instead_of(present) == present:
        return None
    if present and request.format:
        return (
            f"its weights are packed as {storage.name_of(present)}, and a second rounding would add to their "
            'error. Leave experts= out, or first decode them with experts="bf16"'
        )
    if not on_interface(module):
        return "only experts on transformers' experts interface can be packed. Leave experts= out"
    weights = [getattr(module, name) for name in storage.projections(module)]
    if ".modules_to_save." in name:
        return "peft trains it whole, and packed weights are frozen. Leave it out of modules_to_save"
    if request.format and not site.lora_stacks.names and ".base_layer" in name:
        return "it has a forward of its own, so peft adds its update to the weights. Leave experts= out"
    if parametrize.is_parametrized(module):
        return "its weights are parametrized. Remove the parametrization first"
    if any(type(each) is not nn.Parameter or each.ndim != 3 for each in weights):
        return "its weights are sharded. Call swap with experts= before sharding the model"
    if any(each.is_meta for each in weights) and hasattr(module, "_hf_hook"):
        return "its weights are offloaded. Give experts= to moe_gg.from_pretrained"
    return packing.odd_width(module, request.format) if request.format else None


@torch.no_grad()
def repack(module: InterfaceExperts, request: Request, trainable: bool) -> None:
    """Replace both weights or, after an error, neither. Decoded ones may be `trainable`."""
    names = storage.projections(module)
    if storage.is_packed(module) and request.floats:
        dtype = module.moe_gg_float.dtype
        floats = {name: packing.decoded(module, storage.weight(module, name), dtype) for name in names}
        storage.release(module, {name: nn.Parameter(w, trainable) for name, w in floats.items()})
    elif not storage.is_packed(module) and request.format:
        like = module.down_proj
        floats = {name: storage.oriented(module, getattr(module, name)) for name in names}
        made = {name: packing.packed(w, request.format) for name, w in floats.items()}
        for name, parts in made.items():
            storage.hold(module, name, parts)
        storage.mark(module, dict.fromkeys(names, request.format), like.dtype, like.device)


def load_checked(model: Any, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
    """Stands for `_load_from_state_dict`, which torch calls on a module before it loads anything inside."""
    for path, module in model.named_modules(prefix=prefix.removesuffix(".")):
        if "moe_gg" in vars(module) and on_interface(module):
            _check_kind(module, state_dict, f"{path}." if path else "")
    type(model)._load_from_state_dict(model, state_dict, prefix, *args)


def _check_kind(module: InterfaceExperts, state_dict: dict[str, Tensor], prefix: str) -> None:
    """torch would copy floats into codes, or codes into floats, as if both were numbers."""
    names = [name + suffix for name in storage.projections(module) for suffix in storage.SUFFIXES]
    given = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
    if (format := storage.format_of(module)) is None:
        if name := next((name for name, t in given.items() if t.dtype == torch.uint8), None):
            raise ValueError(
                f"{prefix}{name} is packed in the state_dict, and the model's experts are floats. Load "
                "the model with the experts= that the state_dict was saved with"
            )
        return
    own = {name: getattr(module, name) for name in names if hasattr(module, name)}
    fits = all(
        name in own and (t.dtype, t.shape) == (own[name].dtype, own[name].shape) for name, t in given.items()
    )
    # int4 has NVFP4's shapes, and no factors. A shard may hold only some parts, but then it lacks others too.
    lacking = own.keys() - given.keys()
    if not fits or (len(lacking) == 2 and all(name.endswith("_factors") for name in lacking)):
        raise ValueError(
            f"{prefix[:-1] or 'the module'} is packed as {storage.name_of(format)}, and the state_dict holds "
            f"floats or another format for it. Load the model in that format, or for floats {DECODE}"
        )
