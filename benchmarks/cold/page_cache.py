"""Takes files out of the page cache, reads them plainly, and counts what comes from the disk."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import time
from pathlib import Path

import numpy as np
import psutil


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def _resident_bytes(descriptor: int) -> int:
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as mapped:
        flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), ctypes.c_void_p(flags.ctypes.data)):
            raise OSError("mincore failed")
    return int((flags & 1).sum()) * mmap.PAGESIZE


def evict(folder: Path) -> None:
    """Pages that are dirty, mapped or still being read stay, so this looks at what is left."""
    paths = files_in(folder)
    for _ in range(10):
        os.sync()
        left = 0
        for path in paths:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                left += _resident_bytes(file.fileno())
        if left <= sum(path.stat().st_size for path in paths) / 1000:
            return
        time.sleep(0.2)
    raise SystemExit(f"{left:,} bytes of {folder} stay in memory. Is it on a tmpfs, or in use?")


def bytes_read() -> int:
    """From the disk, by this process and its workers: `read_bytes` of /proc/PID/io."""
    total = psutil.Process().io_counters().read_bytes
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.io_counters().read_bytes
    return total


def disk_speed(folder: Path) -> float:
    """Bytes a second, reading the evicted files from end to end."""
    evict(folder)
    buffer, total, start = bytearray(1 << 20), 0, time.perf_counter()
    for path in files_in(folder):
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                total += count
    return total / (time.perf_counter() - start)
