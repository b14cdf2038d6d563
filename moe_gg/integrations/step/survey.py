"""What a compiled step knows of its model. A new survey is made whenever the model has changed."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from moe_gg.integrations.step import attention, layers
from moe_gg.integrations.step.report import CompileReport
from moe_gg.integrations.step.snapshot import Snapshot


class Survey:
    """A backbone's layers and attention, which stay as described while the snapshot holds."""

    def __init__(self, backbone: nn.Module, stack_name: str, trains: bool) -> None:
        stack: Any = backbone.get_submodule(stack_name)
        self.layers = layers.describe(backbone, stack, with_shortcuts=trains)
        self.attention_obstacle = attention.obstacle(backbone, stack)
        self.traits = attention.traits_of(backbone)
        self.snapshot = Snapshot(backbone)

    def fill_in(self, report: CompileReport, failures: Iterable[str] = ()) -> None:
        """Write the report's lines on layers and attention. `failures` say what did not compile."""
        whole = [layer.kind for layer in self.layers if layer.blocks is None]
        kinds = len({*whole})
        parts = [f"{len(whole)} of {len(self.layers)} compiled whole, in {kinds} kind{'s' * (kinds != 1)}"]
        if len(whole) < len(self.layers):
            parts.append("the others are recurrent, hooked or wrapped: only plain MoE blocks are compiled")
        report.layers = "; ".join([*parts, *failures])
        reason = self.attention_obstacle
        report.attention = (
            f"as stock: {reason}" if reason else "with no dense mask, and with padding left out"
        )
