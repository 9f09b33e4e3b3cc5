"""One loop of `prefetch`, which the source ends, and what a new loop means for the iterator of the last one."""

from __future__ import annotations

import enum
import functools
import inspect
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from pyloader import _core
from pyloader._util.torch_internals import DataLoaderIterator
from pyloader.errors import UsageError
from pyloader.execution import executor as executors
from pyloader.execution.executor import Entry, Executor
from pyloader.execution.jobs.hugging_face_streams import forget_loaded_state
from pyloader.execution.loop import Epoch, Offer
from pyloader.execution.python_threads import ThreadExecutor
from pyloader.loaders.prefetch_source import IteratorWork


class Reuse(enum.Enum):
    """What becomes of an iterator after its loop. That is known or declared, and never guessed."""

    NONE = enum.auto()  # Nobody else holds it, so it ends with its loop.
    GOES_ON = enum.auto()  # If `iter(source)` gives it again, it goes on where it was.
    REWINDS = enum.auto()  # If so, it has started over.
    UNKNOWN = enum.auto()


def never_rewinds(source: Any) -> bool:
    """Whether it is an iterator whose `__iter__` is known to do nothing."""
    method = getattr(type(source), "__iter__", None)
    return _core.has_builtin_iter(source) or method in (DataLoaderIterator.__iter__, io.IOBase.__iter__)


def check_rewinds(source: Any, rewinds: bool | None) -> None:
    if rewinds is None:
        return
    if not isinstance(rewinds, bool):
        raise UsageError(f"rewinds must be True, False or None, not {rewinds!r}")
    method = getattr(type(source), "__iter__", None)
    makes_new = not inspect.isfunction(method) or inspect.isgeneratorfunction(method)
    if makes_new and not hasattr(type(source), "__next__"):
        raise _cannot_apply(source)
    if rewinds and never_rewinds(source):
        raise UsageError(f"rewinds=True cannot apply: a new loop never rewinds a {type(source).__name__}")


def reuse_of(source: Any, iterator: Any, rewinds: bool | None, *, alone: bool) -> Reuse:
    """For the result of `iter(source)`. `alone` says that nothing else refers to it."""
    if rewinds is not None:
        if alone:
            raise _cannot_apply(source)
        return Reuse.REWINDS if rewinds else Reuse.GOES_ON
    if alone:
        return Reuse.NONE
    if isinstance(source, DataLoader) and iterator is getattr(source, "_iterator", None):  # Its workers persist.
        return Reuse.REWINDS
    # A source that keeps a file, or an iterator of torch's, can rewind it.
    if never_rewinds(source) or _core.has_builtin_iter(iterator):
        return Reuse.GOES_ON
    return Reuse.REWINDS if isinstance(source, DataLoader) else Reuse.UNKNOWN


def _cannot_apply(source: Any) -> UsageError:
    return UsageError(
        f"rewinds is for a source that gives every loop the same iterator, and this {type(source).__name__} does not"
    )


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
