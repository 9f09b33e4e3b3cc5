"""Writes a dataset from one process."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any

from pyloader._arguments import one_of
from pyloader.errors import SchemaError, UsageError
from pyloader.schema.infer import settle
from pyloader.schema.misfit import Misfit
from pyloader.schema.types import Nothing, Schema, Type
from pyloader.store.transaction import Transaction, local_folder, storage_errors
from pyloader.write.chunker import Chunker, Shelf, Staged
from pyloader.write.columns import as_columns, encode_columns
from pyloader.write.encoder import Encoder
from pyloader.write.widen import RowMisfit


def declared_type(schema: Schema | None, transaction: Transaction) -> Type | None:
    """The type that samples must fit: that of the dataset being appended to, else the user's, else none."""
    stored = transaction.base.schema if transaction.base else None
    if stored is None or isinstance(stored.root, Nothing):
        return schema.root if schema else None
    if schema and schema != stored:
        raise SchemaError(f"cannot append with {schema}: {transaction.folder} has {stored}")
    return stored.root


class Writer:
    """Writes samples to a folder, checking each against the schema. Nothing is published until it closes.

    Args:
        output_dir: The dataset's folder. It is created if need be.
        schema: A `Schema` or a plain dict of types. Without one, it is inferred from all samples.
        chunk_bytes: The size at which a chunk file ends.
        compression: None, "zstd" or "lz4".
        mode: "create" refuses an existing dataset; "append" adds to it; "overwrite" replaces it.
        durable: Whether to flush to disk before publishing, so that the dataset also survives a power cut.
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
    ) -> None:
        if mode == "resume":
            raise UsageError('mode="resume" belongs to optimize, which knows which inputs are unfinished')
        one_of("mode", mode, ("create", "append", "overwrite"))
        shelf = Shelf.checked(chunk_bytes, compression)
        schema = None if schema is None else Schema(schema)
        self._transaction = Transaction(local_folder(output_dir), mode, durable=durable)
        try:
            declared = declared_type(schema, self._transaction)
            self._shelf = replace(shelf, folder=self._transaction.staging)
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
            with storage_errors(self._transaction.folder):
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
            with storage_errors(self._transaction.folder):
                staged = self._chunker.finish()
                kind = settle(self._chunker.encoder.type)
                chunks = [chunk if chunk.has_type(kind) else self._rewrite(chunk, kind) for chunk in staged]
            self._transaction.commit(Schema(kind), [chunk.entry for chunk in chunks], self._shelf.folder)
        finally:
            self.abort()

    def _rewrite(self, chunk: Staged, kind: Type) -> Staged:
        rewritten = self._shelf.stage(self._shelf.read(chunk, kind), kind)
        (self._shelf.folder / chunk.entry.name).unlink()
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
        warnings.warn(f"the Writer for {transaction.folder} was never closed, so it published nothing", stacklevel=1)
