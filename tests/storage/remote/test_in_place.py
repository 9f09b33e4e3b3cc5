"""Tars and Parquet where they lie in a store, with the requests and the bytes counted."""

import email.utils
import json
import pickle
import time

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from mock_stores import Store
from shards import plain, shards

import pyloader.formats.index
import pyloader.storage.remote.store
from pyloader import CorruptDataError, Dataset, DatasetNotFoundError, Loader, StorageError, UsageError
from pyloader.cli import main
from pyloader.transforms import CenterCrop

from support import chunk_files, ids_of

HUB = "hf://datasets/owner/name"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "HF_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


def upload(s3, folder):
    url = s3.new_url()
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        with s3.fs.open_output_stream(f"{url[5:]}/{path.relative_to(folder)}") as file:
            file.write(path.read_bytes())
    return url


def tar_bytes(s3):
    return sum(size for method, name, size in s3.proxy.requests if method == "GET" and name.endswith(".tar"))


@pytest.mark.parametrize("indexed", ["not", "before the upload", "at the URL"])
def test_tars_resume_from_four_ranks_to_three(s3, tmp_path, indexed, monkeypatch):
    source = shards(tmp_path / "shards", 120, 9)
    if indexed == "before the upload":
        assert main(["index", str(source)]) == 0
    url, size = upload(s3, source), sum(path.stat().st_size for path in source.glob("*.tar"))
    if indexed == "at the URL":
        assert main(["index", url, "--storage-options", json.dumps(s3.direct)]) == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))

    def keys(world_size, steps, state=None):
        found = []
        for rank in range(world_size):  # With a saved index, each has a small cache of its own.
            cache = {} if indexed == "not" else {"cache_dir": tmp_path / f"cache-{rank}", "cache_bytes": size // 3}
            dataset = s3.open(f"{url}/{{000..119}}.tar", **cache)
            loader = Loader(
                dataset, 4, shuffle=True, lanes=8, transforms={"png": CenterCrop(4)}, rank=rank, world_size=world_size
            )
            state and loader.load_state_dict(state)
            found += [key for _, batch in zip(range(steps), loader, strict=False) for key in batch["__key__"]]
        return found, loader.state_dict()

    everything = [f"{n:04}" for n in range(1080)]
    assert sorted(keys(4, 1000)[0]) == everything
    print(f"downloaded {tar_bytes(s3) / size:.3f} times the tars")
    assert size <= tar_bytes(s3) <= 1.2 * size
    first, state = keys(4, 25)
    assert sorted(first + keys(3, 1000, state)[0]) == everything
    Loader(source, 4, shuffle=True, lanes=8).load_state_dict(state)


def test_tars_at_a_url_give_the_local_samples(s3, tmp_path):
    url = upload(s3, source := shards(tmp_path / "shards"))
    for place in (url, f"{url}/*.tar", [f"{url}/{n:03}.tar" for n in range(3)]):
        assert plain(pickle.loads(pickle.dumps(s3.open(place)))) == plain(Dataset(source))
    s3.proxy.requests.clear()
    dataset = s3.open(url, cache_dir=tmp_path / "empty")
    assert dataset.column("cls").tolist() == list(range(10)) * 3 and tar_bytes(s3) == 0
    s3.proxy.spoil("001.tar", ["flip", "cut"])
    assert plain(dataset.select([12])) == plain(Dataset(source).select([12]))

    with s3.fs.open_output_stream(f"{url[5:]}/000.tar") as file:
        file.write((shards(source, label=lambda n: 7) / "000.tar").read_bytes())
    with pytest.raises(CorruptDataError, match=r"000.tar has changed since it was indexed"):
        dataset[0]
    assert s3.open(url)[0]["cls"] == 7


def test_partitions_and_splits_at_a_url(s3, tmp_path):
    table = pa.table({"id": range(8), "day": [1, 2] * 4})
    pyarrow.dataset.write_dataset(
        table, tmp_path / "up/train", format="parquet", partitioning=["day"], partitioning_flavor="hive"
    )
    with pyloader.Writer(tmp_path / "own/test") as writer:
        writer.write({"id": 5})
    url, expected = upload(s3, tmp_path / "up"), table.sort_by("day").to_pylist()
    assert (
        list(s3.open(f"{url}/train", partitioning="hive"))
        == list(s3.open(url, split="train", partitioning="hive"))
        == expected
    )
    assert s3.open(f"{url}/**/*.parquet").column("id").tolist() == [row["id"] for row in expected]
    assert list(s3.open(upload(s3, tmp_path / "own"), split="test")) == [{"id": 5}]


def parquet(ids, **options):
    table = pa.table(
        {"id": ids, "x": pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(len(ids) * 128), 128)}
    )
    pq.write_table(table, sink := pa.BufferOutputStream(), use_dictionary=False, **options)
    return sink.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def sixteen_megabytes():
    return parquet(range(16_000), row_group_size=200)


