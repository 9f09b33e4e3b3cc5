"""What the benchmarks share: a process for each measurement, a record of the figures, and tables."""

from __future__ import annotations

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scripts import s3_server
from scripts.markdown_table import table

CORES = len(os.sched_getaffinity(0))
DATA = Path(os.environ.get("PYLOADER_BENCH_DIR") or Path(tempfile.gettempdir(), "pyloader-bench"))
FIGURES = Path("build/bench/figures.json")

ENOUGH_SECONDS = 20  # A contender that has been measured for so long takes no further turn.

_MARK = "result: "


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a module's function in a new process. Arguments and result travel as JSON."""
    module = sys.modules[function.__module__].__spec__.name
    code = (
        f"import json, sys, {module} as module\n"
        f"result = module.{function.__name__}(*json.loads(sys.argv[1]))\n"
        f"print('\\n{_MARK}' + json.dumps(result))"
    )
    # Peers must not look for updates or credentials.
    offline = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-c", code, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **offline})
    if done.returncode:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0])


def record(workload: str, figures: dict[str, float]) -> None:
    """Keeps each contender's figure, for the targets and the plot."""
    FIGURES.parent.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    FIGURES.write_text(json.dumps(earlier | {workload: figures}, indent=1) + "\n")


def in_turns(function: Callable[..., Any], arguments: dict[str, Sequence[Any]], rounds: int) -> dict[str, Any]:
    """Each contender's median, or list of medians, over rounds in which they take turns."""
    runs: dict[str, list[Any]] = {name: [] for name in arguments}
    seconds = dict.fromkeys(arguments, 0.0)
    for _ in range(rounds):
        for name in [name for name in arguments if seconds[name] < ENOUGH_SECONDS]:
            start = time.perf_counter()
            runs[name].append(isolated(function, *arguments[name]))
            seconds[name] += time.perf_counter() - start
    return {name: np.median(own, axis=0).tolist() for name, own in runs.items()}


def side_by_side(
    workload: str, function: Callable[..., float], names: list[str], rounds: int, *arguments: Any
) -> list[str]:
    """Each contender's rate, with its ratio to the first's."""
    record(workload, rates := in_turns(function, {name: (name, *arguments) for name in names}, rounds))
    return [f"{rate:,.0f} ({rate / rates[names[0]]:.2f}x)" for rate in rates.values()]


def warm(folder: Path) -> None:
    """Brings its files into the page cache, which some machines empty of what has lain idle for a minute."""
    buffer = bytearray(8 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def stored_once(folder: Path, store: Callable[[Path], None]) -> None:
    """Has `store` fill the folder unless an earlier run has, and warms it."""
    if not folder.exists():
        (draft := folder.with_suffix(".draft")).mkdir(parents=True, exist_ok=True)
        store(draft)
        draft.rename(folder)
    warm(folder)


def s3_program() -> str:
    if (program := s3_server.find_or_install()) is None:
        raise SystemExit("This needs SeaweedFS, or micromamba, mamba or conda to install it")
    return program


def print_machine(*packages: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages))
    print(machine := f"{CORES} cores of {model}, Python {sys.version.split()[0]}, {versions}", flush=True)
    return machine


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{table(header, rows, aligned=True)}", flush=True)
