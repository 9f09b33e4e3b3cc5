import gc
import os
from collections import OrderedDict

import numpy as np
import polars
import pytest
import torch

import pyloader
from pyloader import Array, Dataset, Dict, List, Optional, SchemaError, Writer

from support import assert_same, chunk_files, record, write


def test_lists_of_any_length_followed_by_text(tmp_path):
    samples = [{"class": list(range(n)), "name": f"n{n}"} for n in (3, 0, 9)]
    dataset = write(tmp_path, samples)
    assert_same(list(dataset), samples)
    assert dataset.schema == {"class": List(int), "name": str}


def test_a_misfit_names_sample_and_field_and_the_writer_goes_on(tmp_path):
    with Writer(tmp_path) as writer:
        for i in range(700):
            writer.write({"class": [i], "name": "x"})
        with pytest.raises(SchemaError, match=r"sample 700, field 'name': expected str, found int"):
            writer.write({"class": [1, 2, 3], "name": 5})
        writer.write({"class": [7], "name": "last"})
    dataset = Dataset(tmp_path)
    assert (len(dataset), dataset[699], dataset[700]) == (
        701,
        {"class": [699], "name": "x"},
        {"class": [7], "name": "last"},
    )


def test_empty_values_fit_a_type_that_comes_much_later(tmp_path):
    samples = [{"tags": [], "note": None}] * 5000 + [{"tags": ["a"], "note": "b"}]
    dataset = write(tmp_path, samples, chunk_bytes=4000)
    assert len(chunk_files(tmp_path)) > 5
    assert list(dataset) == samples
    assert dataset.schema == {"tags": List(str), "note": Optional(str)}


def test_extreme_values(tmp_path):
    floats = [float("nan"), float("inf"), -float("inf"), -0.0, 5e-324]
    samples = [{"f": f, "i": i, "s": s} for f in floats for i in (2**63 - 1, -(2**63)) for s in ("", "a\0b", "🙂é")]
    assert_same(list(write(tmp_path, samples)), samples)


def test_a_refilled_array_keeps_each_sample(tmp_path):
    def samples():
        array = np.zeros(4)
        for i in range(50):
            array[:] = i
            yield {"x": array}

    assert [sample["x"][0] for sample in write(tmp_path, samples())] == list(range(50))


def test_no_samples(tmp_path):
    dataset = write(tmp_path, [])
    assert (len(dataset), list(dataset), len(pyloader.Loader(dataset, 4))) == (0, [], 0)
    assert list(write(tmp_path, [{"a": 1}], mode="append")) == [{"a": 1}]


def test_a_large_sample_gets_a_chunk_of_its_own(tmp_path):
    samples = [b"a", b"b", b"c" * 5000, b"d"]
    assert list(write(tmp_path, samples, chunk_bytes="1KB")) == samples
    assert [len(polars.read_ipc(path)) for path in chunk_files(tmp_path)] == [2, 1, 1]


