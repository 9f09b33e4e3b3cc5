"""The cache on disk: one folder with one bound on its size, shared by the processes of a machine.

It holds three kinds of entry. A download is a file, `KEY.chunk`. Something that was computed, such as an index, is a
folder, `KEY.vN`. When that goes stale, the next version is built beside it, since a running job may still read it.
Ranges of a download lie in sparse files, `KEY.rN`, one for each segment of it. Those count by the blocks that they
hold, and are written and read with no lock.

Any other entry is written or deleted under an exclusive lock, and used under a shared one. Turning the first lock into
the second publishes it. Readers check what they open, so what a crash left behind is made again, or evicted. An entry's
modification time marks its last use.

The ledger holds the total size. It is raised before a download and lowered after a deletion, so a crash leaves it too
high, and it is counted afresh whenever room seems to be short.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shutil
import stat
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pyloader import _core
from pyloader._util.locks import Lock, LockFile
from pyloader._util.native import cache_root
from pyloader._util.weak_set import WeakSet
from pyloader.errors import CorruptDataError, StorageError
from pyloader.storage.cancellation import IsCancelled, pause
from pyloader.storage.manifest import digest

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_FOLDER = "chunks"  # Under `cache_root()`.
_EARLIER_FOLDERS = ("indexes", "derived")  # Beside it. Earlier releases filled them, and their entries are evicted too.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(chunk|[rv]\d+)")
_BLOCK = 4096
_SEGMENT_BYTES = 8 << 20  # So that what was read long ago can go, while other ranges of its file are in use.
_LARGEST_DEFAULT = 100 * 10**9
_PATIENCE_SECONDS = 120  # With a download in another process that has stopped moving, as under a debugger.
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_given_bounds: dict[Path, int] = {}  # By folder.
_tenants: dict[Path, WeakSet[Tenant]] = {}


def room_for(sizes: Iterable[int]) -> int:
    """The bound at which a cache holds files of these sizes."""
    return _BLOCK + sum(map(_on_disk, sizes))


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class Download(Protocol[T_co]):
    """A remote file that the cache can keep."""

    key: str  # 32 hex digits that change whenever the content does.
    size: int

    def open(self, path: Path) -> T_co:
        """Raises `CorruptDataError` if the file is missing or not whole."""

    def download(self, descriptor: int, path: Path, is_cancelled: IsCancelled) -> T_co:
        """Fills the file, and opens it."""


class Tenant(Protocol):
    """Keeps downloads open, and so locked, in case they are needed again."""

    def release_files(self) -> None:
        """Closes those that are not being read."""


class MemoryFile:
    """A file with no name on any disk, which is gone once it is dropped and unmapped."""

    def __init__(self) -> None:
        self.descriptor = _core.memory_file()
        self.path = Path(f"/proc/self/fd/{self.descriptor}")
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # Threads may still use it at exit.


class Version:
    """The folder of a computed entry. No process deletes it while this object holds it."""

    def __init__(self, cache: DiskCache, path: Path, lock: Lock | None = None) -> None:
        self.cache, self.path, self._lock = cache, path, lock

    def hold(self) -> bool:
        """Marks it as used, and locks it for this process. False if it is being written or deleted."""
        with contextlib.suppress(OSError):  # A cache that is read only can still be read.
            lock = self.cache.try_lock(self.path.name, exclusive=False)
            if lock is None:
                return False
            self._lock = lock
            os.utime(self.path)
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}


class DiskCache:
    """One cache folder. Nothing is created until an entry is.

    By default the bound is half of the room on the disk, up to 100 GB, and no less than `least`.
    """

    def __init__(self, folder: Path, bound: int | None = None, least: int = 0) -> None:
        self.folder, self._least = folder, least
        self._lock_file: LockFile | None = None
        self._oldest_last: list[tuple[int, str]] | None = None  # From the last count: time of use, and name.
        self._warned = False
        self.keeps_ranges = True  # Whether the last attempt to keep one succeeded.
        if bound is not None:
            self.bound = _given_bounds[folder] = bound

    @classmethod
    def for_computed(cls, root: Path) -> DiskCache:
        """The default cache under this root, with the bound that this process last gave it for downloads."""
        return cls(root / DEFAULT_FOLDER, _given_bounds.get(root / DEFAULT_FOLDER))

    @functools.cached_property
    def bound(self) -> int:
        room = shutil.disk_usage(self.folder).free + self._count()
        self._oldest_last = None  # The first write counts under the ledger's lock, and so mends the ledger.
        return max(self._least, min(_LARGEST_DEFAULT, room // 2))

    def prepare(self) -> None:
        """Creates the folder and fixes the bound, or raises `StorageError`."""
        try:
            self._locks()
            self.bound  # noqa: B018
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> StorageError:
        return StorageError(f"cannot keep a cache in {self.folder}: {error}. Pass another cache_dir, on a local disk")

    def _locks(self) -> LockFile:
        if self._lock_file is None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock_file = LockFile(self.folder / ".pyloader-ledger")
        return self._lock_file

    def try_lock(self, name: str, *, exclusive: bool) -> Lock | None:
        """The lock of an entry, or None if it is busy."""
        return self._locks().try_lock(name if name.endswith(".chunk") else digest(name), exclusive=exclusive)

    def add_tenant(self, tenant: Tenant) -> None:
        """For as long as it lives, it is asked to let go when the folder is full."""
        _tenants.setdefault(self.folder, WeakSet()).add(tenant)

    def obtain(self, item: Download[T], is_cancelled: IsCancelled) -> tuple[T, object]:
        """Opens a download, fetching it if need be. Also returns the object that keeps its file from eviction.

        If readers hold all the room, the file goes to memory: waiting for them could last for ever.
        """
        try:
            if found := self._from_disk(item, is_cancelled):
                return found
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise error if isinstance(error, StorageError) else self._unusable(error) from None
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"the cache in {self.folder} cannot hold all the chunks that are being read, so some are kept in "
                f"memory. Raise cache_bytes from {self.bound}, or lower lanes",
                stacklevel=1,
            )
        file = MemoryFile()
        return item.download(file.descriptor, file.path, is_cancelled), file

    def _from_disk(self, item: Download[T], is_cancelled: IsCancelled) -> tuple[T, Lock] | None:
        path = self.folder / f"{item.key}.chunk"
        delay, moved, failures = 0.002, time.time(), 0
        while failures < 10 and time.time() - moved < _PATIENCE_SECONDS:
            exclusive = self.try_lock(path.name, exclusive=True)
            if lock := exclusive or self.try_lock(path.name, exclusive=False):
                with contextlib.ExitStack() as unless_kept:
                    unless_kept.callback(lock.release)
                    opened = self._open(item, path)
                    if opened is None and exclusive:
                        if not self._create(path, item.size):
                            for tenant in _tenants.get(self.folder, ()):
                                tenant.release_files()
                            if not self._create(path, item.size):
                                return None
                        opened = self._download(item, path, is_cancelled)
                    if opened is not None:
                        lock.share() if exclusive else None
                        unless_kept.pop_all()
                        return opened, lock
                failures += 1  # Another reader holds a file that is bad. Most likely it is finding that out too.
            with contextlib.suppress(FileNotFoundError):
                moved = max(moved, path.stat().st_mtime)
            delay = min(2 * delay, 0.05)
            pause(delay, is_cancelled)
        return None

    @staticmethod
    def _open(item: Download[T], path: Path) -> T | None:
        try:
            os.utime(path)
            return item.open(path)
        except (FileNotFoundError, CorruptDataError):
            return None

    def _download(self, item: Download[T], path: Path, is_cancelled: IsCancelled) -> T:
        try:
            with open(path, "r+b", buffering=0) as file:
                return item.download(file.fileno(), path, is_cancelled)
        except BaseException:
            with self._locks().ledger():
                self._note(self._total() - _delete(path))
            raise

    def _create(self, path: Path, size: int) -> bool:
        """Makes an empty file of its full size, if there is room or room can be made."""
        with self._locks().ledger():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._note(self._total() - _delete(path))
            if not self._reserve(_on_disk(size), self.bound):
                return False
            with open(path, "xb", buffering=0) as file:
                file.truncate(size)
        return True

    def read_download(self, key: str, offset: int, target: memoryview) -> bool:
        """Fills `target` from a whole download, if there is one. The caller must check it."""
        return _core.read_if_present(os.fsencode(f"{self.folder}/{key}.chunk"), offset, target)

    def read_range(self, key: str, offset: int, target: memoryview) -> bool:
        """Fills `target` from the ranges that were kept, if they seem to hold it. The caller must check it."""
        return all(_core.read_if_present(*segment) for segment in self._segments(key, offset, target))

    def keep_range(self, key: str, offset: int, data: memoryview) -> None:
        """Does nothing if there is no room, or the disk fails."""
        try:
            self.keeps_ranges = all(self._keep(*segment) for segment in self._segments(key, offset, data))
        except OSError:
            self.keeps_ranges = False
            with contextlib.suppress(OSError):
                self.folder.mkdir(0o700, parents=True)  # The user may have deleted it.

    def _segments(self, key: str, offset: int, data: memoryview) -> Iterator[tuple[bytes, int, memoryview]]:
        while data:
            number, start = divmod(offset, _SEGMENT_BYTES)
            part, data = data[: _SEGMENT_BYTES - start], data[_SEGMENT_BYTES - start :]
            yield os.fsencode(f"{self.folder}/{key}.r{number}"), start, part
            offset += len(part)

    def _keep(self, path: bytes, start: int, data: memoryview) -> bool:
        size = _on_disk(start % _BLOCK + len(data)) + _BLOCK  # The file system may need one more, to list the others.
        with contextlib.ExitStack() as opened:
            with self._locks().ledger():
                if size + _BLOCK > self.bound or not self._reserve(size, self.bound):
                    return False
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                opened.callback(os.close, descriptor)
                os.posix_fallocate(descriptor, start, len(data))  # Any count from now on includes it.
            return os.pwrite(descriptor, data, start) == len(data)

    def latest(self, key: str) -> Version | None:
        """The newest version of a computed entry, held. The caller must check its content."""
        numbers = self._versions(key)
        version = Version(self, self.folder / f"{key}.v{max(numbers, default=0)}")
        return version if numbers and version.hold() else None

    def _versions(self, key: str) -> list[int]:
        names = [path.name for path in self.folder.glob(f"{key}.v*")]
        return [int(name.partition(".v")[2]) for name in filter(_ENTRY_NAME.fullmatch, names)]

    def wait_for_lock(self, name: str) -> Lock:
        """An exclusive lock. That of a bare key lets one process compute the entry while the others wait."""
        while (lock := self.try_lock(name, exclusive=True)) is None:
            time.sleep(0.05)
        return lock

    @contextlib.contextmanager
    def new_version(self, key: str) -> Iterator[Version]:
        """Gives an empty folder to fill, and publishes it unless that raises. The caller holds the key's lock.

        Earlier versions are deleted if nobody uses them. The new one stays while it is held, even past the bound.
        """
        earlier = self._versions(key)
        number = max(earlier, default=0) + 1
        while (lock := self.try_lock(f"{key}.v{number}", exclusive=True)) is None:
            number += 1  # A job still holds this one, which the user has deleted.
        path, made = self.folder / f"{key}.v{number}", False
        try:
            path.mkdir(0o700, parents=True)
            made = True
            yield Version(self, path, lock)
        except BaseException as error:
            shutil.rmtree(path, ignore_errors=True)
            lock.release()
            if isinstance(error, OSError) and (not made or error.errno in _DISK_FULL):
                advice = "Make room there, or set XDG_CACHE_HOME to another folder"
                raise StorageError(error.errno, f"cannot keep an index in {self.folder}: {error}. {advice}") from None
            raise
        with self._locks().ledger():
            for old in earlier:
                self._evict(f"{key}.v{old}")
            self._oldest_last = None
            # Another job may have filled the folder to a larger bound. Then this entry only displaces its own size.
            self._reserve(0, self.bound if self.folder in _given_bounds else max(self.bound, self._total()))
        lock.share()

    def _reserve(self, size: int, bound: int) -> bool:
        """Evicts the least recently used entries until so many more bytes fit, and adds those to the ledger."""
        counted = self._oldest_last is None
        total = self._count() if counted else self._total()
        while total + size > bound:
            if self._oldest_last:
                used, name = self._oldest_last.pop()
                total -= self._evict(name, used)
            elif counted:
                self._note(total)
                return False
            else:
                total, counted = self._count(), True
        self._note(total + size)
        return True

    def _evict(self, name: str, used: int | None = None) -> int:
        """Returns the bytes freed: none if the entry is in use, or was used since it was counted."""
        path, lock = self.folder / name, self.try_lock(name, exclusive=True)
        if lock is None:
            return 0
        try:
            return _delete(path) if used in (None, path.stat().st_mtime_ns) else 0
        except FileNotFoundError:
            return 0
        finally:
            lock.release()

    def _count(self) -> int:
        """Lists the entries by their last use, and returns the bytes that the cache takes."""
        names = list(filter(_ENTRY_NAME.fullmatch, os.listdir(self.folder)))
        if self.folder == cache_root() / DEFAULT_FOLDER:
            for earlier in _EARLIER_FOLDERS:
                names += [f"../{earlier}/{path.name}" for path in (self.folder.parent / earlier).glob("*")]
        uses, total = [], _BLOCK
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.folder / name)
                uses.append((status.st_mtime_ns, name))
                total += _size_of(self.folder / name, status)
        self._oldest_last = sorted(uses, reverse=True)
        return total

    def _total(self) -> int:
        return int.from_bytes(os.pread(self._locks().descriptor, 8, 0), "little", signed=True)

    def _note(self, total: int) -> None:
        os.pwrite(self._locks().descriptor, max(0, total).to_bytes(8, "little", signed=True), 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock_file": None, "_oldest_last": None}


def _size_of(path: Path, status: os.stat_result) -> int:
    if path.suffix.startswith(".r"):
        return _on_disk(512 * status.st_blocks)
    inside = path.rglob("*") if stat.S_ISDIR(status.st_mode) else ()
    return _on_disk(status.st_size) + sum(_on_disk(file.stat().st_size) for file in inside)


def _delete(path: Path) -> int:
    """Returns the bytes freed."""
    try:
        size = _size_of(path, path.stat())
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    except FileNotFoundError:
        return 0
    return size
