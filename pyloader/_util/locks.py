"""File locks that work between both threads and processes. A process's locks are released when it dies.

All are POSIX locks on bytes of a file, so many need one descriptor, and a forked child inherits none. Such locks belong
to the whole process, so a table here tells its threads apart; and closing any descriptor of the file would drop them
all, so each file has one, which stays open.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_EXCLUSIVE = -1


class _Process:
    def __init__(self) -> None:
        # Re-entrant, since the garbage collector may release a lock from inside any other call.
        self.table_guard, self.ledger_guard = threading.RLock(), threading.Lock()
        self.holders: dict[tuple[int, int], int] = {}  # For each descriptor and byte: a count, or _EXCLUSIVE.


_process = _Process()
_descriptors: dict[tuple[int, ...], int] = {}
os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


def _identity(file: Path | int) -> tuple[int, ...]:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return ()
    return status.st_dev, status.st_ino


class LockFile:
    def __init__(self, path: Path) -> None:
        with _process.table_guard:
            if (identity := _identity(path)) not in _descriptors:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                identity = _identity(descriptor)
                _descriptors.setdefault(identity, descriptor)
            self.identity = identity
            self.descriptor = _descriptors[self.identity]

    def close(self) -> None:
        """Closes the file, unless this process holds a lock on it."""
        with _process.table_guard:
            if all(descriptor != self.descriptor for descriptor, _ in list(_process.holders)):
                os.close(_descriptors.pop(self.identity))

    @contextlib.contextmanager
    def ledger(self) -> Iterator[None]:
        """Holds the file's one blocking lock, which is exclusive. The locks of `try_lock` are separate from it."""
        with _process.ledger_guard:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX, 1, 0)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, 0)

    def try_lock(self, key: str, *, exclusive: bool) -> Lock | None:
        """Takes the lock for a hexadecimal key, or returns None if that would have to wait."""
        place = self.descriptor, 1 + int(key[:15], 16)
        with _process.table_guard:
            holders = _process.holders.get(place, 0)
            if holders == _EXCLUSIVE or (holders and exclusive):
                return None
            _process.holders[place] = _EXCLUSIVE if exclusive else holders + 1
            try:
                if not holders:
                    fcntl.lockf(place[0], (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, place[1])
            except OSError as error:
                del _process.holders[place]
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return None
                raise
        return Lock(place)


class Lock:
    """A lock that is held. It is released at the latest when it is garbage-collected."""

    def __init__(self, place: tuple[int, int]) -> None:
        self._place, self._owner = place, os.getpid()

    def share(self) -> None:
        """Turns an exclusive lock into a shared one, with no gap."""
        with _process.table_guard:
            fcntl.lockf(self._place[0], fcntl.LOCK_SH, 1, self._place[1])
            _process.holders[self._place] = 1

    def release(self) -> None:
        owner, self._owner = self._owner, 0
        if owner != os.getpid():
            return
        with _process.table_guard:
            if _process.holders[self._place] > 1:
                _process.holders[self._place] -= 1
            else:
                fcntl.lockf(self._place[0], fcntl.LOCK_UN, 1, self._place[1])
                del _process.holders[self._place]

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # At exit, modules may be gone; so are the locks, soon.
            self.release()


def try_to_own(path: Path) -> Callable[[], None] | None:
    """Locks a file that exists only while it is held. Returns a function that releases it, or None if it is busy."""
    with _process.table_guard:
        while True:
            file = LockFile(path)
            if (lock := file.try_lock("0", exclusive=True)) is None:
                file.close()
                return None
            if _identity(path) == file.identity:  # The last holder may have removed it between our open and our lock.
                break
            lock.release()
            file.close()

    def release() -> None:
        with _process.table_guard, contextlib.closing(file):
            try:
                path.unlink(missing_ok=True)
            finally:
                lock.release()

    return release


def own(path: Path) -> Callable[[], None]:
    """As `try_to_own`, but waits."""
    while not (release := try_to_own(path)):
        time.sleep(0.05)
    return release


def is_ours(path: Path) -> bool:
    """Whether this process holds a lock on the file."""
    with _process.table_guard:
        return any(descriptor == _descriptors.get(_identity(path)) for descriptor, _ in list(_process.holders))
