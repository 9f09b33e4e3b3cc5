"""Data that is read where it lies, through its index."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader._util.forks import without_forks
from pyloader.formats.arrow import runs_of
from pyloader.formats.foreign_tables import fields_holding
from pyloader.formats.index import Index, Indexable, index_of
from pyloader.formats.indexables import IndexableFiles, RemoteFiles
from pyloader.formats.options import OpenOptions
from pyloader.formats.provider import KEY, LONG_ROW_BYTES, ChunkProvider, Footprint, Loaded, StorageTraits
from pyloader.media.image import Image
from pyloader.schema.arrow import describe
from pyloader.schema.layout import lay_out
from pyloader.schema.projection import copier, projection
from pyloader.schema.types import Optional, Schema, Struct, Text, Type, members
from pyloader.storage.cache import room_for
from pyloader.storage.manifest import digest
from pyloader.storage.ranges import RangedTar
from pyloader.storage.remote.downloads import SEAL_BYTES

_Archive = tuple[object, str, _core.Pages | None]  # Its path, its name, and its pages if it has no path.
_MEMBER_LINK = np.dtype([("kind", "S1"), ("archive", "<u4"), ("checksum", "<u4"), ("offset", "<u8"), ("size", "<u8")])
_OPEN_TARS = 1024  # Each keeps its members' checksums.
_COMPARED_AT_ONCE = 4  # The smallest cache on disk has room for so many.


class Indexed(ChunkProvider):
    """Local files, read through their index. For tars at a URL, only the fields that lie in the index itself."""

    def __init__(self, data: Indexable, index: Index, columns: Sequence[str] | None) -> None:
        self.data, self.index, self.name, kind = data, index, data.name, index.manifest.schema.root
        if isinstance(kind, Struct):
            image = Image().with_upright(data.follows_exif(index))
            read_as = dict.fromkeys(index.images, image) | dict.fromkeys(index.texts, Text())
            if data.media:
                read_as.setdefault(data.media.type_name, data.media())
            kind = kind.replacing({name: _in_place_of(kind.fields[name], one) for name, one in read_as.items()})
        self._stored = kind
        self.schema = Schema(kind if columns is None else self._only(columns))
        self.metadata = {key: value for key, value in index.manifest.metadata.items() if key != "index"}
        rows, by_tar = index.manifest.rows, type(data) in (IndexableFiles, RemoteFiles)
        self.chunk_rows = [part.rows for part in index.parts if part.rows] if by_tar else runs_of(rows)
        self.traits = StorageTraits(len(self.chunk_rows), index.bytes / max(1, rows))
        self._by_tar, self.is_shuffled_freely = by_tar, data.is_folder

    def extents(self) -> tuple[Sequence[int], Sequence[int]]:
        parts, rows = self.index.parts, self.index.manifest.rows
        if self._by_tar:
            return self.chunk_rows, [part.content[0] for part in parts if part.rows]
        return [rows], [rows * LONG_ROW_BYTES if self.data.is_folder else sum(part.content[0] for part in parts)]

    def _only(self, columns: Sequence[str]) -> Type:
        fields = (members(self._stored) or {}) | ({KEY: Text()} if self.data.is_folder else {})
        return Struct({key: fields[key] for key in fields_holding(columns, list(fields), self.name)})

    def with_keys(self) -> ChunkProvider:
        if KEY in self.schema.keys() or self.row_names() is None:  # noqa: SIM118
            return self
        keyed = copy.copy(self)
        keyed.schema = Schema(self._only([*self.schema, KEY]))
        return keyed

    @functools.cached_property
    def identity(self) -> str:
        """A folder's follows from its names, and that of files from their content."""
        return digest([[part.name * self.data.is_folder, *part.content] for part in self.index.parts])[:32]

    @property
    def stamp(self) -> object:
        return None if self.data.is_folder else [self.identity, self.data.contents]

    def _table(self, links: _core.Links | None) -> _core.Source:
        self.index.version.hold()  # A worker, or any other child, has not inherited the lock.
        files = [file.native for file in self.index.files]
        schema = _core.CompiledSchema(lay_out(self._stored))
        return _core.file_table(schema, files, _core.Access.auto, True, links, self.traits.row_bytes)

    def _links(self, kind: Type, first: int, archives: Sequence[_Archive]) -> _core.Links:
        node = lay_out(kind)
        starts = itertools.accumulate((child.count for child in node.children), initial=1)
        columns = [start for key, start in zip(node.keys, starts, strict=False) if key in self.index.links]
        folder = os.fsencode(self.data.place) if self.data.is_folder else b""
        encoded = [(os.fsencode(str(path)), os.fsencode(name), pages) for path, name, pages in archives]
        return _core.Links(columns, folder, first, encoded)

    def _archives(self) -> list[_Archive]:
        paths = self.data.paths if isinstance(self.data, IndexableFiles) and not self.data.remote else []
        return [(path, path, None) for path in paths]

    def open(self) -> _core.Source:
        table = self._table(self._links(self._stored, 0, self._archives()))
        if self.data.media and KEY in self.schema.keys():  # noqa: SIM118
            numbers = {name: number for number, name in enumerate(members(self._stored) or ())}
            path = _core.PathTemplate(KEY, [(b"", [numbers[self.data.media.type_name]], 0)], b"", None, False)
            fields = [numbers.get(name, path) for name in self.schema]
            return _core.file_fields(table, _core.CompiledSchema(lay_out(self._stored)), self.compiled(), fields)
        if self.schema.root == self._stored:
            return table
        return _core.mixture([(table, projection(self.schema.root, self._stored))])

    def row_names(self) -> Iterator[pa.Array] | None:
        if self.data.media:  # A link's first byte says that a path follows.
            return (pc.binary_slice(links, 1, 2**31 - 1) for links in self._unlinked(self.data.media.type_name))
        key_field = self.data.key_field if isinstance(self.data, IndexableFiles) else None
        return self._unlinked(key_field) if key_field else None

    def _unlinked(self, field: str) -> Iterator[pa.Array]:
        """One field as the index itself holds it, in pieces."""
        assert isinstance(self._stored, Struct)
        table, rows = self._table(None), self.index.manifest.rows
        take = copier(self._stored, Struct({field: self._stored.fields[field]}))
        for first in range(0, rows, 1 << 16):
            yield take(table, np.arange(first, min(rows, first + (1 << 16)), dtype=np.uint64)).field(0)

    def counts_are_content(self) -> bool:
        return False

    def checks(self) -> list[Callable[[], object]]:
        return checks_by_reading(self)


