"""Draw the chart of the layer's speed from the results of `moe-gg bench --recipe bf16 fp8 --json PATH`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"bf16": "#2a6fb0", "fp8": "#e08a1e"}
WIDTH = 0.36


def read_ratios(paths: list[Path]) -> tuple[str, dict[str, dict[str, float]]]:
    """The device, and the kernels' ratios by shape and recipe. A later file overrides an earlier one."""
    devices = set()
    ratios: dict[str, dict[str, float]] = {}
    for path in paths:
        try:
            report = json.loads(path.read_bytes())
            devices.add(report["device"])
            for row in report["results"]:
                recipe = row["contender"].removesuffix(" triton")
                if recipe in COLOURS and (row["routing"], row["accumulate"]) == ("even", 1):
                    if "failed" in row:
                        raise ValueError(f"{recipe} failed on {row['shape']}: {row['failed']}")
                    if row["ratio"]:
                        ratios.setdefault(row["shape"], {})[recipe] = row["ratio"]
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by moe-gg bench --json: {error!r}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    if len(devices) > 1:
        raise ValueError(f"the files come from different devices: {', '.join(sorted(devices))}")
    if not ratios:
        raise ValueError("no bf16 or fp8 result on Triton has a baseline, even routing and one micro-batch")
    return devices.pop(), ratios


def draw(device: str, ratios: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    legend: list[Any] = []
    for offset, (recipe, colour) in zip((-WIDTH / 2, WIDTH / 2), COLOURS.items(), strict=True):
        if bars := {i + offset: row[recipe] for i, row in enumerate(ratios.values()) if recipe in row}:
            drawn = axes.bar(list(bars), list(bars.values()), WIDTH, color=colour, label=f"moe_gg, {recipe}")
            axes.bar_label(drawn, fmt="%.2f", label_type="center", color="white", weight="bold")
            legend.append(drawn)
    legend.append(axes.axhline(1, color="0.3", linestyle="--", zorder=0, label="baseline"))
    axes.set_xticks(range(len(ratios)), list(ratios), parse_math=False)
    axes.set_ylabel("Speed over the baseline")
    axes.set_title(f"One MoE layer, forward plus backward, on {device}", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/images/speed.svg")
    args = parser.parse_args()
    # Text stays text, which keeps the file small; with no date and fixed ids, equal results give equal files.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    try:
        draw(*read_ratios(args.results)).savefig(args.out, metadata={"Date": None})
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
