"""Speed with other numbers of threads and cores."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any

import pyloader
from benchmarks.contenders import read_pyloader
from benchmarks.harness import isolated, print_machine, print_table, warm
from benchmarks.read import stored
from benchmarks.workloads import WORKLOADS


def rates(workload: str, folder: str, options: dict[str, Any]) -> list[float]:
    """Samples/s in the first epoch, and in later ones."""
    list(pyloader.prefetch([], "cpu"))  # Loads the native modules.
    warm(Path(folder))
    loader, seconds = read_pyloader(workload, Path(folder), **options), []
    while len(seconds) < 4 or sum(seconds[1:]) < 1:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds.append(time.perf_counter() - start)
    return [len(loader.dataset) / seconds[0], len(loader.dataset) / statistics.median(seconds[1:])]


def hand_over_seconds(workload: str, folder: str) -> float:
    """What a ready batch costs the consumer's thread, whatever the number of cores."""
    warm(Path(folder))
    depth = 16 if workload in ("arrays", "jpeg") else 256
    loader, seconds, count = read_pyloader(workload, Path(folder), depth=depth), [], depth // 2 - 1
    for _ in range(3 if workload == "jpeg" else 20):
        next(loop := iter(loader))
        time.sleep(0.6 if workload == "jpeg" else 0.1)
        start = time.perf_counter()
        for _ in itertools.islice(loop, count):
            pass
        seconds.append((time.perf_counter() - start) / count)
    return statistics.median(seconds)


def on_cores(cores: int, workload: str, folder: str, threads: int) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return rates(workload, folder, {"num_threads": threads})[1]


def main() -> None:
    print_machine()
    cores, rows = len(os.sched_getaffinity(0)), []
    cases = [(2**power, 2**power) for power in range(cores.bit_length())] + [(cores, 4 * cores), (cores, 16 * cores)]
    for name, workload in WORKLOADS.items():
        folder = str(stored("pyloader", name))
        found = [isolated(on_cores, used, name, folder, count) for used, count in cases]
        rows.append(
            [name, *(f"{n:,.0f}" for n in (*found, workload.batch_size / isolated(hand_over_seconds, name, folder)))]
        )
    print_table(["samples/s", *(f"{count} on {used}" for used, count in cases), "the consumer's ceiling"], rows)


if __name__ == "__main__":
    main()
