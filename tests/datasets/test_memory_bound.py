import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from compatibility.format_1 import sample
from earlier_chunks import as_format_1

from pyloader import Dataset, Loader, concat, mix, pack, save
from pyloader.formats.chunk_files import CompressedFolder

from support import assert_same, run_python, write

CHUNK = 8200
LANED = ["striped", "windowed"]


@pytest.fixture(scope="module")
@as_format_1()
def folder(tmp_path_factory):
    """40 chunks, which are decoded whole."""
    samples = ({"tokens": np.full(128, i)} for i in range(320))
    return write(tmp_path_factory.mktemp("data"), samples, compression="zstd", chunk_bytes=8192)._provider.name


@pytest.fixture
def most_open(monkeypatch):
    """A function that gives the most chunks that were in memory at once."""
    alive, counts, load = set(), [0], CompressedFolder.load

    class Owner:
        def __del__(self):
            alive.discard(id(self))

    def counted(self, number, is_cancelled):
        alive.add(id(owner := Owner()))
        counts.append(len(alive))
        chunk, owner.samples = load(self, number, is_cancelled)
        return chunk, owner

    monkeypatch.setattr(CompressedFolder, "load", counted)
    return lambda: max(counts)


VIEWS = {
    "plain": lambda open_one: open_one(),
    "pack": lambda open_one: pack(open_one(), "tokens", 100),
    "mix": lambda open_one: mix([open_one() for _ in range(30)], length=400),
}


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("options", [{}, {"num_threads": 16}, {"depth": 0}, {"transforms": {"tokens": np.copy}}])
def test_the_full_order_keeps_to_the_bound(folder, most_open, view, options):
    def batches(memory_bytes):
        dataset = VIEWS[view](lambda: Dataset(folder, memory_bytes=memory_bytes))
        loader = Loader(dataset, 64, shuffle=True, order="full", columns=["tokens"], device="cpu", **options)
        return [batch["tokens"].tolist() for batch in loader]

    with pytest.warns(UserWarning, match="memory_bytes. That is very slow"):
        bounded = batches(8 * CHUNK)
    assert most_open() <= 8 and bounded == batches("1GB")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", LANED)
def test_the_sources_of_a_mix_share_one_bound(folder, most_open, order):
    sources = [Dataset(folder, memory_bytes=100 * CHUNK) for _ in range(10)]
    assert len(list(Loader(mix(sources), 10, shuffle=True, order=order, lanes=2, device="cpu", num_threads=1))) == 320
    assert most_open() <= 110


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", LANED)
def test_the_sources_of_a_concat_share_one_window(folder, most_open, tmp_path, order):
    sources = [Dataset(folder, memory_bytes=8 * CHUNK) for _ in range(12)]
    joined = concat(
        [concat(sources[:6]).select(slice(None, None, -1)), *(one.select(range(9, 99)) for one in sources[6:])]
    )
    expected = [*range(319, -1, -1)] * 6 + [*range(9, 99)] * 6
    loader = Loader(joined, 8, shuffle=True, order=order, lanes=2, index_key="index", device="cpu", num_threads=1)
    found = sorted(
        pair for batch in loader for pair in zip(batch["index"].tolist(), batch["tokens"][:, 0].tolist(), strict=True)
    )
    assert found == list(enumerate(expected))
    assert save(joined, tmp_path).column("tokens")[:, 0].tolist() == joined.column("tokens")[:, 0].tolist() == expected
    assert most_open() <= 16  # The bound, and those that threads are loading or dropping. A window each takes 48.


def test_joined_datasets_share_one_bound_outside_a_loop(folder, most_open):
    sources = [Dataset(folder, memory_bytes=8 * CHUNK) for _ in range(4)]
    joined = concat([pack(source, "tokens", 128) for source in sources])
    assert [row["tokens"][0] for row in joined] == [*range(320)] * 4 and most_open() <= 10


@pytest.mark.filterwarnings("ignore:this loop keeps")
def test_a_frequent_source_does_not_push_out_the_chunks_of_a_rare_one(folder, monkeypatch):
    rare, frequent = (Dataset(folder, memory_bytes=1) for _ in range(2))
    loaded, load = [], rare._provider.load
    monkeypatch.setattr(rare._provider, "load", lambda number, stop: loaded.append(number) or load(number, stop))
    list(Loader(mix([rare, frequent], [1, 99], length=3200), 4, shuffle=True, lanes=2, depth=0, device="cpu"))
    assert len(loaded) == len(set(loaded)) >= 4


def test_a_sparse_view_does_not_hold_every_chunk_of_a_batch(folder, most_open):
    view = Dataset(folder, memory_bytes=4 * CHUNK).select(range(0, 320, 8))
    (batch,) = Loader(view, 40, device="cpu", num_threads=1)
    assert batch["tokens"][:, 0].tolist() == list(range(0, 320, 8)) and most_open() <= 10


def test_a_window_far_past_the_bound_is_warned_of(folder):
    with pytest.warns(UserWarning, match="Lower lanes"):
        next(
            iter(Loader(mix([Dataset(folder, memory_bytes=20 * CHUNK) for _ in range(30)]), 10, shuffle=True, lanes=16))
        )


def test_rows_from_all_over_are_copied_out_whatever_their_types(tmp_path, folder, most_open):
    Dataset(folder, memory_bytes=1).__getitems__(range(0, 320, 8))
    assert most_open() <= 2
    samples = [{key: value for key, value in sample(i).items() if key not in ("image", "map")} for i in range(24)] * 4
    with as_format_1():
        write(tmp_path / "own", samples, compression="lz4", chunk_bytes=8000)
    write(tmp_path / "framed", samples, compression="lz4", chunk_bytes=8000)
    rows = [{"flags": [i % 3 == 0, None][: i % 3], "s": None if i % 5 else {"t": str(i)}} for i in range(96)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=30)
    indices = [95, 0, 41, 0, 43, 7, 66, 20, 12]
    for name, expected in (("own", samples), ("framed", samples), ("a.parquet", rows)):
        assert_same(Dataset(tmp_path / name, memory_bytes=1).__getitems__(indices), [expected[i] for i in indices])


@pytest.mark.slow
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer reserves terabytes")
def test_a_batch_that_the_host_has_no_memory_for(tmp_path):
    write(tmp_path, [{"x": np.zeros(1 << 24, np.uint8)}])
    script = """
        import pathlib, resource, pyloader, pytest
        loader = pyloader.Loader(sys.argv[1], 512, pad_last=True, device="cpu")
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
        with pytest.raises(MemoryError, match=r"host is out of memory.*8589934592 bytes"):
            list(loader)
    """
    run_python(script, tmp_path)
