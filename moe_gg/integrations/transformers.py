"""transformers' experts interface. Importing this registers `experts_implementation="moe_gg"`."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from moe_gg.integrations.callback import MoECallback
from moe_gg.integrations.packed import storage
from moe_gg.integrations.swap import switch
from moe_gg.integrations.swap.activation import ANY_WIDTH, UNKNOWN, Finding, examine
from moe_gg.integrations.swap.forward import Options, checked, follow_gate, run_experts
from moe_gg.integrations.swap.probing import in_mode, isolated, response, same_response, sample, stand_in
from moe_gg.integrations.swap.sites import Site, foreign_forward, origin, stored, whole_shape
from moe_gg.integrations.swap.snapshots import Snapshot
from moe_gg.layers.checks import Weight
from moe_gg.recipe import Recipe
from moe_gg.runtime.torch_private import untraced

__all__ = ["MoECallback"]

NAME = switch.NAME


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


def _described(module: Any, name: str) -> Tensor:
    """A tensor with the shape, dtype and device of a weight, packed or not."""
    return storage.stand_in(module, name) if storage.is_packed(module) else stored(module, name)


def _weight(module: Any, name: str) -> Weight:
    """[E, out, in]. It is read on every call: LoRA, FSDP and expert parallelism all replace the weights."""
    if storage.is_packed(module):
        return storage.weight(module, name)
    return storage.oriented(module, checked(getattr(module, name)))


def _examine(module: Any) -> Finding:
    if getattr(module, "has_post_expert_norm", False):
        return None, "a norm follows each expert"
    shape = whole_shape(_described(module, storage.projections(module)[0]))
    width = shape[-1 if module.is_transposed else -2] if shape else ANY_WIDTH
    return examine(module, module._apply_gate if module.has_gate else module.act_fn, width, module.has_gate)


def _prepare(module: Any, _: None) -> None:
    if not hasattr(module, "moe_gg_options"):  # its config was switched directly
        switch.adopt(module)
    if module.moe_gg_options is None:
        raise _Reached
    follow_gate(module, _examine)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    untraced(_prepare, module, None)
    up, down = storage.projections(module)
    w_up, w_down = _weight(module, up), _weight(module, down)
    b_up, b_down = (getattr(module, f"{up}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    gate = module._apply_gate if module.has_gate else module.act_fn
    after = module._apply_post_expert_norm if vars(module).get("has_post_expert_norm") else None
    return run_experts(
        module, hidden_states, top_k_index, top_k_weights, (w_up,), w_down, gate,
        b_up=b_up, b_down=b_down, after=after,
    )  # fmt: skip


ExpertsInterface.register(NAME, _forward)
switch.install()


def _call(module: Any, *inputs: Tensor, **attributes: Any) -> Tensor:
    """The forward of a stand-in with these attributes."""
    # A plain function set as `forward` is a wrapper that communicates, and must not be called here.
    replaced = foreign_forward(module)
    forward = replaced.__func__ if inspect.ismethod(replaced) else type(module).forward
    return forward(stand_in(module, **attributes), *inputs)


def _dispatches(module: Any) -> bool:
    """Whether calling the module reaches `_forward`. Quantised experts and Liger's look alike but do not."""
    nothing = torch.empty(0, 1, device="cpu")
    try:
        with in_mode(module, module.training):
            _call(module, nothing, nothing, nothing, config=_Config(module.config), moe_gg_options=None)
    except Exception as error:
        return isinstance(error, _Reached)
    return False


@isolated()
def _departs_from_interface(module: Any, modes: tuple[bool, ...]) -> bool:
    """Whether what runs today, on stand-in weights, is seen to differ from the projections and the gate."""
    ours = _Config(module.config)
    current = ours._config._experts_implementation
    if origin(ALL_EXPERTS_FUNCTIONS.get(current)).startswith(("transformers.", "moe_gg.")):
        return False
    up, width = ("gate_up_proj", 10) if module.has_gate else ("up_proj", 5)
    E = (whole_shape(module.down_proj) or [getattr(module, "num_experts", 4)])[0]
    weights = {up: sample(E, width, 6), "down_proj": sample(E, 6, 5)}
    if module.is_transposed:
        weights = {name: weight.mT.contiguous() for name, weight in weights.items()}
    if module.has_bias:
        weights |= {f"{up}_bias": sample(E, width), "down_proj_bias": sample(E, 6)}
    ids = torch.tensor([[0, 1], [2, -1], [-1, 0]], device="cpu") % E

    def run(attributes: dict[str, Any], x: Tensor, p: Tensor, *values: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)  # for what a subclass draws around the interface
        return _call(module, x, ids, p, **attributes, **dict(zip(weights, values, strict=True)))

    trial = sample(3, 6), sample(3, 2), *weights.values()
    try:
        for training in modes:
            with in_mode(module, training):
                unfused = {
                    "config": ours,
                    "moe_gg_options": Options(Recipe.load("bf16"), "torch"),
                    "moe_gg_snapshot": Snapshot(module),
                    "moe_gg_watch": None,
                    "moe_gg_formats": None,
                }
                want = response(partial(run, {"config": ours._config}), *trial)
                if not same_response(response(partial(run, unfused), *trial), want):
                    return True
    except Exception:  # it needs its true sizes, or a GPU
        pass
    return False


def site(module: Any) -> Site:
    weight = _described(module, storage.projections(module)[0])
    if not _dispatches(module):
        reason = "its forward bypasses transformers' experts interface. Load it unquantised, and give Liger"
        return Site("interface", module, weight, refusal=f"{reason} swiglu=False")
    activation, unfused = _examine(module)
    # A gate that may be random in training would get its rows, and so its noise, in another order.
    modes = (True, False) if activation else (False,) if unfused == UNKNOWN else ()
    if _departs_from_interface(module, modes):
        reason = "its forward computes something other than its projections around `_apply_gate`"
        return Site("interface", module, weight, refusal=f"{reason}. Make the two agree")
    attributes = {"config": _Config(module.config)}
    return Site("interface", module, weight, activation, unfused, attributes=attributes)
