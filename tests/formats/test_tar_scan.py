"""The threads that scan tars."""

import contextlib
import http.server
import threading
import time

import pytest

from pyloader import CorruptDataError, Dataset

from faulty_proxy import Server

PIECE, PIECES = bytes(1 << 18), 1000


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves a long tar slowly, and a damaged one once that is under way."""

    def do_GET(self):
        size = {"/bad.tar": 512, "/long.tar": len(PIECE) * PIECES}.get(self.path, 0)
        self.send_response_only(200 if size else 404)
        self.send_header("Content-Length", size)
        self.end_headers()
        if not size or self.headers["Range"]:
            return
        if self.path == "/bad.tar":
            self.server.has_begun.wait(30)
            self.wfile.write(b"x" * size)
            return
        self.server.has_begun.set()
        with contextlib.suppress(ConnectionError):
            for _ in range(PIECES):
                self.wfile.write(PIECE)
                self.server.sent += 1
                time.sleep(0.01)


def test_a_scan_that_ends_early_stops_its_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with Server(Handler).running() as server:
        server.has_begun, server.sent = threading.Event(), 0
        with pytest.raises(CorruptDataError, match=r"bad\.tar"):
            Dataset([f"http://127.0.0.1:{server.port}/{name}.tar" for name in ("bad", "long")])
        assert 0 < server.sent < PIECES
    assert [path.stat().st_size < len(PIECE) for path in tmp_path.rglob("*.chunk")] == [True]
