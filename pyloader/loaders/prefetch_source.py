"""Takes items from a user's iterator, groups them, and pairs each result with the source's state."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyloader._util import native
from pyloader.execution import collation
from pyloader.execution.python_threads import Work
from pyloader.execution.transfer.to_device import snapshot
from pyloader.loaders.prefetch_rollback import History, Position, Rollback

__reads_by_index__ = True  # So `mix` and `weighted` refuse to be indexed by code that this module calls.

# A rollback takes the last two items again, since a loader may treat a loop of one item as a mere look.
_POSITIONS_KEPT = 3


class Snapshot(NamedTuple):
    state: Any
    history: History


@dataclass(frozen=True)
class PrefetchOptions:
    depth: int
    batch_size: int | None
    collate_fn: Callable[[Any], Any] | None
    keep_on_host: tuple[str, ...]
    copy: bool
    ahead_bytes: int
    rewinds: bool | None


class IteratorWork(Work):
    """Makes the batches of `prefetch`. It never calls `iter` on the iterator, since some would start over.

    What it has pulled stays here until it is in the queue, so an interrupt on the way loses nothing.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        options: PrefetchOptions,
        state: Callable[[], Any] | None,
        rollback: Rollback | None,
        *,
        closes: bool,
    ) -> None:
        self.iterator, self._options, self._state, self._closes = iterator, options, state, closes
        self.rollback = rollback
        self.history: History = ()
        self._count = 0  # The items of this loop that are in the queue, or have been.
        self._items = map(next, itertools.repeat(iterator))
        self._number = -1
        self._pulled: list[Any] = []  # For that number.
        self._ending: Exception | None = None  # What cut the last group short. It is raised after that group.

    def begin(self) -> Snapshot | None:
        """At the start of a loop."""
        self.history, self._count = (), 0
        return self._snapshot(0)

    def _snapshot(self, pulled: int) -> Snapshot | None:
        if not self._state and not self.rollback:
            return None
        state = copy.deepcopy(self._state()) if self._state else None
        if self.rollback:
            position = Position(self._count + pulled, self.rollback.read(state))
            self.history = (*self.history, position)[-_POSITIONS_KEPT:]
        return Snapshot(state, self.history)

    def make(self, number: int) -> tuple[Any, Snapshot | None] | None:
        size = self._options.batch_size
        if number != self._number:
            self._number, self._pulled = number, []
        pulled = self._pull(size or 1, copies=bool(size and self._options.copy))
        if not pulled:
            self._note_end()
            if isinstance(self._ending, StopIteration | None):
                return None
            raise self._ending
        try:
            item = self._item_of(pulled)
        except Exception:
            self._note_end()
            raise
        return item, self._snapshot(len(pulled))

    def _note_end(self) -> None:
        if self.rollback:
            with contextlib.suppress(Exception):  # A source that has ended or failed may have no state to give.
                self._snapshot(len(self._pulled))

    def _item_of(self, pulled: list[Any]) -> Any:
        size, collate = self._options.batch_size, self._options.collate_fn
        if collate:
            return collate(pulled.copy() if size else pulled[0])
        return collation.collate(pulled) if size else pulled[0]

    def _pull(self, size: int, *, copies: bool) -> list[Any]:
        pulled, items, own_last = self._pulled, self._items, native.transfer().own_last
        try:
            if copies and not own_last(pulled):  # An interrupt may have come first.
                pulled[-1] = snapshot(pulled[-1])
            for count in range(len(pulled), size if self._ending is None else 0):
                pulled += itertools.islice(items, 1)  # One step, unlike append(next()).
                if len(pulled) == count:
                    raise StopIteration
                if copies and not own_last(pulled):
                    pulled[-1] = snapshot(pulled[-1])
        except Exception as ending:
            self._ending = ending
        return pulled

    def queued(self) -> None:
        if not self._pulled:
            self._ending = None
        self._count, self._pulled = self._count + len(self._pulled), []

    def forget(self, number: int) -> bool:
        """For an iterator that starts over. Returns whether items were pulled for this number."""
        held = number == self._number and bool(self._pulled)
        self._pulled, self._ending = [], None
        return held

    def rest(self) -> None:
        if self._closes:
            iterator, self.iterator = self.iterator, iter(())
            self._items, self._pulled, self._ending = map(next, ()), [], None
            if hasattr(iterator, "close"):
                iterator.close()
