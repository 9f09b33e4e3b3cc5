"""An index is a dataset in our own format, whose large values are links to where they lie. docs/format.md has more."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pyloader._util.locks import own
from pyloader._util.native import cache_root
from pyloader.errors import CorruptDataError, DatasetNotFoundError, FormatVersionError, StorageError
from pyloader.formats.conversion import Report, Source
from pyloader.schema.types import Bytes, members, required
from pyloader.storage.chunks.file import ChunkFile
from pyloader.storage.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    decode_manifest,
    digest,
    read_manifest,
)
from pyloader.storage.remote.chunks import fetch_chunk
from pyloader.storage.remote.store import Store
from pyloader.storage.writer import Writer

VERSION = 1
SAVED_PREFIX = ".pyloader-index"
_CHECKED_AT_ONCE = 256 << 20  # A larger index is checked as it is read.


class Part(NamedTuple):
    """A file or a folder that was indexed."""

    name: str
    stamp: Any  # While this stays the same, so does the content.
    content: list[int]  # A file's size and checksum, or a digest of a folder's names.
    rows: int


@dataclasses.dataclass(frozen=True)
class Index:
    folder: Path
    manifest: Manifest
    parts: list[Part]
    links: list[str]  # The fields whose values are links.
    images: list[str]  # Those among them that are images.
    remote: bool  # Whether the stamps are a store's.
    bytes: int  # About the size of the data.

    @classmethod
    def parse(cls, folder: Path, manifest: Manifest) -> Index:
        try:
            about = manifest.metadata["index"]
            if about["version"] > VERSION:
                raise FormatVersionError("a later release has made it")
            parts = [Part(*part) for part in about["parts"]]
            index = cls(folder, manifest, parts, about["links"], about["images"], about["remote"], about["bytes"])
            fields = members(manifest.schema.root) or {}
            sound = all(isinstance(required(fields[name]), Bytes) for name in index.links) and not manifest.compressed
            sound &= set(index.images) <= set(index.links) and sum(part.rows for part in index.parts) == manifest.rows
            sound &= type(index.bytes) is int and 0 <= index.bytes < 2**63
            for name, _, content, rows in index.parts:
                sound &= (
                    type(name) is str and [type(n) for n in (*content, rows)] == [int] * 3 and min(*content, rows) >= 0
                )
        except (KeyError, TypeError):
            sound = False
        if not sound:
            raise CorruptDataError("it is damaged")
        return index


class Scan(NamedTuple):
    source: Source  # It writes the index's rows.
    parts: list[Part]
    links: list[str]
    images: list[str]
    bytes: int | None = None  # Of the data, if the parts do not tell.


class Indexable(abc.ABC):
    """Data that can be indexed."""

    name: str
    place: str  # Where it lies, in full.
    beside: Store  # The folder for a saved index.
    remote = False

    @property
    @abc.abstractmethod
    def contents(self) -> Any:
        """What tells its index from others in that folder."""

    @abc.abstractmethod
    def scan(self, report: Report, scratch: Path) -> Scan: ...

    @abc.abstractmethod
    def restamped(self, index: Index, *, compares: bool = True) -> list[Part] | None:
        """The index's parts with the stamps that they have now. None if it is stale; unless it `compares`, may be."""

    @property
    def saved_name(self) -> str:
        return f"{SAVED_PREFIX}-{digest(self.contents)[:8]}"

    @property
    def cache(self) -> Path:
        return cache_root() / "indexes" / digest([self.place, self.contents])[:32]


def settle(status: os.stat_result) -> None:
    """Waits until a further change would give another time, on a clock of any usual grain."""
    grain = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    time.sleep(min(grain, max(0, status.st_ctime + grain - time.time())))


def index_of(data: Indexable, *, anew: bool = False) -> Index:
    """From the machine's cache, or else from beside the data, or else by a scan. Other processes wait for that."""
    if not anew and (found := cached(data)):
        return found
    with _owning(data.cache):
        return (None if anew else _refreshed(data) or _imported(data)) or _scanned(data)


