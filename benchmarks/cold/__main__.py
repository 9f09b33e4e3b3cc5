"""Data that is not in memory. Each figure is printed beside its target. At 4 GB, the data takes 27 GB of disk."""

from __future__ import annotations

import argparse
import json
import os
import time
from pathlib import Path

from benchmarks.cold import disk, latency, memory, mixing, warm
from benchmarks.cold.job import Job
from benchmarks.cold.page_cache import evict
from benchmarks.cold.readers import PEERS
from benchmarks.cold.rows import ROW_BYTES
from benchmarks.cold.stores import STORES
from benchmarks.harness import DATA, print_machine


def write(job: Job) -> None:
    for workload, stores in STORES.items():
        for store in stores:
            evict(job.stored(workload, store))
    mixing.stored(job)


PARTS = {
    "disk": disk.run_formats,
    "peers": disk.run_peers,
    "warm": warm.run,
    "memory": memory.run,
    "latency": latency.run_store,
    "mount": latency.run_mount,
    "mixing": mixing.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench cold", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; or write, which only makes the data")
    add("--gigabytes", type=float, default=4, help="the size of each dataset (4)")
    add("--repeats", type=int, default=3, help="the runs of pyloader whose median counts, and the seeds of mixing (3)")
    add("--folder", type=Path, default=DATA / "cold", help="where the data is kept between runs")
    add("--seconds", type=float, default=3, help="the time limit of a peer; pyloader's default gets five times it (3)")
    add("--workloads", nargs="+", choices=ROW_BYTES, default=list(ROW_BYTES))
    add("--formats", nargs="+", choices=disk.FORMATS, default=disk.FORMATS, help="of the part disk")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--loader", type=json.loads, default={}, help='options to try in place of the defaults: {"lanes": 256}')
    add("--dataset", type=json.loads, default={}, help='likewise for Dataset: {"memory_bytes": "32MB"}')
    options = vars(parser.parse_args())
    parts, known = options.pop("parts") or list(PARTS), {**PARTS, "write": write}
    if unknown := set(parts) - known.keys():
        parser.error(f"there is no part {min(unknown)}")
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
    print_machine()
    for part in parts:
        start = time.perf_counter()
        known[part](Job(**options))
        print(f"\n{part} took {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