def places_in(store):
    google = {"anonymous": True, "endpoint_override": store.url}
    return {"hub": (HUB, {"endpoint": store.url}), "web": (store.url, {}), "google": ("gs://bucket", google)}


@pytest.mark.parametrize("kind", ["hub", "web", "google"])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_of_parquet_downloads_it_once(sixteen_megabytes, kind, workers):
    with Store({"data/a.parquet": sixteen_megabytes}).running() as store:
        root, options = places_in(store)[kind]
        dataset = Dataset(f"{root}/data/a.parquet", storage_options=options)
        loader = Loader(dataset, 500, shuffle=True, num_workers=workers, device="cpu")
        assert sorted(ids_of(loader)) == list(range(16_000))
        requests, clients = len(store.seen), {client for _, client, _, _ in store.seen}
        print(f"{requests} requests, {store.count('api')} API calls, {store.sent / len(sixteen_megabytes):.3f} times")
        assert store.sent <= 1.02 * len(sixteen_megabytes) and requests <= 170 and len(clients) <= 30
        assert store.count("api") <= 1 and store.count("resolve") <= 1 + workers
        assert all(asked and not asked.endswith("-") for kind, _, asked, _ in store.seen if kind == "file")
        assert len(ids_of(loader)) == 16_000 and len(store.seen) == requests


def test_a_damaged_copy_in_the_cache_is_fetched_again(tmp_path):
    with Store({"a.parquet": parquet(range(50))}).running() as store:
        assert Dataset(f"{store.url}/a.parquet", cache_dir=tmp_path / "cache")[7]["id"] == 7
        (copy,) = (tmp_path / "cache").glob("*.chunk")
        copy.write_bytes(bytes(copy.stat().st_size))
        assert Dataset(f"{store.url}/a.parquet", cache_dir=tmp_path / "cache")[7]["id"] == 7


def test_the_hubs_splits_and_commits(tmp_path, monkeypatch):
    names = ["data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001", "other/x y"]
    files = {f"{name}.parquet": parquet([number]) for number, name in enumerate(names)} | {"README.md": b""}
    with Store(files).running() as store:
        monkeypatch.setenv("HF_ENDPOINT", store.url)
        monkeypatch.setenv("HF_TOKEN", token := "hf_secret")
        store.token = token
        dataset = Dataset(HUB, split="train")
        store.commits.append({**files, f"{names[0]}.parquet": parquet([9])})
        store.signature += 1
        assert ids_of(Loader(dataset, 2)) == [0, 1] == ids_of(Loader(pickle.loads(pickle.dumps(dataset)), 2))
        assert store.count("api") == 2 and Dataset(HUB, split="train")[0]["id"] == 9
        assert Dataset(f"{HUB}@0/data", split="train")[0]["id"] == 0 and Dataset(f"{HUB}/other")[0]["id"] == 3
        with pytest.raises(UsageError, match=r"several splits.*test, train"):
            Dataset(HUB)
        with pytest.raises(DatasetNotFoundError, match="no split 'dev'"):
            Dataset(HUB, split="dev")

        splits = [{"split": "train", "path": ["other/*", "data/test-*"]}]
        store.card = {
            "configs": [{"config_name": "a", "data_files": "data/*"}, {"config_name": "b", "data_files": splits}]
        }
        with pytest.raises(UsageError, match=r"several configurations.*a, b"):
            Dataset(HUB, split="train")
        store.card["configs"][1]["default"] = True
        assert Dataset(HUB, split="train").column("id").tolist() == [3, 2]
        with pytest.raises(StorageError, match="401"):
            Dataset(HUB, storage_options={"token": False})
        store.api_limit = 0
        with pytest.raises(StorageError, match="wait for 100000 seconds"):
            Dataset(HUB)


