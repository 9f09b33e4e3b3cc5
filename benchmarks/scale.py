"""How the wait for the first batch, and memory, grow with rows and with chunks. Runs with 256 descriptors."""

from __future__ import annotations

import resource
import shutil
import statistics
import time
from pathlib import Path

import pyloader
from benchmarks.harness import DATA, isolated, print_machine, print_table
from benchmarks.workloads import WORKLOADS

# Workload, multiple of its usual size, chunk_bytes.
CASES = [
    ("tokens", 1, "64MB"),
    ("tokens", 10, "640MB"),
    ("tokens", 10, "64MB"),
    ("records", 1, "64MB"),
    ("records", 10, "640MB"),
    ("records", 1, 35_500),
    ("records", 10, 35_500),
]


def anonymous_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def measure(folder: str, batch_size: int) -> list[float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    list(pyloader.Loader(Path(folder).with_name("warm-up"), 1, device="cpu"))  # Loads the native modules.
    before, start = anonymous_bytes(), time.perf_counter()
    loop = iter(pyloader.Loader(folder, batch_size, shuffle=True, device="cpu"))
    next(loop)
    wait = time.perf_counter() - start
    return [wait, max(anonymous_bytes() for step, _ in enumerate(loop) if step % 100 == 0) - before]


def main() -> None:
    print_machine()
    with pyloader.Writer(DATA / "warm-up", mode="overwrite") as writer:
        writer.write(0)
    rows, folder = [], DATA / "scale"
    for name, multiple, chunk_bytes in CASES:
        workload = WORKLOADS[name]
        with pyloader.Writer(folder, mode="overwrite", chunk_bytes=chunk_bytes) as writer:
            for sample in workload.samples(workload.size * multiple):
                writer.write(sample)
        runs = [isolated(measure, str(folder), workload.batch_size) for _ in range(3)]
        wait, memory = map(statistics.median, zip(*runs, strict=True))
        chunks = len(list(folder.glob("*.arrow")))
        rows.append([name, f"{workload.size * multiple:,}", f"{chunks:,}", f"{wait * 1e3:.1f}", f"{memory / 1e6:.1f}"])
        shutil.rmtree(folder)
    print_table(["workload", "rows", "chunks", "open to first batch, ms", "memory, MB"], rows)


if __name__ == "__main__":
    main()
