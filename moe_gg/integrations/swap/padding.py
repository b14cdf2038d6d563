"""Hooks that tell the count of the experts' load which tokens of a transformers model are padding."""

import torch
from torch import Tensor, nn

from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.modules import is_transformers_model
from moe_gg.layers.router.swapped import current

_HANDLES = "moe_gg_hooks"  # pickled with the module, handles keep later hooks from taking the same numbers


def _before(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if not model.training:
        return
    given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    tokens, mask = given.get("input_ids"), given.get("attention_mask")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    current.trains = torch.is_grad_enabled()
    if isinstance(tokens, Tensor) and isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel():
        real = mask[:, -tokens.shape[1] :].flatten() != 0  # the mask also covers a cache
        if torch.compiler.is_compiling():
            current.traced_real = real
        else:
            current.real = real


def _after(model: nn.Module, *_: object) -> None:
    if model.training:
        current.real, current.traced_real, current.trains = None, None, False


def watch(module: nn.Module) -> None:
    """Hook a module, if it is a transformers model with swapped experts."""
    unwatch(module)
    if is_transformers_model(module) and any(map(state_of, module.modules())):
        vars(module)[_HANDLES] = (
            module.register_forward_pre_hook(_before, with_kwargs=True),
            module.register_forward_hook(_after, always_call=True),
        )


def unwatch(module: nn.Module) -> None:
    for handle in vars(module).pop(_HANDLES, ()):
        handle.remove()
