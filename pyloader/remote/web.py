"""Web servers, read only. A URL's query, such as a signature, goes with every request."""

from __future__ import annotations

import base64
import http.client
import io
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any

from pyloader.errors import UsageError
from pyloader.remote.address import Address
from pyloader.remote.backend import Backend, Readable


class WebBackend(Backend):
    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float) -> None:
        if unknown := set(options) - {"headers"}:
            raise UsageError(
                f"a web server takes the storage_options headers, timeout and attempts, not {min(unknown)}"
            )
        self._address, self._timeout, self._headers = address, timeout, dict(options.get("headers", {}))
        if address.user:
            login = base64.b64encode(f"{address.user}:{address.password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
        self._opener = urllib.request.build_opener()

    def _get(self, name: str, start: int) -> http.client.HTTPResponse:
        url = urllib.parse.quote(f"{self._address}/{name}" if name else str(self._address), safe="/:%[]@+=,;")
        request = urllib.request.Request(f"{url}?{self._address.query}" if self._address.query else url)
        for header, value in self._headers.items():
            request.add_unredirected_header(header, value)  # They may be credentials, which another host must not see.
        if start:
            request.add_header("Range", f"bytes={start}-")
        response: http.client.HTTPResponse = self._opener.open(request, timeout=self._timeout)
        if start and response.status != http.HTTPStatus.PARTIAL_CONTENT:
            response.close()
            raise UsageError(f"{self._address} must be read in ranges, and its server does not serve those")
        return response

    def open(self, name: str) -> tuple[Readable, int | None]:
        response = self._get(name, 0)
        return _Body(response, lambda start: self._get(name, start)), response.length

    def names(self) -> list[str]:
        return []

    def write(self, name: str, content: memoryview) -> None:
        self.delete(name)

    def delete(self, name: str) -> None:
        raise UsageError(f"{self._address} is read only. Write to a folder or an object store, and serve that")


class _Body(io.RawIOBase):
    def __init__(self, response: http.client.HTTPResponse, get_from: Callable[[int], http.client.HTTPResponse]) -> None:
        self._response, self._get_from, self._position = response, get_from, 0

    def readinto(self, buffer: Any, /) -> int:
        self._position += (count := self._response.readinto(buffer))
        return count

    def seek(self, position: int, whence: int = 0, /) -> int:
        if position != self._position:
            self._response.close()
            self._response, self._position = self._get_from(position), position
        return position

    def close(self) -> None:
        self._response.close()
