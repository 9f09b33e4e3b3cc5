"""The wait for the first batch, and peak memory, over the same steps of a dataset and of a manifest of 4 TB."""

from __future__ import annotations

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cold.job import SHARE, Job
from benchmarks.cold.measure import middle, order_of, verdict
from benchmarks.cold.page_cache import evict
from benchmarks.cold.readers import opener
from benchmarks.cold.rows import ROW_BYTES, check_content, check_numbers, numbers_in
from benchmarks.harness import isolated, print_table, record

NAMES = 65_536
FLAT_BYTES = 100e6  # Growth up to this counts as flat. The manifest's own entries need some.


def link(folder: str, source: str) -> None:
    """Lists the source's chunks over and over, as symbolic links."""
    from pyloader.storage.manifest import MANIFEST_NAME, ChunkEntries, read_manifest

    manifest, chunks = read_manifest(Path(source)), []
    for number, chunk in zip(range(NAMES), itertools.cycle(manifest.chunks)):
        chunks.append(dataclasses.replace(chunk, name=f"link-{number:06}.arrow"))
        Path(folder, chunks[-1].name).symlink_to(Path("..", Path(source).name, chunk.name))
    Path(folder, MANIFEST_NAME).write_bytes(dataclasses.replace(manifest, chunks=ChunkEntries(chunks)).encode())


def _memory() -> np.ndarray:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    anonymous, tables, files = (int(fields[key].split()[0]) * 1024 for key in ("RssAnon", "VmPTE", "RssFile"))
    return np.array([anonymous + tables, files])


def measure(workload: str, folder: str, setting: dict[str, Any], rows: int, limit: float) -> dict[str, Any]:
    """`rows` are those that exist. A second loop, which is not measured, checks the samples by their indices."""
    from benchmarks.workloads import WORKLOADS

    open_loader, steps = opener("pyloader", workload), int(SHARE * rows) // WORKLOADS[workload].batch_size
    peak = before = _memory()
    start, loader = time.perf_counter(), open_loader(folder, **setting)
    for step, _ in enumerate(loader, 1):
        if step == 1:
            first = time.perf_counter() - start
        if step % 32 == 1:
            peak = np.maximum(peak, _memory())
        if step >= steps or time.perf_counter() - start > limit:
            break
    memory, mapped = (np.maximum(peak, _memory()) - before).tolist()
    order, indices = order_of(loader), []
    size = len(loader) * WORKLOADS[workload].batch_size
    del loader
    for batch in itertools.islice(open_loader(folder, **setting, index_key="index"), 100):
        check_content(workload, batch)
        indices.append(batch["index"].numpy())
        if not np.array_equal(indices[-1] % rows, numbers_in(workload, batch)):
            raise AssertionError("a sample is not the one that its index names")
    check_numbers(np.concatenate(indices), size)
    return {"first": first, "memory": memory, "mapped": mapped, "steps": step, "order": order, "size": size}


def run(job: Job) -> None:
    """Both start cold. The links soon lead to pages that are in memory, so the speed would say nothing."""
    from pyloader.storage.manifest import read_manifest

    table = []
    for workload in job.workloads:
        real = job.stored(workload)
        linked = job.kept(f"{real.name}-links-{read_manifest(real).identity[:8]}", link, str(real))
        for folder in (real, linked):
            runs = []
            for _ in range(job.few_repeats):  # Memory hardly varies.
                evict(real)
                runs.append(isolated(measure, workload, str(folder), job.ours, job.rows(workload), 5 * job.seconds))
            one, first = middle(runs, "memory"), middle(runs, "first")["first"]
            if folder == real:
                least, most = one["memory"], one["memory"] + FLAT_BYTES
            else:
                record(f"4 TB of {workload}", {"first batch": first, "more memory": (one["memory"] - least) / 1e6})
            row = [f"{workload}, {one['size'] * ROW_BYTES[workload] / 1e9:,.1f} GB", one["order"], f"{one['steps']:,}"]
            row += [f"{first:.2f}", verdict("1", first <= 1), f"{one['memory'] / 1e6:,.0f}"]
            row += [verdict(f"flat, within {FLAT_BYTES / 1e6:.0f}", one["memory"] <= most) if folder == linked else ""]
            table.append([*row, f"{one['mapped'] / 1e6:,.0f}"])
    header = ["growth", "order", "steps", "first batch, s", "target", "RssAnon + VmPTE added, MB", "target"]
    print_table([*header, "RssFile added, MB"], table)
