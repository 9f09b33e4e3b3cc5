"""Our own format: chunk files and their manifest, in a folder or at a URL."""

from __future__ import annotations

import abc
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.native import cache_root
from pyloader.errors import CorruptDataError, DatasetNotFoundError, StorageError, UsageError
from pyloader.formats.base import Format
from pyloader.formats.listing import Folder, Listing
from pyloader.formats.options import URL_OPTIONS, OpenOptions
from pyloader.formats.provider import LONG_ROW_BYTES, OPEN_CHUNK_BYTES, ChunkProvider, Footprint, Loaded, StorageTraits
from pyloader.schema.arrow import describe
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema, Type
from pyloader.storage.cache import DEFAULT_FOLDER, DiskCache, room_for
from pyloader.storage.cancellation import IsCancelled
from pyloader.storage.chunk_file import ChunkFile, native_entries, parse_chunk, read_columns
from pyloader.storage.manifest import ChunkEntry, Manifest, read_manifest
from pyloader.storage.ranges import RangedChunk, open_local, open_remote
from pyloader.storage.remote.downloads import RemoteChunk, fetch_chunk, fetch_manifest
from pyloader.storage.remote.store import Store

_FEWEST_CACHED = 4  # Two that are being read, and two on their way.
_OPEN_BYTES_OF_LONG_ROWS = 10**12  # They are shuffled fully, so a chunk that was closed is soon opened again.
_CHUNK = re.compile(r"(?:^|/)chunk-[0-9a-f]{6,}-[0-9a-f]{12,}\.arrow$")


class NativeFormat(Format):
    name = "pyloader"
    converts = False

    @classmethod
    def open_without_listing(cls, folder: Folder, options: OpenOptions) -> ChunkProvider | None:
        manifest = manifest_in(folder)
        if manifest is None:
            return None
        if folder.store:
            options.allow("a dataset in our own format", *URL_OPTIONS, "access")
            return Remote(folder.store, manifest, options)
        options.allow("a local dataset in our own format", "access")
        provider = CompressedFolder if manifest.compressed else MappedFolder
        return provider(folder.path, manifest, options)


def manifest_in(folder: Folder) -> Manifest | None:
    return fetch_manifest(folder.store) if folder.store else read_manifest(Path(folder.path))


def has_chunks(listing: Listing) -> bool:
    """Whether a folder has our chunks. They are Arrow files, but only a manifest says which were published."""
    return any(_CHUNK.search(entry.name) for entry in listing.visible)


class Stored(ChunkProvider):
    """The chunks that a manifest lists."""

    def __init__(self, name: str, manifest: Manifest, options: OpenOptions) -> None:
        self.name, self.manifest, self._verify, self._access = name, manifest, options.verify, options.access
        self.schema, self.metadata = manifest.schema, manifest.metadata
        self.chunk_rows = manifest.chunks.each("rows")

    @property
    def identity(self) -> str:
        return self.manifest.identity

    @property
    def stamp(self) -> str:
        return self.identity

    def chunk_bytes(self) -> Sequence[int]:
        return self.manifest.chunks.each("decoded")

    def extents(self) -> tuple[Sequence[int], Sequence[int]]:
        chunks = self.manifest.chunks
        sizes = zip(*map(chunks.each, ("kind", "decoded", "bytes")), strict=True)
        return self.chunk_rows, [decoded if chunks.kinds[kind][0] else stored for kind, decoded, stored in sizes]

    def counts(self, column: str | None) -> list[tuple[int, int]]:
        try:
            return [(chunk.rows, 0 if column is None else chunk.elements[column]) for chunk in self.manifest.chunks]
        except KeyError:
            raise CorruptDataError(f"the manifest of {self.name} lacks the count of {column!r}") from None

    def checks(self) -> list[Callable[[], object]]:
        def check(entry: ChunkEntry) -> None:
            parse_chunk(self._whole(entry), f"{self.name}/{entry.name}", entry, self.schema.root, full=True)

        return [functools.partial(check, entry) for entry in self.manifest.chunks]

    def _whole(self, entry: ChunkEntry) -> pa.Buffer:
        return ChunkFile.in_folder(self.name, entry).read()

    def _decoded(self, file: ChunkFile, verify: bool) -> Loaded:
        samples = parse_chunk(file.read(verify), file.name, file.entry, self.schema.root)
        columns = describe(samples, lay_out(self.schema.root))
        return _core.memory_chunk(self.compiled(), os.fsencode(file.name), columns), samples


class MappedFolder(Stored):
    """Uncompressed local chunks, which the engine reads where they lie."""

    def __init__(self, name: str, manifest: Manifest, options: OpenOptions) -> None:
        super().__init__(name, manifest, options)
        row_bytes = sum(self.chunk_bytes()) / max(1, manifest.rows)
        self.traits = StorageTraits(len(manifest.chunks), row_bytes)

    def open(self) -> _core.Source:
        files = native_entries(self.name, self.manifest.chunks)
        access, row_bytes = _core.Access.__members__[self._access], self.traits.row_bytes
        open_bytes = OPEN_CHUNK_BYTES if row_bytes < LONG_ROW_BYTES else _OPEN_BYTES_OF_LONG_ROWS
        return _core.file_table(self.compiled(), files, access, self._verify, None, row_bytes, open_bytes)


