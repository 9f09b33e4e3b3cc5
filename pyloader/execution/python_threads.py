"""The executor whose batches Python makes, on background threads or on the consumer's."""

from __future__ import annotations

import abc
import contextvars
import ctypes
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from pyloader import _core
from pyloader._util import native
from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader._util.torch_internals import ProfilerRange, on_the_host, pin_memory
from pyloader.execution import executor
from pyloader.execution.executor import CLOSED, BatchReport, Entry, Executor
from pyloader.execution.jobs.job import BatchIndices, Job, Slowest, WorkerContext
from pyloader.execution.tasks import Tasks
from pyloader.execution.transfer.target import TransferOptions
from pyloader.execution.transfer.to_device import Mover, check_paths

# How long a loop that is left early waits for threads that are in the middle of a batch.
_PATIENCE_SECONDS = 1.0


class Work(abc.ABC):
    """What the threads of a `ThreadExecutor` do."""

    cancelled = False  # Whether `cancel` has stopped it for good.
    queue: _core.Queue | None = None  # The executor sets it, if its threads work ahead.
    tasks: Tasks | None = None  # Without them, the loader submits each task.

    @abc.abstractmethod
    def make(self, number: int) -> tuple[Any, Any] | None:
        """A batch and a note on it, or None at the end. After an interrupt, the same number is asked for again."""

    def queued(self) -> None:  # noqa: B027
        """Is called once the latest result or error of `make` is safe in the queue."""

    def rest(self) -> None:  # noqa: B027
        """Is called on each thread that made batches, when the executor pauses or ends."""

    def cancel(self) -> None:  # noqa: B027
        """Is called when the executor is closed, so that `make` may end early."""


class JobWork(Work):
    """Runs a job in this process. A task that the loader submits comes just before it is due."""

    window = 0  # How many tasks may be submitted ahead.

    def __init__(self, job: Job, tasks: Tasks | None, slowest: Slowest) -> None:
        self._job, self.tasks, self._context = job, tasks, WorkerContext(slowest)

    def capacity(self) -> int:
        return 1

    def submit(self, number: int, task: BatchIndices, worker: int) -> None:
        self._submitted = number, task

    def make(self, number: int) -> tuple[Any, BatchReport] | None:
        if self.tasks is None:
            return self._run_submitted(*self._submitted)
        if not self.tasks.has(number):
            return None
        turn = self.queue.turn(number) if self.queue else None
        task = self.tasks.get(number)._replace(turn=turn)
        with on_the_host():
            batch, skipped = self._job.make_in_process(task, self._context)
        return batch, BatchReport(number, 0, skipped)

    def _run_submitted(self, number: int, task: BatchIndices) -> tuple[Any, BatchReport]:
        """As in torch's `DataLoader`, the dataset sees the caller's default device, and an error costs one batch."""
        try:
            batch, details = self._job.make_in_process(task, self._context)
        except Exception as error:
            return None, BatchReport(number, 0, None, [error].pop)
        return batch, BatchReport(number, 0, details)

    def cancel(self) -> None:
        self.cancelled = True
        self._job.cancel()


