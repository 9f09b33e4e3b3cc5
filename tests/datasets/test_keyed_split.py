"""The default rule of split, under which a row keeps its part when the data changes."""

import collections
import datetime
import pickle
import random
import shutil
import uuid
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from shards import picture, shards

from pyloader import Dataset, Loader, StateError, UsageError, _core, concat, mix, optimize, pack, save, weighted
from pyloader.datasets import keyed_split
from pyloader.datasets.native import impl_of

import order_specification
from support import ids_of, write

FRACTIONS = [[0.8, 0.2], [0.3, 0.7], [0.5, 0.5], [0.6, 0.15, 0.25], [0.2] * 5, [0.371, 0.229, 0.4]]
PHOTO = picture(0)


def table(ids, **columns):
    return Dataset(pa.table({"id": list(ids), **columns}))


def parts_of(parts, field="id"):
    """By each row's value of this field."""
    return {value: number for number, part in enumerate(parts) for value in part.column(field).tolist()}


def moved(before, after):
    return [row for row in before if after[row] != before[row]]


def test_pinned_vectors():
    """docs/format.md has them too. Users' validation sets rely on them."""
    dataset = table(range(20), y=[0, 1] * 10, name=[f"{n}.jpg" for n in range(20)])
    options = [{}, {"stratify": "y"}, {"by": "name"}, {"by": "name", "stratify": "y"}]
    expected = [[1, 6, 7, 11, 16, 19], [2, 5, 8, 9, 17, 18], [4, 6], [1, 2, 4, 6, 9, 15]]
    assert [dataset.split([0.7, 0.3], **one)[1].indices.tolist() for one in options] == expected
    assert order_specification.value_hash("cats/0.jpg") == 0x29832E3C5DDDC7B7


def nesting(draw, depth, sources):
    """A dataset, the most splits that a row has gone through, and the ids that it had before any select or filter.

    `sources` gets every stored row's label, by id.
    """
    if depth == 0:
        tag, size = max(sources, default=-1) // 1000 + 1, draw.randint(400, 700)
        ids = range(1000 * tag, 1000 * tag + size)
        labels = [draw.choice([None, "a", "a", "b", str(draw.randrange(30))]) for _ in ids]
        sources.update(zip(ids, labels, strict=True))
        return table(ids, y=labels, group=[draw.randrange(150) for _ in ids]), 0, [*ids]
    dataset, splits, whole = nesting(draw, depth - 1, sources)
    match draw.randrange(6):
        case 0:
            return dataset.select(slice(None, None, draw.choice([-1, 2]))), splits, whole
        case 1:
            return dataset.select(draw.choices(range(len(dataset)), k=len(dataset))), splits, whole
        case 2:
            return dataset.filter(pc.field("group") > 20), splits, whole
        case 3:
            other, own, more = nesting(draw, draw.randrange(depth), sources)
            return concat([dataset, other]), max(splits, own), whole + more
    options = draw.choice([{}, {}, {"stratify": "y"}, {"by": "group"}, {"exact": True}])
    part = dataset.split([0.8, 0.2], **options)[0]
    return part, splits + 1, part.column("id").tolist()


@pytest.mark.parametrize("seed", range(60))
def test_it_is_as_specified(seed, monkeypatch):
    monkeypatch.setattr("pyloader.datasets.keyed_split._PIECE_ROWS", 128)
    draw = random.Random(seed)
    (dataset, depth, whole), fractions = nesting(draw, seed % 4, sources := {}), draw.choice(FRACTIONS)
    ids, labels, groups = (dataset.column(name).tolist() for name in ("id", "y", "group"))
    firsts = [labels[groups.index(group)] for group in groups]
    for options, keys, values in [
        ({}, [divmod(i, 1000) for i in ids], None),
        ({"stratify": "y"}, [divmod(i, 1000) for i in ids], labels),
        ({"stratify": labels}, [divmod(i, 1000) for i in ids], labels),
        ({"by": "group"}, groups, None),
        ({"by": np.array(groups, np.uint8), "stratify": "y"}, groups, firsts),
    ]:
        model = order_specification.keyed_split(keys, fractions, seed, depth, values)
        if options == {"stratify": "y"}:
            keys, values = [divmod(i, 1000) for i in whole], list(map(sources.get, whole))
            parts = order_specification.keyed_split(keys, fractions, seed, depth, values)
            model = list(map(dict(zip(whole, parts, strict=True)).get, ids))
        expected = [[i for i, own in zip(ids, model, strict=True) if own == part] for part in range(len(fractions))]
        assert [part.column("id").tolist() for part in dataset.split(fractions, seed=seed, **options)] == expected


