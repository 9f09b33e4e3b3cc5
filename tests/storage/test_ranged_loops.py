"""Loops over local chunks that are read a block at a time: compressed, by `pread`, or too many to keep open."""

import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from ranged_data import (
    LOOPS,
    ROW_BYTES,
    ROWS,
    SMALL,
    STRIPED,
    assert_same_batches,
    batches,
    ids_kept,
    loading_threads,
    skipping,
    written,
)

from pyloader import CorruptDataError, Dataset, Loader, concat
from pyloader.storage.frames import PAGE_BYTES, Frames

from support import chunk_files, process_counts


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    return {kind: written(root / str(kind), compression=kind) for kind in (None, "zstd", "lz4")}


@pytest.fixture
def decoded(monkeypatch):
    """The size of each range that this process decodes."""
    sizes, decode = [], Frames.decode
    monkeypatch.setattr(Frames, "decode", lambda *given: sizes.append(len(found := decode(*given))) or found)
    return sizes


@pytest.mark.parametrize("loop", LOOPS)
def test_batches_do_not_depend_on_how_they_are_read(folders, loop, decoded, monkeypatch):
    expected = batches(Dataset(folders[None]), loop)
    for kind in ("zstd", "lz4") if loop == "striped" else ("zstd",):
        assert_same_batches(batches(Dataset(folders[kind], **SMALL), loop), expected)
    assert decoded or loop == "workers"
    assert_same_batches(batches(Dataset(folders[None], access="pread"), loop), expected)
    monkeypatch.setattr("pyloader.formats.chunk_files.OPEN_CHUNK_BYTES", 1)
    assert_same_batches(batches(Dataset(folders[None]), loop), expected)


def test_an_epoch_decodes_its_columns_about_once(folders, decoded, monkeypatch):
    monkeypatch.setattr("pyloader.datasets.loop_setup._AHEAD_BYTES", 500_000)
    size = sum(path.stat().st_size for path in chunk_files(folders[None]))
    batches(Dataset(folders["zstd"], **SMALL))
    assert 0.95 * size < sum(decoded) < 2.5 * size
    decoded.clear()
    batches(Dataset(folders["zstd"], **SMALL), columns=["id"])
    assert sum(decoded) < 0.3 * size


def test_looking_ahead_keeps_nothing_for_rows_that_need_no_reading(folders):
    few = Dataset(folders["zstd"], columns=["id"], **SMALL).select(range(10))
    both, threads = concat([pa.table({"id": np.arange(2_000_000)}), few]), loading_threads()
    before, loop = process_counts()[3], iter(Loader(both, 100, shuffle=True, device="cpu"))
    next(loop)
    while loading_threads() > threads + 1:  # The pool ends once the scout has seen the whole epoch.
        time.sleep(0.01)
    assert process_counts()[3] - before < 100e6


def test_old_chunks_are_closed(tmp_path, folders, monkeypatch):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return len({line.split()[-1] for line in lines if str(folder) in line})

    folder = shutil.copytree(folders[None], tmp_path / "own")
    monkeypatch.setattr("pyloader.formats.chunk_files.OPEN_CHUNK_BYTES", 3_500_000)
    dataset = Dataset(folder)
    for _ in range(2):
        assert ids_kept(batches(dataset, mask_key="real")) == list(range(ROWS))
        assert 0 < mapped() <= 3 < len(chunk_files(folder))


@pytest.mark.parametrize(("kind", "options"), [("zstd", SMALL), ("lz4", SMALL), (None, {"access": "pread"})])
def test_damage_is_raised_or_costs_only_its_rows(tmp_path, folders, kind, options):
    folder = shutil.copytree(folders[kind], tmp_path / "own")
    path = chunk_files(folder)[1]
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(CorruptDataError, match=path.name):
        batches(Dataset(folder, **options))

    kept = ids_kept(skipping(Dataset(folder, **options), path.name, **STRIPED))
    lost = sorted(set(range(ROWS)) - set(kept))
    assert len(kept) + len(lost) == ROWS
    assert 0 < lost[-1] - lost[0] <= 2 * PAGE_BYTES // ROW_BYTES + 1
