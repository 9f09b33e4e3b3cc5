"""Datasets in our own format: in a folder, or at a URL."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.native import cache_root
from pyloader.errors import CorruptDataError, DatasetNotFoundError, StorageError, UsageError
from pyloader.formats.provider import ChunkProvider, Footprint, Loaded, StorageTraits
from pyloader.schema.arrow import describe
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema, Type
from pyloader.storage.cache import DEFAULT_FOLDER, DiskCache, room_for
from pyloader.storage.chunk_file import ChunkFile, parse_chunk, read_columns
from pyloader.storage.manifest import ChunkEntry, Manifest
from pyloader.storage.remote.chunks import RemoteChunk, fetch_chunk
from pyloader.storage.remote.store import Store

_FEWEST_CACHED = 4  # Two that are being read, and two on their way.


class Stored(ChunkProvider):
    """The chunks that a manifest lists."""

    def __init__(self, name: str, manifest: Manifest, verify: bool, access: str) -> None:
        self.name, self.manifest, self._verify, self._access = name, manifest, verify, access
        self.schema, self.metadata = manifest.schema, manifest.metadata
        self.chunk_rows = [chunk.rows for chunk in manifest.chunks]

    @property
    def identity(self) -> str:
        return self.manifest.identity

    @property
    def stamp(self) -> str:
        return self.identity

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

    def __init__(self, folder: Path, manifest: Manifest, verify: bool, access: str) -> None:
        super().__init__(str(folder), manifest, verify, access)
        row_bytes = sum(chunk.decoded for chunk in manifest.chunks) / max(1, manifest.rows)
        self.traits = StorageTraits(len(manifest.chunks), row_bytes)

    def open(self) -> _core.Source:
        files = [ChunkFile.in_folder(self.name, chunk).native for chunk in self.manifest.chunks]
        return _core.file_table(self.compiled(), files, _core.Access.__members__[self._access], self._verify)

    def notice_changes(self, source: _core.Source) -> None:
        assert isinstance(source, _core.Table)
        source.notice_changes()


class CompressedFolder(Stored):
    """Compressed local chunks, which are decoded into memory."""

    def __init__(self, folder: Path, manifest: Manifest, verify: bool, access: str, memory_bytes: int) -> None:
        super().__init__(str(folder), manifest, verify, access)
        self._set_footprint(Footprint([chunk.decoded for chunk in manifest.chunks], memory_bytes))

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        return self._decoded(ChunkFile.in_folder(self.name, self.manifest.chunks[number]), self._verify)

    def narrowed(self, kind: Type) -> ChunkProvider:
        return SomeColumns(self, kind)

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


def cache_for(sizes: Sequence[int], cache_dir: Path | None, cache_bytes: int | None) -> DiskCache:
    """The cache on disk for downloads of these sizes."""
    least = room_for(sorted(sizes, reverse=True)[:_FEWEST_CACHED])
    if cache_bytes is not None and cache_bytes < least and sizes:
        raise UsageError(
            f"cache_bytes is too small for the chunks of this dataset: the minimum is {least} bytes. "
            "A shuffled loop does best with room for two chunks for each lane"
        )
    cache = DiskCache(cache_dir or cache_root() / DEFAULT_FOLDER, cache_bytes, least)
    cache.prepare()
    return cache


class Remote(Stored):
    """Chunks at a URL. They are mapped from the cache on disk, or if compressed, decoded from there into memory."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        verify: bool,
        access: str,
        memory_bytes: int,
        cache_dir: Path | None,
        cache_bytes: int | None,
    ) -> None:
        super().__init__(str(store), manifest, verify, access)
        sizes, decoded = [chunk.bytes for chunk in manifest.chunks], [chunk.decoded for chunk in manifest.chunks]
        self._store, self._disk, self._maps = store, cache_for(sizes, cache_dir, cache_bytes), not manifest.compressed
        footprint = Footprint(decoded, memory_bytes, self._disk if self._maps else None, room_for(sizes))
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

    def narrowed(self, kind: Type) -> ChunkProvider:
        return SomeColumns(self, kind)

    def load_columns(self, entry: ChunkEntry, kind: Type) -> _core.Chunk:
        name, stored = self._store.where(entry.name), self.schema.root
        try:
            return read_columns(functools.partial(self._store.read_range, entry.name), name, entry, stored, kind)
        except (UsageError, CorruptDataError, DatasetNotFoundError):
            # The server may not serve ranges, or may have garbled one. A download tries again, and says what is wrong.
            whole = self._whole(entry)
            return read_columns(lambda offset, size: whole[offset:][:size], name, entry, stored, kind)


class SomeColumns(Stored):
    """Some fields of a compressed or remote dataset. They are read in ranges, and not kept on the disk."""

    def __init__(self, whole: CompressedFolder | Remote, kind: Type) -> None:
        super().__init__(whole.name, whole.manifest, True, "auto")
        assert whole.footprint
        self._all, self.schema, self.traits = whole, Schema(kind), whole.traits
        self.footprint = Footprint(whole.footprint.chunk_bytes, whole.footprint.memory_bytes)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        return self._all.load_columns(self.manifest.chunks[number], self.schema.root), None
