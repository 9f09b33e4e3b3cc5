import collections
import pickle
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyloader import Budget, Dataset, Loader, StateError, UsageError, mix, pack
from scripts import s3_server

from support import assert_same, check_records, ids_of, record, write


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("options", [{}, {"depth": 0}, {"num_workers": 2}, {"order": "windowed"}], ids=str)
def test_the_batches_are_those_of_a_local_copy(s3, tmp_path, compression, options):
    writing = {"chunk_bytes": 4000, "compression": compression}
    remote = s3.open(s3.write(map(record, range(1000)), **writing))
    local = write(tmp_path / "local", map(record, range(1000)), **writing)
    loader = Loader(remote, 32, shuffle=True, device="cpu", **options)
    twin = Loader(local, 32, shuffle=True, device="cpu")
    twin.load_state_dict(state := loader.state_dict())
    assert state["order"] == options.get("order", "full")
    for _ in range(2):
        assert [i for batch in loader for i in check_records(batch)] == ids_of(twin)
    assert set(collections.Counter(s3.proxy.downloads()).values()) == {1}
    assert_same(pickle.loads(pickle.dumps(remote))[::97], local[::97])


def test_every_way_to_give_the_endpoint_and_keys(s3, forty_chunks, monkeypatch):
    endpoint, key, secret = f"http://127.0.0.1:{s3.port}", s3_server.KEY, s3_server.SECRET
    as_s3fs = {"key": key, "secret": secret, "client_kwargs": {"endpoint_url": endpoint, "region_name": "us-east-1"}}
    as_boto3 = {"aws_access_key_id": key, "aws_secret_access_key": secret, "endpoint_url": endpoint, "region_name": "x"}
    for options in (as_s3fs, as_boto3):
        assert Dataset(forty_chunks + "/", storage_options=options)[7]["id"] == 7
    url = forty_chunks.replace("://", f"://{key}:{secret}@") + f"?endpoint_override={endpoint}&region=us-east-1"
    assert repr(Dataset(url)).startswith(f"Dataset('{forty_chunks}', 4000 samples")
    variables = {"ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret, "ENDPOINT_URL": endpoint, "REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert ids_of(Loader(forty_chunks, 500, device="cpu")) == list(range(4000))
    with pytest.raises(UsageError, match="colour"):
        Dataset(forty_chunks, storage_options={"colour": "blue"})


def test_options_of_urls_are_refused_elsewhere(records, tmp_path):
    for option in ({"cache_dir": tmp_path}, {"cache_bytes": "1GB"}, {"storage_options": {}}):
        with pytest.raises(UsageError, match=f"{next(iter(option))} cannot apply"):
            Dataset(records._provider.name, **option)
    assert len(Dataset(f"file://{records._provider.name}")) == len(records)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_chunks_are_fetched_ahead_in_the_order_of_need_and_not_too_far(s3, forty_chunks):
    dataset = s3.open(forty_chunks)
    chunks = dataset._provider.manifest.chunks
    ends = np.cumsum([chunk.rows for chunk in chunks])
    loader = Loader(dataset, 8, shuffle=True, lanes=4, depth=1, device="cpu")
    next(loop := iter(loader))
    wait_for(lambda: len(s3.proxy.downloads()) >= 16)  # Though nobody takes a batch.
    time.sleep(0.3)
    fetched = {name for name, _ in s3.proxy.downloads()}
    loop.close()
    needed = list(dict.fromkeys(chunks[n].name for n in np.searchsorted(ends, ids_of(loader), side="right")))
    assert len(fetched) <= 24 and set(needed[: len(fetched) - 3]) <= fetched <= set(needed[: len(fetched) + 3])


def test_chunks_are_fetched_in_parallel(s3, forty_chunks):
    together, first = threading.Barrier(6), iter(range(6))

    def meet(method, name):
        if method == "GET" and name.endswith(".arrow") and next(first, None) is not None:
            together.wait(5)

    s3.proxy.fault = meet
    assert ids_of(Loader(s3.open(forty_chunks), 8, num_threads=1, device="cpu")) == list(range(4000))
    assert not together.broken


def test_resume_fetches_nothing_that_lies_behind_it(s3, forty_chunks):
    dataset = s3.open(forty_chunks)
    chunks = dataset._provider.manifest.chunks
    loader = Loader(dataset, 50, shuffle=True, lanes=4, device="cpu")
    loader.load_state_dict({**loader.state_dict(), "position": 3000})
    numbers = np.searchsorted(np.cumsum([chunk.rows for chunk in chunks]), ids_of(loader), side="right")
    assert sorted(name for name, _ in s3.proxy.downloads()) == sorted({chunks[n].name for n in numbers})
    assert len(s3.proxy.downloads()) <= 15 and loader.stats()["load_seconds"] > 0


def test_a_dataset_that_is_written_again_at_its_url(s3):
    url = s3.write({"id": i} for i in range(100))
    old = Loader(s3.open(url), 10, device="cpu")
    sizes, _ = sorted(s3.sizes(url).values())[1:], list(old)
    s3.write(({"id": i + 1000} for i in range(100)), url, mode="overwrite")
    new = Loader(s3.open(url), 10, device="cpu")
    assert sorted(s3.sizes(url).values())[1:] == sizes and ids_of(new) == list(range(1000, 1100))
    with pytest.raises(StateError, match="other data"):
        new.load_state_dict(old.state_dict())


@pytest.fixture(scope="module")
def documents():
    return {}


@pytest.mark.parametrize("kind", ["plain", "mix", "pack", "whole", "budget"])
@pytest.mark.parametrize("world_size", [1, 4, 16])
def test_ranks_download_little_more_than_the_dataset(s3, documents, tmp_path, monkeypatch, kind, world_size):
    monkeypatch.setattr("pyloader.datasets.pack_whole._ENOUGH_ROWS", 30)  # A block is a chunk, as at real sizes.

    def stored(chunks, part):
        if (chunks, part) not in documents:
            samples = ({"id": i, "tokens": np.full(5 + i % 11, i, np.int32)} for i in range(chunks * 143))
            documents[chunks, part] = s3.write(samples, chunk_bytes=8000)
        return documents[chunks, part]

    urls = [stored(120, 0), stored(80, 1)] if kind == "mix" else [stored(200, 0)]
    sizes = [size for url in urls for name, size in s3.sizes(url).items() if name.endswith(".arrow")]
    rows = 0
    for rank in range(world_size):
        room = (2 * 32 // world_size + 12) * len(urls) * 12288  # Well below the dataset.
        parts = [s3.open(url, cache_dir=tmp_path / str(rank), cache_bytes=room) for url in urls]
        source = mix(parts) if kind == "mix" else parts[0]
        source = pack(source, "tokens", 32, split=kind == "pack") if kind in ("pack", "whole") else source
        size = Budget("tokens", 160, window=143) if kind == "budget" else 16
        loader = Loader(source, size, shuffle=True, order="windowed", rank=rank, world_size=world_size, device="cpu")
        rows += sum(len(batch["tokens"]) for batch in loader)
    scans = kind in ("whole", "budget")  # One for the machine, for the lengths.
    ratio = sum(size for _, size in s3.proxy.downloads()) / sum(sizes) - scans
    print(f"downloaded {ratio:.3f} times the dataset")
    assert 199 <= len(sizes) <= 202 and rows == len(source) and 1 <= ratio <= 1.2


def test_parquet_files_at_a_url(s3):
    url = s3.new_url()
    for part in range(3):
        table = pa.table({"id": range(100 * part, 100 * part + 100), "ids": [[n] * (n % 3) for n in range(100)]})
        pq.write_table(table, f"{url[5:]}/part-{5 * part}.parquet", filesystem=s3.fs, row_group_size=30)
    s3.proxy.spoil(".parquet", ["cut", 503])
    for source in (url, f"{url}/part-*.parquet", [f"{url}/part-{n}.parquet" for n in (0, 5, 10)]):
        dataset = Dataset(source, storage_options=s3.options)
        assert ids_of(Loader(dataset, 64, device="cpu")) == list(range(300))
    assert Dataset(f"{url}/part-5.parquet", storage_options=s3.options)[2] == {"id": 102, "ids": [2, 2]}
    with pytest.raises(UsageError, match="access cannot apply"):
        s3.open(url, access="pread")
