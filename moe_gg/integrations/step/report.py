"""What `compile` does to a model."""

from dataclasses import dataclass


@dataclass
class CompileReport:
    """One line for each part of the step. A part that is left as it was says "as stock", and why.

    Some parts are decided by the steps themselves, which keep the report up to date.
    """

    layers: str = ""
    loss: str = ""
    attention: str = ""
    checkpointing: str = ""
    cuda_graphs: str = ""

    def __str__(self) -> str:
        lines = (f"  {name.replace('cuda_', 'CUDA '):14} {text}" for name, text in vars(self).items())
        return "\n".join(["moe_gg.compile", *lines])


def cause_of(error: BaseException) -> str:
    """Return one line. Dynamo's errors wrap those of its backend."""
    error = getattr(error, "inner_exception", error)
    return str(error).strip().partition("\n")[0] or type(error).__name__
