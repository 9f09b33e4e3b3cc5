"""Writes one chunk: an Arrow IPC file with our index before its footer."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa

from pyloader import _core
from pyloader.schema.arrow import describe, element_counts, from_batch, to_batch
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Type
from pyloader.store.manifest import ChunkEntry

_TRAILER_BYTES = 10  # The footer's length, then "ARROW1".


def write_chunk(path: Path, samples: pa.Array, kind: Type) -> ChunkEntry:
    batch = to_batch(samples, kind)
    with pa.OSFile(bytes(path), "wb") as sink, pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)

    # Ask pyarrow where it put each buffer, so that readers need not parse Arrow's metadata.
    node = lay_out(kind)
    with pa.memory_map(bytes(path)) as mapped:
        whole = mapped.read_buffer()
        footer_bytes = int.from_bytes(whole[-_TRAILER_BYTES:][:4].to_pybytes(), "little") + _TRAILER_BYTES
        start = whole.size - footer_bytes
        columns = describe(from_batch(pa.ipc.open_file(whole).get_batch(0), kind), node, whole.address)
        tail = _core.encode_index(whole[:start], columns) + whole[start:].to_pybytes()
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(tail)
    return ChunkEntry(
        path.name, len(samples), start + len(tail), start, _core.crc32c(tail), element_counts(samples, node)
    )


def read_chunk(path: Path, kind: Type) -> pa.Array:
    """The samples of a chunk that this writer made, mapped."""
    with pa.memory_map(bytes(path)) as mapped:
        return from_batch(pa.ipc.open_file(mapped).get_batch(0), kind)
