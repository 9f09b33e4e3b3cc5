"""A store on loopback that delays each request, and counts the bytes that it sends. It runs as a process of its own."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

COUNTER = "bytes-sent"  # The name under which it answers with its count.


class _Store:
    """It parses little and uses sendfile, since it shares the cores with what is measured."""

    def __init__(self, folder: Path, delay: float) -> None:
        self.files = {path.name: open(path, "rb") for path in folder.iterdir() if path.is_file()}  # noqa: SIM115
        self.delay, self.sent, self.lock = delay, 0, threading.Lock()

    def talk(self, client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with client, client.makefile("rb") as lines, contextlib.suppress(ConnectionError):
            while request := b"".join(iter(lambda: lines.readline().lstrip(b"\r\n"), b"")):
                if self.delay:
                    time.sleep(self.delay)
                self.answer(client, request.decode())

    def answer(self, client: socket.socket, request: str) -> None:
        method, path, _ = request.split(" ", 2)
        name = path.lstrip("/")

        def head(status: str, size: int, more: str = "") -> None:
            client.sendall(f"HTTP/1.1 {status}\r\nContent-Length: {size}\r\n{more}\r\n".encode())

        if name not in self.files:
            body = str(self.sent).encode() if name == COUNTER else b""
            head("200 OK" if body else "404 Not Found", len(body))
            client.sendall(b"" if method == "HEAD" else body)
            return
        descriptor = self.files[name].fileno()
        start, end = 0, (size := os.fstat(descriptor).st_size)
        more = f'Accept-Ranges: bytes\r\nETag: "{size}"\r\nLast-Modified: Wed, 01 Jan 2025 00:00:00 GMT\r\n'
        if span := re.search(r"(?im)^range: *bytes=(\d*)-(\d*)", request):
            start = int(span[1]) if span[1] else max(0, size - int(span[2]))
            end = min(size, int(span[2]) + 1) if span[1] and span[2] else size
            if start >= end:
                head("416 Range Not Satisfiable", 0, f"Content-Range: bytes */{size}\r\n")
                return
            more += f"Content-Range: bytes {start}-{end - 1}/{size}\r\n"
        head("206 Partial Content" if span else "200 OK", end - start, more)
        while start < end and method != "HEAD":
            start += (count := os.sendfile(client.fileno(), descriptor, start, end - start))
            with self.lock:
                self.sent += count


@contextlib.contextmanager
def serving(folder: Path, delay: float) -> Iterator[str]:
    """Gives the folder's URL."""
    command = [sys.executable, "-I", __file__, folder, str(delay)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/"
        finally:
            process.kill()


def bytes_sent(url: str) -> int:
    with urllib.request.urlopen(url + COUNTER) as answer:
        return int(answer.read())


def main() -> None:
    store = _Store(Path(sys.argv[1]), float(sys.argv[2]))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            threading.Thread(target=store.talk, args=(listener.accept()[0],), daemon=True).start()


if __name__ == "__main__":
    main()
