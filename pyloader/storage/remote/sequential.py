"""Reads an object as it arrives, with retries that fetch nothing twice."""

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
        self._position, self._end = 0, size
        self._body: Readable | None = None
        self._first: Stat | None = None
        self._is_checked = False  # Whether the object is known not to have changed.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        wanted = memoryview(buffer).cast("B")[: None if self._end is None else max(0, self._end - self._position)]
        if not wanted:
            return 0
        count = self._store.retrying("read", self._name, lambda: self._attempt(wanted), self._is_cancelled)
        self._position += count
        return count

    def _open(self) -> Readable:
        return self._store.open_at(self._name, self._position, self._size)

    def _attempt(self, buffer: memoryview) -> int:
        try:
            is_fresh = self._body is None
            if not self._is_checked:
                self._check_unchanged()
            body = self._body = self._body or self._open()
            with without_forks():
                count = body.readinto(buffer)
            # With no size, only a second answer that ends at the same byte tells the end from a dropped connection.
            if not count and self._size is None and not is_fresh:
                self._disconnect()
                return self._attempt(buffer)
            if not count and self._size is not None:
                raise CutShort("the body was cut short")
            self._end = self._end if count else self._position
            return count
        except BaseException:
            self._disconnect()
            self._is_checked = False
            raise

    def _check_unchanged(self) -> None:
        now = self._store.stat_once(self._name)
        self._first = self._first or now
        if now.size != self._size or now.version != self._first.version:
            raise StorageError(f"{self._store.where(self._name)} has changed since its stream was made")
        self._is_checked = True

    def _disconnect(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            with contextlib.suppress(Exception):
                body.close()

    def close(self) -> None:
        self._disconnect()
        super().close()


class SeekingFile(SequentialFile):
    """Each read is a request for just that range."""

    def __init__(self, store: Store, name: str, size: int | None, is_cancelled: IsCancelled) -> None:
        if size is None:
            raise StorageError(f"{store.where(name)} must be read in ranges, and its server does not tell its size")
        super().__init__(store, name, size, is_cancelled)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def _open(self) -> Readable:
        return self._store.open_range_once(self._name, self._position, (self._end or 0) - self._position)

    def readinto(self, buffer: Any, /) -> int:
        start, target = self._position, memoryview(buffer).cast("B")
        self._end = min(self._size or 0, start + len(target))
        while super().readinto(target[self._position - start :]):
            pass
        self._disconnect()
        return self._position - start
