"""order="auto" shuffles compressed and remote data fully, if it decodes to 512 MB at most."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyloader import Dataset, Loader, Writer, concat, mix, pack, weighted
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


def claiming(folder, chunk_bytes, first=0):
    """40 chunks of 10 rows, whose manifest says that each decodes to this size."""
    rows = ({"id": i, "tokens": [i] * 4} for i in range(first, first + 400))
    assert write(folder, rows, compression="zstd", chunk_bytes=480)._provider.chunk_rows == [10] * 40
    edit_manifest(folder, lambda data: [chunk.update(decoded=chunk_bytes) for chunk in data["chunks"]])
    return Dataset(folder)


def order_of(dataset):
    return Loader(dataset, 8, shuffle=True, device="cpu").state_dict()["order"]


def test_the_size_alone_decides(tmp_path):
    within, past = claiming(tmp_path / "a", 12_800_000), claiming(tmp_path / "b", 12_800_001)
    for memory_bytes in (1, "512MB", "9GB"):
        assert [order_of(Dataset(tmp_path / name, memory_bytes=memory_bytes)) for name in "ab"] == ["full", "windowed"]
    assert order_of(past.select(range(0, 400, 10))) == order_of(concat([within, past.select([0])])) == "windowed"
    assert order_of(mix([within, Dataset(tmp_path / "a")])) == "windowed"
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
