import collections
import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import pyloader
from pyloader import Dataset, ElasticSampler, Loader, UsageError, mix, save, weighted

import order_specification
from support import ids_of

ORDERS = [{}, {"shuffle": True, "order": "full"}, {"shuffle": True, "order": "windowed"}]


def numbers(size, **columns):
    return Dataset(pa.table({"id": np.arange(size), **columns}))


def epochs(dataset, count=1, batch_size=500, **options):
    loader = Loader(dataset, batch_size, columns=["id"], device="cpu", **options)
    return [ids_of(loader) for _ in range(count)]


def test_it_is_as_specified(tmp_path):
    records = save(numbers(2503), tmp_path, chunk_bytes=1000, durable=False)
    labels, chunks = [i * i % 7 // 2 for i in range(2503)], records._provider.chunk_rows
    weights = [1 + i % 5 for i in range(2503)]
    scaled = [weight << 62 - sum(weights).bit_length() for weight in weights]
    groups = [list(dict.fromkeys(labels)).index(label) for label in labels]
    for dataset, lines in [
        (weighted(records, weights, length=700), (scaled, [0] * 2503)),
        (weighted(records, by=labels, length=700), ([1] * 2503, groups)),
    ]:
        counts = order_specification.weighted_counts(*lines, 700, 5, 1)
        draws, key = np.repeat(np.arange(2503), counts).tolist(), order_specification.derive(5, 1)
        by_chunk = np.add.reduceat(counts, np.cumsum([0, *chunks[:-1]])).tolist()
        full = [order_specification.permute(700, key, position) for position in range(700)]
        for options, order in zip(
            ORDERS, [range(700), full, order_specification.windowed(by_chunk, 16, 5, 1)], strict=True
        ):
            assert epochs(dataset, 2, 1, seed=5, **options)[1] == [draws[draw] for draw in order]
    assert epochs(weighted(numbers(5), [1, 0, 2.5, 3, 0.5], length=9), shuffle=True) == [[2, 2, 3, 3, 4, 3, 3, 0, 2]]


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
@pytest.mark.parametrize("length", [7, 1000, 50_000])
def test_each_row_comes_its_share_of_times(length, scale):
    weights = np.random.default_rng(0).lognormal(0, 3, 1000) * (np.arange(1000) % 9 > 0)
    shares = length * weights / weights.sum()
    for options in ORDERS:
        for epoch in epochs(weighted(numbers(1000), weights * scale, length=length), 2, **options):
            counts = np.bincount(epoch, minlength=1000)
            assert len(epoch) == length and (np.floor(shares) <= counts).all() and (counts <= np.ceil(shares)).all()


def test_rounding_is_fair_and_does_not_follow_the_stored_order():
    found = epochs(weighted(numbers(200), torch.ones(200), length=100), 60)
    assert all(30 < sum(row % 2 for row in epoch) < 70 for epoch in found)
    assert min(counts := np.bincount(np.concatenate(found))) >= 15 and max(counts) <= 45


def test_by_draws_each_value_equally_often():
    labels = ["rare"] * 3 + [None] * 20 + ["common"] * 977
    lucky = set()
    for epoch in epochs(weighted(numbers(1000, y=labels), by="y"), 12, shuffle=True):
        values = collections.Counter(labels[row] for row in epoch)
        assert sorted(values.values()) == [333, 333, 334]
        assert all(abs(n - 1000 / 3 / labels.count(labels[row])) < 1 for row, n in collections.Counter(epoch).items())
        lucky.add(values.most_common(1)[0][0])
    assert len(lucky) == 3


def test_a_vast_length_costs_no_memory():
    loader = Loader(weighted(numbers(3), [1, 0, 3], length=2**50), 4000, shuffle=True, index_key="index", device="cpu")
    batch = next(iter(loader))
    assert batch["index"].equal(batch["id"]) and math.isclose((batch["id"] == 2).sum(), 3000, rel_tol=0.05)


@pytest.mark.parametrize("options", ORDERS)
def test_each_repeat_draws_anew(options):
    def draws(dataset):
        mapped = dataset.map(lambda row: (row["id"], int(pyloader.rng().integers(2**62))))
        return [
            pair for batch in Loader(mapped, 64, device="cpu", **options) for pair in torch.stack(batch, 1).tolist()
        ]

    heavy = weighted(numbers(4), [1, 1, 1, 9], length=24)
    for dataset in (heavy, mix([heavy, numbers(5).select([3, 1, 4])], length=200)):
        assert len({draw for _, draw in draws(dataset)}) == len(dataset)
    assert set(map(tuple, draws(numbers(4)))) <= set(map(tuple, draws(heavy)))


def test_indexing_gives_the_first_epoch():
    dataset = weighted(numbers(50), np.arange(50), length=80)
    assert [row["id"] for row in dataset] == dataset.column("id").tolist() == epochs(dataset)[0]
    with pytest.raises(UsageError, match="give it to a Loader"):
        ElasticSampler(dataset, 4)


def test_bad_weights():
    dataset = numbers(3, w=[1.0, None, 2.0])
    for arguments, message in [
        ({"weights": [1, -2, 3]}, "row 1 is -2"),
        ({"weights": [1, 2, math.inf]}, "row 2 is inf"),
        ({"weights": [math.nan, 2, 3]}, "row 0 is nan"),
        ({"weights": dataset.column("w")}, "row 1 is"),
        ({"weights": [1, None, 3]}, "row 1 is None"),
        ({"weights": ["1", "2", "3"]}, "real numbers"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"weights": [1, 2]}, "each of 3 rows, and got 2"),
        ({"weights": "w"}, r"column\('w'\)"),
        ({"by": "label"}, "by names 'label'"),
        ({"by": "w", "length": 0}, "length must be"),
        ({"by": "w", "weights": [1, 2, 3]}, "either"),
        ({}, "either"),
    ]:
        with pytest.raises(UsageError, match=message):
            weighted(dataset, **arguments)
