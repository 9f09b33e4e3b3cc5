"""A stored dataset."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from pyloader import _core
from pyloader._arguments import byte_count, one_of
from pyloader._arrow import pa
from pyloader.read.native import NativeDataset, Traits
from pyloader.schema.arrow import describe
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema
from pyloader.store.chunk_file import native_entry, read_chunk
from pyloader.store.manifest import Manifest, read_manifest
from pyloader.store.transaction import local_folder


class Dataset(NativeDataset):
    """A dataset in a folder. `dataset[i]` equals what was written, in the same types.

    Args:
        source: The folder.
        verify: Whether to check each block of a chunk against its checksum when it is first read.
        access: "mmap" maps the chunks and "pread" reads them by system calls. "auto" maps, except on network mounts.
            If another program cuts a mapped file short, the reader dies of SIGBUS; with "pread" that is an error.
        memory_bytes: The most memory that decompressed chunks keep, unless a windowed shuffle needs more.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        verify: bool = True,
        access: str = "auto",
        memory_bytes: int | str = "512MB",
    ) -> None:
        one_of("access", access, _core.Access.__members__)
        self._memory_bytes = byte_count("memory_bytes", memory_bytes)
        self._folder = local_folder(source)
        self._manifest = read_manifest(self._folder)
        self._verify, self._access = bool(verify), access

    @property
    def schema(self) -> Schema:
        return self._manifest.schema

    @property
    def identity(self) -> str:
        return self._manifest.identity

    @functools.cached_property
    def _traits(self) -> Traits:
        chunks = self._manifest.chunks
        size = sum(chunk.decoded for chunk in chunks)
        compressed = any(chunk.compression for chunk in chunks)
        return Traits(len(chunks), size / max(1, len(self)), max(1, size // len(chunks)) if compressed else 0)

    def __len__(self) -> int:
        return self._manifest.rows

    def _recipe(self) -> _core.Recipe:
        return _core.chunks_recipe([chunk.rows for chunk in self._manifest.chunks], 0)

    def _open(self) -> _core.Source:
        chunks, schema = self._manifest.chunks, _core.CompiledSchema(lay_out(self.schema.root))
        if self._traits.loaded_bytes:
            pa.load()
            load = functools.partial(_load, self._folder, self._manifest, self._verify)
            return _core.ChunkCache(schema, [(chunk.rows, chunk.decoded) for chunk in chunks], self._memory_bytes, load)
        entries = [native_entry(self._folder, chunk) for chunk in chunks]
        return _core.file_table(schema, entries, _core.Access.__members__[self._access], self._verify)

    def _keep_in_memory(self, chunks: int) -> None:
        if isinstance(source := self._source, _core.ChunkCache):
            source.keep_at_least(chunks)

    def __repr__(self) -> str:
        return f"Dataset({str(self._folder)!r}, {len(self)} samples, {self.schema})"


def _load(folder: Path, manifest: Manifest, verify: bool, number: int) -> tuple[bytes, list[list[int]], object]:
    """Called by the engine's threads, once for each chunk that enters the cache."""
    entry, kind = manifest.chunks[number], manifest.schema.root
    samples = read_chunk(folder, entry, kind, verify=verify)
    return bytes(folder / entry.name), describe(samples, lay_out(kind)), samples
