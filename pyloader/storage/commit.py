"""Changes a folder from its old dataset to a new one, all at once.

Chunks are written in a staging folder. The commit records the names that it will add or retire, moves the chunks in,
and replaces the manifest last. Whoever next opens a transaction removes every recorded name that the manifest then in
place does not list; that undoes a commit that was cut short, or finishes it.
"""

from __future__ import annotations

import abc
import contextlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pyloader._util.locks import is_ours, own, try_to_own
from pyloader.errors import DatasetExistsError, PyloaderError, StorageError
from pyloader.storage.manifest import CHUNK_NAME, MANIFEST_NAME, ChunkEntries, ChunkEntry, Manifest, read_manifest
from pyloader.storage.staging import Staging, StagingFolder

STAGING_NAME = ".pyloader-staging"
_LOCK_NAME = ".pyloader-lock"
_INTENT_NAME = "intent.json"


@contextlib.contextmanager
def storage_errors(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, PyloaderError):
            raise
        raise StorageError(error.errno, f"cannot write to {folder}: {error}") from error


class Transaction(abc.ABC):
    """The exclusive right to change the dataset at one place. The mode "resume" keeps what an earlier one staged."""

    place: str
    staging: Staging

    def _begin(self, mode: str, old: Manifest | None) -> None:
        if old and mode == "create":
            raise DatasetExistsError(f'{self.place} holds a dataset already. Pass mode="append" or "overwrite"')
        self.old = old
        self.base = old if mode == "append" else None  # The dataset that new chunks are added to.

    def _extended(self, manifest: Manifest, new: Sequence[ChunkEntry]) -> Manifest:
        base = self.base or Manifest(manifest.schema)
        metadata, made_by = base.metadata | manifest.metadata, manifest.made_by or base.made_by
        return Manifest(manifest.schema, ChunkEntries([*base.chunks, *new]), metadata, made_by)

    @abc.abstractmethod
    def commit(self, manifest: Manifest, staged: Sequence[ChunkEntry], staging: Staging) -> None:
        """Publishes these chunks, with the schema and metadata of `manifest`."""

    @abc.abstractmethod
    def close(self, *, keep_staging: bool = False) -> None:
        """Removes what was not published, or was retired, and lets the next writer in."""


class FolderTransaction(Transaction):
    def __init__(self, folder: Path, mode: str, *, durable: bool = True) -> None:
        self.place, self.folder, self._staging = str(folder), folder, folder / STAGING_NAME
        self.staging: StagingFolder = StagingFolder(self._staging, durable)
        self._owner = os.getpid()
        with storage_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._unlock = try_to_own(lock := folder.resolve() / _LOCK_NAME)
            if self._unlock is None and mode == "resume" and not is_ours(lock):  # As when all ranks of a job ask.
                print(f"pyloader: waiting for the process that is writing {folder}", file=sys.stderr)
                self._unlock = own(lock)
            if self._unlock is None:
                raise StorageError(f"another writer is at work in {folder}. Wait for it, or write to another folder")
            try:
                self._begin(mode, read_manifest(self.folder))
                self._clean_up(keep_staging=mode == "resume")
                self._staging.mkdir(exist_ok=True)
            except BaseException:
                self._unlock()
                raise

    def commit(self, manifest: Manifest, staged: Sequence[ChunkEntry], staging: Staging) -> None:
        place, kept = Path(staging.place), self.base.chunks if self.base else ()
        token = secrets.token_hex(6)  # A name never comes back with other content, whatever has cached it.
        new = [replace(chunk, name=f"chunk-{n:06}-{token}.arrow") for n, chunk in enumerate(staged, len(kept))]
        names = [chunk.name for chunk in (*new, *(self.old.chunks if self.old else ()))]
        with storage_errors(self.folder):
            self.staging.write_note(MANIFEST_NAME, self._extended(manifest, new).encode(), lasting=True)
            self.staging.write_note(_INTENT_NAME, json.dumps(names).encode(), lasting=True)
            self.staging.flush(self._staging)
            for chunk, published in zip(staged, new, strict=True):
                self.staging.flush(place / chunk.name)
                try:  # A link leaves the staged chunk for a resume, should this commit be cut short.
                    os.link(place / chunk.name, self.folder / published.name)
                except OSError:
                    os.rename(place / chunk.name, self.folder / published.name)
            self.staging.flush(self.folder)
            os.replace(self._staging / MANIFEST_NAME, self.folder / MANIFEST_NAME)
            self.staging.flush(self.folder)
            if not self.old:
                self.staging.flush(self.folder.parent)

    def _clean_up(self, *, keep_staging: bool) -> None:
        try:
            names = json.loads((self._staging / _INTENT_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            names = []  # No chunk is moved until the record is whole.
        current = read_manifest(self.folder) if names else None
        for name in set(names) - {chunk.name for chunk in (current.chunks if current else ())}:
            if CHUNK_NAME.fullmatch(name):
                (self.folder / name).unlink(missing_ok=True)
        (self._staging / _INTENT_NAME).unlink(missing_ok=True)
        if not keep_staging:
            shutil.rmtree(self._staging, ignore_errors=True)  # A straggler on another machine may still add to it.

    def close(self, *, keep_staging: bool = False) -> None:
        if self._unlock is None or os.getpid() != self._owner:
            return
        unlock, self._unlock = self._unlock, None
        with storage_errors(self.folder):
            try:
                self._clean_up(keep_staging=keep_staging)
            finally:
                unlock()
