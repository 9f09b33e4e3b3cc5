"""The producer whose batches worker processes make. The consumer's thread gives out the tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pyloader.execution.jobs.job import BatchIndices, Slowest
from pyloader.execution.python_threads import Feed, Work
from pyloader.execution.transfer.target import Target
from pyloader.execution.transfer.to_device import check_paths
from pyloader.execution.workers.pool import ANY_WORKER, Pool


class Report(NamedTuple):
    """The note on a batch."""

    number: int
    worker: int
    note: Any  # The job's.
    error: Callable[[], BaseException] | None  # A traceback in the queue would keep the loop alive.
    generator_states: bytes | None = None


@dataclass(frozen=True)
class Route:
    """Where a loop's batches go once they are made."""

    target: Target | None  # With none, they are handed over as they are.
    depth: int
    ahead_bytes: int
    keep_on_host: Sequence[str] = ()
    checks_paths: bool = True
    pin: Callable[[Any], Any] | None = None


class RoutedWork(Work):
    def __init__(self, route: Route) -> None:
        self.keep_on_host, self.moves, self._pin = route.keep_on_host, route.target is not None, route.pin
        self._unchecked = route.keep_on_host if route.checks_paths else ()

    def routed(self, batch: Any) -> Any:
        if self._unchecked and batch is not None:
            check_paths(batch, self._unchecked)
            self._unchecked = ()
        return self._pin(batch) if self._pin else batch


class PoolFeed(Feed):
    """For the host it has no thread, so a trainer that is busy in Python shares the GIL with nothing."""

    def __init__(
        self, pool: Pool, route: Route, slowest: Slowest, *, lasting: bool, in_order: bool = True, timeout: float = 0
    ) -> None:
        """A `lasting` pool outlives the loop."""
        self.pool, self.ahead, self._lasting, self._rows = pool, pool.window, lasting, 1
        target = route.target or Target("cpu")
        device = None if target.resolve().type == "cpu" else target.resolve()
        self._first = pool.begin(timeout, withdraw=pool.config.keyed)
        self._results = _Results(pool, route, device, slowest, self._first, in_order, timeout)
        depth = route.depth if device or route.pin else 0
        super().__init__(self._results, target, threads=1, depth=depth, ahead_bytes=route.ahead_bytes)

    def room(self) -> int:
        """How many batches may be out."""
        return self.pool.room(self._rows)

    def post(self, number: int, task: BatchIndices, worker: int = ANY_WORKER) -> None:
        """Numbers only grow."""
        config = self.pool.config
        rows = max(1, len(task.indices)) if config.keyed and config.job.shares_rows else 1
        self.pool.post(self._first + number, task, worker, rows)
        self._rows = max(self._rows, rows)

    def _wait(self, closings: int) -> Any:
        self._results.awaited_since = time.monotonic()
        try:
            return super()._wait(closings)
        finally:
            self._results.awaited_since = None

    def seconds(self) -> dict[str, float]:
        return super().seconds() | self._results.seconds

    def close(self) -> None:
        self._results.closed = True
        self.pool.end_waits()
        super().close()
        if not self._lasting:
            self.pool.close()


class _Results(RoutedWork):
    def __init__(
        self,
        pool: Pool,
        route: Route,
        device: torch.device | None,
        slowest: Slowest,
        first: int,
        in_order: bool,
        timeout: float,
    ) -> None:
        super().__init__(route)
        self._pool, self._device, self._slowest = pool, device, slowest
        self._first, self._in_order, self._timeout = first, in_order, timeout
        self.copy = device is not None
        self.closed = False
        self.awaited_since: float | None = None
        self.seconds = {"source": 0.0, "transport": 0.0}
        self._opened = -1, 0  # The number that was asked for last, and its ticket.

    def make(self, number: int) -> tuple[Any, Report]:
        if number != self._opened[0]:
            self.queued()
        ticket, slot = self._pool.wait(self._check, in_order=self._in_order)
        self._opened, start = (number, ticket), time.perf_counter()
        result = self._pool.result(slot)
        batch, error = None, result.failure and result.failure.error
        if result.batch:
            batch = self.routed(self._pool.open(slot, result.batch, self._device))
        seconds = self.seconds
        for times in result.worker_times:
            seconds["source"] += times.source
            seconds["transport"] += times.transport
            if times.gather:
                seconds["gather"] = seconds.get("gather", 0.0) + times.gather
            if times.slowest:
                self._slowest.add(times.slowest)
        seconds["transport"] += time.perf_counter() - start
        return batch, Report(ticket - self._first, result.worker, result.note, error, result.generator_states)

    def queued(self) -> None:
        self._pool.release(self._opened[1])

    def _check(self) -> None:
        if self.closed:
            raise RuntimeError("the loader was closed during this loop")
        if (since := self.awaited_since) is not None:
            self._pool.check_time(since, self._timeout)
