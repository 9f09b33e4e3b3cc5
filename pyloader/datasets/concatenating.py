"""Datasets end to end; and what our functions make of the datasets that they are given."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from pyloader._util.arrow import is_table
from pyloader.datasets import row_keys
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.joining import Joined
from pyloader.datasets.mapping import check_unmapped
from pyloader.datasets.native import NativeDataset, check_native, is_native
from pyloader.datasets.rows import Runs, as_rows
from pyloader.datasets.views import FixedRows, View, refuse_redrawn
from pyloader.errors import UsageError
from pyloader.formats.hugging_face import is_dataset
from pyloader.formats.pooled import pools_for
from pyloader.formats.provider import ChunkProvider
from pyloader.storage.manifest import digest


def concat(datasets: Iterable[Any]) -> Concat:
    """The rows of each dataset in turn. They need the same fields and types, but for the width of integers."""
    sources = [fixed_rows(source, "concat") for source in several(datasets, "concat")]
    if isinstance(datasets, Mapping) or not sources:
        raise UsageError("concat takes a list of one or more datasets")
    return Concat([source for source in sources if len(source)] or sources[:1])


class Concat(Joined, FixedRows):
    """What `concat` returns."""

    _maker = "concat"

    def __init__(self, sources: Sequence[FixedRows]) -> None:
        super().__init__(sources)
        shared: dict[ChunkProvider, FixedRows] = {}
        for pool in pools_for(stored._provider for source in sources for stored in _behind(source)):
            whole, end = Dataset._over(pool), 0
            for provider in pool.providers:
                shared[provider] = View(whole, range(end, end := end + sum(provider.chunk_rows)))
        self._stand_ins = [_reading_from(source, shared) for source in sources]

    def _stored(self) -> Iterator[tuple[Any, int]]:
        """Each comes once: its sources take turns in one window, where those of a mix have a window each."""
        found = sorted(super()._stored(), key=lambda pair: pair[1])
        return iter({id(stored): (stored, more) for stored, more in found}.values())

    def __len__(self) -> int:
        return self._size

    @functools.cached_property
    def _size(self) -> int:
        return sum(map(len, self.sources))

    @functools.cached_property
    def identity(self) -> str:
        return digest(["concat", [source.identity for source in self.sources]])[:32]

    @functools.cached_property
    def _runs(self) -> Runs:
        return Runs.joined([source._runs for source in self.sources])

    def _row_keys(self) -> row_keys.KeysOf:
        return row_keys.joined([one._row_keys() for one in self.sources], list(map(len, self.sources)))

    def __repr__(self) -> str:
        return f"concat({self.sources})"


def _behind(rows: FixedRows) -> list[Dataset]:
    """Not those behind a pack, which goes by their own chunks."""
    if isinstance(rows, View | Concat):
        return [one for inner in ([rows.dataset] if isinstance(rows, View) else rows.sources) for one in _behind(inner)]
    return [rows] if isinstance(rows, Dataset) else []


def _reading_from(rows: FixedRows, shared: Mapping[ChunkProvider, FixedRows]) -> Any:
    if not shared:
        return rows
    if isinstance(rows, View):
        return rows._with(dataset=_reading_from(rows.dataset, shared))
    if isinstance(rows, Concat):
        return rows._with(_stand_ins=[_reading_from(source, shared) for source in rows.sources])
    return shared.get(rows._provider, rows) if isinstance(rows, Dataset) else rows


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
    """With `columns`, a source that is opened here may lack the others."""
    check_unmapped(source, user)
    if type(source) is Subset:
        whole = fixed_rows(source.dataset, user, columns)
        return View(whole, as_rows(source.indices, len(whole)))
    if type(source) is ConcatDataset:
        return concat([fixed_rows(one, user, columns) for one in source.datasets])
    dataset = source if isinstance(source, NativeDataset) else Dataset._for_columns(source, columns)
    check_native(dataset, user)
    return dataset


def fixed_rows(source: Any, user: str, columns: Sequence[str] | None = None) -> FixedRows:
    if not isinstance(dataset := native_rows(source, user, columns), FixedRows):
        refuse_redrawn(dataset, user)
    return dataset
