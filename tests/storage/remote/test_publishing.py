import concurrent.futures
import itertools
import multiprocessing

import pytest

from pyloader import DatasetExistsError, DatasetNotFoundError, StorageError, UsageError, WorkerError, Writer, optimize

from support import assert_same, record


def assert_tidy(s3, url):
    assert set(s3.sizes(url)) == {"manifest.json", *(chunk.name for chunk in s3.open(url)._provider.manifest.chunks)}


def test_modes(s3):
    samples = [{"a": None}] * 300 + [{"a": "text"}] * 300  # The first chunks are fetched back, and widened.
    url = s3.write(samples, chunk_bytes=1000, metadata={"by": "me"})
    with pytest.raises(DatasetExistsError):
        s3.write(samples, url)
    s3.write(samples[-2:], url, mode="append")
    assert (s3.open(url)[:], s3.open(url).metadata) == (samples + samples[-2:], {"by": "me"})
    assert_tidy(s3, url)
    s3.write([1, 2], url, mode="overwrite")
    assert (s3.open(url)[:], s3.open(url).metadata) == ([1, 2], {})
    assert_tidy(s3, url)
    with pytest.raises(UsageError, match="durable"):
        s3.write([], durable=False)


def test_an_exception_publishes_nothing(s3):
    url = s3.write([1, 2])
    with pytest.raises(ZeroDivisionError):
        s3.write((1 // (500 - i) for i in range(501)), url, mode="overwrite", chunk_bytes=500)
    assert s3.open(url)[:] == [1, 2]
    assert_tidy(s3, url)


@pytest.mark.parametrize("name", [".arrow", "manifest.json"])
def test_uploads_are_retried(s3, name):
    s3.proxy.spoil(name, [503, "drop", 500], "PUT")
    with Writer(url := s3.new_url(), storage_options=s3.options) as writer:
        writer.write(record(3))
    assert_same(s3.open(url)[:], [record(3)])
    s3.proxy.spoil(name, itertools.repeat(403), "PUT")
    with pytest.raises(StorageError, match=f"{name}: access is denied"):  # noqa: SIM117
        with Writer(url, storage_options=s3.options, mode="overwrite") as writer:
            writer.write(record(4))
    assert_same(s3.open(url)[:], [record(3)])


@pytest.mark.parametrize("earlier_closes_first", [True, False])
def test_of_two_writers_the_later_one_publishes(s3, earlier_closes_first):
    url = s3.new_url()
    earlier, later = (Writer(url, storage_options=s3.direct, chunk_bytes=80) for _ in range(2))
    for i in range(50):
        earlier.write(-i)
        later.write(i)
    None if earlier_closes_first else later.close()
    with pytest.raises(StorageError, match="another writer"):
        earlier.close()
    later.close()
    assert s3.open(url)[:] == list(range(50))
    assert_tidy(s3, url)


def test_optimize_resumes_at_a_url(s3, tmp_path):
    def make(i):
        (tmp_path / f"made-{i}").touch()
        if i == 30 and not (tmp_path / "mended").exists():
            raise ValueError("not yet")
        return record(i)

    url, options = s3.new_url(), {"storage_options": s3.direct, "chunk_bytes": 1000, "progress": False}
    with pytest.raises(WorkerError, match="not yet"):
        optimize(make, range(40), url, num_workers=2, **options)
    with pytest.raises(DatasetNotFoundError):
        s3.open(url)
    (tmp_path / "mended").touch()
    (tmp_path / "made-3").unlink()
    assert_same(
        optimize(make, range(40), url, num_workers=2, mode="resume", **options)[:], list(map(record, range(40)))
    )
    assert not (tmp_path / "made-3").exists()
    assert_tidy(s3, url)


def test_workers_need_no_shared_disk(s3):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        dataset = optimize(abs, range(0, -9, -1), s3.new_url(), executor=executor, storage_options=s3.direct)
    assert dataset[:] == list(range(9))
