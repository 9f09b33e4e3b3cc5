"""Servers that do what HTTP allows and is seldom seen, and the settings that other clients obey."""

import gzip
import http.server
import urllib.parse

import fsspec.implementations.memory
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_stores import Store
from shards import plain, shards

from pyloader import Dataset, Loader, StorageError, UsageError
from pyloader.storage.cache import DiskCache
from pyloader.storage.manifest import read_manifest
from pyloader.storage.ranges import open_remote
from pyloader.storage.remote.store import Store as Client

from faulty_proxy import Server
from support import ids_of, record, write

HUB = "hf://datasets/owner/name"
IDS = list(range(2000))


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("pyloader.storage.remote.store._FIRST_DELAY", 0.001)


def parquet(ids):
    pq.write_table(pa.table({"id": ids}), sink := pa.BufferOutputStream(), row_group_size=200)
    return sink.getvalue().to_pybytes()


def ids_at(url, **options):
    return ids_of(Loader(Dataset(url, **options), 500, device="cpu"))


class Odd(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` in the way that `server.way` names."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.targets.add(self.path)
        way, status, headers = self.server.way, 200, {}
        content = self.server.files.get(urllib.parse.unquote(self.path.partition("?")[0].rpartition("/")[2]))
        if content is None:
            return self.send_error(404)
        if way == "stored as gzip":
            content = gzip.compress(content, mtime=0)
        asked = self.headers["Range"] or (way == "short, unasked too" and f"bytes=0-{len(content)}")
        if asked and way != "gzip, with no ranges":
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            if first >= len(content):
                return self.send_error(416)
            first -= way == "another range" and first > 0
            part = content[first : last + 1][: 700 if way.startswith("short") else None]
            part = b"" if way == "empty ranges" and first > 0 else part
            headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
            status, content = 206, part
        if "gzip" in way and (way != "gzip, but for ranges" or status == 200):
            headers["Content-Encoding"] = "gzip"
            content = content if way == "stored as gzip" else gzip.compress(content)
        self.send_response_only(status)
        for header in {**headers, "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with Server(Odd).running() as server:
        server.way, server.files, server.targets = "plain", {"a.parquet": parquet(IDS)}, set()
        server.url = f"http://127.0.0.1:{server.port}"
        yield server


@pytest.mark.parametrize(
    "way",
    [
        "short",
        "short, unasked too",
        "stored as gzip",
        "gzip, each answer",
        "gzip, but for ranges",
        "gzip, with no ranges",
    ],
)
def test_short_and_compressed_answers(server, tmp_path, way):
    write(tmp_path / "own", map(record, range(100)), chunk_bytes=3000)
    tars = shards(tmp_path / "tars", 1)
    server.files |= {path.name: path.read_bytes() for path in [*(tmp_path / "own").iterdir(), *tars.iterdir()]}
    server.way = way
    assert ids_at(f"{server.url}/a.parquet") == IDS
    assert ids_at(server.url) == Dataset(server.url).column("id").tolist() == list(range(100))
    assert plain(Dataset(f"{server.url}/000.tar")) == plain(Dataset(tars))
    entry = read_manifest(tmp_path / "own").chunks[0]
    chunk = open_remote(Client(server.url, None), DiskCache(tmp_path / "ranges", 1 << 20), entry, bool)
    assert chunk.read(0, chunk.size, True, bool) == server.files[entry.name][: entry.index]


def test_empty_ranges_are_not_asked_for_again_for_ever(server):
    server.way = "empty ranges"
    server.files["a.parquet"] = parquet(list(range(100_000)))
    with pytest.raises(StorageError, match="cut short"):
        ids_at(f"{server.url}/a.parquet", storage_options={"attempts": 2})


def test_a_fragment_is_no_part_of_a_files_url(server):
    server.files["a.txt"] = b"hello"
    rows = pa.table({"url": [f"{server.url}/a.txt#top"]})
    assert Dataset(rows, files={"text": "{url}"}, types={"text": str})[0]["text"] == "hello"


def test_ranges_that_cannot_be_had_are_refused(server, monkeypatch):
    server.way = "another range"
    with pytest.raises(UsageError, match="must be read in ranges"):
        ids_at(f"{server.url}/a.parquet")
    server.way = "stored as gzip"
    monkeypatch.setattr("pyloader.storage.remote.http._MOST_SKIPPED_BYTES", 1000)
    with pytest.raises(UsageError, match=r"a\.parquet.*without a Content-Encoding"):
        ids_at(f"{server.url}/a.parquet")


@pytest.mark.parametrize("target", ["/b(1)!$'/a.parquet?s=(1)!$", "/x%2fy/a.parquet?s=a%2fb%3D&t=%7e+[1]/?"])
def test_a_signed_url_is_sent_as_it_is(server, target):
    assert ids_at(server.url + target) == IDS and server.targets == {target}


def test_what_a_url_cannot_hold_is_quoted(server):
    server.files["100% é#.parquet"] = parquet([1])
    assert ids_at(f"{server.url}/100% é#.parquet") == [1]
    assert server.targets == {"/100%25%20%C3%A9%23.parquet"}


def test_the_hub_is_asked_once_for_each_file_and_with_no_range():
    with Store({f"{n}.parquet": parquet(IDS[n * 500 :][:500]) for n in range(4)}).running() as store:
        assert ids_at(HUB) == IDS
        assert [asked for kind, _, asked, _ in store.seen if kind == "resolve"] == [None] * 5  # And the manifest.


def test_each_page_of_a_listing_is_retried_by_itself():
    with Store({"a.parquet": parquet([1])} | {f".hidden/{n}": b"" for n in range(4500)}).running() as store:
        asked = []

        class Limited(store.RequestHandlerClass):
            def do_GET(self):
                if "/tree/" in self.path:
                    asked.append(self.path)
                    if asked.count(self.path) == 1:
                        return self.answer("refused", 429)
                return super().do_GET()

        store.RequestHandlerClass = Limited
        assert ids_at(f"{HUB}/**/*.parquet", storage_options={"attempts": 2}) == [1]
        assert len(asked) == 10 and asked[::2] == asked[1::2]


def test_the_hubs_variables_are_obeyed():
    with Store({"a.parquet": parquet([1])}).running() as store, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_secret")
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        assert ids_at(HUB) == [1]  # The mock refuses a token that it does not expect.
        store.token = "hf_given"
        assert ids_at(HUB, storage_options={"token": "hf_given"}) == [1]
        store.seen.clear()
        patch.setenv("HF_HUB_OFFLINE", "true")
        with pytest.raises(StorageError, match="HF_HUB_OFFLINE is set"):
            Dataset(HUB)
        assert not store.seen


@pytest.mark.parametrize(("profile", "region"), [("", "eu-west-1"), ("work", "ap-south-1")])
def test_the_region_of_an_aws_profile(s3, forty_chunks, tmp_path, monkeypatch, profile, region):
    (tmp_path / "config").write_text(
        "[default]\nregion = eu-west-1\ns3 =\n  region = no\n[profile work]\nregion=ap-south-1"
    )
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", profile)
    regions = set()

    class Noting(s3.proxy.RequestHandlerClass):
        def do_GET(self):
            regions.add(self.headers["Authorization"].split("/")[2])
            self.forward()

    s3.proxy.RequestHandlerClass = Noting
    options = {name: value for name, value in s3.options.items() if name != "region"}
    assert len(Dataset(forty_chunks, storage_options=options)) == 4000 and regions == {region}


@pytest.mark.parametrize("folder", ["status=200", "status=404", "ACCESS_DENIED"])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_key_is_not_taken_for_a_status(s3, folder, method):
    url = f"{s3.new_url()}/{folder}/a.parquet"
    with s3.fs.open_output_stream(url.removeprefix("s3://")) as file:
        file.write(parquet([1]))
    s3.proxy.spoil("a.parquet", [503], method)
    assert s3.open(url)[0]["id"] == 1


def test_a_folder_that_fsspec_cannot_list_is_not_left_out(tmp_path):
    class Failing(fsspec.implementations.memory.MemoryFileSystem):
        find = fsspec.AbstractFileSystem.find

        def ls(self, path, *arguments, **options):
            if path.endswith("day=2"):
                raise ConnectionError("no answer")
            return super().ls(path, *arguments, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("failing://", "memory://"))

    fsspec.register_implementation("failing", Failing, clobber=True)
    for day in (1, 2):
        Failing().pipe_file(f"/{tmp_path.name}/day={day}/a.parquet", parquet([day]))
    with pytest.raises(StorageError, match="no answer"):
        Dataset(f"failing://{tmp_path.name}/**/*.parquet")
