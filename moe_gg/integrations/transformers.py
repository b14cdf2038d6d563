"""transformers' experts interface. Importing this registers `experts_implementation="moe_gg"`."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from transformers.integrations.moe import ExpertsInterface

from moe_gg.activation import Activation
from moe_gg.integrations.gates import recognise
from moe_gg.integrations.running import Options, checked, run_experts
from moe_gg.integrations.sites import Site, foreign_forward, has_other_state, patch, stand_in
from moe_gg.recipe import Recipe

NAME = "moe_gg"


class _Config:
    """One layer's view of the config, naming moe_gg. Other layers and models that share it do not switch."""

    _experts_implementation = NAME

    def __init__(self, config: Any) -> None:
        self._config: Any = config._config if isinstance(config, _Config) else config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # copying and unpickling ask before there is one
            raise AttributeError(name)
        return getattr(self._config, name)


class _Reached(Exception):
    """A probing call has come through the interface."""


def _analyse(module: Any) -> tuple[Activation | None, str | None]:
    """The module's activation, or why it cannot be fused."""
    if getattr(module, "has_post_expert_norm", False):
        return None, "a norm follows each expert"
    if has_other_state(module):
        return None, "the gate may be learned"
    weight = module.gate_up_proj if module.has_gate else module.up_proj
    width = weight.shape[-1 if module.is_transposed else -2]
    activation = recognise(module._apply_gate if module.has_gate else module.act_fn, width, module.has_gate)
    return activation, "unknown gate" if activation is None else None


def _adopt(module: Any) -> None:
    """Give bf16 options to a module that was switched by name and not by `swap`."""
    if not hasattr(module, "moe_gg_options"):
        patch(module, moe_gg_options=Options(Recipe.load("bf16"), "auto", _analyse(module)[0]))


def _adopt_while_tracing(context: Any) -> None:
    """Probing cannot be traced, and torch 2.11's `assume_constant_result` does not take a module."""
    _adopt(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        comptime(_adopt_while_tracing)
    else:
        _adopt(module)
    if module.moe_gg_options is None:
        raise _Reached
    # Read by attribute on every call: LoRA, FSDP and expert parallelism all replace the weights.
    w_up = checked(module.gate_up_proj if module.has_gate else module.up_proj)
    w_down, b_up, b_down = checked(module.down_proj), None, None
    if module.is_transposed:
        w_up, w_down = w_up.mT, w_down.mT
    if module.has_bias:
        b_up = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        b_down = module.down_proj_bias
    gate = module._apply_gate if module.has_gate else module.act_fn
    after = module._apply_post_expert_norm if vars(module).get("has_post_expert_norm") else None
    return run_experts(
        module, hidden_states, top_k_index, top_k_weights, (w_up,), w_down, gate,
        b_up=b_up, b_down=b_down, after=after,
    )  # fmt: skip


ExpertsInterface.register(NAME, _forward)


def _dispatches(module: Any) -> bool:
    """Whether calling the module reaches `_forward`. Quantised experts and Liger's look alike but do not."""
    # A plain function set as `forward` is a wrapper that communicates, and must not be called here.
    replaced = foreign_forward(module)
    forward = replaced.__func__ if inspect.ismethod(replaced) else type(module).forward
    nothing = torch.empty(0, 1, device="cpu")
    try:
        forward(
            stand_in(module, config=_Config(module.config), moe_gg_options=None), nothing, nothing, nothing
        )
    except Exception as error:
        return isinstance(error, _Reached)
    return False


def site(module: Any) -> Site:
    weight = module.gate_up_proj if module.has_gate else module.up_proj
    if not _dispatches(module):
        reason = "its forward bypasses transformers' experts interface. Load it unquantised, and give Liger"
        return Site("interface", module, weight, refusal=f"{reason} swiglu=False")
    return Site("interface", module, weight, *_analyse(module), attributes={"config": _Config(module.config)})