@pytest.mark.parametrize("fractions", [*FRACTIONS, [0.999, 0.001], [1 / 7] * 7], ids=str)
def test_sizes_are_within_a_few_rows_at_any_length(fractions):
    dataset = table(range(30_000))
    for seed in range(5):
        for part, fraction in zip(dataset.split(fractions, seed=seed), fractions, strict=True):
            counts = np.cumsum(np.isin(np.arange(30_000), part.indices))
            assert np.abs(counts - fraction * np.arange(1, 30_001)).max() < 3


def test_no_period_of_the_data_and_no_other_seed_shows_in_a_part():
    dataset = table(range(60_000))
    for fraction in (0.5, 0.1):
        held, other = (dataset.split([1 - fraction, fraction], seed=seed)[1].indices for seed in (0, 1))
        for period in (2, 3, 10, 16):
            assert np.bincount(held % period) == pytest.approx(len(held) / period, rel=0.2)
        assert np.isin(held, other).mean() == pytest.approx(fraction, rel=0.15)


def test_numbers_past_64_bits_of_product():
    cuts, key, size = [(123_456_789, 10**9 - 63)], 5, 2**55
    for part in (0, 1):
        chosen = _core.choose_part(cuts, key, part, size)
        numbers = chosen.apply(np.arange(chosen.size - 50, chosen.size, dtype=np.uint64))
        assert (_core.parts_of_numbers(cuts, np.array([key], np.uint64), numbers) == part).all()
        assert size - 500 < numbers[0] and numbers[-1] < size and (np.diff(numbers.view(np.int64)) > 0).all()
    assert abs(size - chosen.size - size * cuts[0][0] // cuts[0][1]) < 3


@pytest.mark.parametrize("options", [{}, {"stratify": "y"}, {"by": "group"}], ids=str)
def test_other_row_groups_chunks_and_more_rows_move_no_row(tmp_path, options):
    rows = [{"id": i, "y": i * i % 7, "group": f"patient {i // 3}"} for i in range(1300)]
    for name, count, size in (("a", 1000, 100), ("b", 1000, 77), ("c", 1300, 500)):
        pq.write_table(pa.Table.from_pylist(rows[:count]), tmp_path / f"{name}.parquet", row_group_size=size)
    first, *others = [Dataset(tmp_path / f"{name}.parquet") for name in "abc"]
    others.append(write(tmp_path / "own", rows[:1000], chunk_bytes=3000, compression="zstd"))
    others.append(write(tmp_path / "own2", rows[:1000]) and write(tmp_path / "own2", rows[1000:], mode="append"))
    others += [concat([first, write(tmp_path / "more", rows[1000:])]), first.select(slice(None, None, -1))]
    before = parts_of(first.split([0.9, 0.1], **options))
    assert 50 < sum(before.values()) < 150
    for other in others:
        assert moved(before, parts_of(other.split([0.9, 0.1], **options))) == []


def test_a_row_has_its_part_through_any_view_and_beside_any_source():
    one, grown, two = table(range(500)), table(range(640)), table(range(1000, 1400))
    alone = parts_of(grown.split([0.8, 0.2])) | parts_of(two.split([0.8, 0.2]))
    views = [one.filter(pc.field("id") > 77), one.select([*range(499, 0, -3), 4, 4]), concat([one, two])]
    for view in (*views, concat([grown, two]), concat([two, one, views[0]]).select(slice(None, None, 2))):
        parts = view.split([0.8, 0.2])
        assert all(alone[i] == number for number, part in enumerate(parts) for i in part.column("id"))


@pytest.mark.parametrize("options", [{}, {"by": "id"}, {"stratify": "y"}, {"by": "id", "stratify": "y"}], ids=str)
def test_a_split_of_a_part_has_a_seed_of_its_own(options):
    train = table(range(5000), y=[0, 1] * 2500).split([0.8, 0.2], **options)[0]
    for view in (train, train.select(list(range(3800))), concat([train]), pickle.loads(pickle.dumps(train))):
        inner, held = view.split([0.8, 0.2], **options)
        assert len(held) == pytest.approx(0.2 * len(view), rel=0.12)
        assert len(inner.split([0.8, 0.2], **options)[1]) == pytest.approx(0.2 * len(inner), rel=0.12)


def test_groups_of_any_type_stay_together(tmp_path):
    plain = {
        "int": lambda g: g - 20,
        "float": lambda g: [g / 4, float("nan"), -0.0, float("inf"), 1e300][g if g < 5 else 0],
        "text": lambda g: "é" * g or None,
        "bytes": lambda g: bytes(g),
        "list": lambda g: [str(g), None][: g % 3],
        "pair": lambda g: {"site": g % 5, "visit": [g // 5]},
    }
    others = {
        "day": lambda g: datetime.date(2020, 1, 1) + datetime.timedelta(g),
        "uuid": lambda g: uuid.UUID(int=g),
        "array": lambda g: np.array([g, 1], np.float16),
        "complex": lambda g: complex(0, g),
        "tuple": lambda g: (g // 2, g % 2 == 0),
    }
    rows = [{"id": i} | {name: make(i % 60) for name, make in (plain | others).items()} for i in range(240)]
    dataset = write(tmp_path, rows, chunk_bytes=5000, compression="lz4")
    for name in plain | others:
        parts = parts_of(dataset.split([0.5, 0.5], by=name))
        assert all(parts[i] == parts[i % 60] for i in range(240)) and 50 < sum(parts.values()) < 190
        if name in plain:
            model = order_specification.keyed_split([row[name] for row in rows], [0.5, 0.5], 0)
            assert [parts[i] for i in range(240)] == model
    shuffled = dataset.select(np.random.default_rng(0).permutation(np.arange(240).repeat(3)))  # It is read by chunk.
    assert parts_of(shuffled.split([0.5, 0.5], by="tuple")) == parts


def test_a_group_keeps_its_part_in_another_type():
    numbers = pa.array([None, *range(-49, 50)])
    texts = numbers.cast(pa.string())
    same = [numbers, numbers.cast(pa.int8()), numbers.cast(pa.float32())]
    same += [texts, texts.dictionary_encode(), texts.cast(pa.large_binary())]
    first, *others = (parts_of(table(range(100), g=one).split([0.5, 0.5], by="g")) for one in same)
    assert others == [first] * 5


def test_an_id_that_turns_a_column_into_text_moves_no_group(tmp_path):
    lines = ["id,customer", *(f"{n},{10_000 + n}" for n in range(200))]
    found = []
    for name, more in (("before.csv", []), ("after.csv", ["200,00042"])):
        (tmp_path / name).write_text("\n".join(lines + more))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.append(set(Dataset(tmp_path / name).split([0.8, 0.2], by="customer")[1].column("id")))
    assert found[0] == found[1] - {200}


def add_photos(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(PHOTO)


def parts_of_photos(folder, fractions, **options):
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.png"))
    parts = Dataset(folder).split(fractions, **options)
    return {names[row]: number for number, part in enumerate(parts) for row in part.indices}


@pytest.mark.parametrize("stratify", [None, "label"])
def test_photos_keep_their_parts(tmp_path, stratify):
    folder, fractions = tmp_path / "photos", [0.8, 0.1, 0.1]
    add_photos(folder, names := [f"{kind}/{n:03}.png" for kind in ("cats", "dogs", "eels") for n in range(1, 68)])
    before, kinds = parts_of_photos(folder, fractions, stratify=stratify), [name[:4] for name in names]
    first = [before[name] for name in names]
    if stratify:
        counts = collections.Counter((name[:4], part) for name, part in before.items())
        assert all(abs(counts[kind, part] - 67 * share) < 1 for kind in kinds for part, share in enumerate(fractions))
    for name in [*(f"cats/000{n}.png" for n in range(6)), "ants/0.png"]:  # A new first class renumbers the others.
        add_photos(folder, [name])
        after = parts_of_photos(folder, fractions, stratify=stratify)
        crossings = [sorted((before[row], after[row])) for row in moved(before, after)]
        assert crossings in ([[], [[0, 1]], [[1, 2]], [[0, 1], [1, 2]], [[1, 2], [0, 1]]] if stratify else [[]])
        assert all(row[:4] == name[:4] for row in moved(before, after))
        before = after
    assert parts_of_photos(shutil.copytree(folder, tmp_path / "elsewhere"), fractions, stratify=stratify) == before
    assert first == order_specification.keyed_split(names, fractions, 0, values=kinds if stratify else None)


@pytest.mark.parametrize("stratify", [None, "cls"])
def test_tars_go_by_their_keys_however_they_are_sharded(tmp_path, stratify):
    def members(n):
        return {"cls": b"%d" % (n % 3), "bin": b"x"}.items()

    one, other = (shards(tmp_path / str(count), count, 120 // count, members=members) for count in (2, 5))
    keys = [f"{n:04}" for n in range(120)]
    model = order_specification.keyed_split(keys, [0.7, 0.3], 0, values=[0, 1, 2] * 40 if stratify else None)
    for dataset in (Dataset(one), Dataset(sorted(other.glob("*.tar"))[::-1])):
        assert parts_of(dataset.split([0.7, 0.3], stratify=stratify), "__key__") == dict(zip(keys, model, strict=True))
    held = Dataset(other, columns=["cls"]).split([0.7, 0.3], stratify=stratify)[1]
    assert held.indices.tolist() == np.flatnonzero(model).tolist()


@pytest.mark.parametrize("options", [{}, {"by": "id"}], ids=str)
def test_parts_know_their_chunks(records, options):
    ends = np.cumsum(records._provider.chunk_rows)
    for part in records.split([0.98, 0.02], **options):
        assert impl_of(part).runs.counts == [n for n in np.bincount(np.searchsorted(ends, part.indices, "right")) if n]
        assert sorted(ids_of(Loader(part, 9, shuffle=True, lanes=2, device="cpu"))) == part.indices.tolist()


def test_a_filter_moves_no_row_of_a_stratified_split():
    first, second = (table(ids, y=[i % 3 for i in ids]) for ids in (range(300), range(300, 500)))
    before = parts_of(concat([first, second]).split([0.8, 0.2], stratify="y"))
    kept = concat([first.filter(pc.field("id") > 4), second]).select(slice(None, None, -2))
    assert not moved(parts_of(kept.split([0.8, 0.2], stratify="y")), before)


@pytest.mark.parametrize("options", [{}, {"stratify": "y"}, {"by": "id"}, {"exact": True}], ids=str)
def test_a_filter_of_a_part_moves_no_row_of_its_stratified_split(options):
    part = table(range(3000), y=[i % 3 for i in range(3000)]).split([0.8, 0.2], **options)[1]
    halves = part.split([0.5, 0.5], stratify="y")
    assert np.abs(np.bincount(halves[0].column("y")) - np.bincount(halves[1].column("y"))).max() <= 1
    kept = part.filter(pc.field("id") > 40)
    for view in (kept, part.select(slice(5, None)).select([9, 3, *range(20, 400)]), concat([kept, kept])):
        assert not moved(parts_of(pickle.loads(pickle.dumps(view)).split([0.5, 0.5], stratify="y")), parts_of(halves))


def test_a_stratified_split_reads_a_source_once_for_all_its_views(monkeypatch):
    whole, scans, strata = table(range(300), y=[i % 3 for i in range(300)]), [], keyed_split.strata
    before = parts_of(whole.split([0.8, 0.2], stratify="y"))
    monkeypatch.setattr(keyed_split, "strata", lambda *arguments: scans.append(arguments) or strata(*arguments))
    joined = concat([whole.select(range(start, start + 30)) for start in range(0, 300, 30)])
    assert parts_of(joined.split([0.8, 0.2], stratify="y")) == before and len(scans) == 1


@pytest.mark.parametrize("stratify", [None, "y"])
def test_a_hugging_face_row_keeps_its_part_through_filter_and_shuffle(stratify):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"id": range(300), "y": [0, 1, 2] * 100})
    after = parts_of(Dataset(rows.select(range(299, 3, -1)).shuffle(seed=1)).split([0.8, 0.2], stratify=stratify))
    assert not moved(after, parts_of(Dataset(rows).split([0.8, 0.2], stratify=stratify)))


def test_a_time_keeps_its_part_in_another_unit():
    times = np.arange(-150, 150).astype("datetime64[h]") + np.timedelta64(250, "ms")
    tables = [table(range(300), at=times.astype(f"datetime64[{unit}]")) for unit in ("ms", "us", "ns")]
    found = [parts_of(one.split([0.8, 0.2], by="at")) for one in tables]
    assert found[0] == found[1] == found[2] == parts_of(tables[0].split([0.8, 0.2], by=times))
    assert 40 < sum(found[0].values()) < 80


def test_a_split_of_cut_documents_is_refused(records):
    cut = pack(records, "ids", 16)
    for rows in (cut, cut.select(range(99)), concat([cut, cut]), pack(cut, "ids", 32, split=False)):
        with pytest.raises(UsageError, match=r"one document in two parts. Split first, and pack each part.*exact=True"):
            rows.split([0.9, 0.1])
    assert list(map(len, cut.split([0.8, 0.2], exact=True))) == [100, 25]
    with pytest.raises(UsageError, match="one document in two parts"):
        cut.split([100, 25])
    whole = pack(records, "ids", 16, split=False)
    train, held = ({one for row in part.indices for one in whole.examples(row)} for part in whole.split([0.9, 0.1]))
    assert not train & held


def test_stored_rows_that_overlap_are_not_split(records, tmp_path):
    cut = pack(records, "ids", 16)
    save(pack(records, "ids", 16).select([0]), tmp_path / "grown")
    for rows in (
        saved := save(cut, tmp_path / "cut", shuffle=True, metadata={"by": "us"}),
        save(concat([saved.select(range(50)), write(tmp_path / "plain", cut[:9], schema=cut.schema)]), tmp_path / "b"),
        write(tmp_path / "grown", cut[:50], mode="append"),
        optimize(len, cut.map(dict), tmp_path / "made", num_workers=0, progress=False),
    ):
        with pytest.raises(UsageError, match="one document in two parts"):
            rows.split([0.8, 0.2])
    assert list(map(len, saved.split([0.8, 0.2], exact=True))) == [100, 25]
    for maker, drawn in {"weighted": weighted(records, range(1003)), "mix": mix([records], length=2000)}.items():
        with pytest.raises(UsageError, match=f"drawn by {maker}, which repeats some.*or pass by"):
            (rows := save(drawn, tmp_path / maker)).split([0.8, 0.2])
        train, held = (set(part.column("id")) for part in rows.split([0.8, 0.2], by="id"))
        assert not train & held
    for number, rows in enumerate((pack(records, "ids", 16, split=False), mix([records], length=500))):
        assert sum(map(len, save(rows, tmp_path / str(number)).split([0.8, 0.2]))) == len(rows)


@pytest.mark.parametrize(
    "over",
    [
        lambda part: part,
        lambda part: part.select([5, 1, 9]),
        lambda part: part.map(dict),
        lambda part: concat([part]),
        lambda part: pack(part, "ids", 8),
        lambda part: pack(part, "ids", 8, split=False),
        lambda part: mix([weighted(part, by="meta.even")]),
    ],
)
@pytest.mark.parametrize("stratify", [None, "meta.even"])
def test_the_state_of_an_exact_split_names_the_option(records, over, stratify):
    exact, keyed = (
        Loader(over(records.split([0.9, 0.1], stratify=stratify, exact=one)[1]), 4, device="cpu") for one in (1, 0)
    )
    with pytest.raises(StateError, match=r"of other data.*give split exact=True"):
        keyed.load_state_dict(exact.state_dict())
    with pytest.raises(StateError, match=r"of other data.*'$"):
        exact.load_state_dict(keyed.state_dict())


def test_so_does_a_state_that_is_carried_over(records):
    exact, keyed = (Loader(mix({"a": records.split([0.9, 0.1], exact=one)[1]}), 4, device="cpu") for one in (1, 0))
    with pytest.raises(StateError, match=r"source 'a' is not the data.*give split exact=True"):
        keyed.load_state_dict(exact.state_dict(), carry_over=True)