class Fetched(Stored):
    """Chunks that must be decoded or downloaded: whole if they all fit in memory, and otherwise in ranges."""

    footprint: Footprint

    def __init__(self, name: str, manifest: Manifest, options: OpenOptions) -> None:
        super().__init__(name, manifest, options)
        self.has_ranges = manifest.has_ranges

    @abc.abstractmethod
    def _open_ranges(self, entry: ChunkEntry, is_cancelled: IsCancelled) -> RangedChunk: ...

    @abc.abstractmethod
    def load_columns(self, entry: ChunkEntry, kind: Type) -> _core.Chunk: ...

    def open(self) -> _core.Source:
        def load(number: int, is_cancelled: IsCancelled) -> Loaded:
            chunk = self._open_ranges(self.manifest.chunks[number], is_cancelled)
            pages = _core.Pages(chunk.size, chunk.page_bytes, chunk.read, cache)
            return _core.paged_chunk(schema, os.fsencode(chunk.name), chunk.columns, pages), None

        pa.load()
        schema, cache = self.compiled(), self.footprint.page_cache()
        return self._in_ranges(load)

    def narrowed(self, kind: Type) -> ChunkProvider:
        return SomeColumns(self, kind)


class CompressedFolder(Fetched):
    """Compressed local chunks, which are decoded into memory."""

    def __init__(self, name: str, manifest: Manifest, options: OpenOptions) -> None:
        super().__init__(name, manifest, options)
        self._set_footprint(Footprint(self.chunk_bytes(), options.memory_bytes))

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        return self._decoded(ChunkFile.in_folder(self.name, self.manifest.chunks[number]), self._verify)

    def _open_ranges(self, entry: ChunkEntry, is_cancelled: IsCancelled) -> RangedChunk:
        return open_local(self.name, entry, self._verify)

    def load_columns(self, entry: ChunkEntry, kind: Type) -> _core.Chunk:
        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        path = f"{self.name}/{entry.name}"
        try:
            with open(path, "rb") as file:
                return read_columns(read, path, entry, self.schema.root, kind)
        except FileNotFoundError:
            raise CorruptDataError(f"{path} is missing") from None
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from None


def cache_for(sizes: Sequence[int], options: OpenOptions) -> DiskCache:
    """The cache on disk for downloads of these sizes."""
    least = room_for(sorted(sizes, reverse=True)[:_FEWEST_CACHED])
    if options.cache_bytes is not None and options.cache_bytes < least and sizes:
        raise UsageError(
            f"cache_bytes is too small for the chunks of this dataset: the minimum is {least} bytes. "
            "A shuffled loop does best with room for two chunks for each lane"
        )
    cache = DiskCache(options.cache_dir or cache_root() / DEFAULT_FOLDER, options.cache_bytes, least)
    cache.prepare()
    return cache


class Remote(Fetched):
    """Chunks at a URL. Whole ones are mapped from the cache on disk, or if compressed, decoded from there."""

    def __init__(self, store: Store, manifest: Manifest, options: OpenOptions) -> None:
        super().__init__(str(store), manifest, options)
        sizes, decoded = manifest.chunks.each("bytes"), self.chunk_bytes()
        self._store, self._disk, self._maps = store, cache_for(sizes, options), not manifest.compressed
        footprint = Footprint(decoded, options.memory_bytes, self._disk if self._maps else None, room_for(sizes))
        self._set_footprint(footprint, remote=True)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        item = RemoteChunk(self._store, self.manifest.chunks[number], self._read, self._verify)
        loaded, holder = self._disk.obtain(item, is_cancelled)
        return (loaded[0], holder) if self._maps else loaded

    def _read(self, file: ChunkFile, verify: bool) -> Loaded:
        if not self._maps:
            return self._decoded(file, verify)
        return _core.file_chunk(self.compiled(), file.native, _core.Access.__members__[self._access], verify), None

    def _whole(self, entry: ChunkEntry) -> pa.Buffer:
        return fetch_chunk(self._store, entry)

    def _open_ranges(self, entry: ChunkEntry, is_cancelled: IsCancelled) -> RangedChunk:
        return open_remote(self._store, self._disk, entry, is_cancelled)

    def notice_changes(self, source: _core.Source) -> None:
        self._store.damage.clear()
        super().notice_changes(source)

    def load_columns(self, entry: ChunkEntry, kind: Type) -> _core.Chunk:
        name, stored = self._store.where(entry.name), self.schema.root
        try:
            return read_columns(functools.partial(self._store.read_range, entry.name), name, entry, stored, kind)
        except (UsageError, CorruptDataError, DatasetNotFoundError):
            # The server may not serve ranges, or may have garbled one. A download tries again, and says what is wrong.
            whole = self._whole(entry)
            return read_columns(lambda offset, size: whole[offset:][:size], name, entry, stored, kind)


class SomeColumns(Stored):
    """Some fields of a compressed or remote dataset. They are read a chunk at a time, and not kept on the disk."""

    def __init__(self, whole: Fetched, kind: Type) -> None:
        super().__init__(whole.name, whole.manifest, OpenOptions())
        self._all, self.schema, self.traits = whole, Schema(kind), whole.traits
        self.footprint = Footprint(whole.footprint.chunk_bytes, whole.footprint.memory_bytes)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        return self._all.load_columns(self.manifest.chunks[number], self.schema.root), None
