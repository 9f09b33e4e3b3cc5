"""`files=`, `types=`, `columns=` and `__key__` on local data. The files themselves are the oracle."""

import json
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from pyloader import (
    Array,
    CorruptDataError,
    Dataset,
    DatasetNotFoundError,
    Image,
    List,
    Loader,
    Optional,
    StateError,
    UsageError,
    concat,
    pack,
)
from pyloader.transforms import CenterCrop, Mask, Pad

from conversion import file
from loops import run_ranks
from pictures import encoded
from support import assert_same, write

IMAGE = {"image": "images/{id}.png"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def picture(shade, mode="RGB", kind="PNG"):
    return encoded(PIL.Image.new("L", (6, 4), shade).convert(mode), kind)


def shades(dataset, **options):
    loader = Loader(dataset, 3, device="cpu", transforms={"image": CenterCrop(2)}, **options)
    return [shade for batch in loader for shade in batch["image"][:, 0, 0, 0].tolist()]


def manifest(folder, count=12, form="csv"):
    """Row `i` has the label `i`, and names an image of that shade."""
    rows = [{"id": f"{i:03}", "label": i} for i in range(count)]
    for row in rows:
        file(folder, f"images/{row['id']}.png", picture(row["label"]))
    if form == "csv":
        return file(folder, "rows.csv", "id,label\n" + "".join(f"{row['id']},{row['label']}\n" for row in rows))
    if form == "jsonl":
        return file(folder, "rows.jsonl", "\n".join(map(json.dumps, rows)))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=5)
        return folder / "rows.parquet"
    if form == "table":
        return pa.Table.from_pylist(rows)
    if form == "hugging face":
        return pytest.importorskip("datasets").Dataset.from_list(rows[::-1]).select(range(count)[::-1])
    write(folder, rows, compression=None if form == "ours" else form, chunk_bytes=100)
    return folder


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "table", "hugging face", "ours", "zstd"])
def test_every_kind_of_manifest_gives_its_files(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path if form in ("table", "hugging face") else "/")
    source = manifest(tmp_path, form=form)
    dataset = Dataset(source, files=IMAGE)
    only = Dataset(source, files=IMAGE, columns=["image", "__key__"])
    monkeypatch.chdir("/")
    assert dataset.schema == {"id": str, "label": int, "image": Image()}
    assert shades(dataset) == shades(pickle.loads(pickle.dumps(dataset))) == shades(only) == list(range(12))
    assert list(only[7]) == ["image", "__key__"]
    assert only[7]["__key__"] == ("007.png" if form in ("table", "hugging face") else "images/007.png")
    assert dataset.column("label").tolist() == list(range(12))
    assert sorted(shades(dataset.split([0.5, 0.5], stratify=np.arange(12) % 2)[0], shuffle=True)) == sorted(
        dataset.split([0.5, 0.5], stratify=np.arange(12) % 2)[0].column("label")
    )


def test_a_state_resumes_on_other_ranks_and_in_a_copy(tmp_path):
    one, other = (Dataset(manifest(tmp_path / name), files=IMAGE) for name in "ab")
    steps, state = run_ranks(one, 2, 2, steps=1, shuffle=True)
    rest, _ = run_ranks(other, 4, 1, state, shuffle=True)
    batches = [batch for step in steps + rest for batch in step]
    found = [(int(n), int(image[0, 0, 0])) for b in batches for n, image in zip(b["label"], b["image"], strict=True)]
    assert sorted(found) == [(i, i) for i in range(12)]
    with pytest.raises(StateError):
        run_ranks(Dataset(tmp_path / "a/rows.csv", files={"image": "other/{id}.png"}), 2, 2, state, shuffle=True)


def test_values_are_text(tmp_path):
    names = ["a{id}", "b*", "c?", "d#1", "e%20f", "g h", "[i]", "é", "{0..1}", "~"]
    for shade, name in enumerate(names):
        file(tmp_path, f"{{x}}/{name}.png", picture(shade))
    rows = file(tmp_path, "rows.jsonl", "\n".join(json.dumps({"a": {"b": name}}) for name in names))
    assert shades(Dataset(rows, files={"image": "{{x}}/{a.b}.png"})) == list(range(len(names)))

    for shade, name in enumerate(["1.10", "1.1", "2", "0005", "-006"]):
        file(tmp_path, f"images/{name}.png", picture(shade))
    assert shades(Dataset(file(tmp_path, "a.csv", "id\n1.10\n1.1\n2\n"), files=IMAGE)) == [0, 1, 2]
    padded = Dataset(pa.table({"id": pa.array([5, -6], pa.int8())}), files={"image": tmp_path / "images/{id:04d}.png"})
    assert shades(padded) == [3, 4]


