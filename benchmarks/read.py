"""Shuffled, batched samples/s on the CPU, with a warm page cache."""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmarks.checks import check_epoch
from benchmarks.contenders import OURS, ROW_PEERS, Contender
from benchmarks.harness import CORES, DATA, isolated, print_machine, print_table, record, warm
from benchmarks.jpeg_peers import JPEG_PEERS
from benchmarks.library_peers import LIBRARY_PEERS
from benchmarks.workloads import WORKLOADS

LIMIT_EPOCHS, RUNS = 20, 3
# Each one's package.
PEERS = {
    "DataLoader": "torchvision",
    "litdata": "litdata",
    "Streaming": "mosaicml-streaming",
    "datasets": "datasets",
    "Arrow take": "pyarrow",
    "SPDL": "spdl",
    "DALI": "nvidia-dali-cuda130",
}


def contenders(workload: str) -> dict[str, Contender]:
    """Arrow decodes no images, and DALI has no strings."""
    found = {"pyloader": OURS, **LIBRARY_PEERS, **(JPEG_PEERS if workload == "jpeg" else ROW_PEERS)}
    return {name: one for name, one in found.items() if (name, workload) != ("DALI", "records")}


def stored(name: str, workload: str) -> Path:
    folder = DATA / f"{workload}-{contenders(workload)[name].store.__name__.removeprefix('store_')}"
    done = folder.with_suffix(".done")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        isolated(store, name, workload, str(folder))
        os.sync()  # Writeback would compete with the measurement.
        done.touch()
    return folder


def store(name: str, workload: str, folder: str) -> None:
    contenders(workload)[name].store(workload, Path(folder))


def best_setting(name: str, workload: str, folder: str) -> dict[str, Any]:
    """By a second of each, from its third batch on."""

    def rate(setting: dict[str, Any]) -> float:
        batches = itertools.chain.from_iterable(itertools.repeat(contender.read(workload, Path(folder), **setting)))
        list(itertools.islice(batches, 3))
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 1:
            next(batches)
            count += 1
        return count / elapsed

    warm(Path(folder))
    contender = contenders(workload)[name]
    return max(contender.settings(workload), key=rate)


def time_epochs(name: str, workload: str, folder: str, setting: dict[str, Any], check: bool) -> list[float]:
    """The first epoch, then at least three and at least a second's worth. One more is checked, and not timed."""
    warm(Path(folder))
    loader, seconds = contenders(workload)[name].read(workload, Path(folder), **setting), []
    while len(seconds) < 4 or sum(seconds[1:]) < 1:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds.append(time.perf_counter() - start)
    if check:
        check_epoch(workload, loader)
    return seconds


@functools.cache
def yardstick_program(workload: str) -> Path:
    program = DATA / ("jpeg_limit" if workload == "jpeg" else "limit")
    source, libraries = Path(__file__).with_name(f"{program.name}.cpp"), ["-ljpeg"] * (workload == "jpeg")
    flags = ["-std=c++20", "-O3", "-pthread", f"-I{source.parent.parent / 'csrc'}"]
    subprocess.run(["c++", *flags, source, *libraries, "-o", program], check=True)
    return program


def time_yardstick(name: str, workload: str, rows: Path) -> list[float]:
    program = yardstick_program(workload)
    warm(rows)
    numbers: tuple[int, ...] = CORES, 4
    if workload != "jpeg":
        rows /= "rows.bin"
        row_bytes, tuned = rows.stat().st_size // WORKLOADS[workload].size, int(name != "the limit")
        numbers = row_bytes, WORKLOADS[workload].batch_size, CORES, LIMIT_EPOCHS, tuned
    return list(map(float, subprocess.check_output([program, rows, *map(str, numbers)]).split()))


def run(workload: str, names: list[str]) -> dict[str, Any]:
    """A contender whose epoch is short runs several times, in turn with the others, and its middle run counts."""
    folders = {name: str(stored(name, workload)) for name in names if name in contenders(workload)}
    settings = {
        name: isolated(best_setting, name, workload, folder) if name != "pyloader" else {}
        for name, folder in folders.items()
    }
    yardsticks = {"jpeg": ["whole decoding"], "records": []}.get(workload, ["the limit, tuned", "the limit"])
    rows = stored("DataLoader", workload)
    runs: dict[str, list[list[float]]] = collections.defaultdict(list)
    for round_ in range(RUNS):
        for name in yardsticks:
            runs[name].append(time_yardstick(name, workload, rows))
        for name, folder in folders.items():
            if not round_ or name == "pyloader" or steady(runs[name][0]) < 0.5:
                runs[name].append(isolated(time_epochs, name, workload, folder, settings[name], not round_))

    def result(name: str) -> dict[str, Any]:
        size, ordered = WORKLOADS[workload].size, sorted(runs[name], key=steady)
        middle = ordered[len(ordered) // 2]
        return {
            "rate": round(size / steady(middle)),
            "first": round(size / middle[0]),
            "setting": settings.get(name, {}),
        }

    return {
        "yardstick": {name: result(name) for name in yardsticks},
        "contenders": {name: result(name) for name in folders},
    }


def steady(seconds: list[float]) -> float:
    return statistics.median(seconds[1:])


def report(workload: str, found: dict[str, Any]) -> None:
    everyone = found["yardstick"] | dict(sorted(found["contenders"].items(), key=lambda pair: -pair[1]["rate"]))
    ours = everyone["pyloader"]["rate"]
    rows = [
        [
            name,
            f"{one['rate']:,}",
            f"{one['first']:,}",
            f"{ours / one['rate']:.2f}x",
            ", ".join(f"{k}={v}" for k, v in one["setting"].items()),
        ]
        for name, one in everyone.items()
    ]
    print_table([workload, "samples/s", "first epoch", "pyloader is", "best setting"], rows)
    record(workload, {name: one["rate"] for name, one in everyone.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    print_machine(*(PEERS[peer] for peer in options.peers))
    for workload in options.workloads:
        report(workload, run(workload, ["pyloader", *options.peers]))


if __name__ == "__main__":
    main()