def test_other_programs_read_the_chunks(tmp_path):
    write(tmp_path, map(record, range(100)), chunk_bytes=2000)
    rows = polars.concat(map(polars.read_ipc, chunk_files(tmp_path))).to_dicts()
    assert rows == [{**record(i), "x": [i] * 6} for i in range(100)]


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        (int, 1.0, "expected int, found float"),
        (int, True, "expected int, found bool"),
        (int, 2**63, "overflows"),
        (int, 10**5000, "overflows"),
        (int, None, r"Optional\(int\)"),
        (int, np.array([1]), "expected int"),
        (np.uint8, 256, "overflows"),
        (np.uint8, np.int8(-1), "overflows"),
        (float, 2**53 + 1, "cannot hold exactly"),
        (float, 2**63 - 1, "cannot hold exactly"),
        (float, "1.5", "expected float"),
        (np.float32, 0.1, "convert it to float32 first"),
        (bool, 1, "expected bool"),
        (str, b"x", "expected str"),
        (str, "\udc80", "surrogate"),
        (bytes, "x", "expected bytes"),
        (List(int), "12", "expected List"),
        (List(int), [1, 2.5], r"'v\[1\]'"),
        (List(int), np.array([0.5]), "expected List"),
        (Array("int32", (3,)), np.zeros(4, np.int32), r"shape \(4,\)"),
        (Array("int32", (None, 2)), np.zeros((2, 3), np.int32), r"shape \(2, 3\)"),
        (Array("int32", (None, None)), np.zeros(3, np.int32), r"shape \(3,\)"),
        (Array("int32", (1,)), np.array([2**31]), "overflows"),
        (Array("float32", (1,)), np.array([0.1]), "cannot hold exactly"),
        (Array("float64", (2,)), [0.5, 2**53 + 1], "cannot hold"),
        (Array("int32", None), [[1], [1, 2]], "one length"),
        (Array("float32", (2,)), np.ma.array([1, 2], mask=[0, 1], dtype="float32"), "masked"),
        (Array(torch.bfloat16, (1,)), torch.zeros(1), "Pass a tensor of torch.bfloat16"),
        ({"a": int, "b": int}, {"a": 1}, r"'v\.b'.*missing"),
        ({"a": int, "b": int}, {"a": 1, "c": 1}, r"'v\.b'.*missing"),
        ({"a": int}, {"a": 1, "b": 2}, r"'v\.b'.*extra key"),
        ((int, str), (1,), "expected"),
        (Dict(str, int), {"k": "v"}, r"'v\.k'"),
        (List({"a": List(str)}), [{"a": ["x"]}, {"a": ["y", 3]}], r"'v\[1\]\.a\[1\]'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nothing_is_coerced_with_loss(tmp_path, schema, value, message):
    with Writer(
        tmp_path, schema={"before": List(str), "v": Optional(schema) if value is not None else schema}
    ) as writer:
        with pytest.raises(SchemaError, match=message):
            writer.write({"before": ["half", "written"], "v": value})
        writer.write({"before": ["whole"], "v": None if value is not None else 0})
    assert [sample["before"] for sample in Dataset(tmp_path)] == [["whole"]]


@pytest.mark.parametrize(
    ("schema", "value", "stored"),
    [
        (int, np.uint8(7), 7),
        (int, torch.tensor(7), 7),
        (float, 3, 3.0),
        (float, np.float32(0.5), 0.5),
        (np.uint64, 2**64 - 1, np.uint64(2**64 - 1)),
        (List(np.int16), [1, 2], [np.int16(1), np.int16(2)]),
        (List(int), np.array([1, 2], np.int8), [1, 2]),
        (List(str), np.array(["a", "bc"]), ["a", "bc"]),
        (list[int | None], (1, None), [1, None]),
        (bytes, bytearray(b"ab"), b"ab"),
        (Array("int32", (2,)), [1, 2], np.array([1, 2], np.int32)),
        (Array("uint64", (2,)), [1, 2**64 - 1], np.array([1, 2**64 - 1], np.uint64)),
        (Array("int16", (2,)), np.array([1, 2], ">i2"), np.array([1, 2], np.int16)),
        (Array("int64", (2, 2)), np.arange(4).reshape(2, 2).T, np.array([[0, 2], [1, 3]])),
        (Array("float32", (None, 4)), [], np.zeros((0, 4), np.float32)),
        (Array(torch.float32, (1,)), torch.ones(1, requires_grad=True), torch.ones(1)),
        (Array(torch.float32, (1,)), torch.ones(1, dtype=torch.bfloat16), torch.ones(1)),
        ({"a": int, "b": str}, OrderedDict(b="x", a=1), {"a": 1, "b": "x"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_converted_when_nothing_is_lost(tmp_path, schema, value, stored):
    assert_same(write(tmp_path, [value], schema=schema)[0], stored)


@pytest.mark.parametrize(
    ("values", "schema"),
    [
        ([1, 0.5], float),
        ([np.int8(1), np.int32(2), 3], int),
        ([np.float32(1), np.float32(2)], np.float32),
        ([np.zeros((2, 3)), np.zeros((5, 3))], Array("float64", (None, 3))),
        ([np.zeros((2, 3)), np.zeros((2, 4))], Array("float64", (2, None))),
        ([np.zeros((2, 3)), np.zeros((2, 3, 3))], Array("float64", None)),
        ([np.array([]), np.array([1, 2]), []], Array("int64", (None,))),
        ([[], np.ones((3, 4), np.float32)], Array("float32", (None, 4))),
        ([[1], np.array([1, 2]), []], List(int)),
        ([torch.zeros(2), np.zeros(2, np.float32)], Array("float32", (2,))),
        ([[None], [1]], List(Optional(int))),
        ([{}, {1: "a"}], Dict(int, str)),
        ([Dict({"a": 1}), Dict({"b": 0.5})], Dict(str, float)),
        ([List((1, 2)), List(range(3))], List(int)),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [1, "1MB"])
def test_inference_rules(tmp_path, values, schema, chunk_bytes):
    for name, ordered in (("forward", values), ("backward", values[::-1])):
        dataset = write(tmp_path / name, [{"v": value} for value in ordered], chunk_bytes=chunk_bytes)
        assert dataset.schema == {"v": schema}
        for sample, value in zip(dataset, ordered, strict=True):
            np.testing.assert_equal(np.ravel(np.asarray(sample["v"])), np.ravel(np.asarray(value)))


@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, 0.5],
        [np.int64(2**53 + 1), 0.5],
        [True, 2],
        [np.uint64(2**63), -1],
        ["a", b"a"],
        [np.zeros(2, np.float32), np.zeros(2)],
        [(1, 2), (1, 2, 3)],
        [(1, 2), [1, 2]],
        [{"a": 1}, {"b": 1}],
        [{"a": 1}, Dict({"a": 1})],
    ],
)
def test_conflicts_are_refused_in_either_order(tmp_path, values):
    for name, (first, second) in (("forward", values), ("backward", values[::-1])):
        with Writer(tmp_path / name) as writer:
            writer.write({"v": first})
            with pytest.raises(SchemaError, match="sample 1, field 'v"):
                writer.write({"v": second})
        np.testing.assert_equal(list(Dataset(tmp_path / name)), [{"v": first}])


def test_a_refused_sample_does_not_widen_the_schema(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write({"a": 1, "b": "x"})
        with pytest.raises(SchemaError):
            writer.write({"a": None, "b": "\udc80"})
    assert Dataset(tmp_path).schema == {"a": int, "b": str}


def test_limits(tmp_path):
    cycle = []
    cycle += [cycle, cycle]
    with Writer(tmp_path) as writer:
        with pytest.raises(SchemaError, match="32 levels"):
            writer.write(cycle)
        with pytest.raises(SchemaError, match="20000 fields"):
            writer.write({str(i): i for i in range(20_001)})
        with pytest.raises(SchemaError, match="found object"):
            writer.write({"a": object()})


def test_modes(tmp_path):
    write(tmp_path, [1, 2])
    (tmp_path / "notes.arrow").write_text("the user's own")
    with pytest.raises(FileExistsError, match="append"):
        Writer(tmp_path)
    assert list(write(tmp_path, [3], mode="append")) == [1, 2, 3]
    with pytest.raises(SchemaError, match="expected int"):
        write(tmp_path, [0.5], mode="append")
    with pytest.raises(SchemaError, match="cannot append"):
        Writer(tmp_path, mode="append", schema=str)
    assert list(write(tmp_path, ["new"], mode="overwrite")) == ["new"]
    assert len(os.listdir(tmp_path)) == 3 and (tmp_path / "notes.arrow").exists()


def test_an_exception_publishes_nothing(tmp_path):
    write(tmp_path, [1, 2])
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(KeyError), Writer(tmp_path, mode="overwrite", chunk_bytes=1) as writer:
        writer.write("a")
        writer.write("b")
        raise KeyError
    assert (sorted(os.listdir(tmp_path)), list(Dataset(tmp_path))) == (before, [1, 2])
    with pytest.raises(pyloader.UsageError, match="closed"):
        writer.write("c")


def test_a_forgotten_writer_warns_and_frees_the_folder(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        Writer(tmp_path).write(1)
        gc.collect()
    assert list(write(tmp_path, [2])) == [2]


@pytest.mark.parametrize(
    "options", [{"chunk_bytes": "big"}, {"chunk_bytes": 0}, {"mode": "w"}, {"schema": {"a": list}}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(pyloader.PyloaderError):
        Writer(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()
