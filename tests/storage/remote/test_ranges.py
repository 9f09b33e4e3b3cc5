"""Chunks and tars at a URL, fetched in ranges that the cache on disk keeps."""

import errno
import functools
import http.server
import os
import ssl
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import google_crc32c
import numpy as np
import pytest
import trustme
from mock_stores import Store as WebServer
from shards import shards

from pyloader import CorruptDataError, Dataset, StorageError, Writer
from pyloader.storage.cache import DiskCache
from pyloader.storage.cancellation import Cancelled
from pyloader.storage.manifest import read_manifest
from pyloader.storage.ranges import open_local, open_remote
from pyloader.storage.remote import relay
from pyloader.storage.remote.downloads import fetch_manifest
from pyloader.storage.remote.store import Store

from faulty_proxy import Proxy, Server

KB, MB = 1 << 10, 1 << 20
NOISE = np.random.default_rng(0).integers(0, 256, (3000, 1000), np.uint8)


@pytest.fixture(autouse=True)
def quick_retries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("pyloader.storage.remote.store._FIRST_DELAY", 0.001)
    monkeypatch.setattr("pyloader.storage.cache._SEGMENT_BYTES", 600 * KB)  # Many ranges then span two.


def written(place, **options):
    with Writer(place, **options) as writer:
        writer.write_batch({"noise": NOISE})


def room_taken(folder):
    return sum(512 * path.stat().st_blocks for path in folder.iterdir())


class Site:
    """One chunk on a web server, behind a proxy."""

    def __init__(self, folder, server, proxy, **options):
        written(folder / "data", durable=False, **options)
        (self.entry,) = read_manifest(folder / "data").chunks
        self.content = (folder / "data" / self.entry.name).read_bytes()
        self.files, self.proxy, self.cache = server.commits[0], proxy, folder / "cache"
        self.files[self.entry.name] = self.content

    def open(self, bound=None, port=None, attempts=3):
        (disk := DiskCache(self.cache, bound)).prepare()
        store = Store(f"http://127.0.0.1:{port or self.proxy.port}", {"attempts": attempts})
        return open_remote(store, disk, self.entry, bool)

    def check(self, chunk, offset, size, is_ahead=True):
        assert bytes(chunk.read(offset, size, is_ahead, bool)) == self.content[offset : offset + size]

    def fetched(self):
        """The size of each answer since the last call."""
        requests, self.proxy.requests = self.proxy.requests, []
        return [size for _, _, size in requests]


@pytest.fixture
def server():
    with WebServer({}).running() as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.port).running() as proxy:
        yield proxy


@pytest.fixture
def site(tmp_path, server, proxy):
    return Site(tmp_path, server, proxy)


def test_each_range_is_fetched_once(site):
    chunk = site.open()
    assert site.fetched() == [site.entry.bytes - site.entry.index]
    assert (chunk.size, chunk.page_bytes) == (site.entry.index, 16 * KB)
    assert site.content[chunk.columns[1][5] :][: NOISE.size] == NOISE.tobytes()
    ranges = [(512 * KB, 256 * KB), (0, 16 * KB), (2880 * KB, chunk.size - 2880 * KB)]
    for opened in (chunk, chunk, site.open()):
        for one in ranges:
            site.check(opened, *one)
    assert site.fetched() == [size for _, size in ranges] and room_taken(site.cache) < 400 * KB

    for offset in (1600 * KB, 1024 * KB, 2032 * KB):  # A reader that misses gets the neighbours too.
        site.check(chunk, offset, 16 * KB, is_ahead=False)
    assert site.fetched() == [MB]


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_framed_chunks(tmp_path, server, proxy, compression):
    site = Site(tmp_path, server, proxy, compression=compression)
    remote, local = site.open(), open_local(str(tmp_path / "data"), site.entry, True)
    assert (remote.size, remote.columns) == (local.size, local.columns) and site.fetched()
    for _ in range(2):
        assert bytes(remote.read(MB, 128 * KB, True, bool)) == NOISE.tobytes()[MB : MB + 128 * KB]
    assert sum(site.fetched()) <= 160 * KB


def test_spoilt_answers_and_copies_are_fetched_again(site):
    site.proxy.spoil(".arrow", ["flip", "cut", None, 503, "flip", "drop"])
    site.check(chunk := site.open(attempts=4), 0, 64 * KB)
    (copy,) = site.cache.glob("*.r0")
    copy.write_bytes(b"x" * 64 * KB)
    site.fetched()
    site.check(chunk, 0, 64 * KB), site.check(chunk, 0, 64 * KB)
    assert site.fetched() == [64 * KB]


