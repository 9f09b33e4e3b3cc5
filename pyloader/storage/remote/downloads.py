"""Downloads from a store, each checked: our manifests and chunks, and parts of other programs' files."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError, DatasetNotFoundError
from pyloader.storage.cache import MemoryFile
from pyloader.storage.cancellation import IsCancelled, never
from pyloader.storage.chunk_file import ChunkFile
from pyloader.storage.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, ChunkEntry, Manifest, decode_manifest, digest
from pyloader.storage.remote.store import LocalFailure, Store

T = TypeVar("T")

SEAL_BYTES = 4


def fetch_manifest(store: Store) -> Manifest | None:
    """Downloads the manifest, if there is one. It is never cached, so a dataset that was written again is seen."""
    where = store.where(MANIFEST_NAME)
    try:
        return store.read(MANIFEST_NAME, lambda text: decode_manifest(text, where), MAX_MANIFEST_BYTES)
    except DatasetNotFoundError:
        return None


def _write_pieces(descriptor: int, path: Path, pieces: Iterable[memoryview | bytes], done: int = 0) -> None:
    for piece in pieces:
        try:
            while piece:
                written = os.pwrite(descriptor, piece, done)
                piece, done = piece[written:], done + written
        except OSError as error:
            raise LocalFailure(error.errno, f"cannot write {path}: {error.strerror}") from None


class RemoteChunk(Generic[T]):
    """A chunk, as a download for the cache. `read(file, verify)` opens a copy. A fresh one is always checked."""

    def __init__(
        self, store: Store, entry: ChunkEntry, read: Callable[[ChunkFile, bool], T], verify: bool = True
    ) -> None:
        self._store, self._entry, self._read, self._verify = store, entry, read, verify
        self.key, self.size = digest([entry.name, entry.bytes, entry.checksum])[:32], entry.bytes

    def _file(self, path: Path) -> ChunkFile:
        return ChunkFile(str(path), self._entry, self._store.where(self._entry.name))

    def open(self, path: Path) -> T:
        return self._read(self._file(path), self._verify)

    def download(self, descriptor: int, path: Path, is_cancelled: IsCancelled) -> T:
        def attempt() -> T:
            _write_pieces(descriptor, path, self._store.pieces(self._entry.name, self.size, is_cancelled))
            return self._read(file, True)

        file = self._file(path)
        try:
            return self._store.retrying("read", self._entry.name, attempt, is_cancelled)
        except DatasetNotFoundError:
            raise CorruptDataError(
                f"{file.name} is missing (404). If the dataset was replaced, open it again"
            ) from None


def fetch_chunk(store: Store, entry: ChunkEntry) -> pa.Buffer:
    """The whole file, checked, past any cache."""
    file = MemoryFile()
    return RemoteChunk(store, entry, ChunkFile.read).download(file.descriptor, file.path, never)


class Copy(NamedTuple):
    path: Path
    content: memoryview  # Mapped, and without the seal.
    checksum: int


@dataclass
class Sealed:
    """Another program's data, as a download for the cache. A checksum at its end shows that a copy is whole.

    `fetch` is one attempt at the content, and `version` changes with it.
    """

    store: Store
    name: str
    version: Any
    content_bytes: int
    fetch: Callable[[IsCancelled], Iterable[memoryview]]
    checksum: int | None = None  # If it is known.
    advice: str = ""  # For content with another checksum.

    def __post_init__(self) -> None:
        place = "?".join(filter(None, [self.store.where(self.name), self.store.address.selector]))
        self.key = digest([place, self.version, self.content_bytes])[:32]
        self.size = self.content_bytes + SEAL_BYTES

    def _mapped(self, path: Path) -> tuple[Copy, int]:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size != self.size:
                raise CorruptDataError(f"{path} is not whole")
            whole = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        copy = Copy(path, whole[:-SEAL_BYTES], _core.crc32c(whole[:-SEAL_BYTES]))
        if self.checksum not in (None, copy.checksum):
            raise CorruptDataError(f"{self.store.where(self.name)} {self.advice}")
        return copy, int.from_bytes(whole[-SEAL_BYTES:], "little")

    def open(self, path: Path) -> Copy:
        copy, seal = self._mapped(path)
        if seal != copy.checksum ^ 0xFFFFFFFF:  # Inverted, since a file that a crash left may be all zeros.
            raise CorruptDataError(f"{path} is not whole")
        return copy

    def download(self, descriptor: int, path: Path, is_cancelled: IsCancelled) -> Copy:
        def attempt() -> Copy:
            _write_pieces(descriptor, path, self.fetch(is_cancelled))
            _write_pieces(descriptor, path, [bytes(SEAL_BYTES)], self.content_bytes)
            copy, _ = self._mapped(path)
            seal = (copy.checksum ^ 0xFFFFFFFF).to_bytes(SEAL_BYTES, "little")
            _write_pieces(descriptor, path, [seal], self.content_bytes)
            return copy

        return self.store.retrying("read", self.name, attempt, is_cancelled)