def cached(data: Indexable) -> Index | None:
    found = _read(data.cache)
    return found if found and data.restamped(found, compares=False) else None


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        release = own(folder / ".indexing")
    except OSError as error:
        raise StorageError(f"cannot keep an index in {folder}: {error}. Set XDG_CACHE_HOME to another folder") from None
    try:
        yield
    finally:
        release()


def _read(folder: Path) -> Index | None:
    try:
        index = Index.parse(folder, read_manifest(folder))
        if sum(entry.bytes for entry in index.manifest.chunks) <= _CHECKED_AT_ONCE:
            for entry in index.manifest.chunks:
                ChunkFile.in_folder(folder, entry).read()
    except (DatasetNotFoundError, CorruptDataError, FormatVersionError):
        return None
    return index


def _refreshed(data: Indexable) -> Index | None:
    index = _read(data.cache)
    return _publish(data, index, parts) if index and (parts := data.restamped(index)) else None


def _publish(data: Indexable, index: Index, parts: list[Part]) -> Index:
    """With these stamps, so that the content is not compared again."""
    about = {**index.manifest.metadata["index"], "parts": list(map(list, parts)), "remote": data.remote}
    manifest = dataclasses.replace(index.manifest, metadata={**index.manifest.metadata, "index": about})
    (draft := data.cache / ".draft").write_bytes(manifest.encode())
    draft.replace(data.cache / MANIFEST_NAME)
    return Index.parse(data.cache, manifest)


def _imported(data: Indexable) -> Index | None:
    store, name = data.beside, data.saved_name
    try:
        text = store.read(name, bytes, MAX_MANIFEST_BYTES)
    except (DatasetNotFoundError, StorageError):  # Stores may deny what they lack, or any hidden file.
        return None
    try:
        index = Index.parse(data.cache, decode_manifest(text, "it"))
        if not (parts := data.restamped(index)):
            raise CorruptDataError("the data has changed since it was made")
        for old in data.cache.glob("*.arrow"):
            old.unlink()
        for number, entry in enumerate(index.manifest.chunks):
            content = fetch_chunk(store, dataclasses.replace(entry, name=f"{name}-{number}"))
            (data.cache / entry.name).write_bytes(content)
    except (CorruptDataError, FormatVersionError) as error:
        warnings.warn(f"{store.where(name)} is not used: {error}. Run pyloader index again", stacklevel=1)
        return None
    return _publish(data, index, parts)


def _scanned(data: Indexable) -> Index:
    report = Report(title="indexing", delay=1)
    source, parts, links, images, size = data.scan(report, data.cache)
    about = {
        "version": VERSION,
        "bytes": sum(part.content[0] for part in parts) if size is None else size,
        "parts": list(map(list, parts)),
        "links": links,
        "images": images,
        "remote": data.remote,
    }
    (data.cache / MANIFEST_NAME).unlink(missing_ok=True)  # It may be damaged.
    for old in data.cache.glob("*.arrow"):
        old.unlink()
    with Writer(data.cache, mode="overwrite", metadata={**(source.metadata or {}), "index": about}) as writer:
        source.write(writer)
    del report.skipped["stray file"]
    for line in report.lines():
        warnings.warn(f"{data.name}: {line}", stacklevel=1)
    return Index.parse(data.cache, read_manifest(data.cache))


def save_beside(data: Indexable, index: Index) -> str:
    """As hidden files and not a folder, which other loaders would take for a class. Returns the first one's place."""
    store, name = data.beside, data.saved_name
    store.delete(name)
    for old in [one for one in store.names() if one.startswith(name)]:
        store.delete(old)
    for number, entry in enumerate(index.manifest.chunks):
        store.write(f"{name}-{number}", ChunkFile.in_folder(index.folder, entry).read())
    store.write(name, index.manifest.encode())
    return store.where(name)
