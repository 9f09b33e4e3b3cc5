"""Web servers, read only. A URL's query, such as a signature, goes with every request."""

from __future__ import annotations

import functools
import io
import os
import ssl
import urllib.parse
import urllib.request
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import urllib3

from pyloader.errors import UsageError
from pyloader.remote.address import Address
from pyloader.remote.backend import Backend, Readable

_MOST_REDIRECTS = 10
_KEPT_CONNECTIONS = 64  # For each host.
_READ_BYTES = 1 << 20  # urllib3 copies what it reads, and holds the GIL meanwhile.


@functools.cache
def _connections(_process: int, proxy: str | None) -> urllib3.PoolManager:
    """All stores share them, since a list of files has a store for each."""
    if proxy is None:
        return urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS)
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=url.auth and urllib.parse.unquote(url.auth))
    return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=login, maxsize=_KEPT_CONNECTIONS)


def _proxy_for(url: str) -> str | None:
    parts = urllib.parse.urlsplit(url)
    return None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)


class WebBackend(Backend):
    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float) -> None:
        if unknown := set(options) - {"headers"}:
            raise UsageError(
                f"a web server takes the storage_options headers, timeout and attempts, not {min(unknown)}"
            )
        self._address, self._timeout, self._headers = address, timeout, dict(options.get("headers", {}))
        if address.user:
            login = f"{address.user}:{address.password}".encode().decode("latin-1")  # Sent as UTF-8.
            self._headers = {key: value for key, value in self._headers.items() if key.lower() != "authorization"}
            self._headers |= urllib3.make_headers(basic_auth=login)

    def _get(self, name: str, ranges: dict[str, str]) -> _Body:
        url = urllib.parse.quote(f"{self._address}/{name}" if name else str(self._address), safe="/:%[]@+=,;")
        url, headers = f"{url}?{self._address.query}" if self._address.query else url, self._headers | ranges
        for _ in range(_MOST_REDIRECTS + 1):  # Followed here, since each host may have another proxy, or none.
            body = _Body(self._request(url, headers))
            if body.response.status < HTTPStatus.MULTIPLE_CHOICES:
                return body
            body.close()
            if not (location := body.response.get_redirect_location()):
                break
            url, headers = urllib.parse.urljoin(url, location), ranges  # The others may be credentials.
        raise OSError(f"HTTP Error {body.response.status}: {body.response.reason}")

    def _request(self, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        options: dict[str, Any] = dict.fromkeys(("retries", "redirect", "preload_content", "decode_content"), False)
        try:
            pool = _connections(os.getpid(), _proxy_for(url))
            return pool.request("GET", url, headers=headers, timeout=self._timeout, **options)
        except urllib3.exceptions.SSLError as error:
            raise error.args[0] if isinstance(error.args[0], ssl.SSLError) else error from None

    def open(self, name: str) -> tuple[Readable, int | None]:
        body = self._get(name, {})
        return body, body.response.length_remaining

    def open_range(self, name: str, start: int, count: int) -> Readable:
        body = self._get(name, {"Range": f"bytes={start}-{start + max(count, 1) - 1}"})
        if start and body.response.status != HTTPStatus.PARTIAL_CONTENT:
            body.close()
            raise UsageError(f"{self._address} must be read in ranges, and its server does not serve those")
        return body

    def names(self) -> list[str]:
        return []

    def write(self, name: str, content: memoryview) -> None:
        self.delete(name)

    def delete(self, name: str) -> None:
        raise UsageError(f"{self._address} is read only. Write to a folder or an object store, and serve that")


class _Body(io.RawIOBase):
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self.response = response

    def readinto(self, buffer: Any, /) -> int:
        return self.response.readinto(memoryview(buffer)[:_READ_BYTES])

    def close(self) -> None:
        """The connection is kept if the body was read to its end, or if little is left of it."""
        if (left := self.response.length_remaining) is not None and left <= 4096:
            self.response.drain_conn()
        self.response.close()
        self.response.release_conn()
