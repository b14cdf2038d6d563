"""peft's LoRA factors, lent to the experts for the length of a call.

For a stacked weight, peft's `ParamWrapper` enters `_activate_lora`, which adds the update to the weight.
That method is replaced on each wrapper around our experts. peft is never imported, and choosing, disabling,
merging and saving adapters stay its own business.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from moe_gg.lora import MAX_RANK, LoRA
from moe_gg.runtime.torch_private import children, even_in_a_checkpoint


class Method:
    """A function bound to a module without a cycle, in which its weights would wait for the collector."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.function, self.module())


class Loans:
    """What a module carries, as `moe_gg_loans`, if it takes the updates of the weights `names` as factors.

    `transposed` says that it stores them as [E, in, out].
    """

    def __init__(self, names: Sequence[str], transposed: bool = False) -> None:
        self.transposed = transposed
        # The wrapper and its active adapters, for each call in progress: threads may overlap.
        self.open: dict[str, list[tuple[Any, list[str]]]] = {name: [] for name in names}
        _adopt_later_wrappers()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (tuple(self.open), self.transposed)

    def adopt(self, wrapper: nn.Module) -> None:
        vars(wrapper)["_activate_lora"] = Method(lend, wrapper)

    def accepts(self, module: nn.Module, rank: int) -> bool:
        if rank > MAX_RANK:
            warnings.warn(
                f"moe_gg's kernels take LoRA up to rank {MAX_RANK}, and the active adapters have {rank}: "
                "peft will add their update to the experts' weights, which costs time and memory",
                stacklevel=1,
            )
        return rank <= MAX_RANK

    def updates(self) -> list[LoRA | None]:
        """What is on loan now, in the order of `names`."""
        return [_update(*calls[-1], self.transposed) if calls else None for calls in self.open.values()]


def lent(module: Any, count: int) -> list[LoRA | None]:
    """The updates of its `count` weights that peft has lent for this call."""
    loans = getattr(module, "moe_gg_loans", None)
    return [None] * count if loans is None else loans.updates()


def adopt(wrapper: Any, inner: nn.Module) -> None:
    """Have `wrapper` lend its factors, if it is peft's and the experts in or under `inner` take them."""
    while "base_layer" in children(inner):
        inner = children(inner)["base_layer"]
    loans = vars(inner).get("moe_gg_loans")
    is_pefts = hasattr(type(wrapper), "_activate_lora")  # not by name: FSDP renames the class
    if loans is not None and is_pefts and wrapper.parameter_name in loans.open:
        loans.adopt(wrapper)


@functools.cache
def _adopt_later_wrappers() -> None:
    """peft has no hook of its own. torch's runs as a wrapper is built, before it looks at the weight."""
    register_module_module_registration_hook(
        lambda parent, name, child: adopt(parent, child) if name == "base_layer" else None
    )


@contextlib.contextmanager
def lend(wrapper: Any, active: Sequence[str]) -> Iterator[None]:
    """In place of the wrapper's `_activate_lora`."""
    module, adapters = wrapper.get_base_layer(), [name for name in active if name in wrapper.lora_A]
    loans, rank = getattr(module, "moe_gg_loans", None), sum([wrapper.r[name] for name in adapters])
    if not adapters or loans is None or not loans.accepts(module, rank):
        with type(wrapper)._activate_lora(wrapper, active):
            yield
        return
    calls = loans.open[wrapper.parameter_name]
    even_in_a_checkpoint(calls.append, (wrapper, adapters))
    try:
        yield
    finally:
        even_in_a_checkpoint(calls.pop)


def _update(wrapper: Any, adapters: list[str], transposed: bool) -> LoRA:
    """Several adapters are one of their summed rank."""
    parts = [_factors(wrapper, name) for name in adapters]
    a, b, scale = parts[0]
    if len(parts) > 1 or isinstance(scale, Tensor):  # as it is for hot swapping
        a = torch.cat([part.a for part in parts], 1)
        b, scale = torch.cat([part.b * part.scale for part in parts], 2), 1.0
    # Unless it has swapped a stack's features, peft adds the transpose of b @ a to what is stored.
    as_stored = wrapper.num_experts == 1 or getattr(wrapper, "_did_swap_in_out_features", False)
    return LoRA(a, b, scale) if as_stored != transposed else LoRA(b.mT, a.mT, scale)


def _factors(wrapper: Any, adapter: str) -> LoRA:
    """Views of peft's weights. Its A is [E * r, in], expert by expert, and its B [out, r * E], by rank."""
    a, b, E = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts
    if any(each.ndim != 2 or hasattr(each, "placements") for each in (a, b)):
        raise ValueError(
            f"the LoRA factors of {wrapper.parameter_name} are still sharded when the experts read them. "
            "Have FSDP wrap each decoder layer, and not lora_A or lora_B, which are never called"
        )
    a_ErK, b_NrE = a.view(E, -1, a.shape[1]), b.view(b.shape[0], -1, E)
    return LoRA(a_ErK, b_NrE.permute(2, 0, 1), wrapper.scaling[adapter])


def of_experts(update: LoRA | None, experts: slice) -> LoRA | None:
    return update and LoRA(update.a[experts], update.b[experts], update.scale)
