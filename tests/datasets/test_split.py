"""Exact splits, and what all splits share. test_keyed_split.py has the default rule."""

import collections
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import scipy.stats

from pyloader import Dataset, UsageError
from pyloader.datasets.native import impl_of

import order_specification
from support import edit_manifest, write


def numbers(size, **columns):
    return Dataset(pa.table({"id": np.arange(size), **columns}))


def ids(parts):
    return [part.column("id").tolist() for part in parts]


def test_it_is_as_specified(records):
    parts = ids(records.split([0.7, 0.2, 0.1], seed=3, exact=True))
    assert parts == order_specification.exact_split(records._provider.chunk_rows, [702, 201, 100], 3)
    # Stored states, and users' validation sets, rely on these.
    assert ids(numbers(10).split([0.7, 0.3], exact=True)) == [[2, 4, 7, 8, 1, 9, 0], [6, 3, 5]]
    assert ids(numbers(10, y=[0, 1] * 5).split([0.6, 0.4], stratify="y", exact=True)) == [
        [0, 5, 6, 7, 8, 9],
        [1, 2, 3, 4],
    ]


@pytest.mark.parametrize(
    ("size", "fractions", "sizes"),
    [
        (1000, [0.9, 1 - 0.9], [900, 100]),
        (999, [1 / 3] * 3, [333] * 3),
        (1000, np.array([0.8, 0.1, 0.1], np.float32), [800, 100, 100]),
        (40_000, [39_000, 0, 1000], [39_000, 0, 1000]),
        (5, [1], [5]),
    ],
)
def test_sizes(size, fractions, sizes):
    assert [len(part) for part in numbers(size).split(fractions, exact=True)] == sizes


@pytest.mark.parametrize(("chunk_bytes", "exact"), [(1, True), (24, True), (10**6, True), (24, False)])
def test_every_row_has_the_same_chance(tmp_path, chunk_bytes, exact):
    dataset = write(tmp_path, range(20), chunk_bytes=chunk_bytes)
    drawn = np.concatenate([dataset.split([0.7, 0.3], seed=seed, exact=exact)[1].indices for seed in range(600)])
    assert scipy.stats.chisquare(np.bincount(drawn)).pvalue > 0.01


@pytest.mark.parametrize("seed", range(20))
def test_stratified_parts_have_their_share_of_each_value(seed):
    draw = random.Random(seed)
    labels = [draw.choice([None, "a", "a", "a", "b", str(draw.randrange(40))]) for _ in range(draw.randint(100, 400))]
    fractions = draw.choice([[0.8, 0.2], [0.8, 0.15, 0.05], [0.2] * 5])
    dataset = numbers(len(labels), y=pa.array(labels).dictionary_encode())
    parts = ids(dataset.split(fractions, seed=seed, stratify="y", exact=True))
    assert parts == ids(dataset.split(fractions, seed=seed, stratify=labels, exact=True))
    assert parts != ids(dataset.split(fractions, seed=seed + 1, stratify="y", exact=True))
    assert sorted(row for part in parts for row in part) == list(range(len(labels)))
    for part, fraction in zip(parts, fractions, strict=True):
        counts = collections.Counter(labels[row] for row in part)
        assert all(abs(counts[y] - fraction * count) < 0.999 for y, count in collections.Counter(labels).items())
        assert abs(len(part) - fraction * len(labels)) < 2


@pytest.mark.parametrize("exact", [True, False])
def test_a_hundred_million_rows_need_no_table(tmp_path, exact):
    write(tmp_path, range(100), chunk_bytes=8)
    edit_manifest(tmp_path, lambda data: [chunk.update(rows=10**6) for chunk in data["chunks"]])
    dataset = Dataset(tmp_path)
    tracemalloc.start()
    train, held = dataset.split([0.9, 0.1], exact=exact)
    views = [
        train,
        held,
        train.split([0.5, 0.5], exact=True)[1],
        train.select(slice(None, None, -9)),
        dataset.select(range(10**7)),
    ]
    assert [impl_of(view).info().recipe() and len(view) for view in views] == [
        9 * 10**7,
        10**7,
        45 * 10**6,
        10**7,
        10**7,
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_bad_splits(records):
    for fractions, options, message in [
        ([0.5, 0.6], {}, r"\[0.5, 0.6\] add up to 1.1"),
        ([1.5, -0.5], {}, "got -0.5"),
        ([float("nan")], {}, "got nan"),
        ([900, 100], {}, "to 1003 rows"),
        ([], {}, "add up to 0"),
        (0.9, {}, "a list of fractions"),
        (np.array(0.9), {}, "a list of fractions"),
        ([1], {"seed": -1}, "seed must be"),
        ([1], {"stratify": "lable"}, "stratify names 'lable'"),
        ([1], {"stratify": "ids"}, "one label a row, and 'ids' is"),
        ([1], {"stratify": [0, 1]}, "each of 1003 rows, not 2"),
        ([1], {"by": "patient"}, "by names 'patient'"),
        ([1], {"by": [object()] * 1003}, "by needs labels that are numbers or text"),
        ([1], {"by": "id", "exact": True}, "sizes cannot be exact"),
        ([1000, 3], {"by": "id"}, "sizes cannot be exact"),
    ]:
        with pytest.raises(UsageError, match=message):
            records.split(fractions, **options)


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"by": "id"}, {"stratify": "y"}], ids=str)
def test_an_empty_part_is_refused_unless_it_was_asked_for(options):
    with pytest.raises(UsageError, match=r"part 1 of this split would be empty.* 3 rows. Pass a larger fraction"):
        numbers(3, y=[0] * 3).split([0.999, 0.001], **options)
    with pytest.raises(UsageError, match="part 0 of this split would be empty"):
        numbers(3, y=[0] * 3).select([]).split([0.5, 0.5], **options)
    assert list(map(len, numbers(3, y=[0] * 3).split([0, 1.0, 0], **options))) == [0, 3, 0]
