"""Web servers, read only. A URL's query, such as a signature, goes with every request."""

from __future__ import annotations

import contextlib
import io
import re
import ssl
import urllib.parse
import urllib.request
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import urllib3

from pyloader.errors import UsageError
from pyloader.storage.remote import relay
from pyloader.storage.remote.backend import Backend, Busy, Readable, Stat
from pyloader.storage.remote.urls import Address

_MOST_REDIRECTS = 10
_READ_BYTES = 1 << 20  # urllib3 copies what it reads, and holds the GIL meanwhile.


def _proxy_for(url: str) -> str | None:
    parts = urllib.parse.urlsplit(url)
    return None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)


def request(
    method: str, url: str, headers: dict[str, str], timeout: float, *, large: bool = False
) -> urllib3.BaseHTTPResponse:
    asked = method, url, headers, timeout, _proxy_for(url)
    try:
        return (relay.request_there(*asked) if large and url.startswith("https:") else None) or relay.request_here(
            *asked
        )
    except urllib3.exceptions.SSLError as error:
        raise error.args[0] if isinstance(error.args[0], ssl.SSLError) else error from None


def _wait_asked(response: urllib3.BaseHTTPResponse) -> float:
    """The seconds that the server asks us to wait, by Retry-After or by the Hub's RateLimit."""
    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        if seconds := urllib3.Retry().get_retry_after(response):
            return seconds
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return int(spent[1]) if spent else 0


class WebBackend(Backend):
    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float) -> None:
        if unknown := set(options) - {"headers"}:
            raise UsageError(
                f"a web server takes the storage_options headers, timeout and attempts, not {min(unknown)}"
            )
        self._root, self._query = str(address), address.query
        self._timeout, self._headers = timeout, dict(options.get("headers", {}))
        if address.user:
            login = f"{address.user}:{address.password}".encode().decode("latin-1")  # Sent as UTF-8.
            self._headers = {key: value for key, value in self._headers.items() if key.lower() != "authorization"}
            self._headers |= urllib3.make_headers(basic_auth=login)

    def _url(self, name: str) -> str:
        url = urllib.parse.quote(self._path(name), safe="/:%[]@+=,;")
        return f"{url}?{self._query}" if self._query else url

    def _trusts(self, url: str) -> bool:
        """Whether our headers, which may be credentials, follow a redirect to there."""
        return False

    def _get(self, name: str, ranges: dict[str, str], *, large: bool = False) -> Body:
        return self._follow(self._url(name), ranges, trusted=True, large=large)

    def _follow(self, url: str, ranges: dict[str, str], *, trusted: bool, large: bool = False) -> Body:
        for _ in range(_MOST_REDIRECTS + 1):  # Followed here, since each host may have another proxy, or none.
            body = Body(
                request("GET", url, (self._headers if trusted else {}) | ranges, self._timeout, large=large), url
            )
            if body.response.status < HTTPStatus.MULTIPLE_CHOICES:
                return body
            body.close()
            if not (location := body.response.get_redirect_location()):
                break
            trusted = self._trusts(url := urllib.parse.urljoin(url, location))
        message, seconds = f"HTTP Error {body.response.status}: {body.response.reason}", _wait_asked(body.response)
        raise Busy(message, seconds) if seconds else OSError(message)

    def stat(self, name: str) -> Stat:
        with contextlib.closing(self._get(name, {"Range": "bytes=0-0"})) as body:
            headers, size = body.response.headers, body.response.length_remaining
        if body.response.status == HTTPStatus.PARTIAL_CONTENT:
            total = headers.get("Content-Range", "").rpartition("/")[2]
            size = int(total) if total.isdigit() else self._size_of_whole(name)
        version = headers.get("ETag")
        return Stat(size, None if not version or version.startswith("W/") else version, headers.get("Last-Modified"))

    def _size_of_whole(self, name: str) -> int | None:
        with self._get(name, {}) as body:
            return body.response.length_remaining

    def open(self, name: str, expected: int = 0) -> tuple[Readable, int | None]:
        body = self._get(name, {}, large=expected >= _READ_BYTES)
        return body, body.response.length_remaining

    def open_range(self, name: str, start: int, count: int) -> Readable:
        body = self._get(name, {"Range": f"bytes={start}-{start + max(count, 1) - 1}"}, large=count >= _READ_BYTES)
        if start and body.response.status != HTTPStatus.PARTIAL_CONTENT:
            body.close()
            raise UsageError(f"{self._root} must be read in ranges, and its server does not serve those")
        return body


class Body(io.RawIOBase):
    def __init__(self, response: urllib3.BaseHTTPResponse, url: str) -> None:
        self.response, self.url = response, url

    def readinto(self, buffer: Any, /) -> int:
        return self.response.readinto(memoryview(buffer)[:_READ_BYTES])

    def close(self) -> None:
        """The connection is kept if the body was read to its end, or if little is left of it."""
        if (left := self.response.length_remaining) is not None and left <= 4096:
            self.response.drain_conn()
        self.response.close()
        self.response.release_conn()
