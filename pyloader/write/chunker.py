"""Cuts a stream of samples into chunk files."""

from __future__ import annotations

import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from pyloader.schema.serial import to_json
from pyloader.schema.types import Type
from pyloader.store.chunk_file import read_chunk, write_chunk
from pyloader.store.manifest import ChunkEntry
from pyloader.write.encoder import Encoder
from pyloader.write.widen import widen


@dataclass(frozen=True)
class Staged:
    """A chunk file that is not yet published, and the type that inference had reached when it was written."""

    entry: ChunkEntry
    type: Type


def stage(folder: Path, samples: pa.Array, kind: Type) -> Staged:
    return Staged(write_chunk(folder / f"{secrets.token_hex(8)}.part", samples, kind), kind)


def bring_up_to_date(folder: Path, chunk: Staged, kind: Type) -> ChunkEntry:
    """Rewrites a chunk from before the type last widened."""
    if to_json(chunk.type) == to_json(kind):
        return chunk.entry
    path = folder / chunk.entry.name
    entry = stage(folder, widen(read_chunk(path, chunk.type), chunk.type, kind), kind).entry
    path.unlink()
    return entry


class Chunker:
    """A chunk ends with the sample that brings it to `chunk_bytes`. One that large by itself gets a chunk of its own.

    A thread writes each chunk while the next one fills, so two are in memory at most.
    """

    def __init__(self, folder: Path, declared: Type | None, chunk_bytes: int) -> None:
        self.encoder = Encoder(declared)
        self.chunk_bytes = chunk_bytes
        self._folder = folder
        self._chunks: list[Staged] = []
        self._thread = ThreadPoolExecutor(1, "pyloader-write")
        self._writing: Future[Staged] | None = None

    def cut(self) -> None:
        """Ends the chunk that is filling."""
        if not (held := self.encoder.take()):
            return
        samples, kind = held
        if len(samples) > 1 and samples[-1:].nbytes >= self.chunk_bytes:
            self._write(samples[:-1], kind)
            samples = samples[-1:]
        self._write(samples, kind)

    def _write(self, samples: pa.Array, kind: Type) -> None:
        self._wait()
        self._writing = self._thread.submit(stage, self._folder, samples, kind)

    def _wait(self) -> None:
        if self._writing:
            self._chunks.append(self._writing.result())
            self._writing = None

    def finish(self) -> list[Staged]:
        self.cut()
        self._wait()
        return self._chunks

    def close(self) -> None:
        self._thread.shutdown()
