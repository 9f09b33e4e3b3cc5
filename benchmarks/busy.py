"""What the loader costs a training thread that is busy in Python, and whether it keeps up with one."""

from __future__ import annotations

import argparse
import contextlib
import functools
import http.server
import itertools
import os
import ssl
import tempfile
import threading
import time
import unittest.mock
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import trustme

import pyloader
from benchmarks.contenders import read_pyloader
from benchmarks.harness import DATA, isolated, print_machine, print_table, s3_program, warm
from benchmarks.read import stored
from benchmarks.workloads import WORKLOADS
from scripts import s3_server

BUSY_SECONDS = 6


def beside_python(workload: str, place: str, step_seconds: float, options: dict[str, Any]) -> list[float]:
    """What the loader adds to a step that never lets go of the GIL, the wait in that, and the CPU of an idle second."""

    def step() -> None:
        end = time.thread_time() + step_seconds  # By this clock, time off the core or without the GIL is extra.
        while time.thread_time() < end:
            sum(range(100))

    def added(items: Iterable[Any]) -> float:
        start = time.perf_counter()
        for _ in itertools.islice(items, steps):
            step()
        return (time.perf_counter() - start) / steps - step_seconds

    warm(Path(place))
    steps = round(BUSY_SECONDS / step_seconds)
    alone = added(itertools.count())
    # The stores' cases stand for data that does not fit in memory.
    loader = read_pyloader(workload, pyloader.Dataset(place, **options), order="striped" if options else "auto")
    next(batches := itertools.chain.from_iterable(itertools.repeat(loader)))
    before = loader.stats()["wait_seconds"]
    beside, waited = added(batches), (loader.stats()["wait_seconds"] - before) / steps
    time.sleep(1)
    used = time.process_time()
    time.sleep(1)
    return [step_seconds, beside - alone, waited, time.process_time() - used]


def store_tokens(place: str, options: dict[str, Any]) -> None:
    with pyloader.Writer(place, chunk_bytes="2MB", **options) as writer:
        for batch in pyloader.Loader(stored("pyloader", "tokens"), 1000, device="cpu"):
            writer.write_batch({"tokens": batch})


@contextlib.contextmanager
def https_server(folder: Path) -> Iterator[str]:
    """Serves the folder on loopback, under a certificate that child processes trust."""

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments: Any) -> None:
            pass

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=folder)) as server,
        authority.cert_pem.tempfile() as certificate,
        unittest.mock.patch.dict(os.environ, SSL_CERT_FILE=certificate),
    ):
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None  # A loop that ends drops its downloads.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-stores", action="store_true", help="leave out the local workloads")
    local = [] if parser.parse_args().only_stores else WORKLOADS
    print_machine()
    cases = [(name, name, str(stored("pyloader", name)), {}) for name in local]
    with (
        tempfile.TemporaryDirectory(dir=DATA) as folder,
        s3_server.serving(s3_program()) as port,
        https_server(Path(folder)) as web,
    ):
        url, keys = f"s3://{s3_server.BUCKET}/tokens", {"storage_options": s3_server.options_for(port)}
        for place, options in ((f"{folder}/zstd", {"compression": "zstd"}), (f"{folder}/plain", {}), (url, keys)):
            isolated(store_tokens, place, options)
        cases += [
            ("tokens, zstd", "tokens", f"{folder}/zstd", {"memory_bytes": "128MB"}),
            ("tokens, S3", "tokens", url, {**keys, "cache_dir": f"{folder}/cache"}),
            ("tokens, HTTPS", "tokens", f"{web}/plain", {"cache_dir": f"{folder}/web-cache"}),
        ]
        rows = []
        for label, name, place, options in cases:
            found = isolated(beside_python, name, place, 0.1 if name == "jpeg" else 0.005, options)
            rows.append([label, *(f"{n * 1000:.2f}" for n in found)])
    print_table(["ms", "a step", "the loader adds", "of that, waiting", "CPU in an idle second"], rows)


if __name__ == "__main__":
    main()
