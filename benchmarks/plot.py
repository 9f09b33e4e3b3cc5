"""Draws the results of the reading benchmark: python -m benchmarks.plot RESULTS.json PLOT.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

OURS, PEER, INK, FAINT = "#1f6feb", "#a8b0ba", "#1f2328", "#59636e"
TITLES = {
    "tokens": "Rows of 1,024 tokens",
    "records": "Records with a list and a string",
    "arrays": "Arrays of 3 x 224 x 224 bytes",
    "jpeg": "JPEGs, through RandomResizedCrop(224)",
}


def in_words(rate: float) -> str:
    return f"{rate / 1e6:.2f} M" if rate >= 1e6 else f"{rate / 1e3:.3g} k" if rate >= 1e3 else f"{rate:.0f}"


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = results["workloads"]
    figure = Figure((10, 0.6 + 2.6 * -(-len(workloads) // 2)), 110, layout="constrained", facecolor="white")
    for number, (name, found) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(-(-len(workloads) // 2), 2, number)
        rates = dict(sorted(((who, one["rate"]) for who, one in found["contenders"].items()), key=lambda p: p[1]))
        bars = axes.barh(
            list(rates), list(rates.values()), 0.7, color=[OURS if w == "pyloader" else PEER for w in rates]
        )
        axes.bar_label(bars, list(map(in_words, rates.values())), padding=3, color=INK, fontsize=9)
        axes.set_title(TITLES[name], loc="left", color=INK, fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.18 * max(rates.values())))
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(PEER)
    title = f"Shuffled samples a second, on {results['machine'].partition(',')[0]}. Each panel has its own scale."
    figure.suptitle(title, x=0.01, ha="left", color=FAINT, fontsize=10)
    figure.savefig(path)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
