"""What `prefetch` hides, and what it costs the training thread. On the CPU."""

from __future__ import annotations

import collections
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

import pyloader
from benchmarks.harness import print_machine, print_table

BATCH = {f"field{number}": torch.zeros(64, 128) for number in range(8)}
SMALL_ITEMS: dict[str, Callable[[int], Any]] = {
    "an int": int,
    "a tensor of 16": lambda _: torch.zeros(16),
    "a dict of both": lambda i: {"x": torch.zeros(16), "y": i},
    "a numpy array and an int": lambda i: (np.zeros(16, np.float32), i),
}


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


class Stream(IterableDataset[Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return map(self._make, range(40_000))


def speed_beside_dataloader(stream: Stream) -> float:
    def seconds(batches: Iterable[Any]) -> float:
        start = time.perf_counter()
        collections.deque(batches, maxlen=1)
        return time.perf_counter() - start

    return statistics.median(
        seconds(DataLoader(stream, 8)) / seconds(pyloader.prefetch(stream, "cpu", batch_size=8)) for _ in range(9)
    )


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
    for name, make in SMALL_ITEMS.items():
        rows.append([f"Groups of 8 of {name}", f"{speed_beside_dataloader(Stream(make)):.2f}x DataLoader's speed"])
    print_table(["case", "result"], rows)


if __name__ == "__main__":
    main()
