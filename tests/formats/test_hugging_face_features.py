"""Each of the library's feature types, with the library as the oracle."""

import dataclasses
import datetime
import decimal
import io

import datasets
import numpy as np
import PIL.Image
import pytest
from datasets.features.features import _FEATURE_TYPES

from pyloader import Dataset, Loader, Ragged, UsageError, mix
from pyloader.schema.features import UNDERSTOOD
from pyloader.transforms import Decode

from conversion import convert
from pictures import pixels, store

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 4), np.uint8)


def picture(mode, form="PNG", orientation=None):
    exif = PIL.Image.Exif()
    exif.update({0x112: orientation} if orientation else {})
    PIL.Image.fromarray(PIXELS).convert(mode).save(file := io.BytesIO(), form, exif=exif)
    return {"bytes": file.getvalue(), "path": None}


PICTURES = [picture("L"), picture("RGBA"), picture("P"), picture("RGB", "JPEG", 6), picture("RGB", "PNG", 3)]
CHAT = [{"role": "user", "content": "é"}, {"role": "tool", "content": [{"n": 1.5}, None]}]
Value, List = datasets.Value, datasets.List
CASES = [
    *((Value(name), [1, 0]) for name in ("int8", "uint32", "int64", "float16", "float32", "float64")),
    *((Value(name), ["é", ""]) for name in ("string", "large_string")),
    (Value("bool"), [True, False]),
    (Value("binary"), [b"\xff"]),
    (Value("date32"), [datetime.date(2024, 2, 29)]),
    (Value("timestamp[us, tz=Asia/Tokyo]"), [datetime.datetime(2024, 2, 29, tzinfo=datetime.timezone.utc)]),
    (Value("duration[s]"), [datetime.timedelta(2)]),
    (Value("decimal128(5, 2)"), [decimal.Decimal("1.50")]),
    (datasets.ClassLabel(names=["ant", "bee"]), [1, -1]),
    (datasets.Translation(["en", "fr"]), [{"en": "cat", "fr": "chat"}]),
    (datasets.TranslationVariableLanguages(["en", "fr"]), [{"en": "cat", "fr": ["chat", "chatte"]}]),
    (List(Value("int32")), [[1, 2], []]),
    (List(Value("int32"), 2), [[1, 2]]),
    (datasets.LargeList(Value("string")), [["a"], []]),
    *(
        (_FEATURE_TYPES[f"Array{rank}D"]((first, *[2] * (rank - 1)), "int16"), [np.ones((2,) * rank, "int16")])
        for rank in range(2, 6)
        for first in (2, None)
    ),
    *((datasets.Image(mode=mode), PICTURES) for mode in (None, "RGB", "L")),
    (datasets.Image(decode=False), PICTURES),
    (datasets.Json(), [CHAT, {"a": None}, [1]]),
    (datasets.Json(decode=False), [CHAT]),
]
PLACES = {
    "alone": lambda feature, values: (feature, values),
    "with a null": lambda feature, values: (feature, [*values, None]),
    "in a list": lambda feature, values: (List(feature), [values, []]),
    "in a list of dicts": lambda feature, values: (List({"a": feature}), [[{"a": value} for value in values]]),
}
THE_LIBRARYS = sorted(_FEATURE_TYPES.keys() - UNDERSTOOD - {"Image", "Audio", "Video"})


def comparable(value):
    if isinstance(value, PIL.Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, dict):
        return {key: comparable(member) for key, member in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, float) and np.isnan(value):  # How the library gives an array that is null.
        return None
    return list(map(comparable, value)) if isinstance(value, list) else value


def theirs(feature, values):
    return datasets.Dataset.from_dict({"v": values}, datasets.Features(v=feature))


def test_every_type_has_a_case():
    assert {type(feature).__name__ for feature, _ in CASES} == (UNDERSTOOD | {"Image"}) - {"Sequence"}
    assert all(hasattr(_FEATURE_TYPES[name], "decode_example") for name in THE_LIBRARYS)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("feature, values", CASES, ids=[repr(feature)[:40] for feature, _ in CASES])
def test_it_reads_as_the_library_reads_it(tmp_path, feature, values, place):
    rows = theirs(*PLACES[place](feature, values))
    rows.save_to_disk(tmp_path / "arrow")
    rows.to_parquet(tmp_path / "a.parquet")
    for ours in (*map(Dataset, (rows, tmp_path / "arrow", tmp_path / "a.parquet")), convert(tmp_path / "a.parquet")[0]):
        assert comparable(ours[:]) == comparable(list(rows))


@pytest.mark.parametrize("mode", [None, "RGB", "L"])
def test_batches_of_its_images(mode, tmp_path):
    def images(source, **options):
        return [image.tolist() for image in next(iter(Loader(source, 9, device="cpu", **options)))["image"]]

    rows = theirs(datasets.Image(mode=mode), PICTURES).rename_column("v", "image")
    assert images(rows) == images(mix([rows])) == [pixels(row["image"].convert(mode or "RGB")).tolist() for row in rows]
    plain = store(tmp_path, [file["bytes"] for file in PICTURES])
    assert images(rows, transforms={"image": Decode("RGB", exif=False)}) == images(plain)
    if mode is None:
        assert images(mix([rows, plain], [0, 1], length=5)) == images(plain)
        assert images(mix([rows, plain], [1, 0], length=5)) == images(rows)


def test_batches_of_its_json():
    assert next(iter(Loader(theirs(List(datasets.Json()), [CHAT, []]), 2, device="cpu")))["v"] == [CHAT, []]


@pytest.mark.parametrize("name", THE_LIBRARYS)
def test_what_only_the_library_decodes(tmp_path, name, monkeypatch):
    kind = _FEATURE_TYPES[name]
    monkeypatch.setattr(kind, "decode_example", lambda _, value, token_per_repo_id=None: range(len(value["bytes"])))
    stored = {"id": [0, 1], "tokens": [[1], []], "v": [{"bytes": b"abc", "path": None}] * 2}
    rows = datasets.Dataset.from_dict(stored).cast_column("v", kind())
    for workers in (0, 1):
        (batch,) = Loader(rows, 2, device="cpu", num_workers=workers)
        assert (batch["id"].tolist(), batch["tokens"], batch["v"]) == ([0, 1], [[1], []], [range(3)] * 2)
    with pytest.raises(UsageError, match=f"library decodes the {name} values of 'v'"):
        Dataset(rows)
    assert isinstance(next(iter(Loader(rows, 2, columns=["tokens"], device="cpu")))["tokens"], Ragged)
    assert Dataset(rows.cast_column("v", dataclasses.replace(kind(), decode=False)))[0]["v"]["bytes"] == b"abc"
    rows.to_parquet(tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match=f"{name} values of 'v', so they are given as they are stored"):
        assert Dataset(tmp_path)[0]["v"]["bytes"] == b"abc"


def test_a_subclass_of_its_dataset_is_honoured():
    class Doubled(datasets.Dataset):
        def __getitem__(self, key):
            return {"v": np.multiply(super().__getitem__(key)["v"], 2)}

    assert next(iter(Loader(Doubled.from_dict({"v": [1, 2]}), 2, device="cpu")))["v"].tolist() == [2, 4]


def test_the_identities_that_stored_states_hold():
    assert Dataset(theirs(datasets.Json(), [CHAT])).identity == "7ff44761edbe2ac8c3101e2dd74c302d"
    assert (
        Dataset(theirs(datasets.Image(), [{"bytes": b"abc", "path": None}])).identity
        == "461cfc091c5c47094571bc9b25be238a"
    )
