"""The producer whose items Python makes, on threads of its own or on the consumer's."""

from __future__ import annotations

import abc
import contextvars
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pyloader import _core
from pyloader._util import native
from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader.execution import executor
from pyloader.execution.transfer.target import Target
from pyloader.execution.transfer.thread_state import as_this_thread
from pyloader.execution.transfer.to_device import Mover

# How long a loop that is left early waits for threads that are in the middle of an item.
_PATIENCE_SECONDS = 1.0
_Range = torch._C._profiler._RecordFunctionFast  # record_function costs microseconds even with no profiler.


class Work(abc.ABC):
    """What a feed's threads do."""

    keep_on_host: Sequence[str] = ()
    copy = False  # Whether an item's memory may be refilled once the next is asked for.
    moves = True  # Else its items are handed over just as they are.

    @abc.abstractmethod
    def make(self, number: int) -> tuple[Any, Any] | None:
        """An item and a note on it, or None at the end. After an interrupt, the same number is asked for again."""

    def queued(self) -> None:  # noqa: B027
        """What `make` last gave or raised is safe in the queue."""

    def rest(self) -> None:  # noqa: B027
        """The feed has paused or ended. Called on each thread that made items."""


class Entry(NamedTuple):
    item: Any = None
    pending_copy: Any = None
    note: Any = None
    error: BaseException | None = None
    final: bool = False  # The work ended or failed, and there is no item.


@dataclass
class _Seconds:
    source: float = 0.0
    stage: float = 0.0
    wait: float = 0.0


