"""`concat`, and what our functions make of the datasets that they are given."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from pyloader._util.arrow import is_table
from pyloader.datasets.dataset import open_columns
from pyloader.datasets.joining import ConcatImpl
from pyloader.datasets.mapping import check_unmapped
from pyloader.datasets.native import NativeDataset, impl_of, is_native, stored_rows
from pyloader.datasets.rows import as_rows
from pyloader.datasets.streams.stream import Streamed
from pyloader.datasets.views import FixedRows, View, refuse_redrawn
from pyloader.errors import UsageError
from pyloader.formats.hugging_face import is_dataset


def concat(datasets: Iterable[Any]) -> FixedRows:
    """The rows of each dataset in turn. They need the same fields and types, but for the width of integers.

    Integers of different widths become `int64`, or `uint64` if one has that type and none has a sign. The labels that
    you read need the same class names.
    """
    sources = [fixed_rows(source, "concat") for source in several(datasets, "concat")]
    if isinstance(datasets, Mapping) or not sources:
        raise UsageError("concat takes a list of one or more datasets")
    return FixedRows(ConcatImpl([impl_of(source) for source in sources if len(source)] or [impl_of(sources[0])]))


def several(datasets: Any, user: str) -> list[Any]:
    check_unmapped(datasets, user)
    alone = isinstance(datasets, NativeDataset | Streamed | Subset | ConcatDataset | str | os.PathLike)
    if alone or is_table(datasets) or is_dataset(datasets) or not isinstance(datasets, Iterable):
        raise UsageError(f"{user} takes a list of datasets")
    return list(datasets)


def _wrapped(source: Any) -> list[Any]:
    """What torch's own `Subset` or `ConcatDataset` holds. `a + b + c` nests these too deep for recursion."""
    return [source.dataset] if type(source) is Subset else source.datasets if type(source) is ConcatDataset else []


def could_be_a_view(source: Any) -> bool:
    """Whether it is torch's own `Subset` or `ConcatDataset`, with nothing but fixed rows of ours behind it."""
    behind = list(_wrapped(source))
    for one in behind:
        behind += _wrapped(one)
    return bool(behind) and all(_wrapped(one) or (isinstance(one, FixedRows) and is_native(one)) for one in behind)


def native_rows(source: Any, user: str, columns: Sequence[str] | None = None) -> NativeDataset:
    """Whatever the function `user` was given, as a dataset of ours. One that is opened here may have only `columns`."""
    wrappers = []
    while inner := _wrapped(source):
        wrappers.append(source)
        source = inner[0]
    check_unmapped(source, user)
    if isinstance(source, Streamed):
        raise UsageError(
            f"{user} needs rows that can be indexed, and got a stream. Pack each stream before you mix it; join "
            "streams with mix; and to store one, give its samples to a Writer"
        )
    dataset = source if isinstance(source, NativeDataset) else open_columns(source, columns)
    stored_rows(dataset, user)
    for wrapper in reversed(wrappers):
        first, *others = (fixed_rows(one, user, columns) for one in (dataset, *_wrapped(wrapper)[1:]))
        is_subset = type(wrapper) is Subset
        dataset = View(first, as_rows(wrapper.indices, len(first))) if is_subset else concat([first, *others])
    return dataset


def fixed_rows(source: Any, user: str, columns: Sequence[str] | None = None) -> FixedRows:
    """As `native_rows`, but it refuses a dataset that has other rows in each epoch."""
    dataset = native_rows(source, user, columns)
    if not isinstance(dataset, FixedRows):
        refuse_redrawn(dataset, user)
    return dataset
