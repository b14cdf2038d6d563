"""Train one model with every recipe and two seeds, and with frozen experts; then tabulate and plot.

The runs share the GPU, so that their compiles overlap; their tokens/s therefore mean nothing.
A run that has already finished under --out is not repeated; one with other settings there is refused.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

RECIPES = ["bf16", "fp8", "fp8_rowwise", "fp8_tensorwise", "mxfp8", "mxfp4", "nvfp4"]
SEEDS = [0, 1]
CONTROL = "bf16, experts frozen"

Curve = dict[int, float]  # Held-out loss by step.


def train(args: argparse.Namespace, name: str, seed: int) -> Curve | None:
    flags = ["--recipe", "bf16", "--freeze-experts"] if name == CONTROL else ["--recipe", name]
    folder = args.out / f"{'frozen' if name == CONTROL else name}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "moe_gg", "train", args.config, "--out", folder, f"--seed={seed}"]
    with open(folder / "log.txt", "a") as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if subprocess.call([*command, *flags], stdout=log, stderr=log, env=environment):
            print(f"{name} failed with seed {seed}: see {log.name}", file=sys.stderr)
            return None
    evaluations = json.loads((folder / "results.json").read_text())["evaluations"]
    return {evaluation["step"]: evaluation["held_out_loss"] for evaluation in evaluations}


def excess(curves: dict[str, dict[int, Curve]], name: str, seed: int, step: int) -> float:
    """How far a run's loss is above that of bf16 with the same seed, in percent."""
    return 100 * (curves[name][seed][step] / curves["bf16"][seed][step] - 1)


def table(curves: dict[str, dict[int, Curve]]) -> str:
    lines = [
        "| Recipe | Held-out loss, by seed | Above bf16, by seed | Mean | Spread between seeds |",
        "|---|---|---|---|---|",
    ]
    last = max(curves["bf16"][SEEDS[0]])
    for name, runs in curves.items():
        losses = [curve[last] for curve in runs.values()]
        above = [excess(curves, name, seed, last) for seed in runs]
        cells = [
            name,
            ", ".join(f"{loss:.4f}" for loss in losses),
            ", ".join(f"{value:+.2f}%" for value in above),
            f"{mean(above):+.2f}%",
            f"{(max(losses) - min(losses)) / mean(losses):.2%}" if len(losses) > 1 else "one seed",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(curves: dict[str, dict[int, Curve]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for index, (name, runs) in enumerate(curves.items()):
        steps, color = list(curves["bf16"][SEEDS[0]]), f"C{index}"
        absolute.plot(steps, [mean(run[step] for run in runs.values()) for step in steps], color, label=name)
        if name != CONTROL:
            above = [[excess(curves, name, seed, step) for seed in runs] for step in steps]
            relative.plot(steps, list(map(mean, above)), color)
            relative.fill_between(
                steps, list(map(min, above)), list(map(max, above)), color=color, alpha=0.15
            )
    absolute.set(xlabel="step", ylabel="held-out loss, nats a byte")
    relative.set(xlabel="step", ylabel="% above bf16 (band: the two seeds)")
    absolute.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default=Path(__file__).parents[1] / "recipes/comparison.toml")
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {args.jobs}")

    runs = [(name, seed) for name in RECIPES for seed in SEEDS] + [(CONTROL, SEEDS[0])]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda run: train(args, *run), runs))
    curves: dict[str, dict[int, Curve]] = {}
    for (name, seed), curve in zip(runs, results, strict=True):
        if curve is not None:
            curves.setdefault(name, {})[seed] = curve
    if len(curves.get("bf16", ())) == len(SEEDS):
        print(table(curves))
        plot(curves, args.out / "recipes.png")
    return 1 if None in results else 0


if __name__ == "__main__":
    sys.exit(main())
