"""Datasets end to end; and what our functions make of the datasets that they are given."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from pyloader._util.arrow import is_table
from pyloader.datasets.chunk_cache import Window
from pyloader.datasets.dataset import open_columns
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.joining import JoinedImpl
from pyloader.datasets.mapping import check_unmapped
from pyloader.datasets.native import NativeDataset, impl_of, is_native, stored_rows
from pyloader.datasets.row_keys import KeysOf, joined
from pyloader.datasets.rows import Runs, as_rows
from pyloader.datasets.views import FixedRows, View, refuse_redrawn
from pyloader.errors import UsageError
from pyloader.formats.hugging_face import is_dataset


def concat(datasets: Iterable[Any]) -> Concat:
    """The rows of each dataset in turn. They need the same fields and types, but for the width of integers."""
    sources = [fixed_rows(source, "concat") for source in several(datasets, "concat")]
    if isinstance(datasets, Mapping) or not sources:
        raise UsageError("concat takes a list of one or more datasets")
    return Concat([source for source in sources if len(source)] or sources[:1])


class Concat(FixedRows):
    """What `concat` returns."""

    def __init__(self, sources: list[FixedRows]) -> None:
        self.sources = sources
        self._dataset_impl = ConcatImpl(list(map(impl_of, sources)))


class ConcatImpl(JoinedImpl):
    def __init__(self, sources: Sequence[DatasetImpl]) -> None:
        super().__init__(sources, "concat")
        self.size = sum(source.size for source in sources)

    def windows(self) -> list[Window]:
        """Its sources take turns in one window."""
        own = super().windows()
        providers = dict.fromkeys(provider for window in own for provider in window.providers)
        return [Window(list(providers), max(window.spill for window in own))]

    def _definition(self) -> list[Any]:
        return ["concat", [source.identity for source in self.inputs]]

    @functools.cached_property
    def runs(self) -> Runs:
        return Runs.joined([source.runs for source in self.inputs])

    def per_row(self, compute: Callable[[DatasetImpl], NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([one.per_row(compute) for one in self.inputs])

    def row_keys(self) -> KeysOf:
        return joined([one.row_keys() for one in self.inputs], [one.size for one in self.inputs])

    def __repr__(self) -> str:
        return f"concat({self.inputs})"


def several(datasets: Any, user: str) -> list[Any]:
    check_unmapped(datasets, user)
    alone = isinstance(datasets, NativeDataset | Subset | ConcatDataset | str | os.PathLike)
    if alone or is_table(datasets) or is_dataset(datasets) or not isinstance(datasets, Iterable):
        raise UsageError(f"{user} takes a list of datasets")
    return list(datasets)


def could_be_a_view(source: Any) -> bool:
    """Whether it is torch's own `Subset` or `ConcatDataset`, with nothing but fixed rows of ours behind it."""
    inner = [source.dataset] if type(source) is Subset else source.datasets if type(source) is ConcatDataset else []
    return bool(inner) and all((isinstance(one, FixedRows) and is_native(one)) or could_be_a_view(one) for one in inner)


def native_rows(source: Any, user: str, columns: Sequence[str] | None = None) -> NativeDataset:
    """Whatever the function `user` was given, as a dataset of ours. One that is opened here may have only `columns`."""
    check_unmapped(source, user)
    if type(source) is Subset:
        whole = fixed_rows(source.dataset, user, columns)
        return View(whole, as_rows(source.indices, len(whole)))
    if type(source) is ConcatDataset:
        return concat([fixed_rows(one, user, columns) for one in source.datasets])
    dataset = source if isinstance(source, NativeDataset) else open_columns(source, columns)
    stored_rows(dataset, user)
    return dataset


def fixed_rows(source: Any, user: str, columns: Sequence[str] | None = None) -> FixedRows:
    """As `native_rows`, but it refuses a dataset that has other rows in each epoch."""
    dataset = native_rows(source, user, columns)
    if not isinstance(dataset, FixedRows):
        refuse_redrawn(dataset, user)
    return dataset
