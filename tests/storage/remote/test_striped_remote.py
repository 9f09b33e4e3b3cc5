"""Loops over data at a URL that does not fit in memory, and so is fetched in ranges."""

import collections
import itertools
import os
import threading
import time

import numpy as np
import pytest
from mock_stores import Store as WebServer
from ranged_data import (
    LOOPS,
    ROW_BYTES,
    ROWS,
    SMALL,
    STRIPED,
    assert_same_batches,
    batches,
    ids_kept,
    loading_threads,
    skipping,
    written,
)
from shards import picture, shards

from pyloader import CorruptDataError, Dataset, Loader, StorageError
from pyloader.cli import main
from pyloader.transforms import CenterCrop

from faulty_proxy import Proxy

SKIPPING = {"on_error": "skip", "max_errors": ROWS, "mask_key": "real"}
TARS = "{000..003}.tar"
CROPPED = {"transforms": {"png": CenterCrop(4)}}


class Site:
    """A folder on a web server, behind a proxy. Each dataset that it opens has an empty cache."""

    def __init__(self, server, proxy, scratch):
        self.files, self.proxy = server.commits[0], proxy
        self._caches = (scratch / f"cache-{n}" for n in itertools.count())

    def serve(self, folder):
        self.files.update({path.name: path.read_bytes() for path in folder.iterdir()})
        self.names = sorted(name for name in self.files if name.endswith((".arrow", ".tar")))
        self.size = sum(len(self.files[name]) for name in self.names)
        return self

    def open(self, pattern="", storage=(), **options):
        url, storage = f"http://127.0.0.1:{self.proxy.port}/{pattern}", {"attempts": 3, **dict(storage)}
        dataset = Dataset(url, cache_dir=next(self._caches), storage_options=storage, **SMALL | options)
        self.proxy.requests.clear()
        return dataset

    def fetched(self):
        """As a share of the data."""
        return sum(size for _, name, size in self.proxy.requests if name in self.names) / self.size

    def flip(self, name, place):
        (content := bytearray(self.files[name]))[place] ^= 1
        self.files[name] = bytes(content)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    return {kind: written(root / str(kind), compression=kind) for kind in (None, "zstd")}


@pytest.fixture(scope="module")
def expected(folders):
    return batches(Dataset(folders[None]))


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("pyloader.storage.remote.store._FIRST_DELAY", 0.001)
    monkeypatch.setattr("pyloader.datasets.loop_setup._AHEAD_BYTES", 1_000_000)
    with WebServer({}).running() as server, Proxy(server.port).running() as proxy:
        yield Site(server, proxy, tmp_path)


@pytest.fixture
def site(empty, folders):
    return empty.serve(folders[None])


@pytest.mark.parametrize("loop", LOOPS)
def test_batches_are_those_of_the_local_data(site, folders, loop):
    assert_same_batches(batches(site.open(), loop), batches(Dataset(folders[None]), loop))
    assert site.fetched() < 2.5 and any(size < 100_000 for _, size in site.proxy.downloads())


@pytest.mark.parametrize("kind", [None, "zstd"])
def test_an_epoch_fetches_the_data_once_and_the_next_nothing(empty, folders, expected, kind):
    dataset = empty.serve(folders[kind]).open()
    assert_same_batches(batches(dataset), expected)
    assert 0.99 < (first := empty.fetched()) < 1.4
    assert_same_batches(batches(dataset), expected)
    assert empty.fetched() == first


def test_only_the_columns_that_are_read_are_fetched(site, expected):
    narrow = [{"id": batch["id"], "tokens": batch["tokens"]} for batch in expected]
    assert_same_batches(batches(site.open(), columns=["id", "tokens"]), narrow)
    assert site.fetched() < 0.35
    assert_same_batches(batches(site.open(columns=["id", "tokens"])), narrow)
    assert site.fetched() < 0.35


def test_each_rank_fetches_its_share(site):
    steps = []
    for rank in range(4):
        steps += batches(site.open(), rank=rank, world_size=4, mask_key="real")
        assert 0.2 < site.fetched() < 0.35
    assert ids_kept(steps) == list(range(ROWS))


