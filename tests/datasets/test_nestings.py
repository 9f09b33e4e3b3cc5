"""Random nestings over every local origin, against lists."""

import collections
import itertools
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from pyloader import (
    Array,
    Dataset,
    Dict,
    List,
    Loader,
    SchemaError,
    StateError,
    UsageError,
    concat,
    mix,
    pack,
    weighted,
)
from pyloader.transforms import Cast

from loops import real, run_ranks
from support import assert_same, ids_of, write


def sample(i):
    return {"id": i, "label": i % 3, "tokens": [10 * i + n for n in range(i % 4)]}


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    ids = [range(100 * number, 100 * number + size) for number, size in enumerate([61, 47, 53, 20])]
    narrow = pa.schema({"tokens": pa.list_(pa.uint16()), "label": pa.int8(), "id": pa.int32()})
    pq.write_table(pa.Table.from_pylist([*map(sample, ids[2])], narrow), folder / "a.parquet", row_group_size=7)
    datasets = [
        write(folder / "plain", map(sample, ids[0]), chunk_bytes=250),
        write(folder / "zstd", map(sample, ids[1]), chunk_bytes=250, compression="zstd"),
        Dataset(folder / "a.parquet"),
        Dataset(pa.Table.from_pylist([*map(sample, ids[3])])),
    ]
    return list(zip(datasets, map(list, ids), strict=True))


def split(draw, dataset, fractions, exact=None, **options):
    """With too few rows for each part to get one, the first gets all."""
    options |= {"seed": draw.randrange(9), "exact": exact or draw.random() < 0.5}
    try:
        return dataset.split(fractions, **options)
    except UsageError as error:
        assert "would be empty" in str(error) and len(dataset) < 60
        return [dataset.select(slice(None)), dataset.select([])]


