"""Draws the headline workloads, with a bar for each contender."""

from __future__ import annotations

from pathlib import Path

from benchmarks.targets import HEADLINES, LABELS, Figures, Speed, rounded

OURS, PEER, INK, FAINT = "#1f6feb", "#a8b0ba", "#1f2328", "#59636e"


def _shares(speed: Speed, figures: Figures) -> dict[str, float]:
    """Each contender's speed as a share of pyloader's, with the slowest first."""
    shares = {"pyloader": 1.0}
    for against in speed.comparisons:
        ratios = speed.ratios(figures, against)
        shares |= {LABELS.get(name, name).replace("`", ""): 1 / ratio for name, ratio in ratios.items()}
    return dict(sorted(shares.items(), key=lambda pair: pair[1]))


def draw(figures: Figures, machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    speeds = sorted(HEADLINES, key=lambda speed: -len(_shares(speed, figures)))  # So that neighbours are equally high.
    panels = [_shares(speed, figures) for speed in speeds]
    lines = [max(map(len, panels[n : n + 2])) for n in range(0, len(panels), 2)]
    heights = [0.5 + 0.24 * count for count in lines]
    figure = Figure((10, 0.3 + sum(heights)), 110, layout="constrained", facecolor="white")
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for number, (speed, shares) in enumerate(zip(speeds, panels, strict=True)):
        axes = figure.add_subplot(grid[number])
        colours = [OURS if who == "pyloader" else PEER for who in shares]
        bars = axes.barh(list(shares), list(shares.values()), 0.7, color=colours)
        labels = [f"{rounded(100 * share, 2 + (share >= 1))}%" for share in shares.values()]
        axes.bar_label(bars, labels, padding=3, color=INK, fontsize=9)
        axes.set_title(speed.headline, loc="left", color=INK, fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.18 * max(shares.values())))
        axes.set_ylim(len(shares) - lines[number // 2] - 0.5, len(shares) - 0.5)
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(PEER)
    title = f"Speed as a share of pyloader's, on {machine.partition(',')[0]}. Longer is faster."
    figure.suptitle(title, x=0.01, ha="left", color=FAINT, fontsize=10)
    figure.savefig(path)
