"""Web servers, read only. A URL's query, such as a signature, goes with every request."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import ssl
import sys
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

import urllib3

from pyloader.errors import CorruptDataError, StorageError, UsageError
from pyloader.storage.remote import relay
from pyloader.storage.remote.backend import Backend, Busy, Readable, Stat, status_of
from pyloader.storage.remote.urls import Address

MOST_REDIRECTS = 10
_READ_BYTES = 1 << 20  # urllib3 copies what it reads, and holds the GIL meanwhile.
_RELAYED_BYTES = 1 << 17
_PLAIN = "/:@!$&'()*+,;=[]%"  # Besides letters, digits and -._~, these stay as they are in a URL.
_LONE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")
_ENCODINGS = ("gzip", "x-gzip", "deflate")
_MOST_SKIPPED_BYTES = 64 << 20  # To reach a range of an object that the server compresses.
_SPAN = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


def _proxy_for(url: str) -> str | None:
    parts = urllib.parse.urlsplit(url)
    names = f"{parts.scheme}_proxy", "no_proxy"
    return _proxy(parts.scheme, parts.netloc, tuple(map(os.environ.get, (*names, *map(str.upper, names)))))


@functools.lru_cache(1024)
def _proxy(scheme: str, host: str, _variables: tuple[str | None, ...]) -> str | None:
    """urllib goes through the whole environment, which costs as much as the request."""
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


def request(
    method: str, url: str, headers: dict[str, str], timeout: float, *, large: bool = False
) -> urllib3.BaseHTTPResponse:
    url = _LONE_PERCENT.sub("%25", urllib.parse.quote(url, safe=f"{_PLAIN}?#"))
    asked = method, url, headers, timeout, _proxy_for(url)
    try:
        relayed = relay.request_there(*asked) if large and url.startswith("https:") else None
        return relayed or relay.request_here(*asked)
    except urllib3.exceptions.SSLError as error:
        raise error.args[0] if isinstance(error.args[0], ssl.SSLError) else error from None


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urllib.parse.urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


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
        url = urllib.parse.quote(self._path(name), safe=_PLAIN)
        return f"{url}?{self._query}" if self._query else url

    def _trusts(self, url: str) -> bool:
        """Whether our headers, which may be credentials, go with a request for it."""
        return _origin(url) == _origin(self._root)

    def _get(self, name: str, ranges: dict[str, str], *, large: bool = False) -> Body:
        return self._follow(self._url(name), ranges, large=large)

    def _follow(self, url: str, ranges: dict[str, str], *, large: bool = False) -> Body:
        for _ in range(MOST_REDIRECTS):  # Followed here, since each host may have another proxy, or none.
            answer = self._request(url, ranges, large=large)
            if isinstance(answer, Body):
                return answer
            url = answer
        raise StorageError(f"the server of {self._root} answers with endless redirects")

    def _request(self, url: str, ranges: dict[str, str], *, large: bool = False) -> Body | str:
        """The answer, or the URL that it redirects to."""
        headers = (self._headers if self._trusts(url) else {}) | ranges
        response = request("GET", url, headers, self._timeout, large=large)
        body = Body(response, url)
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return body
        body.close()
        if location := response.get_redirect_location():
            return urllib.parse.urljoin(url, location)
        message, seconds = f"HTTP Error {response.status}: {response.reason}", _wait_asked(response)
        raise Busy(message, seconds) if seconds else OSError(message)

    def stat(self, name: str) -> Stat:
        with self._get(name, {"Range": "bytes=0-0"}) as body:
            headers, size = body.response.headers, body.size
        if size is None and (body.is_partial or body.is_compressed):
            with self._get(name, {}) as whole:
                size = whole.skip(sys.maxsize) if whole.is_compressed else whole.size
        tag = headers.get("ETag")
        version = None if not tag or tag.startswith("W/") else tag
        redirect = "" if body.url == self._url(name) else urllib.parse.urlsplit(body.url).path
        return Stat(size, version, headers.get("Last-Modified"), redirect)

    def open(self, name: str, expected: int = 0) -> tuple[Readable, int | None]:
        body = self._get(name, {}, large=expected >= _RELAYED_BYTES)
        return _Continued(body, body.size or 0, functools.partial(self._get_range, name)), body.size

    def open_range(self, name: str, start: int, count: int) -> Readable:
        end = start + max(count, 1)
        return _Continued(self._get_range(name, start, end), end, functools.partial(self._get_range, name))

    def _get_range(self, name: str, start: int, end: int) -> Body:
        """An answer that begins at `start`. Where the server compresses, its ranges count the compressed bytes."""
        try:
            body = self._get(name, {"Range": f"bytes={start}-{end - 1}"}, large=end - start >= _RELAYED_BYTES)
        except OSError as error:
            if status_of(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
        else:
            begins_there = body.span.start == start if body.span else body.is_partial or start == 0
            if begins_there and not body.is_compressed:
                return body
            body.close()
            self.serves_ranges = False
            if not body.is_compressed:
                raise UsageError(f"{self._root} must be read in ranges, and its server does not serve those")
        whole = self._get(name, {})
        self.serves_ranges &= not whole.is_compressed
        if whole.is_compressed and start <= _MOST_SKIPPED_BYTES:
            whole.skip(start)
            return whole
        whole.close()
        if whole.is_compressed:
            raise UsageError(f"{self._path(name)} must be read in ranges. Serve it without a Content-Encoding")
        raise CorruptDataError(f"{self._path(name)} has no byte {start}: it was cut short or replaced")


class Body(io.RawIOBase):
    """The content of one answer, decompressed if the server has compressed it."""

    def __init__(self, response: urllib3.BaseHTTPResponse, url: str) -> None:
        self.response, self.url, self.is_partial = response, url, response.status == HTTPStatus.PARTIAL_CONTENT
        is_gzip = urllib.parse.urlsplit(url).path.endswith((".gz", ".tgz"))  # Servers say so with the same header.
        self.is_compressed = response.headers.get("Content-Encoding", "").lower() in _ENCODINGS and not is_gzip
        response.decode_content = self.is_compressed
        found = _SPAN.fullmatch(response.headers.get("Content-Range", "")) if self.is_partial else None
        self.span = range(int(found[1]), int(found[2]) + 1) if found else None
        total = int(found[3]) if found and found[3] != "*" else None
        self.size = None if self.is_compressed else total if self.is_partial else response.length_remaining

    def readinto(self, buffer: Any, /) -> int:
        return self.response.readinto(memoryview(buffer)[:_READ_BYTES])

    def skip(self, count: int) -> int:
        """Reads past so many bytes at most, and returns how many there were."""
        done = 0
        while done < count and (piece := self.response.read(min(count - done, _READ_BYTES))):
            done += len(piece)
        return done

    def close(self) -> None:
        """The connection is kept if the body was read to its end, or if little is left of it."""
        if (left := self.response.length_remaining) is not None and left <= 4096:
            self.response.drain_conn()
        self.response.close()
        self.response.release_conn()


class _Continued(io.RawIOBase):
    """An answer, and those that follow it up to `end`, if the server gives less than it was asked for."""

    def __init__(self, body: Body, end: int, get_range: Callable[[int, int], Body]) -> None:
        self._body, self._end, self._get_range = body, min(end, body.size or end), get_range

    def readinto(self, buffer: Any, /) -> int:
        while not (count := self._body.readinto(buffer)) and (span := self._body.span) and span.stop < self._end:
            self._body.close()
            self._body = self._get_range(span.stop, self._end)
        return count

    def close(self) -> None:
        self._body.close()
