"""Bounds the chunks that a dataset keeps open, if they are downloaded or decoded whole.

A dataset has one cache for all the providers behind it that decode into memory, and one for those that map their chunks
from the same folder. A view or a pack uses the caches of its dataset. A `mix` or a `concat` has its own.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.cores import local_ranks
from pyloader.formats.provider import ChunkProvider, Footprint


class Window(NamedTuple):
    """Providers whose chunks take turns in the same lanes of a loop. Each source of a mix has a window of its own."""

    providers: Sequence[ChunkProvider]
    spill: int = 0  # How many further chunks a row may reach into.


def caches_for(windows: Sequence[Window]) -> list[ChunkCache]:
    """They leave out the providers that can be read in ranges, unless all chunks fit in `memory_bytes`."""
    loaded = {one: one.footprint for window in windows for one in window.providers if one.footprint}
    sizes = {provider: sum(footprint.chunk_bytes) for provider, footprint in loaded.items()}
    all_fit = sum(sizes.values()) <= max((footprint.memory_bytes for footprint in loaded.values()), default=0)
    by_folder: dict[Path | None, dict[ChunkProvider, Footprint]] = {}
    for provider, footprint in loaded.items():
        if provider.loads_whole_chunks or (all_fit and sizes[provider] <= footprint.memory_bytes):
            by_folder.setdefault(footprint.disk.folder if footprint.disk else None, {})[provider] = footprint
    return [ChunkCache(footprints, windows) for footprints in by_folder.values()]


class ChunkCache:
    """The engine's cache of some providers' chunks, and the limits that the running loops give it.

    Attributes:
        room: The bound in bytes. It is the largest `memory_bytes` of the providers, or if `on_disk`, `cache_bytes`.
        keeps_all: Whether it is on disk, and all the chunks fit in that room.
    """

    def __init__(self, footprints: dict[ChunkProvider, Footprint], windows: Sequence[Window]) -> None:
        self.footprints = footprints
        # A provider that is in several windows keeps all its chunks in the last of them.
        self._window_of = {p: number for number, one in enumerate(windows) for p in one.providers if p in footprints}
        self._windows: list[list[ChunkProvider]] = [[] for _ in windows]
        for provider, number in self._window_of.items():
            self._windows[number].append(provider)
        self._bytes = sum(sum(one.chunk_bytes) for one in footprints.values())
        self._chunk_bytes = max(provider.traits.loaded_bytes for provider in footprints)
        self._disks = [one.disk for one in footprints.values() if one.disk]
        self.on_disk = bool(self._disks)
        self.room = max(one.disk.bound if one.disk else one.memory_bytes for one in footprints.values())
        self.keeps_all = self.on_disk and sum(one.disk_bytes for one in footprints.values()) <= self.room
        self._loops: list[tuple[list[int], int]] = []  # For each: the chunks of each window, and its bytes of memory.
        self._opened: tuple[int, _core.ChunkCache, dict[ChunkProvider, _core.Source]] | None = None

    def source_of(self, provider: ChunkProvider) -> _core.Source:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked child must not share our locks.
            pa.load()
            parts = []
            for one, footprint in self.footprints.items():
                chunks = list(zip(one.chunk_rows, footprint.chunk_bytes, strict=True))
                parts.append((one.compiled(), chunks, one.load, self._window_of[one]))
            native = _core.ChunkCache(parts)
            self._opened = os.getpid(), native, {one: native.part(n) for n, one in enumerate(self.footprints)}
            if self.on_disk:
                self._disks[0].add_tenant(self)
            self._apply_limits()
        return self._opened[2][provider]

    def window_sizes(self, windows: Sequence[Window], chunks: int) -> list[int]:
        """How many chunks each of its windows keeps, for a loop that reads so many side by side in each of these."""
        sizes = [0] * len(self._windows)
        stored = [sum(len(one.chunk_rows) for one in providers) for providers in self._windows]
        for window in windows:
            for number in {self._window_of[one] for one in window.providers if one in self.footprints}:
                sizes[number] += chunks + window.spill
        return list(map(min, sizes, stored))

    def window_bytes(self, sizes: Sequence[int]) -> int:
        """About the bytes that windows of these sizes take."""
        each = [max((one.traits.loaded_bytes for one in providers), default=0) for providers in self._windows]
        return sum(size * chunk_bytes for size, chunk_bytes in zip(sizes, each, strict=True))

    @contextlib.contextmanager
    def serving(self, sizes: list[int], memory_bytes: int) -> Iterator[None]:
        """Lasts while a loop runs. The windows of loops that run at the same time add up."""
        try:
            self._loops.append((sizes, memory_bytes))
            self._apply_limits()
            yield
        finally:
            self._loops.remove((sizes, memory_bytes))
            self._apply_limits()

    def release_files(self) -> None:
        """Called when the cache on disk is full. Datasets that each fit in it may not fit together."""
        if self.keeps_all:
            self.keeps_all = False
            self._apply_limits()

    def _apply_limits(self) -> None:
        if self._opened is None:
            return
        loops = self._loops.copy()
        sizes = [sum(one) for one in zip(*(sizes for sizes, _ in loops), strict=True)] or [1] * len(self._windows)
        window = sum(sizes)
        if self.on_disk:
            ahead = _chunks_ahead(self.room // local_ranks() // self._chunk_bytes - window, window)
            kept_bytes = self._bytes if self.keeps_all else 0
        else:
            kept_bytes = max((memory_bytes for _, memory_bytes in loops), default=self.room)
            ahead = window and _chunks_ahead(kept_bytes // self._chunk_bytes - window, window)
            if loops and self._bytes > kept_bytes:
                kept_bytes = max(0, kept_bytes - ahead * self._chunk_bytes)
        self._opened[1].set_limits(kept_bytes, sizes, ahead)


def _chunks_ahead(spare: int, window: int) -> int:
    """How many to load ahead. Lanes may all reach the end of their chunks together, so a window's worth hides all."""
    return max(2, window // 4, min(spare, max(window, 16)))


def largest_sum(providers: Iterable[ChunkProvider], chunks: int) -> int:
    """The bytes of their largest chunks."""
    return sum(sorted((size for provider in providers for size in provider.chunk_bytes()), reverse=True)[:chunks])
