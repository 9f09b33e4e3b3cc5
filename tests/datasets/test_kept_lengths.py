"""Lengths that took downloading or decoding are worked out once."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyloader import Dataset, SchemaError, pack
from pyloader.datasets import columns
from pyloader.storage import derived

from support import write


@pytest.fixture
def scans(tmp_path, monkeypatch):
    made, scan = [], columns.scan
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(columns, "scan", lambda *arguments: (made.append(1), scan(*arguments))[1])
    return made


def kept(tmp_path):
    return list((tmp_path / "cache" / "pyloader").glob("chunks/*/array"))


def test_one_scan_serves_all(tmp_path, scans):
    write(tmp_path / "d", ({"a": [0] * n, "b": [0] * 300} for n in range(9)), compression="lz4")
    found = []
    threads = [threading.Thread(target=lambda: found.append(Dataset(tmp_path / "d").lengths("a"))) for _ in range(4)]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    assert [(one.tolist(), one.dtype) for one in found] == [(list(range(9)), np.int64)] * 4 and len(scans) == 1
    assert Dataset(tmp_path / "d").lengths("b").tolist() == [300] * 9
    assert Dataset(tmp_path / "d").select([5, 2]).lengths("a").tolist() == [5, 2]


def test_a_pack_compares_all_its_columns_in_one_scan(scans):
    lists = {f"c{n}": [[1, 2], [3, 4], [5, 6]] for n in range(30)}
    assert len(pack(pa.table(lists), list(lists), 2, split=False)) == 3 and len(scans) == 2
    fixed = pa.array([[1], [2], [3]], pa.list_(pa.int64(), 1))
    for row, length, column in [(1, 3, [[1, 2], [3, 4, 0], [5]]), (0, 1, fixed)]:
        with pytest.raises(SchemaError, match=f"(?s)sample {row} of .* 2 entries in 'c0' and {length} in 'c7'"):
            pack(pa.table(lists | {"c3": [[1, 2], [3, 4], []], "c7": column}), list(lists), 2)


def test_a_rewritten_file_is_scanned_again(tmp_path, scans):
    """These two have the same footer."""
    for lengths in ([1, 2], [1, 2], [2, 1]):
        if lengths != [1, 2] or not scans:
            pq.write_table(pa.table({"a": [[0] * n for n in lengths]}), tmp_path / "t.parquet")
        assert Dataset(tmp_path / "t.parquet").lengths("a").tolist() == lengths
    assert len(scans) == 2


def test_a_cache_that_is_damaged_or_unusable_changes_nothing(tmp_path, scans, monkeypatch):
    data = write(tmp_path / "d", ({"a": [0] * n} for n in range(9)), compression="lz4")
    data.lengths("a")
    (file,) = kept(tmp_path)
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-6] + b"\x63" + whole[-5:]):
        file.write_bytes(damaged)
        assert data.lengths("a").tolist() == list(range(9))
        (file,) = kept(tmp_path)
        assert file.read_bytes() == whole
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert data.lengths("a").tolist() == list(range(9))


def test_the_cache_is_bounded(tmp_path, scans, monkeypatch):
    monkeypatch.setattr("pyloader.storage.cache._LARGEST_DEFAULT", 350_000)
    for key in range(9):
        derived.derived(key, lambda: np.zeros(100_000, np.uint8))
    assert len(kept(tmp_path)) == 3
