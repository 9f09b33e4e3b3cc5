"""One loop of `prefetch`: the source decides when it ends, and the state is the source's after the latest item."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from pyloader.execution import executor as executors
from pyloader.execution.executor import Entry, Executor
from pyloader.execution.jobs.iterable_style import forget_loaded_state
from pyloader.execution.loop import Epoch, Offer
from pyloader.execution.python_threads import ThreadExecutor
from pyloader.loaders.prefetch_reuse import Reuse
from pyloader.loaders.prefetch_source import IteratorWork


@dataclass
class OpenIterator:
    """One iterator of the source, which several loops may share. The note on its queue is the state to report."""

    work: IteratorWork
    executor: ThreadExecutor
    reuse: Reuse
    loops: set[object] = field(default_factory=set)
    is_latest: bool = True  # Whether the next loop could take it up.
    dropped: bool = False  # Whether items were pulled and not handed over.
    is_ahead: bool = False  # From a loop's start until its end, or until the source has been rolled back.

    def drop(self) -> None:
        self.dropped |= self.executor.drop()

    @property
    def is_in_use(self) -> bool:
        return bool(self.loops) and not self.executor.closings

    def roll_back(self) -> None:
        """Undoes the read-ahead of a loop that was left early. It does nothing while the thread is in the source."""
        queue, rollback = self.executor.queue, self.work.rollback
        if not (rollback and self.is_ahead and queue.note) or self.is_in_use:
            return
        if not (queue.inherited or executors.exiting or self.executor.is_working):
            rollback.apply(queue.note.history, self.work.history[-1])
            self.is_ahead = False


class PrefetchEpoch(Epoch):
    def __init__(self, source: object, open_iterator: Callable[[], OpenIterator]) -> None:
        self._source, self._open_iterator = source, open_iterator
        self._opened: OpenIterator | None = None

    def start(self) -> Executor:
        opened, token = self._open_iterator(), object()
        self._executor, self._take = opened.executor, opened.executor.queue.take
        self._opened, self.closings = opened, opened.executor.closings
        self.mark_stopped = functools.partial(opened.loops.discard, token)
        opened.loops.add(token)
        opened.is_ahead = True
        return opened.executor

    def offer(self, entry: Entry) -> Offer:
        return entry.batch, functools.partial(self._take, entry, entry.note)

    def is_over(self) -> bool:
        entry = self._executor.peek(self.closings)
        return entry.final and not entry.error

    def finish(self, final: Entry | None) -> None:
        assert final and self._opened
        self._executor.pause()
        self._take(final, self._executor.queue.note if final.error else None)
        self._opened.is_ahead = False
        if not final.error:
            forget_loaded_state(self._source)

    def leave(self) -> None:
        opened = self._opened
        if opened and not opened.loops:
            opened.executor.pause()
            if opened.reuse is not Reuse.GOES_ON or not opened.is_latest:
                opened.drop()
        if opened and opened.is_latest:
            opened.roll_back()
