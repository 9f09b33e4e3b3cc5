"""An index is a dataset in our own format, whose large values are links to where they lie. docs/format.md has more."""

from __future__ import annotations

import abc
import dataclasses
import os
import re
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pyloader._util.native import cache_root
from pyloader.errors import CorruptDataError, DatasetNotFoundError, FormatVersionError, StorageError
from pyloader.formats.base import ConversionReport, Format
from pyloader.schema.media import Media
from pyloader.schema.types import Bytes, members, required
from pyloader.storage.cache import DEFAULT_FOLDER, DiskCache, Version
from pyloader.storage.chunk_file import ChunkFile
from pyloader.storage.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    decode_manifest,
    digest,
    read_manifest,
)
from pyloader.storage.remote.downloads import fetch_chunk
from pyloader.storage.remote.store import Store
from pyloader.storage.writer import Writer

VERSION = 2
SAVED_PREFIX = ".pyloader-index"
_CHECKED_AT_ONCE = 256 << 20  # A larger index is checked as it is read.


class IndexedPath(NamedTuple):
    """A file or a folder that was indexed."""

    name: str
    stamp: Any  # While this stays the same, so does the content.
    content: list[int]  # A file's size and checksum, or a digest of a folder's names.
    rows: int


@dataclasses.dataclass(frozen=True)
class Index:
    """An index in the cache on disk."""

    version: Version  # Its folder, which stays while this is alive.
    manifest: Manifest
    parts: list[IndexedPath]
    links: list[str]  # The fields whose values are links.
    images: list[str]  # Those among them that are images.
    remote: bool  # Whether the stamps are a store's.
    bytes: int  # About the size of the data.
    texts: list[str]  # The links that are text.
    notes: list[str]  # What the scan had to tell the user. Each opening repeats it.
    format_version: int

    @classmethod
    def parse(cls, version: Version, manifest: Manifest) -> Index:
        try:
            about = manifest.metadata["index"]
            if about["version"] > VERSION:
                raise FormatVersionError("a later release has made it")
            parts = [IndexedPath(*part) for part in about["parts"]]
            own = (about["links"], about["images"], about["remote"], about["bytes"], about.get("texts", []))
            index = cls(version, manifest, parts, *own, list(map(str, about.get("notes", []))), about["version"])
            fields = members(manifest.schema.root) or {}
            sound = all(isinstance(required(fields[name]), Bytes) for name in index.links) and not manifest.compressed
            sound &= {*index.images, *index.texts} <= set(index.links)
            sound &= sum(part.rows for part in index.parts) == manifest.rows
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

    @property
    def files(self) -> list[ChunkFile]:
        return [ChunkFile.in_folder(self.version.path, entry) for entry in self.manifest.chunks]


class Scan(NamedTuple):
    """What a pass over the data has found."""

    source: Format  # It writes the index's rows.
    parts: list[IndexedPath]  # Rows that none of them counts are the first one's.
    links: list[str]
    images: list[str]
    bytes: int | None = None  # Of the data, if the parts do not tell.
    texts: Sequence[str] = ()
    folder: str = ""  # Where the files were read, if that is not the data's own place.


class Indexable(abc.ABC):
    """Files that are read in place through an index, such as an image folder or tars."""

    name: str
    place: str  # Where it lies, in full.
    beside: Store  # The folder for a saved index.
    contents: Any  # What tells its index from others in that folder.
    remote = False
    media: type[Media] | None = None  # For a folder: the type of its files, whose field is named after it.

    @property
    def is_folder(self) -> bool:
        """A folder's index has only the names of its files, and nothing of their content."""
        return self.media is not None

    @abc.abstractmethod
    def scan(self, report: ConversionReport, scratch: Path) -> Scan: ...

    @abc.abstractmethod
    def restamped(self, index: Index, *, compares: bool = True) -> list[IndexedPath] | None:
        """The index's parts with their present stamps, or None if it is stale.

        If a stamp has changed, the content decides. With `compares=False`, any such change gives None.
        """

    def follows_exif(self, index: Index) -> bool:
        """Whether its images are turned as their EXIF says."""
        return False

    @property
    def saved_name(self) -> str:
        return f"{SAVED_PREFIX}-{digest(self.contents)[:8]}"

    @property
    def key(self) -> str:
        """The key of its index in the cache on disk."""
        return digest([self.place, self.contents])[:32]

    @property
    def cache(self) -> Path:
        """The pattern of that index's folders, for messages."""
        return cache_root() / DEFAULT_FOLDER / f"{self.key}.v*"


def settle(status: os.stat_result) -> None:
    """Waits until a further change would give another time, on a clock of any usual grain."""
    grain = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    time.sleep(min(grain, max(0, status.st_ctime + grain - time.time())))


