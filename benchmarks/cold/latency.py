"""`tokens` from a store, and from a mount, with and without a delay for each request. Each cache starts empty."""

from __future__ import annotations

import contextlib
import http.client
import os
import tempfile
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cold import mount, server
from benchmarks.cold.job import SHARE, Job
from benchmarks.cold.measure import middle, spread, take, verdict
from benchmarks.cold.page_cache import files_in
from benchmarks.harness import isolated, print_table, record, warm

DELAY, RANKS = 0.02, 4
_PLAIN_BYTES, _PLAIN_THREADS = 1 << 20, 64


@dataclass(frozen=True)
class Way:
    name: str
    offering: Callable[[Path, float], contextlib.AbstractContextManager[str]]
    bytes_sent: Callable[[str], int]


def _plain_speed(job: Job, place: str) -> float:
    """What the store or the mount gives many threads that only read, for up to two seconds."""
    sizes = {path.name: path.stat().st_size for path in files_in(job.stored("tokens"))}
    spans = sorted((start, name) for name, size in sizes.items() for start in range(0, size, _PLAIN_BYTES))
    began = time.perf_counter()

    def read(own: list[tuple[int, str]]) -> int:
        buffer, total = bytearray(_PLAIN_BYTES), 0
        web = http.client.HTTPConnection(urllib.parse.urlsplit(place).netloc) if place.startswith("http:") else None
        for start, name in own:
            if web:
                web.request("GET", f"/{name}", headers={"Range": f"bytes={start}-{start + _PLAIN_BYTES - 1}"})
                total += web.getresponse().readinto(buffer)
            else:
                with open(Path(place, name), "rb", buffering=0) as file:
                    total += os.preadv(file.fileno(), [buffer], start)
            if time.perf_counter() - began > 2:
                break
        return total

    with ThreadPoolExecutor(_PLAIN_THREADS) as pool:
        total = sum(pool.map(read, (spans[n::_PLAIN_THREADS] for n in range(_PLAIN_THREADS))))
    return total / (time.perf_counter() - began)


def _take(job: Job, way: Way, delay: float, share: float, **options: Any) -> dict[str, Any]:
    warm(folder := job.stored("tokens"))
    with way.offering(folder, delay) as place, tempfile.TemporaryDirectory(dir=job.folder) as cache:
        setting = (
            job.ours | options | {"dataset": job.dataset | ({"cache_dir": cache} if place.startswith("http:") else {})}
        )
        found = isolated(take, "pyloader", "tokens", place, setting, job.rows("tokens"), share, 5 * job.seconds)
        sent = way.bytes_sent(place)
    return found | {"sent": sent / (found["share"] * sum(path.stat().st_size for path in files_in(folder)))}


def _compare(job: Job, way: Way, repeats: int) -> None:
    runs, plain = [], []
    for _ in range(repeats):
        prompt, delayed = (_take(job, way, delay, SHARE) for delay in (0, DELAY))
        runs.append({"pair": (prompt, delayed), "ratio": delayed["speed"] / prompt["speed"]})
    for delay in (0, DELAY):
        with way.offering(job.stored("tokens"), delay) as place:
            plain.append(_plain_speed(job, place))
    one, table = middle(runs, "ratio"), []
    for delay, run, speed in zip((0, DELAY), one["pair"], plain, strict=True):
        row = [f"{delay * 1e3:.0f} ms a request", run["order"], f"{run['share']:.1%}", f"{run['speed'] / 1e6:,.0f}"]
        row += [spread(runs, "ratio"), verdict("0.5x", one["ratio"] >= 0.5)] if delay else ["", ""]
        table.append([*row, f"{run['first']:.2f}", f"{run['sent']:.2f}", f"{speed / 1e6:,.0f}"])
    header = [f"tokens {way.name}", "order", "of an epoch", "MB/s", "of no delay", "target", "first batch, s"]
    print_table([*header, "bytes sent for each", f"{_PLAIN_THREADS} plain readers, MB/s"], table)
    run = _take(job, way, 0, 1, rank=1, world_size=RANKS)
    prompt, delayed = (pair["speed"] / 1e6 for pair in one["pair"])
    record(f"tokens {way.name}", {"pyloader": delayed, "no delay": prompt, "share read": run["sent"]})
    row = [f"one of {RANKS}", f"{run['share'] * RANKS:.0%}", f"{run['sent']:.2f}x", verdict("1.3x", run["sent"] <= 1.3)]
    print_table([f"a rank {way.name}", "of its epoch", "bytes sent, of its share", "target"], [row])


def run_store(job: Job) -> None:
    _compare(job, Way("at a URL", server.serving, server.bytes_sent), job.repeats)


def run_mount(job: Job) -> None:
    try:
        _compare(job, Way("on a mount", mount.mounting, mount.bytes_sent), job.few_repeats)
    except mount.NoMount as reason:
        print(f"\nThe mount is skipped. It needs libfuse 2, fusermount and the use of /dev/fuse: {reason}")
