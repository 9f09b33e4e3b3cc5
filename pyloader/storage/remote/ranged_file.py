"""An object that is fetched in ranges, which the cache on disk keeps.

A range is checked whenever it is read from the cache. So nothing is locked, anything may be evicted at any time, and
what is kept need not be sound.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyloader import _core
from pyloader.errors import CorruptDataError, DatasetNotFoundError, StorageError, UsageError
from pyloader.storage.cache import DiskCache, Download
from pyloader.storage.cancellation import IsCancelled
from pyloader.storage.ranged_file import Span, mismatch, scratch
from pyloader.storage.remote.backend import status_of
from pyloader.storage.remote.store import CutShort, Store

_AROUND_BYTES = 1 << 20  # A reader that misses is likely to want the neighbours next.
_MOST_WASTED_DOWNLOADS = 3


class RemoteFile:
    """`whole` is the same object as a download, and `advice` says what to do if it is not as expected."""

    def __init__(self, store: Store, name: str, size: int, disk: DiskCache, whole: Download[Any], advice: str) -> None:
        self.name, self.size, self._advice = store.where(name), size, advice
        self._store, self._object, self._disk, self._whole = store, name, disk, whole
        self._served = 0  # Bytes, since the last whole download.
        self._wasted: set[int] = set()  # The ranges for which it was downloaded whole, to little other use.

    def read(
        self, checksums: _core.Checksums, begin: int, end: int, is_ahead: bool, is_cancelled: IsCancelled
    ) -> memoryview:
        first, last = checksums.cover(begin, end)
        for (low, high), error in self._store.damage.get(self.name, {}).copy().items():
            if low < last and first < high:
                raise CorruptDataError(error)
        data = scratch(last - first)
        if not self._is_kept(checksums, first, data):
            try:
                data = self._fetch(checksums, first, data, is_ahead, is_cancelled)
            except UsageError:
                if self._store.serves_ranges:
                    raise
                self._download(checksums, first, data, is_ahead, is_cancelled)
        self._served += len(data)
        return data[begin - first : end - first]

    def _is_kept(self, checksums: _core.Checksums, first: int, data: memoryview) -> bool:
        readers = self._disk.read_range, self._disk.read_download
        return any(read(self._whole.key, first, data) and not checksums.damaged(first, data) for read in readers)

    def _fetch(
        self, checksums: _core.Checksums, first: int, data: memoryview, is_ahead: bool, is_cancelled: IsCancelled
    ) -> memoryview:
        start, stop = first, first + len(data)
        if not is_ahead and self._disk.keeps_ranges:
            start, stop = start - start % _AROUND_BYTES, min(self.size, stop + -stop % _AROUND_BYTES)
        fetched = data if stop - start == len(data) else scratch(stop - start)
        wanted = fetched[first - start :][: len(data)]
        failures: list[set[Span]] = []  # Of each attempt that got an answer.

        def attempt() -> None:
            if not self._store.serves_ranges:
                raise UsageError(f"the server of {self.name} does not serve ranges")
            try:
                self._store.fill(self._object, start, fetched, is_cancelled)
            except OSError as error:
                if isinstance(error, CutShort) or status_of(error, self.name) == 416:
                    self._check_size()
                raise
            if damaged := checksums.damaged(first, wanted):
                failures.append(set(damaged))
                raise CorruptDataError(mismatch(self.name, damaged[0]))

        try:
            self._store.retrying("read", self._object, attempt, is_cancelled)
        except DatasetNotFoundError:
            raise self._lost(f"{self.name} is missing (404). {self._advice}") from None
        except CorruptDataError as error:
            if not failures:  # It has another size.
                raise self._lost(f"{error}. {self._advice}") from None
            for span in set.intersection(*failures):
                self._remember(span, f"{mismatch(self.name, span)}. {self._advice}")
            self._disk.keep_range(self._whole.key, start, fetched)  # The rest of it is sound.
            raise CorruptDataError(f"{error}. {self._advice}") from None
        self._disk.keep_range(self._whole.key, start, fetched)
        if fetched is not data:
            data[:] = wanted  # A view would keep all the rest in memory.
        return data

    def _check_size(self) -> None:
        found = None
        with contextlib.suppress(OSError):
            found = self._store.stat_once(self._object).size
        if found not in (None, self.size):
            raise CorruptDataError(f"{self.name} has {found} bytes, and should have {self.size}")

    def _remember(self, span: Span, message: str) -> None:
        self._store.damage.setdefault(self.name, {})[span] = message

    def _lost(self, message: str) -> CorruptDataError:
        self._remember((0, self.size), message)
        return CorruptDataError(message)

    def _download(
        self, checksums: _core.Checksums, first: int, data: memoryview, is_ahead: bool, is_cancelled: IsCancelled
    ) -> None:
        """From a server that has no ranges. One thread of the machine downloads the object, and the others wait."""

        def read(path: Path) -> Path:
            if not _core.read_if_present(bytes(path), first, data):
                raise CorruptDataError(f"{path} is not whole")
            if damaged := checksums.damaged(first, data):
                raise CorruptDataError(mismatch(self.name, damaged[0]))
            return path

        def count() -> None:
            if 8 * self._served >= self.size:
                self._wasted.clear()
            self._served = 0
            self._wasted |= {first} if is_ahead else set()
            if len(self._wasted) > _MOST_WASTED_DOWNLOADS:
                raise StorageError(
                    f"the server of {self.name} does not serve ranges, and the cache in {self._disk.folder} cannot "
                    "hold all the files that are being read, so each would be downloaded again and again. Raise "
                    f"cache_bytes from {self._disk.bound} to the size of the data, lower lanes, or use a server that "
                    "takes the Range header and sets no Content-Encoding"
                )

        try:
            self._disk.obtain(_ForRange(self._whole, self._whole.key, self._whole.size, read, count), is_cancelled)
        except CorruptDataError as error:
            raise self._lost(str(error)) from None


@dataclass
class _ForRange:
    """A download of which one range is read. `before` may refuse to fetch it."""

    whole: Download[Any]
    key: str
    size: int
    read: Callable[[Path], Path]
    before: Callable[[], None]

    def open(self, path: Path) -> Path:
        return self.read(path)

    def download(self, descriptor: int, path: Path, is_cancelled: IsCancelled) -> Path:
        self.before()
        self.whole.download(descriptor, path, is_cancelled)
        return self.read(path)
