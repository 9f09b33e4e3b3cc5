import itertools
import json
import traceback

import pytest

from pyloader import CorruptDataError, Dataset, DatasetNotFoundError, Loader, PyloaderError, StorageError, Writer
from pyloader.storage.remote.downloads import RemoteChunk
from scripts import s3_server

from support import check_records, ids_of, record, run_python


@pytest.fixture
def small(s3):
    """Its URL, and the entry of the second of its chunks."""
    url = s3.write(map(record, range(200)), chunk_bytes=4000)
    return url, Dataset(url, storage_options=s3.direct)._provider.manifest.chunks[1]


def cached(s3):
    return sorted(path.stat().st_size for path in s3.cache.iterdir() if path.name != ".pyloader-ledger")


def tries(s3, chunk, method="GET"):
    return sum(request[:2] == (method, chunk.name) for request in s3.proxy.requests)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("faults", [["cut", "flip"], [500, 503, 429, 502], ["drop", "stall"]], ids=str)
def test_faults_are_retried_and_leave_nothing(s3, small, faults, verify):
    url, chunk = small
    s3.proxy.spoil(chunk.name, faults)
    dataset = s3.open(url, {"timeout": 1}, verify=verify)
    assert [i for batch in Loader(dataset, 16, device="cpu") for i in check_records(batch)] == list(range(200))
    assert tries(s3, chunk) == len(faults) + 1
    assert cached(s3) == sorted(entry.bytes for entry in dataset._provider.manifest.chunks)


def test_the_manifest_is_retried_too(s3, small):
    s3.proxy.spoil("manifest.json", ["cut", "flip", 503])
    assert len(s3.open(small[0])) == 200


@pytest.mark.parametrize(("fault", "error"), [("flip", CorruptDataError), ("cut", StorageError), (503, StorageError)])
def test_a_lasting_fault_names_the_chunk(s3, small, fault, error):
    (url, chunk), taken = small, []
    s3.proxy.spoil(chunk.name, itertools.repeat(fault))
    loader = Loader(s3.open(url, {"attempts": 3}), 4, num_threads=4, device="cpu")
    with pytest.raises(error, match=f"{url}/{chunk.name}"):
        taken.extend(loader)
    assert 3 <= tries(s3, chunk) <= 6  # Once ahead of time, and once when it is needed.
    loader.close()
    assert not (s3.cache / f"{RemoteChunk(None, chunk, None).key}.chunk").exists()
    s3.proxy.spoil("", [])
    loader.load_state_dict(loader.state_dict())
    assert ids_of([*taken, *loader]) == list(range(200))


def test_the_rows_of_a_bad_chunk_can_be_skipped(s3, small):
    url, chunk = small
    s3.proxy.spoil(chunk.name, itertools.repeat("flip"))
    loader = Loader(s3.open(url, {"attempts": 2}), 100, on_error="skip", mask_key="real", device="cpu")
    assert sum(batch["real"].sum() for batch in loader) == 200 - chunk.rows == 200 - len(loader.skipped)
    assert tries(s3, chunk) <= 4


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(("status", "error"), [(403, StorageError), (404, CorruptDataError)])
def test_403_and_404_fail_at_once(s3, small, method, status, error):
    url, chunk = small
    s3.proxy.spoil(chunk.name, itertools.repeat(status), method)
    with pytest.raises(error, match=rf"{chunk.name}.*\({status}\)"):
        s3.open(url)[60]
    assert tries(s3, chunk, method) == 1


def test_no_dataset_and_no_server(s3):
    for url in (s3.new_url(), "s3://no-such-bucket/data"):
        with pytest.raises(DatasetNotFoundError, match=f"{url}/manifest.json"):
            s3.open(url)
    with pytest.raises(StorageError, match=r"manifest.json, after 8 attempts"):
        s3.open(s3.new_url(), s3_server.options_for(s3_server.free_ports(1)[0]))


