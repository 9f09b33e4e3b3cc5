import datetime
import decimal
import functools
import pickle

import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyloader
from pyloader import CorruptDataError, Dataset, DatasetNotFoundError, Loader, SchemaError, StateError, UsageError, pack
from pyloader.cli import main

from support import chunk_files, ids_of, record, write

MOMENT = datetime.datetime(2024, 2, 29, 1, 2, 3)
# A type, and its value at a row.
COLUMNS = {
    "id": (pa.int64(), int),
    "small": (pa.uint8(), lambda i: i % 256),
    "float": (pa.float32(), lambda i: i / 4),
    "flag": (pa.bool_(), lambda i: i % 3 == 0),
    "text": (pa.string(), lambda i: "é" * (i % 4)),
    "large": (pa.large_binary(), lambda i: b"\0file\0/etc"[: i % 11]),
    "view": (pa.string_view(), lambda i: "long enough to be apart"[: i % 23]),
    "fixed": (pa.binary(2), lambda i: bytes([i % 7, 1])),
    "category": (pa.dictionary(pa.int32(), pa.string()), lambda i: "abc"[i % 3]),
    "tokens": (pa.list_(pa.int32()), lambda i: [i] * (i % 4)),
    "flags": (pa.list_(pa.bool_()), lambda i: [i % 2 == 0, True][: i % 3]),
    "holes": (pa.list_(pa.int16()), lambda i: [None, i][: i % 3]),
    "vector": (pa.list_(pa.float64(), 3), lambda i: [i, 0.5, -i]),
    "matrix": (pa.list_(pa.list_(pa.int8(), 2), 2), lambda i: [[i % 9, 1], [2, 3]]),
    "pair": (pa.list_(pa.string(), 2), lambda i: ["a", str(i)]),
    "nested": (pa.large_list(pa.list_(pa.string())), lambda i: [[str(i)], []][: i % 3]),
    "meta": (pa.struct({"a.b": pa.int64(), "day": pa.date32()}), lambda i: {"a.b": i, "day": MOMENT.date()}),
    "objects": (
        pa.list_(pa.struct({"cost": pa.decimal128(9, 2)})),
        lambda i: [{"cost": decimal.Decimal(i) / 4}] * (i % 3),
    ),
    "map": (pa.map_(pa.string(), pa.int64()), lambda i: {"a": i} if i % 3 else {}),
    "days": (pa.map_(pa.int64(), pa.date32()), lambda i: {i: MOMENT.date()}),
    "naive": (pa.timestamp("ms"), lambda i: MOMENT + datetime.timedelta(milliseconds=i)),
    "aware": (pa.timestamp("us", "+02:00"), lambda i: MOMENT.replace(tzinfo=datetime.timezone.utc)),
    "fine": (pa.timestamp("ns"), lambda i: np.datetime64(10**18 + i, "ns")),
    "time": (pa.time32("ms"), lambda i: MOMENT.time()),
    "span": (pa.duration("ms"), lambda i: datetime.timedelta(milliseconds=-i)),
    "nothing": (pa.null(), lambda i: None),
}


def rows_of(count, nulls):
    return [{n: None if nulls and i % 5 == 3 else make(i) for n, (_, make) in COLUMNS.items()} for i in range(count)]


def table_of(rows):
    return pa.Table.from_pylist(rows, pa.schema((name, kind) for name, (kind, _) in COLUMNS.items()))


def plain(rows):
    return [
        {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in row.items()} for row in rows
    ]


def saved(table, form, folder):
    if form == "table":
        return table
    path = folder / f"data.{'parquet' if form.startswith('parquet') else 'arrow'}"
    if form.startswith("parquet"):
        save = functools.partial(pq.write_table, where=path, row_group_size=30, write_statistics=form == "parquet")
        try:
            save(table)
        except pa.ArrowNotImplementedError:  # Old releases write no views, and no null for a list of a fixed size.
            simpler = {"view": pa.string()}
            if table["vector"].null_count:
                items = {"vector": pa.float64(), "matrix": pa.list_(pa.int8()), "pair": pa.string()}
                simpler |= {name: pa.list_(kind) for name, kind in items.items()}
            for name, kind in simpler.items():
                table = table.set_column(table.schema.names.index(name), name, pa.array(table[name].to_pylist(), kind))
            save(table)
    else:
        options = pa.ipc.IpcWriteOptions(compression="lz4" if form == "compressed" else None)
        with (pa.ipc.new_stream if form == "stream" else pa.ipc.new_file)(path, table.schema, options=options) as file:
            file.write_table(table, 7)
    return path


