"""A small table, and loops over it that must give the same batches however it is stored."""

import contextlib
import os

import numpy as np
import torch

import pyloader
from pyloader import Budget, Loader
from pyloader.transforms import Pad

ROWS, ROW_BYTES = 6000, 1000
_random = np.random.default_rng(0)
WIDE = _random.integers(0, 64, (ROWS, ROW_BYTES), np.uint8)
TOKENS = [_random.integers(0, 50_000, _random.integers(1, 90), np.int32) for _ in range(ROWS)]
SMALL = {"memory_bytes": 400_000}  # The table does not fit, so it is read in ranges.
STRIPED = {"shuffle": True, "seed": 3, "lanes": 4}
ONE_LANE = {**STRIPED, "rank": 2, "world_size": 4}  # Its block fits, also where it is not read ahead.


def written(folder, **options):
    with pyloader.Writer(folder, durable=False, chunk_bytes=1_500_000, **options) as writer:
        for i in range(ROWS):
            meta = {"even": i % 2 == 0, "note": f"row {i}"}
            writer.write({"id": i, "wide": WIDE[i], "tokens": TOKENS[i].tolist(), "meta": meta})
    return folder


def _twice(values):
    return values * 2


def _small_sources(data):
    return pyloader.mix([data.select(range(n, n + 40)) for n in range(0, ROWS, 1500)] + [data], [1] * 5, length=1500)


# How to make a dataset of the table, the batch size, and the loader's options.
LOOPS = {
    "striped": (lambda data: data, 100, STRIPED),
    "stored": (lambda data: data, 100, {}),
    "full": (lambda data: data.select(range(0, ROWS, 20)), 100, {"shuffle": True, "columns": ["id", "tokens"]}),
    "windowed": (lambda data: data, 100, {**STRIPED, "order": "windowed"}),
    "nothing ahead": (lambda data: data, 100, {**ONE_LANE, "depth": 0}),
    "one rank": (lambda data: data, 50, {**STRIPED, "rank": 1, "world_size": 3}),
    "function": (lambda data: data, 100, {**STRIPED, "transforms": {"id": _twice}}),
    "workers": (lambda data: data, 100, {**ONE_LANE, "num_workers": 2}),
    "pack": (lambda data: pyloader.pack(data, "tokens", 257, separator=7), 16, STRIPED),
    "whole pack": (lambda data: pyloader.pack(data, "tokens", 256, split=False, pad=0), 16, STRIPED),
    "pack of a view": (lambda data: pyloader.pack(data.select(range(5, ROWS, 3)), "tokens", 257), 16, STRIPED),
    "budget": (lambda data: data, Budget("tokens", 4000), {**STRIPED, "transforms": {"tokens": Pad(0)}}),
    "weighted": (lambda data: pyloader.weighted(data, np.arange(ROWS) % 4, length=2000), 100, STRIPED),
    "permuted view": (lambda data: data.select(np.random.default_rng(1).permutation(ROWS)[:1500]), 100, STRIPED),
    "concat": (lambda data: pyloader.concat(data.split([0.1, 0.2, 0.7])[:2]), 100, STRIPED),
    "small sources": (_small_sources, 100, STRIPED),
}


def batches(data, loop="striped", **changes):
    make, size, options = LOOPS[loop]
    return list(Loader(make(data), size, device="cpu", **options | changes))


def _plain(value):
    """It runs no kernel of torch's, whose threads a forked child lacks."""
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    return value.tolist() if isinstance(value, pyloader.Ragged) else value


def assert_same_batches(found, expected):
    assert len(found) == len(expected) > 0
    assert not [step for step, batch in enumerate(found) if _plain(batch) != _plain(expected[step])]


def skipping(data, name, **options):
    """The batches of a loop that skips some rows, all for a reason that names this file."""
    loader = Loader(data, 100, device="cpu", on_error="skip", max_errors=ROWS, mask_key="real", **options)
    steps = list(loader)
    assert 0 < len(loader.skipped) == sum(int((~batch["real"]).sum()) for batch in steps)
    assert all(name in str(one) for one in loader.skipped)
    return steps


def loading_threads():
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names.append(file.read())
    return sum(name.startswith(("pyloader-load", "pyloader-scout")) for name in names)


def ids_kept(steps):
    """Checks each row against the table, and gives the ids of those that are no fillers."""
    for batch in steps:
        assert np.array_equal(batch["wide"], WIDE[batch["id"].numpy()])
    return sorted(i for batch in steps for i in batch["id"][batch["real"]].tolist())
