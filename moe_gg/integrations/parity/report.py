"""What `parity` returns. Every error is relative: |ours - reference| / |reference|."""

import math
from dataclasses import dataclass
from statistics import median

from moe_gg.integrations.parity.bounds import Deviation

_BAR = 20  # characters for an error or a slope at its bound


def largest(errors: dict[str, float]) -> tuple[str, float]:
    """Returns the entry with the largest value. NaN counts as the largest."""
    return max(errors.items(), key=lambda each: (math.isnan(each[1]), each[1]), default=("none", 0.0))


@dataclass(frozen=True)
class LayerParity:
    """One experts module alone, given the reference's input and output gradient.

    The keys are "output" and the names of the parameters and inputs whose gradients backward reached.
    """

    name: str
    recipe: str
    deviations: dict[str, Deviation]
    bounds: dict[str, float]  # of the errors

    @property
    def output(self) -> float:
        return self.deviations["output"].error

    @property
    def output_bound(self) -> float:
        return self.bounds["output"]

    @property
    def gradients(self) -> dict[str, float]:
        return {name: each.error for name, each in self.deviations.items() if name != "output"}

    @property
    def gradient_bounds(self) -> dict[str, float]:
        return {name: self.bounds[name] for name in self.gradients}

    def _shares(self) -> dict[str, float]:
        return {name: each.share(self.bounds[name]) for name, each in self.deviations.items()}

    @property
    def share(self) -> float:
        """The largest share that an error or a slope takes of its bound."""
        return max(self._shares().values())

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def row(self, width: int) -> str:
        worst, share = largest(self._shares())
        which, error = largest(self.gradients)
        bar = "#" * round(min(share, 1) * _BAR)
        return (
            f"{self.name:{width}} {self.output:8.1e} {self.output_bound:8.1e} {error:8.1e} "
            f"{self.bounds.get(which, 0):8.1e} |{bar:{_BAR}}| {self.deviations[worst].slope:5.2f}  {worst}"
        ) + ("" if self.holds else "  MISS")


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
        columns = f"  output    bound gradient    bound  {'share of the bound':{_BAR}}  slope  worst tensor"
        ruined = [layer.name for layer in self.layers if not layer.holds and layer.recipe != "bf16"]
        advice = f"keep in bf16: {', '.join(ruined)} (swap's skip=, or the layer's recipe=)"
        return "\n".join(
            [
                f"{recipes}: parity {verdict}",
                f"{title:{width}} {columns}",
                *(layer.row(width) for layer in self.layers),
                *([advice] if ruined else []),
                f"whole model, not judged: loss {self.loss:.5f}, the reference's {self.reference_loss:.5f}",
                f"gradients' errors: median {median(self.errors.values()):.1e}, most {error:.1e} ({worst})",
            ]
        )