FORMS = ["table", "file", "stream", "compressed", "parquet", "parquet without statistics"]


@pytest.mark.parametrize("nulls", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_type_in_every_form(tmp_path, form, nulls):
    rows = rows_of(100, nulls)
    source = saved(table_of(rows), form, tmp_path)
    dataset = Dataset(source)
    assert plain(dataset[:]) == rows == plain(pickle.loads(pickle.dumps(dataset))[:])
    loader = Loader(source, 100, shuffle=True, index_key="index", device="cpu")
    assert loader.state_dict()["order"] == "full"
    (batch,) = loader
    expected = [rows[i] for i in batch["index"]]
    assert batch["text"] == [row["text"] for row in expected] and sorted(batch["index"]) == list(range(100))
    if not nulls:
        assert (batch["small"].dtype, batch["matrix"].shape) == (torch.uint8, (100, 2, 2))
        for name in ("id", "flag", "tokens", "flags", "vector"):
            assert batch[name].tolist() == [row[name] for row in expected]
    if form != "table":
        assert main(["convert", str(source), str(tmp_path / "out"), "--quiet"]) == 0
        assert plain(Dataset(tmp_path / "out")[:]) == rows


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), min_size=1, max_size=3), st.booleans())
def test_slices_in_any_layout(cuts, nulls):
    rows = rows_of(60, nulls)
    table = pa.concat_tables(table_of(rows).slice(start, count) for start, count in cuts)
    assert plain(Dataset(table)[:]) == [row for start, count in cuts for row in rows[start : start + count]]


def test_a_table_is_read_where_it_lies():
    values, before = np.arange(10**6), pa.total_allocated_bytes()
    lists = pa.ListArray.from_arrays(pa.array(np.arange(0, 10**6 + 1, 10, np.int32)), values)
    dataset = Dataset(pa.table({"lists": lists}))
    values[13] = -1
    assert dataset[1]["lists"][3] == -1 and pa.total_allocated_bytes() < before + 10**4


def test_polars_lists_that_are_empty_or_null(tmp_path):
    """The release that the minimums are tested with leaves both out of its statistics."""
    rows = [
        {"ids": [1, 2], "deep": {"ids": [1]}},
        {"ids": [], "deep": {"ids": None}},
        {"ids": [3, 4], "deep": {"ids": []}},
    ]
    polars.DataFrame(rows).write_parquet(tmp_path / "a.parquet")
    dataset = Dataset(tmp_path / "a.parquet")
    assert dataset[:] == rows and [row["ids"].tolist() for row in pack(dataset, "ids", 1)] == [[1], [2], [3], [4]]


def test_tensors_and_files_of_polars_and_our_own_chunks(tmp_path):
    images = np.arange(60, dtype=np.uint8).reshape(5, 3, 2, 2)
    (batch,) = Loader(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)}), 5, device="cpu")
    assert batch["x"].tolist() == images.tolist()
    frame = polars.DataFrame(
        {
            "id": [1, 2],
            "name": ["a", None],
            "ids": [["a"], None],
            "meta": [None, {"s": "b"}],
            "kind": polars.Series(["x", "y"], dtype=polars.Categorical),
        }
    )
    for name, save in (("a.arrow", frame.write_ipc), ("a.parquet", frame.write_parquet)):
        save(tmp_path / name)
        assert Dataset(tmp_path / name)[:] == frame.to_dicts()
    ours = write(tmp_path / "ours", map(record, range(9)))
    assert Dataset(chunk_files(tmp_path / "ours")).schema == ours.schema
    (tmp_path / "ours" / "manifest.json").unlink()
    with pytest.raises(DatasetNotFoundError):  # They may be part of a dataset that was never published.
        Dataset(tmp_path / "ours")


