"""Caches arrays that took a pass over a dataset to work out, such as its rows' lengths."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.native import cache_root
from pyloader.storage.cache import DiskCache
from pyloader.storage.manifest import digest

_FILE_NAME = "array"  # A .npy file, and its checksum.


def derived(key: Any, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The result of `compute`, from the cache on disk if it is there. `key` changes whenever the result would.

    One process computes while the others wait. If the cache cannot be used, each does.
    """
    cache, name = DiskCache.for_computed(cache_root()), digest(key)[:32]
    with contextlib.ExitStack() as computing:
        result = _read(cache, name)
        if result is None:
            with contextlib.suppress(OSError):
                computing.callback(cache.wait_for_lock(name).release)
            result = _read(cache, name)
        if result is None:
            result = compute()
            with contextlib.suppress(OSError):
                _write(cache, name, result)
        return result


def _checksum(data: Any) -> bytes:
    return _core.crc32c(data).to_bytes(4, "little")


def _read(cache: DiskCache, name: str) -> NDArray[Any] | None:
    version = cache.latest(name)
    try:
        data = (version.path / _FILE_NAME).read_bytes() if version else b""
    except OSError:
        return None
    if len(data) <= 4 or data[-4:] != _checksum(memoryview(data)[:-4]):
        return None
    return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))


def _write(cache: DiskCache, name: str, array: NDArray[Any]) -> None:
    if array.nbytes > cache.bound:
        return
    content = io.BytesIO()
    np.save(content, array)
    with cache.new_version(name) as version, (version.path / _FILE_NAME).open("wb") as file:
        file.writelines([content.getbuffer(), _checksum(content.getbuffer())])
