"""Framed chunks: Arrow's compressed buffers, made of pieces that decode alone. docs/format.md specifies them."""

from __future__ import annotations

import bisect
import itertools
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyloader._util.arrow import pa
from pyloader._util.forks import without_forks

PAGE_BYTES = 1 << 16  # Also the largest block of an LZ4 frame with the head below.
_LZ4_HEAD, _LZ4_END = b"\x04\x22\x4d\x18\x60\x40\x82", bytes(4)  # Independent blocks, and no checksums.
_LZ4_STORED = 1 << 31
_PIECES_AT_ONCE = 128
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _Table:
    """A table of a FlatBuffer that pyarrow has just made."""

    def __init__(self, data: memoryview, reference: int) -> None:
        self._data = data
        self._place = self._follow(reference)
        self._members = self._place - self._load("<i", self._place)

    def _load(self, code: str, place: int) -> int:
        return int(struct.unpack_from(code, self._data, place)[0])

    def _follow(self, place: int) -> int:
        return place + self._load("<I", place)

    def _member(self, number: int) -> int:
        return self._place + self._load("<H", self._members + 4 + 2 * number)

    def table(self, number: int) -> _Table:
        return _Table(self._data, self._member(number))

    def items(self, number: int) -> int:
        """Where the items of a vector begin."""
        return self._follow(self._member(number)) + 4

    def pairs(self, number: int) -> list[tuple[int, int]]:
        start = self.items(number)
        return list(struct.iter_unpack("<qq", self._data[start : start + 16 * self._load("<I", start - 4)]))


def _message_end(data: memoryview, start: int) -> int:
    return start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")


def _batch_message(
    rows: int, nodes: Sequence[tuple[int, int]], buffers: Sequence[tuple[int, int]], body_bytes: int, compression: str
) -> bytes:
    """Arrow's message for a compressed record batch. The comments give each part's place in the FlatBuffer."""
    parts = [
        struct.pack("<I6H", 16, 12, 24, 4, 6, 8, 16),  # 0: the root; 4: the members of a Message.
        struct.pack("<ihBxI4xq", 12, 4, 3, 32, body_bytes),  # 16: the Message, of version 5, with a RecordBatch.
        struct.pack("<6H4x", 12, 24, 16, 4, 8, 12),  # 40: the members of a RecordBatch.
        struct.pack("<i3Iq", 16, 40, 44 + 16 * len(nodes), 20, rows),  # 56: the RecordBatch.
        struct.pack("<3H2xib7x", 6, 8, 4, 8, compression == "zstd"),  # 80: members, and 88: the BodyCompression.
        struct.pack(f"<I{2 * len(nodes)}q4x", len(nodes), *itertools.chain(*nodes)),  # 100
        struct.pack(f"<I{2 * len(buffers)}q", len(buffers), *itertools.chain(*buffers)),
    ]
    return struct.pack("<iI", -1, sum(map(len, parts))) + b"".join(parts)


def _compressed(pieces: Sequence[pa.Buffer], compression: str) -> Iterator[memoryview]:
    """Each piece as a frame of zstd, or a block of LZ4.

    They go through Arrow's writer as batches, since a call of the codec for each would wait as often for the GIL.
    """
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    for first in range(0, len(pieces), _PIECES_AT_ONCE):
        some = pieces[first : first + _PIECES_AT_ONCE]
        table = pa.table({"": pa.chunked_array([pa.Array.from_buffers(pa.uint8(), len(p), [None, p]) for p in some])})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema, options=options) as writer:
            writer.write_table(table)
        stream = memoryview(sink.getvalue()).cast("B")
        message = _message_end(stream, 0)
        for _ in some:
            body, (offset, size) = _message_end(stream, message), _Table(stream, message + 8).table(2).pairs(2)[1]
            found = stream[body + offset + 8 : body + offset + size]
            assert compression == "zstd" or found[: len(_LZ4_HEAD)] == _LZ4_HEAD
            yield found if compression == "zstd" else found[len(_LZ4_HEAD) : -len(_LZ4_END)]
            message = body + offset + size + -size % 8


