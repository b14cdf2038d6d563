"""A stand-in for CUDA graphs on a CPU. A capture records torch's ops, and a replay repeats them in place.

A CPU's experts read their groups' sizes on the host, so a replay is right only for its capture's routing.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        counts = op is torch.ops.moe_gg.count_slots.default  # a real capture runs nothing
        result = args[1].clone() if counts else op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.untyped_storage().copy_(new.untyped_storage())


def install(monkeypatch):
    stand_ins = {"CUDAGraph": RecordedGraph, "graph": lambda graph, **_: graph, "memory_reserved": lambda: 0}
    for name in "graph_pool_handle", "current_device", "get_sync_debug_mode", "set_sync_debug_mode":
        stand_ins[name] = lambda *_: 0
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr("moe_gg.integrations.step.step.device_obstacle", lambda _: None)
