"""The objects under one URL. Every call is retried, and no error repeats a credential."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import operator
import os
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pyloader._util.arguments import integer
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError, DatasetNotFoundError, PyloaderError, StorageError, UsageError
from pyloader.storage.cancellation import Cancelled, IsCancelled, never, pause
from pyloader.storage.ranged_file import Span, scratch
from pyloader.storage.remote.backend import Backend, Busy, Readable, Stat, status_of
from pyloader.storage.remote.file_systems import ArrowBackend, FsspecBackend
from pyloader.storage.remote.urls import HUB_PATH, Address

T = TypeVar("T")

_PIECE_BYTES = 16 << 20  # One request each: long enough to hide its latency, short enough to stop between them.
_UNSIZED_PIECE_BYTES = 1 << 18  # For an object of unknown size, which may be one of millions of small files.
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
_LONGEST_WAIT = 900  # That a store may ask for. The Hub counts requests over five minutes.
_WORTH_RETRYING = (408, 425, 429)
_inherited: list[Backend] = []
_connecting = threading.Lock()


class Store:
    """The objects under one URL, or in a local folder. It connects once in each process."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"storage_options must be a dict, not {type(options).__name__}")
        self.address, self._options = Address(url), dict(options or {})
        self._attempts = integer("storage_options['attempts']", self._options.pop("attempts", 8), 1, 10_000)
        self._timeout = self._options.get("timeout", 10)
        if not isinstance(self._timeout, int | float) or self._timeout <= 0:
            raise UsageError("storage_options['timeout'] must be a number of seconds above 0")
        self._connection: tuple[int, Backend] | None = None
        self._folder: str | None = None
        self.commit: str | None = None  # For a dataset on the Hub that is only read.
        # For each object, the ranges that no attempt could fetch, and their errors. Each loop clears it.
        self.damage: dict[str, dict[Span, str]] = {}

    @classmethod
    def local(cls, folder: str) -> Store:
        store = cls("file:///", {"attempts": 1})
        store._folder = folder
        return store

    def at(self, place: str) -> Store:
        """A store for another folder, as `where` writes it, with the same credentials and commit."""
        other = copy.copy(self)
        other.address = copy.copy(self.address)
        other.address.path = place.partition("://")[2].rstrip("/")
        other.address.whole = other.address.path.join(self.address.whole.rsplit(self.address.path, 1))
        return other

    def pin(self, commits: dict[str, str]) -> Any:
        """On the Hub, fixes the commit. Gives the dataset's card, unless `commits` has that revision."""
        found = HUB_PATH.fullmatch(self.address.path) if self.address.scheme == "hf" else None
        if not found:
            return None
        from pyloader.storage.remote.hub import HubBackend

        key, revision = f"{found['repository']}@{found['revision']}", {}
        if key not in commits:
            revision = self.retrying("read", "", HubBackend(self.address, self._options, self._timeout, None).revision)
            commits[key] = revision["sha"]
        self.commit = commits[key]
        return revision.get("cardData")

    def where(self, name: str) -> str:
        if self._folder:
            return os.path.join(self._folder, name)
        return f"{self.address}/{name}" if name else str(self.address)

    def _once(self, call: Callable[[Backend], T]) -> T:
        with without_forks():
            with _connecting:
                if self._connection is None or self._connection[0] != os.getpid():
                    if self._connection:
                        _inherited.append(self._connection[1])  # Closing it would close the parent's connections.
                    self._connection = os.getpid(), self._connect()
            return call(self._connection[1])

    def _connect(self) -> Backend:
        options = {name: value for name, value in self._options.items() if name != "timeout"}
        if self.address.scheme in ("s3", "s3a"):
            return ArrowBackend(self.address, options, self._timeout)
        if self.address.scheme in ("gs", "gcs"):
            from pyloader.storage.remote.google import GoogleBackend

            return GoogleBackend(self.address, options, self._timeout)
        if self.commit:
            from pyloader.storage.remote.hub import HubBackend

            return HubBackend(self.address, options, self._timeout, self.commit)
        if self.address.scheme in ("http", "https"):
            from pyloader.storage.remote.http import WebBackend

            return WebBackend(self.address, options, self._timeout)
        return FsspecBackend(self.address, self._options, self._folder)

    def retrying(self, verb: str, name: str, attempt: Callable[[], T], is_cancelled: IsCancelled = never) -> T:
        """Calls `attempt` until it succeeds, also after damaged content. A missing object is `DatasetNotFoundError`."""
        for number in itertools.count(1):
            try:
                return attempt()
            except (Cancelled, MemoryError, LocalFailure):
                raise
            except Exception as error:
                if number < max(2, self._attempts) and self._recovers(error):
                    continue
                failure = self._failure(error, verb, self.where(name), number)
                asked = error.seconds if isinstance(error, Busy) else 0
            if failure:
                raise failure  # Out here, so that the original, which may hold credentials, is not its context.
            pause(min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(number - 1, 10)), is_cancelled, asked)
        raise AssertionError

    def _recovers(self, error: Exception) -> bool:
        with contextlib.suppress(Exception), without_forks():
            return self._connection is not None and self._connection[1].recover(error)
        return False

    def _failure(self, error: Exception, verb: str, place: str, attempts: int) -> Exception | None:
        """The error to raise, without credentials. None if another attempt is in order."""
        reason, spent = str(error) or type(error).__name__, attempts >= self._attempts
        if isinstance(error, CorruptDataError):
            return CorruptDataError(f"{reason}. It was fetched {attempts} times") if spent else None
        for secret in self.address.secrets(self._options):
            reason = reason.replace(secret, "***")
        if isinstance(error, PyloaderError):
            return type(error)(reason)
        status, what = status_of(error, place), f"cannot {verb} {place}"
        if status == 404:
            return DatasetNotFoundError(f"{what}: it does not exist (404)")
        if status in (401, 403):
            return StorageError(
                f"{what}: access is denied ({status}). Check the credentials and their rights. {reason}"
            )
        if isinstance(error, Busy) and error.seconds > _LONGEST_WAIT:
            return StorageError(f"{what}: {reason}. The server asks to wait for {error.seconds:.0f} seconds")
        refused = status is not None and status < 500 and status not in _WORTH_RETRYING
        if refused or isinstance(error, ssl.SSLCertVerificationError):
            return StorageError(f"{what}: {reason}")
        return StorageError(f"{what}, after {attempts} attempts: {reason}") if spent else None

    def pieces(self, name: str, size: int, is_cancelled: IsCancelled) -> Iterator[memoryview]:
        """One attempt at an object of this size. Each piece lasts until the next."""
        file, found = self._once(lambda backend: backend.open(name, size))
        with contextlib.closing(file):
            if found not in (None, size):
                raise CorruptDataError(f"{self.where(name)} has {found} bytes, and should have {size}")
            yield from _in_pieces(file, size, is_cancelled)

    def read(self, name: str, parse: Callable[[bytes], T], limit: int) -> T:
        """A small object, which is fetched again if `parse` finds it damaged."""

        def attempt() -> T:
            file, size = self._once(lambda backend: backend.open(name))
            with contextlib.closing(file):
                content, buffer = bytearray(), bytearray(min(size or _UNSIZED_PIECE_BYTES, _PIECE_BYTES))
                while max(len(content), size or 0) <= limit and len(content) != size and (count := _read(file, buffer)):
                    content += buffer[:count]
            if max(len(content), size or 0) > limit:
                raise StorageError(f"{self.where(name)} is past the limit of {limit} bytes")
            return parse(bytes(content))

        return self.retrying("read", name, attempt)

    def range_pieces(self, name: str, start: int, count: int, is_cancelled: IsCancelled) -> Iterator[memoryview]:
        """One attempt at a range. Each piece lasts until the next."""
        with contextlib.closing(self.open_range_once(name, start, count)) as file:
            yield from _in_pieces(file, count, is_cancelled)

    def read_range(self, name: str, start: int, count: int) -> memoryview:
        def attempt() -> memoryview:
            with contextlib.closing(self.open_range_once(name, start, count)) as file:
                return _fill(file, scratch(count))

        return self.retrying("read", name, attempt)

    def fill(self, name: str, start: int, target: memoryview, is_cancelled: IsCancelled) -> None:
        """One attempt at a range, which the caller must check."""
        if is_cancelled():
            raise Cancelled
        file = self._once(lambda backend: backend.open_checked_range(name, start, len(target)))
        with contextlib.closing(file):
            _fill(file, target)

    @property
    def serves_ranges(self) -> bool:
        """False once an answer has shown that a range costs a download from the object's start."""
        return self._connection is None or self._connection[1].serves_ranges

    def stat_once(self, name: str) -> Stat:
        return self._once(lambda backend: backend.stat(name))

    def stat(self, name: str) -> Stat:
        return self._call("read", name, lambda backend: backend.stat(name))

    def listed_size(self, name: str) -> int | None:
        """An object's size, if that is known with no further request."""
        return self._connection and self._connection[1].listed_size(name)

    def open_range_once(self, name: str, start: int, count: int) -> Readable:
        return self._once(lambda backend: backend.open_range(name, start, count))

    def open_at(self, name: str, start: int, size: int | None) -> Readable:
        """One attempt at an object from `start` on. From a server with no ranges, what comes before is dropped."""
        if start and size and self.serves_ranges:
            with contextlib.suppress(UsageError):
                return self.open_range_once(name, start, size - start)
        file, _ = self._once(lambda backend: backend.open(name, size or 0))
        collections.deque(_in_pieces(file, start, never), 0)
        return file

    def _call(self, verb: str, name: str, call: Callable[[Backend], T]) -> T:
        return self.retrying(verb, name, lambda: self._once(call))

    def names(self, *, below: bool = False) -> list[str]:
        names: list[str] = []
        page = None
        while True:
            found, page = self._call("list", "", operator.methodcaller("page_of_names", page, below=below))
            names += found
            if not page:
                return names

    def write(self, name: str, content: Any) -> None:
        self._call("write", name, lambda backend: backend.write(name, memoryview(content)))

    def delete(self, name: str) -> None:
        with contextlib.suppress(DatasetNotFoundError):
            self._call("delete", name, lambda backend: backend.delete(name))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def __repr__(self) -> str:
        return str(self.address)


class LocalFailure(StorageError):
    """This machine could not take a download. Fetching it again would not help."""


class CutShort(ConnectionError):
    """An answer has ended early, or the object is shorter than expected."""


def _in_pieces(file: Readable, size: int, is_cancelled: IsCancelled) -> Iterator[memoryview]:
    buffer = scratch(min(size, _PIECE_BYTES))
    for start in range(0, size, _PIECE_BYTES):
        if is_cancelled():
            raise Cancelled
        yield _fill(file, buffer[: size - start])


def _read(file: Readable, buffer: Any) -> int:
    with without_forks():
        return file.readinto(buffer)


def _fill(file: Readable, buffer: memoryview) -> memoryview:
    done = 0
    while done < len(buffer):
        if not (count := _read(file, buffer[done:])):
            raise CutShort("the body was cut short")
        done += count
    return buffer