class IndexedAtUrl(Indexed):
    """Tars at a URL. Each is one chunk, made of its rows of the index and its copy in the cache on disk.

    If they do not fit in memory, the index is read where it lies, and their members in ranges.
    """

    data: RemoteFiles
    footprint: Footprint
    has_ranges = True

    def __init__(self, data: RemoteFiles, index: Index, columns: Sequence[str] | None, memory_bytes: int) -> None:
        super().__init__(data, index, columns)
        self._numbers = [number for number, part in enumerate(index.parts) if part.rows]
        self._starts = [0, *itertools.accumulate(self.chunk_rows)]
        sizes = [index.parts[number].content[0] for number in self._numbers]
        on_disk = room_for(size + SEAL_BYTES for size in sizes)
        self._set_footprint(Footprint(sizes, memory_bytes, data.disk, on_disk), remote=True)

    @property
    def stamp(self) -> object:
        return [super().stamp, [part.stamp for part in self.index.parts]]

    def _archives(self) -> list[_Archive]:
        def read(number: int, *arguments: Any) -> Any:
            return opened(number).read(*arguments)

        pa.load()
        opened = functools.lru_cache(_OPEN_TARS)(functools.partial(self._open_tar, self._table(None)))
        cache, sizes = self.footprint.page_cache(), [part.content[0] for part in self.index.parts]
        return [
            ("", name, _core.Pages(size, RangedTar.page_bytes, functools.partial(read, number), cache))
            for number, (name, size) in enumerate(zip(self.data.paths, sizes, strict=True))
        ]

    def _open_tar(self, table: _core.Source, own: int) -> RangedTar:
        assert isinstance(self._stored, Struct)
        number = bisect.bisect_left(self._numbers, own)
        indices = np.arange(self._starts[number], self._starts[number + 1], dtype=np.uint64)
        linked = Struct({name: self._stored.fields[name] for name in self.index.links})
        members = [np.empty(0, _MEMBER_LINK)]
        with without_forks():
            for links in copier(self._stored, linked)(table, indices).flatten():
                links = links.view(pa.large_binary())
                fit = pc.and_(pc.starts_with(links, "M"), pc.equal(pc.binary_length(links), _MEMBER_LINK.itemsize))
                if len(links := links.filter(fit).cast(pa.binary(_MEMBER_LINK.itemsize))):
                    members.append(np.frombuffer(links.buffers()[1], _MEMBER_LINK, len(links)))
        found = np.concatenate(members)
        table_of_members = np.stack([found[name].astype(np.uint64) for name in ("offset", "size", "checksum")], axis=1)
        return self.data.open_tar(own, self.index.parts[own].content[1], table_of_members)

    def open(self) -> _core.Source:
        if self.data.vouches_for(self.index):
            return super().open()

        def load(number: int, is_cancelled: Callable[[], bool]) -> Loaded:
            own = self._numbers[number]
            if own not in compared:  # Small members lie in the index, and only the whole tar can show them stale.
                with downloads:
                    self.data.copy(own, self.index.parts[own].content[1], is_cancelled)
                compared.add(own)
            return self._chunk(number, archives[own])

        compared: set[int] = set()
        archives, downloads = self._archives(), threading.Semaphore(_COMPARED_AT_ONCE)
        return self._in_ranges(load)

    def notice_changes(self, source: _core.Source) -> None:
        self.data.forget_damage()
        super().notice_changes(source)

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        own = self._numbers[number]
        found, holder = self.data.copy(own, self.index.parts[own].content[1], is_cancelled)
        chunk, rows = self._chunk(number, (found.path, self.data.paths[own], None))
        return chunk, (rows, holder)

    def _chunk(self, number: int, archive: _Archive) -> Loaded:
        kind, indices = self.schema.root, np.arange(self._starts[number], self._starts[number + 1], dtype=np.uint64)
        rows = copier(self._stored, kind)(self._table(None), indices)
        links = self._links(kind, self._numbers[number], [archive])
        return _core.memory_chunk(self.compiled(), os.fsencode(archive[1]), describe(rows, lay_out(kind)), links), rows

    def narrowed(self, kind: Type) -> ChunkProvider:
        wanted = list(members(kind) or ())
        if set(wanted) & set(self.index.links) or not self.data.vouches_for(self.index):
            return self
        return Indexed(self.data, self.index, wanted or list(self.schema)[:1])

    def checks(self) -> list[Callable[[], object]]:
        return [functools.partial(self.load, number, bool) for number in range(len(self._numbers))]


def open_indexed(data: Indexable, options: OpenOptions) -> Indexed:
    index = index_of(data, anew=options.indexes_anew)
    for note in index.notes:
        warnings.warn(f"{data.name}: {note}", stacklevel=1)
    if isinstance(data, RemoteFiles):
        return IndexedAtUrl(data, index, options.only_columns, options.memory_bytes)
    return Indexed(data, index, options.only_columns)


def checks_by_reading(provider: ChunkProvider) -> list[Callable[[], object]]:
    """The `checks` of a provider that has links. They read each linked file."""
    source, take = provider.open(), copier(provider.schema.root, provider.schema.root)

    def check(begin: int, end: int) -> None:
        for first in range(begin, end, 16):
            take(source, np.arange(first, min(end, first + 16), dtype=np.uint64))

    edges = itertools.accumulate(provider.chunk_rows, initial=0)
    return [functools.partial(check, *span) for span in itertools.pairwise(edges)]


def _in_place_of(stored: Type, kind: Type) -> Type:
    return Optional(kind) if isinstance(stored, Optional) else kind
