"""Writes chunks as the first release did: with checksums of 64 KiB, and each buffer compressed whole."""

import dataclasses
import struct
from unittest import mock

import google_crc32c
import pyarrow as pa

from pyloader.schema.arrow import to_batch
from pyloader.storage.chunk_file import write_chunk


def as_format_1():
    """Inside this context, or a function that it decorates, the writers of this process make such chunks."""
    return mock.patch("pyloader.storage.encoding.chunker.write_chunk", _write_chunk)


def _write_chunk(path, samples, kind, compression):
    entry = write_chunk(path, samples, kind, None)
    tail = path.read_bytes()[entry.index :]
    nodes = b"" if compression else tail[24 : 24 + 56 * int.from_bytes(tail[16:24], "little")]

    batch, options = to_batch(samples, kind), pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), batch.schema, options=options) as writer:
        writer.write_batch(batch)
    whole = sink.getvalue().to_pybytes()
    start = len(whole) - 10 - int.from_bytes(whole[-10:-6], "little")
    body = whole[:start]
    sums = [google_crc32c.value(body[at : at + 2**16]) for at in range(0, start, 2**16)]
    index = struct.pack("<8sQQ", b"PYLOADER", 16, len(nodes) // 56) + nodes + struct.pack(f"<{len(sums)}I", *sums)
    tail = index + bytes(len(index) % 8) + whole[start:]
    path.write_bytes(body + tail)
    changes = {"bytes": start + len(tail), "index": start, "checksum": google_crc32c.value(tail)}
    return dataclasses.replace(entry, compression=compression, **changes)