def chosen(draw, dataset, model, exact=None):
    size = len(model)
    if (form := draw.randrange(4)) == 0:
        rows = slice(*(draw.choice([None, draw.randint(-size, size)]) for _ in "ab"), draw.choice([1, 1, 2, -1, -3]))
        return dataset.select(rows), model[rows]
    if form == 1:
        mask = [draw.random() < 0.7 for _ in model]
        return dataset.select(torch.tensor(mask, dtype=torch.bool)), list(itertools.compress(model, mask))
    if form == 2:
        rows = [draw.randrange(-size, size) for _ in range(size and draw.randrange(2 * size))]
        return dataset.select(rows), [model[row] for row in rows]
    parts = split(draw, dataset, [0.6, 0.1, 0.3], exact)
    indices = [part.indices.tolist() if part.dataset is dataset else None for part in parts]
    if None not in indices:
        assert sorted(itertools.chain(*indices)) == list(range(size))
        return parts[0], [model[row] for row in indices[0]]
    return dataset.select(range(size // 3, size)), model[size // 3 :]


def documents(draw, origins, depth):
    if depth == 0:
        return draw.choice(origins)
    dataset, model = documents(draw, origins, depth - 1)
    if (form := draw.randrange(6)) == 0:
        return dataset.filter(pc.field("label") != 1), [i for i in model if i % 3 != 1]
    if form == 1:
        other, rows = documents(draw, origins, draw.randrange(depth))
        return concat([dataset, other]), model + rows
    if form == 2:
        parts = split(draw, dataset, [0.75, 0.25], stratify=draw.choice([None, "label"]))
        ids = [[int(row["id"]) for row in part] for part in parts]
        assert sorted(ids[0] + ids[1]) == sorted(model)
        return parts[0], ids[0]
    return chosen(draw, dataset, model)


def packed(draw, origins):
    dataset, model = documents(draw, origins, draw.randrange(3))
    tokens = [token for i in model for token in (*sample(i)["tokens"], 9)]
    if len(tokens) < 5:
        return packed(draw, origins)
    return pack(dataset, "tokens", 5, separator=9), [tokens[n : n + 5] for n in range(0, len(tokens) - 4, 5)], tokens


def orders(draw):
    seed = draw.randrange(100)
    laned = {"order": ["striped", "windowed"][seed % 2], "lanes": draw.choice([1, 2, 8])}
    return [{}, *({"shuffle": True, "seed": seed, **one} for one in ({"order": "full"}, laned))]


def epoch_with_resumes(draw, dataset, field, options):
    """On other ranks each time, and from a copy. It must have what an unbroken one has."""
    if not len(dataset):
        with pytest.raises(UsageError, match="no batch"):
            run_ranks(dataset, 1, 16, **options)
        return []
    whole, state, seen = real(run_ranks(dataset, 1, 16, **options)[0], field), None, []
    while len(seen) < len(whole):
        copy = pickle.loads(pickle.dumps(dataset)) if draw.random() < 0.2 else dataset
        steps, state = run_ranks(copy, draw.randint(1, 3), draw.randint(1, 9), state, draw.randint(1, 12), **options)
        seen += real(steps, field)
    assert sorted(seen) == sorted(whole)
    return whole


def seeds(count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= count // 8)) for seed in range(count)]


@pytest.mark.parametrize("seed", seeds(80))
def test_views_of_views(origins, seed):
    draw = random.Random(seed)
    dataset, model = documents(draw, origins, draw.randint(1, 4))
    assert len(dataset) == len(model) and list(dataset) == [*map(sample, model)]
    assert dataset.column("id").tolist() == model and dataset.lengths("tokens").tolist() == [i % 4 for i in model]
    for options in orders(draw):
        found = epoch_with_resumes(draw, dataset, "id", options)
        assert sorted(found) == sorted(model) if options else found == model
        steps = run_ranks(dataset, 1, 50, index_key="index", **options)[0] if model else []
        assert sorted(real(steps, "index")) == list(range(len(model)))
        assert [model[index] for index in real(steps, "index")] == real(steps, "id")


@pytest.mark.parametrize("seed", seeds(40))
def test_packs_of_views_and_views_of_packs(origins, seed):
    draw = random.Random(seed)
    dataset, rows, tokens = packed(draw, origins)
    view, some = chosen(draw, dataset, rows, exact=True)
    assert dataset.column("tokens").tolist() == rows and view.column("tokens").tolist() == some
    for options in orders(draw):
        found = epoch_with_resumes(draw, dataset, "tokens", options)
        if options.get("order") == "windowed":  # Its chunks are joined in another order.
            assert len(found) == len(rows)
            assert not collections.Counter(itertools.chain(*found)) - collections.Counter(tokens)
        else:
            assert sorted(found) == sorted(rows)
        assert sorted(epoch_with_resumes(draw, view, "tokens", options)) == sorted(some)


@pytest.mark.parametrize("seed", seeds(40))
def test_mixes_of_views_and_weights(origins, seed):
    draw, sources, shares = random.Random(seed), [], collections.defaultdict(list)
    while len(sources) < 3:
        dataset, model = documents(draw, origins, draw.randrange(3))
        weights = [draw.choice([0, 1, 2.5, 7]) if len(sources) else 1 for _ in model]
        if any(weights):
            sources.append(weighted(dataset, weights, length=draw.randint(1, 90)) if sources else dataset)
            for i, weight in zip(model, weights, strict=True):
                shares[i].append(weight * len(sources[-1]) / sum(weights))
    for options in orders(draw):
        counts = collections.Counter(epoch_with_resumes(draw, mix(sources), "id", options))
        assert counts.total() == sum(map(len, sources)) and counts.keys() <= shares.keys()
        assert all(np.floor(one).sum() <= counts[i] <= np.ceil(one).sum() for i, one in shares.items())


def test_a_state_belongs_to_its_view(records):
    views = [records, *records.split([0.5, 0.5]), records.split([0.5, 0.5], seed=1)[0], records.select(range(502))]
    views += [
        records.select(range(1, 503)),
        records.select([1, 0, *range(2, 502)]),
        records.select(slice(None, None, -1)),
    ]
    views += [weighted(records, by="meta.even"), weighted(records, np.arange(1003)), concat(views[1:3])]
    loaders = [Loader(view, 8, shuffle=True, device="cpu") for view in views]
    for one, other in itertools.permutations(loaders, 2):
        with pytest.raises(StateError, match="other data"):
            one.load_state_dict(other.state_dict())
    same = [records.select(range(10, 20, 2)), records.select([10, 12, 14, 16, 18])]
    assert {view.identity for view in same} == {records.select(slice(4, 20)).select(slice(6, None, 2)).identity}


def test_what_cannot_nest_says_what_can(records):
    for drawn, maker in [
        (mix([records]), "mix"),
        (weighted(records, by="meta.even"), "weighted"),
        (records.map(id), "map"),
    ]:
        for call in (
            lambda one: one.split([0.5, 0.5]),
            lambda one: one.select([0]),
            lambda one: one.filter(pc.field("id") > 0),
            lambda one: concat([one]),
            lambda one: weighted(one, by="id"),
            lambda one: pack(one, "ids", 4),
            lambda one: mix([Subset(one, [0])]),
        ):
            with pytest.raises(UsageError, match=rf"first, and {maker}|Call map on the result"):
                call(drawn)

    class Changed(Dataset):
        def __getitem__(self, index):
            return 0

    with pytest.raises(UsageError, match="split reads the stored rows, and would ignore the __getitem__"):
        Changed(records._provider.name).split([1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 1003], "index 1003 is out of range for 1003"),
        ([-1004], "index -1004"),
        (range(1000, 1004), "index 1003"),
        ([2**70], f"index {2**70}"),
        (np.array([2**64 - 1], np.uint64), f"index {2**64 - 1}"),
        ([1, 2.5], "the index 1.0"),
        ([1, None], "the index None"),
        ([True, False], "a mask of 2 entries"),
        (3, "one dimension, not 3"),
        ([[1]], "one dimension"),
        (slice(0, 5, 0), "cannot take slice"),
    ],
)
def test_bad_rows(records, rows, message):
    with pytest.raises(UsageError, match=message):
        records.select(rows)


def test_a_null_in_a_mask_leaves_its_row_out():
    table = pa.table({"x": [1, None, 5, 7]})
    for mask in (pc.greater(table["x"], 2), Dataset(table).column("x") > 2):
        assert Dataset(table).select(mask).indices.tolist() == [2, 3]


def test_a_view_keeps_its_own_table(records):
    view = records.select(rows := np.array([5, 3, 9]))
    rows[:] = 0
    view.indices[:] = 0
    assert view.column("id").tolist() == [5, 3, 9]


def test_torchs_wrappers_become_views(records):
    train, _ = torch.utils.data.random_split(records, [0.5, 0.5], torch.Generator().manual_seed(0))
    wrapped, ids = ConcatDataset([Subset(train, range(9)), Subset(records, [7, -1])]), [*train.indices[:9], 7, 1002]
    for options in ({}, {"transforms": {"x": Cast(torch.int16)}}, {"num_threads": 2}):
        (batch,) = loader = Loader(wrapped, 11, device="cpu", **options)
        assert batch["ids"].tolist() == [[i] * (i % 5) for i in ids] and loader.dataset is wrapped
    assert sorted(ids_of(Loader(wrapped, 4, shuffle=True, order="windowed", device="cpu"))) == sorted(ids)
    assert [row["id"] for row in mix([wrapped])] == ids
    plain = Loader(Subset(records, [1, 6]), 2, device="cpu")
    assert next(iter(plain))["ids"].tolist() == [[1], [6]]
    assert plain.state_dict()["dataset"] == records.select([1, 6]).identity


def test_integers_widen_wherever_they_are(tmp_path):
    def rows(name, dtype, value):
        number = np.dtype(dtype).type(value)
        row = {"n": number, "fixed": np.full(2, number), "rows": np.full(1 + (value < 0), number), "same": np.int8(1)}
        row |= {"in": ([number], {7: number})}
        schema = {"n": number.dtype, "fixed": Array(dtype, 2), "rows": Array(dtype, [None]), "same": np.int8}
        return write(tmp_path / name, [row, row], schema=schema | {"in": (List(number.dtype), Dict(int, number.dtype))})

    small, signed, huge = rows("a", "uint16", 65535), rows("b", "int32", -5), rows("c", "uint64", 2**64 - 1)
    for joined in (concat([small, signed]), mix([small, signed])):
        (batch,) = Loader(joined, 4, device="cpu")
        values = batch["n"].tolist()
        assert sorted(values) == [-5, -5, 65535, 65535] and batch["same"].dtype == torch.int8
        assert_same(batch["fixed"], torch.tensor([[value] * 2 for value in values]))
        assert batch["rows"].tolist() == [[value] * (1 + (value < 0)) for value in values]
        assert batch["in"][0].tolist() == [[value] for value in values]
        assert batch["in"][1] == [{7: value} for value in values]
    assert concat([small, huge]).column("n").tolist() == [65535] * 2 + [2**64 - 1] * 2
    with pytest.raises(SchemaError, match=r"field 'n'.*No integer type holds both"):
        concat([signed, huge])


def test_views_keep_class_names(tmp_path):
    one, two, clash = (
        write(tmp_path / "".join(names), [{"label": 0}] * 4, metadata={"classes": {"label": names}, "made": names[0]})
        for names in (["ant"], ["ant", "bee"], ["bee"])
    )
    assert two.split([0.5, 0.5])[0].classes == weighted(two, by="label").classes == ["ant", "bee"]
    assert concat([one, two]).metadata == two.metadata
    for read in (lambda view: Loader(view, 1), lambda view: view[0], lambda view: view.column("label")):
        with pytest.raises(SchemaError, match="the class 0 is 'bee'"):
            read(concat([one, clash]).select([0, 5]))
