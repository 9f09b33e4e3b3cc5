import base64
import functools
import http.server
import secrets
import ssl
import subprocess
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trustme

from pyloader import CorruptDataError, Dataset, DatasetNotFoundError, Loader, StorageError, UsageError, Writer
from pyloader.storage.remote import relay
from pyloader.storage.remote.store import Store
from scripts import s3_server

from faulty_proxy import Proxy, Server
from support import check_records, ids_of, python_command, record, write


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("pyloader.storage.remote.store._FIRST_DELAY", 0.001)


def epoch(dataset):
    return sorted(i for batch in Loader(dataset, 64, shuffle=True, device="cpu") for i in check_records(batch))


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.seen.add((self.path.partition("?")[2], self.headers["Authorization"]))


def web_server(records):
    server = Server(functools.partial(Files, directory=records._provider.name))
    server.seen = set()
    return server


def test_https(records, tmp_path, monkeypatch):
    authority, context, server = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), web_server(records)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = f"https://me:p%40ss@127.0.0.1:{server.port}/?signature=abcd"
    with server.running():
        with pytest.raises(StorageError, match=r"manifest.json: .*CERTIFICATE_VERIFY_FAILED"):
            Dataset(url)
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert epoch(url) == list(range(1003))
        assert server.seen == {("signature=abcd", f"Basic {base64.b64encode(b'me:p@ss').decode()}")}
        with pytest.raises(UsageError, match="read only"):
            Writer(url, mode="overwrite")


