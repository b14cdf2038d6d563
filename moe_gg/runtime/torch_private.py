"""Every private name of torch that the package reads. Only overrides of nn.Module's methods are elsewhere.

If a release of torch lacks one, a slower public stand-in takes its place, or else the one feature that needs
it raises. The import never fails.
"""

import contextlib
import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from moe_gg.runtime.releases import internals_of, lacking


def _bind(name: str, feature: str = "", instead: object = None) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise lacking("torch", feature, f"it has no {name.replace(':', '.')}")

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return refuse if instead is None else instead


HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")  # children of torch's wrappers
INDEX_PARTS = {  # what the index of a distributed checkpoint pickles
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {"_MEM_FORMAT_ENCODING"},
}

# Ops
assert_async = _bind("torch:_assert_async", "check sizes on the device")
grouped_mm = _bind("torch:_grouped_mm", "run the torch backend in bf16")
grouped_mm_op = getattr(torch.ops.aten, "_grouped_mm", None)
scaled_mm = _bind("torch:_scaled_mm", "measure the ceiling of fp8")
force_strides = _bind("torch._inductor.inductor_prims:force_stride_order", "compile the torch backend")
unsafe_view = _bind("torch.ops:aten._unsafe_view.default", instead=lambda t, shape: t.view(shape).clone())

# Tensors and dispatch
DispatchMode = _bind("torch.utils._python_dispatch:TorchDispatchMode", instead=object)  # no launch cache then
TRACING_TENSORS = (
    _bind("torch._subclasses.fake_tensor:FakeTensor", instead=()),
    _bind("torch._subclasses.functional_tensor:FunctionalTensor", instead=()),
)
has_storage = _bind("torch._C:_has_storage", "read a tensor subclass")
is_zero_tensor = _bind("torch:Tensor._is_zerotensor", "read a tensor subclass")
dispatch_modes = _bind("torch._C:_len_torch_dispatch_stack", instead=lambda: 1)  # every call is dispatched
outside_dispatch_modes = _bind(
    "torch.utils._python_dispatch:_disable_current_modes", instead=contextlib.nullcontext
)
_raw_stream = _bind(
    "torch._C:_cuda_getCurrentRawStream", instead=lambda i: torch.cuda.current_stream(i).cuda_stream
)

# Autograd
keeps_graph = _bind("torch._C:_autograd._get_current_graph_task_keep_graph", instead=lambda: True)
running_node = _bind("torch._C:_current_autograd_node", "replay a routing, or add gradients in place")
_will_execute = _bind("torch._C:_will_engine_execute_node", "split a backward, or add gradients in place")
_saved_hooks = _bind("torch._C:_autograd._top_saved_tensors_default_hooks", "replay a routing")
_graph_task = _bind("torch._C:_current_graph_task_id", "tell a recomputation from its forward pass")


def will_execute(node: Node, if_returned: bool = True) -> bool:
    """Say whether this backward pass runs the node. `autograd.grad` returns a leaf's gradient instead."""
    try:
        return _will_execute(node)
    except RuntimeError:
        return if_returned


def raw_stream(device: torch.device) -> int:
    return 0 if device.index is None else _raw_stream(device.index)


def in_backward() -> bool:
    return _graph_task() != -1


def saved_hooks() -> tuple[Callable[..., Any], Callable[..., Tensor]] | None:
    """Return the pack and unpack hooks that saved tensors go through, as in a non-reentrant checkpoint."""
    return _saved_hooks(True)


def in_forward_mode() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def version_of(t: Tensor) -> int:
    return 0 if t.is_inference() else t._version


def gradient_hooks(t: Tensor) -> list[object]:
    return [*(t._backward_hooks or {}).values()]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the live table, as `forward_hooks` does."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live table, as `forward_hooks` does."""
    return module._buffers


def forward_hooks(module: nn.Module) -> list[dict[Any, Callable[..., object]]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def is_under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def with_dynamo_config(function: Callable[..., Any], **settings: object) -> Callable[..., Any]:
    with internals_of("torch", "compile this"):
        return torch._dynamo.config.patch(settings)(function)
