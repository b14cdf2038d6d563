"""peft around swapped experts: its factors are lent to them, and packed weights look like floats to it."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap.sites import origin, patch
from moe_gg.layers.peft import Loans, Method, adopt, lend
from moe_gg.lora import MAX_RANK
from moe_gg.runtime.torch_private import children


class SwappedLoans(Loans):
    """Those of a swapped module. What they change in peft's objects is a patch, which `unswap` undoes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _guard_later_tuners()

    def adopt(self, wrapper: nn.Module) -> None:
        patch(wrapper, _activate_lora=Method(lend, wrapper), get_param=Method(_described, wrapper))
        patch(wrapper, merge=Method(_merge, wrapper), unmerge=Method(_unmerge, wrapper))

    def accepts(self, module: nn.Module, rank: int) -> bool:
        if rank > MAX_RANK and storage.is_packed(module):
            raise ValueError(
                f"packed experts take LoRA up to rank {MAX_RANK}, and the active adapters have {rank}. "
                'Lower the rank, or load the model with experts="bf16"'
            )
        return super().accepts(module, rank)


def lend_through(model: nn.Module) -> None:
    """From now on peft's adapters, present or later, reach the model's swapped experts as factors."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if "moe_gg_options" in vars(module) and _only_the_interface_reads_weights(module):
            patch(module, moe_gg_loans=SwappedLoans(storage.projections(module), module.is_transposed))
    for module in modules:
        for name, child in children(module).items():
            if name == "base_layer":
                adopt(module, child)
            _guard(module, name, child)


def _only_the_interface_reads_weights(module: nn.Module) -> bool:
    """A subclass's own forward might read them too, and must then find peft's update in them."""
    stock = origin(type(module).forward) == "transformers.integrations.moe"
    return "has_gate" in vars(module) and (stock or storage.is_packed(module))


def _described(wrapper: Any) -> Tensor:
    """peft sizes, places and types the factors by this."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return storage.stand_in(module, name) if storage.is_packed(module) else getattr(module, name)


def _refuse_packed(wrapper: Any) -> None:
    if storage.is_packed(wrapper.get_base_layer()):
        raise ValueError(
            "cannot merge an adapter into packed experts, or out of them: their format would round the "
            'update away. Save the adapter, load the model with moe_gg.from_pretrained(..., experts="bf16"), '
            "add the adapter with PeftModel.from_pretrained, and merge that"
        )


def _merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    _refuse_packed(wrapper)
    type(wrapper).merge(wrapper, *args, **kwargs)


def _unmerge(wrapper: Any) -> None:
    if wrapper.merged:
        _refuse_packed(wrapper)
    type(wrapper).unmerge(wrapper)


def _check_merge(tuner: Any) -> None:
    """peft asks this first. By the time it came to the experts, it would have merged other layers."""
    for module in tuner.modules():
        if isinstance(vars(module).get("merge"), Method):
            _refuse_packed(module)
    type(tuner)._check_merge_allowed(tuner)


def _guard(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "model" and child is not None and hasattr(type(parent), "_check_merge_allowed"):
        if any(isinstance(vars(each).get("moe_gg_loans"), SwappedLoans) for each in child.modules()):
            patch(parent, _check_merge_allowed=Method(_check_merge, parent))


@functools.cache
def _guard_later_tuners() -> None:
    register_module_module_registration_hook(_guard)
