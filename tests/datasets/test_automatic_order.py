"""What order="auto" chooses, and how many lanes."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from earlier_chunks import as_format_1
from image_trees import tree
from shards import shards

from pyloader import Dataset, Loader, Writer, concat, mix, pack, token_files, weighted
from pyloader.datasets import impl
from pyloader.formats.chunk_files import CompressedFolder, Remote
from pyloader.formats.row_groups import RowGroups

from support import edit_manifest, write

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def loads(monkeypatch):
    """How often each chunk was decoded or downloaded."""
    counts = collections.Counter()
    for kind in (RowGroups, CompressedFolder, Remote):

        def counted(self, number, is_cancelled, load=kind.load):
            counts.update([(self.name, number)])
            return load(self, number, is_cancelled)

        monkeypatch.setattr(kind, "load", counted)
    return counts


@pytest.mark.parametrize("kind", ["parquet", "zstd", "url"])
def test_sorted_classes_are_mixed(tmp_path, loads, kind):
    rows, place = pa.table({"label": np.arange(100).repeat(500)}), tmp_path / "a.parquet"
    if kind == "parquet":
        pq.write_table(rows, place, row_group_size=500)
    else:
        place = f"memory://{tmp_path.name}/data" if kind == "url" else tmp_path
        options = {} if kind == "url" else {"compression": "zstd", "durable": False}
        with Writer(place, chunk_bytes=4000, **options) as writer:
            writer.write_batch(rows)
    for options in ({}, {"rank": 3, "world_size": 8}):
        loads.clear()
        batches = list(Loader(place, 256, shuffle=True, device="cpu", **options))
        assert np.mean([len(batch["label"].unique()) for batch in batches[:-1]]) == pytest.approx(92.4, abs=2)
        assert set(loads.values()) == {1}


@as_format_1()
def claiming(folder, chunk_bytes, first=0):
    """40 chunks of 10 rows that are decoded whole, and whose manifest says that each decodes to this size."""
    rows = ({"id": i, "tokens": [i] * 4} for i in range(first, first + 400))
    assert write(folder, rows, compression="zstd", chunk_bytes=480)._provider.chunk_rows == [10] * 40
    edit_manifest(folder, lambda data: [chunk.update(decoded=chunk_bytes) for chunk in data["chunks"]])
    return Dataset(folder)


def order_of(dataset):
    return Loader(dataset, 8, shuffle=True, device="cpu").state_dict()["order"]


def test_the_size_alone_decides(tmp_path):
    within, past = claiming(tmp_path / "a", 12_800_000), claiming(tmp_path / "b", 12_800_001)
    for memory_bytes in (1, "512MB", "9GB"):
        assert [order_of(Dataset(tmp_path / name, memory_bytes=memory_bytes)) for name in "ab"] == ["full", "striped"]
    assert order_of(past.select(range(0, 400, 10))) == order_of(concat([within, past.select([0])])) == "striped"
    assert order_of(mix([within, Dataset(tmp_path / "a")])) == "striped"
    loader = Loader(within, 8, shuffle=True, device="cpu")
    loader.load_state_dict(state := Loader(within, 8, shuffle=True, order="windowed", device="cpu").state_dict())
    assert loader.state_dict() == state


@pytest.mark.parametrize(
    "make",
    [
        lambda large, small: small,
        lambda large, small: large.select(range(100, 180)),
        lambda large, small: large.select(range(100, 180)).split([0.9, 0.1])[0],
        lambda large, small: weighted(large.select(range(80)), np.ones(80), length=300),
        lambda large, small: pack(large.select(range(20)), "tokens", 3),
        lambda large, small: pack(small, "tokens", 3),
        lambda large, small: mix([small.select(range(0, 400, 2)), small.select(range(1, 400, 2))]),
        lambda large, small: mix([large.select(range(60)), small.select(range(20))], length=300),
        lambda large, small: concat([large.select(range(60)), small.select(range(20))]),
    ],
)
def test_each_chunk_is_loaded_once(tmp_path, loads, make):
    dataset = make(claiming(tmp_path / "large", 64_000_000), claiming(tmp_path / "small", 12_800_000, 1000))
    loads.clear()
    assert order_of(dataset) == "full"
    assert sum(len(batch["tokens"]) for batch in Loader(dataset, 4, shuffle=True, device="cpu")) == len(dataset)
    assert set(loads.values()) == {1}


def stored(place, table, **options):
    with Writer(place, **options) as writer:
        writer.write_batch(table)
    return place


def arrow_file(path, table, compression=None):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return path


def hugging_face(table, folder=None):
    library = pytest.importorskip("datasets")
    return library.Dataset.from_file(str(stream_file(folder / "a.arrow", table))) if folder else library.Dataset(table)


def stream_file(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    return path


def written(path, write_to):
    write_to(path)
    return path


def tars(folder, table):
    return shards(folder / "tars", 2, len(table) // 2, members=lambda n: [("bin", tokens(table)[n].tobytes())])


def tokens(table):
    return table["x"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def token_file(folder, table):
    tokens(table).tofile(folder / "a.bin")
    return token_files(folder / "a.bin", dtype="uint16", separator=0)


FULL, STRIPED, SHORT_ROWS = ("full", "full"), ("striped", "striped"), ("striped", "full")
# What makes each from a folder and a table, and its order once it is large: with short rows, and with long ones.
SOURCES = {
    "our format": (lambda at, rows: stored(at / "a", rows, durable=False), SHORT_ROWS),
    "compressed": (lambda at, rows: stored(at / "a", rows, durable=False, compression="zstd"), STRIPED),
    "at a URL": (lambda at, rows: stored(f"memory://{at.name}/a", rows), STRIPED),
    ".npy": (lambda at, rows: written(at / "a.npy", lambda path: np.save(path, tokens(rows))), SHORT_ROWS),
    "token file": (token_file, SHORT_ROWS),
    "Arrow file": (lambda at, rows: arrow_file(at / "a.arrow", rows), SHORT_ROWS),
    "compressed Arrow file": (lambda at, rows: arrow_file(at / "a.arrow", rows, "zstd"), STRIPED),
    "Parquet": (lambda at, rows: written(at / "a.parquet", lambda path: pq.write_table(rows, path)), STRIPED),
    "tars": (tars, SHORT_ROWS),
    "Hugging Face, mapped": (lambda at, rows: hugging_face(rows, at), SHORT_ROWS),
    "Hugging Face, in memory": (lambda at, rows: hugging_face(rows), FULL),
    "table": (lambda at, rows: rows, FULL),
    "image folder": (lambda at, rows: (tree(at / "a", ["cat/0.png", "dog/0.png"]), at / "a")[1], FULL),
    "the user's": (lambda at, rows: list(tokens(rows)), FULL),
}


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_of_source(tmp_path, monkeypatch, kind, is_long):
    make, orders = SOURCES[kind]
    row = np.arange(1, 1 + (2**15 if is_long else 2**15 - 8000), dtype=np.uint16)[::-1] - 1
    source = make(tmp_path, pa.table({"x": [row] * 4}))
    assert order_of(source) == "full"
    monkeypatch.setattr(impl, "FULL_ORDER_BYTES", 100)
    assert order_of(source) == orders[is_long]
    if kind != "the user's":
        assert Loader(source, 2, shuffle=True, lanes=2).state_dict()["order"] == "striped"


def sparse(folder, megabytes):
    """Rows of 1,000 bytes, which take no room on the disk."""
    path = folder / f"{megabytes}.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (round(1000 * megabytes), 1000))
    return Dataset(path)


def chosen(dataset, **options):
    state = Loader(dataset, 8, shuffle=True, device="cpu", **options).state_dict()
    return state["order"], state["lanes"]


def test_lanes_follow_from_the_size(tmp_path):
    assert chosen(sparse(tmp_path, 512)) == ("full", 0) and chosen(sparse(tmp_path, 1), order="striped")[1] == 16
    for megabytes, lanes in [(512.001, 128), (1023, 128), (1024, 256), (8191, 256), (8192, 512), (17_000, 512)]:
        assert chosen(large := sparse(tmp_path, megabytes)) == ("striped", lanes)
    assert chosen(large, rank=2, world_size=3) == chosen(concat([large, large])) == ("striped", 512)
    assert chosen(mix([large, large])) == ("striped", 256)  # Each source has a block open in each lane.
    assert chosen(large.select(range(1_100_000))) == ("striped", 64) and chosen(large.select(range(9))) == ("full", 0)
    assert chosen(large, order="windowed") == ("windowed", 32)
    assert chosen(claiming(tmp_path / "whole", 64_000_000)) == ("striped", 16)