class Feed(executor.Producer):
    """It is paused or running. `peek` sets a paused feed running, and entries stay queued until they are taken.

    The consumer may be interrupted between any two calls. So each change that it makes can be repeated, and the worst
    that an interrupt leaves is a spare thread, which waits for its seat and then finds the queue closed.
    """

    def __init__(self, work: Work, target: Target, *, threads: int, depth: int, ahead_bytes: int) -> None:
        """With a `depth` of 0 there are no threads."""
        self._work, self._device, self._target = work, target.resolve(), target.native()
        self._transfer_state = native.transfer().TransferState(depth, ahead_bytes)
        self.queue = _core.Queue(max(depth, 1))
        self.closings = 0  # A loop fails if this has changed since it began.
        self._seats = [threading.Lock() for _ in range(min(threads, depth))]  # Each is held by the thread at work.
        self._threads: list[threading.Thread] = []
        self._moving = threading.Lock()
        self._mover: Callable[[], Mover] | None = None  # Set while running.
        self._final = -1  # The ticket of the latest final entry. Nothing is made past it until it is taken.
        self._seconds = _Seconds()

    def take(self) -> tuple[Any, Any]:
        entry = self.peek(0)
        if entry.final:
            raise entry.error or StopIteration
        entry.pending_copy.receive()
        self.queue.take(entry, None)
        return entry.item, entry.note

    def peek(self, closings: int) -> Entry:
        """Waits for the next entry, and leaves it in the queue. `closings` is as it was when the loop began."""
        entry: Entry | None = self.queue.peek() if self._mover else None
        if entry:  # Even a fast range would add a sixth to the cost of taking it.
            return entry
        with _Range("pyloader::wait"):
            return self._wait(closings)

    def _wait(self, closings: int) -> Entry:
        start = time.perf_counter()
        while self.closings == closings:
            mover = self._mover or self._run()
            entry: Entry | None = self.queue.peek()
            if entry:
                if entry.final or not entry.pending_copy.held_back:  # Else the device has earlier batches to work on.
                    self._seconds.wait += time.perf_counter() - start
                return entry
            if self._seats:
                self.queue.wait()
            else:
                self._fill(self.queue.taken, mover, Exception)
        raise RuntimeError("the loader was closed during this loop")

    def seconds(self) -> dict[str, float]:
        return {**vars(self._seconds), "copy": self._transfer_state.copy_seconds}

    def pause(self) -> None:
        """A thread that is held up in an item leaves as soon as that is done."""
        if self.queue.inherited:
            return
        self._mover = None
        self.queue.close()
        if not self._seats:
            self._work.rest()
        if not self._threads:
            return
        if (stuck := self._join(_PATIENCE_SECONDS)) and executor.exiting:
            # One that came back from a torch operation while Python is being torn down would abort the process.
            for thread in stuck:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                )
            self._join(_PATIENCE_SECONDS)
            self._threads = []
        _core.call_whole(self._forget_ended_threads)  # Python runs as a `Thread` dies, and would swallow an interrupt.

    def _forget_ended_threads(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]

    def quiet(self) -> None:
        """Pauses, and waits for as long as a thread is inside the work."""
        self.pause()
        for seat in () if self.queue.inherited else self._seats:
            with seat:
                pass

    def close(self) -> None:
        self.closings += 1
        self.pause()

    def drop(self) -> bool:
        """Frees what a paused feed made ahead. Returns whether that held any items."""
        items = False
        while not self.queue.inherited and (entry := self.queue.peek()):
            items |= not entry.final
            self.queue.take(entry, self.queue.note)
        return items

    def _run(self) -> Callable[[], Mover]:
        """The work runs under the caller's gradient mode and on the caller's stream, as in a plain loop."""
        mover = functools.cache(self._open_mover)  # Opened inside an entry, so that a failure reaches the consumer.
        self.queue.reopen()
        for seat in self._seats:
            modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
            arguments = self._serve, seat, mover, as_this_thread(self._device), *modes
            thread = threading.Thread(
                target=contextvars.copy_context().run, args=arguments, name="pyloader-prefetch", daemon=True
            )
            self._threads.append(thread)
            _core.call_whole(thread.start)
        self._mover = mover
        return mover

    def _join(self, seconds: float) -> list[threading.Thread]:
        """Returns those that are still running."""
        # The garbage collector may close a forgotten loop on one of the feed's own threads.
        others = [thread for thread in self._threads if thread.ident != threading.get_ident() and thread.is_alive()]
        end = time.monotonic() + seconds
        for thread in others:
            thread.join(max(0, end - time.monotonic()))
        return [thread for thread in others if thread.is_alive()]

    def _open_mover(self) -> Mover:
        threads, work = min(usable_cores(), MOST_COPY_THREADS) if self._seats else 1, self._work
        stager = self._target.open_stager(self._transfer_state, threads, work.copy)
        return Mover(stager, self._device, work.keep_on_host, work.copy)

    def _serve(
        self,
        seat: threading.Lock,
        mover: Callable[[], Mover],
        enter: Callable[[], None],
        inference: bool,
        gradients: bool,
    ) -> None:
        @functools.cache
        def entered() -> Mover:
            enter()
            with self._moving:
                return mover()

        with seat, torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            while self._final < self.queue.taken and (ticket := self.queue.claim()) is not None:
                self._fill(ticket, entered, BaseException)
            self._work.rest()

    def _fill(self, ticket: int, mover: Callable[[], Mover], caught: type[BaseException]) -> None:
        try:
            entry = self._make(ticket, mover())
        except caught as error:
            entry = Entry(error=error, final=True)
        if entry.final:
            self._final = ticket
        self.queue.put(ticket, entry, self._transfer_state.room)
        self._work.queued()

    def _make(self, ticket: int, mover: Mover) -> Entry:
        start = time.perf_counter()
        with _Range("pyloader::source"):
            made = self._work.make(ticket)
        elapsed = time.perf_counter() - start
        self._seconds.source += elapsed
        if made is None:
            return Entry(final=True)
        if not self._work.moves:
            return Entry(made[0], mover.stager.new_pending_copy(), made[1])
        with self._moving, _Range("pyloader::stage"):
            start = time.perf_counter() - self._device_seconds()
            item, pending_copy = mover.move(made[0])
            self._seconds.stage += time.perf_counter() - self._device_seconds() - start
        return Entry(item, pending_copy, made[1])

    def _device_seconds(self) -> float:
        return float(self._transfer_state.copy_seconds + self._transfer_state.held_seconds)