def test_credentials_stay_out_of_everything(s3, small, capfd, caplog):
    (url, chunk), shown = small, []

    def fails(call):
        with pytest.raises(PyloaderError) as caught:
            call()
        error = caught.value
        shown.extend(traceback.format_exception(error))
        while error := error.__context__:
            shown.append(repr(error))

    wrong = "a-wrong-secret"
    fails(lambda: s3.open(url, {"secret_key": wrong}))
    fails(lambda: Writer(url, mode="append", storage_options={**s3.options, "secret_key": wrong}))
    fails(lambda: s3.open(url, {"secrets": wrong}))
    fails(lambda: s3.open(url.replace("://", f"://{s3_server.KEY}:{wrong}@") + "/absent"))
    fails(lambda: Dataset(f"http://user:{wrong}@127.0.0.1:{s3.port}/bucket/x?signature={wrong}"))
    for status in (400, 403, 500):
        s3.proxy.spoil(chunk.name, itertools.repeat(status))
        fails(lambda: list(Loader(s3.open(url), 50, device="cpu")))
    s3.proxy.spoil("claim", [400], "PUT")
    fails(lambda: Writer(url, mode="append", storage_options=s3.options))
    dataset = s3.open(url)
    with s3.fs.open_input_file(f"{url[5:]}/manifest.json") as file:
        shown += [file.read().decode(), repr(dataset), json.dumps(Loader(dataset, 1).state_dict())]
    text = "\n".join([*shown, *capfd.readouterr(), caplog.text, *map(str, s3.cache.iterdir())])
    leaks = [line for line in text.splitlines() if any(s in line for s in (wrong, s3_server.KEY, s3_server.SECRET))]
    assert "***" in text and not leaks


def test_leaving_a_loop_stops_the_retries(s3, small):
    url, chunk = small
    s3.proxy.spoil(chunk.name, itertools.repeat(503))
    script = """
        import json, pyloader
        dataset = pyloader.Dataset(sys.argv[1], storage_options={**json.loads(sys.argv[2]), "attempts": 10_000})
        for batch in pyloader.Loader(dataset, 4, device="cpu"):
            break
        next(left_open := iter(pyloader.Loader(dataset, 4, device="cpu")))
    """
    assert run_python(script, url, json.dumps(s3.options), timeout=60).stderr == ""


def test_workers_that_are_forked_during_a_download_can_download(s3, small):
    url, chunk = small
    s3.proxy.spoil(chunk.name, ["stall"])
    script = """
        import json, pyloader, time, torch
        options = {**json.loads(sys.argv[2]), "timeout": 1}
        other = pyloader.Dataset(sys.argv[1], storage_options=options, cache_dir=sys.argv[3])
        next(loop := iter(pyloader.Loader(pyloader.Dataset(sys.argv[1], storage_options=options), 4, device="cpu")))
        time.sleep(0.3)
        print(*torch.utils.data.DataLoader(other, 200, num_workers=1, collate_fn=len, timeout=20))
    """
    assert run_python(script, url, json.dumps(s3.options), s3.cache).stdout == "200\n"


@pytest.mark.parametrize("depth", [0, 2])
def test_interrupts_during_downloads_lose_nothing_and_leave_no_lock(s3, forty_chunks, depth):
    script = """
        import json, pyloader
        from interrupts import take_under_fire
        from support import ids_of
        url, options, cache, depth = json.loads(sys.argv[1])

        def make(folder):
            dataset = pyloader.Dataset(url, storage_options=options, cache_dir=f"{cache}/{folder}")
            return pyloader.Loader(dataset, 20, shuffle=True, device="cpu", depth=depth, after_break="continue")

        expected, interrupts, seed = ids_of(make("plain")), 0, 0
        while interrupts < 300:
            loader = make(seed := seed + 1)
            seen, count = take_under_fire(loader, lambda _: loader.epoch, 0.002, seed)
            assert ids_of(seen) == expected
            interrupts += count
    """
    arguments = json.dumps([forty_chunks, s3.options, str(s3.cache), depth])
    assert not run_python(script, arguments, timeout=100).stderr  # A leaked lock is waited for longer than that.
