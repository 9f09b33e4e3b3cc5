"""The striped order against its specification, for every way of making a dataset."""

import functools
import itertools
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import striped_specification as specification

import pyloader
from pyloader import Budget, Dataset, Loader, StateError, _core, concat, mix, pack, weighted
from pyloader.datasets import blocks

import order_specification
from loops import real, run_ranks
from support import TESTS, ids_of, write

BLOCK_LIMITS = 90, 400
LANES = [1, 2, 4, 8, 64, 512]


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST_BLOCK", BLOCK_LIMITS[0])
        patch.setattr(blocks, "LARGEST_BLOCK", BLOCK_LIMITS[1])
        yield


def in_the_engine(chunks, counts, lanes, seed, epoch, chained):
    recipe = _core.striped_recipe(chunks, counts, chained)
    schedule = _core.Schedule(recipe, shuffle=True, lanes=lanes, seed=seed, epoch=epoch)
    return [index for (index,) in schedule.indices(0, schedule.steps)]


def test_the_engine_matches_the_specification():
    draw = random.Random(0)
    for _ in range(100):
        chunks = [draw.randint(1, 60), *(draw.randrange(60) for _ in range(draw.randrange(9)))]
        draw.shuffle(chunks)
        counts = [draw.choice([1, 2, 7, 99]) for _ in chunks]
        arguments = chunks, counts, draw.choice(LANES), draw.getrandbits(64), draw.randrange(9), draw.random() < 0.3
        found = in_the_engine(*arguments)
        assert found == specification.striped(*arguments) and sorted(found) == list(range(sum(chunks)))


PINNED = [
    ([3, 9, 4], [1, 3, 2], 2, 1, 0, False, [12, 2, 5, 1, 9, 0, 10, 4, 11, 3, 6, 14, 8, 15, 7, 13]),
    ([3, 9, 4], [1, 3, 2], 2, 1, 0, True, [5, 4, 7, 3, 6, 2, 8, 1, 9, 0, 10, 15, 11, 14, 12, 13]),
    ([5, 7], [1, 2], 4, 42, 7, False, [1, 3, 7, 9, 0, 4, 5, 10, 11, 2, 6, 8]),
    ([40], [8], 1, 0, 0, False, [
        9, 7, 5, 8, 6, 31, 30, 15, 17, 19, 18, 16, 39, 38, 36, 35, 37, 10, 13, 12,
        11, 14, 23, 22, 20, 24, 21, 26, 27, 28, 25, 29, 33, 34, 32, 0, 1, 4, 3, 2,
    ]),
]  # fmt: skip


def test_pinned_vectors():
    """Users' saved positions mean nothing under another order, so these must never change."""
    text = (TESTS.parent / "docs" / "format.md").read_text()
    rows = re.findall(r"^\| ([\d, ]+) \| ([\d, ]+) \| (\d+) \| (\d+) \| (\d+) \| (yes|no) \| ([\d, ]+) \|$", text, re.M)
    for row, (*arguments, expected) in zip(rows, PINNED, strict=True):
        chunks, counts, order = (json.loads(f"[{row[column]}]") for column in (0, 1, 6))
        assert [chunks, counts, *map(int, row[2:5]), row[5] == "yes"] == arguments
        assert order == in_the_engine(*arguments) == specification.striped(*arguments) == expected


def test_pieces_of_several_blocks_and_whole_chunks():
    arguments = [30_001, 700, 19_000], [9_000, 1, 9_500], 8, 5, 2, False
    order = in_the_engine(*arguments)
    assert order == specification.striped(*arguments) and order[1000:1004] == [47138, 15116, 40962, 35069]
    for arguments in ([7] * 64, [1] * 64, 4, 5, 2, False), ([7, 0] * 60, [1, 2] * 60, 4, 5, 2, False):
        assert in_the_engine(*arguments) == specification.striped(*arguments)
    arguments = [7] * 60, [1] * 60, 4, 5, 2, False
    order = in_the_engine(*arguments)
    assert order == specification.striped(*arguments) and order[100:104] == [270, 36, 228, 18]


def sample(i):
    return {"id": i, "tokens": [10 * i + n for n in range(1 + i % 4)]}


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """Each dataset, with its rows' ids and their layout."""
    folder, found = tmp_path_factory.mktemp("origins"), {}
    for name, ids, options in [("plain", range(150), {}), ("zstd", range(200, 290), {"compression": "zstd"})]:
        dataset = write(folder / name, map(sample, ids), chunk_bytes=900, **options)
        chunks = json.loads((folder / name / "manifest.json").read_text())["chunks"]
        rows, sizes = ([chunk[key] for chunk in chunks] for key in ("rows", "decoded" if options else "bytes"))
        found[name] = dataset, list(ids), specification.stored(rows, sizes, BLOCK_LIMITS)
        assert len(rows) > 2 and max(found[name][2].blocks) > 4
    pq.write_table(pa.Table.from_pylist([*map(sample, range(300, 383))]), folder / "a.parquet", row_group_size=9)
    layout = specification.stored([9] * 9 + [2], [0] * 10, whole=True)
    return found | {"parquet": (Dataset(folder / "a.parquet"), list(range(300, 383)), layout)}


