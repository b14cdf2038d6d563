"""`reuse_weight_casts`: cast each weight once for several micro-batches, and sum its gradients in place.

The cache is read inside the experts' ops, as they run. So a trace, a checkpoint's recomputation and a
compiled graph are the same whatever it holds. A gradient goes straight into `.grad` only where that gives
the result that autograd would.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_gg.formats import is_transposed
from moe_gg.kernels.cast.fallback import cast_weight_torch
from moe_gg.kernels.cast.launcher import cast_weight, cast_weight_both
from moe_gg.kernels.gemm.select import decodes, recipe_on
from moe_gg.layers.checks import Weight
from moe_gg.layers.experts.passes import Leaves
from moe_gg.layers.experts.projection import Projection, Wanted
from moe_gg.layers.experts.run import Settings
from moe_gg.layers.modules import attributes, check_model, options_of
from moe_gg.runtime.target import target_of
from moe_gg.runtime.tensors import is_plain, is_traced
from moe_gg.runtime.torch_private import is_under_fsdp, raw_stream, running_node, version_of, will_execute


class WeightCasts:
    """What a module carries as `weight_casts` while `reuse_weight_casts` is open."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is outside the block."""
        return type(None), ()


class CachedWeight:
    """One parameter's casts. Each stream makes its own, so none reads a cast before it is written."""

    def __init__(self, parameter: Tensor, accumulate: bool) -> None:
        self.parameter, self.accumulate = parameter, accumulate
        self.memory, self.version = weakref.ref(parameter.untyped_storage()), version_of(parameter)
        self.casts: dict[tuple[object, ...], Weight | None] = {}
        self.streams: set[int] = set()

    def cast(self, w: Tensor, dgrad: bool, settings: Settings) -> Weight | None:
        """Return the view w of the parameter, or for dgrad `w.mT`, as that GEMM multiplies by it."""
        if self.version != (version := version_of(self.parameter)):
            self.version, self.casts = version, {}
        self.streams.add(stream := raw_stream(w.device))
        view = stream, w.shape, w.stride()
        if (settings.recipe.dgrad if dgrad else settings.recipe.forward) is None:
            if (key := (*view, settings.dtype)) not in self.casts:  # autocast's copy serves both GEMMs
                self.casts[key] = w.detach().to(settings.dtype)
            return self.casts[key].mT if dgrad else self.casts[key]  # type: ignore[union-attr]
        of_recipe = *view, settings.recipe.spec, settings.backend
        if (*of_recipe, dgrad) not in self.casts:
            made = _casts(w.detach(), dgrad, settings)
            self.casts |= {(*of_recipe, which): cast for which, cast in made.items()}
        return self.casts[*of_recipe, dgrad]


def _casts(w: Tensor, dgrad: bool, settings: Settings) -> dict[bool, Weight | None]:
    """Cast w for forward or for dgrad, and for both if one read can serve them.

    A stochastic cast is never held: its noise must be new each time. Nor is a cast with `via`, which
    `weight_for` could not tell from a stored weight that has yet to be rounded.
    """
    target = target_of(w.device, settings.backend)
    recipe = recipe_on(settings.recipe, target)
    gemms = recipe.forward, recipe.dgrad
    first, second = (
        each if each and not (each.right.stochastic or each.right.via) else None for each in gemms
    )
    if first and second and target.kernels and settings.training and not dgrad:
        if (decoded := decodes(first, target)) == decodes(second, target):
            for_forward, for_dgrad = cast_weight_both(w, (first.right, second.right), decoded)
            return {False: for_forward, True: for_dgrad}
    if (gemm := second if dgrad else first) is None:
        return {dgrad: None}
    make = target.pick(cast_weight, cast_weight_torch)
    return {dgrad: make(w.mT if dgrad else w, gemm.right, decoded=decodes(gemm, target))}


_by_address: dict[int, CachedWeight] = {}  # the parameters of every open block


def cached(w: Weight) -> CachedWeight | None:
    """Find the parameter that w is a view of. A CUDA graph gets none: it would replay stale casts."""
    if not isinstance(w, Tensor) or not is_plain(w) or (found := _by_address.get(w.data_ptr())) is None:
        return None
    capturing = w.is_cuda and torch.cuda.is_current_stream_capturing()
    return found if found.memory() is w.untyped_storage() and not capturing else None


def with_cached_casts(settings: Settings, *args: object, dgrad: bool = False) -> Sequence[object]:
    """Give each projection among an op's arguments its cached cast."""
    prepared = [settings, *args]
    for index, each in enumerate(prepared if settings.reuses_casts else ()):
        if isinstance(each, Projection) and (found := cached(w := each.weight)):
            if (cast := found.cast(w.mT if dgrad else w, dgrad, settings)) is not None:
                prepared[index] = each._replace(weight=cast)
    return prepared


