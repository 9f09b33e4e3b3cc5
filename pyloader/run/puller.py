"""Takes items from a user's iterator, groups them, and pairs each result with the source's state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from pyloader.device.mover import check_paths, snapshot
from pyloader.device.threads import on_the_host
from pyloader.run.loops import AHEAD_BYTES

Snapshot = tuple[Any] | None  # A state may itself be None.


@dataclass(frozen=True)
class Options:
    depth: int
    batch_size: int | None
    collate_fn: Callable[[Any], Any] | None
    keep_on_host: tuple[str, ...]
    copy: bool
    ahead_bytes: int = AHEAD_BYTES


class Puller:
    """It only ever calls `next` on the iterator: some take a second `iter` as a request to start over."""

    def __init__(self, iterator: Iterator[Any], options: Options, state: Callable[[], Any] | None, *, closes: bool):
        self._iterator, self._options, self._state, self._closes = iterator, options, state, closes
        self._unchecked_paths = options.keep_on_host
        self._ending: Exception | None = None  # What cut the last group short. It is raised after that group.

    def read_state(self) -> Snapshot:
        return (copy.deepcopy(self._state()),) if self._state else None

    def pull(self) -> tuple[Any, Snapshot] | None:
        """None once the source has ended."""
        size, collate = self._options.batch_size, self._options.collate_fn
        try:
            item = self._group(size) if size else next(self._iterator)
        except StopIteration:
            return None
        if collate:
            item = collate(item)
        elif size:
            with on_the_host():
                item = default_collate(item)
        if self._unchecked_paths:
            check_paths(item, self._unchecked_paths)
            self._unchecked_paths = ()
        return item, self.read_state()

    def _group(self, size: int) -> list[Any]:
        group: list[Any] = []
        try:
            while len(group) < size and self._ending is None:
                item = next(self._iterator)
                group.append(snapshot(item) if self._options.copy else item)
        except Exception as ending:
            self._ending = ending
        if self._ending is not None and not group:
            raise self._ending
        return group

    def close(self) -> None:
        iterator, self._iterator, self._ending = self._iterator, iter(()), None
        if self._closes and hasattr(iterator, "close"):
            iterator.close()
