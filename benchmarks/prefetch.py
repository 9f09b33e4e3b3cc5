"""What `prefetch` hides, and what it costs the training thread. On the CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import pyloader
from benchmarks.harness import print_machine, print_table

BATCH = {f"field{number}": torch.zeros(64, 128) for number in range(8)}


def source(count: int, seconds: float) -> Iterator[Any]:
    for _ in range(count):
        if seconds:
            time.sleep(seconds)
        yield BATCH


def milliseconds_a_batch(batches: Iterable[Any]) -> float:
    start = time.perf_counter()
    count = sum(1 for _ in batches if not time.sleep(0.005))
    return (time.perf_counter() - start) / count * 1e3


def microseconds_for_a_ready_batch() -> list[float]:
    """Includes waking the thread, and freeing the batch before."""
    loop, times = iter(pyloader.prefetch(source(2001, 0), "cpu")), []
    batch = next(loop)
    for _ in range(2000):
        time.sleep(0.001)
        start = time.perf_counter()
        batch = next(loop)
        times.append((time.perf_counter() - start) * 1e6)
    del batch
    return times


def main() -> None:
    print_machine()
    ready = microseconds_for_a_ready_batch()
    rows = [
        ["5 ms source and 5 ms step, plain loop", f"{milliseconds_a_batch(source(400, 0.005)):.2f} ms a batch"],
        [
            "The same through prefetch",
            f"{milliseconds_a_batch(pyloader.prefetch(source(400, 0.005), 'cpu')):.2f} ms a batch",
        ],
        ["Taking a ready batch of 8 tensors, median", f"{statistics.median(ready):.1f} µs"],
        ["The same, 90th percentile", f"{statistics.quantiles(ready, n=10)[-1]:.1f} µs"],
    ]
    print_table(["case", "time"], rows)


if __name__ == "__main__":
    main()
