"""Cheaper forwards, with the same results, for two kinds of module inside a compiled layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_gg.integrations.swap.state import state_of
from moe_gg.layers.checks import autocast_dtype
from moe_gg.layers.modules import Method, origin
from moe_gg.runtime.torch_private import HOOKS

Forwards = dict[nn.Module, Callable[..., object]]
_MOST_ROUNDS = 16  # of argmax, in place of one topk
_FEWEST_EXPERTS = 16  # with fewer, Inductor might repeat an argmax in backward, and choose otherwise


def find(layer: nn.Module) -> Forwards:
    """Return the shortcut for each module of the layer that can take one, as the layer is now."""
    found: Forwards = {}
    for module in (each for each in layer.modules() if "forward" not in vars(each)):
        if _is_plain_lora(module):
            found[module] = Method(_lora_forward, module).call
        elif _is_router(module):
            found[module] = Method(_router_forward, module).call
    return found


def _is_plain(module: Any, kind: type) -> bool:
    return type(module) is kind and "forward" not in vars(module) and not any(vars(module)[n] for n in HOOKS)


def _is_plain_lora(module: Any) -> bool:
    """Say whether this is peft's `Linear` around a frozen weight, with one plain adapter and no dropout."""
    if origin(type(module).forward) != "peft.tuners.lora.layer" or type(module).__name__ != "Linear":
        return False
    name, *others = module.active_adapters or [None]
    if others or name not in module.lora_A or name in module.lora_variant:
        return False
    linears = base, _, b = module.base_layer, module.lora_A[name], module.lora_B[name]
    return (
        not (module.disable_adapters or module.merged)
        and all(_is_plain(each, nn.Linear) and type(each.weight) is nn.Parameter for each in linears)
        and _is_plain(module.lora_dropout[name], nn.Identity)
        and not (base.weight.requires_grad or b.bias is not None or isinstance(module.scaling[name], Tensor))
    )


@torch.library.custom_op("moe_gg::linear_with_update", mutates_args=())
def _linear_with_update(x: Tensor, w: Tensor, u: Tensor, b: Tensor) -> Tensor:
    """Compute `x @ w.T + u @ b.T`. Inductor would write out both terms, and add them in another kernel."""
    return torch.mm(u, b.T).addmm_(x, w.T)


@_linear_with_update.register_fake
def _(x: Tensor, w: Tensor, u: Tensor, b: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0])


class _LoRALinear(torch.autograd.Function):
    """A frozen weight with a LoRA. In both passes the update joins the main GEMM."""

    @staticmethod
    def forward(ctx: Any, x_TK: Tensor, w_NK: Tensor, a_rK: Tensor, b_Nr: Tensor) -> Tensor:
        u_Tr = x_TK @ a_rK.T
        ctx.save_for_backward(x_TK, w_NK, a_rK, b_Nr, u_Tr)
        return _linear_with_update(x_TK, w_NK, u_Tr, b_Nr)

    @staticmethod
    def backward(ctx: Any, dy_TN: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x_TK, w_NK, a_rK, b_Nr, u_Tr = ctx.saved_tensors
        v_Tr = dy_TN @ b_Nr
        return _linear_with_update(dy_TN, w_NK.T, v_Tr, a_rK.T), None, v_Tr.T @ x_TK, dy_TN.T @ u_Tr


def _lora_forward(module: Any, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    name, base = module.active_adapters[0], module.base_layer
    a, b, cast = module.lora_A[name].weight, module.lora_B[name].weight, autocast_dtype(x)
    dtype = cast or x.dtype
    if args or kwargs or not (cast or a.dtype == b.dtype == base.weight.dtype == dtype):
        return type(module).forward(module, x, *args, **kwargs)
    x_TK, b = x.reshape(-1, x.shape[-1]), b * module.scaling[name]
    y_TN = _LoRALinear.apply(x_TK.to(dtype), base.weight.to(dtype), a.to(dtype), b.to(dtype))
    y_TN = y_TN if base.bias is None else y_TN + base.bias.to(dtype)
    return y_TN.view(*x.shape[:-1], y_TN.shape[1])


def _is_router(module: nn.Module) -> bool:
    is_stock = origin(type(module).forward).startswith("transformers.")
    return is_stock and "top_k" in vars(module) and not any(map(state_of, module.modules()))


def _top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> object:
    """Take the k largest one by one, which Inductor fuses. Ties go to the lowest id, as in CUDA's `topk`."""
    width = input.shape[-1]
    if dim not in (-1, input.ndim - 1) or not largest or k > _MOST_ROUNDS or width < _FEWEST_EXPERTS:
        return torch.topk(input, k, dim, largest, sorted)
    keys = input.detach().clamp(min=torch.finfo(input.dtype).min)  # -inf will mean "taken"
    experts, chosen = torch.arange(width, device=input.device), []
    for _ in range(k):
        chosen.append(keys.argmax(-1, keepdim=True))
        keys = keys.masked_fill(experts == chosen[-1], -torch.inf)
    ids = torch.cat(chosen, -1)
    return torch.return_types.topk((input.gather(-1, ids), ids))


class _FusedTopK(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        return (_top_k if func is torch.topk or func is Tensor.topk else func)(*args, **(kwargs or {}))


def _router_forward(module: nn.Module, *args: object, **kwargs: object) -> object:
    with _FusedTopK():
        return type(module).forward(module, *args, **kwargs)
