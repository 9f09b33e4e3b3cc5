"""Speed away from the easy case: more data, a cold page cache, other thread counts, and a busy training thread."""

from __future__ import annotations

import argparse
import itertools
import os
import resource
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pyloader
from benchmarks.contenders import read_pyloader
from benchmarks.harness import DATA, isolated, print_machine, print_table
from benchmarks.read import stored
from benchmarks.workloads import WORKLOADS


def rates(workload: str, folder: str, options: dict[str, Any]) -> list[float]:
    """Samples/s in the first epoch, and in later ones."""
    list(pyloader.prefetch([], "cpu"))  # Loads the native modules.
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


def plain_read(folder: Path) -> float:
    """The seconds that reading the files from end to end takes."""
    buffer, start = bytearray(8 << 20), time.perf_counter()
    for path in folder.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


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
        runs.append((size / ours, size / plain_read(Path(folder))))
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
    loader, seconds = read_pyloader(workload, Path(folder), depth=16), []
    for _ in range(20 if workload in ("tokens", "records") else 3):
        next(loop := iter(loader))
        time.sleep(0.6 if workload == "jpeg" else 0.1)
        start = time.perf_counter()
        for _ in itertools.islice(loop, 7):
            pass
        seconds.append((time.perf_counter() - start) / 7)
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


def beside_python(workload: str, folder: str, step_seconds: float) -> list[float]:
    """A step's time alone and with the loader, its wait, and the CPU that a full queue uses in a second."""

    def step(count: int) -> None:
        for _ in range(count):
            pass

    def timed(count: int) -> float:
        start = time.perf_counter()
        step(count)
        return time.perf_counter() - start

    count = int(10**6 * step_seconds / min(timed(10**6) for _ in range(5)))
    loader = read_pyloader(workload, pyloader.Dataset(folder, memory_bytes=1))
    batches, alone, beside = itertools.chain.from_iterable(itertools.repeat(loader)), [], []
    next(batches)
    before, steps = loader.stats()["wait_seconds"], max(2, int(0.1 / step_seconds))
    for _ in range(10):  # In turns, so that both meet the same noise.
        time.sleep(0.05)
        alone.append(statistics.mean(timed(count) for _ in range(steps)))
        start = time.perf_counter()
        for _ in itertools.islice(batches, steps):
            step(count)
        beside.append((time.perf_counter() - start) / steps)
    waited = (loader.stats()["wait_seconds"] - before) / (10 * steps)
    time.sleep(1)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    time.sleep(1)
    return [
        statistics.median(alone),
        statistics.median(beside),
        waited,
        sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) - sum(usage[:2]),
    ]


def busy() -> None:
    with pyloader.Writer(DATA / "zstd", mode="overwrite", compression="zstd", chunk_bytes="2MB") as writer:
        writer.write_batch({"tokens": np.stack(list(WORKLOADS["tokens"].samples(100_000)))})
    cases = [(name, name, stored("pyloader", name), 0.1 if name == "jpeg" else 0.005) for name in WORKLOADS]
    rows = []
    for label, name, folder, seconds in [*cases, ("tokens, zstd", "tokens", DATA / "zstd", 0.005)]:
        rows.append([label, *(f"{n * 1000:.2f}" for n in isolated(beside_python, name, str(folder), seconds))])
    print_table(["ms", "a step alone", "with the loader", "of that, waiting", "CPU in an idle second"], rows)


def main() -> None:
    parts = {"sizes": sizes, "threads": threads, "busy": busy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print_machine()
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
