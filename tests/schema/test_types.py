import datetime
import decimal
import pathlib
import pickle
import uuid
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import pyloader
from pyloader import Array, CorruptDataError, Dataset, Dict, Image, List, Loader, Optional, Schema, SchemaError
from pyloader.schema.dtypes import DTYPES

from support import assert_same, edit_manifest, run_python, write


@dataclass
class Point:
    x: int


pyloader.register_codec(Point, lambda point: bytes([point.x]), lambda data: Point(data[0]))


def test_spellings_of_a_schema():
    schema = Schema({"a": List(Optional(int)), "b": Dict(str, float), "c": (str, bytes), "d": Image(8, "L")})
    assert schema == {"d": Image((8, 8), "L"), "a": list[int | None], "b": dict[str, float], "c": tuple[str, bytes]}
    assert schema["a"] != List(int) and list(schema) == ["a", "b", "c", "d"]
    assert pickle.loads(pickle.dumps(schema)) == eval(repr(schema), vars(pyloader)) == schema


@pytest.mark.parametrize(
    "make",
    [
        lambda: Schema({"a": list}),
        lambda: Schema({1: int}),
        lambda: Array("text", (1,)),
        lambda: Array("int8", (-1,)),
        lambda: Image((1, 2, 3)),
        lambda: Image(mode="rgb"),
        lambda: Dict(List(int), int),
        lambda: Dict(str),
        lambda: List("int"),
    ],
)
def test_invalid_types(make):
    with pytest.raises(SchemaError):
        make()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_torch_dtype(tmp_path):
    everything = {
        value
        for value in vars(torch).values()
        if isinstance(value, torch.dtype) and "qint" not in str(value).replace("quint", "qint")
    }
    assert everything <= {dtype.torch for dtype in DTYPES.values()}
    raw = torch.arange(64, dtype=torch.uint8).reshape(2, 32) % 2
    samples = [{str(dtype): row.clone().view(dtype) for dtype in everything} for row in (raw, 1 - raw)]
    dataset = write(tmp_path, samples)
    (batch,) = Loader(dataset, 2, device="cpu")
    for name, tensor in samples[1].items():
        for found in (dataset[1][name], batch[name][1]):
            assert found.dtype == tensor.dtype and torch.equal(found.view(torch.uint8), 1 - raw)


def test_every_numpy_dtype(tmp_path):
    codes = [
        *np.typecodes["All"].replace("O", "").replace("M", "").replace("m", "").replace("V", ""),
        "M8[ns]",
        "m8[D]",
    ]
    arrays = [np.arange(3).astype(code) for code in codes] + [np.ones(2, [("a", "u1"), ("b", "f4", 2)])]
    found = write(tmp_path, [(tuple(arrays), tuple(array[1] for array in arrays))])[0]
    for array, scalar, expected in zip(*found, arrays, strict=True):
        assert array.dtype == expected.dtype and np.array_equal(array, expected) and scalar == expected[1]


def test_common_python_types(tmp_path):
    now = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.timezone.utc)
    sample = [
        now,
        now.date(),
        now.time(),
        datetime.timedelta(-3, 4, 5),
        decimal.Decimal("0.10"),
        uuid.UUID(int=5),
        pathlib.Path("a/b"),
    ]
    assert_same(write(tmp_path, [tuple(sample)])[0], tuple(sample))


@pytest.mark.slow
def test_a_users_codec(tmp_path):
    samples = [{"point": None, "path": []}, {"point": Point(1), "path": [Point(2), Point(3)]}]
    dataset = write(tmp_path, samples, chunk_bytes=1)
    assert list(dataset) == samples and dataset.schema == {"point": Optional(Point), "path": List(Point)}
    assert next(iter(Loader(dataset, 2)))["point"] == [None, Point(1)]
    with pytest.raises(SchemaError, match=r"sample 0, field 'path\[0\]'.*codec failed with ValueError"):
        write(tmp_path, [{"point": None, "path": [Point(256)]}], mode="append")
    script = """
        import pytest, pyloader
        with pytest.raises(pyloader.SchemaError, match="needs the codec 'Point'"):
            pyloader.Dataset(sys.argv[1])[1]
    """
    run_python(script, tmp_path)


def test_reading_never_unpickles(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    write(tmp_path, [(tmp_path / "objects.npy").read_bytes()])
    edit_manifest(tmp_path, lambda data: data.update(schema={"type": "encoded", "codec": "pyloader.ndarray"}))
    with pytest.raises(CorruptDataError, match=r"sample 0.*allow_pickle"):
        Dataset(tmp_path)[0]
    with pytest.raises(SchemaError, match="array of object"):
        write(tmp_path / "new", [np.array([{}])])
