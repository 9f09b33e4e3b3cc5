"""One epoch of a linear model over 100 classes that are stored one after another, under each order."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cold.job import Job
from benchmarks.cold.measure import order_of, verdict
from benchmarks.cold.server import serving
from benchmarks.harness import isolated, print_table, record

ROWS, CLASSES, FEATURES, STEP = 200_000, 100, 32, 256
MEAN_LENGTH = 210  # Of the list that brings a row to 1 KB, and that a Budget goes by.
# With these, a full shuffle ends near 55%. A higher rate forgets sooner, and so widens each gap.
SEPARATION, RATE = 0.49, 0.15
ORDERS = [{"order": "striped", "lanes": 32}, {"order": "striped", "lanes": 256}, {"order": "striped"}]
ORDERS += [{"order": "windowed"}]
# A lane finishes a chunk before it begins another. So one case has the 64 chunks that 4 GB make by default.
WRITERS = {
    "ours": {},
    "many": {"chunk_bytes": ROWS * 1000 // 64},
    "zstd": {"compression": "zstd"},
}
CASES = {
    "our format": "ours",
    "our format, 64 chunks": "many",
    "zstd": "zstd",
    "Parquet": "parquet",
    "at a URL": "ours",
    "under a Budget": "ours",
}


def _features(labels: np.ndarray, seed: int) -> np.ndarray:
    centres = np.random.default_rng(0).standard_normal((CLASSES, FEATURES), np.float32) * SEPARATION
    return centres[labels] + np.random.default_rng(seed).standard_normal((len(labels), FEATURES), np.float32)


def write(folder: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import pyloader

    numbers, random = np.arange(ROWS), np.random.default_rng(3)
    labels, ends = numbers * CLASSES // ROWS, random.integers(1, 2 * MEAN_LENGTH, ROWS).cumsum()
    tokens = pa.LargeListArray.from_arrays(np.append(0, ends), random.integers(0, 50_000, ends[-1], np.int32))
    features = pa.FixedSizeListArray.from_arrays(_features(labels, 1).reshape(-1), FEATURES)
    table = pa.table({"id": numbers, "y": labels, "x": features, "tokens": tokens})
    for name, options in WRITERS.items():
        with pyloader.Writer(Path(folder, name), durable=False, **options) as writer:
            writer.write_batch(table)
    Path(folder, "parquet").mkdir()
    pq.write_table(table, Path(folder, "parquet", "rows.parquet"), row_group_size=250, use_dictionary=False)


def stored(job: Job) -> Path:
    return job.kept(f"classes-{ROWS}-{SEPARATION}", write)


def _train(loader: Any, labels: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, float]:
    """Plain SGD, with the same weight for each sample. It gives the weights, and the mean count of a step's classes."""
    weights, numbers, classes = np.zeros((FEATURES + 1, CLASSES), np.float32), [], []
    for batch in loader:
        ids, x, y = (batch[key].numpy() for key in ("id", "x", "y"))
        if not (np.array_equal(x, features[ids]) and np.array_equal(y, labels[ids])):
            raise AssertionError(f"the batch that begins with sample {ids[0]} has the wrong content")
        numbers.append(ids.copy())
        classes.append(len(np.unique(y)))
        scores = x @ weights[:-1] + weights[-1]
        errors = np.exp(scores - scores.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(y)), y] -= 1
        weights[:-1] -= RATE / STEP * (x.T @ errors)
        weights[-1] -= RATE / STEP * errors.sum(0)
    if not np.array_equal(np.sort(np.concatenate(numbers)), np.arange(ROWS)):
        raise AssertionError("the epoch did not hold each sample once")
    return weights, statistics.mean(classes)


def measure(
    place: str, orders: list[dict[str, Any]], budget: bool, seeds: int, options: dict[str, Any]
) -> list[dict[str, Any]]:
    import pyloader

    labels, asked, found = np.arange(ROWS) * CLASSES // ROWS, np.arange(50_000) % CLASSES, []
    features, test = _features(labels, 1), _features(asked, 2)
    dataset = pyloader.Dataset(place, **options)
    size = pyloader.Budget("tokens", STEP * MEAN_LENGTH) if budget else STEP
    for order in orders:
        runs = []
        for seed in range(seeds):
            loader = pyloader.Loader(dataset, size, shuffle=True, seed=seed, device="cpu", **order)
            weights, classes = _train(loader, labels, features)
            runs.append([100 * np.mean((test @ weights[:-1] + weights[-1]).argmax(1) == asked), classes])
        accuracy, classes = np.mean(runs, 0).tolist()
        lanes = loader.state_dict()["lanes"]
        found.append({"accuracy": accuracy, "classes": classes, "order": order_of(loader), "lanes": lanes})
    return found


def run(job: Job) -> None:
    """A full shuffle is the same in every format, so it runs once, and once more under the Budget."""
    table, worst = [], {}
    for case, store in CASES.items():
        folder, budget = stored(job) / store, case == "under a Budget"
        orders = [{"order": "full"}] * (budget or not table) + ([job.loader] if job.loader else ORDERS)
        reach = serving(folder, 0) if case == "at a URL" else contextlib.nullcontext(str(folder))
        with reach as place, tempfile.TemporaryDirectory(dir=job.folder) as cache:
            ranged = {"memory_bytes": "160MB"}  # Less than the data, which is then read as large data is.
            options = {"zstd": ranged, "at a URL": ranged | {"cache_dir": cache}}.get(case, {})
            found = isolated(measure, place, orders, budget, job.repeats, options | job.dataset)
        for order, one in zip(orders, found, strict=True):
            if not one["lanes"]:
                full = one["accuracy"]
            behind, most = full - one["accuracy"], 1 if one["lanes"] >= 256 else 6
            if "lanes" in order:
                key = f"{order['lanes']} lanes"
                worst[key] = max(behind, worst.get(key, behind))
            row = [case, one["order"] + (", the default" if one["lanes"] and "lanes" not in order else "")]
            row += [f"{one['classes']:.0f}", f"{one['accuracy']:.1f}%", f"{behind:.1f}"]
            table.append([*row, verdict(f"{most}", behind <= most) if one["order"].startswith("striped") else ""])
    record("sorted classes", worst)
    print_table(["sorted classes", "order", "classes in a step", "accuracy", "points behind", "target"], table)
