import collections
import contextlib
import json
import os
import re
import subprocess
import warnings

import numpy as np
import pytest

from pyloader import Loader, StorageError, UsageError, mix

from support import check_records, ids_of, python_command, record

READER = """
    import json, time, warnings, pyloader
    from support import check_records
    warnings.simplefilter("ignore")
    url, storage, cache, bound, options = json.loads(sys.argv[1])
    dataset = pyloader.Dataset(url, storage_options=storage, cache_dir=cache, cache_bytes=bound)
    print("ready", flush=True)
    sys.stdin.readline()
    for batch in pyloader.Loader(dataset, 20, shuffle=True, device="cpu", **{"order": "windowed", **options}):
        print(*check_records(batch), flush=True)
        time.sleep(0.005)
"""


def start_readers(s3, url, bound, all_options):
    commands = [python_command(READER, json.dumps([url, s3.options, str(s3.cache), bound, o])) for o in all_options]
    readers = [subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for c in commands]
    assert [reader.stdout.readline() for reader in readers] == ["ready\n"] * len(readers)
    for reader in readers:
        reader.stdin.close()
    return readers


def result(reader):
    ids = list(map(int, reader.stdout.read().split()))
    assert reader.wait() == 0
    return ids


def disk_use(folder):
    """Of the files that were there both before and after they were measured, and so were there together."""
    sizes = {}
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            sizes[entry.name] = max(entry.stat().st_size, entry.stat().st_blocks * 512)
    return sum(sizes.get(name, 0) for name in os.listdir(folder))


def minimum(s3, url):
    with pytest.raises(UsageError, match="cache_bytes is too small") as caught:
        s3.open(url, cache_bytes=1)
    return int(re.search(r"minimum is (\d+)", str(caught.value))[1])


def test_a_bound_that_is_too_small_is_refused_with_the_minimum(s3):
    url = s3.write((np.full(10**6, i, np.uint8) for i in range(50)), chunk_bytes="10MB")
    with pytest.raises(UsageError, match=r"minimum is 40\d{6} bytes"):
        s3.open(url, cache_bytes="1MB")
    assert not s3.proxy.downloads()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = Loader(s3.open(url, cache_bytes=minimum(s3, url)), 5, depth=1, device="cpu")
        assert [i for batch in loader for i in batch[:, -1].tolist()] == list(range(50))


@pytest.mark.parametrize("room", ["six", "minimum"])
def test_four_jobs_share_a_small_cache_and_one_dies(s3, forty_chunks, room):
    bound = 6 * max(s3.sizes(forty_chunks).values()) if room == "six" else minimum(s3, forty_chunks)
    victim, *readers = start_readers(s3, forty_chunks, bound, [{"seed": seed} for seed in range(4)])
    assert victim.stdout.readline()
    victim.kill()
    peak = 0
    while any(reader.poll() is None for reader in readers):
        peak = max(peak, disk_use(s3.cache))
    assert bound / 2 < peak <= bound and victim.wait() < 0
    assert [sorted(result(reader)) for reader in readers] == [list(range(4000))] * 3


def test_processes_download_each_chunk_once(s3, forty_chunks):
    ranks = [{"rank": rank, "world_size": 3, "order": "full"} for rank in range(3)]
    readers = start_readers(s3, forty_chunks, None, ranks)
    assert sorted(i for reader in readers for i in result(reader)) == list(range(4000))
    assert list(collections.Counter(s3.proxy.downloads()).values()) == [1] * (len(s3.sizes(forty_chunks)) - 1)


@pytest.mark.filterwarnings("ignore:the cache in")
def test_loaders_start_on_the_cache_of_a_reader_that_was_killed_in_a_download(s3, forty_chunks):
    bound = 30 * max(s3.sizes(forty_chunks).values())
    s3.proxy.spoil(".arrow", [None] * 16 + ["stall"] * 8)
    (victim,) = start_readers(s3, forty_chunks, bound, [{}])
    while len(s3.proxy.downloads()) < 20:
        assert victim.poll() is None
    victim.kill()
    victim.wait()
    s3.proxy.spoil("", [])
    train = Loader(s3.open(forty_chunks, cache_bytes=bound), 100, shuffle=True, lanes=4, device="cpu")
    other = s3.write(map(record, range(4000, 5000)), chunk_bytes=9200)
    validation = Loader(s3.open(other, cache_bytes=bound), 100, device="cpu")
    seen = []
    for step, batch in enumerate(train):
        seen += check_records(batch)
        assert step % 15 or ids_of(validation) == list(range(4000, 5000))
        assert disk_use(s3.cache) <= bound
    assert sorted(seen) == list(range(4000))


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "ledger"])
def test_a_damaged_cache_mends_itself(s3, forty_chunks, damage):
    list(Loader(s3.open(forty_chunks), 100, device="cpu"))
    before, path = len(s3.proxy.downloads()), next(s3.cache.glob("*.chunk"))
    content = bytearray(path.read_bytes())
    content[3000] ^= 1
    (s3.cache / "mine.txt").write_text("kept")
    if damage == "delete":
        path.unlink()
    else:
        (s3.cache / ".pyloader-ledger" if damage == "ledger" else path).write_bytes(
            content if damage == "flip" else content[:99]
        )
    assert [i for batch in Loader(s3.open(forty_chunks), 100, device="cpu") for i in check_records(batch)] == list(
        range(4000)
    )
    assert len(s3.proxy.downloads()) == before + (damage != "ledger")
    s3.open(other := s3.write([1]), cache_bytes=minimum(s3, other))[0]
    assert len(list(s3.cache.glob("*.chunk"))) == 1 and (s3.cache / "mine.txt").exists()


def test_datasets_that_each_fit_but_not_together(s3, forty_chunks):
    urls = [forty_chunks, s3.write(map(record, range(4000, 8000)), chunk_bytes=9200)]
    bound = 60 * 12288
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = Loader(mix([s3.open(url, cache_bytes=bound) for url in urls]), 50, shuffle=True, lanes=2, device="cpu")
        assert sorted(ids_of(loader)) == list(range(8000))
    assert disk_use(s3.cache) <= bound


def test_what_does_not_fit_is_kept_in_memory_with_a_warning(s3, forty_chunks):
    dataset = s3.open(forty_chunks, cache_bytes=minimum(s3, forty_chunks), access="pread")
    with pytest.warns(UserWarning, match="Raise cache_bytes"):
        assert sorted(ids_of(Loader(dataset, 50, shuffle=True, order="windowed", device="cpu"))) == list(range(4000))
    assert len(s3.proxy.downloads()) <= 1.1 * len(s3.sizes(forty_chunks))


def test_a_full_disk(s3, forty_chunks, monkeypatch):
    def pwrite(descriptor, *arguments, real=os.pwrite):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".chunk"):
            raise OSError(28, "No space left on device")
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.warns(UserWarning, match="kept in memory"):
        assert s3.open(forty_chunks)[3000]["id"] == 3000
    assert not list(s3.cache.glob("*.chunk"))


def test_a_cache_that_cannot_be_made(s3, forty_chunks, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="another cache_dir"):
        s3.open(forty_chunks, cache_dir=tmp_path / "file" / "cache")


def test_other_files_in_its_folder_are_untouched(s3, forty_chunks):
    s3.cache.mkdir()
    for name in (names := ("ledger", "notes.chunk", "lock")):
        (s3.cache / name).write_text("my own notes")
    assert len(list(Loader(s3.open(forty_chunks, cache_bytes=100_000), 100, device="cpu"))) == 40
    assert [(s3.cache / name).read_text() for name in names] == ["my own notes"] * 3
