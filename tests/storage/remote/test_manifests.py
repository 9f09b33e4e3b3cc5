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


def test_values_choose_no_host_for_credentials(serve):
    (url, logins), (other, other_logins) = serve(), serve()
    table = pa.table({"a": [f"{url}/texts/007.txt"] * 2, "b": [f"{other}/texts/007.txt", None], "n": ["007"] * 2})
    both = pa.table({"a": [f"{url}/texts/007.txt", f"{other}/texts/007.txt"]})
    cases = [(both, {"text": "{a}"}), (table, {"text": "{a}", "b": "{b}"})]
    for rows, files in [*cases, (table, {"text": f"{url}/texts/{{n}}.txt", "b": "{b}"})]:
        with pytest.raises(UsageError, match="several hosts"):
            Dataset(rows, files=files, storage_options=LOGIN)
    assert texts(Dataset(table, files={"text": "{a}"}, storage_options=LOGIN)) == ["007"] * 2
    assert logins == {"Bearer words"} and not other_logins
    assert texts(Dataset(both, files={"text": "{a}"}, storage_options={"timeout": 5})) == ["007"] * 2


def test_a_signature_or_password_is_no_part_of_a_key():
    def opened(spelling):
        return Dataset(pa.table({"at": [spelling.format(n) for n in range(50)]}), files={"text": "{at}"})

    plain, signed = opened("http://127.0.0.1/a@{}.txt"), opened("http://me:word@127.0.0.1/a@{}.txt?sig=a/b@c.d")
    assert signed.column("__key__").tolist() == plain.column("at").tolist() and signed.schema == plain.schema
    keys = [one.split([0.5, 0.5])[0].column("__key__").tolist() for one in (plain, signed)]
    assert keys[0] == keys[1]


def test_its_values_may_be_whole_urls_in_its_folder(serve, tmp_path):
    url, logins = serve()
    paths = [f"{url}/texts/a%20b.txt", f"{url}/texts/007.txt?v=1", f"{url}/texts/%2e%2e/x.txt", f"{url}/texts2/x.txt"]
    file(tmp_path, "texts/paths.csv", "path,n\n" + "".join(f"{path},1\n" for path in paths))
    dataset = Dataset(f"{url}/texts/paths.csv", files={"text": "{path}"}, storage_options=LOGIN)
    assert texts(dataset.select([0, 1])) == ["a b", "007"] and logins == {"Bearer words"}
    for row in (2, 3):
        with pytest.raises(CorruptDataError, match="leads out of"):
            dataset[row]


@pytest.mark.parametrize("name", ["bad.txt", "bad.jpg", "bad.cls"])
def test_an_error_names_a_file_without_its_credentials(serve, tmp_path, name):
    url, _ = serve()
    (tmp_path / name).write_bytes(b"\xff")
    manifest = file(tmp_path, "paths.csv", f"path,n\n{url.replace('//', '//me:secret@')}/{name}?sig=secret,1\n")
    for source in (manifest, f"{url}/paths.csv"):
        with pytest.raises(CorruptDataError, match=f" {url}/{name}") as raised:
            Dataset(source, files={"text": "{path}"})[0]
        assert "secret" not in str(raised.value)


def test_an_error_names_the_url_of_a_text_file(serve, tmp_path):
    url, _ = serve()
    file(tmp_path, "lists/bad.csv", "a,b\n1,2\n3,4\n5,6,7\n")
    with pytest.raises(CorruptDataError, match=rf"^{url}/lists/bad\.csv, line 4"):
        Dataset(f"{url}/lists/bad.csv")


@pytest.mark.parametrize("kind", ["s3", "hub"])
def test_a_store_serves_manifests_and_folders(s3, tmp_path, monkeypatch, kind):
    pq.write_table(pa.table({"name": NAMES}), tmp_path / "rows.parquet")
    files = {f"texts/{name}.txt": name.encode() for name in NAMES}
    files["data/train-00000-of-00001.parquet"] = files["lists/rows.parquet"] = (tmp_path / "rows.parquet").read_bytes()
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    url, options = (s3.new_url(), s3.direct) if kind == "s3" else ("hf://datasets/owner/name", {"token": False})
    for name, content in files.items() if kind == "s3" else ():
        with s3.fs.open_output_stream(f"{url[5:]}/{name}") as stream:
            stream.write(content)
    with Store(files).running():
        for source in ("lists/rows.parquet", "l*/*.parquet"):
            dataset = Dataset(f"{url}/{source}", files={"text": "../texts/{name}.txt"}, storage_options=options)
            assert texts(dataset) == NAMES
        for template in ("texts/{name}.txt", "../texts/{name}.txt") * (kind == "hub"):  # From the root, or from data.
            assert texts(Dataset(url, files={"text": template}, storage_options=options)) == NAMES
        assert texts(Dataset(url, files={"text": "texts/{key}.txt"}, storage_options=options)) == sorted(NAMES)
