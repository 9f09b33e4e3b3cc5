"""Changes the dataset at a URL, all at once.

Chunks are uploaded under their final names as they are made, and the manifest is replaced last. Object stores have no
locks, so each writer leaves a claim: of two at one URL, the later goes on and the earlier fails when it commits.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pyloader._util.arrow import pa
from pyloader.errors import DatasetNotFoundError, StorageError
from pyloader.storage.cache import MemoryFile
from pyloader.storage.commit import STAGING_NAME, Transaction
from pyloader.storage.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, ChunkEntry, Manifest
from pyloader.storage.remote.downloads import fetch_chunk, fetch_manifest
from pyloader.storage.remote.store import Store
from pyloader.storage.staging import Staging

_CLAIM = "claim"
_UPLOADED = re.compile(r"chunk-[0-9a-f]{12}-[0-9a-f]{16}\.arrow")


class RemoteStaging(Staging):
    def __init__(self, store: Store, token: str, job: str = "") -> None:
        self.place, self._store, self._token = str(store), store, token
        self._notes = f"{STAGING_NAME}-{job}-" if job else f"{STAGING_NAME}-"

    def for_job(self, name: str) -> Staging:
        return RemoteStaging(self._store, name[-12:], name)

    def put_chunk(self, write: Callable[[Path], ChunkEntry]) -> ChunkEntry:
        file = MemoryFile()
        entry = replace(write(file.path), name=f"chunk-{self._token}-{secrets.token_hex(8)}.arrow")
        with pa.memory_map(str(file.path)) as mapped:
            self._store.write(entry.name, mapped.read_buffer())
        return entry

    def get_chunk(self, entry: ChunkEntry) -> pa.Buffer:
        return fetch_chunk(self._store, entry)

    def has_chunk(self, entry: ChunkEntry) -> bool:
        try:
            return self._store.stat(entry.name).size == entry.bytes
        except DatasetNotFoundError:
            return False

    def remove_chunk(self, entry: ChunkEntry) -> None:
        self._store.delete(entry.name)

    def read_note(self, name: str) -> bytes | None:
        try:
            return self._store.read(self._notes + name, bytes, MAX_MANIFEST_BYTES)
        except DatasetNotFoundError:
            return None

    def write_note(self, name: str, content: bytes, *, lasting: bool = False) -> None:
        self._store.write(self._notes + name, content)


class RemoteTransaction(Transaction):
    def __init__(self, store: Store, mode: str) -> None:
        self.place, self._store, self._token = str(store), store, secrets.token_hex(6)
        self.staging = RemoteStaging(store, self._token)
        self._begin(mode, fetch_manifest(self._store))
        if mode != "resume":
            self._delete(name for name in store.names() if name.startswith(STAGING_NAME))
        self.staging.write_note(_CLAIM, self._token.encode())
        self._owner, self._may_be_published = os.getpid(), False

    def _holds_claim(self) -> bool:
        return self.staging.read_note(_CLAIM) == self._token.encode()

    def commit(self, manifest: Manifest, staged: Sequence[ChunkEntry], staging: Staging) -> None:
        manifest = self._extended(manifest, staged)
        names = set(self._store.names())  # Before the claim is checked, so it holds nothing of a later writer.
        if not self._holds_claim() or fetch_manifest(self._store) != self.old:
            raise StorageError(
                f"another writer has started at {self.place} since this one did, which publishes nothing"
            )
        if missing := {chunk.name for chunk in staged} - names:
            raise StorageError(f"{self._store.where(min(missing))} is gone since it was uploaded. Nothing is published")
        self._may_be_published = True
        # On a thread that Ctrl-C cannot reach: an upload that is left after it was opened stores an empty object.
        with ThreadPoolExecutor(1, "pyloader-commit") as thread:
            thread.submit(self._store.write, MANIFEST_NAME, manifest.encode()).result()
        unused = {name for name in names if _UPLOADED.fullmatch(name) or name.startswith(STAGING_NAME)}
        unused |= {chunk.name for chunk in (self.old.chunks if self.old else ())}
        with contextlib.suppress(StorageError):  # Such as a right to write but not to delete. The dataset is whole.
            self._delete(unused - {chunk.name for chunk in manifest.chunks})

    def _delete(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(8, "pyloader-delete") as threads:
            list(threads.map(self._store.delete, names))

    def close(self, *, keep_staging: bool = False) -> None:
        owner, self._owner = self._owner, 0
        if owner != os.getpid() or keep_staging or self._may_be_published:
            return
        with contextlib.suppress(StorageError, RuntimeError):  # The next commit here removes what this leaves.
            mine = (f"chunk-{self._token}-", *([STAGING_NAME] if self._holds_claim() else []))
            self._delete(name for name in self._store.names() if name.startswith(mine))