def index_of(data: Indexable, *, anew: bool = False) -> Index:
    """The index from the cache on disk, else from beside the data, else by a scan that other processes wait for."""
    if not anew and (found := cached(data)):
        return found
    disk = _disk()
    try:
        lock = disk.wait_for_lock(data.key)
    except OSError as error:
        advice = "Set XDG_CACHE_HOME to another folder"
        raise StorageError(f"cannot keep an index in {disk.folder}: {error}. {advice}") from None
    try:
        return (None if anew else _refreshed(data) or _imported(data)) or _scanned(data)
    finally:
        lock.release()


def cached(data: Indexable) -> Index | None:
    """The index in the cache, if the data's stamps alone show that it is current."""
    found = _latest(data)
    return found if found and data.restamped(found, compares=False) else None


def _disk() -> DiskCache:
    return DiskCache.for_computed(cache_root())


def _manifest_of(version: Version) -> Manifest:
    manifest = read_manifest(version.path)
    if manifest is None:
        raise DatasetNotFoundError(f"there is no index in {version.path}")
    return manifest


def _latest(data: Indexable) -> Index | None:
    version = _disk().latest(data.key)
    if version is None:
        return None
    try:
        index = Index.parse(version, _manifest_of(version))
        if sum(entry.bytes for entry in index.manifest.chunks) <= _CHECKED_AT_ONCE:
            for file in index.files:
                file.read()
    except (DatasetNotFoundError, CorruptDataError, FormatVersionError):
        return None
    return index


def _refreshed(data: Indexable) -> Index | None:
    """The index in the cache, if the data has only been touched or copied."""
    index = _latest(data)
    parts = index and data.restamped(index)
    return _with_parts(data, index.version, index.manifest, parts) if index and parts else None


def _with_parts(data: Indexable, version: Version, manifest: Manifest, parts: list[IndexedPath]) -> Index:
    """Writes an index's manifest with these parts. While their stamps hold, the content is not compared again."""
    about = {**manifest.metadata["index"], "parts": list(map(list, parts)), "remote": data.remote}
    manifest = dataclasses.replace(manifest, metadata={**manifest.metadata, "index": about})
    draft = version.path / ".draft"
    draft.write_bytes(manifest.encode())
    draft.replace(version.path / MANIFEST_NAME)
    return Index.parse(version, manifest)


def _imported(data: Indexable) -> Index | None:
    """Copies the index that `save_beside` left into the cache."""
    store, name = data.beside, data.saved_name
    try:
        text = store.read(name, bytes, MAX_MANIFEST_BYTES)
    except (DatasetNotFoundError, StorageError):  # Stores may deny what they lack, or any hidden file.
        return None
    try:
        with _disk().new_version(data.key) as version:
            index = Index.parse(version, decode_manifest(text, "it"))
            if not (parts := data.restamped(index)):
                raise CorruptDataError("the data has changed since it was made")
            for number, entry in enumerate(index.manifest.chunks):
                content = fetch_chunk(store, dataclasses.replace(entry, name=f"{name}-{number}"))
                (version.path / entry.name).write_bytes(content)
            return _with_parts(data, version, index.manifest, parts)
    except (CorruptDataError, FormatVersionError) as error:
        warnings.warn(f"{store.where(name)} is not used: {error}. Run pyloader index again", stacklevel=1)
        return None


def _scanned(data: Indexable) -> Index:
    report = ConversionReport(title="indexing", delay=1)
    with _disk().new_version(data.key) as version:
        source, parts, links, images, size, texts, folder = data.scan(report, version.path)
        with Writer(version.path, schema=source.schema, metadata=source.metadata) as writer:
            source.write(writer)
        del report.skipped["stray file"]
        above = re.compile(rf"(?<!\S){re.escape(os.path.join(folder or data.place, ''))}")  # The data may be moved.
        about = {
            "version": VERSION,
            "bytes": sum(part.content[0] for part in parts) if size is None else size,
            "links": links,
            "images": images,
            "texts": list(texts),
            "notes": [above.sub("", line) for line in report.lines()],
        }
        manifest = _manifest_of(version)
        manifest = dataclasses.replace(manifest, metadata={**manifest.metadata, "index": about})
        first = parts[0]._replace(rows=manifest.rows - sum(part.rows for part in parts[1:]))
        return _with_parts(data, version, manifest, [first, *parts[1:]])


def save_beside(data: Indexable, index: Index) -> str:
    """Saves the index as hidden files, since other loaders take a folder for a class. Returns the manifest's place."""
    store, name = data.beside, data.saved_name
    store.delete(name)
    for old in [one for one in store.names() if one.startswith(name)]:
        store.delete(old)
    for number, file in enumerate(index.files):
        store.write(f"{name}-{number}", file.read())
    store.write(name, index.manifest.encode())
    return store.where(name)
