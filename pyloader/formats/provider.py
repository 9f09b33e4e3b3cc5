"""The interface between a file format and a `Dataset`: a provider of chunks."""

from __future__ import annotations

import abc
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


class ChunkProvider(abc.ABC):
    """Supplies a dataset's chunks. It must be picklable, since workers get a copy.

    If the engine can read the chunks where they lie, a provider implements `open`. If each must first be downloaded or
    decoded, it calls `_set_footprint` and implements `load`, and a chunk cache decides which of them stay open.
    """

    name: str
    schema: Schema
    metadata: dict[str, Any]
    chunk_rows: Sequence[int]  # The runs of rows that the windowed order goes by.
    traits: StorageTraits
    footprint: Footprint | None = None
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

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        """Downloads or decodes one chunk. The engine's threads call it."""
        raise NotImplementedError

    def _set_footprint(self, footprint: Footprint, *, remote: bool = False) -> None:
        """Also sets `traits`, for which it needs `chunk_rows`."""
        chunks, total = len(footprint.chunk_bytes), sum(footprint.chunk_bytes)
        self.footprint = footprint
        row_bytes, chunk_bytes = total / max(1, sum(self.chunk_rows)), max(1, total // max(1, chunks))
        self.traits = StorageTraits(chunks, row_bytes, chunk_bytes, remote)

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

    def unselected(self) -> ChunkProvider:
        """The whole table that `row_numbers` counts in."""
        return self

    def row_numbers(self) -> Any:
        """Each row's number in a larger table that it was selected from, as an array. None if it was not."""
        return None

    def counts_are_content(self) -> bool:
        """Whether the identity covers where the source's chunks end."""
        return True

    def notice_changes(self, source: _core.Source) -> None:  # noqa: B027
        """Called before each loop over what `open` gave. After it, a file that was written to is not read unchecked."""

    def compiled(self) -> _core.CompiledSchema:
        return _core.CompiledSchema(lay_out(self.schema.root))
