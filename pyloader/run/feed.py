"""Pulls from an iterator and moves its items, ahead of the consumer."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pyloader import _core
from pyloader.base import native
from pyloader.device.mover import Mover
from pyloader.device.threads import as_this_thread
from pyloader.run import shutdown

# How long a loop that is left early waits for a source that is in the middle of an item.
_PATIENCE_SECONDS = 1.0
_CLOSED = "the prefetcher was closed during this loop"
_Range = torch._C._profiler._RecordFunctionFast  # record_function costs microseconds even with no profiler.


class Entry(NamedTuple):
    batch: Any = None
    shipment: Any = None
    state: Any = None
    error: BaseException | None = None
    final: bool = False  # The source ended or failed, and there is no batch.


class Feed:
    """Entries stay queued while it is paused, and it can go on from there.

    Args:
        pull: Gives the next item and the source's state after it, or None at the end.
        depth: How many entries may be made ahead. With 0 there is no thread.
        ahead_bytes: How much their tensors may take.
        open_mover: Takes the feed's traffic.
        finish: Given for a feed that will not be resumed. Called when it stops, on the thread that pulled the items.
    """

    def __init__(
        self,
        pull: Callable[[], tuple[Any, Any] | None],
        depth: int,
        ahead_bytes: int,
        device: torch.device,
        open_mover: Callable[[Any], Mover],
        finish: Callable[[], None] | None,
    ) -> None:
        self._pull, self._device, self._finish = pull, device, finish
        self._traffic = native.transfer().Traffic(depth, ahead_bytes)
        self._open_mover = functools.partial(open_mover, self._traffic)
        self._tickets = _core.Tickets(max(depth, 1))
        self._threaded = depth > 0
        self._entries: deque[Entry] = deque()
        self._inline_mover = functools.cache(self._open_mover)
        self._seconds = {"source": 0.0, "stage": 0.0, "wait": 0.0}
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # Orders the changes to the flags below.
        self._wanted = self._running = self._exhausted = False

    def seconds(self) -> dict[str, float]:
        seconds = {**self._seconds, "copy": self._traffic.copy_seconds}
        return seconds if self._threaded else {**seconds, "wait": sum(seconds.values())}

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, whose thread is gone."""
        return self._tickets.inherited

    def resume(self) -> None:
        with self._lock:
            self._wanted = True
            self._tickets.reopen()
            if self._threaded and not self._running and not self._exhausted:
                self._running = True
                enter = as_this_thread(self._device)
                arguments = self._run, torch.is_inference_mode_enabled(), torch.is_grad_enabled(), enter
                self._thread = threading.Thread(
                    target=contextvars.copy_context().run, args=arguments, name="pyloader-prefetch", daemon=True
                )
                self._thread.start()

    def close(self) -> None:
        """Pauses. A thread that is held up in the source leaves as soon as the source returns."""
        if self.inherited:
            return
        with self._lock:
            self._wanted = False
            self._tickets.close()
        if not self._threaded:
            self._inline_mover.cache_clear()
            self._stopped()
        elif not self.join(_PATIENCE_SECONDS) and shutdown.exiting and self._thread:
            # If it came back from a torch operation while Python is being torn down, the process would abort.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            )
            self.join(_PATIENCE_SECONDS)

    def join(self, timeout: float | None = None) -> bool:
        # The garbage collector may close a forgotten loop on the feed's own thread.
        if self._thread is None or self._thread is threading.current_thread() or self.inherited:
            return True
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def take(self) -> Entry:
        if not self._threaded:
            self.peek()
        with _Range("pyloader::wait"):
            self.peek()
            taken = self._tickets.take()
        if not taken:
            raise RuntimeError(_CLOSED)
        return self._entries.popleft()

    def peek(self) -> Entry:
        if self._entries:
            return self._entries[0]
        if not self._threaded and self._tickets.claim():
            self._make_entry(self._inline_mover)
        start = time.perf_counter()
        if not self._tickets.wait():
            raise RuntimeError(_CLOSED)
        entry = self._entries[0]
        if entry.final or not entry.shipment.held_back:  # Else the device still has earlier batches to work on.
            self._seconds["wait"] += time.perf_counter() - start
        return entry

    def _run(self, inference: bool, gradients: bool, enter: Callable[[], None]) -> None:
        """The source runs under the caller's gradient mode and on the caller's stream, as in a plain loop."""

        def open_mover() -> Mover:
            enter()
            return self._open_mover()

        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            # Opened inside the first entry, so that a failure reaches the consumer.
            mover = functools.cache(open_mover)
            while self._claim():
                self._make_entry(mover)
            mover.cache_clear()
            self._stopped()

    def _stopped(self) -> None:
        if self._finish:
            self._finish()

    def drop_entries(self) -> None:
        """Frees what a closed feed had made ahead."""
        while not self.inherited and self._entries and self._tickets.take():
            self._entries.popleft()

    def _claim(self) -> bool:
        while self._exhausted or not self._tickets.claim():
            with self._lock:
                if self._exhausted or not self._wanted:
                    self._running = False
                    return False
        return True

    def _make_entry(self, mover: Callable[[], Mover]) -> None:
        try:
            entry = self._pull_and_move(mover())
        except BaseException as error:
            entry = Entry(error=error, final=True)
        self._exhausted = entry.final
        self._entries.append(entry)
        self._tickets.limit(self._traffic.room)
        self._tickets.put()

    def _pull_and_move(self, mover: Mover) -> Entry:
        start = time.perf_counter()
        with _Range("pyloader::source"):
            pair = self._pull()
        pulled, on_device = time.perf_counter(), self._device_seconds()
        self._seconds["source"] += pulled - start
        if pair is None:
            return Entry(final=True)
        with _Range("pyloader::stage"):
            batch, shipment = mover.move(pair[0])
        self._seconds["stage"] += time.perf_counter() - pulled - (self._device_seconds() - on_device)
        return Entry(batch, shipment, pair[1])

    def _device_seconds(self) -> float:
        return float(self._traffic.copy_seconds + self._traffic.held_seconds)
