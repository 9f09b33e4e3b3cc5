"""Keeps arrays that took a pass over a dataset to work out, for other ranks and later runs."""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.locks import try_to_own
from pyloader._util.native import cache_root
from pyloader.storage.manifest import digest

_MOST_BYTES = 2 << 30


def derived(key: Any, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The key changes whenever the result would. One process computes while the others wait; without a cache, each."""
    path, release = cache_root() / "derived" / digest(key)[:32], None
    try:
        with contextlib.suppress(OSError):
            while (found := _read(path)) is None and not release:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not (release := try_to_own(path.with_suffix(".lock"))):
                    time.sleep(0.05)
            if found is not None:
                return found
        result = compute()
        if release and result.nbytes <= _MOST_BYTES:
            with contextlib.suppress(OSError):
                _write(path, result)
        return result
    finally:
        if release:
            release()


def _checksum(data: Any) -> bytes:
    return _core.crc32c(data).to_bytes(4, "little")


def _read(path: Path) -> NDArray[Any] | None:
    """None also for a file that is damaged, or still being written."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    if data[-4:] != _checksum(memoryview(data)[:-4]) or len(data) <= 4:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))


def _write(path: Path, array: NDArray[Any]) -> None:
    """The files that were used longest ago make room."""
    room = _MOST_BYTES - array.nbytes
    others = [(other.stat(), other) for other in path.parent.iterdir() if not other.suffix]
    for status, other in sorted(others, key=lambda pair: -pair[0].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            other.unlink(missing_ok=True)
    np.save(content := io.BytesIO(), array)
    with path.open("wb") as file:
        file.writelines([content.getbuffer(), _checksum(content.getbuffer())])
