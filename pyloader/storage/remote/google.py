"""Google Cloud Storage. pyarrow's random access starts each file with an open-ended read, and holds the GIL for it."""

from __future__ import annotations

import functools
import io
import urllib.parse
from collections.abc import Mapping
from typing import Any

from pyloader.storage.remote.backend import Readable, Stat
from pyloader.storage.remote.file_systems import ArrowBackend
from pyloader.storage.remote.http import WebBackend
from pyloader.storage.remote.urls import Address

_HOST = "storage.googleapis.com"
_KEPT_FILES = 64


class GoogleBackend(ArrowBackend):
    """Ranges are plain requests, unless only pyarrow can log in. Its files are then kept open."""

    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(address, options, timeout)
        settings, self._media = self._settings, None
        if (token := settings.get("access_token")) or settings.get("anonymous"):
            scheme, host = settings.get("scheme") or "https", settings.get("endpoint_override") or _HOST
            objects = Address(f"{scheme}://{host}/storage/v1/b/{address.path.partition('/')[0]}/o?alt=media")
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            self._media = WebBackend(objects, {"headers": headers}, timeout)
        self._kept = functools.lru_cache(_KEPT_FILES)(self._fs.open_input_file)

    def open(self, name: str, expected: int = 0) -> tuple[Readable, int | None]:
        return self._fs.open_input_stream(self._path(name), compression=None), None

    def open_range(self, name: str, start: int, count: int) -> Readable:
        if self._media:
            key = self._path(name).partition("/")[2]
            return self._media.open_range(urllib.parse.quote(key, safe=""), start, count)
        try:
            return io.BytesIO(self._kept(self._path(name)).read_at(count, start))
        except OSError:
            self._kept.cache_clear()  # It may have been replaced.
            raise

    open_checked_range = open_range

    def stat(self, name: str) -> Stat:
        info = self._fs.get_file_info(self._path(name))
        if not info.is_file:
            raise FileNotFoundError(name)
        return Stat(info.size, str(info.mtime_ns))
