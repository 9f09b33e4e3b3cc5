import datetime
import tempfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyloader import Array, Dataset, List, Loader, SchemaError, UsageError, Writer

from strategies import datasets
from support import assert_same, chunk_files, write


def write_batches(folder, batches, **options):
    with Writer(folder, durable=False, **options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return Dataset(folder)


def test_columns_equal_their_rows(tmp_path):
    columns = {
        "number": np.arange(50, dtype=np.int16),
        "flag": np.arange(50) % 3 == 0,
        "array": np.arange(300.0).reshape(50, 3, 2)[:, ::-1],
        "tensor": torch.arange(100).reshape(50, 2).bfloat16(),
        "list": [[i] * (i % 3) for i in range(50)],
        "text": np.array([str(i) for i in range(50)]),
    }
    rows = [{"in": {key: column[i] for key, column in columns.items()}} for i in range(50)]
    batches = [
        {"in": {key: column[a:b] for key, column in columns.items()}} for a, b in ((0, 1), (1, 1), (1, 43), (43, 50))
    ]
    by_batch, by_row = write_batches(tmp_path / "a", batches, chunk_bytes=700), write(tmp_path / "b", rows)
    assert by_batch.schema == by_row.schema
    assert_same(list(by_batch), list(by_row))


def test_arrow_tables(tmp_path):
    rows = [
        {
            "id": i,
            "text": None if i % 3 else "x" * i,
            "lists": [[0.5] * j for j in range(i % 4)],
            "meta": None if i % 5 == 0 else {"ok": i % 2 == 0},
            "day": datetime.date(2020, 1, 1 + i),
        }
        for i in range(30)
    ]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(1, "text", table["text"].dictionary_encode())
    batches = [table[:7], pa.concat_tables([table[7:9], table[9:20]]), table[20:].to_batches()[0]]
    assert_same(list(write_batches(tmp_path, batches, chunk_bytes=300)), rows)


@pytest.mark.slow
@settings(max_examples=200)
@given(datasets(), st.integers(1, 5))
def test_slices_of_any_type_are_copied_whole(case, rows):
    kind, samples = case
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as copy:
        dataset = write(folder, ({"v": sample} for sample in samples), schema={"v": kind})
        table = pa.ipc.open_file(chunk_files(folder)[0]).read_all()
        assert_same(list(write_batches(copy, table.to_batches(rows), schema=dataset.schema)), list(dataset))


def test_arrow_maps_and_tensors(tmp_path):
    table = pa.table(
        {
            "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4))),
        }
    )
    assert_same(
        list(write_batches(tmp_path, [table])), [{"map": items, "tensor": np.ones((3, 4))} for items in ({"a": 1}, {})]
    )


def test_our_own_chunks_and_batches_can_be_written_again(tmp_path, records):
    tables = [pa.ipc.open_file(path).read_all() for path in chunk_files(records._provider.name)]
    assert_same(write_batches(tmp_path / "a", tables)[::100], records[::100])
    copied = write_batches(tmp_path / "b", Loader(records, 100, device="cpu"), schema=records.schema)
    assert_same(copied[::100], records[::100])


@pytest.mark.parametrize("rows", [3, 64, 1000])
def test_chunks_end_where_they_would_row_by_row_and_buffers_may_be_refilled(tmp_path, rows):
    def batches():
        buffer = np.zeros((rows, 25), np.int32)
        for start in range(0, 3000, rows):
            buffer[:] = np.arange(start, start + rows)[:, None]
            yield {"x": buffer[: 3000 - start]}

    dataset = write_batches(tmp_path, batches(), chunk_bytes=6400)
    assert [sample["x"][-1] for sample in dataset] == list(range(3000))
    assert [chunk.rows for chunk in dataset._provider.manifest.chunks] == [64] * 46 + [56]


def test_a_batch_is_stored_whole_or_not_at_all(tmp_path):
    with Writer(tmp_path, schema={"a": List(str), "b": Array("int8", (2,))}) as writer:
        writer.write_batch({"a": [["x"]], "b": np.array([[1, 2]])})
        with pytest.raises(SchemaError, match=r"sample 2, field 'b'.*overflows"):
            writer.write_batch({"a": [[], []], "b": np.array([[1, 2], [3, 300]])})
        with pytest.raises(SchemaError, match=r"sample 4, field 'a\[0\]'"):
            writer.write_batch(pa.table({"a": [[], [None]], "b": [[1, 2], [3, 4]]}))
        with pytest.raises(SchemaError, match="'b': expected this key"):
            writer.write_batch({"a": [[]]})
        with pytest.raises(UsageError, match="one length"):
            writer.write_batch({"a": [[]], "b": np.zeros((2, 2))})
        with pytest.raises(UsageError, match="one entry a row"):
            writer.write_batch({"a": "xy", "b": np.zeros((2, 2))})
        writer.write({"a": [], "b": [5, 6]})
    assert [sample["b"].tolist() for sample in Dataset(tmp_path)] == [[1, 2], [5, 6]]


def test_batches_and_samples_widen_one_schema(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write({"a": None, "b": np.zeros(1)})
        writer.write_batch({"a": np.array([1, 2]), "b": np.ones((2, 3))})
        writer.write({"a": 0.5, "b": np.zeros(0)})
        with pytest.raises(SchemaError, match=r"sample 4, field 'a'.*2\*\*53"):
            writer.write_batch({"a": np.array([2**60]), "b": np.ones((1, 3))})
    assert [(sample["a"], len(sample["b"])) for sample in Dataset(tmp_path)] == [(None, 1), (1, 3), (2, 3), (0.5, 0)]
