import base64
import functools
import http.server
import secrets
import ssl
import subprocess

import pytest
import trustme

from pyloader import CorruptDataError, Dataset, DatasetNotFoundError, Loader, StorageError, UsageError, Writer
from scripts import s3_server

from faulty_proxy import Proxy, Server
from support import check_records, python_command, record


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("pyloader.remote.store._FIRST_DELAY", 0.001)


def epoch(dataset):
    return sorted(i for batch in Loader(dataset, 64, shuffle=True, device="cpu") for i in check_records(batch))


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.seen.add((self.path.partition("?")[2], self.headers["Authorization"]))


def web_server(records):
    server = Server(functools.partial(Files, directory=records._origin.name))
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
