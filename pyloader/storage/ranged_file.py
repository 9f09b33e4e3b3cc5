"""Files of which ranges are read, each checked against the checksums that it touches."""

from __future__ import annotations

import os
from typing import Protocol

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError
from pyloader.storage.cancellation import IsCancelled

Span = tuple[int, int]  # Its begin and its end.


class RangedFile(Protocol):
    name: str

    def read(
        self, checksums: _core.Checksums, begin: int, end: int, is_ahead: bool, is_cancelled: IsCancelled
    ) -> memoryview:
        """Any thread may call it. Raises `CorruptDataError` or `StorageError`."""


def scratch(size: int) -> memoryview:
    """A buffer from Arrow's pool, which hands out the same pages again. The kernel would clear fresh ones."""
    return memoryview(pa.allocate_buffer(size)).cast("B")


def mismatch(name: str, span: Span) -> str:
    return f"{name} is damaged: bytes {span[0]} to {span[1]} do not match their checksum"


class LocalFile:
    def __init__(self, path: str, size: int, verify: bool) -> None:
        self.name, self._size, self._verify = path, size, verify

    def read(
        self, checksums: _core.Checksums, begin: int, end: int, is_ahead: bool, is_cancelled: IsCancelled
    ) -> memoryview:
        first, last = checksums.cover(begin, end) if self._verify else (begin, end)
        _core.read_range(os.fsencode(self.name), self._size, first, data := scratch(last - first))
        if self._verify and (damaged := checksums.damaged(first, data)):
            raise CorruptDataError(mismatch(self.name, damaged[0]))
        return data[begin - first : end - first]