@contextlib.contextmanager
def reuse_weight_casts(model: nn.Module, accumulate: bool = False) -> Iterator[None]:
    """Inside, each expert weight is cast once, by its recipe or by autocast, until it changes.

    Open it around the micro-batches of an optimizer step. The casts are freed by a step, and on leaving.
    With `accumulate`, `.backward()` adds the weights' gradients into `.grad` as it computes them.
    """
    check_model(model)
    found = {name: each for name, each in model.named_modules() if hasattr(options_of(each), "weight_casts")}
    if not found:
        raise ValueError(f"{type(model).__name__} has no moe_gg experts: build it with MoE, or swap it first")
    for name, module in found.items():
        if is_under_fsdp(module):
            raise ValueError(
                f"reuse_weight_casts would keep whole copies of the weights of {name or 'the model'}, "
                "which FSDP shards; train without it"
            )
    opened = [module for module in found.values() if options_of(module).weight_casts is None]
    with torch.no_grad():
        weights = [p.to_local() if hasattr(p, "to_local") else p for m in opened for p in m.parameters()]
    # A write to an inference tensor leaves no trace.
    watchable = (
        w for w in weights if is_plain(w) and not w.is_inference() and w.data_ptr() not in _by_address
    )
    ours = {w.data_ptr(): CachedWeight(w, accumulate) for w in watchable}

    def drop(*_: object) -> None:  # a fused optimizer leaves a tensor's version alone
        for each in ours.values():
            each.casts.clear()

    with contextlib.ExitStack() as undo:
        for address, weight in ours.items():
            undo.callback(_by_address.pop, address, None)
            _by_address[address] = weight
        for module in opened:
            undo.enter_context(attributes(options_of(module), weight_casts=WeightCasts()))
        undo.enter_context(register_optimizer_step_post_hook(drop))
        yield


def running_sum(node: Node | None, w: Tensor | None) -> Tensor | None:
    """Return the `.grad` that `node` would add w's gradient to, contiguous as the kernels write it.

    Return None if the gradient must take the usual way: it is the first, something besides `.grad` awaits
    it, or the micro-batches run on several streams, whose sums only autograd puts in order.
    """
    if node is None or w is None or (weight := cached(w)) is None:
        return None
    turned = node.name() == "TransposeBackward0"
    leaf: Any = node.next_functions[0][0] if turned else node
    grad = leaf.variable.grad if hasattr(leaf, "variable") else None
    if not weight.accumulate or len(weight.streams) > 1 or grad is None or is_traced(grad):
        return None
    if grad.layout != torch.strided or not will_execute(leaf, if_returned=False) or _is_hooked(leaf):
        return None
    grad = grad.mT if turned else grad
    if (grad.shape, grad.stride(), grad.dtype) != (w.shape, w.stride(), w.dtype):
        return None
    grad = grad.mT if is_transposed(w) else grad
    if not grad.is_contiguous() or grad.data_ptr() % 16:
        return None
    if grad.is_cuda:
        _Wait(leaf, torch.cuda.current_stream(grad.device))
    return grad


def _is_hooked(leaf: Any) -> bool:
    """A new hook's handle leads to the table of all the hooks of its kind."""
    on_tensor = leaf.variable.register_hook, leaf.variable.register_post_accumulate_grad_hook
    hooks: list[object] = []
    for register in leaf.register_prehook, leaf.register_hook, *on_tensor:
        with register(_is_hooked) as handle:
            hooks += handle.hooks_dict_ref().values()
    return any(hook is not _is_hooked and not isinstance(hook, _Wait) for hook in hooks)


class _Wait:
    """DDP reads `.grad` on the leaf's stream, which waits only for a gradient that autograd carries."""

    def __init__(self, leaf: Node, ours: torch.cuda.Stream) -> None:
        self.ours, self.handle = ours, leaf.register_prehook(self)

    def __call__(self, _: object) -> None:
        self.handle.remove()
        if (theirs := torch.cuda.current_stream(self.ours.device)) != self.ours:
            theirs.wait_stream(self.ours)


def adding_in_place(backward: Callable[..., Leaves[Tensor | None]], *args: Any) -> Leaves[Tensor | None]:
    """Run the backward op of a compiled graph. That must return every gradient, so it returns the sum itself.

    The parameter is left with no `.grad` meanwhile, and autograd then takes the sum back without a copy.
    """
    settings, x, p, up, down, dout, needs, up_sum, down_sum, *kept = args
    if not (settings.reuses_casts and (needs.up.traced_parameter or needs.down.traced_parameter)):
        return backward(*args)
    up_sum, down_sum = _take_sum(up, needs.up), _take_sum(down, needs.down)
    gradients = Leaves(*backward(settings, x, p, up, down, dout, needs, up_sum, down_sum, *kept))
    sums = {"up_weight": up_sum, "down_weight": down_sum}
    return gradients._replace(**{name: t for name, t in sums.items() if t is not None})


def _take_sum(projection: Projection | None, wanted: Wanted) -> Tensor | None:
    if projection is None or not (wanted.weight and wanted.traced_parameter) or wanted.transposed:
        return None
    w, graph = projection.weight.mT, running_node()
    leaves: list[Any] = [] if graph is None else [node for node, _ in graph.next_functions]
    for leaf in leaves:
        if hasattr(leaf, "variable") and leaf.variable.data_ptr() == w.data_ptr():
            grad = running_sum(leaf, w)
            if grad is not None and grad.nbytes == grad.untyped_storage().nbytes():  # no view of a bucket
                leaf.variable.grad = None
                return grad.detach()
    return None
