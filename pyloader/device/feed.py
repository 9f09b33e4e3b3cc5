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
from pyloader.device import shutdown
from pyloader.device.mover import Mover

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
        finish: Given for a feed that will not be resumed. Called when it stops, on the thread that pulled the items.
    """

    def __init__(
        self,
        pull: Callable[[], tuple[Any, Any] | None],
        depth: int,
        device: torch.device,
        open_mover: Callable[[], Mover],
        finish: Callable[[], None] | None,
    ) -> None:
        self._pull, self._device, self._open_mover, self._finish = pull, device, open_mover, finish
        self._tickets = _core.Tickets(max(depth, 1))
        self._threaded = depth > 0
        self._entries: deque[Entry] = deque()
        self._inline_mover = functools.cache(open_mover)
        self._seconds = {"source": 0.0, "stage": 0.0, "copy": 0.0}
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # Orders the changes to the flags below.
        self._wanted = self._running = self._exhausted = False

    def seconds(self) -> dict[str, float]:
        wait = self._tickets.wait_seconds if self._threaded else sum(self._seconds.values())
        return {**self._seconds, "wait": wait}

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
                stream = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device)
                arguments = self._run, torch.is_inference_mode_enabled(), torch.is_grad_enabled(), stream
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
            taken = self._tickets.take()
        if not taken:
            raise RuntimeError(_CLOSED)
        return self._entries.popleft()

    def peek(self) -> Entry:
        if not self._threaded and not self._entries and self._tickets.claim():
            self._make_entry(self._inline_mover)
        if not self._tickets.wait():
            raise RuntimeError(_CLOSED)
        return self._entries[0]

    def _run(self, inference: bool, gradients: bool, stream: torch.Stream | None) -> None:
        """The source runs under the caller's gradient mode and on the caller's stream, as in a plain loop."""

        def open_mover() -> Mover:
            mover = self._open_mover()
            mover.stager.enter_thread(stream)
            return mover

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
        self._tickets.put()

    def _pull_and_move(self, mover: Mover) -> Entry:
        start = time.perf_counter()
        with _Range("pyloader::source"):
            pair = self._pull()
        pulled, copying = time.perf_counter(), mover.stager.copy_seconds
        self._seconds["source"] += pulled - start
        if pair is None:
            return Entry(final=True)
        with _Range("pyloader::stage"):
            batch, shipment = mover.move(pair[0])
        copying = mover.stager.copy_seconds - copying
        self._seconds["copy"] += copying
        self._seconds["stage"] += time.perf_counter() - pulled - copying
        return Entry(batch, shipment, pair[1])
