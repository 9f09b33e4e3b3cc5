"""The Hub, Google's JSON API and a web server, on loopback. They count requests and bytes."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import time
import urllib.parse
from unittest import mock

from faulty_proxy import Server


class Store(Server):
    """`commits` has the files of each; the last is the head. The API answers `api_limit` calls, and then 429."""

    def __init__(self, files):
        super().__init__(_Handler)
        self.commits, self.card, self.api_limit, self.latency, self.signature = [files], {}, 500, 0, 0
        self.token, self.refusals, self.seen = None, [], []  # Each request's kind, client, range and bytes.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def running(self):
        """Meanwhile it is the Hub, which tests are otherwise kept from."""
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE="0", HF_ENDPOINT=self.url), super().running():
            yield self

    def count(self, *kinds):
        return sum(kind in kinds for kind, *_ in self.seen)

    @property
    def sent(self):
        return sum(size for *_, size in self.seen)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, kind, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.server.seen.append((kind, self.client_address, self.headers["Range"], len(body)))
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def file(self, files, name):
        if (content := files.get(name)) is None:
            return self.answer("file", 404)
        tag = f'"{hashlib.md5(content[:4096] + content[-4096:]).hexdigest()}"'
        if not self.headers["Range"]:
            return self.answer("file", 200, content, ETag=tag)
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last) + 1 if last else None]
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return self.answer("file", 206, part, ETag=tag, Content_Range=span)

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        path, query = urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query))
        time.sleep(server.latency)
        if server.refusals:
            return self.answer("refused", 429, **server.refusals.pop())
        if found := re.fullmatch(r"/cdn/(\d+)/(.*)", path):
            assert not self.headers["Authorization"]
            signed = int(query["signature"]) == server.signature
            return self.file(server.commits[int(found[1])], found[2]) if signed else self.answer("file", 403)
        if found := re.fullmatch(r"(/api)?/datasets/owner/name/(revision|tree|resolve)/([^/]+)/?(.*)", path):
            return self.hub(found[2], len(server.commits) - 1 if found[3] == "main" else int(found[3]), found[4], query)
        if found := re.fullmatch(r"/storage/v1/b/bucket/o(?:/(.*))?", path):
            return self.google(found[1], query)
        return self.file(server.commits[-1], path[1:])

    def hub(self, verb, commit, path, query):
        server, files = self.server, self.server.commits[commit]
        if self.headers["Authorization"] != (server.token and f"Bearer {server.token}"):
            return self.answer("api", 401)
        if verb == "resolve":
            place = (
                f"http://localhost:{server.port}/cdn/{commit}/{urllib.parse.quote(path)}?signature={server.signature}"
            )
            return self.answer("resolve", 302 if path in files else 404, Location=place)
        if server.count("api") >= server.api_limit:
            return self.answer("api", 429, RateLimit='"api";r=0;t=100000')
        if verb == "revision":
            return self.answer("api", 200, {"sha": f"{commit:040}", "cardData": server.card})
        folder, start = f"{path}/".lstrip("/"), int(query.get("cursor", 0))
        names = [
            n for n in files if n.startswith(folder) and (query["recursive"] == "True" or "/" not in n[len(folder) :])
        ]
        entries = [
            {"type": "file", "path": n, "size": len(files[n]), "oid": hashlib.md5(files[n]).hexdigest()} for n in names
        ]
        link = f'<{server.url}{self.path.partition("&")[0]}&cursor={start + 1000}>; rel="next"' * (
            len(names) > start + 1000
        )
        return self.answer("api", 200, entries[start : start + 1000], Link=link)

    def google(self, name, query):
        files = self.server.commits[-1]
        if query.get("alt") == "media":
            return self.file(files, name)
        if name not in files:
            return self.answer("object", 404 if name else 200, {})
        about = {"name": name, "bucket": "bucket", "size": len(files[name]), "updated": "2026-01-01T00:00:00Z"}
        return self.answer("object", 200, {**about, "generation": 1})

    def log_message(self, *arguments):
        pass
