"""The package's registered ops, as a call reaches them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class _OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "moe_gg":
            self.calls[function] = args, kwargs
        return function(*args, **(kwargs or {}))


def opcheck(call, differentiable=False, **options):
    """Checks each op that `call` runs, on the arguments that it got, and returns their names."""
    with _OurOps() as ops:
        call()
    for op, arguments in ops.calls.items():
        args, kwargs = arguments if differentiable else tree_map_only(torch.Tensor, torch.detach, arguments)
        torch.library.opcheck(op, args, kwargs, **options)
    return {op.overloadpacket.__name__ for op in ops.calls}
