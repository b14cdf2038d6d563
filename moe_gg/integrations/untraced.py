"""Python that `torch.compile` cannot trace, such as probing a gate, runs once, while it traces."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime


def untraced(function: Callable[[Any, Any], None], first: Any, second: Any) -> None:
    """Call `function(first, second)`. It leaves nothing in a graph, so it may have side effects even
    under a compiled checkpoint."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_call_while_tracing)  # torch 2.11's `assume_constant_result` does not take a module
    else:
        function(first, second)


def _call_while_tracing(context: Any) -> None:
    def real(name: str) -> Any:
        variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        return variable.value if hasattr(variable, "value") else variable.as_python_constant()

    real("function")(real("first"), real("second"))
