"""Modules on transformers' experts interface, which call the forward that their config names."""

import inspect
from functools import partial
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor, nn

from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.integrations.swap.activation import Fused, examine, recognise
from moe_gg.integrations.swap.forward import checked, run_experts
from moe_gg.integrations.swap.probing import in_mode, isolated, response, same_response, sample, stand_in
from moe_gg.integrations.swap.sites import ANY_WIDTH, Site, stored, whole_shape
from moe_gg.integrations.swap.state import Swapped, plug_in
from moe_gg.layers.checks import Weight
from moe_gg.layers.experts.projection import Projection
from moe_gg.layers.modules import foreign_forward, origin
from moe_gg.layers.peft import Factors, Stacks
from moe_gg.recipe import Recipe

NAME = "moe_gg"
_UNSWAPPED = Swapped("interface", Recipe.load("bf16"))  # for a module whose config alone was switched


class ConfigView:
    """One layer's view of the config, naming moe_gg. Other layers and models that share it do not switch."""

    _experts_implementation = NAME

    def __init__(self, config: object) -> None:
        self._config: Any = config._config if isinstance(config, ConfigView) else config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # copying and unpickling ask before there is one
            raise AttributeError(name)
        return getattr(self._config, name)


def on_interface(module: nn.Module) -> TypeGuard[InterfaceExperts]:
    own = vars(module)  # not `hasattr`, which wrappers pass on to the module inside
    return "has_gate" in own and "config" in own and hasattr(module, "down_proj")


def forward(
    module: InterfaceExperts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
    lora: Factors | None = None,
) -> Tensor:  # fmt: skip
    """Weights are read on every call: FSDP and expert parallelism replace them."""
    state, linears = vars(module).get("moe_gg", _UNSWAPPED), []
    for name in storage.projections(module):
        if state.formats is None:
            weight: Weight = storage.oriented(module, checked(getattr(module, name)))
        else:
            weight = storage.weight(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        linears.append(Projection(weight, bias, lora.get(name) if lora else None))
    activation = module._apply_gate if module.has_gate else module.act_fn
    after = module._apply_post_expert_norm if vars(module).get("has_post_expert_norm") else None
    inputs = hidden_states, top_k_index, top_k_weights
    return run_experts(module, state, *inputs, linears[:1], linears[1], activation, after)


def _described(module: InterfaceExperts) -> Tensor:
    """Return a tensor with the shape, dtype and device of the up weight, packed or not."""
    name = storage.projections(module)[0]
    return storage.stand_in(module, name) if storage.is_packed(module) else stored(module, name)


def _activation(module: InterfaceExperts) -> tuple[str, int]:
    """Name the attribute that holds the activation, and give the width of its input."""
    shape = whole_shape(_described(module))
    width = shape[-1 if module.is_transposed else -2] if shape else ANY_WIDTH
    return "_apply_gate" if module.has_gate else "act_fn", width


def unchecked_site(module: InterfaceExperts) -> Site:
    """Describe a module whose forward is known to dispatch."""
    activation: Fused | str = "a norm follows each expert"
    if not getattr(module, "has_post_expert_norm", False):
        activation = examine(module, *_activation(module), module.has_gate)
    # A subclass's own forward might read the weights too, and must then find peft's update in them.
    stock = origin(type(module).forward) == "transformers.integrations.moe"
    stacks = Stacks(storage.projections(module) if stock else (), module.is_transposed)
    return Site("interface", module, _described(module), activation, lora_stacks=stacks)


class _Reached(Exception):
    """Stands for a module's state, to show that a probing call has come through the interface."""

    @property
    def formats(self) -> NoReturn:
        raise _Reached


def _call(module: nn.Module, *inputs: Tensor, **attributes: object) -> Tensor:
    """Run the forward of a stand-in that has these attributes."""
    # A plain function set as `forward` is a wrapper that communicates, and must not be called here.
    replaced = foreign_forward(module)
    function = replaced.__func__ if inspect.ismethod(replaced) else type(module).forward
    return function(stand_in(module, **attributes), *inputs)


def _dispatches(module: InterfaceExperts) -> bool:
    """Say whether a call reaches our forward. Quantised experts and Liger's look alike, but do not."""
    nothing = torch.empty(0, 1, device="cpu")
    try:
        with in_mode(module, module.training):
            _call(module, nothing, nothing, nothing, config=ConfigView(module.config), moe_gg=_Reached())
    except Exception as error:
        return isinstance(error, _Reached)
    return False


@isolated()
def _departs_from_interface(module: InterfaceExperts, training: bool) -> bool:
    """Say whether what runs today, on stand-in weights, differs from the projections and the activation."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ours = ConfigView(module.config)
    running = ALL_EXPERTS_FUNCTIONS.get(ours._config._experts_implementation)
    if origin(running).startswith(("transformers.", "moe_gg.")):
        return False
    up, width = ("gate_up_proj", 10) if module.has_gate else ("up_proj", 5)
    E = (whole_shape(module.down_proj) or [getattr(module, "num_experts", 4)])[0]
    weights = {up: sample(E, width, 6), "down_proj": sample(E, 6, 5)}
    if module.is_transposed:
        weights = {name: weight.mT.contiguous() for name, weight in weights.items()}
    if module.has_bias:
        weights |= {f"{up}_bias": sample(E, width), "down_proj_bias": sample(E, 6)}
    ids = torch.tensor([[0, 1], [2, -1], [-1, 0]], device="cpu") % E

    def run(config: object, x: Tensor, p: Tensor, *values: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)  # for what a subclass draws around the interface
        state, own = Swapped("interface", _UNSWAPPED.recipe, "torch"), dict(zip(weights, values, strict=True))
        return _call(module, x, ids, p, config=config, moe_gg=state, **own)

    trial = sample(3, 6), sample(3, 2), *weights.values()
    try:
        with in_mode(module, training):
            return not same_response(*(response(partial(run, each), *trial) for each in (ours, ours._config)))
    except Exception:  # it needs its true sizes, or a GPU
        return False


def site(module: InterfaceExperts) -> Site:
    plug_in()
    if not _dispatches(module):
        reason = "its forward bypasses transformers' experts interface. Load it unquantised, and give Liger"
        return Site("interface", module, _described(module), refusal=f"{reason} swiglu=False")
    found, (name, width) = unchecked_site(module), _activation(module)
    with in_mode(module, True):
        # An activation that may be random in training would get its rows, and so its noise, in another order.
        fused = isinstance(found.activation, Fused)
        repeatable = fused or recognise(getattr(module, name), width, module.has_gate)
    if _departs_from_interface(module, False) or (repeatable and _departs_from_interface(module, True)):
        reason = "its forward computes something other than its projections around `_apply_gate`"
        found.refusal = f"{reason}. Make the two agree"
    return found
