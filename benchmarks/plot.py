"""Draws figures, with the whole jobs first. For those of reading: python -m benchmarks.plot read.json PLOT.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

OURS, PEER, INK, FAINT = "#1f6feb", "#a8b0ba", "#1f2328", "#59636e"
TITLES = {
    "augment": "JPEGs, through a full training recipe",
    "views": "Ten augmented views of each JPEG",
    "own-images": "An unchanged ImageFolder",
    "chat, made ready": "Packing chat examples, before training",
    "jpeg": "JPEGs, through RandomResizedCrop(224)",
    "tokens": "Rows of 1,024 tokens",
    "records": "Records with a list and a string",
    "arrays": "Arrays of 3 x 224 x 224 bytes",
}
LABELS = {"torch": "DataLoader", "whole packing": "pyloader", "Loader": "pyloader.Loader"}
YARDSTICKS = ("the limit", "whole decoding")


def in_words(rate: float) -> str:
    rate = float(f"{rate:.3g}")
    return f"{rate / 1e6:.3g} M" if rate >= 1e6 else f"{rate / 1e3:.3g} k" if rate >= 1e3 else f"{rate:.0f}"


def draw(figures: dict[str, dict[str, float]], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in TITLES if name in figures]
    heights = [0.5 + 0.24 * max(len(figures[name]) for name in names[n : n + 2]) for n in range(0, len(names), 2)]
    figure = Figure((10, 0.3 + sum(heights)), 110, layout="constrained", facecolor="white")
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for number, name in enumerate(names):
        axes = figure.add_subplot(grid[number])
        found = sorted(figures[name].items(), key=lambda pair: pair[1])
        rates = {LABELS.get(who, who): rate for who, rate in found if not who.startswith(YARDSTICKS)}
        colours = [OURS if who.startswith("pyloader") else PEER for who in rates]
        bars = axes.barh(list(rates), list(rates.values()), 0.7, color=colours)
        axes.bar_label(bars, list(map(in_words, rates.values())), padding=3, color=INK, fontsize=9)
        axes.set_title(TITLES[name], loc="left", color=INK, fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.18 * max(rates.values())))
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(PEER)
    title = f"Samples a second, on {machine.partition(',')[0]}. Each panel has its own scale."
    figure.suptitle(title, x=0.01, ha="left", color=FAINT, fontsize=10)
    figure.savefig(path)


def draw_reading(results: dict[str, Any], path: Path) -> None:
    figures = {
        workload: {name: one["rate"] for name, one in found["contenders"].items()}
        for workload, found in results["workloads"].items()
    }
    draw(figures, results["machine"], path)


if __name__ == "__main__":
    draw_reading(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
