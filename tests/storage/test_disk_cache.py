"""Indexes and derived arrays share the bound of downloads, and stay while any process uses them."""

import errno
import gc
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from shards import shards

from pyloader import Dataset, StorageError, Writer
from pyloader.storage.derived import derived

from support import python_command


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "pyloader" / "chunks"


@pytest.fixture
def download(tmp_path):
    """A function that streams a megabyte through the default cache, with a bound of 200 KB."""
    url = f"memory://{tmp_path.name}/data"
    with Writer(url, chunk_bytes=20_000) as writer:
        writer.write_batch({"x": np.zeros((100, 10_000), np.uint8)})

    def stream():
        gc.collect()  # A dataset holds its index until it is freed.
        return len(list(Dataset(url, cache_bytes=200_000)))

    return stream


def test_downloads_evict_only_the_indexes_that_nobody_uses(tmp_path, cache, download):
    Dataset(shards(tmp_path / "deleted"))
    shutil.rmtree(tmp_path / "deleted")
    (unused,) = cache.glob("*.v*")
    used = Dataset(shards(tmp_path / "used"))
    assert download() == 100
    assert not unused.exists() and used.column("cls").tolist() == list(range(10)) * 3


def test_the_indexes_of_deleted_tars_keep_to_the_bound_with_no_download(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("pyloader.storage.cache._LARGEST_DEFAULT", 50_000)
    for number in range(8):
        assert len(Dataset(shards(tmp_path / str(number), 1, 2))) == 2
        shutil.rmtree(tmp_path / str(number))
        gc.collect()
        assert sum(path.stat().st_size for path in cache.rglob("*")) <= 50_000
    assert 1 < len(list(cache.glob("*.v*"))) < 8


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOSPC])
def test_an_index_whose_folder_cannot_be_made(tmp_path, cache, monkeypatch, code):
    tars, mkdir = shards(tmp_path / "tars", 1, 2), Path.mkdir

    def failing(path, *arguments, **options):
        if path.parent == cache:
            raise OSError(code, os.strerror(code))
        return mkdir(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match=f"{cache}.*XDG_CACHE_HOME"):
        patch.setattr(Path, "mkdir", failing)
        Dataset(tars)
    assert len(Dataset(tars)) == 2


def test_another_process_keeps_its_index(tmp_path, cache, download):
    script = """
        import pickle
        dataset = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(dataset[0]["cls"], flush=True)
        sys.stdin.read()
    """
    command = python_command(script, pickle.dumps(Dataset(shards(tmp_path / "tars"))).hex())
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
        assert reader.stdout.readline() == "0\n"
        assert download() and len(list(cache.glob("*.v*"))) == 1
    assert download() and not list(cache.glob("*.v*"))


def test_a_job_runs_on_when_its_folder_is_indexed_again(tmp_path, cache):
    def grown(name):
        (tmp_path / "photos" / "cat").mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / "cat" / name).touch()
        return Dataset(tmp_path / "photos")

    first = grown("a.png")
    assert len(grown("b.png")) == 2 and first.column("label").tolist() == [0]
    del first
    gc.collect()
    assert len(grown("c.png")) == 3 and len(list(cache.glob("*.v*"))) == 1


def test_derived_arrays_keep_to_cache_bytes(cache, download):
    download()
    for size in (150_000, 160_000, 300_000):
        assert len(derived(size, lambda size=size: np.zeros(size, np.uint8))) == size
        assert sum(path.stat().st_size for path in cache.rglob("*")) <= 200_000


def test_a_derived_array_spares_what_another_job_keeps_under_a_larger_bound(cache, download, monkeypatch):
    download()
    gc.collect()
    before = len(list(cache.glob("*.chunk")))
    monkeypatch.setattr("pyloader.storage.cache._given_bounds", {})
    monkeypatch.setattr("pyloader.storage.cache._LARGEST_DEFAULT", 20_000)
    derived("small", lambda: np.zeros(10))
    assert len(list(cache.glob("*.chunk"))) >= before - 1 > 2


def test_what_an_earlier_release_left_is_evicted(cache, download):
    left = [cache.parent / "indexes" / ("a" * 32) / "manifest.json", cache.parent / "derived" / ("b" * 32)]
    for path in left:
        os.makedirs(path.parent)
        path.write_bytes(bytes(1000))
    assert download() and not any(path.exists() for path in left)
