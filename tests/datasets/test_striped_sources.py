"""What the striped order does on real sources: it mixes, decodes little, and follows from the identity alone."""

import collections
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from earlier_chunks import as_format_1
from image_trees import tree
from shards import shards

from pyloader import Budget, Dataset, Loader, concat, mix, pack, save, token_files, weighted
from pyloader.datasets import blocks
from pyloader.formats.row_groups import RowGroups

from loops import run_ranks

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 100)


def mean_count(labels):
    return np.mean([len(set(one)) for one in labels])


def test_sorted_classes_mix_as_under_a_full_shuffle(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 9, 50_000)
    dataset = save(pa.table({"label": np.arange(100).repeat(500), "n": lengths}), tmp_path, chunk_bytes=8000)

    def classes(order):
        """How many there are in a step, in a rank's batch, and in a batch under a budget."""
        steps, _ = run_ranks(dataset, 8, 32, None, 20, shuffle=True, order=order)
        labels = [[batch["label"].tolist() for batch in step] for step in steps]
        budgeted, _ = run_ranks(dataset, 1, Budget("n", 256, max_rows=32), None, 40, shuffle=True, order=order)
        return np.array(
            [
                mean_count(np.concatenate(step) for step in labels),
                min(map(mean_count, zip(*labels, strict=True))),
                mean_count(batch["label"].tolist() for (batch,) in budgeted),
            ]
        )

    full = classes("full")
    assert (classes("striped") > [1, 0.9, 0.6] * full).all() and (classes("windowed") < 0.4 * full).all()


NESTINGS = {
    "plain": lambda rows: rows,
    "scattered": lambda rows: rows.select(np.random.default_rng(0).permutation(len(rows))),
    "concat": lambda rows: concat([rows.select(range(1500, 3000)), rows.select(range(1500))]),
    "weighted": lambda rows: weighted(rows, np.arange(len(rows)) % 3),
    "mix": lambda rows: mix([rows.select(range(1500)), rows.select(range(1500, 3000))]),
    "pack": lambda rows: pack(rows, "tokens", 7),
    "view of a pack": lambda rows: pack(rows, "tokens", 7).select(slice(None, None, -2)),
    "whole pack": lambda rows: pack(rows, "tokens", 7, split=False),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("lanes", [4, 8])
def test_a_row_group_is_decoded_about_once(tmp_path, monkeypatch, nesting, lanes):
    table = pa.table({"tokens": [[i] * (1 + i % 7) for i in range(3000)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=30)
    dataset = NESTINGS[nesting](Dataset(tmp_path / "a.parquet", memory_bytes=table.nbytes // 4))
    loads, load = collections.Counter(), RowGroups.load
    monkeypatch.setattr(RowGroups, "load", lambda self, n, stop: loads.update([n]) or load(self, n, stop))
    loader = Loader(dataset, 16, shuffle=True, lanes=lanes, index_key="index", device="cpu", depth=0)
    assert sum(len(batch["index"]) for batch in loader) == len(dataset)
    # Only stripes of under 16 chunks keep their shared ends in place. The concat has 200 chunks, half of them empty.
    again = 2 if lanes == 8 and nesting != "concat" else 12
    assert len(loads) > 70 and loads.total() <= len(loads) + again


def assert_one_order(datasets):
    """Under the default lanes, and under few, with which a stripe has many blocks."""
    assert len({dataset.identity for dataset in datasets}) == 1
    for lanes in (None, 2):
        options = {"shuffle": True, "order": "striped", "lanes": lanes, "index_key": "index", "device": "cpu"}
        loaders = [Loader(dataset, 64, **options) for dataset in datasets]
        found = [(one.state_dict(), [batch["index"].tolist() for batch in one]) for one in loaders]
        assert found == found[:1] * len(found)


def table_of(rows):
    return pa.table({"id": range(rows), "tokens": [[i] * (1 + i % 9) for i in range(rows)]})


def test_record_batches_do_not_change_the_order(tmp_path):
    table = table_of(700)
    cut, padded = pa.Table.from_batches(table.to_batches(33)), pa.concat_tables([table, table]).combine_chunks()
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, 100)
    datasets = [*map(Dataset, (table, cut, padded.slice(700), tmp_path / "a.arrow"))]
    assert_one_order(datasets)
    assert_one_order([pack(dataset.select(range(1, 700)), "tokens", 8) for dataset in datasets])
    library = pytest.importorskip("datasets")
    assert_one_order([datasets[0], Dataset(library.Dataset(cut)), Dataset(library.Dataset(padded).skip(700))])


def test_shards_of_an_array_do_not_change_the_order(tmp_path):
    array = np.arange(3000).reshape(-1, 5)
    for name, rows in [("whole", array), ("part-0", array[:77]), ("part-1", array[77:])]:
        np.save(tmp_path / f"{name}.npy", rows)
    parts = Dataset(f"{tmp_path}/part-*.npy", merge={"whole": ["part-0", "part-1"]})
    assert_one_order([Dataset(tmp_path / "whole.npy", merge={"whole": ["whole"]}), parts])


WRITERS = {
    "plain": lambda folder: save(table_of(700), folder, chunk_bytes=9000),
    "zstd": lambda folder: save(table_of(700), folder, chunk_bytes=9000, compression="zstd"),
    "unframed": as_format_1()(lambda folder: save(table_of(700), folder, chunk_bytes=9000, compression="zstd")),
    "Parquet": lambda folder: pq.write_table(table_of(700), folder / "a.parquet", row_group_size=90),
    "tars": lambda folder: shards(folder, 3, 20, members=lambda n: [("bin", bytes(n))]),
}


@pytest.mark.filterwarnings("ignore:this loop keeps")
@pytest.mark.parametrize("kind", WRITERS)
def test_where_and_how_data_is_opened_does_not_change_the_order(tmp_path, kind):
    (folder := tmp_path / "data").mkdir()
    WRITERS[kind](folder)
    url, cache = f"memory://{tmp_path.name}/data", {"cache_dir": tmp_path / "cache"}
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    datasets = [Dataset(folder), Dataset(url, **cache), Dataset(url, memory_bytes=5000, **cache)]
    assert_one_order(datasets)
    if kind != "tars":
        assert_one_order([pack(dataset, "tokens", 8) for dataset in datasets])


INDEXED = {
    "tars": (lambda folder: shards(folder, 3, 20, members=lambda n: [("bin", bytes(n))]), Dataset),
    "images": (lambda folder: tree(folder, [f"{name}/{i}.png" for name in "ab" for i in range(9)]), Dataset),
    "text": (lambda folder: (folder / "a.csv").write_text("x,y\n" + "1,2\n" * 500), Dataset),
    "tokens": (
        lambda folder: (np.arange(4000, dtype=np.uint16) % 11).tofile(folder / "a.bin"),
        lambda folder: token_files(folder / "a.bin", dtype="uint16", separator=0),
    ),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_a_cached_index_does_not_change_the_order(tmp_path, kind):
    write, open_one = INDEXED[kind]
    (folder := tmp_path / "data").mkdir()
    write(folder)
    assert_one_order([open_one(folder), open_one(folder), open_one(shutil.copytree(folder, tmp_path / "copy"))])
