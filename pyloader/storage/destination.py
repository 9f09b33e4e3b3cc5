"""The options that `Writer` and `optimize` share, checked before anything is touched."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from pyloader._util.arguments import byte_count, one_of
from pyloader._util.arrow import pa
from pyloader.errors import SchemaError, UsageError
from pyloader.schema.arrow_inference import features_of
from pyloader.schema.features import ClassNames, class_names, common_names, in_metadata
from pyloader.schema.types import Nothing, Schema, Type, check_limits
from pyloader.storage.commit import FolderTransaction, Transaction
from pyloader.storage.manifest import COMPRESSIONS
from pyloader.storage.remote.commit import RemoteTransaction
from pyloader.storage.remote.store import Store
from pyloader.storage.remote.urls import is_url, local_path


class Destination:
    def __init__(
        self,
        place: str | os.PathLike[str],
        schema: Any,
        chunk_bytes: int | str,
        compression: str | None,
        metadata: Mapping[str, Any] | None,
        storage_options: Mapping[str, Any] | None,
        durable: bool,
    ) -> None:
        one_of("compression", compression, COMPRESSIONS)
        self.chunk_bytes, self.compression = byte_count("chunk_bytes", chunk_bytes), compression
        self.schema, self.metadata = None if schema is None else Schema(schema), _as_json(metadata or {})
        if self.schema:
            check_limits(self.schema.root, stored=True)
        self._target = Store(str(place), storage_options) if is_url(place) else local_path(place)
        self._durable = durable
        self._classes: ClassNames = {}
        if storage_options is not None and not is_url(place):
            raise UsageError("storage_options belong to a URL, and this is a local folder")
        if not durable and is_url(place):
            raise UsageError("durable=False belongs to a local folder: a store decides that itself")

    def begin(self, mode: str) -> Transaction:
        if isinstance(self._target, Store):
            return RemoteTransaction(self._target, mode)
        return FolderTransaction(self._target, mode, durable=self._durable)

    def declared_type(self, transaction: Transaction) -> Type | None:
        """The type that samples must fit: that of the dataset being appended to, else the user's, else none."""
        stored = transaction.base.schema if transaction.base else None
        classes = transaction.base.metadata.get("classes") if transaction.base else None
        if classes and self.metadata.get("classes", classes) != classes:
            raise SchemaError(f"cannot append: {transaction.place} has other classes, so its labels mean other things")
        parts = [(transaction.place, transaction.base.metadata)] if transaction.base else []
        parts.append(("the metadata", self.metadata))
        self._classes = common_names((name, in_metadata(metadata)) for name, metadata in parts)
        if stored is None or isinstance(stored.root, Nothing):
            return self.schema.root if self.schema else None
        if self.schema and self.schema != stored:
            raise SchemaError(f"cannot append with {self.schema}: {transaction.place} has {stored}")
        return stored.root

    def check_classes(self, table: pa.Schema) -> None:
        """Raises if the labels of a table that is about to be added mean other things than those so far."""
        if names := class_names(features_of(table), table.names):
            self._classes = common_names([("the dataset so far", self._classes), ("this table", names)])


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps({**metadata}, allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a dict that JSON can hold: {error}") from None
