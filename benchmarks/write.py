"""Samples/s written by one process, with the schema checked. The samples are made before the clock starts."""

from __future__ import annotations

import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.harness import DATA, isolated, print_machine, print_table
from benchmarks.workloads import WORKLOADS

RUNS = 5
BATCH_ROWS = 10_000


def as_tables(samples: list[Any]) -> list[pa.Table]:
    if isinstance(samples[0], dict):
        table = pa.Table.from_pylist(samples)
    else:
        table = pa.table({"tokens": pa.FixedSizeListArray.from_arrays(np.concatenate(samples), len(samples[0]))})
    return [table[start : start + BATCH_ROWS] for start in range(0, len(table), BATCH_ROWS)]


def with_pyloader(samples: list[Any], folder: Path, durable: bool = False) -> Callable[[], None]:
    import pyloader

    def write() -> None:
        with pyloader.Writer(folder, durable=durable) as writer:
            for sample in samples:
                writer.write(sample)

    return write


def with_litdata(samples: list[Any], folder: Path) -> Callable[[], None]:
    from litdata.streaming.writer import BinaryWriter

    def write() -> None:
        writer = BinaryWriter(str(folder), chunk_bytes="64MB")
        for number, sample in enumerate(samples):
            writer.add_item(number, sample)
        writer.done()
        writer.merge()

    return write


def with_mds(samples: list[Any], folder: Path) -> Callable[[], None]:
    from streaming import MDSWriter

    columns = {"id": "int", "score": "float64", "ids": "ndarray:int64", "name": "str"}
    if not isinstance(samples[0], dict):
        columns, samples = {"tokens": "ndarray:int32:1024"}, [{"tokens": row} for row in samples]

    def write() -> None:
        with MDSWriter(out=str(folder), columns=columns, size_limit=64_000_000) as writer:
            for sample in samples:
                writer.write(sample)

    return write


def with_write_batch(samples: list[Any], folder: Path) -> Callable[[], None]:
    import pyloader

    tables = as_tables(samples)

    def write() -> None:
        with pyloader.Writer(folder, durable=False) as writer:
            for table in tables:
                writer.write_batch(table)

    return write


def with_pyarrow(samples: list[Any], folder: Path) -> Callable[[], None]:
    tables = as_tables(samples)

    def write() -> None:
        with pa.OSFile(str(folder / "all.arrow"), "wb") as sink, pa.ipc.new_file(sink, tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)

    return write


WRITERS = {
    "`write`": with_pyloader,
    "`write`, flushed to disk": lambda samples, folder: with_pyloader(samples, folder, durable=True),
    "litdata's `BinaryWriter`": with_litdata,
    "MosaicML's `MDSWriter`": with_mds,
    "`write_batch`": with_write_batch,
    "pyarrow's IPC writer": with_pyarrow,
}


def measure(name: str, workload: str) -> float:
    folder, seconds = DATA / "written", []
    write = WRITERS[name](list(WORKLOADS[workload].samples(WORKLOADS[workload].size)), folder)
    for _ in range(RUNS):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.sync()
        start = time.perf_counter()
        write()
        seconds.append(time.perf_counter() - start)
    shutil.rmtree(folder)
    return WORKLOADS[workload].size / statistics.median(seconds)


def main() -> None:
    print_machine("litdata", "mosaicml-streaming", "pyarrow")
    workloads = ("tokens", "records")
    rows = [[name, *(f"{isolated(measure, name, workload):,.0f}" for workload in workloads)] for name in WRITERS]
    print_table(["samples/s", *workloads], rows)


if __name__ == "__main__":
    main()
