"""What `parity` returns. Every error is relative: |ours - reference| / |reference|."""

import math
from dataclasses import dataclass, replace
from statistics import median

from moe_gg.integrations.parity.bounds import MARGIN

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
    gradient_bounds: dict[str, float]
    widened: bool = False  # whether it missed the bounds for Gaussian data, so that these follow from its own

    def _worst_gradient(self) -> tuple[str, float]:
        return largest({name: error / self.gradient_bounds[name] for name, error in self.gradients.items()})

    @property
    def share(self) -> float:
        """The largest ratio of an error to its bound."""
        return largest({"output": self.output / self.output_bound, "gradient": self._worst_gradient()[1]})[1]

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def allowing(self, output: float, gradients: dict[str, float]) -> "LayerParity":
        """With bounds that also cover these errors, which the recipe's noise alone has caused."""

        def wider(bound: float, error: float) -> float:
            return max(bound, MARGIN * error) if math.isfinite(error) else bound

        bounds = {name: wider(bound, gradients[name]) for name, bound in self.gradient_bounds.items()}
        output_bound = wider(self.output_bound, output)
        return replace(self, output_bound=output_bound, gradient_bounds=bounds, widened=True)

    def row(self, width: int) -> str:
        which = (largest(self.gradients) if self.holds else self._worst_gradient())[0]
        error, bound = self.gradients.get(which, 0), self.gradient_bounds.get(which, 0)
        bar = "#" * (round(self.share * _BAR) if self.holds else _BAR)
        mark = "  MISS" if not self.holds else "  WIDENED" if self.widened else ""
        return (
            f"{self.name:{width}} {self.output:8.1e} {self.output_bound:8.1e} {error:8.1e} "
            f"{bound:8.1e} |{bar:{_BAR}}| {which}{mark}"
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
        if widened := sum(layer.holds and layer.widened for layer in self.layers):
            verdict += f"; the data magnifies the recipe's noise in {widened} of the layers, marked WIDENED"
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
