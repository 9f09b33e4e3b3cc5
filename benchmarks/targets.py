"""Runs every workload that has a target, in one go. Then it says which targets were met, and draws the plot."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys

from benchmarks.harness import FIGURES, print_machine, print_table
from benchmarks.plot import draw
from benchmarks.read import PEERS

COMMANDS = [
    "augment",
    "own_code own-images own-small own-large",
    "sequences",
    "views tokens",
    "in_place photos tokens",
    "read",
    "text",
    "parts series patches buckets",
    "recordings",
]
# A workload, our contender, those of which it is held against the best, and by what factor.
TARGETS = [
    ("augment", "pyloader", ["DataLoader", "DALI"], 5),
    ("views", "pyloader", ["DataLoader"], 8),
    ("own-images", "pyloader.DataLoader", ["torch"], 1.1),
    ("own-small", "pyloader.DataLoader", ["torch"], 1),
    ("own-large", "pyloader.DataLoader", ["torch"], 4),
    ("chat, share of real tokens", "whole packing", ["all"], 0.99),
    ("chat, share of real tokens", "a budget", ["all"], 0.97),
    ("chat, share of real tokens", "budget used", ["all"], 0.93),
    ("chat, made ready", "whole packing", ["TRL"], 20),
    ("chat", "whole packing", ["tokens"], 0.25),
    *(
        ("views of data", view, ["the dataset"], 0.8)
        for view in ("a 90% split", "weighted, by row", "weighted, by label")
    ),
    *(
        (workload, ours, rivals, factor)
        for workload, ours, peers in [
            ("photos in place", "a folder", ["DataLoader"]),
            ("photos in place", "tars", ["webdataset"]),
            ("tokens in place", ".npy", ["DataLoader"]),
            ("token files", "Megatron's files", ["DataLoader"]),
        ]
        for rivals, factor in ((["converted"], 0.9), (peers, 3))
    ),
    ("tokens", "pyloader", ["the limit"], 0.8),
    ("tokens", "pyloader", PEERS, 3.5),
    ("records", "pyloader", ["Arrow take"], 8),
    ("arrays", "pyloader", ["the limit"], 0.95),
    ("jpeg", "pyloader", PEERS, 3),
    ("text", "pyloader", ["bare"], 0.85),
    ("text", "pyloader", ["datasets", "datasets, with workers"], 1.25),
    ("series", "pyloader", ["DataLoader"], 20),
    ("patches", "pyloader", ["DataLoader", "a map for each sample"], 4),
    ("buckets", "pyloader", ["DataLoader"], 3),
    ("video", "pyloader", ["DataLoader"], 1.7),
    ("video", "pyloader", ["the limit"], 0.8),
    ("audio", "pyloader", ["DataLoader"], 1.4),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recorded", action="store_true", help=f"run nothing, and take the figures in {FIGURES}")
    if not parser.parse_args().recorded:
        FIGURES.unlink(missing_ok=True)
        for module, *arguments in map(str.split, COMMANDS):
            subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)
    figures, rows = json.loads(FIGURES.read_text()), []
    for workload, ours, rivals, factor in TARGETS:
        found = figures[workload]
        best = max((name for name in rivals if name in found), key=found.__getitem__)
        ratio = found[ours] / found[best]
        rows.append([workload, ours, best, f"{ratio:.3g}x", f"{factor}x", "met" if ratio >= factor else "MISSED"])
    draw(figures, print_machine(), FIGURES.with_name("speed.png"))
    print_table(["workload", "ours", "against", "ratio", "target", ""], rows)


if __name__ == "__main__":
    main()
