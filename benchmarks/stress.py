"""Speed away from the easy case: more data, a cold page cache, and other thread counts."""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import pyloader
from benchmarks.contenders import read_pyloader
from benchmarks.harness import DATA, isolated, print_machine, print_table, warm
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


def evict(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_rates(workload: str, folder: str) -> list[float]:
    """Of a first epoch, and of a plain read."""
    list(pyloader.prefetch([], "cpu"))
    size, runs = len(pyloader.Dataset(folder)), []
    for _ in range(3):
        evict(Path(folder))
        start = time.perf_counter()
        for _ in read_pyloader(workload, Path(folder)):
            pass
        ours = time.perf_counter() - start
        evict(Path(folder))
        start = time.perf_counter()
        warm(Path(folder))
        runs.append((size / ours, size / (time.perf_counter() - start)))
    return list(map(statistics.median, zip(*runs, strict=True)))


def sizes() -> None:
    rows = []
    for name in ("tokens", "records"):
        usual, large = stored("pyloader", name), DATA / "large"
        with pyloader.Writer(large, mode="overwrite") as writer:
            for sample in itertools.chain.from_iterable(
                pyloader.Loader(usual, 10_000, device="cpu") for _ in range(10)
            ):
                writer.write_batch({"tokens": sample} if isinstance(sample, torch.Tensor) else sample)
        for multiple, folder in ((1, usual), (10, large)):
            size, (first, steady) = multiple * WORKLOADS[name].size, isolated(rates, name, str(folder), {})
            cold, plain = isolated(cold_rates, name, str(folder))
            rows.append([name, *(f"{n:,.0f}" for n in (size, steady, first, cold, plain))])
        shutil.rmtree(large)
    print_table(["samples/s", "rows", "steady", "first epoch", "first, cold", "the files in order, cold"], rows)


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


def threads() -> None:
    cores, rows = len(os.sched_getaffinity(0)), []
    cases = [(2**power, 2**power) for power in range(cores.bit_length())] + [(cores, 4 * cores), (cores, 16 * cores)]
    for name, workload in WORKLOADS.items():
        folder = str(stored("pyloader", name))
        found = [isolated(on_cores, used, name, folder, count) for used, count in cases]
        rows.append(
            [name, *(f"{n:,.0f}" for n in (*found, workload.batch_size / isolated(hand_over_seconds, name, folder)))]
        )
    print_table(["samples/s", *(f"{count} on {used}" for used, count in cases), "the consumer's ceiling"], rows)


def main() -> None:
    parts = {"sizes": sizes, "threads": threads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print_machine()
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
