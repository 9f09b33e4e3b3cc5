"""Views beside the plain dataset, a table's steps beside a table cleaned beforehand, and what views cost to make."""

from __future__ import annotations

import argparse
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import pyloader
from benchmarks.harness import DATA, isolated, print_machine, print_table, side_by_side, warm
from benchmarks.scale import anonymous_bytes
from benchmarks.workloads import WORKLOADS
from pyloader.transforms import Cast, FillNull, Lookup

FOLDER = DATA / "views"
TOKENS = WORKLOADS["tokens"]
TABLE_ROWS, MANY_ROWS = 2_000_000, 100_000_000
CATEGORIES = {f"kind{n}": [f"category-{value}" for value in range(count)] for n, count in enumerate([5, 40, 300, 3000])}
NUMBERS, TIMES = [f"x{n}" for n in range(8)], {"created": "ms", "updated": "ns"}

VIEWS: dict[str, Callable[[Any], Any]] = {
    "the dataset": lambda rows: rows,
    "a 90% split": lambda rows: rows.split([0.9, 0.1])[0],
    "weighted, by row": lambda rows: pyloader.weighted(rows, np.random.default_rng(0).uniform(0.5, 1.5, len(rows))),
    "weighted, by label": lambda rows: pyloader.weighted(rows, by=np.random.default_rng(0).integers(0, 9, len(rows))),
    "a shuffled selection": lambda rows: rows.select(
        np.random.default_rng(0).permutation(len(rows))[len(rows) // 10 :]
    ),
    "a concat of halves": lambda rows: pyloader.concat([rows.select(slice(n, None, 2)) for n in (0, 1)]),
    "torch's Subset": lambda rows: torch.utils.data.random_split(rows, [0.9, 0.1])[0],
}
TABLES = ["cleaned beforehand", "categories as dictionaries", "categories as strings"]


def rate(loader: pyloader.Loader, seconds: float) -> float:
    rates, end = [], time.perf_counter() + seconds
    while len(rates) < 4 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in loader:
            pass
        rates.append(len(loader.dataset) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def read_view(name: str) -> float:
    view = VIEWS[name](pyloader.Dataset(FOLDER / "tokens"))
    return rate(pyloader.Loader(view, TOKENS.batch_size, shuffle=True, device="cpu"), 1)


def read_table(name: str, memory_bytes: str) -> float:
    steps = {column: FillNull(0) for column in NUMBERS} | {column: Cast(torch.int64) for column in TIMES}
    steps |= {column: [Lookup(values), FillNull(-1)] for column, values in CATEGORIES.items()}
    dataset = pyloader.Dataset(FOLDER / f"{name}.parquet", memory_bytes=memory_bytes)
    transforms = None if name == TABLES[0] else steps
    return rate(pyloader.Loader(dataset, 1024, shuffle=True, lanes=4, transforms=transforms, device="cpu"), 1)


def store_tables() -> None:
    random = np.random.default_rng(0)

    def with_nulls(values: Any) -> pa.Array:
        return pa.array(values, mask=random.random(TABLE_ROWS) < 0.1)

    numbers = {name: with_nulls(random.random(TABLE_ROWS, np.float32)) for name in NUMBERS}
    codes = {name: with_nulls(random.integers(0, len(one), TABLE_ROWS, np.int32)) for name, one in CATEGORIES.items()}
    ticks = {name: pa.array(random.integers(10**12, 2 * 10**12, TABLE_ROWS)) for name in TIMES}
    coded = {name: pa.DictionaryArray.from_arrays(codes[name], values) for name, values in CATEGORIES.items()}
    raw = numbers | {name: ticks[name].view(pa.timestamp(unit)) for name, unit in TIMES.items()}
    tables = [
        {name: one.fill_null(0) for name, one in numbers.items()}
        | ticks
        | {name: one.fill_null(-1).cast(pa.int64()) for name, one in codes.items()},
        raw | coded,
        raw | {name: one.dictionary_decode() for name, one in coded.items()},
    ]
    for name, table in zip(TABLES, tables, strict=True):
        pq.write_table(pa.table(table), FOLDER / f"{name}.parquet", row_group_size=50_000)


def make_view(name: str) -> list[float]:
    """Until the first shuffled batch."""
    makers = {
        "split": lambda rows: rows.split([0.9, 0.1])[0],
        "split, stratified": lambda rows: rows.split([0.9, 0.1], stratify="y")[0],
        "filter": lambda rows: rows.filter(pc.field("y") < 5),
        "weighted, by label": lambda rows: pyloader.weighted(rows, by="y"),
    }
    rows = pyloader.Dataset(FOLDER / "many")
    next(iter(pyloader.Loader(rows, 64, device="cpu")))  # Loads the native modules.
    before, start = anonymous_bytes(), time.perf_counter()
    next(loop := iter(pyloader.Loader(makers[name](rows), 64, shuffle=True, device="cpu")))
    found = [time.perf_counter() - start, anonymous_bytes() - before]
    loop.close()
    return found


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def save_shuffled() -> list[float]:
    """The peak counts no mapped file, since the source is read by system calls."""
    rows = pyloader.concat([pyloader.Dataset(FOLDER / "tokens", access="pread")] * 10)
    before, start = peak_bytes(), time.perf_counter()
    pyloader.save(rows, FOLDER / "saved", shuffle=True, mode="overwrite")
    return [time.perf_counter() - start, peak_bytes() - before]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tokens", "tables", "making", "saving"])
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    print_machine("pyarrow")
    if not (FOLDER / "tokens").exists():
        with pyloader.Writer(FOLDER / "tokens") as writer:
            for sample in TOKENS.samples(TOKENS.size):
                writer.write(sample)
    if "tokens" in options.parts:
        warm(FOLDER / "tokens")
        found = side_by_side("views of data", read_view, list(VIEWS), options.rounds)
        print_table(["tokens", "samples/s"], list(zip(VIEWS, found, strict=True)))
    if "tables" in options.parts:
        store_tables()
        found = [
            side_by_side(f"a table in {memory}", read_table, TABLES, options.rounds, memory)
            for memory in ("1GB", "40MB")
        ]
        print_table(["rows/s", "kept in memory", "decoded in each epoch"], list(zip(TABLES, *found, strict=True)))
    if "making" in options.parts:
        with pyloader.Writer(FOLDER / "many", mode="overwrite", chunk_bytes="100kB", durable=False) as writer:
            writer.write_batch({"y": np.random.default_rng(0).integers(0, 10, MANY_ROWS, np.uint8)})
        names = ["split", "split, stratified", "filter", "weighted, by label"]
        rows = [
            [name, f"{seconds:.3f}", f"{size / 1e6:,.0f}"]
            for name in names
            for seconds, size in [isolated(make_view, name)]
        ]
        print_table([f"{MANY_ROWS:,} rows", "to the first batch, s", "memory kept, MB"], rows)
    if "saving" in options.parts:
        seconds, size = isolated(save_shuffled)
        shutil.rmtree(FOLDER / "saved")
        print(f"\nsave(shuffle=True) of {10 * TOKENS.size * 4096 / 1e9:.1f} GB: {seconds:.0f} s, {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
