"""A proxy on loopback that records requests, and spoils those that a test picks."""

import contextlib
import http.client
import http.server
import threading
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port, self.closing = self.server_address[1], threading.Event()

    def handle_error(self, request, client_address):
        """Clients hang up when they are cancelled or killed."""

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield self
        finally:
            self.closing.set()
            self.shutdown()
            self.server_close()


class Proxy(Server):
    """`fault(method, name)` gives None, "cut", "flip", "stall", "drop" (the answer) or an HTTP status."""

    def __init__(self, upstream):
        super().__init__(_Handler)
        self.upstream, self.fault = upstream, lambda method, name: None
        self.requests = []  # The method, the object's name, and the bytes of the answer.

    def spoil(self, name, faults, method="GET"):
        """The next requests whose name ends so meet these faults, in turn."""
        faults = iter(faults)
        self.fault = lambda used, asked: next(faults, None) if used == method and asked.endswith(name) else None

    def downloads(self):
        return [(name, size) for method, name, size in self.requests if method == "GET" and name.endswith(".arrow")]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def content(self):
        """As it was sent, in chunks or not."""
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        content, size = b"", None
        while size != 0:
            size = int((line := self.rfile.readline()).partition(b";")[0], 16)
            content += line + self.rfile.read(size + 2)
        return content

    def forward(self):
        name = urllib.parse.unquote(self.path.partition("?")[0].rpartition("/")[2])
        fault, content = self.server.fault(self.command, name), self.content()
        if isinstance(fault, int):
            code = {403: "AccessDenied", 404: "NoSuchKey", 503: "SlowDown"}.get(fault, "Other")
            # Real servers repeat the key in some of their errors.
            body = f"<Error><Code>{code}</Code><Message>{self.headers['Authorization']}</Message></Error>".encode()
            status, headers, body = fault, [("Content-Length", len(body))], body * (self.command != "HEAD")
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                upstream.request(
                    self.command, self.path, content, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                answer = upstream.getresponse()
                status, body = answer.status, bytearray(answer.read())
            headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            headers += [("Content-Length", len(body))] * (answer.getheader("Content-Length") is None)
        self.server.requests.append((self.command, name, len(body)))
        self.close_connection = isinstance(fault, str)
        if fault == "drop":
            return
        if fault == "flip":
            body[len(body) // 2] ^= 4
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.server.closing.wait(60)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass
