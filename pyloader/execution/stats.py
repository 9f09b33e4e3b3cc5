"""Where a loader's time went."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from pyloader.execution.jobs.job import Slowest

# A loop that waits for less than this share of its time is limited by its own body.
_NEGLIGIBLE_WAIT = 0.05


class Stopwatch:
    """Totals over all loops so far. A running loop is read through a function, so it pays nothing for each batch."""

    slowest: Slowest | None = None  # Where the user's code runs for each sample.

    def __init__(self, *stages: str) -> None:
        self._stages = stages
        self._ended: dict[str, float] = dict.fromkeys(("batches", "elapsed", "wait", *stages), 0)
        self._running: dict[Callable[[], Mapping[str, float]], float] = {}

    def start(self, read: Callable[[], Mapping[str, float]]) -> None:
        self._running[read] = time.perf_counter()

    def stop(self, read: Callable[[], Mapping[str, float]]) -> None:
        if read in self._running:
            _add(self._ended, read(), self._running.pop(read))

    def report(self) -> dict[str, Any]:
        totals = dict(self._ended)
        for read, started in list(self._running.items()):
            _add(totals, read(), started)
        batches = int(totals.pop("batches"))
        starved = totals["wait"] > _NEGLIGIBLE_WAIT * totals["elapsed"]
        bottleneck = max(self._stages, key=totals.__getitem__) if starved else "consumer"
        seconds = {f"{name}_seconds": float(total) for name, total in totals.items()}
        slowest = {"slowest": list(self.slowest.samples)} if self.slowest else {}
        return {"batches": batches, **seconds, "bottleneck": bottleneck if batches else None, **slowest}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": {}}


def _add(totals: dict[str, float], loop: Mapping[str, float], started: float) -> None:
    for name, value in {**loop, "elapsed": time.perf_counter() - started}.items():
        totals[name] = totals.get(name, 0) + value
