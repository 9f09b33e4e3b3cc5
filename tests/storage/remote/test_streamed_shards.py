"""Streams of shards at a URL."""

import functools
import gzip
import http.server
import itertools
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_stores import Store

from pyloader import Loader, StorageError, repeat, stream

from corpora import as_lines, document, with_small_groups, write_shards
from faulty_proxy import Proxy, Server
from support import ids_of

FILES = {f"{n}.jsonl.gz": gzip.compress(as_lines(map(document, range(500 * n, 500 * n + 500)))) for n in range(3)}
ALL = list(range(1500))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("pyloader.storage.remote.store._FIRST_DELAY", 0.001)
    monkeypatch.setattr("pyloader.formats.shards.files._READ_BYTES", 2048)


def shuffled(source, **options):
    return Loader(source, 50, shuffle=True, lanes=4, on_error="skip", **options)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_s3_gives_the_batches_of_local_files(s3, tmp_path, num_workers):
    url = s3.new_url()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
        with s3.fs.open_output_stream(f"{url[5:]}/{name}", compression=None) as file:
            file.write(content)
    remote, local = stream(f"{url}/*.gz", storage_options=s3.options), stream(tmp_path / "*.gz")
    assert len(s3.proxy.requests) == 1 and remote.identity == local.identity  # The listing has the sizes.
    s3.proxy.spoil(".gz", ["cut", 503])
    assert ids_of(shuffled(remote, num_workers=num_workers)) == ids_of(shuffled(local))


def test_a_retry_goes_on_from_the_byte_reached(quick):
    with Store(dict(FILES)).running() as store, Proxy(store.port).running() as proxy:
        source = stream(f"http://127.0.0.1:{proxy.port}/{{0..2}}.jsonl.gz")
        proxy.spoil("1.jsonl.gz", [None, "cut", None, "cut", 503])
        assert [row["id"] for row in source] == ALL
        starts = [int(asked[6:].split("-")[0]) for _, _, asked, _ in store.seen if asked not in (None, "bytes=0-0")]
        assert len(starts) == 2 and len(FILES["1.jsonl.gz"]) // 3 < starts[0] < starts[1]


def test_a_server_with_no_ranges(quick, tmp_path):
    write_shards(tmp_path, [500] * 3, suffix=".jsonl.gz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with Server(handler).running() as server, Proxy(server.port).running() as proxy:
        source = stream([f"http://127.0.0.1:{proxy.port}/{n}.jsonl.gz" for n in range(3)])
        proxy.spoil("1.jsonl.gz", [None, "cut"])
        assert [row["id"] for row in source] == ALL


def test_a_dropped_connection_is_no_end_where_the_server_gives_no_size(quick):
    lines = as_lines(map(document, range(50))).splitlines(True)
    counts = iter([50, 50, 20, 10, 50, 35])  # The first two requests, and that after a failure, ask for the size.

    class Closing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"".join(lines[: next(counts, 50)]))

    with Server(Closing).running() as server:
        assert [row["id"] for row in stream([f"http://127.0.0.1:{server.port}/a.jsonl"])] == list(range(50))


def test_parquet_goes_on_from_the_byte_reached(quick, tmp_path):
    pq.write_table(pa.table({"id": ALL}), tmp_path / "a.parquet")
    with (
        Store({"a.parquet": (tmp_path / "a.parquet").read_bytes()}).running() as store,
        Proxy(store.port).running() as proxy,
    ):
        source = stream(f"http://127.0.0.1:{proxy.port}/a.parquet", storage_options={"attempts": 2})
        proxy.spoil("a.parquet", [None, "cut"] * 5)
        assert [row["id"] for row in source] == ALL


def test_a_failed_read_or_a_replaced_shard_is_never_skipped(quick):
    with Store(files := dict(FILES)).running() as store, Proxy(store.port).running() as proxy:
        source = stream(f"http://127.0.0.1:{proxy.port}/{{0..2}}.jsonl.gz", storage_options={"attempts": 2})
        for fault in (500, 404, 403):
            proxy.spoil("1.jsonl.gz", itertools.repeat(fault))
            with pytest.raises(StorageError, match=r"1\.jsonl\.gz"):
                list(shuffled(source))

        def replacing():
            yield from (None, "cut")
            files["1.jsonl.gz"] = files["1.jsonl.gz"][::-1]

        proxy.spoil("1.jsonl.gz", replacing())
        with pytest.raises(StorageError, match=r"1\.jsonl\.gz has changed"):
            list(Loader(source, 50, on_error="skip"))


def test_parquet_on_the_hub_fetches_only_its_columns(quick, tmp_path):
    table = pa.table({"id": ALL, "blob": [i.to_bytes(2, "little") * 500 for i in ALL]})
    pq.write_table(table, tmp_path / "a.parquet", 500, compression="none")
    with Store({"data/train-0.parquet": (tmp_path / "a.parquet").read_bytes()}).running() as hub:
        source = stream("hf://datasets/owner/name/data/*.parquet", columns=["id"])
        assert sorted(ids_of(shuffled(source))) == ALL and hub.sent < 500_000
        source = stream(f"{hub.url}/data/train-0.parquet")
        hub.commits[0]["data/train-0.parquet"] += b"more"
        with pytest.raises(StorageError, match="has changed"):
            list(shuffled(source))


def test_a_loop_can_be_left_while_a_read_is_retried(quick, monkeypatch):
    with_small_groups(monkeypatch, 12_000)
    with Store(dict(FILES)).running() as store, Proxy(store.port).running() as proxy:
        source = stream(f"http://127.0.0.1:{proxy.port}/{{0..2}}.jsonl.gz", storage_options={"attempts": 9999})
        loader = Loader(repeat(source, 1500), 100, after_break="continue")
        proxy.spoil("1.jsonl.gz", itertools.repeat(503))
        ids = ids_of(itertools.islice(loader, 2))
        loader.close()
        assert not [thread for thread in threading.enumerate() if thread.name == "pyloader-lane"]
        proxy.spoil("", [])
        assert ids + ids_of(loader) == ALL
