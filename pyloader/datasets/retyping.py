"""Copies a tree of datasets with one field added or changed in all its leaves."""

from __future__ import annotations

import copy
from collections.abc import Callable

from pyloader.datasets.impl import DatasetImpl, StoredImpl
from pyloader.datasets.joining import JoinedImpl
from pyloader.formats.provider import KEY, ChunkProvider
from pyloader.schema.codecs import NUMPY_ARRAY
from pyloader.schema.types import Encoded, Optional, Schema, Struct, Text, Type, members, required


def with_keys(dataset: DatasetImpl) -> DatasetImpl:
    """Adds `__key__`, which rows that come from files have only where it is asked for. All rows must have one."""
    if KEY in dataset.schema.keys():  # noqa: SIM118
        return dataset
    return _with_field(dataset, KEY, Text(), lambda provider: provider.with_keys())


def with_npy_files(dataset: DatasetImpl, name: str) -> DatasetImpl:
    """Gives a field of declared arrays as the .npy files that they come from, if all do. Those can be read in parts."""
    return _with_field(dataset, name, Encoded(NUMPY_ARRAY), lambda provider: provider.with_npy_files(name))


def _with_field(
    dataset: DatasetImpl, name: str, kind: Type, change: Callable[[ChunkProvider], ChunkProvider]
) -> DatasetImpl:
    """The dataset itself, unless `change` gives all its providers that field."""
    root = dataset.schema.root
    if not isinstance(root, Struct) or (name in root.fields and required(root.fields[name]) == kind):
        return dataset
    if isinstance(dataset, StoredImpl):
        provider = change(dataset.provider)
        return dataset if provider is dataset.provider else type(dataset)(provider)
    has_whole_rows = isinstance(dataset, JoinedImpl) or [one.schema for one in dataset.inputs] == [dataset.schema]
    inputs = [_with_field(one, name, kind, change) for one in dataset.inputs]
    found = [(members(one.schema.root) or {}).get(name) for one in inputs]
    if not has_whole_rows or not all(one and required(one) == kind for one in found):
        return dataset
    changed, may_be_null = copy.copy(dataset), any(isinstance(one, Optional) for one in found)
    changed.inputs, changed.schema = inputs, Schema(root.replacing({name: Optional(kind) if may_be_null else kind}))
    return changed