def test_several_files(tmp_path):
    for part in range(12):
        pq.write_table(
            pa.table({"id": [part], "note": [None if part < 11 else "x"]}), tmp_path / f"part-{part}.parquet"
        )
    (tmp_path / "._part-0.parquet").write_text("junk")
    for source in (tmp_path, tmp_path / "part-*", [str(tmp_path / f"part-{n}.parquet") for n in range(12)]):
        assert ids_of(Loader(source, 5, device="cpu")) == list(range(12))
    assert Dataset(tmp_path).schema == {"id": int, "note": pyloader.Optional(str)}
    for odd in ({"id": [0.5], "note": ["x"]}, {"id": pa.array([1], "uint64"), "note": ["x"]}, {"note": ["x"]}):
        pq.write_table(pa.table(odd), tmp_path / "part-12.parquet")
        with pytest.raises(SchemaError, match=r"part-12.parquet.*'id'"):
            Dataset(tmp_path)
    assert len(Dataset(tmp_path, columns=["note"])) == 13


@pytest.mark.parametrize("form", ["table", "file", "parquet"])
def test_a_state_follows_the_content(tmp_path, form):
    def loader(name, values):
        (tmp_path / name).mkdir()
        return Loader(saved(pa.table({"id": values}), form, tmp_path / name), 10, shuffle=True, device="cpu")

    first, copy, other = loader("a", range(100)), loader("b", range(100)), loader("c", range(1, 101))
    taken = next(iter(first))
    copy.load_state_dict(first.state_dict())
    assert sorted(ids_of([taken, *copy])) == list(range(100))
    with pytest.raises(StateError, match="other data"):
        other.load_state_dict(first.state_dict())


@pytest.mark.parametrize("shortest", [0, 1])
@pytest.mark.parametrize("form", ["table", "stream", "parquet"])
def test_pack_and_mix(tmp_path, form, shortest):
    documents = [[i] * (shortest + i % 7) for i in range(200)]
    source = saved(pa.table({"tokens": documents, "id": range(200)}), form, tmp_path)
    packed, tokens = pyloader.pack(source, "tokens", 16, separator=-1), [t for d in documents for t in (*d, -1)]
    assert (
        torch.cat([b["tokens"] for b in Loader(packed, 8, device="cpu")]).flatten().tolist()
        == tokens[: len(tokens) // 16 * 16]
    )
    ours = write(tmp_path / "ours", ({"id": i, "tokens": [i]} for i in range(200, 300)))
    assert sorted(ids_of(Loader(pyloader.mix([source, ours]), 8, shuffle=True, device="cpu"))) == list(range(300))


def test_what_cannot_be_read():
    union = pa.UnionArray.from_sparse(pa.array([0], "int8"), [pa.array([1])])
    with pytest.raises(SchemaError, match=r"'odd' has the Arrow type sparse_union.*columns"):
        Dataset(table := pa.table({"odd": union, "id": [7]}))
    assert ids_of(Loader(table, 1, columns=["id"])) == [7]
    with pytest.raises(SchemaError, match="no two of one name"):
        Dataset(pa.table([[1], [2]], ["a", "a"]))
    with pytest.raises(UsageError, match="not dict"):
        Dataset({"a": [1]})
    offsets = pa.py_buffer(np.array([0, 10**6, 2], np.int32))
    wild = pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")])
    with pytest.raises(CorruptDataError, match=r"sample 0, field s.*offsets"):
        list(Loader(pa.table({"s": wild}), 2))


@pytest.mark.parametrize("form", ["file", "compressed", "parquet"])
def test_a_cut_file_is_named(tmp_path, form):
    path = saved(table_of(rows_of(50, True)), form, tmp_path)
    whole = path.read_bytes()
    for size in range(0, len(whole), len(whole) // 9):
        path.write_bytes(whole[:size])
        with pytest.raises(CorruptDataError, match=path.name):
            Dataset(path)


def test_parquet_page_checksums(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(
        pa.table({"s": ["needle"]}), path, write_page_checksum=True, compression=None, write_statistics=False
    )
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    with pytest.raises(CorruptDataError, match=r"a.parquet"):
        Dataset(path)[0]
