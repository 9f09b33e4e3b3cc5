"""Runs every kind of loop, with random breaks, resumes and forks, and watches memory, threads and descriptors."""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import random
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

import pyloader
from benchmarks.harness import print_machine, print_table, s3_program
from scripts import s3_server

SIZE, REPORTS = 3000, 10


def sample(i: int) -> dict[str, Any]:
    return {"id": i, "tokens": np.full(1 + i % 300, i, np.int32), "name": f"sample {i}"}


def widened(sample: dict[str, Any]) -> dict[str, Any]:
    return {"id": sample["id"], "tokens": np.full(3000, sample["id"])}


def sources(folder: Path, port: int) -> dict[str, tuple[Callable[[], Any], dict[str, Any]]]:
    """How to open each, and the options that it is read with."""
    url, storage = f"s3://{s3_server.BUCKET}/soak", s3_server.options_for(port)
    shared = {"chunk_bytes": 40_000, "num_workers": 0, "progress": False}
    for place, options in (
        (folder / "plain", {}),
        (folder / "zstd", {"compression": "zstd"}),
        (url, {"storage_options": storage}),
    ):
        pyloader.optimize(sample, range(SIZE), place, **shared, **options)
    pyloader.optimize(
        lambda i: {"id": i, "image": PIL.Image.new("RGB", (30 + i % 50, 40))}, range(SIZE), folder / "png", **shared
    )
    pq.write_table(table := pa.Table.from_pylist(list(map(sample, range(SIZE)))), folder / "a.parquet", 100)
    return {
        "mapped": (lambda: pyloader.Dataset(folder / "plain"), {}),
        "pread": (lambda: pyloader.Dataset(folder / "plain", access="pread"), {}),
        "zstd": (lambda: pyloader.Dataset(folder / "zstd", memory_bytes=1), {"order": "striped"}),
        "s3": (
            lambda: pyloader.Dataset(url, storage_options=storage, cache_dir=folder / "cache", cache_bytes="1.8MB"),
            {"lanes": 4},
        ),
        "parquet": (lambda: pyloader.Dataset(folder / "a.parquet", memory_bytes=1), {"order": "striped"}),
        "table": (lambda: pyloader.Dataset(table), {}),
        "mix": (lambda: pyloader.mix([folder / "plain", folder / "zstd"], [1, 0], length=SIZE), {}),
        "images": (
            lambda: pyloader.Dataset(folder / "png"),
            {"transforms": {"image": pyloader.transforms.RandomResizedCrop(16)}},
        ),
        "functions": (lambda: pyloader.Dataset(folder / "plain"), {"transforms": {"name": len}}),
        "workers": (lambda: pyloader.Dataset(folder / "zstd"), {"num_workers": 1}),
        "map": (
            lambda: pyloader.Dataset(folder / "plain").map(widened),
            {"num_workers": 2, "persistent_workers": True},
        ),
        "DataLoader": (lambda: pyloader.Dataset(folder / "plain").map(widened), {"torch": True}),
    }


def checked(batch: dict[str, Any]) -> list[int]:
    ids = batch["id"].tolist()
    if "tokens" in batch and [int(row[-1]) for row in batch["tokens"]] != ids:
        raise AssertionError(f"the fields of {ids} do not belong together")
    return ids


def in_a_child(work: Callable[[], object]) -> None:
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    deadline = time.monotonic() + 60
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            raise AssertionError(f"the forked child {child} hangs")
        time.sleep(0.002)
    if ended[1]:
        raise AssertionError(f"a forked child ended with the status {ended[1]}")


def one_epoch(draw: random.Random, dataset: Any, options: dict[str, Any], counts: dict[str, int]) -> None:
    """In pieces, each with a loader of another shape."""
    seen: list[int] = []
    state, seed = None, draw.randrange(2**32)

    def new_loader() -> Any:
        if options.get("torch"):
            choices = {"num_workers": draw.randint(1, 2), "persistent_workers": draw.random() < 0.5}
            return pyloader.DataLoader(dataset, 64, shuffle=True, keyed=draw.random() < 0.5, **choices)
        shape = {"batch_size": draw.choice([7, 64, 500]), "depth": draw.choice([None, 0, 1, 8])}
        return pyloader.Loader(dataset, shuffle=True, seed=seed, device="cpu", **shape, **options)

    while len(seen) < SIZE:
        loader = new_loader()
        if state:
            loader.load_state_dict(json.loads(state))
        loop: Iterator[Any] = iter(loader)
        for _, batch in zip(range(draw.randint(1, 40)), loop, strict=False):
            seen += checked(batch)
        if draw.random() < 0.1:  # While the loop's threads are at work.
            in_a_child(lambda: checked(next(iter(new_loader()))))
            counts["forks"] += 1
        state = json.dumps(loader.state_dict())
        draw.choice([loader.close, loop.close, lambda: None])()  # type: ignore[attr-defined]
        counts["loops"] += 1
    if sorted(seen) != list(range(SIZE)):
        raise AssertionError("an epoch did not hold each sample once")


def resources() -> list[int]:
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return [
        int(status["RssAnon"].split()[0]) // 1000,
        int(status["Threads"]),
        len(os.listdir("/proc/self/fd")),
        maps,
        len(multiprocessing.active_children()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes, draw, rows = parser.parse_args().minutes, random.Random(0), []
    print_machine()
    with s3_server.serving(s3_program()) as port, tempfile.TemporaryDirectory() as folder:
        kinds, counts, start = sources(Path(folder), port), {"loops": 0, "forks": 0}, time.monotonic()
        for report in range(1, REPORTS + 1):
            while time.monotonic() - start < minutes * 60 * report / REPORTS:
                opener, options = draw.choice(list(kinds.values()))
                one_epoch(draw, opener(), options, counts)
            rows.append([f"{minutes * report / REPORTS:g}", *(f"{n:,}" for n in (*counts.values(), *resources()))])
            print(*rows[-1], flush=True)
    print_table(["minutes", *counts, "memory, MB", "threads", "descriptors", "maps", "workers"], rows)


if __name__ == "__main__":
    main()
