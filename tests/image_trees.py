"""Folders of images, for tests."""

import ast
import re
import zlib

import pytest
from shards import picture

from pyloader import Dataset
from pyloader.formats import index

from support import TESTS

RELEASED_INDEX = TESTS / "formats" / "index-1"  # What the first release saved for {cat,dog}/{0,1}.png.


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def scans(monkeypatch):
    seen, scan = [], index._scanned
    monkeypatch.setattr(index, "_scanned", lambda data: seen.append(data.name) or scan(data))
    return seen


def tree(root, files):
    """`files` has names, or maps them to text or bytes. Any other file gets a picture of its own."""
    for name in files:
        content = files[name] if isinstance(files, dict) else None
        if content is None:
            content = picture(zlib.crc32(str(name).encode()), "JPEG" if str(name).endswith(".jpg") else "PNG")
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def keys(root, **options):
    return [sample["__key__"] for sample in Dataset(root, columns=["__key__"], **options)]


def advised(refusal, option):
    """The value that an error's message gives for an option."""
    return ast.literal_eval(re.search(rf"{option}=(\{{.*?'\}}|\[.*?\]|'.*?')", str(refusal.value))[1])
