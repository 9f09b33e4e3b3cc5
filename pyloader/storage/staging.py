"""Where a writer keeps chunks until it publishes them, and notes from which an interrupted job resumes."""

from __future__ import annotations

import abc
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from pyloader._util.arrow import pa
from pyloader.errors import PyloaderError
from pyloader.storage.chunk_file import ChunkFile
from pyloader.storage.manifest import ChunkEntry


class Staging(abc.ABC):
    """Holds unpublished chunks and notes. It must be picklable, since the workers of `optimize` get a copy."""

    place: str

    @abc.abstractmethod
    def for_job(self, name: str) -> Staging:
        """A separate place for one job, so that late workers of an earlier job cannot write into it."""

    @abc.abstractmethod
    def put_chunk(self, write: Callable[[Path], ChunkEntry]) -> ChunkEntry: ...

    @abc.abstractmethod
    def get_chunk(self, entry: ChunkEntry) -> pa.Buffer:
        """The whole file, checked."""

    @abc.abstractmethod
    def has_chunk(self, entry: ChunkEntry) -> bool: ...

    @abc.abstractmethod
    def remove_chunk(self, entry: ChunkEntry) -> None: ...

    @abc.abstractmethod
    def read_note(self, name: str) -> bytes | None: ...

    @abc.abstractmethod
    def write_note(self, name: str, content: bytes, *, lasting: bool = False) -> None: ...


class StagingFolder(Staging):
    def __init__(self, folder: Path, durable: bool) -> None:
        self.place, self.folder, self._durable = str(folder), folder, durable

    def for_job(self, name: str) -> Staging:
        (self.folder / name).mkdir(exist_ok=True)
        return StagingFolder(self.folder / name, self._durable)

    def put_chunk(self, write: Callable[[Path], ChunkEntry]) -> ChunkEntry:
        return write(self.folder / f"{secrets.token_hex(8)}.part")

    def get_chunk(self, entry: ChunkEntry) -> pa.Buffer:
        return ChunkFile.in_folder(self.folder, entry).read()

    def has_chunk(self, entry: ChunkEntry) -> bool:
        try:
            self.get_chunk(entry)  # It was not flushed, so a power cut may have spoilt it.
        except PyloaderError:
            return False
        return True

    def remove_chunk(self, entry: ChunkEntry) -> None:
        (self.folder / entry.name).unlink()

    def read_note(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def write_note(self, name: str, content: bytes, *, lasting: bool = False) -> None:
        draft = self.folder / f"{name}.{secrets.token_hex(4)}"
        draft.write_bytes(content)
        if lasting:
            self.flush(draft)
        os.replace(draft, self.folder / name)

    def flush(self, path: Path) -> None:
        """If the dataset is to be durable, makes a file's content, or a folder's list of names, survive a power cut."""
        if self._durable:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