def test_lasting_damage_is_remembered_by_the_block(site):
    (damaged := bytearray(site.content))[40 * KB] ^= 1
    site.files[site.entry.name] = bytes(damaged)
    chunk = site.open()
    site.fetched()
    for offset, size in ((0, 256 * KB), (32 * KB, 16 * KB), (16 * KB, 512 * KB)):
        with pytest.raises(CorruptDataError, match=f"{site.entry.name} is damaged: bytes 32768 to 49152"):
            chunk.read(offset, size, True, bool)
    site.check(chunk, 0, 32 * KB), site.check(chunk, 48 * KB, 208 * KB)
    assert site.fetched() == [256 * KB] * 3
    site.check(chunk, 512 * KB, 16 * KB, is_ahead=False)  # A damaged neighbour does not count.
    assert site.fetched() == [MB]


def test_objects_that_are_missing_or_cut(site):
    site.files[site.entry.name] = site.content[:-9]
    with pytest.raises(CorruptDataError, match=f"has {len(site.content) - 9} bytes, and should have"):
        site.open()
    site.files[site.entry.name] = site.content
    chunk = site.open()
    site.files[site.entry.name] = site.content[: MB + 9]
    cut = site.open()
    for offset in (MB, MB + 16 * KB):
        site.fetched()
        with pytest.raises(CorruptDataError, match=f"has {MB + 9} bytes"):
            cut.read(offset, 16 * KB, True, bool)
    assert not site.fetched()
    site.files.clear()
    for offset in (0, MB):
        with pytest.raises(CorruptDataError, match=rf"{site.entry.name} is missing \(404\)"):
            chunk.read(offset, 16 * KB, True, bool)
    assert len(site.fetched()) == 1


def test_an_outage_is_not_remembered_and_a_wait_is_cancelled(site):
    chunk = site.open()
    site.fetched(), site.proxy.spoil(".arrow", [503] * 4)
    with pytest.raises(Cancelled):
        chunk.read(0, 16 * KB, True, lambda: bool(site.proxy.requests))
    with pytest.raises(StorageError, match=f"{site.entry.name}, after 3 attempts"):
        chunk.read(0, 16 * KB, True, bool)
    site.check(chunk, 0, 16 * KB)


def test_the_cache_keeps_its_bound_and_the_latest_ranges(site):
    chunk = site.open(bound=MB)
    for offset in range(0, 2816 * KB, 128 * KB):
        site.check(chunk, offset, 128 * KB)
        assert room_taken(site.cache) <= MB
    site.fetched()
    site.check(chunk, 2560 * KB, 256 * KB)
    assert not site.fetched()
    for path in site.cache.iterdir():
        path.unlink()
    site.cache.rmdir()
    for _ in range(3):
        site.check(chunk, 2560 * KB, 256 * KB)
    assert len(site.fetched()) == 2


