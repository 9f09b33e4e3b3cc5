"""When the cached index or copy of a file at a URL is used again, and when it is not."""

import http.server
import io
import re
import tarfile

import pytest

from pyloader import CorruptDataError, Dataset

from faulty_proxy import Server

TIME = {"Last-Modified": "Sun, 09 Sep 2001 01:46:40 GMT"}
TAG = {"ETag": '"3b9aca00-8"'}  # Web servers make it of the time and the size.


def content(kind, label):
    if kind == "csv":
        return f"cls,dat\n{label},{label}\n".encode()
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name in ("a.cls", "a.dat"):
            info = tarfile.TarInfo(name)
            info.size = 1
            archive.addfile(info, io.BytesIO(str(label).encode()))
    return file.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    """The label is the `rev` in the query or the path, or else the server's."""

    def do_GET(self):
        server, name = self.server, re.search(r"/(d|latest)\.(csv|tar)(\?|$)", self.path)
        status, headers, body = 404, {}, b""
        if name and name[1] == "latest":
            status, headers = 302, {"Location": f"/rev={server.label}/d.{name[2]}"}
        elif name:
            chosen = re.search(r"rev=([^&/]+)", self.path)
            status, headers, body = 200, server.versions, content(name[2], chosen[1] if chosen else server.label)
            server.downloads += not self.headers["Range"]
        self.send_response_only(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with Server(Handler).running() as server:
        server.url, server.label, server.versions, server.downloads = f"http://127.0.0.1:{server.port}", 1, TAG, 0
        yield server


def label(url):
    (row,) = Dataset(url)
    assert int(row["dat"]) == row["cls"]
    return row["cls"]


@pytest.mark.parametrize("kind", ["csv", "tar"])
def test_a_query_chooses_the_content_and_a_signature_does_not(server, tmp_path, kind):
    for signature in ("X-Amz-Date=1&X-Amz-Signature=hush", "X-Amz-Date=2&X-Amz-Signature=other", "se=3&sig=more"):
        assert [label(f"{server.url}/d.{kind}?rev={rev}&key=hush&{signature}") for rev in (1, 2)] == [1, 2]
    assert server.downloads == 2
    assert not any(b"hush" in path.read_bytes() + bytes(path) for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["csv", "tar"])
def test_a_redirect_to_another_file(server, kind):
    for server.label in (1, 2):
        assert label(f"{server.url}/latest.{kind}") == server.label


@pytest.mark.parametrize("kind", ["csv", "tar"])
@pytest.mark.parametrize("versions", [{}, TIME, {"ETag": 'W/"1"'}])
def test_with_no_version_the_content_decides(server, kind, versions):
    server.versions = versions
    for server.label in (1, 1, 7):
        assert label(f"{server.url}/d.{kind}") == server.label
    assert server.downloads == 3


@pytest.mark.parametrize(("versions", "downloads"), [({}, 2), (TIME, 1)])
def test_large_data_goes_by_its_time_if_it_has_one(server, monkeypatch, versions, downloads):
    monkeypatch.setattr("pyloader.formats.indexables._ALWAYS_COMPARED", 100)
    server.versions = versions
    assert [label(f"{server.url}/d.tar") for _ in range(2)] == [1, 1] and server.downloads == downloads


def test_the_advice_for_a_flag_is_to_download(server):
    server.label = "cls"
    with pytest.raises(CorruptDataError, match=r"Download it, .* pyloader convert FILE OUTPUT"):
        Dataset(f"{server.url}/d.csv")
