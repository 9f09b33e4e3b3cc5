"""Datasets in our own format: in a folder, or at a URL."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.cores import local_ranks
from pyloader._util.native import cache_root
from pyloader._util.weak_set import WeakSet
from pyloader.errors import CorruptDataError, DatasetNotFoundError, StorageError, UsageError
from pyloader.formats.provider import CachedProvider, ChunkProvider, Loaded, StorageTraits
from pyloader.schema.arrow import describe
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema, Type
from pyloader.storage.cache import DEFAULT_FOLDER, DiskCache, room_for
from pyloader.storage.chunks.column_reader import Read, read_columns
from pyloader.storage.chunks.file import ChunkFile, parse_chunk
from pyloader.storage.manifest import ChunkEntry, Manifest
from pyloader.storage.remote.chunks import RemoteChunk, fetch_chunk
from pyloader.storage.remote.store import Store

_FEWEST_CACHED = 4  # Two that are being read, and two on their way.


class Stored(ChunkProvider):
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
    def __init__(self, folder: Path, manifest: Manifest, verify: bool, access: str) -> None:
        super().__init__(str(folder), manifest, verify, access)
        self.traits = StorageTraits(
            len(manifest.chunks), sum(c.decoded for c in manifest.chunks) / max(1, manifest.rows)
        )

    def open(self) -> _core.Source:
        files = [ChunkFile.in_folder(self.name, chunk).native for chunk in self.manifest.chunks]
        return _core.file_table(self.compiled(), files, _core.Access.__members__[self._access], self._verify)

    def notice_changes(self, source: _core.Source) -> None:
        assert isinstance(source, _core.Table)
        source.notice_changes()


class CompressedFolder(Stored, CachedProvider):
    def __init__(self, folder: Path, manifest: Manifest, verify: bool, access: str, memory_bytes: int) -> None:
        Stored.__init__(self, str(folder), manifest, verify, access)
        CachedProvider.__init__(self, [chunk.decoded for chunk in manifest.chunks], memory_bytes)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        return self._decoded(ChunkFile.in_folder(self.name, self.manifest.chunks[number]), self._verify)

    def narrowed(self, kind: Type) -> ChunkProvider:
        return SomeColumns(self, kind)

    def with_ranges(self, entry: ChunkEntry, use: Callable[[Read, str], Loaded]) -> Loaded:
        path = f"{self.name}/{entry.name}"
        try:
            with open(path, "rb") as file:
                return use(lambda offset, size: (file.seek(offset), file.read(size))[1], path)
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


class Downloaded(CachedProvider):
    """Its chunks are decoded into memory; or, if it `maps`, are read where they lie in the cache, and stay locked."""

    def __init__(
        self, sizes: Sequence[int], file_sizes: Sequence[int], memory_bytes: int, disk: DiskCache, *, maps: bool
    ) -> None:
        CachedProvider.__init__(self, sizes, memory_bytes, remote=True)
        self._disk, self._maps, self._keeps_all = disk, maps, room_for(file_sizes) <= disk.bound

    @property
    def decoded_bytes(self) -> int:
        return 0 if self._maps else super().decoded_bytes

    @property
    def room(self) -> int:
        return self._disk.bound if self._maps else super().room

    @property
    def keeps_all_files(self) -> bool:
        return self._keeps_all or not self._maps

    def limits(self, window: int, memory_bytes: int) -> tuple[int, int]:
        if not self._maps:
            return super().limits(window, memory_bytes)
        share = self._disk.bound // local_ranks()
        return self._keeps_all * sum(self._sizes), self.chunks_ahead(share // self.traits.loaded_bytes - window, window)

    def _room_maker(self) -> Callable[[], None]:
        """For the cache to call. Datasets that each fit in it may not fit together."""

        def make_room() -> None:
            for provider in _keeping_all:
                if provider._keeps_all and provider._disk.folder == self._disk.folder:
                    provider._keeps_all = False
                    provider.apply_limits()

        if self._maps and self._keeps_all:
            _keeping_all.add(self)
        return make_room


class Remote(Stored, Downloaded):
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
        Stored.__init__(self, str(store), manifest, verify, access)
        self._store, sizes = store, [chunk.bytes for chunk in manifest.chunks]
        decoded, disk = [chunk.decoded for chunk in manifest.chunks], cache_for(sizes, cache_dir, cache_bytes)
        Downloaded.__init__(self, decoded, sizes, memory_bytes, disk, maps=not manifest.compressed)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        item = RemoteChunk(self._store, self.manifest.chunks[number], self._read, self._verify)
        loaded, holder = self._disk.obtain(item, is_cancelled, self._room_maker())
        return (loaded[0], holder) if self._maps else loaded

    def _read(self, file: ChunkFile, verify: bool) -> Loaded:
        if not self._maps:
            return self._decoded(file, verify)
        return _core.file_chunk(self.compiled(), file.native, _core.Access.__members__[self._access], verify), None

    def _whole(self, entry: ChunkEntry) -> pa.Buffer:
        return fetch_chunk(self._store, entry)

    def narrowed(self, kind: Type) -> ChunkProvider:
        return SomeColumns(self, kind)

    def with_ranges(self, entry: ChunkEntry, use: Callable[[Read, str], Loaded]) -> Loaded:
        name = self._store.where(entry.name)
        try:
            return use(functools.partial(self._store.read_range, entry.name), name)
        except (UsageError, CorruptDataError, DatasetNotFoundError):
            # The server may not serve ranges, or may have garbled one. A download tries again, and says what is wrong.
            whole = self._whole(entry)
            return use(lambda offset, size: whole[offset:][:size], name)


class SomeColumns(Stored, CachedProvider):
    """Some fields of a compressed or remote dataset. They are read in ranges, and not kept on the disk."""

    def __init__(self, whole: CompressedFolder | Remote, kind: Type) -> None:
        Stored.__init__(self, whole.name, whole.manifest, True, "auto")
        sizes = [chunk.decoded for chunk in whole.manifest.chunks]
        CachedProvider.__init__(self, sizes, whole.memory_bytes, remote=whole.traits.remote)
        self._all, self.schema = whole, Schema(kind)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        def use(read: Read, name: str) -> Loaded:
            columns, owner = read_columns(read, name, entry, self.manifest.schema.root, self.schema.root)
            return _core.memory_chunk(self.compiled(), os.fsencode(name), columns), owner

        return self._all.with_ranges(entry := self.manifest.chunks[number], use)


_keeping_all: WeakSet[Downloaded] = WeakSet()