def test_a_card_that_names_no_file_of_the_repository():
    with Store({"own/manifest.json": b"{}"}).running() as store:
        store.card = {"configs": [{"config_name": "default", "data_files": "data/*"}]}
        with pytest.raises(DatasetNotFoundError, match="no dataset at"):
            Dataset(HUB, storage_options={"endpoint": store.url})


def test_the_token_of_a_login_is_sent_unless_that_is_forbidden(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hf_secret\n")
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    with Store({"a.parquet": parquet([1])}).running() as store:
        store.token = "hf_secret"
        assert Dataset(HUB, storage_options={"endpoint": store.url})[0]["id"] == 1
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        with pytest.raises(StorageError, match="401"):
            Dataset(HUB, storage_options={"endpoint": store.url})


def test_a_format_that_is_only_read_locally_says_so():
    with Store({"a.npy": b""}).running() as store, pytest.raises(UsageError, match=r"a\.npy.*not read at a URL"):
        Dataset([f"{store.url}/a.npy"])


@pytest.mark.slow
def test_thousands_of_files_open_side_by_side():
    with Store({f"train/{n}.parquet": parquet([n]) for n in range(2100)}).running() as store:
        busy, most, handle = set(), [0], store.RequestHandlerClass.do_GET

        class Counting(store.RequestHandlerClass):
            def do_GET(self):
                busy.add(self), most.append(len(busy)), handle(self), busy.remove(self)

        store.RequestHandlerClass, store.latency = Counting, 0.02
        dataset = Dataset(HUB, split="train", storage_options={"endpoint": store.url})
        assert len(dataset) == 2100 and dataset[2099]["id"] == 2099 and max(most) >= 8
        assert store.count("api") == 4 and store.count("resolve") == 2100 and store.count("file") <= 2 * 2100 + 5


def test_tars_on_the_hub(tmp_path):
    source = shards(tmp_path / "shards")
    with Store({f"train-{path.name}": path.read_bytes() for path in source.iterdir()}).running() as store:
        assert plain(Dataset(HUB, split="train", storage_options={"endpoint": store.url})) == plain(Dataset(source))


@pytest.mark.parametrize("header", ["seconds", "date", "RateLimit"])
def test_a_server_that_asks_to_wait_is_waited_for(monkeypatch, header):
    waits = []
    monkeypatch.setattr(pyloader.storage.remote.store, "pause", lambda seconds, _, more=0: waits.append(more))
    asked = {"seconds": "20", "date": email.utils.formatdate(time.time() + 22, usegmt=True)}
    with Store({"a.parquet": parquet([1])}).running() as store:
        store.refusals = [{"Retry_After": asked[header]} if header in asked else {"RateLimit": '"api";r=0;t=20'}]
        assert len(Dataset(f"{store.url}/a.parquet")) == 1 and len(waits) == 1 and 15 < waits[0] <= 22


def test_a_wait_lasts_as_long_as_was_asked():
    with Store({"a.parquet": parquet([1])}).running() as store:
        store.refusals, start = [{"Retry_After": 1}], time.monotonic()
        assert len(Dataset(f"{store.url}/a.parquet")) == 1 and time.monotonic() - start >= 1


@pytest.mark.timeout(60)
def test_a_download_from_google_leaves_the_gil_alone(records):
    """The server is a thread of this process, so it cannot answer a client that holds the GIL."""
    folder = chunk_files(records._provider.name)[0].parent
    with Store({f"data/{path.name}": path.read_bytes() for path in folder.glob("[cm]*")}).running() as store:
        dataset = Dataset("gs://bucket/data", storage_options=places_in(store)["google"][1])
        assert ids_of(Loader(dataset, 64, device="cpu")) == dataset.column("id").tolist() == list(range(1003))


def test_a_bucket_in_another_region_is_followed(s3, forty_chunks):
    regions = []

    class Regional(s3.proxy.RequestHandlerClass):
        def do_GET(self):
            regions.append(region := (self.headers["Authorization"] or "//").split("/")[2])
            if region == "eu-west-1":
                return self.forward()
            self.send_response_only(301)
            self.send_header("x-amz-bucket-region", "eu-west-1"), self.send_header("Content-Length", 0)
            return self.end_headers()

        do_HEAD = do_GET

    s3.proxy.RequestHandlerClass = Regional
    assert s3.open(forty_chunks, {"region": "us-east-2"})[3999]["id"] == 3999
    assert regions[:3] == ["us-east-2", "", "eu-west-1"] and set(regions[3:]) == {"eu-west-1"}
