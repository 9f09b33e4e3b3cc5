"""Parts of other programs' files, as downloads for the cache. A checksum at the end shows that a copy is whole."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyloader import _core
from pyloader.errors import CorruptDataError
from pyloader.storage.cancellation import IsCancelled
from pyloader.storage.manifest import digest
from pyloader.storage.remote.chunks import write_pieces
from pyloader.storage.remote.store import Store

SEAL_BYTES = 4


class Copy(NamedTuple):
    path: Path
    content: memoryview  # Mapped, and without the seal.
    checksum: int


@dataclass(frozen=True)
class Sealed:
    """A download that we add a checksum to. `fetch` is one attempt at the content, and `version` changes with it."""

    store: Store
    name: str
    version: Any
    content_bytes: int
    fetch: Callable[[IsCancelled], Iterable[memoryview]]
    checksum: int | None = None  # If it is known.
    advice: str = ""  # For content with another checksum.

    @property
    def key(self) -> str:
        return digest([self.store.where(self.name), self.version, self.content_bytes])[:32]

    @property
    def size(self) -> int:
        return self.content_bytes + SEAL_BYTES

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
            write_pieces(descriptor, path, self.fetch(is_cancelled))
            write_pieces(descriptor, path, [memoryview(bytes(SEAL_BYTES))], self.content_bytes)
            copy, _ = self._mapped(path)
            seal = (copy.checksum ^ 0xFFFFFFFF).to_bytes(SEAL_BYTES, "little")
            write_pieces(descriptor, path, [memoryview(seal)], self.content_bytes)
            return copy

        return self.store.retrying("read", self.name, attempt, is_cancelled)