def frame(
    plain: pa.Buffer, footer_start: int, columns: Sequence[Sequence[int]], compression: str
) -> tuple[bytearray, bytes, bytes]:
    """Compresses an Arrow file with these columns: gives what comes before the index, its frames, and the footer."""
    data = memoryview(plain).cast("B")
    message = _message_end(data, 8)
    body, batch = _message_end(data, message), _Table(data, message + 8).table(2)
    nodes, buffers, size = batch.pairs(1), batch.pairs(2), footer_start - len(_END_OF_STREAM) - body
    starts = {offset: length for offset, length in buffers if length}
    cuts = sorted({*range(0, size, PAGE_BYTES), *starts, *map(sum, starts.items()), size})
    pieces = [plain[body + begin : body + end] for begin, end in itertools.pairwise(cuts)]

    new_body = message + len(_batch_message(0, nodes, buffers, 0, compression))
    head, end = (_LZ4_HEAD, _LZ4_END) if compression == "lz4" else (b"", b"")
    file, table, stored, buffer, begin = bytearray(data[:message]).ljust(new_body, b"\0"), [], {}, 0, 0
    for (place, stop), piece in zip(itertools.pairwise(cuts), _compressed(pieces, compression), strict=True):
        if place in starts:
            file += bytes(-len(file) % 8)
            buffer, begin = place, len(file)
            file += struct.pack("<q", starts[place]) + head
        table += [place, len(file), len(piece)]
        file += piece
        if stop == buffer + starts[buffer]:  # Any piece up to the next buffer is padding, which Arrow does not see.
            file += end
            stored[buffer] = begin - new_body, len(file) - begin
    file += bytes(-len(file) % 8)

    body_bytes, rows = len(file) - new_body, columns[0][0]
    moved = [stored[offset] if length else (0, 0) for offset, length in buffers]
    file[message:new_body] = _batch_message(rows, nodes, moved, body_bytes, compression)
    file += _END_OF_STREAM
    footer = bytearray(data[footer_start:])
    block = _Table(data[footer_start:], 0).items(3)
    footer[block : block + 24] = struct.pack("<qi4xq", message, new_body - message, body_bytes)

    words = [PAGE_BYTES, size, len(columns), len(pieces)]
    for column in columns:
        words.append(column[0])
        for offset, length in (column[1:3], column[3:5], column[5:7]):
            words += [offset - body, length] if length else [0, 0]
    return file, np.array(words + table, "<u8").tobytes(), bytes(footer)


@dataclass(frozen=True)
class Frames:
    """Where the pieces of a chunk lie. Its views hold numbers, and unlike numpy's arrays never drop the GIL."""

    compression: str
    page_bytes: int
    places: memoryview  # Of each piece when decoded, and then their end.
    begins: memoryview  # In the file.
    ends: memoryview

    @classmethod
    def parse(cls, data: memoryview, compression: str, covered: int) -> tuple[Frames, list[list[int]]]:
        """Also gives the nodes. Raises `ValueError` unless they are sound, and lie in the first `covered` bytes."""
        words = np.frombuffer(data, "<u8", len(data) // 8)
        page_bytes, size, node_count, count = words[:4].tolist() if len(words) >= 4 else [1] * 4
        if 4 + 7 * node_count + 3 * count > len(words):
            raise ValueError("its index is cut short")
        nodes = words[4:][: 7 * node_count].reshape(-1, 7).tolist()
        table = words[4 + 7 * node_count :][: 3 * count].reshape(-1, 3)
        if page_bytes not in (1 << bits for bits in range(12, 25)) or size > count * page_bytes:
            raise ValueError("its index has an impossible size")
        if any(node[at] + node[at + 1] > size for node in nodes for at in (1, 3, 5)):
            raise ValueError("its index points outside its data")
        places, begins, ends = np.append(table[:, 0], np.uint64(size)), table[:, 1].copy(), table[:, 1] + table[:, 2]
        in_order = (places[:-1] < places[1:]).all() and (begins < ends).all() and (ends[:-1] <= begins[1:]).all()
        pages = np.count_nonzero(places[:-1] % np.uint64(page_bytes) == 0)
        if not in_order or (ends > covered).any() or pages != -(-size // page_bytes):
            raise ValueError("its index lists impossible pieces")
        return cls(compression, page_bytes, places.data, begins.data, ends.data), nodes

    @property
    def size(self) -> int:
        return self.places[-1]

    def pieces(self, offset: int, size: int) -> range:
        """Those of some whole pages."""
        return range(bisect.bisect_left(self.places, offset), bisect.bisect_left(self.places, offset + size))

    def stored(self, pieces: range) -> tuple[int, int]:
        """The range of the file that holds them."""
        return self.begins[pieces[0]], self.ends[pieces[-1]]

    def decode(self, pieces: range, stored: memoryview) -> pa.Buffer:
        """Raises `ValueError` or `OSError` if they do not decode to their size."""
        base, end = self.stored(pieces)
        gaps = [number for number in pieces[1:] if self.begins[number] != self.ends[number - 1]]
        bounds = zip([base, *(self.begins[n] for n in gaps)], [*(self.ends[n - 1] for n in gaps), end], strict=True)
        runs: list[Any] = [stored[begin - base : stop - base] for begin, stop in bounds]
        size, mark = self.places[pieces.stop] - self.places[pieces.start], b""
        if self.compression == "lz4":
            # pyarrow does not say how much LZ4 has decoded. So a mark, which no earlier buffer held, comes last.
            mark = time.monotonic_ns().to_bytes(8, "little")
            runs = [_LZ4_HEAD, *runs, struct.pack("<I", _LZ4_STORED | len(mark)), mark, _LZ4_END]
        with without_forks():
            whole = pa.Codec(self.compression).decompress(b"".join(runs) if runs[1:] else runs[0], size + len(mark))
        if bytes(memoryview(whole)[size:]) != mark:
            raise ValueError("a piece is shorter than its index says")
        return whole[:size]