def test_a_full_disk_only_keeps_nothing(site, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    chunk = site.open()
    site.fetched()
    site.check(chunk, 0, 16 * KB, is_ahead=False), site.check(chunk, 0, 16 * KB, is_ahead=False)
    assert site.fetched() == [16 * KB] * 2


def read_at_once(read, rounds):
    with ThreadPoolExecutor(64) as threads:
        for first in range(0, 64 * rounds, 64):
            list(threads.map(read, range(first * 16 * KB, (first + 64) * 16 * KB, 16 * KB)))


def hold_until_all_ask(proxy):
    barrier = threading.Barrier(64, timeout=8)
    proxy.fault = lambda method, name: (barrier.wait() and None) or None


def test_many_threads_keep_their_connections(site, monkeypatch):
    chunk, accepted, accept = site.open(), [], site.proxy.get_request
    monkeypatch.setattr(site.proxy, "get_request", lambda: accepted.append(1) or accept())
    hold_until_all_ask(site.proxy)
    read_at_once(lambda offset: site.check(chunk, offset, 16 * KB), rounds=2)
    assert len(accepted) <= 64 and len(site.fetched()) == 1 + 128


def test_many_threads_share_one_helper_for_https(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setattr(relay, "_helpers", {})
    monkeypatch.setattr(relay, "_start", start := mock.Mock(wraps=relay._start))
    server = WebServer({"noise": NOISE.tobytes()})
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server.running(), ThreadPoolExecutor(8) as threads:
        store = Store(f"https://127.0.0.1:{server.port}", None)
        found = threads.map(lambda offset: store.read_range("noise", offset, 150_000), range(0, NOISE.size, 150_000))
        assert b"".join(found) == NOISE.tobytes()
        ((channel, helper),) = relay._helpers.values()
        channel.close(), helper.wait()
    assert start.call_count == 1 and len({client for _, client, _, _ in server.seen}) < len(server.seen)


def test_a_range_of_s3_is_one_request(s3):
    written(url := s3.new_url(), storage_options=s3.direct)
    store, disk = Store(url, {**s3.options, "attempts": 2}), DiskCache(s3.cache, 10 * MB)
    (entry,) = fetch_manifest(store).chunks
    path = f"{url.removeprefix('s3://')}/{entry.name}"
    content = s3.fs.open_input_file(path).read()
    s3.proxy.requests.clear()
    chunk = open_remote(store, disk, entry, bool)

    def check(offset):
        assert bytes(chunk.read(offset, 16 * KB, True, bool)) == content[offset : offset + 16 * KB]

    hold_until_all_ask(s3.proxy)
    read_at_once(check, rounds=1)
    assert [method for method, _, _ in s3.proxy.requests] == ["HEAD"] + ["GET"] * 65

    s3.proxy.spoil("", [])
    with s3.fs.open_output_stream(path) as file:
        file.write(content[: 2 * MB + 5])
    for offset in (2 * MB, 2 * MB + 16 * KB, 2 * MB + 32 * KB):
        with pytest.raises(CorruptDataError, match=f"{entry.name} (is damaged|has {2 * MB + 5} bytes)"):
            check(offset)
    s3.fs.delete_file(path)
    store.damage.clear()  # As a new loop does.
    with pytest.raises(CorruptDataError, match="is missing"):
        open_remote(store, disk, entry, bool).read(MB, 16 * KB, True, bool)


class NoRanges(http.server.SimpleHTTPRequestHandler):
    def log_request(self, *arguments):
        self.server.downloads += not self.headers["Range"]


@pytest.fixture
def plain_server(tmp_path):
    with Server(functools.partial(NoRanges, directory=tmp_path / "data")).running() as server:
        server.downloads = 0
        yield server


def test_a_server_with_no_ranges_sends_the_file_once(site, plain_server):
    chunk = site.open(port=plain_server.port)
    next(site.cache.glob("*.chunk")).unlink()
    read_at_once(lambda offset: site.check(chunk, offset, 16 * KB), rounds=1)
    site.check(site.open(port=plain_server.port), 2 * MB, 16 * KB)
    assert plain_server.downloads == 2


def test_a_download_for_each_block_is_refused(site, plain_server):
    with pytest.warns(UserWarning, match="cannot hold"):
        chunk = site.open(bound=MB, port=plain_server.port)
    for offset in range(0, 80 * KB, 16 * KB):  # As for `dataset[i]`, which is known to cost that much.
        site.check(chunk, offset, 16 * KB, is_ahead=False)
    with pytest.raises(StorageError, match=r"does not serve ranges.*Raise cache_bytes"):
        for offset in range(0, 80 * KB, 16 * KB):
            site.check(chunk, offset, 16 * KB)


def test_tars(tmp_path, server, proxy):
    path = shards(tmp_path / "tars", 1, 40, members=lambda n: [("bin", NOISE[n * 5 : n * 6].tobytes())]) / "000.tar"
    server.commits[0]["000.tar"] = content = path.read_bytes()
    with tarfile.open(path) as archive:
        spans = [(member.offset_data, member.size) for member in archive]
    members = np.uint64([(at, size, google_crc32c.value(content[at : at + size])) for at, size in spans])[::-1]
    provider = Dataset(f"http://127.0.0.1:{proxy.port}/000.tar", cache_dir=tmp_path / "cache")._provider
    tar = provider.data.open_tar(0, google_crc32c.value(content), members)
    assert (tar.size, tar.page_bytes) == (len(content), 512)

    def check(first, last):
        begin, end = spans[first][0], spans[last][0] - 512
        assert bytes(tar.read(begin, end - begin, True, bool)) == content[begin:end]
        return end - begin

    proxy.requests.clear()
    check(10, 20)  # From the copy that the scan has left.
    next((tmp_path / "cache").glob("*.chunk")).unlink()
    proxy.spoil(".tar", ["flip"])
    size = check(10, 20)
    check(12, 15)
    assert [sent for _, _, sent in proxy.requests] == [size] * 2

    (changed := bytearray(content))[sum(spans[30]) - 1] ^= 1
    server.commits[0]["000.tar"] = bytes(changed)
    with pytest.raises(CorruptDataError, match=rf"000.tar is damaged: bytes {spans[30][0]} to .* index again"):
        tar.read(spans[30][0], 512, True, bool)  # A part of a member is checked with the rest of it.
    check(25, 30), check(31, 39)
    with pytest.raises(CorruptDataError, match="impossible members"):
        provider.data.open_tar(0, 0, np.uint64([[512, len(content), 0]]))
