"""Reads some columns of a chunk file, and no more of the others than shares a checksum with them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError, PyloaderError
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Type, members
from pyloader.storage.manifest import ChunkEntry

Read = Callable[[int, int], Any]  # Gives so many bytes, from an offset of the file.

_MAGIC_BYTES = 8
_ARROW_BUFFERS = {"null": 0, "struct": 1, "tuple": 1, "shaped": 1, "text": 3, "bytes": 3}  # Any other node has two.


def read_columns(
    read: Read, name: str, entry: ChunkEntry, stored: Type, wanted: Type
) -> tuple[list[list[int]], object]:
    """The members of the engine's `Column` for each node of `wanted`, a part of the stored type; and their owner."""
    try:
        batch = _Batch(_Checked(read, entry), entry)
        if members(stored) is not None:  # Its fields are the batch's columns, and it has no node of its own.
            batch.nodes.insert(0, (entry.rows, 0))
            batch.buffers.insert(0, (0, 0))
        found = batch.columns(lay_out(stored), lay_out(wanted), iter(batch.nodes), iter(batch.buffers))
        if found[0][0] != entry.rows:
            raise ValueError(f"it has {found[0][0]} rows, and the manifest says {entry.rows}")
        return found, batch.kept
    except (PyloaderError, MemoryError):
        raise
    except (ValueError, IndexError, StopIteration, struct.error, OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:  # Else it is a codec's.
            raise
        raise CorruptDataError(f"{name} is damaged: {str(error) or 'its columns do not match the schema'}") from None


class _Checked:
    """What lies before the index."""

    def __init__(self, read: Read, entry: ChunkEntry) -> None:
        self._read, self._size = read, entry.index
        tail = bytes(read(entry.index, entry.bytes - entry.index))
        if _core.crc32c(tail) != entry.checksum:
            raise ValueError("its index does not match the manifest's checksum")
        bits, nodes = struct.unpack_from("<QQ", tail, _MAGIC_BYTES)
        if not 12 <= bits <= 24:
            raise ValueError("its index has an impossible block size")
        self._block, self._checksums = 1 << bits, tail[24 + 56 * nodes :]
        self._last = 0, memoryview(b"")

    def __call__(self, offset: int, size: int) -> memoryview:
        if not 0 <= offset <= offset + size <= self._size:
            raise ValueError("a buffer lies outside its data")
        start, found = self._last
        if not start <= offset <= offset + size <= start + len(found):
            start, end = offset - offset % self._block, min(self._size, offset + size + -(offset + size) % self._block)
            found = memoryview(self._read(start, end - start))
            for place in range(start, end, self._block):
                (checksum,) = struct.unpack_from("<I", self._checksums, 4 * (place // self._block))
                if _core.crc32c(found[place - start :][: self._block]) != checksum:
                    raise ValueError(f"its bytes from {place} on do not match their checksum")
            self._last = start, found
        return found[offset - start :][:size]


class _Batch:
    """The file's one record batch. pyarrow would not leave out the items of a list whose lengths alone are wanted."""

    def __init__(self, read: _Checked, entry: ChunkEntry) -> None:
        self._read, self._entry, self._body = read, entry, _MAGIC_BYTES
        self.kept: list[pa.Buffer] = []
        for _ in ("the schema", "the batch"):
            (size,) = struct.unpack("<4xi", read(self._body, 8))
            message, self._body = read(self._body + 8, size), self._body + 8 + size

        # It is a FlatBuffer. The message's member 2 is the batch, whose members 1 and 2 list its nodes and buffers.
        def number(form: str, place: int) -> int:
            return int(struct.unpack_from(form, message, place)[0])

        def member(table: int, which: int) -> int:
            place = table + number("<H", table - number("<i", table) + 4 + 2 * which)
            return place + number("<I", place)

        batch = member(number("<I", 0), 2)
        self.nodes, self.buffers = (
            list(struct.iter_unpack("<qq", message[start + 4 :][: 16 * number("<I", start)]))
            for start in (member(batch, 1), member(batch, 2))
        )

    def columns(self, own: Node, wanted: Node | None, nodes: Iterator[Any], buffers: Iterator[Any]) -> list[list[int]]:
        rows, nulls = next(nodes)
        if own.dtype and own.shape:  # A list of fixed size, and its elements.
            places = [next(buffers) for _ in range(3)][::2]
            next(nodes)
        else:
            places = [next(buffers) for _ in range(_ARROW_BUFFERS.get(own.kind, 2))]
        if own.dtype:
            places.insert(1, (0, 0))
        found = []
        if wanted:
            places = [] if wanted.kind == "null" else [places[0] if nulls else (0, 0), *places[1:]]
            extents = [number for place in (*places, *[(0, 0)] * 3)[:3] for number in self._extent(*place)]
            found.append([max(rows, 0), *extents, 0, 0, 8, 0, 0, 0, 0, 0])
        inner = dict(zip(wanted.keys or "0", wanted.children, strict=False)) if wanted else {}
        for key, child in zip(own.keys or "0", own.children, strict=False):
            found += self.columns(child, inner.get(key), nodes, buffers)
        return found

    def _extent(self, offset: int, size: int) -> tuple[int, int]:
        if not size:
            return 0, 0
        data = pa.py_buffer(self._read(self._body + offset, size))
        if self._entry.compression:
            (plain,), data = struct.unpack_from("<q", data), data[8:]
            if plain > 2 * self._entry.decoded + 64:
                raise ValueError("a buffer is larger than the manifest says")
            data = data if plain < 0 else pa.Codec(self._entry.compression).decompress(data, plain)
        self.kept.append(data)
        return data.address, data.size
