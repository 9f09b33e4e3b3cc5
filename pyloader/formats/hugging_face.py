"""Hugging Face datasets. The library is never imported here: a user who has one of its objects has imported it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyloader._util.arguments import overridden
from pyloader.errors import UsageError
from pyloader.formats.arrow import ArrowTables, TableContents
from pyloader.formats.foreign_tables import paths_holding
from pyloader.formats.options import OpenOptions
from pyloader.schema.features import has_recordings, undecodable


def is_dataset(source: object) -> bool:
    library = sys.modules.get("datasets")
    if isinstance(source, getattr(library, "DatasetDict", ())):
        raise UsageError(f"this holds several datasets. Pick one of {list(source)}, as in source['train']")  # type: ignore[call-overload]
    return isinstance(source, getattr(library, "Dataset", ()))


def open_dataset(dataset: Any, options: OpenOptions) -> ArrowTables:
    options.allow("a Hugging Face dataset", "columns")
    if reason := needs_python(dataset, options.columns):
        raise UsageError(f"this Hugging Face dataset cannot be read natively: {reason}. Give it to Loader as it is")
    return ArrowTables("a Hugging Face dataset", functools.partial(_contents, dataset), options.columns)


def needs_python(dataset: Any, columns: Sequence[str] | None = None) -> str:
    """Why only the library itself can give these columns of this dataset, if that is so."""
    if dataset.format["type"] == "custom":
        return "it has a transform"
    if name := overridden(dataset, "datasets", ("__getitem__", "__getitems__", "_getitem", "__len__")):
        return f"its class has a {name} of its own"
    return undecodable(dataset.features.to_dict(), _wanted(dataset, columns))


def decodes_recordings(dataset: Any, columns: Sequence[str] | None) -> bool:
    return has_recordings(dataset.features.to_dict(), _wanted(dataset, columns))


def library_decodes(dataset: Any, columns: Sequence[str] | None) -> bool:
    """Whether its samples hold objects of the library's choice."""
    features, wanted = dataset.features.to_dict(), _wanted(dataset, columns)
    return bool(undecodable(features, wanted)) or has_recordings(features, wanted)


def _wanted(dataset: Any, columns: Sequence[str] | None) -> list[str]:
    holding = {outer for column in columns or () for outer in paths_holding(column)}
    return [name for name in _columns(dataset) if columns is None or name in holding]


def _columns(dataset: Any) -> list[str]:
    form = dataset.format
    return list(dataset.column_names if form["output_all_columns"] or form["columns"] is None else form["columns"])


def _contents(dataset: Any) -> TableContents:
    indices = dataset._indices  # Where select, filter and shuffle keep their result. Nothing public gives it.
    chosen = None if indices is None else np.ascontiguousarray(indices.column(0).to_numpy(), np.uint64)
    formatted = set(_columns(dataset))
    shown = [name for name in dataset.column_names if name in formatted]
    table = dataset.data.table.select(shown)
    features = dataset.features.to_dict()
    return TableContents([("the Hugging Face dataset", table)], features, chosen, in_memory=not dataset.cache_files)