def test_a_resumed_loop_does_not_fetch_what_it_has_finished(site, folders, expected):
    before = Loader(Dataset(folders[None]), 100, device="cpu", **STRIPED)
    list(itertools.islice(before, 48))
    loader = Loader(site.open(), 100, device="cpu", **STRIPED)
    loader.load_state_dict(before.state_dict())
    assert_same_batches(list(loader), expected[48:])
    assert site.fetched() < 0.45


@pytest.mark.parametrize("fault", ["cut", "flip", "drop", 503])
def test_passing_faults_change_nothing(site, expected, fault):
    dataset, numbers = site.open(storage={"attempts": 12}), itertools.count()
    site.proxy.fault = lambda method, name: fault if method == "GET" and next(numbers) % 4 == 0 else None
    assert_same_batches(batches(dataset), expected)
    assert next(numbers) > 30


@pytest.mark.parametrize("options", [STRIPED, {"depth": 0}, {"num_workers": 2}])
def test_lasting_damage_is_raised_or_costs_only_its_rows(site, options):
    site.flip(name := site.names[1], 500_000)
    with pytest.raises(CorruptDataError, match=name):
        batches(site.open(), "stored", **options)
    kept = ids_kept(skipping(site.open(), name, **options))
    lost = sorted(set(range(ROWS)) - set(kept))
    assert len(kept) + len(lost) == ROWS and 0 < lost[-1] - lost[0] <= 2**14 // ROW_BYTES + 1


@pytest.mark.parametrize("harm", ["flipped", "missing"])
def test_the_next_loop_tries_again(site, harm):
    dataset, name = site.open(), site.names[1]
    sound = site.files[name]
    batches(dataset, columns=["id"])  # It is open from now on.
    site.flip(name, 500_000) if harm == "flipped" else site.files.pop(name)
    assert len(ids_kept(skipping(dataset, name, **STRIPED))) < ROWS
    site.files[name] = sound
    assert ids_kept(batches(dataset, **SKIPPING)) == list(range(ROWS))


@pytest.mark.parametrize("is_open", [False, True])
def test_a_store_that_cannot_be_reached_raises_soon(site, is_open, monkeypatch):
    monkeypatch.setattr("pyloader.datasets.loop_setup._AHEAD_BYTES", 10**9)
    dataset = site.open(storage={"attempts": 1})
    if is_open:
        batches(dataset, columns=["meta"])
    site.proxy.requests.clear()
    site.proxy.fault = lambda method, name: time.sleep(0.2) or 503
    with pytest.raises(StorageError, match=r"chunk-\S+\.arrow"):
        batches(dataset, lanes=64, columns=["id"], **SKIPPING)
    # All blocks of a chunk share a page of ids, and do not try it one after another.
    assert max(collections.Counter(name for name, _ in site.proxy.downloads()).values()) <= 6


def test_an_outage_that_only_the_reading_ahead_meets_is_harmless(site, monkeypatch):
    monkeypatch.setattr("pyloader.datasets.loop_setup._AHEAD_BYTES", 10**9)
    dataset, last = site.open(), site.names[-2]
    site.proxy.fault = lambda method, name: 503 if name == last else None
    loop = iter(Loader(dataset, 100, device="cpu", depth=2, mask_key="real"))
    steps = [next(loop)]
    while sum(name == last for name, _ in site.proxy.downloads()) < 3:
        time.sleep(0.01)
    site.proxy.fault = lambda method, name: None
    assert ids_kept([*steps, *loop]) == list(range(ROWS))


