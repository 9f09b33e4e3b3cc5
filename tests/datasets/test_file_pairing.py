"""Which file a row gets under `files=`, and which part of a split. Each text file holds its own path."""

import json
import os
import tarfile

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

from pyloader import (
    Array,
    CorruptDataError,
    Dataset,
    DatasetNotFoundError,
    Loader,
    Optional,
    SchemaError,
    UsageError,
    concat,
)
from pyloader.transforms import CenterCrop

from conversion import file
from pictures import encoded

PICTURE = encoded(PIL.Image.new("RGB", (4, 4)), "PNG")
TEXT = {"t": "t/{id}.txt"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make(tmp_path):
    def files(*names):
        for name in names:
            file(tmp_path, name, name if name.endswith((".txt", ".json")) else PICTURE)

    return files


def keys(dataset):
    return dataset.column("__key__").tolist()


@pytest.mark.parametrize(("other", "has_mask"), [("b.JPG", False), ("b.jpeg", False), ("b.png", True)])
def test_no_image_is_lost_to_its_extension(make, other, has_mask):
    make("images/a.jpg", f"images/{other}", "images/a.txt", "images/labels.json", "masks/a.png")
    make(*["masks/b.bmp", "masks/b.png"] * has_mask)
    masks = {"mask": "masks/{key}.png"} if has_mask else {}
    with pytest.raises(UsageError, match=rf"{other} would be left out.*'images/{{key}}\.\*'"):
        Dataset(".", files={"image": "images/{key}.jpg", **masks})
    dataset = Dataset(".", files={"image": "images/{key}.*", **masks})
    assert keys(dataset) == ["a", "b"] and [row["image"].size for row in dataset] == [(4, 4)] * 2


def test_unrelated_files_are_ignored_and_two_for_one_key_are_refused(make):
    make("a.jpg", "a.png", "a.txt", "logo.gif", "gone.txt", "gone.json")
    assert keys(Dataset(".", files={"image": "{key}.jpg", "t": "{key}.txt"})) == ["a"]
    assert keys(Dataset(".", files={"mask": "{key}.png", "image": "{key}.*"})) == ["a"]
    with pytest.raises(UsageError, match=r"a\.jpg and .*a\.png both fit"):
        Dataset(".", files={"image": "{key}.*"})


def test_an_optional_file_may_be_missing(make):
    make("images/a.jpg", "images/b.jpg", "labels/b.txt")
    files = {"image": "images/{key}.jpg", "labels": "labels/{key}.txt"}
    with pytest.raises(DatasetNotFoundError, match=r"types=\{'labels': Optional\(str\)\}"):
        Dataset(".", files=files)
    assert [row["labels"] for row in Dataset(".", files=files, types={"labels": Optional(str)})] == [
        None,
        "labels/b.txt",
    ]
    with pytest.raises(DatasetNotFoundError, match="2 of the 2"):
        Dataset(".", files={**files, "labels": "labels/{key}.text"}, types={"labels": Optional(str)})


@pytest.mark.parametrize(("path", "key"), [("{}/t/1.txt", "1"), ("t/{}/1.txt", "val/1")])
def test_keys_join_no_splits(make, path, key):
    make(path.format("train"), path.format("val"))
    with pytest.raises(UsageError, match="Pass split, as one of: train, val"):
        Dataset(".", files={"t": "{key}.txt"})
    dataset = Dataset(".", files={"t": "t/{key}.txt"}, split="validation", columns=["t", "__key__"])
    assert dataset[:] == [{"t": path.format("val"), "__key__": key}]


def test_a_table_of_keys_is_not_ignored(make, tmp_path):
    make("1.txt", "2.txt")
    file(tmp_path, "other.csv", "monkey,y\n1,5\n")
    files = {"t": "{key}.txt"}
    assert len(Dataset(".", files=files)) == 2
    file(tmp_path, "m.csv", "key,y\n1,5\n")
    with pytest.raises(UsageError, match=r"m\.csv has a column named key.*columns=\['t'\]"):
        Dataset(".", files=files)
    assert Dataset("m.csv", files=files)[:] == [{"key": 1, "y": 5, "t": "1.txt"}]
    assert len(Dataset(".", files=files, columns=["t"])) == 2


def test_a_split_has_the_files_of_the_one_folder_that_fits(make, tmp_path):
    for split in ("train", "test"):
        file(tmp_path, f"d/{split}/m.csv", "id,y\n1,0\n")
    with pytest.raises(UsageError, match="neither"):
        Dataset("d", split="train", files=TEXT)
    make("d/train/t/1.txt")
    assert Dataset("d", split="train", files=TEXT)[0]["t"] == "d/train/t/1.txt"
    make("d/t/1.txt")
    assert Dataset("d", split="test", files=TEXT)[0]["t"] == "d/t/1.txt"
    assert Dataset("d/*/m.csv", split="train", files=TEXT)[0]["t"] == "d/train/t/1.txt"
    with pytest.raises(UsageError, match="both"):
        Dataset("d", split="train", files=TEXT)


def test_a_repointed_link_changes_no_file(make, tmp_path):
    make("v1/t/1.txt", "v2/t/1.txt")
    file(tmp_path, "v1/m.csv", "id,y\n1,0\n")
    os.symlink("v1", "current")
    datasets = [Dataset("current/m.csv", files={"t": template}) for template in ("t/{id}.txt", "{id}/../t/1.txt")]
    (tmp_path / "v1/1").mkdir()
    os.remove("current"), os.symlink("v2", "current")
    assert [dataset[0]["t"] for dataset in datasets] == ["v1/t/1.txt"] * 2


def test_spelling_changes_no_key_part_or_identity(tmp_path, monkeypatch):
    file(tmp_path, "d/m.csv", "id,y\n" + "".join(f"p{n},0\n" for n in range(40)))
    os.symlink("d", "link")

    def facts(source, root):
        dataset = Dataset(source, files={"t": f"{root}{{id}}.txt"})
        return tuple(keys(dataset)), tuple(dataset.split([0.5, 0.5])[0].column("id")), dataset.identity

    roots = ["t/", "./t/", "t//", "t/../t/", "../d/t/", f"{tmp_path}/d/t/", f"{tmp_path}/link/t/"]
    ((names, _, _),) = {facts(source, root) for source in ("d/m.csv", "link/m.csv") for root in roots}
    assert names[0] == "t/p0.txt"
    assert facts("d/m.csv", "../t/") == facts("d/m.csv", f"{tmp_path}/t/")
    table = pa.table({"id": [f"p{n}" for n in range(40)]})
    relative = facts(table, "t/")
    monkeypatch.chdir("d")
    assert facts(table, f"{tmp_path}/t/") == relative


def test_values_from_windows_and_other_spellings(make, tmp_path):
    make("t/1.txt", "t\\2.txt")
    paths = ["t/1.txt", "./t/1.txt", "t//1.txt", "t\\1.txt", ".\\t\\1.txt", "t\\2.txt"]
    dataset = Dataset(pa.table({"path": paths}), files={"t": "{path}"})
    assert [row["t"] for row in dataset] == ["t/1.txt"] * 5 + ["t\\2.txt"] and set(keys(dataset)[:5]) == {"t/1.txt"}
    assert keys(Dataset(".", files={"t": "{key}.txt"})) == ["t/1", "t\\2"]


def test_no_split_parts_a_file_silently():
    rows = [{"id": n, "label": (n * 7 + box) % 5} for n in range(100) for box in range(1 + n % 3)]
    whole = Dataset(pa.Table.from_pylist(rows), files=TEXT)
    halves = [Dataset(pa.Table.from_pylist(some), files=TEXT) for some in (rows[::2], rows[1::2])]
    for dataset in (whole, concat(halves), whole.select(range(150))):
        for stratify in (None, "label", dataset.column("label")):
            train, held_out = dataset.split([0.8, 0.2], stratify=stratify)
            assert len(held_out) > 10 and set(train.column("id")).isdisjoint(held_out.column("id"))
        with pytest.raises(UsageError, match=r"name one file.*exact=True"):
            dataset.split([len(dataset) - 40, 40])
        assert len(dataset.split([len(dataset) - 40, 40], exact=True)[1]) == 40
    apart = [Dataset(pa.table({"id": range(5)}), files={"t": f"{name}/{{id}}.txt"}) for name in "ab"]
    assert len(concat(apart).split([7, 3])[1]) == 3


def test_a_member_or_caption_fills_a_template_with_its_text(make, tmp_path):
    make("t/x.txt", "pets/0.png")
    with tarfile.open("a.tar", "w") as tar:
        tar.add(file(tmp_path, "pets/0.txt", "x"), "0.txt")
    assert Dataset("a.tar", files={"t": "t/{txt}.txt"})[0]["t"] == "t/x.txt"
    assert Dataset("pets", files={"t": "../t/{txt}.txt"})[0]["t"] == "t/x.txt"


def test_errors_name_what_works(make, tmp_path):
    make("a.png")
    file(tmp_path, "chats.jsonl", "\n".join(json.dumps({"im": one}) for one in ("a.png", ["a.png"])))
    with pytest.warns(match="stored as JSON"), pytest.raises(UsageError, match="as a list of one"):
        Dataset("chats.jsonl", files={"im": "{im}"})
    for value, advice in {PICTURE: r"types=\{'a': Image\(\)\}", "a.png": r"files=\{'a': '\{a\}'\}"}.items():
        with pytest.raises(UsageError, match=advice):
            next(iter(Loader(Dataset(pa.table({"a": [value]})), 1, transforms={"a": CenterCrop(2)})))


def test_parquet_with_only_paths_names_a_call_that_reads_them(make, tmp_path):
    datasets = pytest.importorskip("datasets")
    make("a.png")
    rows = datasets.Dataset.from_dict({"image": [str(tmp_path / "a.png")]}).cast_column("image", datasets.Image())
    rows.to_parquet("a.parquet")
    with pytest.raises(SchemaError, match="from_parquet"):
        Dataset("a.parquet")[0]
    assert Dataset(datasets.Dataset.from_parquet("a.parquet", cache_dir="cache"))[0]["image"].size == (4, 4)


@pytest.mark.parametrize(
    ("dtype", "header", "expected"),
    [
        ("uint8", "'<u1', 'shape': (2, 2, ), 'fortran_order':  True", [[0, 2], [1, 3]]),
        ("uint8", "'|u1', 'fortran_order': False, 'shape': ()", 0),
        ("bool", "'|b1', 'fortran_order': False, 'shape': (5,)", [False, True, True, True, False]),
        ("int16", "'>i2', 'fortran_order': False, 'shape': (2,)", "its dtype >i2"),
        ("uint8", "'|u1', 'fortran_order': 1, 'shape': (2,)", "header is damaged"),
        ("uint8", f"'|u1', 'fortran_order': False, 'shape': (0, {2**62}, 4)", "shape is damaged"),
        ("uint8", f"'|u1', 'fortran_order': False, 'shape': ({'1,' * 65})", "too many dimensions"),
    ],
)
def test_npy_headers_that_numpy_does_not_write(tmp_path, dtype, header, expected):
    text = f"{{'descr': {header}}}\n".encode()
    file(tmp_path, "0.npy", b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + bytes([0, 1, 2, 3, 0]))
    dataset = Dataset(".", files={"x": "{key}.npy"}, types={"x": Array(dtype)})
    if isinstance(expected, str):
        with pytest.raises(CorruptDataError, match=expected):
            dataset[0]
    else:
        assert dataset[0]["x"].tolist() == expected == np.load("0.npy").tolist()
