"""A FUSE mount of a folder that delays each request, and counts the bytes that it gives. It runs as its own process."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

COUNTER = "user.bytes-sent"  # The extended attribute that holds its count.


class NoMount(Exception):
    pass


@contextlib.contextmanager
def mounting(folder: Path, delay: float) -> Iterator[str]:
    """Gives the mount's path. None of it is in the page cache yet."""
    with tempfile.TemporaryDirectory() as place, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", __name__, folder, place, str(delay)]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                while not os.path.ismount(place):
                    if process.poll() is not None:
                        log.seek(0)
                        raise NoMount(" ".join(line.strip() for line in log if not line.startswith((" ", "Trace"))))
                    time.sleep(0.05)
                yield place
            finally:
                process.terminate()  # It unmounts.


def bytes_sent(place: str) -> int:
    return int(os.getxattr(place, COUNTER))


def main() -> None:
    import fuse

    folder, place, delay = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    descriptors = {f"/{path.name}": os.open(path, os.O_RDONLY) for path in folder.iterdir() if path.is_file()}

    class Delayed(fuse.Operations):
        """A look-up, an opening and a read each cost a round trip, as on NFS."""

        sent, lock = 0, threading.Lock()

        def __call__(self, operation: str, *arguments: Any) -> Any:
            if delay and operation in ("getattr", "readdir", "open", "read"):
                time.sleep(delay)
            return super().__call__(operation, *arguments)

        def getattr(self, path: str, handle: int | None = None) -> dict[str, Any]:
            status = os.stat(f"{folder}{path}")
            return {key: getattr(status, key) for key in ("st_mode", "st_nlink", "st_size", "st_mtime", "st_ctime")}

        def getxattr(self, path: str, name: str, position: int = 0) -> bytes:
            if name != COUNTER:
                raise fuse.FuseOSError(errno.ENODATA)
            return b"%20d" % self.sent

        def readdir(self, path: str, handle: int) -> list[str]:
            return [".", "..", *os.listdir(folder)]

        def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
            data = os.pread(descriptors[path], size, offset)
            with self.lock:
                self.sent += len(data)
            return data

    # By default the kernel has only 12 reads in flight, forgets a file's pages at each opening, and its size in 1 s.
    limits = {"max_background": 256, "congestion_threshold": 256, "attr_timeout": 60, "entry_timeout": 60}
    fuse.FUSE(Delayed(), place, foreground=True, ro=True, kernel_cache=True, **limits)


if __name__ == "__main__":
    main()
