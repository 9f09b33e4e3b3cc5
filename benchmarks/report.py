"""Measures every workload in one run, and writes the figures into the manual, the README and the plot."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import FIGURES, print_machine
from benchmarks.plot import draw
from benchmarks.targets import headline_table, tables

COMMANDS = [
    "cold",
    "text",
    "recordings",
    "episodes",
    "parts series patches buckets",
    "augment augment views",
    "own_code own-images own-small own-large",
    "in_place photos tokens",
    "sequences",
    "views tokens",
    "read",
]


def measure() -> list[str]:
    """Gives the commands that failed. Those that follow one still run, since all take an hour."""
    FIGURES.unlink(missing_ok=True)
    failed = []
    for module, *arguments in map(str.split, COMMANDS):
        start = time.perf_counter()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments]).returncode:
            failed.append(module)
        print(f"\n./run bench {module} took {time.perf_counter() - start:.0f} s", flush=True)
    return failed


def fill(page: Path, text: str) -> None:
    """Replaces what stands between the page's two comments."""
    before, _, after = re.split("<!-- /?figures -->", page.read_text())
    page.write_text(f"{before}<!-- figures -->\n\n{text}\n\n<!-- /figures -->{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recorded", action="store_true", help=f"run nothing, and take the figures in {FIGURES}")
    if not parser.parse_args().recorded and (failed := measure()):
        raise SystemExit(f"Run these again with ./run bench, and then pass --recorded: {', '.join(failed)}")
    figures = json.loads(FIGURES.read_text())
    machine = print_machine("torchvision", "pyarrow", "datasets", "litdata", "mosaicml-streaming", "spdl", "torchcodec")
    fill(Path("docs/performance.md"), f"Measured on {machine}.\n\n{tables(figures)}")
    fill(Path("README.md"), headline_table(figures))
    draw(figures, machine, Path("docs/speed.png"))


if __name__ == "__main__":
    main()
