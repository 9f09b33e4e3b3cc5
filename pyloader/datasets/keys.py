"""Adds the field `__key__`, which rows that come from files have only where it is asked for."""

from __future__ import annotations

import copy

from pyloader.datasets.impl import DatasetImpl, StoredImpl
from pyloader.datasets.joining import JoinedImpl
from pyloader.formats.provider import KEY
from pyloader.schema.types import Optional, Schema, Struct, Text


def with_keys(dataset: DatasetImpl) -> DatasetImpl:
    """The same rows with their keys. Unless all rows have one, it is the dataset itself."""
    kind = dataset.schema.root
    if not isinstance(kind, Struct) or KEY in kind.fields:
        return dataset
    if isinstance(dataset, StoredImpl):
        provider = dataset.provider.with_keys()
        return dataset if provider is dataset.provider else type(dataset)(provider)
    has_whole_rows = isinstance(dataset, JoinedImpl) or [one.schema for one in dataset.inputs] == [dataset.schema]
    inputs = list(map(with_keys, dataset.inputs))
    if not has_whole_rows or not all(KEY in one.schema.keys() for one in inputs):  # noqa: SIM118
        return dataset
    keyed = copy.copy(dataset)
    may_be_null = any(isinstance(one.schema[KEY], Optional) for one in inputs)
    keyed.inputs, keyed.schema = inputs, Schema(kind.replacing({KEY: Optional(Text()) if may_be_null else Text()}))
    return keyed