def test_large_downloads_over_https_leave_this_process(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers(0, 256, (40, 100_000), np.uint8)
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setattr(relay, "_helpers", {})
    with web_server(write(tmp_path / "data", rows, chunk_bytes="2MB")).running() as plain:
        server = Proxy(plain.port)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        with server.running():
            for number, here in enumerate([0, 1, 0]):  # After it was killed, one request is made here.
                dataset = Dataset(f"https://127.0.0.1:{server.port}", cache_dir=tmp_path / str(number))
                server.spoil(".arrow", ["cut", "flip", 503] * (not here))
                with mock.patch.object(relay, "request_here", wraps=relay.request_here) as asked:
                    assert np.array_equal(dataset[0], rows[0]) and asked.call_count == here
                for channel, helper in list(relay._helpers.values()):
                    channel.close() if number else helper.kill()
                    assert helper.wait(10) == (0 if number else -9)


def test_a_column_from_a_server_without_ranges(records):
    with web_server(records).running() as server:
        assert Dataset(f"http://127.0.0.1:{server.port}").column("id").tolist() == list(range(1003))


def test_faults_of_a_web_server(records):
    with web_server(records).running() as server, Proxy(server.port).running() as proxy:
        url, options = f"http://127.0.0.1:{proxy.port}", {"timeout": 1, "headers": {"Authorization": "Bearer abcd"}}
        proxy.spoil("manifest.json", ["cut", "drop"])
        dataset = Dataset(url, storage_options=options)
        for status, error in ((403, StorageError), (404, CorruptDataError)):
            proxy.spoil(".arrow", [status])
            with pytest.raises(error, match=rf"{url}/chunk-000000.*\({status}\)"):
                dataset[0]
        proxy.spoil(".arrow", ["cut", "flip", 429, 503, "stall", "drop"])
        assert epoch(dataset) == list(range(1003)) and server.seen == {("", "Bearer abcd")}
        with pytest.raises(DatasetNotFoundError, match=r"absent/manifest\.json"):
            Dataset(f"{url}/absent")


class Ranges(http.server.BaseHTTPRequestHandler):
    """Serves `server.content` under any name, and acts as a proxy for any host by doing so."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append((self.client_address, self.path, self.headers))
        content, status, headers = self.server.content, 200, {}
        if self.path.startswith("/moved"):
            content, status, headers = b"", 302, {"Location": self.server.location}
        elif asked := self.headers["Range"]:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            content, status = content[first : last + 1], 206
        self.send_response_only(status)
        for header in {**headers, "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def parquet_server():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(5000)}), sink, row_group_size=100)
    with Server(Ranges).running() as server:
        server.content, server.seen = sink.getvalue().to_pybytes(), []
        yield server


def ids_at(url, **options):
    return ids_of(Loader(Dataset(url, storage_options=options), 500, device="cpu", depth=0))


def test_connections_are_kept(parquet_server):
    assert ids_at(f"http://127.0.0.1:{parquet_server.port}/a.parquet") == list(range(5000))
    assert len(parquet_server.seen) > 50 and len({client for client, _, _ in parquet_server.seen}) <= 3


def test_a_parquet_file_that_is_replaced_at_its_url(parquet_server):
    dataset, sink = Dataset(f"http://127.0.0.1:{parquet_server.port}/a.parquet"), pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(1, 5101)}), sink, row_group_size=100)
    parquet_server.content = sink.getvalue().to_pybytes()
    with pytest.raises(CorruptDataError, match="changed or replaced"):
        dataset[0]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_credentials_follow_a_redirect_only_on_their_origin(parquet_server, host):
    parquet_server.location = f"http://{host}:{parquet_server.port}/a.parquet"
    url = f"http://me:secret@127.0.0.1:{parquet_server.port}/moved.parquet"
    assert ids_at(url, headers={"X-Token": "abcd"}) == list(range(5000))
    sent = {(path, headers["X-Token"], headers["Authorization"]) for _, path, headers in parquet_server.seen}
    own = "abcd", f"Basic {base64.b64encode(b'me:secret').decode()}"
    assert sent == {("/moved.parquet", *own), ("/a.parquet", *(own if host == "127.0.0.1" else (None, None)))}
    parquet_server.location = "/moved.parquet"
    with pytest.raises(StorageError, match="endless redirects"):
        ids_at(url)


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_environments_proxy(parquet_server, monkeypatch, scheme):
    url = f"http://127.0.0.1:{s3_server.free_ports(1)[0]}/a.parquet"  # Nothing listens there.
    monkeypatch.setenv("http_proxy", f"{scheme}me:p%40ss@127.0.0.1:{parquet_server.port}")
    with pytest.raises(StorageError, match="refused"):
        ids_at(url, attempts=1)
    monkeypatch.setenv("no_proxy", "localhost")
    assert ids_at(url) == list(range(5000))
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert {(path, headers["Proxy-Authorization"]) for _, path, headers in parquet_server.seen} == {(url, login)}


def round_trip(url, options):
    for mode, start in (("create", 0), ("append", 100)):
        with Writer(url, mode=mode, chunk_bytes=3000, storage_options=options) as writer:
            for i in range(start, start + 100):
                writer.write(record(i))
    assert epoch(Dataset(url, storage_options=options)) == list(range(200))
    with pytest.raises(DatasetNotFoundError):
        Dataset(f"{url}-absent", storage_options=options)


def test_fsspec():
    round_trip(f"memory://{secrets.token_hex(4)}/data", None)
    with pytest.raises(UsageError, match="fsspec cannot open nowhere://data"):
        Dataset("nowhere://data")


def test_google_cloud_storage_by_an_emulator():
    (port,) = s3_server.free_ports(1)
    script = """
        from gcp_storage_emulator.server import create_server
        create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
        print(flush=True)
    """
    with subprocess.Popen(python_command(script, port), stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            round_trip("gs://bucket/data", {"anonymous": True, "endpoint_override": f"http://127.0.0.1:{port}"})
        finally:
            server.kill()


def test_readers_of_one_object_in_memory_have_their_own_positions(tmp_path):
    store = Store(f"memory://{tmp_path.name}", None)
    store.write("object", content := bytes(range(200)))
    first, second = (store._once(lambda backend, at=at: backend.open_range("object", at, 10)) for at in (20, 100))
    assert (first.read(10), second.read(10)) == (content[20:30], content[100:110])
