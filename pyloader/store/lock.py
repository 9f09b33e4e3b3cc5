"""One writer at a time for a folder."""

from __future__ import annotations

import errno
import fcntl
import os
import threading
from pathlib import Path

from pyloader.errors import StorageError

# Record locks die with their process and are not inherited by forked children, which is why we use them. But they do
# not keep one process from itself, and closing any descriptor of the file drops them.
_held: set[tuple[int, Path]] = set()
_guard = threading.Lock()


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / ".pyloader-lock"
        self._key = (os.getpid(), self._path)
        busy = StorageError(f"another writer is at work in {folder}. Wait for it, or write to another folder")
        with _guard:
            if self._key in _held:
                raise busy
            while True:
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
                try:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # The last holder may have removed the file between our open and our lock.
                    if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                        break
                except OSError as error:
                    if error.errno != errno.ENOENT:
                        os.close(self._descriptor)
                        raise busy if error.errno in (errno.EACCES, errno.EAGAIN) else error from None
                os.close(self._descriptor)
            _held.add(self._key)

    def release(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        finally:
            os.close(self._descriptor)
            _held.discard(self._key)
