"""Reads an object from its start to its end, as it arrives."""

from __future__ import annotations

import contextlib
import io
from typing import Any

from pyloader._util.forks import without_forks
from pyloader.errors import StorageError
from pyloader.storage.cancellation import IsCancelled
from pyloader.storage.remote.backend import Readable, Stat
from pyloader.storage.remote.store import CutShort, Store


class SequentialFile(io.RawIOBase):
    """After a failure it goes on from the byte that it has reached. `size` is None if the store does not tell it."""

    def __init__(self, store: Store, name: str, size: int | None, is_cancelled: IsCancelled) -> None:
        self._store, self._name, self._size, self._is_cancelled = store, name, size, is_cancelled
        self._position = 0
        self._body: Readable | None = None
        self._first: Stat | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        if self._position == self._size:
            return 0
        wanted = memoryview(buffer)[: None if self._size is None else self._size - self._position]
        count = self._store.retrying("read", self._name, lambda: self._attempt(wanted), self._is_cancelled)
        self._position += count
        return count

    def _attempt(self, buffer: memoryview) -> int:
        try:
            if self._body is None:
                self._check_unchanged()
                self._body = self._store.open_at(self._name, self._position, self._size)
            with without_forks():
                count = self._body.readinto(buffer)
            if not count and self._size is not None:
                raise CutShort("the body was cut short")
            return count
        except BaseException:
            self._disconnect()
            raise

    def _check_unchanged(self) -> None:
        now = self._store.stat_once(self._name)
        self._first = self._first or now
        if now.size != self._size or now.version != self._first.version:
            raise StorageError(f"{self._store.where(self._name)} has changed since its stream was made")

    def _disconnect(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            with contextlib.suppress(Exception):
                body.close()

    def close(self) -> None:
        self._disconnect()
        super().close()
