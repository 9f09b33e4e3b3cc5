"""Hugging Face datasets. The library is never imported here: a user who has one of its objects has imported it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pyloader.errors import UsageError
from pyloader.origins.tables import Content
from pyloader.schema.survey import Feature, feature_name


def is_dataset(source: object) -> bool:
    library = sys.modules.get("datasets")
    if isinstance(source, getattr(library, "DatasetDict", ())):
        raise UsageError(f"this holds several datasets. Pick one of {list(source)}, as in source['train']")  # type: ignore[call-overload]
    return isinstance(source, getattr(library, "Dataset", ()))


def needs_python(dataset: Any) -> str:
    """Why only the library itself can give this dataset's samples, if that is so."""
    if dataset.format["type"] == "custom":
        return "it has a transform"
    decoded = {name for key in _columns(dataset) for name in _decoded(dataset.features.to_dict()[key])} - {"Image"}
    return f"it decodes {min(decoded)} values" if decoded else ""


def _columns(dataset: Any) -> list[str]:
    form = dataset.format
    return list(dataset.column_names if form["output_all_columns"] or form["columns"] is None else form["columns"])


def _decoded(feature: Feature) -> Iterator[str]:
    if feature_name(feature) and feature.get("decode"):
        yield feature_name(feature)
    for member in feature.values() if isinstance(feature, Mapping) else feature if isinstance(feature, list) else ():
        yield from _decoded(member)


def of_dataset(dataset: Any) -> Content:
    indices = dataset._indices  # Where select, filter and shuffle keep their result. Nothing public gives it.
    chosen = None if indices is None else np.ascontiguousarray(indices.column(0).to_numpy(), np.uint64)
    shown = [name for name in dataset.column_names if name in _columns(dataset)]
    return Content([("the Hugging Face dataset", dataset.data.table.select(shown))], dataset.features.to_dict(), chosen)
