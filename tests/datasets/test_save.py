import os
import tempfile

import numpy as np
import pytest
import scipy.stats
from earlier_chunks import as_format_1
from hypothesis import given, settings

from pyloader import CorruptDataError, Dataset, DatasetExistsError, Loader, UsageError, mix, pack, save, weighted
from pyloader.writing import external_sort

import order_specification
import strategies
from support import assert_same, chunk_files, record, run_python, write


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(external_sort, "MEMORY_BYTES", 3000)
    monkeypatch.setattr(external_sort, "_MOST_FILES", 3)
    monkeypatch.setattr("pyloader.datasets.scanning._MOST_ROWS", 7)


@pytest.mark.slow
@settings(max_examples=40)
@given(strategies.datasets())
def test_any_type_survives_the_temporary_files(case):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(external_sort, "MEMORY_BYTES", 1)
        patch.setattr("pyloader.datasets.scanning._MOST_ROWS", 2)
        dataset = write(f"{folder}/a", case[1], schema=case[0])
        saved, key = save(dataset, f"{folder}/b", shuffle=True, durable=False), order_specification.derive(0, 2**36)
        assert saved.schema == dataset.schema and len(saved) == len(dataset)
        for index, sample in enumerate(dataset):
            assert_same(saved[order_specification.permute(len(dataset), key, index)], sample)


def test_the_order_depends_on_the_seed_alone(records, tmp_path, request):
    in_memory = save(records, tmp_path / "a", shuffle=True, seed=4).column("id").tolist()
    request.getfixturevalue("little_memory")
    zstd = save(records, tmp_path / "zstd", compression="zstd", chunk_bytes=5000)
    assert_same(save(zstd, tmp_path / "b", shuffle=True, seed=4)[:], [*map(record, in_memory)])
    assert save(records, tmp_path / "c", shuffle=True).column("id").tolist() != in_memory
    assert len(os.listdir(tmp_path / "b")) == len(os.listdir(tmp_path / "a"))


def test_it_cures_sorted_data_under_the_windowed_order(tmp_path):
    dataset = write(tmp_path / "a", ({"y": i < 1000} for i in range(20_000)), chunk_bytes=25)
    positives = [
        [int(batch["y"].sum()) for batch in Loader(one, 200, shuffle=True, order="windowed", lanes=4, device="cpu")]
        for one in (dataset, save(dataset, tmp_path / "b", shuffle=True, chunk_bytes=25, durable=False))
    ]
    assert positives[0].count(0) > 60 and positives[1].count(0) == 0
    assert scipy.stats.chisquare(positives[1]).pvalue > 0.01


def test_views_packs_and_mixes_keep_their_own_order(records, tmp_path, little_memory):
    with as_format_1():
        save(records, tmp_path / "zstd", compression="zstd", chunk_bytes=5000)
    zstd, loads = Dataset(tmp_path / "zstd", memory_bytes=30_000), []
    load, zstd._provider.load = zstd._provider.load, lambda number, stop: (loads.append(number), load(number, stop))[1]
    rows = np.random.default_rng(0).integers(0, 1003, 1500).tolist()
    assert_same(save(zstd.select(rows), tmp_path / "view")[:], [*map(record, rows)])
    assert sorted(loads) == list(range(len(zstd._provider.chunk_rows)))
    others = [pack(records, "ids", 9), weighted(records, np.arange(1003)), mix([records, records.select([1])], [1, 1])]
    for number, dataset in enumerate([*others, records.select([])]):
        assert_same(save(dataset, tmp_path / str(number))[:], dataset[:])


def test_writer_options(tmp_path):
    dataset = write(tmp_path / "a", [{"label": 1}], metadata={"classes": {"label": ["a", "b"]}})
    saved = save(dataset, tmp_path / "b", schema={"label": np.int8}, metadata={"note": 1})
    assert_same(saved[0], {"label": np.int8(1)})
    assert saved.metadata == {**dataset.metadata, "note": 1}
    assert len(save(dataset, tmp_path / "b", mode="append")) == 2
    assert save(dataset.select([0, 0]), tmp_path / "a", mode="overwrite", shuffle=True)[:] == [{"label": 1}] * 2
    for error, source, options in [
        (DatasetExistsError, saved, {}),
        (UsageError, saved, {"seed": 1}),
        (UsageError, saved.map(id), {}),
    ]:
        with pytest.raises(error):
            save(source, tmp_path / "a", **options)


def test_a_failure_publishes_nothing(tmp_path, little_memory):
    dataset = write(tmp_path / "a", map(record, range(500)), chunk_bytes=4000)
    chunk_files(tmp_path / "a")[-1].unlink()
    with pytest.raises(CorruptDataError, match="missing"):
        save(dataset, tmp_path / "b", shuffle=True)
    assert not chunk_files(tmp_path / "b") and not (tmp_path / "b" / "manifest.json").exists()


@pytest.mark.slow
def test_memory_is_bounded(tmp_path):
    write(tmp_path / "a", (np.full(2**14, i, np.int32) for i in range(20_000)), compression="zstd", chunk_bytes="8MB")
    script = """
        import sys, pyarrow.compute, pyloader
        dataset = pyloader.Dataset(sys.argv[1], memory_bytes="50MB")
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        before = peak()
        saved = pyloader.save(dataset, sys.argv[2], shuffle=True, compression="zstd", chunk_bytes="8MB")
        print(peak() - before, len(saved))
    """
    grown, rows = map(int, run_python(script, tmp_path / "a", tmp_path / "b").stdout.split())
    assert rows == 20_000 and grown * 1024 < 450e6  # Of 1.3 GB.
