"""Shuffled, batched samples/s on the CPU, with a warm page cache."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.harness import CORES, DATA, isolated, print_machine, print_table
from benchmarks.jpeg_peers import JPEG_PEERS
from benchmarks.workloads import WORKLOADS

LIMIT_EPOCHS = 20
# Each one's package.
PEERS = {"DataLoader": "torchvision", "litdata": "litdata", "SPDL": "spdl", "DALI": "nvidia-dali-cuda130"}


def contenders(workload: str) -> dict[str, Contender]:
    return {"pyloader": CONTENDERS["pyloader"], **JPEG_PEERS} if workload == "jpeg" else CONTENDERS


def stored(name: str, workload: str) -> Path:
    folder = DATA / f"{workload}-{name}"
    done = folder.with_suffix(".done")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        isolated(store, name, workload, str(folder))
        os.sync()  # Writeback would compete with the measurement.
        done.touch()
    for path in folder.rglob("*"):
        if path.is_file():
            path.read_bytes()
    return folder


def store(name: str, workload: str, folder: str) -> None:
    contenders(workload)[name].store(workload, Path(folder))


def time_epochs(name: str, workload: str, folder: str, setting: dict[str, Any]) -> list[float]:
    """The first epoch, then at least three and at least a second's worth. One more is checked, and not timed."""
    loader, seconds = contenders(workload)[name].read(workload, Path(folder), **setting), []
    while len(seconds) < 4 or sum(seconds[1:]) < 1:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds.append(time.perf_counter() - start)
    ids = np.concatenate([np.array(np.asarray(WORKLOADS[workload].ids(batch))) for batch in loader])
    if not np.array_equal(np.sort(ids), np.arange(WORKLOADS[workload].size)) or np.all(np.diff(ids) > 0):
        raise AssertionError(f"{name} did not deliver each sample once, shuffled")
    return seconds


def time_limit(workload: str) -> list[float]:
    program, rows = DATA / "limit", stored("DataLoader", workload)
    numbers: tuple[int, ...]
    if workload == "jpeg":
        source, numbers = [Path(__file__).with_name("jpeg_limit.cpp"), "-ljpeg"], (CORES, 4)
    else:
        source, rows = [Path(__file__).with_name("limit.cpp")], rows / "rows.bin"
        numbers = rows.stat().st_size // WORKLOADS[workload].size, WORKLOADS[workload].batch_size, CORES, LIMIT_EPOCHS
    subprocess.run(["c++", "-std=c++20", "-O3", "-pthread", *source, "-o", program], check=True)
    runs = [subprocess.check_output([program, rows, *map(str, numbers)]).split() for _ in range(3)]
    return min((list(map(float, run)) for run in runs), key=steady)  # A limit is the best that was seen.


def steady(seconds: list[float]) -> float:
    return statistics.median(seconds[1:])


def run(workload: str, names: list[str]) -> None:
    results = (
        {}
        if workload == "records"
        else {"whole decoding" if workload == "jpeg" else "the limit": ({}, time_limit(workload))}
    )
    for name in filter(contenders(workload).__contains__, names):
        folder = str(stored(name, workload))
        tried = [
            (one, isolated(time_epochs, name, workload, folder, one))
            for one in contenders(workload)[name].settings(workload)
        ]
        results[name] = min(tried, key=lambda result: steady(result[1]))
    size, ours = WORKLOADS[workload].size, steady(results["pyloader"][1])
    rows = [
        [
            name,
            f"{size / steady(seconds):,.0f}",
            f"{size / seconds[0]:,.0f}",
            f"{steady(seconds) / ours:.2f}x",
            ", ".join(f"{key}={value}" for key, value in setting.items()),
        ]
        for name, (setting, seconds) in results.items()
    ]
    print_table([workload, "samples/s", "first epoch", "pyloader is", "best setting"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    print_machine(*(PEERS[peer] for peer in options.peers))
    for workload in options.workloads:
        run(workload, ["pyloader", *options.peers])


if __name__ == "__main__":
    main()
