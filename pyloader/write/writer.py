"""Writes a dataset from one process."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

from pyloader.base.arguments import one_of
from pyloader.errors import UsageError
from pyloader.schema.infer import settle
from pyloader.schema.misfit import Misfit
from pyloader.schema.types import Nothing, Schema, Type
from pyloader.store.manifest import Manifest
from pyloader.store.transaction import Transaction, storage_errors
from pyloader.write.chunker import Chunker, Shelf, Staged
from pyloader.write.columns import as_columns, encode_columns
from pyloader.write.destination import Destination
from pyloader.write.encoder import Encoder
from pyloader.write.widen import RowMisfit


class Writer:
    """Writes samples to a folder, checking each against the schema. Nothing is published until it closes.

    Args:
        output_dir: The dataset's folder, which is created if need be, or its URL.
        schema: A `Schema` or a plain dict of types. Without one, it is inferred from all samples.
        chunk_bytes: The size at which a chunk file ends.
        compression: None, "zstd" or "lz4".
        mode: "create" refuses an existing dataset; "append" adds to it; "overwrite" replaces it.
        durable: Whether to flush to disk before publishing, so that the dataset also survives a power cut.
        metadata: A dict that JSON can hold, kept as `Dataset.metadata`. An append adds to the one that is there.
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
            self._shelf = Shelf(to.chunk_bytes, to.compression, self._transaction.staging)
            self._chunker = Chunker(self._shelf, Encoder(declared or Nothing(), inferring=declared is None))
        except BaseException:
            self._transaction.close()
            raise
        self._offered = 0
        self._ended = ""  # Why no more can be written.
        self._forgotten = weakref.finalize(self, _discard_unclosed, self._chunker, self._transaction, os.getpid())

    def write(self, sample: object) -> None:
        """Adds one sample. One that does not fit raises `SchemaError` and is not stored; the writer stays usable."""
        if self._ended:
            raise UsageError(self._ended)
        self._offered += 1
        try:
            held = self._chunker.encoder.append(sample)
        except Misfit as misfit:
            raise misfit.at(f"sample {self._offered - 1}") from None
        if held >= self._chunker.chunk_bytes:
            with self._storing():
                self._chunker.cut()

    def write_batch(self, columns: Any) -> None:
        """Adds the rows of a dict of columns, or of an Arrow table. If one does not fit, none is stored."""
        if self._ended:
            raise UsageError(self._ended)
        (columns, rows), encoder, first = as_columns(columns), self._chunker.encoder, self._offered
        if not rows:
            return
        self._offered += rows
        try:
            samples, kind = encode_columns(columns, rows, encoder.type, inferring=encoder.inferring)
            if kind != encoder.type:
                encoder.widen_to(kind)
        except RowMisfit as error:
            raise error.misfit.at(f"sample {first + error.row}") from None
        except Misfit as misfit:
            raise misfit.at(f"sample {first}") from None
        with self._storing():
            self._chunker.extend(samples, borrowed=True)

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            with storage_errors(self._transaction.place):
                yield
        except BaseException:
            self._end("this writer failed to store a chunk, and has published nothing")
            raise

    def close(self) -> None:
        """Publishes the dataset."""
        if self._ended == _CLOSED:
            return
        if self._ended:
            raise UsageError(self._ended)
        try:
            with storage_errors(self._transaction.place):
                staged = self._chunker.finish()
                kind = settle(self._chunker.encoder.type)
                chunks = [chunk if chunk.has_type(kind) else self._rewrite(chunk, kind) for chunk in staged]
            self._transaction.commit(
                Manifest(Schema(kind), (), self._to.metadata), [chunk.entry for chunk in chunks], self._shelf.staging
            )
        finally:
            self.abort()

    def _rewrite(self, chunk: Staged, kind: Type) -> Staged:
        rewritten = self._shelf.stage(self._shelf.read(chunk, kind), kind)
        self._shelf.staging.remove_chunk(chunk.entry)
        return rewritten

    def abort(self) -> None:
        """Drops all that was written, unless it is published already."""
        self._end(_CLOSED)

    def _end(self, reason: str) -> None:
        self._ended = reason
        self._forgotten.detach()
        self._chunker.close()
        self._transaction.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


_CLOSED = "this writer is closed"


def _discard_unclosed(chunker: Chunker, transaction: Transaction, owner: int) -> None:
    if os.getpid() == owner:
        chunker.close()
        transaction.close()
        warnings.warn(f"the Writer for {transaction.place} was never closed, so it published nothing", stacklevel=1)
