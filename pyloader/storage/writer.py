"""Writes a dataset from one process."""

from __future__ import annotations

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pyloader._util.arguments import one_of
from pyloader._util.arrow import is_table, pa
from pyloader.errors import UsageError
from pyloader.schema.infer import settle
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.types import Nothing, Schema, Type
from pyloader.storage.commit import Transaction, storage_errors
from pyloader.storage.destination import Destination
from pyloader.storage.encoding.chunker import Chunker, ChunkSink, Staged
from pyloader.storage.encoding.column_checks import Column, as_columns, encode_columns, fit
from pyloader.storage.encoding.encoder import Encoder
from pyloader.storage.encoding.widen import RowMismatch
from pyloader.storage.manifest import Manifest


class Writer:
    """Writes samples to a folder, checking each against the schema. Nothing is published until it closes.

    `write` copies a sample, so you may refill its arrays. Threads may share a writer, and a second writer on the same
    folder is refused. After Ctrl-C you can usually still close the writer; if the interrupt struck while it was
    storing, every later call says so.

    Keep one `compression` for all appends. A dataset that mixes compressed and plain chunks, or that has compressed
    chunks of format 1, is decoded a whole chunk at a time. `save` writes it anew.

    Args:
        output_dir: The dataset's folder, which is created if need be, or its URL.
        schema: A `Schema` or a plain dict of types. Without one, it is inferred from all samples.
        chunk_bytes: A chunk file ends with the sample that brings it to this size, before compression. A sample that is
            this large by itself gets a chunk of its own. About three chunks are in memory at most.
        compression: None, "zstd" or "lz4". Columns are compressed in pieces of 64 KiB, which decode alone.
        mode: "create" refuses an existing dataset. "append" adds samples that fit its schema. "overwrite" replaces it,
            and deletes only the files that its manifest lists.
        durable: Whether to flush to disk before publishing, so that the dataset also survives a power cut.
        metadata: A dict that JSON can hold, kept as `Dataset.metadata`. An append adds to it, but may not change
            "classes", which maps a field to the names of its values.
        storage_options: For a URL: credentials, endpoint, timeout and attempts.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        schema: Any = None,
        chunk_bytes: int | str = "64MB",
        compression: str | None = None,
        mode: str = "create",
        durable: bool = True,
        metadata: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if mode == "resume":
            raise UsageError('mode="resume" belongs to optimize, which knows which inputs are unfinished')
        one_of("mode", mode, ("create", "append", "overwrite"))
        self._to = to = Destination(output_dir, schema, chunk_bytes, compression, metadata, storage_options, durable)
        self._transaction = to.begin(mode)
        try:
            declared = to.declared_type(self._transaction)
            self._sink = ChunkSink(to.chunk_bytes, to.compression, self._transaction.staging)
            self._chunker = Chunker(self._sink, Encoder(declared or Nothing(), inferring=declared is None))
        except BaseException:
            self._transaction.close()
            raise
        self._offered = 0
        self._ended = ""  # Why no more can be written. It is set during each step that must not be left half done.
        self._aborted = False
        self._turn = threading.RLock()
        self._forgotten = weakref.finalize(self, _discard_unclosed, self._chunker, self._transaction, os.getpid())

    def write(self, sample: object) -> None:
        """Adds one sample. One that does not fit raises `SchemaError` and is not stored; the writer stays usable."""
        with self._turn:
            if self._ended:
                raise UsageError(self._ended)
            self._offered += 1
            try:
                held = self._chunker.encoder.append(sample)
            except TypeMismatch as mismatch:
                raise mismatch.at(f"sample {self._offered - 1}") from None
            if held >= self._chunker.chunk_bytes:
                self._chunker.wait()  # Out here, an interrupt costs nothing.
                self._store(self._chunker.cut)

    def write_batch(self, columns: Any) -> None:
        """Adds the rows of a dict of columns, or of an Arrow table. If one does not fit, none is stored."""
        with self._turn:
            if self._ended:
                raise UsageError(self._ended)
            if is_table(columns):
                self._to.check_classes(columns.schema)
            columns, rows = as_columns(columns)
            self._write_rows(rows, functools.partial(encode_columns, columns, rows))

    def _write_rows(self, rows: int, encode: Callable[..., Column]) -> None:
        """`encode` takes the type so far and `inferring`, and gives the samples and their type."""
        encoder, first = self._chunker.encoder, self._offered
        if not rows:
            return
        self._offered += rows
        try:
            samples, kind = encode(encoder.type, inferring=encoder.inferring)
            if kind != encoder.type:
                encoder.widen_to(kind)
        except RowMismatch as error:
            raise error.mismatch.at(f"sample {first + error.row}") from None
        except TypeMismatch as mismatch:
            raise mismatch.at(f"sample {first}") from None
        self._store(functools.partial(self._chunker.extend, samples, borrowed=True))

    def _store(self, step: Callable[[], None]) -> None:
        try:
            self._ended = "this writer failed to store a chunk, or was interrupted at it, and has published nothing"
            with storage_errors(self._transaction.place):
                step()
            self._ended = ""
        finally:
            if self._ended:
                self._release()

    def close(self) -> None:
        """Publishes every sample that was accepted, or raises. After an abort it does nothing."""
        with self._turn:
            try:
                if not self._ended:
                    self._ended = "this writer failed or was interrupted as it closed, and may have published nothing"
                    self._publish()
                    self._ended = _CLOSED
            finally:
                self._release()
            if self._ended != _CLOSED:
                raise UsageError(self._ended)

    def _publish(self) -> None:
        with storage_errors(self._transaction.place):
            staged = self._chunker.finish()
            kind = settle(self._chunker.encoder.type)
            chunks = [chunk if chunk.has_type(kind) else self._rewrite(chunk, kind) for chunk in staged]
        self._transaction.commit(
            Manifest(Schema(kind), metadata=self._to.metadata), [chunk.entry for chunk in chunks], self._sink.staging
        )

    def _rewrite(self, chunk: Staged, kind: Type) -> Staged:
        rewritten = self._sink.stage(self._sink.read(chunk, kind), kind)
        self._sink.staging.remove_chunk(chunk.entry)
        return rewritten

    def abort(self) -> None:
        """Drops all that was written, unless it is published already."""
        with self._turn:
            self._ended, self._aborted = self._ended or _CLOSED, True
            self._release()

    def _release(self) -> None:
        self._forgotten.detach()
        self._chunker.wait()
        self._transaction.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and not self._aborted:
            self.close()
        else:
            self.abort()


_CLOSED = "this writer is closed"


def write_arrays(writer: Writer, pieces: Iterable[pa.Array], kind: Type) -> None:
    """Adds rows that are laid out as in our chunks, under the type `kind`."""
    with storage_errors(writer._transaction.place):
        for samples in pieces:
            writer._write_rows(len(samples), functools.partial(fit, (samples, kind)))


def _discard_unclosed(chunker: Chunker, transaction: Transaction, owner: int) -> None:
    if os.getpid() == owner:
        chunker.wait()
        transaction.close()
        warnings.warn(f"the Writer for {transaction.place} was never closed, so it published nothing", stacklevel=1)
