"""`__key__` follows its row through views and joins, and is what a split goes by."""

import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from shards import picture

from pyloader import Dataset, Loader, UsageError, concat, mix, save, weighted

import order_specification

KEY = "__key__"
NAMES = [f"{'ab'[n // 20]}/{n:02}.png" for n in range(40)]
VIEWS = {
    "whole": lambda rows: rows,
    "select": lambda rows: rows.select([30, 2, 2, 17]),
    "filter": lambda rows: rows.filter(pc.field("label") == 1),
    "split": lambda rows: rows.split([0.5, 0.5], stratify="label")[1].split([0.5, 0.5])[0],
    "concat": lambda rows: concat([rows.select([39]), rows]).select(slice(None, None, -3)),
    "mix": lambda rows: mix([rows.select(range(5)), weighted(rows, by="label", length=6)]),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys") / "photos"
    for number, name in enumerate(NAMES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(picture(number))
    return folder


def manifest(photos, names, **options):
    path = photos.parent / f"{len(names)}-{names[0][2:4]}.csv"
    path.write_text("file,label\n" + "".join(f"{name},{int(name[0] == 'b')}\n" for name in names))
    return Dataset(path, files={"image": "photos/{file}"}, **options)


@pytest.fixture(params=["folder", "manifest"])
def opened(request, photos):
    """A function that opens the photos, and what their keys begin with."""
    if request.param == "folder":
        return lambda **options: Dataset(photos, **options), ""
    return lambda **options: manifest(photos, NAMES, **options), "photos/"


@pytest.mark.parametrize("view", VIEWS)
def test_a_key_follows_its_row(opened, view, tmp_path):
    (open_with, prefix), wrap = opened, VIEWS[view]
    rows, shown = wrap(open_with()), wrap(open_with(columns=["image", "label", KEY]))
    by_pixels = {one["image"].tobytes(): prefix + name for one, name in zip(open_with(), NAMES, strict=True)}
    expected = [by_pixels[sample["image"].tobytes()] for sample in rows]
    assert pickle.loads(pickle.dumps(rows)).column(KEY).tolist() == expected == [sample[KEY] for sample in shown]
    assert rows.unique(KEY) == sorted(set(expected)) and rows.lengths(KEY).tolist() == list(map(len, expected))
    for source in (rows, rows.map(dict)):
        loader = Loader(source, 7, columns=["label", KEY], device="cpu")
        assert [key for batch in loader for key in batch[KEY]] == expected
        loader.load_state_dict(Loader(source, 7, columns=["label"], device="cpu").state_dict())
    assert KEY not in rows[0] and KEY not in next(iter(Loader(rows, 2, device="cpu")))
    assert KEY not in save(rows, tmp_path / "plain")[0]
    assert save(shown, tmp_path / "shown").column(KEY).tolist() == expected


def test_filter_and_by_take_the_key(opened):
    rows, prefix = opened[0]().select(range(39, -1, -1)), opened[1]
    assert rows.filter(pc.ends_with(pc.field(KEY), "7.png")).indices.tolist() == [37, 27, 17, 7]
    assert sorted(weighted(concat([rows, rows.select([0] * 9)]), by=KEY, length=40).column(KEY)) == [
        prefix + name for name in NAMES
    ]
    with pytest.raises(UsageError, match="'__key__', which is not a field"):
        Dataset(pa.table({"label": [1]})).filter(pc.field(KEY) == "a")


def test_a_split_goes_by_the_key(opened, tmp_path):
    open_with, prefix = opened
    keys = [prefix + name for name in NAMES]
    held = {key for key, part in zip(keys, order_specification.keyed_split(keys, [0.7, 0.3], 0), strict=True) if part}
    copy = save(open_with(columns=["label", KEY]), tmp_path / "copy", shuffle=True)
    for rows, by in [(open_with(), None), (open_with(), KEY), (open_with(columns=["label"]), None), (copy, KEY)]:
        assert set(rows.split([0.7, 0.3], by=by)[1].column(KEY)) == held


def test_a_manifests_rows_keep_their_parts_when_it_is_sorted_or_cut(photos):
    whole, fewer = (
        set(manifest(photos, names).split([0.7, 0.3])[1].column(KEY)) for names in (NAMES, NAMES[:4:-1] + NAMES[5:9])
    )
    assert fewer == whole - {f"photos/{name}" for name in NAMES[:5]}
