"""peft's LoRA factors, passed to the experts as an argument.

peft's `ParamWrapper` adds its update to a stacked weight, and then calls the experts. Around our experts its
forward is replaced by one that calls them with `lora=`. peft is never imported, and choosing, disabling,
merging and saving adapters stay its own business.
"""

import warnings
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from moe_gg.layers.modules import options_of, patch, unwrapped
from moe_gg.lora import MAX_RANK, LoRA
from moe_gg.runtime.releases import lacking, require

Factors = dict[str, LoRA]  # by the name of the weight that each pair updates


class Stacks(NamedTuple):
    """The weights whose updates a module takes as factors. `transposed` ones are stored as [E, in, out]."""

    names: tuple[str, ...] = ()
    transposed: bool = False


class ParamWrapper(nn.Module):
    """What moe_gg reads of peft's class of this name. It is only a type, and is never built."""

    parameter_name: str
    base_layer: nn.Module
    num_experts: int
    active_adapters: list[str]
    disable_adapters: bool
    merged: bool
    lora_A: dict[str, nn.Linear]
    lora_B: dict[str, nn.Linear]
    r: dict[str, int]
    scaling: dict[str, float]


def is_param_wrapper(module: nn.Module) -> TypeGuard[ParamWrapper]:
    return "parameter_name" in vars(module) and hasattr(type(module), "get_param")  # FSDP renames the class


def adopt(wrapper: nn.Module, name: str, child: nn.Module) -> bool:
    """Have a wrapper of peft's pass its factors on, if the experts inside take them. Say whether they do."""
    if name != "base_layer" or not is_param_wrapper(wrapper):
        return False
    stacks = getattr(options_of(unwrapped(child)), "lora_stacks", Stacks())
    if wrapper.parameter_name not in stacks.names:
        return False
    require("peft", "0.20")
    patch(wrapper, forward=partial(_forward, transposed=stacks.transposed))
    return True


def _forward(wrapper: ParamWrapper, *args: Tensor, transposed: bool, **kwargs: object) -> Tensor:
    adapters, rank = [], 0
    for name in () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters:
        if name in wrapper.lora_A:
            adapters.append(name)
            rank += wrapper.r[name]
    if not adapters or "adapter_names" in kwargs or (rank > MAX_RANK and _leave_to_peft(wrapper, rank)):
        return type(wrapper).forward(wrapper, *args, **kwargs)
    outer = kwargs.get("lora")
    update = {wrapper.parameter_name: _update(wrapper, adapters, transposed)}
    kwargs["lora"] = update | outer if isinstance(outer, dict) else update
    return wrapper.base_layer(*args, **kwargs)


def _leave_to_peft(wrapper: ParamWrapper, rank: int) -> bool:
    """peft can add an update of any rank to floats, and none to packed weights."""
    if not getattr(unwrapped(wrapper), wrapper.parameter_name).is_floating_point():
        raise too_high_to_pack(rank)
    warnings.warn(
        f"moe_gg's kernels take LoRA up to rank {MAX_RANK}, and the active adapters have {rank}: "
        "peft will add their update to the experts' weights, which costs time and memory",
        stacklevel=1,
    )
    return True


def too_high_to_pack(rank: int) -> ValueError:
    return ValueError(
        f"packed experts take LoRA up to rank {MAX_RANK}, and their adapters have {rank}. "
        'Lower the rank, or load the model with experts="bf16"'
    )


def _update(wrapper: ParamWrapper, adapters: list[str], transposed: bool) -> LoRA:
    """View peft's weights as factors. Several adapters are one of their summed rank.

    peft's A is [E * r, in], expert by expert, and its B is [out, r * E], rank by rank.
    """
    parts, E = [], wrapper.num_experts
    for name in adapters:
        a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
        if a.ndim != 2 or b.ndim != 2 or hasattr(a, "placements") or hasattr(b, "placements"):
            raise ValueError(
                f"the LoRA factors of {wrapper.parameter_name} are still sharded when the experts read them. "
                "Have FSDP wrap each decoder layer, and not lora_A or lora_B, which are never called"
            )
        b_ENr = b.view(b.shape[0], -1, E).permute(2, 0, 1)
        parts.append(LoRA(a.view(E, -1, a.shape[1]), b_ENr, wrapper.scaling[name]))
    a_ErK, b_ENr, scale = parts[0]
    if len(parts) > 1 or isinstance(scale, Tensor):  # as it is for hot swapping
        a_ErK = torch.cat([part.a for part in parts], 1)
        b_ENr, scale = torch.cat([part.b * part.scale for part in parts], 2), 1.0
    # Unless it has swapped a stack's features, peft adds the transpose of b @ a to what is stored.
    if (swapped := getattr(wrapper, "_did_swap_in_out_features", None)) is None:
        raise lacking("peft", "run LoRA on experts", "ParamWrapper has no _did_swap_in_out_features")
    return LoRA(a_ErK, b_ENr, scale) if (E == 1 or swapped) != transposed else LoRA(b_ENr.mT, a_ErK.mT, scale)
