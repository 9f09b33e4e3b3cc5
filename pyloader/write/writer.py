"""Writes a dataset from one process."""

from __future__ import annotations

import os
import warnings
import weakref
from types import TracebackType
from typing import Any

from pyloader._arguments import byte_count
from pyloader.errors import SchemaError, UsageError
from pyloader.schema.infer import settle
from pyloader.schema.misfit import Misfit
from pyloader.schema.types import Nothing, Schema, Type
from pyloader.store.transaction import Transaction, local_folder, storage_errors
from pyloader.write.chunker import Chunker, bring_up_to_date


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
        mode: "create" refuses an existing dataset; "append" adds to it; "overwrite" replaces it.
        durable: Whether to flush to disk before publishing, so that the dataset also survives a power cut.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        schema: Any = None,
        chunk_bytes: int | str = "64MB",
        mode: str = "create",
        durable: bool = True,
    ) -> None:
        limit = byte_count("chunk_bytes", chunk_bytes)
        schema = None if schema is None else Schema(schema)
        self._transaction = Transaction(local_folder(output_dir), mode, durable=durable)
        try:
            self._chunker = Chunker(self._transaction.staging, declared_type(schema, self._transaction), limit)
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
            self._cut()

    def _cut(self) -> None:
        try:
            with storage_errors(self._transaction.folder):
                self._chunker.cut()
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
                chunks = [bring_up_to_date(self._transaction.staging, chunk, kind) for chunk in staged]
            self._transaction.commit(Schema(kind), chunks)
        finally:
            self.abort()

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