@pytest.mark.parametrize("options", [{}, {"transforms": {"id": abs}}])
def test_a_loop_ends_while_its_requests_are_stalled(site, expected, options):
    dataset, before = site.open(storage={"timeout": 0.5, "attempts": 1000}), loading_threads()
    loader = Loader(dataset, 100, device="cpu", after_break="continue", **STRIPED, **options)
    loop, stalled = iter(loader), threading.Event()
    steps = [next(loop)]
    site.proxy.fault = lambda method, name: stalled.set() or "stall"
    while not stalled.wait(0.02):
        steps.append(next(loop))
    loop.close()
    assert loading_threads() == before
    site.proxy.fault = lambda method, name: None
    assert_same_batches([*steps, *loader], expected)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    def members(n):
        noise = np.random.default_rng(n).bytes(6000)
        yield from {"png": picture(n), "bin": noise, "txt": noise[: n % 3 * 1500].hex().encode()}.items()
        yield "cls", b"%d" % (n % 10)

    return shards(tmp_path_factory.mktemp("tars"), 4, 100, members=members)


@pytest.fixture
def tar_site(empty, tars):
    """It has been indexed. The copies that this made lie in a cache that no other dataset uses."""
    empty.serve(tars).open(TARS)
    return empty


@pytest.mark.parametrize("loop", ["striped", "stored", "nothing ahead", "workers"])
def test_tars_give_the_batches_of_the_local_ones(tar_site, tars, loop):
    assert_same_batches(batches(tar_site.open(TARS), loop, **CROPPED), batches(Dataset(tars), loop, **CROPPED))
    assert 0.2 < tar_site.fetched() < 1.1


def test_tars_are_fetched_in_shares_and_not_for_what_the_index_holds(tar_site):
    batches(tar_site.open(TARS), rank=1, world_size=4, **CROPPED)
    assert 0.2 < tar_site.fetched() < 0.3 and len(tar_site.proxy.requests) < 20
    assert len(batches(tar_site.open(TARS), columns=["cls"])) == 4 and tar_site.fetched() == 0


def test_a_damaged_member_costs_only_its_row(tar_site):
    sound = tar_site.files["001.tar"]
    tar_site.flip("001.tar", sound.index(np.random.default_rng(150).bytes(6000)) + 3000)
    dataset = tar_site.open(TARS)
    with pytest.raises(CorruptDataError, match=r"001\.tar"):
        batches(dataset, **CROPPED)
    steps = skipping(dataset, "001.tar", **STRIPED, **CROPPED)
    kept = [key for batch in steps for key, real in zip(batch["__key__"], batch["real"], strict=True) if real]
    assert sorted(kept) == [f"{n:04}" for n in range(400) if n != 150]
    tar_site.files["001.tar"] = sound
    assert all(batch["real"].all() for batch in batches(dataset, **CROPPED, **SKIPPING))


@pytest.mark.parametrize("options", [CROPPED, {"columns": ["cls"]}])
def test_an_uploaded_index_does_not_give_stale_labels(empty, tmp_path, options):
    folder = shards(tmp_path / "shards", 4, 20)
    assert main(["index", str(folder)]) == 0
    found = batches(empty.serve(folder).open(TARS, memory_bytes=1000), **options)
    assert_same_batches(found, batches(Dataset(folder), **options))
    assert empty.fetched() == 1

    shards(folder, 4, 20, label=lambda n: 9 - n % 10)  # The sizes stay.
    with pytest.raises(CorruptDataError, match=r"\.tar.* has changed"):
        batches(empty.serve(folder).open(TARS, memory_bytes=1000), **options)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["chunks", "tars"])
def test_a_child_that_is_forked_during_a_loop_reads_by_itself(request, folders, tars, kind):
    if kind == "tars":
        dataset, local, options = request.getfixturevalue("tar_site").open(TARS), Dataset(tars), CROPPED
    else:
        dataset, local, options = request.getfixturevalue("site").open(), Dataset(folders[None]), {}
    expected, loop = batches(local, **options), iter(Loader(dataset, 100, device="cpu", **STRIPED, **options))
    steps = [next(loop)]
    if (child := os.fork()) == 0:
        try:
            del loop
            assert_same_batches(batches(dataset, **options), expected)
            os._exit(0)
        finally:
            os._exit(1)
    assert_same_batches([*steps, *loop], expected)
    assert os.waitpid(child, 0)[1] == 0
