"""Starts and stops worker processes, gives them tasks, and watches them while a result is awaited."""

from __future__ import annotations

import multiprocessing.connection
import operator
import pickle
import signal
import time
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from pyloader import _core
from pyloader._util import native
from pyloader._util.torch_internals import on_the_host
from pyloader.errors import WorkerError
from pyloader.execution.jobs.job import BatchIndices
from pyloader.execution.workers.serialization import Serialized, serialize
from pyloader.execution.workers.worker import Result, WorkerConfig, serve

ANY_WORKER = -1
_MOST_LENT = 16  # Batches that the user holds in shared memory. Further ones are copied out of it.
_LEAST_PINNED_BYTES = 1 << 20
_LOOK_MILLISECONDS = 50  # How soon Ctrl-C or a worker's death is noticed.
_EXIT_POLL_SECONDS = 0.01
_PATIENCE_SECONDS = {"busy": 1.0, "idle": 5.0}  # An idle worker may be starting, or writing its last words.


class Pool:
    """Worker processes, for one loop at a time. Each change can be repeated, in case of an interrupt."""

    def __init__(self, config: WorkerConfig, context: Any, *, window: int, ahead_bytes: int) -> None:
        """`window` is the most tasks that are out at once."""
        self.config, self.window, self._ahead_bytes = config, window, ahead_bytes
        self._queue = queue = _core.TaskQueue(window + _MOST_LENT + 3, config.count)
        self.release, self.end_waits = queue.release, queue.end_waits
        self._largest = 0  # The bytes of a batch.
        self._checked = time.monotonic()
        self._pinned: dict[int, tuple[int, Any]] = {}  # For each slot: the bytes, and what keeps them pinned.
        self.processes: list[Any] = []
        self._finalizer = weakref.finalize(self, _shut_down, queue, self.processes, self._pinned)
        try:
            for number in range(config.count):
                arguments = config, _Descriptor(queue.descriptor), number
                process = (context or torch.multiprocessing).Process(target=serve, args=arguments, daemon=True)
                self.processes.append(process)
                with on_the_host():  # A forked child could not even ask which device is the default.
                    process.start()
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive and not self._queue.inherited

    def close(self) -> None:
        if self._finalizer.alive:
            _core.call_whole(self._finalizer)

    def begin(self, timeout: float) -> int:
        """Clears away what the last loop left, and gives the first ticket of this one."""
        if self.config.keyed:
            self._queue.withdraw()
        while self._queue.oldest() is not None:
            start = time.monotonic()
            self.release(self.wait(lambda: self.check_time(start, timeout), in_order=True)[0])  # noqa: B023
        return self._queue.latest + 1

    def capacity(self, rows: int) -> int:
        """How many tasks of so many shared rows may be out. Whatever their size, all workers are kept busy."""
        least = max(2, -(-3 * self.config.count // (2 * rows)))
        return min(self.window, max(least, self._ahead_bytes // self._largest if self._largest else 0))

    def post(self, ticket: int, task: BatchIndices, worker: int, rows: int) -> None:
        """With more `rows` than 1, several workers may share it."""
        self._queue.post(ticket, worker, rows, serialize(task).pickled)

    def wait(self, check: Callable[[], None], *, in_order: bool) -> tuple[int, int]:
        """The ticket and slot of a task that is done. `check` is called now and then, and may raise."""
        while (slot := self._queue.wait(in_order, _LOOK_MILLISECONDS)) is None:
            check()
            self._check_workers()
        if time.monotonic() > self._checked + 1:  # The others may keep up for a dead one.
            self._check_workers()
        return self._queue.ticket(slot), slot

    def result(self, slot: int) -> Result:
        self._largest = max(self._largest, self._queue.used(slot))
        return pickle.loads(self._queue.result(slot))  # type: ignore[no-any-return]

    def open(self, slot: int, serialized: Serialized, device: torch.device | None) -> Any:
        """Unpickles a batch. For a `device` its tensors are pinned, so it must be copied before the user gets it."""
        if not serialized.spans:
            return serialized.open(None)
        queue = self._queue
        pinned = device is not None and serialized.is_plain and self._pin(slot, device)
        may_lend = queue.loans() < min(_MOST_LENT, max(3, self._ahead_bytes // self._largest))
        if lent := may_lend and queue.lend(slot, pinned):
            return serialized.open(lent)
        return serialized.open(queue.memory(slot, False), np.array)

    def _pin(self, slot: int, device: torch.device) -> bool:
        """Only an alias is pinned: a user could start a copy from pinned memory, and drop it before that ends."""
        if self._queue.used(slot) < _LEAST_PINNED_BYTES:
            return False
        size = len(memoryview(alias := self._queue.memory(slot, True)))
        if self._pinned.get(slot, (0,))[0] != size:
            self._pinned.pop(slot, None)
            if len(self._pinned) >= 2 and sum(taken for taken, _ in self._pinned.values()) + size > self._ahead_bytes:
                return False
            self._pinned[slot] = size, native.transfer().Pinned(device, alias)
        return True

    def check_time(self, start: float, timeout: float) -> None:
        if timeout and time.monotonic() - start > timeout:
            due = self._queue.oldest()
            busy = {number: at for number in range(self.config.count) if (at := self._queue.held_by(number))}
            late = [number for number, at in busy.items() if at[0] == due] or busy
            places = "; ".join(f"worker {number} is at {self._held(*busy[number])}" for number in late)
            why = places or "its workers have not started"
            raise self._fail(f"DataLoader timed out after {timeout} seconds: {why}")

    def _check_workers(self) -> None:
        """Raises if a worker has died, once the batches before the one that it held have arrived."""
        processes, self._checked = list(self.processes), time.monotonic()
        ended = multiprocessing.connection.wait([process.sentinel for process in processes], 0)
        for number, process in enumerate(processes):
            if process.sentinel not in ended and process.exitcode is None:
                continue
            at, due = self._queue.held_by(number), self._queue.oldest()
            if at and due is not None and self._queue.ticket(due) < self._queue.ticket(at[0]):
                continue
            if at and self._queue.wait(True, 0) is not None:
                return
            _join(process, 1)
            code = process.exitcode
            how = f"exited unexpectedly with exit code {code}"
            if code and code < 0:
                how = f"is killed by signal: {signal.strsignal(-code)}"
            why = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
            held = self._held(*at) if at else "no sample"
            raise self._fail(f"DataLoader worker (pid {process.pid}) {how}. It held {held}.{why}")

    def _held(self, slot: int, row: int) -> str:
        task: BatchIndices = pickle.loads(self._queue.task(slot))
        return task.describe(row)

    def _fail(self, message: str) -> WorkerError:
        for process in list(self.processes):
            process.kill()
        self.close()
        return WorkerError(message)


class _Descriptor(int):
    """A fork inherits it, and any other way to start a process is handed a copy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("detach"), (DupFd(int(self)),)


def _join(process: Any, seconds: float) -> None:
    """`join` waits for a pipe to close, which stays open if another thread forked while this process was started."""
    end = time.monotonic() + seconds
    while process.exitcode is None and time.monotonic() < end:
        if multiprocessing.connection.wait([process.sentinel], _EXIT_POLL_SECONDS):
            process.join()
            return


def _shut_down(queue: _core.TaskQueue, processes: list[Any], pinned: dict[int, Any]) -> None:
    if queue.inherited:
        return
    queue.stop()
    start = time.monotonic()
    for number, process in enumerate(processes):
        if process.pid is not None:
            patience = _PATIENCE_SECONDS["busy" if queue.held_by(number) else "idle"]
            _join(process, start + patience - time.monotonic())
            process.kill()
            _join(process, _PATIENCE_SECONDS["idle"])
            if process.exitcode is not None:
                process._popen.close()  # Its pipes. After `process.close()`, even `is_alive` would raise.
    processes.clear()
    pinned.clear()
    queue.close()
