"""What a `Dataset` needs of the place that its rows come from."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.weak_set import WeakSet
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema, Type

Loaded = tuple[_core.Chunk, object]  # A chunk, and what keeps its memory or its file.


@dataclass(frozen=True)
class StorageTraits:
    """What a loader's defaults go by."""

    chunks: int
    row_bytes: float
    loaded_bytes: int = 0  # The size of a chunk, if chunks are downloaded or decoded whole. Else 0.
    remote: bool = False
    leaps: tuple[str, ...] = ()  # The orders besides "full" under which rows that come together lie far apart.
    reach: int = 1  # How many stored chunks the rows of one of these chunks may be made from.


@dataclass(frozen=True)
class Window:
    """What one loop asks of an origin."""

    chunks: int  # How many it reads side by side. With 0, none need stay open.
    memory_bytes: int


class ChunkProvider(abc.ABC):
    """It pickles."""

    name: str
    schema: Schema
    metadata: dict[str, Any]
    chunk_rows: Sequence[int]  # The runs of rows that the windowed order goes by.
    traits: StorageTraits

    @property
    @abc.abstractmethod
    def identity(self) -> str: ...

    @abc.abstractmethod
    def open(self) -> _core.Source: ...

    @abc.abstractmethod
    def counts(self, column: str | None) -> list[tuple[int, int]] | None:
        """For each chunk of the source, its rows and the items of this list column. None if it has no chunks."""

    @abc.abstractmethod
    def checks(self) -> list[Callable[[], object]]:
        """For each chunk, a function that reads all of it, and raises unless it is sound."""

    def narrowed(self, kind: Type) -> ChunkProvider:
        """One with the same rows, and at least the fields of this part of its type, that reads little else."""
        return self

    @property
    def stamp(self) -> Any:
        """Something JSON-safe that changes whenever the content does, which an identity need not. None if unknown."""
        return None

    def row_names(self) -> Iterator[pa.Array] | None:
        """Each row's path below its folder or its key in a tar, in pieces. None if its rows have only numbers."""
        return None

    def counts_are_content(self) -> bool:
        """Whether the identity covers where the source's chunks end."""
        return True

    def notice_changes(self, source: _core.Source) -> None:  # noqa: B027
        """Before each loop over what `open` gave. After it, a file that was written to is not read unchecked."""

    def compiled(self) -> _core.CompiledSchema:
        return _core.CompiledSchema(lay_out(self.schema.root))


class CachedProvider(ChunkProvider):
    """Its chunks must be downloaded or decoded, so the engine keeps only some of them open."""

    def __init__(self, sizes: Sequence[int], memory_bytes: int, *, remote: bool = False) -> None:
        """`chunk_rows` must be set."""
        self._sizes, self._memory_bytes = sizes, memory_bytes
        self._windows: list[Window] = []
        self._caches: WeakSet[_core.ChunkCache] = WeakSet()  # They hold this.
        total = sum(sizes)
        self.traits = StorageTraits(
            len(sizes), total / max(1, sum(self.chunk_rows)), max(1, total // max(1, len(sizes))), remote
        )

    @property
    def memory_bytes(self) -> int:
        return self._memory_bytes

    @property
    def chunk_bytes(self) -> Sequence[int]:
        """The size of each chunk once it is loaded, in memory or in the cache."""
        return self._sizes

    @property
    def decoded_bytes(self) -> int:
        """The memory that all its chunks would take."""
        return sum(self._sizes)

    @property
    def room(self) -> int:
        """For its open chunks: in memory, or where they are mapped."""
        return self._memory_bytes

    @property
    def largest_bytes(self) -> int:
        return max(self._sizes)

    @property
    def keeps_all_files(self) -> bool:
        """Whether nothing is downloaded twice for want of room on the disk."""
        return True

    @abc.abstractmethod
    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        """Called by the engine's threads."""

    def open(self) -> _core.Source:
        pa.load()
        sizes = list(zip(self.chunk_rows, self._sizes, strict=True))
        self._caches.add(cache := _core.ChunkCache(self.compiled(), sizes, self.load))
        self.apply_limits()
        return cache

    @contextlib.contextmanager
    def window(self, window: Window) -> Iterator[None]:
        try:
            self._windows.append(window)
            self.apply_limits()
            yield
        finally:
            self._windows.remove(window)
            self.apply_limits()

    def apply_limits(self) -> None:
        windows = self._windows.copy() or [Window(1, self._memory_bytes)]
        chunks = sum(window.chunks for window in windows)
        byte_limit, ahead = self.limits(chunks, max(window.memory_bytes for window in windows))
        for cache in self._caches:
            cache.set_limits(byte_limit, chunks, ahead)

    def limits(self, window: int, memory_bytes: int) -> tuple[int, int]:
        """The bytes of chunks to keep beyond the window, and how many chunks to load ahead."""
        each, fits = self.traits.loaded_bytes, sum(self._sizes) <= memory_bytes
        ahead = window and self.chunks_ahead((self._memory_bytes if fits else memory_bytes) // each - window, window)
        return memory_bytes if fits else max(0, memory_bytes - ahead * each * bool(self._windows)), ahead

    @staticmethod
    def chunks_ahead(spare: int, window: int) -> int:
        """Lanes may all reach the end of their chunks together, so a window's worth hides everything."""
        return max(2, window // 4, min(spare, max(window, 16)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _caches=WeakSet(), _windows=[])
