"""The executor whose batches worker processes make. The consumer's thread gives out the tasks."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

import torch

from pyloader import _core
from pyloader.execution.executor import CLOSED, BatchReport, Entry
from pyloader.execution.jobs.job import BatchIndices, Slowest
from pyloader.execution.python_threads import ThreadExecutor, Work
from pyloader.execution.transfer.target import TransferOptions
from pyloader.execution.workers.pool import ANY_WORKER, Pool


class ProcessExecutor(ThreadExecutor):
    """One thread copies the workers' batches to a device. For the host there is none, so none competes for the GIL."""

    def __init__(
        self,
        pool: Pool,
        schedule: _core.Schedule | None,
        options: TransferOptions,
        slowest: Slowest,
        *,
        persistent: bool,
        in_order: bool = True,
        timeout: float = 0,
    ) -> None:
        """Without a `schedule`, the loader calls `submit`. A `persistent` pool outlives the loop."""
        self.window = pool.window
        self._pool, self._schedule, self._persistent = pool, schedule, persistent
        self._submitted, self._most_rows = 0, 1
        device = options.target.resolve() if options.to_device else None
        self._first_ticket = pool.begin(timeout, withdraw=pool.config.keyed)
        self._results = _Results(pool, device, slowest, self._first_ticket, in_order, timeout)
        depth = options.depth if device or options.pins else 0
        super().__init__(self._results, replace(options, depth=depth, copies=device is not None))

    def capacity(self) -> int:
        """How many batches the workers may have at once."""
        return self._pool.capacity(self._most_rows)

    def submit(self, number: int, task: BatchIndices, worker: int = ANY_WORKER) -> None:
        """Numbers must grow from call to call."""
        config = self._pool.config
        rows = max(1, len(task.indices)) if config.keyed and config.job.shares_rows else 1
        self._pool.post(self._first_ticket + number, task, worker, rows)
        self._most_rows = max(self._most_rows, rows)

    def _submit_scheduled(self) -> None:
        if (schedule := self._schedule) is None:
            return
        while not self.closings and self._submitted < min(schedule.steps, self.queue.taken + self.capacity()):
            self.submit(self._submitted, BatchIndices(*schedule.deal_keyed(self._submitted)))
            self._submitted += 1

    def discard(self, entry: Entry) -> None:
        super().discard(entry)
        self._submit_scheduled()

    def _wait(self, closings: int) -> Entry:
        self._submit_scheduled()
        self._results.awaited_since = time.monotonic()
        try:
            return super()._wait(closings)
        finally:
            self._results.awaited_since = None

    def seconds(self) -> dict[str, float]:
        return super().seconds() | self._results.seconds

    def close(self) -> None:
        super().close()
        if not self._persistent:
            self._pool.close()


class _Results(Work):
    """Waits for the workers' results, and unpickles them."""

    def __init__(
        self, pool: Pool, device: torch.device | None, slowest: Slowest, first: int, in_order: bool, timeout: float
    ) -> None:
        self._pool, self._device, self._slowest = pool, device, slowest
        self._first_ticket, self._in_order, self._timeout = first, in_order, timeout
        self.awaited_since: float | None = None
        self.seconds = {"source": 0.0, "transport": 0.0}
        self._opened = -1, 0  # The number that was asked for last, and its ticket.

    def make(self, number: int) -> tuple[Any, BatchReport]:
        if number != self._opened[0]:
            self.queued()
        ticket, slot = self._pool.wait(self._check, in_order=self._in_order)
        self._opened, start = (number, ticket), time.perf_counter()
        result = self._pool.result(slot)
        batch = self._pool.open(slot, result.batch, self._device) if result.batch else None
        seconds = self.seconds
        for times in result.worker_times:
            seconds["source"] += times.source
            seconds["transport"] += times.transport
            if times.gather:
                seconds["gather"] = seconds.get("gather", 0.0) + times.gather
            if times.slowest:
                self._slowest.add(times.slowest)
        seconds["transport"] += time.perf_counter() - start
        error = result.failure and result.failure.error
        report = BatchReport(ticket - self._first_ticket, result.worker, result.details, error, result.generator_states)
        return batch, report

    def queued(self) -> None:
        self._pool.release(self._opened[1])

    def cancel(self) -> None:
        self.cancelled = True
        self._pool.end_waits()

    def _check(self) -> None:
        if self.cancelled:
            raise RuntimeError(CLOSED)
        if (since := self.awaited_since) is not None:
            self._pool.check_time(since, self._timeout)
