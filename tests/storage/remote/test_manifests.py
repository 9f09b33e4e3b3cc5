"""`files=` with a manifest at a URL, or files at one, on servers of our own."""

import contextlib
import functools
import http.server

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_stores import Store

from pyloader import CorruptDataError, Dataset, Loader, UsageError

from conversion import file
from faulty_proxy import Server

NAMES = ["007", "a b", "c%20d", "e?f", "g#h", "{i}*", "%2e%2e"]
LOGIN = {"headers": {"Authorization": "Bearer words"}}


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.logins.add(self.headers["Authorization"])


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a server of the same files, and gives its URL and the logins that it is sent."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in NAMES:
        file(tmp_path, f"texts/{name}.txt", name)
    file(tmp_path, "lists/rows.csv", "name,n\n" + "".join(f"{name},1\n" for name in NAMES))
    pq.write_table(pa.table({"name": NAMES}), tmp_path / "lists/rows.parquet")

    def start():
        server = servers.enter_context(Server(functools.partial(Files, directory=tmp_path)).running())
        server.logins = set()
        return f"http://127.0.0.1:{server.server_port}", server.logins

    with contextlib.ExitStack() as servers:
        yield start


def texts(dataset):
    return [text for batch in Loader(dataset, 4, device="cpu") for text in batch["text"]]


def test_a_manifest_at_a_url_reads_the_files_beside_it(serve):
    url, logins = serve()
    dataset = Dataset(f"{url}/lists/rows.csv", files={"text": "../texts/{name}.txt"}, storage_options=LOGIN)
    assert texts(dataset) == NAMES and logins == {"Bearer words"}


def test_its_credentials_go_to_no_other_host(serve):
    (url, _), (other, logins) = serve(), serve()
    dataset = Dataset(f"{url}/lists/rows.csv", files={"text": f"{other}/texts/{{name}}.txt"}, storage_options=LOGIN)
    assert texts(dataset) == NAMES and logins == {None}


def test_its_values_stay_below_its_folder(serve, tmp_path):
    (url, _), (other, logins) = serve(), serve()
    local = tmp_path / "texts/007.txt"
    paths = ["../texts/007.txt", str(local), f"file://{local}", f"{other}/texts/007.txt", "gone.txt"]
    file(tmp_path, "lists/paths.csv", "path,n\n" + "".join(f"{path},1\n" for path in paths))
    dataset = Dataset(f"{url}/lists/paths.csv", files={"text": "{path}"})
    for row in range(4):
        with pytest.raises(CorruptDataError, match="leads out of"):
            dataset[row]
    with pytest.raises(CorruptDataError, match=rf"{url}/lists/gone\.txt is missing"):
        dataset[4]
    for template in (f"{tmp_path}/texts/{{name}}.txt", f"file://{tmp_path}/{{name}}.txt", "../../{name}.txt"):
        with pytest.raises(UsageError, match="download the manifest"):
            Dataset(f"{url}/lists/rows.csv", files={"text": template})
    assert not logins


def test_a_local_manifest_names_urls(serve, tmp_path):
    url, logins = serve()
    by_name = Dataset(
        tmp_path / "lists/rows.parquet", files={"text": f"{url}/texts/{{name}}.txt"}, storage_options=LOGIN
    )
    assert texts(by_name) == NAMES and logins == {"Bearer words"}
    paths = [f"{url}/texts/a%20b.txt?v=1.2", f"{url}/gone.txt", f"{tmp_path}/texts/007.txt"]
    loader = Loader(Dataset(pa.table({"at": paths}), files={"text": "{at}"}), 3, device="cpu", on_error="skip")
    assert next(iter(loader))["text"][::2] == ["a b", "007"] and loader.skipped == [1]


def test_an_error_names_the_url_of_a_text_file(serve, tmp_path):
    url, _ = serve()
    file(tmp_path, "lists/bad.csv", "a,b\n1,2\n3,4\n5,6,7\n")
    with pytest.raises(CorruptDataError, match=rf"^{url}/lists/bad\.csv, line 4"):
        Dataset(f"{url}/lists/bad.csv")


@pytest.mark.parametrize("kind", ["s3", "hub"])
def test_a_store_serves_manifests_and_folders(s3, tmp_path, monkeypatch, kind):
    pq.write_table(pa.table({"name": NAMES}), tmp_path / "rows.parquet")
    files = {f"texts/{name}.txt": name.encode() for name in NAMES}
    files["lists/rows.parquet"] = (tmp_path / "rows.parquet").read_bytes()
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    url, options = (s3.new_url(), s3.direct) if kind == "s3" else ("hf://datasets/owner/name", {"token": False})
    for name, content in files.items() if kind == "s3" else ():
        with s3.fs.open_output_stream(f"{url[5:]}/{name}") as stream:
            stream.write(content)
    with Store(files).running():
        for source in ("lists/rows.parquet", "*/*.parquet"):
            dataset = Dataset(f"{url}/{source}", files={"text": "../texts/{name}.txt"}, storage_options=options)
            assert texts(dataset) == NAMES
        assert texts(Dataset(url, files={"text": "texts/{key}.txt"}, storage_options=options)) == sorted(NAMES)