def test_lists_nulls_and_paths_outside(tmp_path):
    file(tmp_path, "a.png", picture(1))
    file(tmp_path, "in/b.JPG", picture(2, kind="JPEG"))
    lists = [["../a.png", "b.JPG"], [], None, [None, str(tmp_path / "a.png"), ""]]
    lines = [json.dumps({"images": paths, "one": paths[0] if paths else ""}) for paths in lists]
    dataset = Dataset(file(tmp_path, "in/chats.jsonl", "\n".join(lines)), files={"images": "{images}", "it": "{one}"})
    assert dataset.schema["images"] == Optional(List(Optional(Image()))) and dataset.schema["it"] == Optional(Image())
    found = [row["images"] and [one and one.getpixel((0, 0))[0] for one in row["images"]] for row in dataset]
    assert found == [[1, 2], [], None, [None, 1, None]]
    assert dataset.lengths("images").tolist() == [2, 0, 0, 3]
    assert [row["it"] is None for row in dataset] == [False, True, True, True]


def test_the_extension_gives_the_type(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(tmp_path / "0.npy", array)
    for end, content in {"txt": "\ufeffé\r\n", "json": '{"a": [1]}', "cls": "\ufeff7\n", "bin": b"\xff"}.items():
        file(tmp_path, f"0.{end}", content)
    dataset = Dataset(tmp_path, files={end: f"{{key}}.{end}" for end in ("txt", "json", "cls", "bin", "npy")})
    sample = dataset[0]
    assert np.array_equal(sample.pop("npy"), array)
    assert sample == {"txt": "é\r\n", "json": {"a": [1]}, "cls": 7, "bin": b"\xff"}
    assert Dataset(tmp_path, files={"a": "{key}.cls"}, types={"a": str})[0] == {"a": "7\n"}


@pytest.mark.parametrize("shape", [(2, 3, 4), (None, 3, 4), (None, None, 4), None])
@pytest.mark.parametrize("dtype", ["float32", "bool", "uint8", "int64"])
def test_arrays_of_a_declared_type_are_read_by_the_engine(tmp_path, shape, dtype):
    arrays = np.random.default_rng(0).integers(0, 3, (2, 2, 3, 4)).astype(dtype)
    np.save(tmp_path / "0.npy", arrays[0])
    np.save(tmp_path / "1.npy", np.asfortranarray(arrays[1]))
    np.save(tmp_path / "2.npy", arrays[0].astype("float64"))
    file(tmp_path, "3.npy", (tmp_path / "0.npy").read_bytes()[:-1])
    dataset = Dataset(tmp_path, files={"x": "{key}.npy"}, types={"x": Array(dtype, shape)})
    steps = {"x": Pad(0, dim=(0, 1, 2))}
    assert torch.equal(
        next(iter(Loader(dataset.select([0, 1]), 2, transforms=steps, device="cpu")))["x"], torch.tensor(arrays)
    )
    for row, message in {2: "2.npy cannot be read: its dtype <f8", 3: "3.npy cannot be read: it is cut short"}.items():
        with pytest.raises(CorruptDataError, match=f"sample {row}, field x: .*{message}"):
            dataset[row]


def pickled_array():
    return b"\x93NUMPY\x01\x00:\x00{'descr': '|O', 'fortran_order': False, 'shape': (1,), } \n" + pickle.dumps([1])


@pytest.mark.parametrize(
    ("end", "good", "bad"),
    [
        ("jpg", picture(1, kind="JPEG"), picture(1, kind="JPEG")[:300]),
        ("jpg", picture(1, kind="JPEG"), None),
        ("txt", b"a", "é".encode("latin-1")),
        ("json", b"1", b"{"),
        ("cls", b"1", b"one"),
        ("npy", b"\x93NUMPY\x01\x00:\x00{'descr': '|u1', 'fortran_order': False, 'shape': (1,), }\n1", pickled_array()),
    ],
    ids=["cut", "missing", "text", "json", "integer", "pickle"],
)
@pytest.mark.parametrize("as_list", [False, True])
def test_a_bad_file_is_a_bad_sample_that_names_it(tmp_path, end, good, bad, as_list):
    for number, content in enumerate([good, good, bad, good]):
        content and file(tmp_path, f"file{number}.{end}", content)
    table = pa.table({"n": [[n] if as_list else n for n in range(4)]})
    dataset = Dataset(table, files={"x": f"{tmp_path}/file{{n}}.{end}"})
    for read in (lambda: dataset[2], lambda: list(Loader(dataset, 4, device="cpu"))):
        with pytest.raises(CorruptDataError, match=f"{tmp_path}/file2.{end}"):
            read()
    loader = Loader(dataset, 4, device="cpu", on_error="skip")
    assert len(list(loader)) == 1 and loader.skipped == [2] and f"file2.{end}" in loader.skipped[0].reason
    assert Dataset(table, files={"x": f"{tmp_path}/file{{n}}.{end}"}, columns=["n"])[2] == table.to_pylist()[2]


def test_a_cut_jpeg_in_a_folder_is_named_also_when_joined(tmp_path):
    file(tmp_path, "pets/cat/0.jpg", picture(1, kind="JPEG")[:300])
    pets = Dataset(tmp_path / "pets")
    narrow = write(tmp_path / "other", [{"image": PIL.Image.new("RGB", (6, 4)), "label": np.int8(0)}])
    for read in (lambda: pets[0], lambda: shades(pets), lambda: shades(concat([pets, narrow]))):
        with pytest.raises(CorruptDataError, match=r"pets/cat/0\.jpg"):
            read()


def test_keys_range_over_the_first_templates_files(tmp_path):
    for shade, key in enumerate(["a", "b.1", "city/c"]):
        file(tmp_path, f"images/{key}.png", picture(shade))
        file(tmp_path, f"images/{key}_seg.png", picture(10 + shade, "P"))
    for stray in ("images/._a.png", "images/notes.txt", "README"):
        file(tmp_path, stray, "")
    files = {"image": "images/{key}.png", "mask": "images/{key}_seg.png"}
    dataset = Dataset(tmp_path, files=files, columns=["image", "mask", "__key__"])
    (batch,) = Loader(dataset, 3, device="cpu", transforms={"image": CenterCrop(2), "mask": Mask("image")})
    assert batch["__key__"] == ["a", "b.1", "city/c"] and batch["mask"].flatten(1)[:, 0].tolist() == [10, 11, 12]
    assert list(Dataset(tmp_path, files=files)[0]) == ["image", "mask"]
    assert Dataset(tmp_path, files={"image": "images/city/{key}_seg.png"}).identity != dataset.identity
    file(tmp_path, "images/d.png", picture(3))
    with pytest.raises(DatasetNotFoundError, match=r"d_seg.png does not exist: 1 of the 4 files of 'image' have no"):
        Dataset(tmp_path, files=files)


def test_a_row_keeps_its_part_when_the_manifest_is_reordered_and_grows():
    def held_out(ids):
        rows = Dataset(pa.table({"id": ids}), files=IMAGE)
        return rows.split([0.7, 0.3])[1].column("id").tolist()

    before = held_out(list(range(200)))
    assert 40 < len(before) < 80 and sorted(n for n in held_out(list(range(300))[::-1]) if n < 200) == before
    assert 20 < len(held_out([None] * 100 + [1])) < 40


def test_types_make_images_of_bytes(tmp_path):
    pq.write_table(pa.table({"image": [picture(1), picture(2)], "name": ["a", "b"]}), tmp_path / "a.parquet")
    assert shades(Dataset(tmp_path / "a.parquet", types={"image": Image()})) == [1, 2]
    grey = Dataset(tmp_path / "a.parquet", types={"image": Image(mode="L")})
    assert grey[0]["image"].mode == "L" and next(iter(Loader(grey, 2, device="cpu")))["image"][0].shape == (1, 4, 6)
    assert Dataset(file(tmp_path, "b.csv", "a,b\n1.10,2\n"), types={"a": str})[0] == {"a": "1.10", "b": 2}


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_columns_apply_to_our_own_format(tmp_path, compression):
    whole = write(tmp_path, [{"a": i, "b": str(i), "c": [i]} for i in range(9)], compression=compression)
    some = Dataset(tmp_path, columns=["c", "a"])
    assert some[4] == {"a": 4, "c": [4]} and some.identity == whole.identity
    assert some.column("a").tolist() == list(range(9))
    assert list(next(iter(Loader(some, 2, device="cpu")))) == ["a", "c"]
    assert_same(pack(some, "c", 2)[:], pack(whole, "c", 2)[:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": "{n}.png"}, "maps a field to a template"),
        ({"files": {"x": "a.png"}}, "must name a column"),
        ({"files": {"x": "{n.png"}}, "stray {"),
        ({"files": {"x": "{m}.png"}}, "names 'm', which is not a field"),
        ({"files": {"x": "{f}.png"}}, "needs text or integers"),
        ({"files": {"x": "{s:03d}.png"}}, "needs integers"),
        ({"files": {"x": "{s}"}}, "extensions 'png' and 'txt'"),
        ({"files": {"x": "{n}.pkl"}}, "pickled"),
        ({"files": {"x": "{n}.png"}, "types": {"x": float}}, "One file is an Image"),
        ({"files": {"x": "a/{n}.png"}, "storage_options": {"timeout": 1}}, "cannot apply"),
        ({"types": {"s": Image()}}, "pass files="),
        ({"types": {"m": Image()}}, "names 'm', which is not a field"),
        ({"columns": ["__key__"]}, "not a field"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UsageError, match=message):
        Dataset(pa.table({"n": [1, 2], "f": [1.5, 2], "s": ["a.png", "b.txt"]}), **options)


def test_a_folders_key_takes_no_digits(tmp_path):
    file(tmp_path, "7.txt", b"seven")
    with pytest.raises(UsageError, match="no leading zeros"):
        Dataset(tmp_path, files={"text": "{key:03d}.txt"})
