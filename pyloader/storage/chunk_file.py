"""One chunk: an Arrow IPC file with our index before its footer."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError
from pyloader.schema.arrow import describe, element_counts, from_batch, to_batch
from pyloader.schema.layout import lay_out
from pyloader.schema.projection import projection
from pyloader.schema.types import Type
from pyloader.storage.frames import frame
from pyloader.storage.manifest import ChunkEntries, ChunkEntry

_TRAILER_BYTES = 10  # The footer's length, then "ARROW1".


def write_chunk(path: Path, samples: pa.Array, kind: Type, compression: str | None) -> ChunkEntry:
    # pyarrow's thread pool is left alone here and below: the callers are parallel already, and may have forked.
    batch, options = to_batch(samples, kind), pa.ipc.IpcWriteOptions(use_threads=False, allow_64bit=True)
    with pa.OSFile(bytes(path), "wb") as sink, pa.ipc.new_file(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)

    node, body = lay_out(kind), bytearray()
    with pa.memory_map(bytes(path)) as mapped:
        whole = mapped.read_buffer()
        start = whole.size - int.from_bytes(whole[-_TRAILER_BYTES:][:4].to_pybytes(), "little") - _TRAILER_BYTES
        # Ask pyarrow where it put each buffer, so that readers need not parse Arrow's metadata.
        columns = describe(_parse(whole, kind), node, whole.address)
        if compression:
            body, frames, footer = frame(whole, start, columns, compression)
            start, tail = len(body), _core.encode_index(body, []) + frames + footer
        else:
            tail = _core.encode_index(whole[:start], columns) + whole[start:].to_pybytes()
    with open(path, "r+b") as file:
        file.write(body)
        file.seek(start)
        file.write(tail)
        file.truncate()
    size, checksum, counts = start + len(tail), _core.crc32c(tail), element_counts(samples, node)
    return ChunkEntry(
        path.name, len(samples), size, start, checksum, counts, compression, samples.nbytes, bool(compression)
    )


@dataclass(frozen=True)
class ChunkFile:
    """A chunk file on a local disk, and what the manifest says of it."""

    path: str
    entry: ChunkEntry
    origin: str = ""  # What errors call it, if it is a copy.

    @classmethod
    def in_folder(cls, folder: Path | str, entry: ChunkEntry) -> ChunkFile:
        return cls(f"{folder}/{entry.name}", entry)

    @property
    def name(self) -> str:
        return self.origin or self.path

    @property
    def native(self) -> tuple[bytes, int, int, int, int, bytes]:
        entry = self.entry
        return os.fsencode(self.path), entry.rows, entry.bytes, entry.index, entry.checksum, os.fsencode(self.origin)

    def read(self, verify: bool = True) -> pa.Buffer:
        return pa.py_buffer(_core.read_chunk_file(self.native, verify))


def native_entries(folder: str, entries: ChunkEntries) -> Iterator[tuple[bytes, int, int, int, int, bytes]]:
    """The `native` of each of a folder's chunks, several times faster."""
    paths = map(os.fsencode(f"{folder}/").__add__, entries.names.tolist())
    return zip(paths, *map(entries.each, ("rows", "bytes", "index", "checksum")), itertools.repeat(b""))


def parse_chunk(whole: pa.Buffer, name: str, entry: ChunkEntry, kind: Type, *, full: bool = False) -> pa.Array:
    """All the samples of a file that has been checked."""
    try:
        with without_forks():
            samples = _parse(whole, kind)
            samples.validate(full=full)
    except (pa.ArrowException, OSError, ValueError, IndexError) as error:
        raise CorruptDataError(f"{name} is damaged: {error}") from None
    if len(samples) != entry.rows:
        raise CorruptDataError(f"{name} has {len(samples)} rows, and the manifest says {entry.rows}")
    return samples


def read_columns(
    read: Callable[[int, int], Any], name: str, entry: ChunkEntry, stored: Type, wanted: Type
) -> _core.Chunk:
    """Has the engine load a part of the stored type. `read(offset, size)` gives a range of the file."""

    def decompress(data: Any, size: int) -> pa.Buffer:
        if size > 2 * entry.decoded + 64:
            raise CorruptDataError(f"{name} is damaged: a buffer is larger than the manifest says")
        try:
            return pa.Codec(entry.compression).decompress(data, size)
        except (OSError, pa.ArrowInvalid) as error:
            raise CorruptDataError(f"{name} is damaged: {error}") from None

    schema, file = _core.CompiledSchema(lay_out(stored)), ChunkFile(name, entry, name).native
    return _core.projected_chunk(
        schema, file, projection(wanted, stored), read, decompress if entry.compression else None
    )


def _parse(whole: pa.Buffer, kind: Type) -> pa.Array:
    return from_batch(pa.ipc.open_file(whole, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0), kind)
