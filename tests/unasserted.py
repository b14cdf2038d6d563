"""Lets a test see what runs after impossible sizes, before their assertion is heard of."""

import torch

from moe_gg.kernels import jagged, plan, runtime


def drop_assertions(monkeypatch):
    monkeypatch.setattr(torch, "_assert_async", lambda condition, message: None)
    monkeypatch.setitem(runtime.ASSERTING, "debug", False)
    for module in (plan, jagged) if runtime.INTERPRETING else ():
        monkeypatch.setattr(module, "require", lambda condition, message: None)
