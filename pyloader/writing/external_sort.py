"""Puts rows in the order of their positions, in bounded memory, through temporary files."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from pyloader._util.arrow import pa
from pyloader.schema.arrow import from_batch, to_batch
from pyloader.schema.projection import Indices, as_source, copier
from pyloader.schema.types import Type

Piece = tuple[Indices, "pa.Array"]  # Positions, and the rows that go there.

MEMORY_BYTES = 64 << 20
_MOST_FILES = 128  # At each level. Two levels take half a terabyte.


class Sorter:
    def __init__(self, kind: Type, folder: str | None) -> None:
        self._kind, self._folder, self._copy = kind, folder, copier(kind, kind)

    def sorted(self, pieces: Iterable[Piece], positions: range, size: float) -> Generator[pa.Array, None, None]:
        """The rows in order. The pieces hold each of these positions once. `size` is a guess at their bytes."""
        loads = self._loads(pieces, len(positions))
        if (first := next(loads, None)) is None:
            return
        if len(first[0]) == len(positions):
            yield self._copy(as_source(first[1], self._kind), np.argsort(first[0]).view(np.uint64))
            return
        each = -(-len(positions) // min(max(2, math.ceil(2 * size / MEMORY_BYTES)), _MOST_FILES))
        parts = [positions[start : start + each] for start in range(0, len(positions), each)]
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=self._folder)) for _ in parts]
            loads, first = itertools.chain([first], loads), None
            self._deal(loads, parts, files)
            for part, file in zip(parts, files, strict=True):
                with file:
                    yield from self.sorted(self._read(file), part, file.seek(0, os.SEEK_END))

    def _loads(self, pieces: Iterable[Piece], rows: int) -> Iterator[Piece]:
        """Joins pieces into loads of about `MEMORY_BYTES`."""
        held, size = [], 0
        for piece in pieces:
            held.append(piece)
            size, rows = size + piece[1].nbytes + 32 * len(piece[0]), rows - len(piece[0])
            if size >= MEMORY_BYTES or not rows:
                load = np.concatenate([one for one, _ in held]), pa.concat_arrays([one for _, one in held])
                held, size = [], 0
                yield load
                del load

    def _deal(self, loads: Iterator[Piece], parts: list[range], files: Sequence[IO[bytes]]) -> None:
        writers: dict[int, pa.RecordBatchStreamWriter] = {}
        for positions, samples in loads:
            numbers = ((positions - np.uint64(parts[0].start)) // np.uint64(len(parts[0]))).astype(np.uint8)
            order, source = np.argsort(numbers, kind="stable").view(np.uint64), as_source(samples, self._kind)
            for number, rows in enumerate(np.split(order, np.cumsum(np.bincount(numbers))[:-1])):
                if len(rows):
                    batch = to_batch(self._copy(source, rows), self._kind).append_column("", pa.array(positions[rows]))
                    if number not in writers:
                        options = pa.ipc.IpcWriteOptions(use_threads=False, allow_64bit=True)
                        writers[number] = pa.ipc.new_stream(files[number], batch.schema, options=options)
                    writers[number].write_batch(batch)
            del samples, source
        for writer in writers.values():
            writer.close()

    def _read(self, file: IO[bytes]) -> Iterator[Piece]:
        file.seek(0)
        for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)):
            last = batch.num_columns - 1
            yield batch.column(last).to_numpy(), from_batch(batch.select(range(last)), self._kind)
