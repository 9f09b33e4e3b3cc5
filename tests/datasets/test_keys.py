"""`__key__`, the name of a row that comes from files."""

import tarfile

import PIL.Image
import pytest

from pyloader import Dataset, Image, Loader, UsageError, concat, mix

from conversion import file
from pictures import encoded

KEYS = ["cat/0.png", "cat/1.png", "dog/0.png", "dog/é.png"]


@pytest.fixture(params=["folder", "typed folder", "manifest", "keys"])
def opened(request, tmp_path, monkeypatch):
    """Opens images whose shade is their number."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for shade, key in enumerate(KEYS):
        file(tmp_path, f"pets/{key}", encoded(PIL.Image.new("L", (2, 2), shade), "PNG"))
    source, options = tmp_path / "pets", {}
    if request.param == "manifest":
        source, options = file(source, "rows.csv", "\n".join(["path", *KEYS])), {"files": {"image": "{path}"}}
    elif request.param != "folder":
        options = {"files": {"image": "{key}"}} if request.param == "keys" else {"types": {"image": Image(mode="L")}}
    return lambda **more: Dataset(source, **options, **more)


def named_shades(source, **options):
    batches = Loader(source, 2, shuffle=True, device="cpu", columns=["image", "__key__"], **options)
    return {key: int(image[0, 0, 0]) for b in batches for key, image in zip(b["__key__"], b["image"], strict=True)}


def test_it_is_only_where_columns_names_it(opened):
    dataset = opened()
    assert dataset.column("__key__").tolist() == KEYS == opened(columns=["image"]).column("__key__").tolist()
    assert named_shades(dataset) == {key: shade for shade, key in enumerate(KEYS)}
    assert "__key__" not in [*dataset.schema, *dataset[0], *next(iter(Loader(dataset, 2, device="cpu")))]
    assert opened(columns=["__key__"])[3] == {"__key__": KEYS[3]}


def test_it_passes_through_views(opened):
    joined = concat([opened().select([3]), opened().select([1, 0])])
    assert joined.column("__key__").tolist() == [KEYS[3], KEYS[1], KEYS[0]]
    assert named_shades(joined) == named_shades(mix([joined])) == {KEYS[3]: 3, KEYS[1]: 1, KEYS[0]: 0}
    (batch,) = Loader(joined.map(lambda row: row), 3, columns=["__key__"], device="cpu")
    assert batch == {"__key__": [KEYS[3], KEYS[1], KEYS[0]]}


def test_tars_keep_theirs_beside_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(file(tmp_path, "a.cls", "3"), "a.cls")
    file(tmp_path, "3.txt", "three")
    dataset = Dataset(tmp_path / "a.tar", files={"name": "{cls}.txt"}, columns=["__key__", "name"])
    assert dataset[:] == [{"__key__": "a", "name": "three"}]


def test_other_rows_have_none(records):
    with pytest.raises(UsageError, match="'__key__', which is not a field"):
        records.column("__key__")
