"""The start of a shuffled epoch from a cold disk, each run straight after the disk's own."""

from __future__ import annotations

import statistics
from typing import Any

from benchmarks.cold.job import SHARE, SMALLER, Job
from benchmarks.cold.measure import middle, spread, take, verdict
from benchmarks.cold.page_cache import disk_speed, evict
from benchmarks.cold.readers import PEERS
from benchmarks.cold.stores import STORES
from benchmarks.harness import isolated, print_table, record

FORMATS = ["pyloader", "zstd", "npy"]
# The least share of the disk's speed, and the most bytes read for each delivered.
TARGETS = {"tokens": (0.6, 1.5), "records": (0.4, 2)}


def _cold(job: Job, name: str, workload: str, store: str, setting: dict[str, Any], limit: float) -> dict[str, Any]:
    evict(folder := job.stored(workload, store))
    found = isolated(take, name, workload, str(folder), setting, job.rows(workload, store), SHARE, limit)
    evict(folder)  # All the contenders' files together would fill the memory.
    return found


def run_formats(job: Job) -> None:
    table = []
    for workload in job.workloads:
        for store in job.formats:
            if store not in STORES[workload] or (workload, store) == ("records", "npy"):
                continue
            runs = []
            for _ in range(job.repeats):
                disk = disk_speed(job.stored(workload, store))
                found = _cold(job, "pyloader", workload, store, job.ours, 5 * job.seconds)
                runs.append(found | {"disk": disk, "ratio": found["speed"] / disk})
            one, (least, most) = middle(runs, "ratio"), TARGETS[workload]
            first = statistics.median(run["first"] for run in runs)
            row = [workload + ("" if store == "pyloader" else f", {store}"), one["order"], f"{one['share']:.1%}"]
            speeds = {"pyloader": one["speed"] / 1e6, "the disk": one["disk"] / 1e6}
            record(f"cold {row[0]}", speeds | {"bytes read": one["read"], "first batch": first})
            row += [f"{one['speed'] / 1e6:,.0f}", f"{one['disk'] / 1e6:,.0f}"]
            row += [spread(runs, "ratio"), verdict(f"{least}x", one["ratio"] >= least)]
            row += [f"{one['read']:.2f}", verdict(f"{most}", one["read"] <= most)]
            table.append([*row, f"{first:.2f}", verdict("1", first <= 1)])
    header = ["cold", "order", "of an epoch", "MB/s", "the disk", "of the disk", "target"]
    print_table([*header, "bytes read for each", "target", "first batch, s", "target"], table)


def run_peers(job: Job) -> None:
    """One run for each setting. A full shuffle soon has all the data in memory, so its first 2% have a row too."""
    for workload in job.workloads:
        disks, best = [], {}
        for name in ["pyloader", *job.peers]:
            store, settings = (PEERS[name].store, PEERS[name].settings) if name in PEERS else (name, [job.ours])
            if not len(best) % 2:
                disks.append(disk_speed(job.stored(workload)))
            limit = job.seconds * (1 if name in PEERS else 5)
            runs = [_cold(job, name, workload, store, setting, limit) | {"setting": setting} for setting in settings]
            label = {"full": 'pyloader, order="full"', "DataLoader": "DataLoader, a memory map"}.get(name, name)
            label += f", on 1/{SMALLER[workload, store]} of the data" if (workload, store) in SMALLER else ""
            best[name] = [(label, max(runs, key=lambda run: run["speed"]))]
            if name in ("full", "DataLoader") and (early := [run | run["early"] for run in runs if run["early"]]):
                best[name].append((f"{label}, its start", max(early, key=lambda run: run["speed"])))
        disk, ours = statistics.median(disks), best["pyloader"][0][1]["speed"]
        record(f"cold {workload}, peers", {name: pairs[0][1]["speed"] / 1e6 for name, pairs in best.items()})
        table = [["the files, end to end", "", f"{disk / 1e6:,.1f}", "1.000x", f"{ours / disk:.2f}x", "", "", ""]]
        for label, run in (pair for pairs in best.values() for pair in pairs):
            row = [label, f"{run['share']:.1%}", f"{run['speed'] / 1e6:,.1f}", f"{run['speed'] / disk:.3f}x"]
            row += [f"{ours / run['speed']:.2f}x", f"{run['read']:.2f}", f"{run['first']:.2f}"]
            table.append([*row, ", ".join(f"{key}={value}" for key, value in run["setting"].items())])
        header = [f"{workload}, cold", "of an epoch", "MB/s", "of the disk", "pyloader is", "bytes read for each"]
        print_table([*header, "first batch, s", "best setting"], table)
