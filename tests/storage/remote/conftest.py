import dataclasses
import secrets
from pathlib import Path

import pyarrow.fs
import pytest

import pyloader
import pyloader.storage.remote.store
from scripts import s3_server

from faulty_proxy import Proxy
from support import record, unavailable


@pytest.fixture(scope="session")
def s3_port():
    program = s3_server.find_or_install()
    if program is None:
        unavailable("SeaweedFS is not installed, nor is micromamba, mamba or conda")
    with s3_server.serving(program) as port:
        yield port


@dataclasses.dataclass
class Bucket:
    """The server, as one test sees it: directly, and through its proxy."""

    port: int
    proxy: Proxy
    cache: Path

    @property
    def direct(self):
        return s3_server.options_for(self.port)

    @property
    def options(self):
        return s3_server.options_for(self.proxy.port)

    @property
    def fs(self):
        return pyarrow.fs.S3FileSystem(**self.direct)

    def new_url(self):
        return f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}/data set"

    def write(self, samples, url=None, **options):
        url = url or self.new_url()
        with pyloader.Writer(url, storage_options=self.direct, **options) as writer:
            for sample in samples:
                writer.write(sample)
        return url

    def open(self, url, storage=(), **options):
        options.setdefault("cache_dir", self.cache)
        return pyloader.Dataset(url, storage_options={**self.options, **dict(storage)}, **options)

    def sizes(self, url):
        found = self.fs.get_file_info(pyarrow.fs.FileSelector(url.removeprefix("s3://"), allow_not_found=True))
        return {info.base_name: info.size for info in found}


@pytest.fixture
def s3(s3_port, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pyloader.storage.remote.store, "_FIRST_DELAY", 0.001)
    with Proxy(s3_port).running() as proxy:
        yield Bucket(s3_port, proxy, tmp_path / "cache")


@pytest.fixture(scope="session")
def forty_chunks(s3_port):
    """Of 4,000 records."""
    return Bucket(s3_port, None, None).write(map(record, range(4000)), chunk_bytes=9200)
