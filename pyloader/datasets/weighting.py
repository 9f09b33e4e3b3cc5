"""Draws the rows of one dataset, by weight."""

from __future__ import annotations

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.datasets.chunk_cache import ChunkCache
from pyloader.datasets.columns import labels, numbered
from pyloader.datasets.concatenating import fixed_rows
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.native import impl_of
from pyloader.datasets.rows import as_array
from pyloader.datasets.views import Redrawn
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.projection import Indices


def weighted(dataset: Any, weights: Any = None, *, by: Any = None, length: int | None = None) -> Redrawn:
    """Draws rows by weight. In each epoch a row comes its share of times, rounded up or down at random.

    The draws come in stored order unless the `Loader` has `shuffle=True`.

    Indexing the result gives the draws of epoch 0. A loader's `index_key` gives each row's index in the dataset.

    Args:
        dataset: One whose rows are the same in every epoch.
        weights: One for each row.
        by: Instead of `weights`: a column whose values are to come equally often, or a label for each row.
        length: The rows in an epoch, by default the dataset's.
    """
    rows = impl_of(fixed_rows(dataset, "weighted"))
    if (weights is None) == (by is None):
        raise UsageError("weighted takes either weights, one for each row, or by, the name of a column")
    if not rows.size:
        raise UsageError("weighted needs a dataset that has rows, and this one is empty")
    total = rows.size if length is None else integer("length", length, 1, 2**56)
    table = _as_integers(weights, rows.size) if by is None else numbered(labels(rows, by, "by")).astype(np.uint64)
    return Redrawn(WeightedImpl(rows, table, total, grouped=by is not None))


def _as_integers(weights: Any, size: int) -> Indices:
    """The weights as integers with a sum near 2^62. They are scaled by a power of two, so all machines round alike."""
    if isinstance(weights, str):
        raise UsageError(
            f"weights are numbers, as from dataset.column({weights!r}). To balance it, pass by={weights!r}"
        )
    given = as_array(weights, "weighted")
    if len(given) != size:
        raise UsageError(f"weighted needs a weight for each of {size} rows, and got {len(given)}")
    try:
        floats = given.astype(np.float64, casting="unsafe" if given.dtype == object else "same_kind")
        values = np.ma.filled(floats, np.nan)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"weights are real numbers, and these are {repr(weights)[:100]}") from None
    for row in np.flatnonzero(~np.isfinite(values) | (values < 0))[:1]:
        raise UsageError(f"the weight of row {row} is {given[row]}, and must be a number of 0 or more")
    if not values.any():
        raise UsageError("the weights are all 0")
    power = 62 - size.bit_length() - math.frexp(values.max())[1]
    power += 62 - (int(np.ldexp(values, power).astype(np.uint64).sum()) + size).bit_length()
    return np.asarray(np.ldexp(values, power), np.uint64)


class WeightedImpl(DatasetImpl):
    """The table has each row's group if it is `grouped`, and otherwise its weight."""

    redrawn_by = "weighted"

    def __init__(self, whole: DatasetImpl, table: Indices, length: int, grouped: bool) -> None:
        self.inputs, self.schema, self.size = [whole], whole.schema, length
        self._table, self._grouped = table, grouped

    def _definition(self) -> list[Any]:
        table = hashlib.sha256(self._table.data).hexdigest()
        return ["weighted", self.inputs[0].identity, self._grouped, table, self.size]

    @property
    def traits(self) -> StorageTraits:
        whole = self.inputs[0].traits
        return whole if "windowed" in whole.leaps else replace(whole, leaps=())  # It goes chunk by chunk.

    @property
    def overlap_from(self) -> str:
        return super().overlap_from or "weighted"

    def recipe(self, striped: bool = False) -> _core.Recipe:
        weights, groups = (None, self._table) if self._grouped else (self._table, None)
        if striped:
            blocks = self.inputs[0].blocks
            rows, counts, chained, listed = blocks.rows, blocks.counts, blocks.chained, blocks.by_place
        else:
            rows, counts, chained, listed = self.inputs[0].runs.counts, [], False, self.inputs[0].runs.by_chunk
        return _core.weighted_recipe(rows, counts, chained, listed, weights, groups, self.size)

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        return self.inputs[0].source_in(caches)

    def __repr__(self) -> str:
        return f"weighted({self.inputs[0]}, length={self.size})"
