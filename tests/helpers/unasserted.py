"""Lets a test see what runs after impossible sizes, before their assertion is heard of."""

from moe_gg.kernels import language, plan
from moe_gg.kernels.operators import dynamic, jagged
from moe_gg.runtime import INTERPRETING


def drop_assertions(monkeypatch):
    for module in plan, jagged, dynamic:
        monkeypatch.setattr(module, "assert_async", lambda condition, message: None)
    monkeypatch.setitem(language.ASSERTING, "debug", False)
    for module in (plan, jagged) if INTERPRETING else ():
        monkeypatch.setattr(module, "require", lambda condition, message: None)