def check(draw, dataset, order, field, values, *, rotated=False):
    """An epoch, resumed on other ranks again and again, holds `order`. `values` has the field's value by index."""
    lanes, seed, epoch = draw.choice(LANES), draw.getrandbits(64), draw.randrange(5)
    expected, options = order(lanes, seed, epoch), {"shuffle": True, "index_key": "index"}
    loader = Loader(dataset, 1, lanes=lanes, seed=seed, device="cpu", **options)
    loader.set_epoch(epoch)
    state, seen = loader.state_dict(), 0
    assert (state["order"], state["lanes"], state["size"]) == ("striped", lanes, len(expected))
    for count in (draw.randint(1, 4), draw.randint(1, 4), None):
        if seen == len(expected):
            break
        ranks, size = draw.randint(1, 3), draw.randint(1, 12) if count else draw.randint(9, 30)
        taken, state = run_ranks(dataset, ranks, size, state, count, **options)  # It insists on equal steps and states.
        planned = itertools.islice(specification.steps(len(expected), ranks, size, lanes, seen), count)
        for step, positions in zip(taken, planned, strict=True):
            found, wanted = real([step], "index"), [expected[position] for position in positions]
            assert sorted(found) == sorted(wanted) and real([step], field) == [values[index] for index in found]
            assert found == wanted or len(found) < ranks * size or (rotated and ranks > 1)
            seen += len(found)
        assert state["position"] == seen
    assert seen == len(expected)


