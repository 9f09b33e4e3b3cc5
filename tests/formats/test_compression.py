import collections

import numpy as np
import polars
import pytest
from earlier_chunks import as_format_1
from torch.utils.data import DataLoader

import pyloader.formats.chunk_files
from pyloader import CorruptDataError, Dataset, Loader, mix, pack

from support import assert_same, check_records, chunk_files, ids_of, record, run_python, write


@pytest.fixture
def loads(monkeypatch):
    """How often each chunk was decompressed."""
    counts, read = collections.Counter(), pyloader.formats.chunk_files.parse_chunk

    def counted(whole, name, *arguments):
        counts.update([name])
        return read(whole, name, *arguments)

    monkeypatch.setattr(pyloader.formats.chunk_files, "parse_chunk", counted)
    return counts


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_round_trip(tmp_path, compression):
    dataset = write(tmp_path, map(record, range(1000)), compression=compression, chunk_bytes=20_000)
    assert sum(path.stat().st_size for path in chunk_files(tmp_path)) < 0.7 * sum(
        c.decoded for c in dataset._provider.manifest.chunks
    )
    assert polars.read_ipc(chunk_files(tmp_path)[0])["name"][3] == "sample 3"
    dataset = write(tmp_path, [record(1000)], mode="append")
    assert_same(Dataset(tmp_path, memory_bytes=1)[::37], [record(i) for i in range(0, 1001, 37)])
    for order, used in (("auto", "full"), ("windowed", "windowed")):
        loader = Loader(dataset, 64, shuffle=True, order=order, num_threads=4, device="cpu")
        assert sorted(i for batch in loader for i in check_records(batch)) == list(range(1001))
        assert loader.state_dict()["order"] == used
    forked = DataLoader(dataset, 500, num_workers=2, collate_fn=lambda samples: [sample["id"] for sample in samples])
    assert [i for ids in forked for i in ids] == list(range(1001))


@pytest.fixture(scope="module")
def many_chunks(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("many")
    samples = ({"id": i, "tokens": np.zeros(rng.integers(1, 9 + i % 1000 // 20), np.int32)} for i in range(30_000))
    with as_format_1():  # Such chunks are decoded whole.
        write(folder, samples, compression="lz4", chunk_bytes=7000)
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this loop keeps")
@pytest.mark.parametrize("kind", ["plain", "mix", "pack"])
@pytest.mark.parametrize(("world_size", "most"), [(1, 1.05), (3, 1.2), (4, 1.05), (16, 1.1)])
def test_ranks_decompress_little_more_than_the_dataset(many_chunks, tmp_path, loads, kind, world_size, most):
    (tmp_path / "twin").symlink_to(many_chunks)
    for rank in range(world_size):
        dataset, twin = (Dataset(folder, memory_bytes=1) for folder in (many_chunks, tmp_path / "twin"))
        source = {"plain": dataset, "mix": mix([dataset, twin]), "pack": pack(dataset, "tokens", 30)}[kind]
        list(
            Loader(source, 32, shuffle=True, order="windowed", rank=rank, world_size=world_size, depth=0, device="cpu")
        )
    assert len(loads) > 300 and loads.total() <= most * len(loads)


def test_the_cache_is_bounded(many_chunks, loads):
    dataset = Dataset(many_chunks, memory_bytes=5 * 7500)
    firsts = np.cumsum([0] + [chunk.rows for chunk in dataset._provider.manifest.chunks[:5]])
    for count, expected in ((5, 5), (6, 12)):
        for _ in range(2):
            assert [dataset[i]["id"] for i in firsts[:count]] == firsts[:count].tolist()
        assert loads.total() == expected


def test_resume_loads_nothing_that_lies_behind_it(many_chunks, loads):
    loader = Loader(many_chunks, 100, shuffle=True, order="windowed")
    loader.load_state_dict({**loader.state_dict(), "position": 27_000})
    assert len(ids_of(loader)) == 3000 and loads.total() <= len(chunk_files(many_chunks)) // 10 + 2 * 32


@pytest.mark.parametrize("verify", [True, False])
def test_damage(tmp_path, verify):
    write(tmp_path, map(record, range(100)), compression="zstd")
    (path,) = chunk_files(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"junk", 1))
    with pytest.raises(CorruptDataError, match=path.name):
        list(Loader(Dataset(tmp_path, verify=verify), 10))


@pytest.mark.slow
def test_exit_while_chunks_are_loading(many_chunks):
    script = """
        import warnings, pyloader
        warnings.simplefilter("ignore")  # That this order is slow.
        dataset = pyloader.Dataset(sys.argv[1], memory_bytes=1)
        next(loop := iter(pyloader.Loader(dataset, 300, shuffle=True, order="full")))
        next(other := iter(pyloader.Loader(dataset, 300, shuffle=True, order="windowed")))
    """
    assert run_python(script, many_chunks).stderr == ""


@pytest.mark.slow
def test_the_garbage_collector_closes_a_forgotten_loop_on_the_loops_own_thread(many_chunks):
    script = """
        import gc, threading, pyloader, pyloader.formats.chunk_files as stored
        gc.disable()
        forgotten, collected, parse = threading.Event(), threading.Event(), stored.parse_chunk

        def parse_and_collect(whole, name, *arguments):
            if "chunk-000002" in name and forgotten.wait():
                gc.collect()
                collected.set()
            return parse(whole, name, *arguments)

        stored.parse_chunk = parse_and_collect
        dataset = pyloader.Dataset(sys.argv[1])
        next(loop := iter(pyloader.Loader(dataset, 1, device="cpu")))
        (cycle := [loop]).append(cycle)
        del loop, cycle
        forgotten.set()
        assert collected.wait(20)
        print(sum(len(batch["id"]) for batch in pyloader.Loader(dataset, 500, device="cpu")))
    """
    assert run_python(script, many_chunks).stdout == "30000\n"
