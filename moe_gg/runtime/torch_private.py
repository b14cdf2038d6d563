"""Every private name of torch that the package reads. Only overrides of nn.Module's methods are elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._inductor import inductor_prims
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
TRACING_TENSORS = FakeTensor | FunctionalTensor
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")  # children of torch's wrappers
INDEX_PARTS = {  # what the index of a distributed checkpoint pickles
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {"_MEM_FORMAT_ENCODING"},
}

assert_async = torch._assert_async
grouped_mm, scaled_mm = torch._grouped_mm, torch._scaled_mm
grouped_mm_op = torch.ops.aten._grouped_mm
force_strides = inductor_prims.force_stride_order
unsafe_view = torch.ops.aten._unsafe_view.default
has_storage, is_zero_tensor = torch._C._has_storage, Tensor._is_zerotensor
dispatch_modes = torch._C._len_torch_dispatch_stack
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
running_node = torch._C._current_autograd_node
# Calls a function whose side effect is undone again before a compiled checkpoint ends.
even_in_a_checkpoint = _disable_side_effect_safety_checks_for_current_subtracer


def will_execute(node: Any) -> bool:
    """Whether the running backward pass has a use for that node's gradient."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf, and `autograd.grad` was asked for its gradient
        return True


def accumulates(node: Any) -> bool:
    """Whether the running backward pass adds to the `.grad` of that leaf's node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `autograd.grad` returns the gradient instead
        return False


def raw_stream(device: torch.device) -> int:
    return 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def saves_through_hooks() -> bool:
    """As under non-reentrant checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def version_of(t: Tensor) -> int:
    return t._version


def gradient_hooks(t: Tensor) -> list[Any]:
    return [*(t._backward_hooks or {}).values()]


def is_hooked(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def children(module: Any) -> dict[str, Any]:
    """The live table, as with the next two. It is empty for a module not yet built, or for another object."""
    return vars(module).get("_modules", {})


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def is_under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def fsdp_gradients(gathered: Tensor) -> Iterator[Tensor | None]:
    """Where FSDP keeps a parameter's gradient between backward passes."""
    yield getattr(gathered, "_saved_grad_shard", None)
    states: Any = sys.modules.get("torch.distributed._composable_state")
    for module in list(states._module_state_mapping) if states else ():
        state = vars(states._get_module_state(module))
        for group in state.get("_fsdp_param_groups", [state.get("_fsdp_param_group")]):
            for each in group.fsdp_params if group else ():
                if getattr(each, "_unsharded_param", None) is gathered:
                    yield from (each.sharded_param.grad, each.unsharded_accumulated_grad)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Outside the caller's dispatch modes, functorch transforms and saved-tensor hooks."""
    hooked = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    plain = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
    with _python_dispatch._disable_current_modes(), temporarily_clear_interpreter_stack():
        with plain if hooked else contextlib.nullcontext():
            yield


def with_recompiles(function: Callable[..., Any], limit: int) -> Callable[..., Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)(function)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """It is still traced where a compiled function calls it."""
    skip_code(function.__code__)


def untraced(function: Callable[[Any, Any], None], first: Any, second: Any) -> None:
    """Call `function(first, second)`; under torch.compile once, while it traces. It leaves nothing in a
    graph, so it may have side effects even under a compiled checkpoint."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_call_while_tracing)  # torch 2.11's `assume_constant_result` does not take a module
    else:
        function(first, second)


def _call_while_tracing(context: Any) -> None:
    def real(name: str) -> Any:
        variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        return variable.value if hasattr(variable, "value") else variable.as_python_constant()

    real("function")(real("first"), real("second"))