def chosen(draw, kind, dataset):
    """A view, and the rows that it has."""
    size = len(dataset)
    if kind.endswith("split"):
        view = dataset.split([0.7, 0.3], seed=draw.randrange(9), exact=kind == "exact split")[0]
        ids = dataset.column("id").tolist()
        return view, [ids.index(i) for i in view.column("id").tolist()]
    if kind == "mask":
        mask = [draw.random() < 0.7 for _ in range(size)]
        return dataset.select(mask), list(itertools.compress(range(size), mask))
    rows = {
        "all": range(size),
        "range": range(draw.randrange(size // 2), size - 1, draw.randint(1, 3)),
        "reversed": range(size - 1, draw.randrange(size // 2), -1),
        "scattered": draw.choices(range(size), k=size),
    }[kind]
    return dataset if kind == "all" else dataset.select(rows), list(rows)


def viewed(draw, kind, dataset, values, layout):
    view, rows = chosen(draw, kind, dataset)
    return view, [values[row] for row in rows], layout.view(rows)


VIEWS = ["all", "range", "reversed", "mask", "scattered", "keyed split", "exact split"]
ORIGINS = ["plain", "zstd", "parquet"]


def any_view(draw, origins):
    return viewed(draw, draw.choice(VIEWS), *origins[draw.choice(ORIGINS)])


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("kind", VIEWS)
def test_datasets_and_views(origins, origin, kind):
    draw = random.Random(origin + kind)
    dataset, ids, layout = viewed(draw, kind, *origins[origin])
    check(draw, dataset, layout.order, "id", ids)


@pytest.mark.parametrize("seed", range(8))
def test_concats_and_their_views(origins, seed):
    draw = random.Random(seed)
    datasets, ids, layouts = zip(*(any_view(draw, origins) for _ in "ab"), strict=True)
    dataset, ids, layout = viewed(draw, VIEWS[seed % 5], concat(datasets), ids[0] + ids[1], layouts[0] + layouts[1])
    check(draw, dataset, layout.order, "id", ids)


def packed(draw, dataset, ids, layout):
    length, documents = draw.randint(2, 7), [[*sample(i)["tokens"], -1] for i in ids]
    tokens, ends = list(itertools.chain(*documents)), itertools.accumulate(layout.chunks, initial=0)
    by_chunk = [sum(map(len, documents[begin:end])) for begin, end in itertools.pairwise(ends)]
    rows = [tokens[begin : begin + length] for begin in range(0, len(tokens) - length + 1, length)]
    layout = specification.packed(by_chunk, length, 8, BLOCK_LIMITS, layout.whole)
    return pack(dataset, "tokens", length, separator=-1), rows, layout


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize(("inner", "outer"), [("all", "all"), ("mask", "all"), ("all", "scattered")])
def test_packs_give_the_rows_that_indexing_gives(origins, origin, inner, outer):
    draw = random.Random(origin + inner + outer)
    dataset, rows, layout = viewed(draw, outer, *packed(draw, *viewed(draw, inner, *origins[origin])))
    assert layout.chained == (origin == "parquet")
    check(draw, dataset, layout.order, "tokens", rows)


@pytest.mark.parametrize("suffix", ["", ".parquet"])
def test_each_block_of_a_whole_pack_is_read_as_one(tmp_path, suffix):
    """No two of these documents share a row, so three chunks make a block."""
    rows, place = [[i, i] for i in range(3000)], tmp_path / f"data{suffix}"
    table = pa.table({"tokens": rows})
    if suffix:
        pq.write_table(table, place, row_group_size=400)
    else:
        pyloader.save(table, place, chunk_bytes=9600, durable=False)
    counts = [0]
    for count in Dataset(place)._provider.chunk_rows:
        counts += [0] * (counts[-1] >= 1024)
        counts[-1] += count
    assert len(counts) > 2
    layout, draw = specification.stored(counts, counts, whole=True), random.Random(suffix)
    check(draw, pack(place, "tokens", 2, split=False), layout.order, "tokens", rows)


def drawn(draw, dataset, ids, layout):
    weights, length = [draw.choice([0, 1, 2, 9]) for _ in ids], draw.randint(1, 200)
    return weighted(dataset, weights, length=length), ids, functools.partial(layout.weighted_order, weights, length)


@pytest.mark.parametrize("kind", VIEWS)
def test_weighted_draws_lie_where_their_rows_do(origins, kind):
    draw = random.Random(kind)
    dataset, ids, order = drawn(draw, *viewed(draw, kind, *origins[draw.choice(ORIGINS)]))
    check(draw, dataset, order, "id", ids)


def mixed(draw, sources):
    """A mix, its values by index, and a function that gives each position's index and pass."""
    datasets, values, layouts = zip(*sources, strict=True)
    quotas = [draw.randint(1, 2 * len(one)) for one in values]
    sizes, orders = [[len(one)] for one in values], [functools.cache(layout.order) for layout in layouts]
    passes = functools.partial(order_specification.mixed_with_passes, sizes, quotas, orders=orders)
    return mix(datasets, quotas, length=sum(quotas)), list(itertools.chain(*values)), passes


@pytest.mark.parametrize("seed", range(8))
def test_mixes(origins, seed):
    draw, field = random.Random(seed), "tokens" if seed < 2 else "id"
    sources = [any_view(draw, origins) for _ in range(draw.randint(2, 3))]
    if field == "tokens":
        sources = [packed(random.Random(seed), *origins[name]) for name in ("plain", "parquet")]
    dataset, values, passes = mixed(draw, sources)
    check(draw, dataset, lambda *epoch: [index for index, _ in passes(*epoch)], field, values, rotated=True)


def noise(_):
    return {"noise": int(pyloader.rng().integers(2**62))}


@pytest.mark.parametrize("lanes", [1, 4, 64])
def test_a_repeat_in_a_mix_has_draws_of_its_own(origins, lanes):
    draw = random.Random(lanes)
    sources = [viewed(draw, "scattered", *origins["zstd"]), origins["plain"], origins["parquet"]]
    dataset, _, passes = mixed(draw, sources)
    loader = Loader(dataset.map(noise), len(dataset), shuffle=True, lanes=lanes, seed=5, device="cpu")
    (positions,) = specification.steps(len(dataset), 1, len(dataset), lanes)
    for epoch in range(3):
        keys = order_specification.draw_keys(passes(lanes, 5, epoch), 5, epoch)
        generators = (np.random.default_rng(order_specification.derive(keys[p], 2**40)) for p in positions)
        (found,) = (batch["noise"].tolist() for batch in loader)
        assert found == [generator.integers(2**62) for generator in generators] and len(set(found)) == len(found)


@pytest.mark.parametrize("lanes", [2, 32, 128])
def test_a_budgets_windows_span_32_lanes(origins, lanes):
    draw, budget = random.Random(lanes), Budget("tokens", 12, max_rows=5, window=20)
    dataset, ids, layout = viewed(draw, "scattered", *origins["plain"])
    sizes, options = [1 + i % 4 for i in ids], {"shuffle": True, "index_key": "index", "columns": ["id"]}
    expected = order_specification.budgeted(layout.order(lanes, 5, 0), sizes, 12, 5, 20, max(1, lanes // 32), 5, 0)
    before, state = run_ranks(dataset, 1, budget, None, 3, lanes=lanes, seed=5, **options)
    assert (state["order"], state["lanes"]) == ("striped by budget", lanes)
    middle, state = run_ranks(dataset, 3, budget, state, 4, **options)
    after, _ = run_ranks(dataset, 1, budget, state, **options)
    found = [sorted(batch["index"].tolist() for batch in step) for step in before + middle + after]
    left = iter(expected)
    assert found == [sorted(itertools.islice(left, len(step))) for step in found] and not list(left)


@pytest.mark.parametrize("order", ["full", "windowed", "striped"])
def test_a_state_brings_its_own_order(origins, order):
    dataset, lanes = origins["plain"][0], None if order == "full" else 4
    loader = Loader(dataset, 10, shuffle=True, order=order, lanes=lanes, device="cpu")
    next(loop := iter(loader))
    state, expected = loader.state_dict(), [ids_of(loop), ids_of(loader)]
    for options in ({}, {"lanes": lanes}):
        (resumed := Loader(dataset, 10, shuffle=True, device="cpu", **options)).load_state_dict(state)
        assert resumed.state_dict() == state and [ids_of(resumed), ids_of(resumed)] == expected
    for options in ({"lanes": 8}, {"order": "windowed" if order == "striped" else "striped"}):
        with pytest.raises(StateError, match=f"saved under the order '{order}'"):
            Loader(dataset, 10, shuffle=True, device="cpu", **options).load_state_dict(state)