class ThreadExecutor(Executor):
    """It is paused or running. `peek` sets it running, and entries stay queued until they are taken.

    The consumer may be interrupted between any two calls. So each change that it makes can be repeated, and the worst
    that an interrupt leaves is a spare thread, which waits for its lock and then finds the queue closed.
    """

    def __init__(self, work: Work, options: TransferOptions, threads: int = 1) -> None:
        """With a `depth` of 0 there are no threads."""
        self._work, self._options = work, options
        self._device, self._target = options.target.resolve(), options.target.native()
        self._transfer_state = native.transfer().TransferState(options.depth, options.ahead_bytes)
        self._unchecked_paths = options.keep_on_host if options.checks_paths else ()
        self.queue = _core.Queue(max(options.depth, 1))
        work.queue = self.queue if options.depth else None
        # A thread holds one of these for as long as it works.
        self._thread_locks = [threading.Lock() for _ in range(min(threads, options.depth))]
        self._threads: list[threading.Thread] = []
        self._moving = threading.Lock()
        self._mover: Callable[[], Mover] | None = None  # Set while running.
        self._final = -1  # The ticket of the latest final entry. Nothing is made past it until it is taken.
        self._seconds = {"source": 0.0, "stage": 0.0, "wait": 0.0}

    def discard(self, entry: Entry) -> None:
        self.queue.take(entry, None)
        if self._work.tasks:
            self._work.tasks.advance()

    def peek(self, closings: int) -> Entry:
        entry: Entry | None = self.queue.peek() if self._mover else None
        if entry:  # Even a fast range would add a sixth to the cost of taking it.
            return entry
        with ProfilerRange("pyloader::wait"):
            return self._wait(closings)

    def _wait(self, closings: int) -> Entry:
        start = time.perf_counter()
        while self.closings == closings:
            mover = self._mover or self._run()
            entry: Entry | None = self.queue.peek()
            if entry:
                # If it was held back, the device had earlier batches to work on.
                if not (entry.pending_copy and entry.pending_copy.held_back):
                    self._seconds["wait"] += time.perf_counter() - start
                return entry
            if self._thread_locks:
                self.queue.wait()
            else:
                self._fill(self.queue.taken, mover, Exception)
        raise RuntimeError(CLOSED)

    def seconds(self) -> dict[str, float]:
        return {**self._seconds, "copy": self._transfer_state.copy_seconds}

    def pause(self) -> None:
        """Stops the threads, and keeps the queue. A thread that is held up in a batch leaves when that is done."""
        if self.queue.inherited:
            return
        self._mover = None
        self.queue.close()
        if not self._thread_locks:
            self._work.rest()
        if not self._threads:
            return
        stuck = self._join(_PATIENCE_SECONDS)
        if stuck and executor.exiting:
            # One that came back from a torch operation while Python is being torn down would abort the process.
            for thread in stuck:
                identity = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
            self._join(_PATIENCE_SECONDS)
            self._threads = []
        _core.call_whole(self._forget_ended_threads)  # Python runs as a `Thread` dies, and would swallow an interrupt.

    def _forget_ended_threads(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]

    @property
    def is_working(self) -> bool:
        """Whether a thread may be inside the work."""
        return any(lock.locked() for lock in self._thread_locks)

    def pause_and_wait(self) -> None:
        """Pauses, and waits for as long as a thread is inside the work."""
        self.pause()
        for lock in () if self.queue.inherited else self._thread_locks:
            with lock:
                pass

    def close(self) -> None:
        self.closings += 1
        self._mover = None  # Before our threads leave, since whoever drops it last may have to wait for its copies.
        self._work.cancel()
        try:
            if self._work.tasks:
                self._work.tasks.close()  # Our threads may be waiting for it.
        finally:
            self.pause()

    def drop(self) -> bool:
        """Empties the queue of a paused executor. Returns whether it held any batches."""
        had_batches = False
        while not self.queue.inherited and (entry := self.queue.peek()):
            had_batches |= not entry.final
            self.queue.take(entry, self.queue.note)
        return had_batches

    def _run(self) -> Callable[[], Mover]:
        """Starts the threads. The work runs in the caller's gradient mode and on its stream, as in a plain loop."""
        mover = functools.cache(self._open_mover)  # Opened inside an entry, so that a failure reaches the consumer.
        self.queue.reopen()
        for lock in self._thread_locks:
            modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
            arguments = self._serve, lock, mover, _current_stream(self._device), modes
            context = contextvars.copy_context()
            thread = threading.Thread(target=context.run, args=arguments, name="pyloader-prefetch", daemon=True)
            self._threads.append(thread)
            _core.call_whole(thread.start)
        self._mover = mover
        return mover

    def _join(self, seconds: float) -> list[threading.Thread]:
        """Returns the threads that are still running."""
        # The garbage collector may close a forgotten loop on one of these very threads.
        others = [thread for thread in self._threads if thread.ident != threading.get_ident() and thread.is_alive()]
        end = time.monotonic() + seconds
        for thread in others:
            thread.join(max(0, end - time.monotonic()))
        return [thread for thread in others if thread.is_alive()]

    def _open_mover(self) -> Mover:
        threads, options = min(usable_cores(), MOST_COPY_THREADS) if self._thread_locks else 1, self._options
        stager = self._target.open_stager(self._transfer_state, threads, options.copies)
        return Mover(stager, self._device, options.keep_on_host, options.copies)

    def _serve(
        self, lock: threading.Lock, mover: Callable[[], Mover], stream: torch.Stream | None, modes: tuple[bool, bool]
    ) -> None:
        @functools.cache
        def entered() -> Mover:
            if stream is not None:
                native.transfer().enter_thread(stream)
            with self._moving:
                return mover()

        inference, gradients = modes
        with lock, torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            while self._final < self.queue.taken and (ticket := self.queue.claim()) is not None:
                self._fill(ticket, entered, BaseException)
            self._work.rest()

    def _fill(self, ticket: int, mover: Callable[[], Mover], caught: type[BaseException]) -> None:
        try:
            entry = self._make(ticket, mover())
        except caught as error:
            # The traceback of a cancellation would keep the mover, and its pinned memory, in the queue.
            entry = Entry(error=RuntimeError(CLOSED) if self._work.cancelled else error, final=True)
        if entry.final:
            self._final = ticket
        self.queue.put(ticket, entry, self._transfer_state.room)
        del entry  # Its error's traceback holds this frame.
        self._work.queued()

    def _make(self, ticket: int, mover: Mover) -> Entry:
        start = time.perf_counter()
        with ProfilerRange("pyloader::source"):
            made = self._work.make(ticket)
        elapsed = time.perf_counter() - start
        self._seconds["source"] += elapsed
        if made is None:
            return Entry(final=True)
        batch, note = made
        if self._unchecked_paths and batch is not None:
            check_paths(batch, self._unchecked_paths)
            self._unchecked_paths = ()
        if not self._options.moves:
            return Entry(pin_memory(batch) if self._options.pins else batch, None, note)
        with self._moving, ProfilerRange("pyloader::stage"):
            start = time.perf_counter() - self._device_seconds()
            batch, pending_copy = mover.move(batch)
            self._seconds["stage"] += time.perf_counter() - self._device_seconds() - start
        return Entry(batch, pending_copy, note)

    def _device_seconds(self) -> float:
        return float(self._transfer_state.copy_seconds + self._transfer_state.held_seconds)


def _current_stream(device: torch.device) -> torch.Stream | None:
    """The stream on which our threads run the user's code. For the CPU, that of any device the caller has started."""
    if device.type != "cpu":
        return torch.accelerator.current_stream(device)
    accelerator = torch.accelerator.current_accelerator()
    is_started = accelerator and torch.get_device_module(accelerator).is_initialized()
    return torch.accelerator.current_stream() if is_started else None
