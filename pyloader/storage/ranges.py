"""Chunks that are read in ranges, each checked, and decoded if the chunk is framed."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader.errors import CorruptDataError
from pyloader.storage.cache import DiskCache
from pyloader.storage.cancellation import IsCancelled, never
from pyloader.storage.chunk_file import ChunkFile
from pyloader.storage.frames import Frames
from pyloader.storage.manifest import ChunkEntry
from pyloader.storage.ranged_file import LocalFile, RangedFile
from pyloader.storage.remote.downloads import RemoteChunk
from pyloader.storage.remote.ranged_file import RemoteFile
from pyloader.storage.remote.store import Store

_LARGEST_INDEX = 1 << 30
_PLAIN_COLUMN = [0, 0, 8, 0, 0, 0, 0, 0]  # The other members of a `Column`, as they are in all our chunks.


class RangedChunk:
    """One open chunk, as a space of `size` bytes in which its `columns` lie. It holds no descriptor and no lock."""

    def __init__(self, file: RangedFile, entry: ChunkEntry, is_cancelled: IsCancelled) -> None:
        self.name, self._file = file.name, file
        self._frames: Frames | None = None
        try:
            nodes = self._read_index(entry, is_cancelled)
            if not nodes or nodes[0][0] != entry.rows:
                raise ValueError("it does not have the rows that the manifest says")
        except ValueError as error:
            raise CorruptDataError(f"{self.name} is damaged: {error}") from None
        self.columns = [node + _PLAIN_COLUMN for node in nodes]

    def _read_index(self, entry: ChunkEntry, is_cancelled: IsCancelled) -> list[list[int]]:
        if entry.bytes - entry.index > _LARGEST_INDEX:
            raise ValueError("it has no index where the manifest says")
        whole = _core.Checksums(np.array([[entry.index, entry.bytes - entry.index, entry.checksum]], np.uint64))
        tail = self._file.read(whole, entry.index, entry.bytes, True, is_cancelled)
        block, self._checksums, nodes = _core.parse_index(os.fsencode(self.name), tail, entry.index, entry.checksum)
        self.size, self.page_bytes = entry.index, block
        if entry.compression:
            start = 24 + 56 * len(nodes) + 8 * -(-entry.index // (2 * block))
            self._frames, nodes = Frames.parse(tail[start:], entry.compression, entry.index)
            self.size, self.page_bytes = self._frames.size, self._frames.page_bytes
            if self.size > 2 * entry.decoded + 256 * len(nodes):
                raise ValueError("it is larger than the manifest says")
        return nodes

    def read(self, offset: int, size: int, is_ahead: bool, is_cancelled: IsCancelled) -> Any:
        """Whole pages. Unless they are read ahead, their neighbours at a URL are fetched into the cache too."""
        if not self._frames or not size:
            return self._file.read(self._checksums, offset, offset + size, is_ahead, is_cancelled)
        pieces = self._frames.pieces(offset, size)
        stored = self._file.read(self._checksums, *self._frames.stored(pieces), is_ahead, is_cancelled)
        try:
            return self._frames.decode(pieces, stored)
        except (OSError, ValueError) as error:
            raise CorruptDataError(f"{self.name} is damaged: {error}") from None


class RangedTar:
    """One tar at a URL. `members` has a row for each that may be read: its offset, its size and its CRC32C."""

    page_bytes = 512

    def __init__(self, file: RemoteFile, members: NDArray[np.uint64]) -> None:
        self.name, self.size, self._file = file.name, file.size, file
        members = np.asarray(members, np.uint64).reshape(-1, 3)
        members = members[members[:, 1] > 0]
        try:
            if (members[:, :2] > self.size).any() or (members[:, 0] + members[:, 1] > self.size).any():
                raise ValueError
            self._checksums = _core.Checksums(members[np.argsort(members[:, 0])])
        except ValueError:
            raise CorruptDataError(f"the index of {self.name} is damaged: it has impossible members") from None

    def read(self, offset: int, size: int, is_ahead: bool, is_cancelled: IsCancelled) -> Any:
        """As that of a chunk. What lies between the members is not checked."""
        return self._file.read(self._checksums, offset, offset + size, is_ahead, is_cancelled)


def open_local(folder: str, entry: ChunkEntry, verify: bool) -> RangedChunk:
    """The chunk must be framed."""
    return RangedChunk(LocalFile(f"{folder}/{entry.name}", entry.bytes, verify), entry, never)


def open_remote(store: Store, disk: DiskCache, entry: ChunkEntry, is_cancelled: IsCancelled) -> RangedChunk:
    """Fetches the index alone. The chunk must be uncompressed or framed."""
    whole, advice = RemoteChunk(store, entry, ChunkFile.read), "If the dataset was replaced, open it again"
    return RangedChunk(RemoteFile(store, entry.name, entry.bytes, disk, whole, advice), entry, is_cancelled)
