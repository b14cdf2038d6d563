"""Other libraries' wrappers around packed experts, which they would take for floats.

peft gets a stand-in to size its factors by. Whatever would compute with the packed bytes is refused as it is
set up.
"""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from moe_gg.integrations.packed import storage
from moe_gg.layers import peft
from moe_gg.layers.modules import unwrapped, wrap
from moe_gg.layers.peft import ParamWrapper, is_param_wrapper, too_high_to_pack
from moe_gg.lora import MAX_RANK
from moe_gg.runtime.releases import internals_of

DECODE = 'decode them first with moe_gg.swap(model, experts="bf16")'
_Result = TypeVar("_Result")


def adopt(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Look at a module that has this child, or is about to get it."""
    if name == "base_layer" and is_param_wrapper(parent):
        tell_peft()
        adopted = peft.adopt(parent, name, child)
        if not adopted and parent.parameter_name in storage.formats_of(unwrapped(child)):
            raise ValueError(
                f"{type(unwrapped(child)).__name__} has a forward of its own, for which peft must add its "
                f"update to {parent.parameter_name}. These experts are packed: {DECODE}"
            )
    elif name == "base_model":
        tell_peft()
    elif name == "original_module" and storage.packed_modules(child):
        raise ValueError(f"modules_to_save names packed experts, which cannot train: {DECODE}")
    elif isinstance(parent, AveragedModel) and storage.packed_modules(child):
        raise ValueError(
            "AveragedModel would average the bytes of packed experts. They are frozen, so average the others "
            "alone: AveragedModel(nn.ParameterList(p for p in model.parameters() if p.requires_grad))"
        )


def tell_peft() -> None:
    """Wrap peft's methods that read a weight, once peft has been imported. Other models pass through."""
    if "peft" in sys.modules:
        _wrap_methods()


@functools.cache
def _wrap_methods() -> None:
    with internals_of("peft", "guard packed experts"):
        from peft import PeftModel
        from peft.tuners.lora import layer
        from peft.tuners.tuners_utils import BaseTuner

        wrap(layer.ParamWrapper, get_param=_described, merge=_merge, unmerge=_unmerge)
        wrap(BaseTuner, merge_adapter=_merge, merge_and_unload=_merge)
        wrap(PeftModel, get_nb_trainable_parameters=_count_parameters)


def _is_packed(wrapper: ParamWrapper) -> bool:
    return wrapper.parameter_name in storage.formats_of(unwrapped(wrapper))


def _described(stock: Callable[..., Tensor], wrapper: ParamWrapper) -> Tensor:
    """peft sizes, places and types the factors by this."""
    if not (storage.is_packed(experts := unwrapped(wrapper)) and _is_packed(wrapper)):
        return stock(wrapper)
    if (rank := max(wrapper.r.values(), default=0)) > MAX_RANK:
        raise too_high_to_pack(rank)
    return storage.stand_in(experts, wrapper.parameter_name)


def _merge(stock: Callable[..., _Result], model: nn.Module, *args: object, **kwargs: object) -> _Result:
    """A whole model is refused before any of its layers has been merged."""
    if any(map(_is_packed, filter(is_param_wrapper, model.modules()))):
        raise ValueError(
            "cannot merge an adapter into packed experts, or out of them, since their format would round the "
            f"update away: {DECODE}"
        )
    return stock(model, *args, **kwargs)


def _unmerge(stock: Callable[..., None], wrapper: ParamWrapper) -> None:
    return _merge(stock, wrapper) if wrapper.merged else stock(wrapper)


def _count_parameters(stock: Callable[..., tuple[int, int]], model: nn.Module) -> tuple[int, int]:
    trainable, every = stock(model)
    return trainable, every + storage.uncounted_weights(model)
