"""A folder of downloaded files, bounded in size and shared by the processes of a machine.

A file is written, or deleted, under an exclusive lock, and read under a shared one. Nothing marks a file as whole: each
is checked when it is opened, so one that a crash left behind is fetched again, or evicted like any other. The ledger
holds the total size. It is raised before a file is made and lowered after one is deleted, so a crash leaves it too
high, and it is counted afresh whenever room seems to be short.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pyloader import _core
from pyloader._util.locks import Lock, LockFile
from pyloader.errors import CorruptDataError, StorageError
from pyloader.storage.remote.store import IsCancelled, pause

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_NAME = re.compile(r"[0-9a-f]{32}\.chunk")
_BLOCK = 4096
_LARGEST_DEFAULT = 100 * 10**9
_PATIENCE_SECONDS = 120  # With a download in another process that has stopped moving, as under a debugger.
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def room_for(sizes: Iterable[int]) -> int:
    """The bound at which a cache holds files of these sizes."""
    return _BLOCK + sum(map(_on_disk, sizes))


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class Item(Protocol, Generic[T_co]):
    @property
    def key(self) -> str:
        """32 hex digits."""

    @property
    def size(self) -> int: ...

    def open(self, path: Path) -> T_co:
        """Raises `CorruptDataError` if the file is missing or not whole."""

    def download(self, descriptor: int, path: Path, is_cancelled: IsCancelled) -> T_co:
        """Fills the file, and opens it."""


class MemoryFile:
    """A file with no name on any disk, which is gone once it is dropped and unmapped."""

    def __init__(self) -> None:
        self._file = open(_core.memory_file(), "r+b", buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.path = Path(f"/proc/self/fd/{self.descriptor}")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class DiskCache:
    def __init__(self, folder: Path, bound: int | None, least: int) -> None:
        """By default the bound is half of the room on the disk, up to 100 GB, and no less than `least`."""
        self.folder = folder
        self._lock_file: LockFile | None = None
        self._oldest_last: list[tuple[int, str]] | None = None  # From the last count: time of use, and name.
        self._warned = False
        try:
            self._locks()
            if bound is None:
                held = sum(status.st_size for _, status in self._files())
                bound = max(least, min(_LARGEST_DEFAULT, (shutil.disk_usage(folder).free + held) // 2))
        except OSError as error:
            raise self._unusable(error) from None
        self.bound: int = bound

    def _unusable(self, error: OSError) -> StorageError:
        return StorageError(f"cannot keep a cache in {self.folder}: {error}. Pass another cache_dir, on a local disk")

    def _locks(self) -> LockFile:
        if self._lock_file is None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock_file = LockFile(self.folder / ".pyloader-ledger")
        return self._lock_file

    def obtain(self, item: Item[T], is_cancelled: IsCancelled, make_room: Callable[[], object]) -> tuple[T, object]:
        """The opened item, and what keeps its file. `make_room` is asked to let go of files that are not in use.

        If readers hold all the room, the file goes to memory: waiting for them could last for ever.
        """
        try:
            found = self._from_disk(item, is_cancelled, make_room)
        except OSError as error:
            if isinstance(error, StorageError) and error.errno not in _DISK_FULL:
                raise
            if error.errno not in _DISK_FULL:
                raise self._unusable(error) from None
            found = None
        if found:
            return found
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"the cache in {self.folder} cannot hold all the chunks that are being read, so some are kept in "
                f"memory. Raise cache_bytes from {self.bound}, or lower lanes",
                stacklevel=1,
            )
        file = MemoryFile()
        return item.download(file.descriptor, file.path, is_cancelled), file

    def _from_disk(
        self, item: Item[T], is_cancelled: IsCancelled, make_room: Callable[[], object]
    ) -> tuple[T, Lock] | None:
        path, locks = self.folder / f"{item.key}.chunk", self._locks()
        delay, moved, failures = 0.002, time.time(), 0
        while failures < 10 and time.time() - moved < _PATIENCE_SECONDS:
            exclusive = locks.try_lock(item.key, exclusive=True)
            if lock := exclusive or locks.try_lock(item.key, exclusive=False):
                with contextlib.ExitStack() as unless_kept:
                    unless_kept.callback(lock.release)
                    opened = self._open(item, path)
                    if opened is None and exclusive:
                        if not self._create(path, item.size):
                            make_room()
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
            pause(delay := min(2 * delay, 0.05), is_cancelled)
        return None

    @staticmethod
    def _open(item: Item[T], path: Path) -> T | None:
        try:
            os.utime(path)
            return item.open(path)
        except (FileNotFoundError, CorruptDataError):
            return None

    def _download(self, item: Item[T], path: Path, is_cancelled: IsCancelled) -> T:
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
            counted = self._oldest_last is None
            total = (self._count() if counted else self._total()) - _delete(path)
            while total + _on_disk(size) > self.bound:
                if self._oldest_last:
                    total -= self._evict(*self._oldest_last.pop())
                elif counted:
                    self._note(total)
                    return False
                else:
                    total, counted = self._count(), True
            self._note(total + _on_disk(size))
            with open(path, "xb", buffering=0) as file:
                file.truncate(size)
        return True

    def _evict(self, used: int, name: str) -> int:
        """Returns the bytes freed: none if the file is in use, or was used since it was counted."""
        path, lock = self.folder / name, self._locks().try_lock(name, exclusive=True)
        try:
            return _delete(path) if lock and path.stat().st_mtime_ns == used else 0
        except FileNotFoundError:
            return 0
        finally:
            if lock:
                lock.release()

    def _files(self) -> list[tuple[str, os.stat_result]]:
        found = []
        for name in filter(_NAME.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                found.append((name, os.stat(self.folder / name)))
        return found

    def _count(self) -> int:
        files = self._files()
        self._oldest_last = sorted(((status.st_mtime_ns, name) for name, status in files), reverse=True)
        return room_for(status.st_size for _, status in files)

    def _total(self) -> int:
        return int.from_bytes(os.pread(self._locks().descriptor, 8, 0), "little", signed=True)

    def _note(self, total: int) -> None:
        os.pwrite(self._locks().descriptor, total.to_bytes(8, "little", signed=True), 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock_file": None, "_oldest_last": None}


def _delete(path: Path) -> int:
    try:
        size = path.stat().st_size
        path.unlink()
    except FileNotFoundError:
        return 0
    return _on_disk(size)
