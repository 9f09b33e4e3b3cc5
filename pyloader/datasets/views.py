"""Some rows of a dataset, read where they lie."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from pyloader import _core
from pyloader.datasets import filtering, splitting
from pyloader.datasets.blocks import Blocks
from pyloader.datasets.by_index import check_caller
from pyloader.datasets.chunk_cache import ChunkCache
from pyloader.datasets.impl import DatasetImpl, Origin
from pyloader.datasets.native import NativeDataset, impl_of, stored_rows
from pyloader.datasets.rows import Rows, Runs, as_rows, choice, composed, described, listed, simplest
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.projection import Indices


class FixedRows(NativeDataset):
    """A dataset that has the same rows in every epoch."""

    def select(self, rows: Any) -> View:
        """A subset with these rows, in this order: indices, a range, a slice or a bool mask. It copies none.

        A subset's `indices` are its rows' numbers in its `dataset`, and a loader's `index_key` counts the subset's own
        rows. Without `shuffle`, rows that jump between chunks are slow to read from compressed or remote data.
        """
        return View(self, as_rows(rows, stored_rows(self, "select").size))

    def filter(self, expression: Any) -> View:
        """A subset with the rows for which a `pyarrow.compute` expression is true. Only its columns are read.

        A row whose result is null is left out, and timestamps with a zone are seen in UTC. `pc.field("meta.scale")`
        reads that member alone, while `pc.field("meta", "scale")` reads all of `meta`.
        """
        return View(self, filtering.matching(stored_rows(self, "filter"), expression))

    def split(
        self, fractions: Iterable[float], *, seed: int = 0, stratify: Any = None, by: Any = None, exact: bool = False
    ) -> list[View]:
        """Random subsets that have each row once between them, with sizes close to the fractions.

        A row's split follows from the seed and its key: its value of `by`, else its file's path or its key in a tar,
        else its number in the source. So it keeps its split when the data grows or is rewritten in other chunks.

        With `stratify`, row numbers count within each label of the source, so appending or filtering moves no row if
        you name a column. With paths or groups, the shares can be kept only by moving rows: each new file or group may
        move one other to the next split. A group counts under the label of its first row.

        A split lists its rows in the dataset's order, and can be split again with the same seed. A copy by `save` has
        new row numbers, so split first and save each split; or save `__key__` too, and split the copy `by` it.

        Args:
            fractions: Shares that add up to 1. Or counts of rows that add up to the length, which imply `exact`.
            seed: Decides which rows go where.
            stratify: A column's name, or a label for each row. Each split then has about its share of each value. Null
                is a value.
            by: A column's name, or a label for each row. Rows that have the same value go to the same split.
            exact: Whether to meet the sizes exactly. Any change to the data or its chunks then moves rows.
        """
        parts, exact = splitting.parts(stored_rows(self, "split"), fractions, seed, stratify, by, exact)
        return [
            View(self, rows, split=("exact" if exact else "keyed") + " by group" * (by is not None)) for rows in parts
        ]


def refuse_redrawn(dataset: NativeDataset, user: str, *arguments: Any, **options: Any) -> NoReturn:
    maker = impl_of(dataset).redrawn_by
    order = f"Call {user} first, and {maker} on the result"
    if maker == "mix" and user in ("pack", "split", "filter"):
        order = f"{user.capitalize()} each one first, and mix the results"
    raise UsageError(f"{user} takes a dataset whose rows are fixed, and {maker} draws others in each epoch. {order}")


class Redrawn(NativeDataset):
    """A dataset that draws other rows in each epoch, and so has none to choose from. Indexing gives epoch 0's."""

    def _samples(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        check_caller(impl_of(self).redrawn_by)
        return super()._samples(indices)

    select = functools.partialmethod(refuse_redrawn, "select")
    filter = functools.partialmethod(refuse_redrawn, "filter")
    split = functools.partialmethod(refuse_redrawn, "split")


class View(FixedRows):
    """What `select`, `filter` and `split` return."""

    _dataset_impl: ViewImpl

    def __init__(self, dataset: FixedRows, rows: Rows, *, split: str = "") -> None:
        splits: tuple[str, ...] = (split,) if split else ()
        part = dataset._dataset_impl.part if isinstance(dataset, View) else None
        # A view of a view reads straight from the dataset behind it, unless that would take a table where none is.
        while isinstance(dataset, View) and (direct := composed(dataset._dataset_impl.rows, rows)) is not None:
            rows, splits, dataset = direct, splits + impl_of(dataset).splits, dataset.dataset
        self.dataset: FixedRows = dataset
        if split:
            part = ViewImpl(impl_of(dataset), rows, splits, None)
        super().__init__(ViewImpl(impl_of(dataset), rows, splits, part))

    @property
    def indices(self) -> Any:
        """The index of each of its rows in `dataset`, as a new array."""
        return listed(self._dataset_impl.rows).astype(np.int64)


class ViewImpl(DatasetImpl):
    """`part` is the latest part of a split that it is, or that it was selected from."""

    def __init__(self, whole: DatasetImpl, rows: Rows, splits: tuple[str, ...], part: ViewImpl | None) -> None:
        self.inputs, self.schema, self.splits, self.part = [whole], whole.schema, splits, part
        self.rows, self.size = simplest(rows), len(rows)

    def _definition(self) -> list[Any]:
        return ["view", self.inputs[0].identity, described(self.rows)]

    @functools.cached_property
    def runs(self) -> Runs:
        return self.inputs[0].runs.of(self.rows)

    @functools.cached_property
    def blocks(self) -> Blocks:
        return self.inputs[0].blocks.of(self.rows)

    @property
    def traits(self) -> StorageTraits:
        whole = self.inputs[0].traits
        leaps = whole.leaps if "windowed" in whole.leaps else ("stored",) * self.runs.leaps
        return replace(whole, chunks=len(self.runs.counts), leaps=leaps)

    @functools.cached_property
    def _choice(self) -> _core.Choice:
        return choice(self.rows)

    def origins(self, indices: Indices) -> Iterator[Origin]:
        return self.inputs[0].origins(self._choice.apply(indices))

    def unfiltered(self) -> list[DatasetImpl]:
        return [self.part] if self.part else self.inputs[0].unfiltered()

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        return _core.selection(self.inputs[0].source_in(caches), self._choice)

    def __repr__(self) -> str:
        return f"View({self.size} samples of {self.inputs[0]})"
