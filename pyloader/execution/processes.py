"""The executor whose batches worker processes make. The consumer's thread gives out the tasks."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from pyloader.execution.executor import CLOSED, BatchReport, Entry
from pyloader.execution.jobs.job import BatchIndices, Slowest
from pyloader.execution.python_threads import ThreadExecutor, Work
from pyloader.execution.tasks import Tasks
from pyloader.execution.transfer.target import TransferOptions
from pyloader.execution.workers.pool import ANY_WORKER, Pool


class ProcessExecutor(ThreadExecutor):
    """One thread copies the workers' batches to a device. For the host there is none, so none competes for the GIL."""

    def __init__(self, workers: PoolWork, tasks: Tasks | None, options: TransferOptions) -> None:
        self._workers, workers.tasks, self._submitted = workers, tasks, 0
        workers.device = options.target.resolve() if options.to_device else None
        depth = options.depth if options.to_device or options.pins else 0
        super().__init__(workers, replace(options, depth=depth, copies=options.to_device))

    def _submit_scheduled(self) -> None:
        if (tasks := self._workers.tasks) is None:
            return
        while not self.closings and self._submitted < min(tasks.steps, self.queue.taken + self._workers.capacity()):
            task = tasks.get(self._submitted)
            if not self.closings:  # Another thread may have ended the wait.
                self._workers.submit(self._submitted, task)
            self._submitted += 1

    def discard(self, entry: Entry) -> None:
        super().discard(entry)
        self._submit_scheduled()

    def _wait(self, closings: int) -> Entry:
        self._submit_scheduled()
        self._workers.awaited_since = time.monotonic()
        try:
            return super()._wait(closings)
        finally:
            self._workers.awaited_since = None

    def seconds(self) -> dict[str, float]:
        return super().seconds() | self._workers.seconds

    def close(self) -> None:
        super().close()
        if not self._workers.persistent:
            self._workers.pool.close()


@dataclass(eq=False)
class PoolWork(Work):
    """Gives one loop's tasks to the workers, waits for their results, and unpickles those."""

    pool: Pool
    slowest: Slowest
    persistent: bool  # Whether the pool outlives the loop.
    in_order: bool = True
    timeout: float = 0
    device: torch.device | None = None  # Where the batches are copied to, if anywhere.
    awaited_since: float | None = None

    def __post_init__(self) -> None:
        self.window, self._most_rows = self.pool.window, 1
        self._first_ticket = self.pool.begin(self.timeout)
        self.seconds = {"source": 0.0, "transport": 0.0}
        self._opened = -1, 0  # The number that was asked for last, and its ticket.

    def capacity(self) -> int:
        """How many batches the workers may have at once."""
        return self.pool.capacity(self._most_rows)

    def submit(self, number: int, task: BatchIndices, worker: int = ANY_WORKER) -> None:
        """Numbers must grow from call to call."""
        config = self.pool.config
        rows = max(1, len(task.indices)) if config.keyed and config.job.shares_rows else 1
        self.pool.post(self._first_ticket + number, task, worker, rows)
        self._most_rows = max(self._most_rows, rows)

    def make(self, number: int) -> tuple[Any, BatchReport]:
        if number != self._opened[0]:
            self.queued()
        ticket, slot = self.pool.wait(self._check, in_order=self.in_order)
        self._opened, start = (number, ticket), time.perf_counter()
        result = self.pool.result(slot)
        batch = self.pool.open(slot, result.batch, self.device) if result.batch else None
        seconds = self.seconds
        for times in result.worker_times:
            seconds["source"] += times.source
            seconds["transport"] += times.transport
            if times.gather:
                seconds["gather"] = seconds.get("gather", 0.0) + times.gather
            if times.slowest:
                self.slowest.add(times.slowest)
        seconds["transport"] += time.perf_counter() - start
        error = result.failure and result.failure.error
        report = BatchReport(ticket - self._first_ticket, result.worker, result.details, error, result.generator_states)
        return batch, report

    def queued(self) -> None:
        self.pool.release(self._opened[1])

    def cancel(self) -> None:
        self.cancelled = True
        self.pool.end_waits()

    def _check(self) -> None:
        if self.cancelled:
            raise RuntimeError(CLOSED)
        if (since := self.awaited_since) is not None:
            self.pool.check_time(since, self.timeout)
