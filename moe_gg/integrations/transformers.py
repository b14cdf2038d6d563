"""Importing this registers `experts_implementation="moe_gg"`, and tells transformers of swapped models."""

import functools
from collections.abc import Callable

from torch import nn

from moe_gg.runtime.releases import internals_of, require

require("transformers", "5.17")

from moe_gg import stored  # noqa: E402
from moe_gg.integrations.checkpoints import description, drafting, saving  # noqa: E402
from moe_gg.integrations.packed import storage  # noqa: E402
from moe_gg.integrations.swap import install, interface  # noqa: E402
from moe_gg.integrations.swap.callback import MoECallback  # noqa: E402
from moe_gg.layers.modules import wrap  # noqa: E402

__all__ = ["MoECallback"]
__getattr__ = functools.partial(stored.find, None)  # earlier pickles name a class in this module


def _num_parameters(
    stock: Callable[..., int], model: nn.Module, only_trainable: bool = False, *args: bool, **kwargs: bool
) -> int:
    uncounted = 0 if only_trainable else storage.uncounted_weights(model)
    return stock(model, only_trainable, *args, **kwargs) + uncounted


with internals_of("transformers", "swap experts"):
    from transformers import PreTrainedModel, core_model_loading, modeling_layers
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(interface.NAME, interface.forward)
    wrap(
        PreTrainedModel,
        post_init=install.post_init,
        get_experts_implementation=install.get_implementation,
        set_experts_implementation=install.set_implementation,
        save_pretrained=saving.save_pretrained,
        load_state_dict=saving.load_state_dict,
        num_parameters=_num_parameters,
    )
storage.watchers.append(description.describe)
if hasattr(modeling_layers, "convert_and_load_state_dict_in_model"):
    wrap(modeling_layers, convert_and_load_state_dict_in_model=drafting.load_decoded)
if hasattr(core_model_loading, "revert_weight_conversion"):
    wrap(core_model_loading, revert_weight_conversion=saving.refuse_packed)
