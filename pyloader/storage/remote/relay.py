"""A helper process for large HTTPS requests, since Python's `ssl` takes the GIL for every 16 KB.

It runs this file, and so imports nothing of the package. It ends when all who could ask it have gone.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import urllib.parse
from typing import Any

import urllib3

_KEPT_CONNECTIONS = 64  # For each host.
_MOST_MESSAGE_BYTES, _PIECE_BYTES = 1 << 16, 1 << 18
_helpers: dict[tuple[str | None, ...], tuple[socket.socket, subprocess.Popen[bytes]]] = {}
_starting = threading.Lock()


@functools.cache
def _connections(_process: int, proxy: str | None) -> urllib3.PoolManager:
    """All stores share them, since a list of files has a store for each folder."""
    if proxy is None:
        manager = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS)
    else:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=url.auth and urllib.parse.unquote(url.auth))
        manager = urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=login, maxsize=_KEPT_CONNECTIONS)
    manager.pool_classes_by_scheme = {name: _unquoting(pool) for name, pool in manager.pool_classes_by_scheme.items()}
    return manager


def _unquoting(pool: Any) -> Any:
    """This class of pools, with connections that unquote a request's target once. See `request_here`."""

    def putrequest(connection: Any, method: str, target: str, **options: Any) -> None:
        pool.ConnectionCls.putrequest(connection, method, urllib.parse.unquote(target), **options)

    connection = type(pool.ConnectionCls.__name__, (pool.ConnectionCls,), {"putrequest": putrequest})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


def request_here(
    method: str, url: str, headers: dict[str, str], timeout: float, proxy: str | None
) -> urllib3.BaseHTTPResponse:
    """urllib3 respells escapes, as %2f, which breaks a signature. So it gets the path and query quoted once more."""
    parts = urllib.parse.urlsplit(url)
    path, query = urllib.parse.quote(parts.path), urllib.parse.quote(parts.query)
    url = parts._replace(path=path, query=query, fragment="").geturl()
    options: dict[str, Any] = dict.fromkeys(("retries", "redirect", "preload_content", "decode_content"), False)
    return _connections(os.getpid(), proxy).request(method, url, headers=headers, timeout=timeout, **options)


def request_there(
    method: str, url: str, headers: dict[str, str], timeout: float, proxy: str | None
) -> urllib3.BaseHTTPResponse | None:
    """None if there is no answer. A request from this process then says why, or succeeds by certificates of its own."""
    trust = tuple(map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(3 * timeout) + 5, 0))
    stream = _Stream(ours)
    try:
        with theirs:
            with _starting:
                if trust not in _helpers:
                    _helpers[trust] = _start()
            message = json.dumps([method, url, headers, timeout, proxy]).encode()
            socket.send_fds(_helpers[trust][0], [message], [theirs.fileno()])
    except (OSError, KeyError):
        _helpers.pop(trust, None)
    with contextlib.suppress(OSError, ValueError):
        status, reason, found = json.loads(stream.read(int.from_bytes(stream.read(4), "little")))
        return urllib3.HTTPResponse(stream, found, status, reason=reason, preload_content=False, decode_content=False)
    stream.close()
    return None


def _start() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}\n"
    code += f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    with theirs:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return ours, subprocess.Popen([sys.executable, "-c", code], stdin=theirs, start_new_session=True, **quiet)  # type: ignore[call-overload]


class _Stream(io.RawIOBase):
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def read(self, size: int = -1, /) -> bytes:
        return self.readall() if size < 0 else self._channel.recv(size, socket.MSG_WAITALL)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._channel:
            self._channel.shutdown(socket.SHUT_RDWR)  # A forked child may hold it too.
        super().close()


def _answer(message: bytes, descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as channel, contextlib.suppress(Exception):
        try:
            with contextlib.closing(response := request_here(*json.loads(message))):
                headers = {
                    name: value for name, value in response.headers.items() if name.lower() != "transfer-encoding"
                }
                head = json.dumps([response.status, response.reason, headers]).encode()
                channel.sendall(len(head).to_bytes(4, "little") + head)
                while piece := response.read(_PIECE_BYTES):
                    channel.sendall(piece)
        finally:
            channel.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    asking = socket.socket(fileno=0)
    while (asked := socket.recv_fds(asking, _MOST_MESSAGE_BYTES, 1))[1]:
        threading.Thread(target=_answer, args=(asked[0], asked[1][0]), daemon=True).start()
