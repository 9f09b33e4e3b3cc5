"""Changes a folder from its old dataset to a new one, all at once.

Chunks are written in a staging folder. The commit records the names that it will add or retire, moves the chunks in,
and replaces the manifest last. Whoever next opens a transaction removes every recorded name that the manifest then in
place does not list; that undoes a commit that was cut short, or finishes it.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pyloader.errors import DatasetExistsError, DatasetNotFoundError, PyloaderError, StorageError, UsageError
from pyloader.schema.types import Schema
from pyloader.store.lock import FolderLock
from pyloader.store.manifest import CHUNK_NAME, MANIFEST_NAME, ChunkEntry, Manifest, read_manifest

STAGING_NAME = ".pyloader-staging"
_INTENT_NAME = "intent.json"


def local_folder(place: str | os.PathLike[str]) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise UsageError(f"expected the path of a dataset's folder, not {type(place).__name__}")
    if "://" in os.fspath(place):
        raise UsageError("datasets are read and written in local folders, and this is a URL")
    return Path(place).expanduser().absolute()


@contextlib.contextmanager
def storage_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, PyloaderError):
            raise
        raise StorageError(error.errno, f"cannot write to {folder}: {error}") from error


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Transaction:
    def __init__(self, folder: Path, mode: str, *, durable: bool = True) -> None:
        """The mode "resume" keeps what an earlier transaction staged."""
        self.folder, self.staging = folder, folder / STAGING_NAME
        self._durable, self._owner = durable, os.getpid()
        with storage_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._lock: FolderLock | None = FolderLock(folder)
            try:
                self.old = self._current()
                if self.old and mode == "create":
                    raise DatasetExistsError(f'{folder} holds a dataset already. Pass mode="append" or "overwrite"')
                self._clean_up(keep_staging=mode == "resume")
                self.staging.mkdir(exist_ok=True)
            except BaseException:
                self._lock.release()
                raise
        # The dataset that new chunks are added to.
        self.base = self.old if mode == "append" else None

    def _current(self) -> Manifest | None:
        try:
            return read_manifest(self.folder)
        except DatasetNotFoundError:
            return None

    def flush(self, path: Path) -> None:
        if self._durable:
            flush(path)

    def commit(self, schema: Schema, staged: Sequence[ChunkEntry], place: Path) -> None:
        """Publishes chunks that lie in `place`, inside the staging folder."""
        kept = self.base.chunks if self.base else ()
        token = secrets.token_hex(6)  # A name never comes back with other content, whatever has cached it.
        new = [replace(chunk, name=f"chunk-{n:06}-{token}.arrow") for n, chunk in enumerate(staged, len(kept))]
        names = [chunk.name for chunk in (*new, *(self.old.chunks if self.old else ()))]
        with storage_errors(self.folder):
            self._stage(MANIFEST_NAME, Manifest(schema, (*kept, *new)).encode())
            self._stage(_INTENT_NAME, json.dumps(names).encode())
            self.flush(self.staging)
            for chunk, published in zip(staged, new, strict=True):
                self.flush(place / chunk.name)
                try:  # A link leaves the staged chunk for a resume, should this commit be cut short.
                    os.link(place / chunk.name, self.folder / published.name)
                except OSError:
                    os.rename(place / chunk.name, self.folder / published.name)
            self.flush(self.folder)
            os.replace(self.staging / MANIFEST_NAME, self.folder / MANIFEST_NAME)
            self.flush(self.folder)
            if not self.old:
                self.flush(self.folder.parent)

    def _stage(self, name: str, content: bytes) -> None:
        (self.staging / name).write_bytes(content)
        self.flush(self.staging / name)

    def _clean_up(self, *, keep_staging: bool) -> None:
        try:
            names = json.loads((self.staging / _INTENT_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            names = []  # No chunk is moved until the record is whole.
        current = self._current() if names else None
        for name in set(names) - {chunk.name for chunk in (current.chunks if current else ())}:
            if CHUNK_NAME.fullmatch(name):
                (self.folder / name).unlink(missing_ok=True)
        (self.staging / _INTENT_NAME).unlink(missing_ok=True)
        if not keep_staging:
            shutil.rmtree(self.staging, ignore_errors=True)  # A straggler on another machine may still add to it.

    def close(self, *, keep_staging: bool = False) -> None:
        """Removes what was not published, or was retired, and lets the next writer in."""
        if self._lock is None or os.getpid() != self._owner:
            return
        lock, self._lock = self._lock, None
        with storage_errors(self.folder):
            try:
                self._clean_up(keep_staging=keep_staging)
            finally:
                lock.release()
