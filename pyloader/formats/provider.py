"""The interface between a file format and a `Dataset`: a provider of chunks."""

from __future__ import annotations

import abc
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema, Type
from pyloader.storage.cache import DiskCache

KEY = "__key__"  # The field that names a row which comes from files.
Loaded = tuple[_core.Chunk, object]  # A chunk, and what keeps its memory or its file.
LONG_ROW_BYTES = 64 << 10  # A local disk reads such rows well enough in any order.
OPEN_CHUNK_BYTES = 64 * 10**9  # Of the chunks that stay open. Each costs memory for its checksums and page tables.

_page_caches: weakref.WeakValueDictionary[tuple[int, int], _core.PageCache] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StorageTraits:
    """How a dataset's rows are stored, as far as a loader's defaults depend on it."""

    chunks: int
    row_bytes: float
    loaded_bytes: int = 0  # The size of a chunk, if chunks are downloaded or decoded whole. Else 0.
    remote: bool = False
    leaps: tuple[str, ...] = ()  # The orders besides "full" under which rows that come together lie far apart.
    reach: int = 1  # How many stored chunks the rows of one of these chunks may be made from.


@dataclass(frozen=True)
class Footprint:
    """The room that a provider's chunks take once they are downloaded or decoded, and the bound on it."""

    chunk_bytes: Sequence[int]
    memory_bytes: int
    disk: DiskCache | None = None  # Set if the chunks are mapped from this cache, and so take no memory.
    disk_bytes: int = 0  # What they all take there.

    def page_cache(self) -> _core.PageCache:
        """Keeps the ranges that were not read ahead. Datasets that have the same bound share it."""
        return _page_caches.setdefault((os.getpid(), self.memory_bytes), _core.PageCache(self.memory_bytes))


class ChunkProvider(abc.ABC):
    """Supplies a dataset's chunks. It must be picklable, since workers get a copy.

    If the engine can read the chunks where they lie, a provider implements `open`. If each must first be downloaded or
    decoded, it calls `_set_footprint` and implements `load`, and a chunk cache decides which of them stay open. If
    it can also read parts of them, it implements both, and `open` serves for data that does not fit in memory.
    """

    name: str
    schema: Schema
    metadata: dict[str, Any]
    chunk_rows: Sequence[int]  # The runs of rows that the windowed order goes by.
    traits: StorageTraits
    footprint: Footprint | None = None
    has_ranges = False  # Whether it implements both.
    is_shuffled_freely = False  # Whether stripes would gain nothing, as for a table in memory.
    state_advice: str = (
        ""  # Ends the error for a state of other data, if an earlier release read these files otherwise.
    )

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A digest of the content, which resume states are matched to."""

    def counts(self, column: str | None) -> list[tuple[int, int]] | None:
        """For each chunk of the source, its rows and the items of this list column. None if it has no chunks."""
        return None

    @abc.abstractmethod
    def checks(self) -> list[Callable[[], object]]:
        """For each chunk, a function that reads all of it, and raises unless it is sound."""

    def open(self) -> _core.Source:
        """The engine's source of its rows."""
        raise NotImplementedError

    @property
    def loads_whole_chunks(self) -> bool:
        return bool(self.footprint) and not self.has_ranges

    def chunk_bytes(self) -> Sequence[int]:
        """About the decoded size of each of `chunk_rows`."""
        if self.footprint:
            return self.footprint.chunk_bytes
        return [round(rows * self.traits.row_bytes) for rows in self.chunk_rows]

    def extents(self) -> tuple[Sequence[int], Sequence[int]]:
        """The rows and bytes of the chunks that the striped order goes by. They must follow from the identity."""
        return self.chunk_rows, self.chunk_bytes()

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        """Downloads or decodes one chunk. The engine's threads call it."""
        raise NotImplementedError

    def _set_footprint(self, footprint: Footprint, *, remote: bool = False) -> None:
        """Also sets `traits`, for which it needs `chunk_rows`."""
        chunks, total = len(footprint.chunk_bytes), sum(footprint.chunk_bytes)
        self.footprint = footprint
        row_bytes, chunk_bytes = total / max(1, sum(self.chunk_rows)), max(1, total // max(1, chunks))
        self.traits = StorageTraits(chunks, row_bytes, chunk_bytes, remote)

    def _in_ranges(self, load: Callable[[int, Callable[[], bool]], Loaded]) -> _core.Source:
        """A source whose chunks `load` opens when they are first needed, to be read in ranges."""
        chunks = list(zip(self.chunk_rows, self.chunk_bytes(), strict=True))
        source = _core.ChunkCache([(self.compiled(), chunks, load, 0)], True)
        source.set_limits(OPEN_CHUNK_BYTES, [1], 0)
        return source

    def narrowed(self, kind: Type) -> ChunkProvider:
        """A provider of the same rows that reads little beyond the fields of `kind`, which is a part of its type."""
        return self

    @property
    def stamp(self) -> Any:
        """Something JSON-safe that changes whenever the content does, which an identity need not. None if unknown."""
        return None

    def row_names(self) -> Iterator[pa.Array] | None:
        """Each row's path below its folder or its key in a tar, in pieces. None if its rows have only numbers."""
        return None

    @property
    def folder_of_names(self) -> str | None:
        """Where the files lie that those names stand for, if several rows may name one file, as a manifest's do."""
        return None

    def with_keys(self) -> ChunkProvider:
        """A provider that also has those names, as the field `__key__`. Itself if there are none."""
        return self

    def with_npy_files(self, name: str) -> ChunkProvider:
        """A provider that leaves this field's .npy files undecoded. Itself if the field does not come from such."""
        return self

    def unselected(self) -> ChunkProvider:
        """The whole table that `row_numbers` counts in."""
        return self

    def row_numbers(self) -> Any:
        """Each row's number in a larger table that it was selected from, as an array. None if it was not."""
        return None

    def counts_are_content(self) -> bool:
        """Whether the identity covers where the source's chunks end."""
        return True

    def notice_changes(self, source: _core.Source) -> None:
        """Called before each loop over what `open` gave. After it, a file that was written to is not read unchecked."""
        if isinstance(source, _core.ChunkSource):
            source.notice_changes()

    def compiled(self) -> _core.CompiledSchema:
        return _core.CompiledSchema(lay_out(self.schema.root))
