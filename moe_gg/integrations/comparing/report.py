"""What `parity` returns. Every error is relative: |ours - reference| / |reference|."""

import math
from dataclasses import dataclass
from statistics import median

_BAR = 20  # characters for an error at its bound


def largest(errors: dict[str, float]) -> tuple[str, float]:
    """Not a number counts as the largest."""
    return max(errors.items(), key=lambda each: (math.isnan(each[1]), each[1]), default=("none", 0.0))


@dataclass(frozen=True)
class LayerParity:
    """One experts module alone, given the reference's input and output gradient.

    `gradients` has the errors of its parameters' and its inputs'. It is empty if backward did not reach it.
    """

    name: str
    recipe: str
    output: float
    output_bound: float
    gradients: dict[str, float]
    gradient_bound: float

    @property
    def holds(self) -> bool:
        return self.output <= self.output_bound and largest(self.gradients)[1] <= self.gradient_bound

    def row(self, width: int) -> str:
        which, error = largest(self.gradients)
        shares = {"output": self.output / self.output_bound, "gradient": error / self.gradient_bound}
        share = largest(shares)[1]
        bar = "#" * (round(share * _BAR) if share <= 1 else _BAR)
        return (
            f"{self.name:{width}} {self.output:8.1e} {self.output_bound:8.1e} {error:8.1e} "
            f"{self.gradient_bound:8.1e} |{bar:{_BAR}}| {which}{'' if self.holds else '  MISS'}"
        )


@dataclass(frozen=True)
class ParityReport:
    """`holds` judges `layers`, and not the whole model's `errors` by parameter, which grow with depth."""

    layers: tuple[LayerParity, ...]
    errors: dict[str, float]
    loss: float
    reference_loss: float

    @property
    def holds(self) -> bool:
        return all(layer.holds for layer in self.layers)

    def __bool__(self) -> bool:
        return self.holds

    def __str__(self) -> str:
        recipes = ", ".join(dict.fromkeys(layer.recipe for layer in self.layers))
        missed, (worst, error) = sum(not layer.holds for layer in self.layers), largest(self.errors)
        title = "each layer alone"
        width = max(len(title), *(len(layer.name) for layer in self.layers))
        verdict = f"FAILED in {missed} of {len(self.layers)} layers" if missed else "holds"
        columns = f"  output    bound gradient    bound  {'share of the bound':{_BAR}}  worst gradient"
        return "\n".join(
            [
                f"{recipes}: parity {verdict}",
                f"{title:{width}} {columns}",
                *(layer.row(width) for layer in self.layers),
                f"whole model, not judged: loss {self.loss:.5f}, the reference's {self.reference_loss:.5f}",
                f"gradients' errors: median {median(self.errors.values()):.1e}, most {error:.1e} ({worst})",
            ]
        )
