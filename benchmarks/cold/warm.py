"""What the default order costs against a full shuffle, when all the data is in the page cache."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cold.job import Job
from benchmarks.cold.measure import middle, order_of, spread, verdict
from benchmarks.cold.readers import opener
from benchmarks.cold.rows import check_content, check_numbers, numbers_in
from benchmarks.harness import isolated, print_table, record, warm


def time_epochs(workload: str, folder: str, setting: dict[str, Any], rows: int, check: bool) -> dict[str, Any]:
    """The first epoch, which verifies the checksums, and then a second's worth. One more is checked, and not timed."""
    open_loader = opener("pyloader", workload)
    warm(Path(folder))
    loader, seconds = open_loader(folder, **setting), []
    while sum(seconds[1:]) < 1:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds.append(time.perf_counter() - start)
    if check:
        numbers = []
        for batch, turn in zip(loader, itertools.cycle(range(101))):
            numbers.append(numbers_in(workload, batch))
            if not turn:
                check_content(workload, batch)
        check_numbers(np.concatenate(numbers), rows)
        if sum(map(len, numbers)) != rows:
            raise AssertionError("the epoch lacked samples")
    return {"rate": rows / float(np.median(seconds[1:])), "first": rows / seconds[0], "order": order_of(loader)}


def run(job: Job) -> None:
    table = []
    for workload in job.workloads:
        folder, runs = str(job.stored(workload)), []
        for round_ in range(job.repeats if workload == "tokens" else job.few_repeats):
            ours, full = (
                isolated(time_epochs, workload, folder, setting, job.rows(workload), not round_)
                for setting in (job.ours, {"order": "full"})
            )
            ratios = {"ratio": ours["rate"] / full["rate"], "first ratio": ours["first"] / full["first"]}
            runs.append(ours | ratios | {"full": full["rate"]})
        one = middle(runs, "ratio")
        record(f"warm {workload}", {"pyloader": one["rate"], "full": one["full"]})
        row = [workload, one["order"], f"{one['rate']:,.0f}", f"{one['full']:,.0f}", spread(runs, "ratio")]
        target = verdict("0.9x", one["ratio"] >= 0.9) if workload == "tokens" else ""
        table.append([*row, target, spread(runs, "first ratio")])
    print_table(["warm", "order", "samples/s", 'under "full"', "ratio", "target", "ratio in the first epoch"], table)
