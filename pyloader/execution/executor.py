"""What all executors share. An executor makes one loop's batches ahead of time, and queues them in order."""

from __future__ import annotations

import abc
import atexit
from collections.abc import Callable
from typing import Any, NamedTuple

from pyloader._util.weak_set import WeakSet

CLOSED = "the loader was closed during this loop"
exiting = False  # Whether the interpreter is shutting down.


class Entry(NamedTuple):
    """An element of an executor's queue: a batch, or the end of the batches."""

    batch: Any = None
    pending_copy: Any = None  # Must be received before the batch is used.
    note: Any = None  # A `BatchReport`; or for `prefetch`, the source's state after this batch.
    error: BaseException | None = None  # Why no more batches can be made.
    final: bool = False  # The work has ended or failed, and there is no batch.


class BatchReport(NamedTuple):
    """How a batch was made. If it has an error there is no batch, but later batches may still come."""

    number: int  # Counted from the start of the epoch.
    worker: int
    details: Any  # The job's: the rows that were skipped, or an `IteratorResult`.
    error: Callable[[], BaseException] | None = None  # A function, since a queued traceback would keep the loop alive.
    generator_states: bytes | None = None  # The worker's, after this batch.


class Executor(abc.ABC):
    closings = 0  # How often it has been closed. A loop fails if this has changed since the loop began.

    @abc.abstractmethod
    def peek(self, closings: int) -> Entry:
        """Waits for the next entry. Call `discard` or take it from the queue before you peek at the one after it."""

    def discard(self, entry: Entry) -> None:  # noqa: B027
        """Removes the next entry from the queue."""

    @abc.abstractmethod
    def seconds(self) -> dict[str, float]:
        """How long the consumer has waited so far, and how long each stage has taken."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops its threads. A loop that still uses it then fails."""


_everything: WeakSet[Executor] = WeakSet()


class OpenLoops(WeakSet[Executor]):
    """What a loader must stop when it is closed. All of it is stopped at exit too."""

    def add(self, member: Executor) -> None:
        super().add(member)
        _everything.add(member)

    def close(self) -> None:
        for member in self:
            member.close()


@atexit.register
def _at_exit() -> None:
    """Our threads must be gone before Python and the device's runtime are."""
    global exiting
    exiting = True
    for member in _everything:
        member.close()
