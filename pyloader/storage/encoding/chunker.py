"""Cuts a stream of samples into chunk files."""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.schema.infer import settle
from pyloader.schema.operations import exact_key
from pyloader.schema.types import Type
from pyloader.storage.chunk_file import parse_chunk, write_chunk
from pyloader.storage.encoding.encoder import Encoder
from pyloader.storage.encoding.widen import widen
from pyloader.storage.manifest import ChunkEntry
from pyloader.storage.staging import Staging


@dataclass(frozen=True)
class Staged:
    """A chunk file that is not yet published, and the type that inference had reached when it was written."""

    entry: ChunkEntry
    type: Type

    def has_type(self, kind: Type) -> bool:
        return bool(exact_key(self.type) == exact_key(kind))


@dataclass(frozen=True)
class ChunkSink:
    """Where and how chunks are staged."""

    chunk_bytes: int
    compression: str | None
    staging: Staging

    def stage(self, samples: pa.Array, kind: Type) -> Staged:
        return Staged(self.staging.put_chunk(lambda path: write_chunk(path, samples, kind, self.compression)), kind)

    def read(self, chunk: Staged, kind: Type) -> pa.Array:
        whole, name = self.staging.get_chunk(chunk.entry), f"{self.staging.place}/{chunk.entry.name}"
        return widen(parse_chunk(whole, name, chunk.entry, chunk.type), chunk.type, kind)

    def recut(self, chunks: Iterable[Staged], kind: Type, chunk_bytes: int) -> list[Staged]:
        """The same samples in new chunks, of this type."""
        with Chunker(replace(self, chunk_bytes=chunk_bytes), Encoder(kind, inferring=False)) as chunker:
            for chunk in chunks:
                chunker.extend(self.read(chunk, kind), borrowed=False)
            return chunker.finish()


class Chunker:
    """Cuts samples into chunks. A thread writes each chunk while the next one fills.

    A chunk ends with the sample that brings it to `chunk_bytes`. One that large by itself gets a chunk of its own.
    """

    def __init__(self, sink: ChunkSink, encoder: Encoder) -> None:
        self.encoder, self.chunk_bytes = encoder, sink.chunk_bytes
        self._sink = sink
        self._chunks: list[Staged] = []
        self._failure: BaseException | None = None
        # Held while a chunk is written. Unlike a wait for a `Future`, a wait for this may be interrupted at any point.
        self._busy = threading.Lock()

    def extend(self, samples: pa.Array, *, borrowed: bool) -> None:
        """Adds samples of the encoder's type. If their memory is `borrowed`, it is free again when this returns."""
        lent = False
        while len(samples) and samples.nbytes >= (room := self.chunk_bytes - self.encoder.held_bytes):
            count = 1 + bisect.bisect_left(range(1, len(samples)), room, key=lambda n: samples[:n].nbytes)
            lent = borrowed and self.encoder.empty  # Else they are copied, to join those before them.
            self.encoder.extend(samples[:count])
            self.cut()
            samples = samples[count:]
        if len(samples):
            self.encoder.extend(pa.concat_arrays([samples]) if borrowed else samples)
        if lent:
            self._collect()

    def cut(self) -> None:
        """Ends the chunk that is filling."""
        if self.encoder.empty:
            return
        samples, kind = self.encoder.take(), settle(self.encoder.type)
        if len(samples) > 1 and samples[-1:].nbytes >= self.chunk_bytes:
            self._write(samples[:-1], kind)
            samples = samples[-1:]
        self._write(samples, kind)

    def _write(self, samples: pa.Array, kind: Type) -> None:
        self._collect()
        _core.call_whole(functools.partial(self._start_thread, samples, kind))

    def _start_thread(self, samples: pa.Array, kind: Type) -> None:
        busy = threading.Lock()
        busy.acquire()
        threading.Thread(target=self._stage, args=(samples, kind, busy), name="pyloader-write", daemon=False).start()
        self._busy = busy

    def _stage(self, samples: pa.Array, kind: Type, busy: threading.Lock) -> None:
        try:
            self._chunks.append(self._sink.stage(samples, kind))
        except BaseException as error:
            self._failure = error
        busy.release()

    def _collect(self) -> None:
        self.wait()
        if self._failure:
            raise self._failure

    def finish(self) -> list[Staged]:
        self.cut()
        self._collect()
        return self._chunks

    def wait(self) -> None:
        """Waits until no chunk is being written."""
        with self._busy:
            pass

    def __enter__(self) -> Chunker:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
