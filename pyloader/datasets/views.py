"""Some rows of a dataset, read where they lie."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from pyloader import _core
from pyloader.datasets import filtering, row_keys, splitting
from pyloader.datasets.by_index import check_caller
from pyloader.datasets.native import NativeDataset, check_native
from pyloader.datasets.rows import Rows, Runs, as_rows, choice, described, listed, simplest
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.features import ClassNames
from pyloader.schema.types import Schema, Type
from pyloader.storage.manifest import digest


class FixedRows(NativeDataset):
    """A dataset that has the same rows in every epoch."""

    @property
    @abc.abstractmethod
    def _runs(self) -> Runs: ...

    def _recipe(self) -> _core.Recipe:
        return _core.chunks_recipe(self._runs.counts, 0, self._runs.by_chunk)

    def select(self, rows: Any) -> View:
        """A view of these rows, in this order: indices, a range, a slice or a bool mask. It copies none."""
        check_native(self, "select")
        return View(self, as_rows(rows, len(self)))

    def filter(self, expression: Any) -> View:
        """A view of the rows for which a `pyarrow.compute` expression is true. Only its columns are read."""
        check_native(self, "filter")
        return View(self, filtering.matching(self, expression))

    def split(
        self, fractions: Iterable[float], *, seed: int = 0, stratify: Any = None, by: Any = None, exact: bool = False
    ) -> list[View]:
        """Random views that have each row once between them, with sizes close to the fractions.

        A row's part follows from the seed and its key: its value of `by`, else its file's path or its key in a tar,
        else its number in the source. So it keeps its part when the data grows or is rewritten in other chunks.

        Args:
            fractions: Shares that add up to 1. Or counts of rows that add up to the length, which imply `exact`.
            seed: Decides which rows go where.
            stratify: A column's name, or a label for each row. Each part then has about its share of each value. Null
                is a value.
            by: A column's name, or a label for each row. Rows that have the same value go to the same part.
            exact: Whether to meet the sizes exactly. Any change to the data or its chunks then moves rows.
        """
        check_native(self, "split")
        parts, exact = splitting.parts(self, fractions, seed, stratify, by, exact)
        return [View(self, rows, split="exact" if exact else "keyed") for rows in parts]

    def _row_keys(self) -> row_keys.KeysOf:
        return row_keys.Numbered(self.identity)


class Redrawn(NativeDataset):
    """A dataset that draws other rows in each epoch, and so has none to choose from."""

    def _samples(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        check_caller(self._redrawn_by)
        return super()._samples(indices)

    def select(self, rows: Any) -> NoReturn:
        refuse_redrawn(self, "select")

    def filter(self, expression: Any) -> NoReturn:
        refuse_redrawn(self, "filter")

    def split(self, fractions: Any, **options: Any) -> NoReturn:
        refuse_redrawn(self, "split")


def refuse_redrawn(dataset: NativeDataset, user: str) -> NoReturn:
    maker = dataset._redrawn_by
    order = f"Call {user} first, and {maker} on the result"
    if maker == "mix" and user in ("pack", "split", "filter"):
        order = f"{user.capitalize()} each one first, and mix the results"
    raise UsageError(f"{user} takes a dataset whose rows are fixed, and {maker} draws others in each epoch. {order}")


class OverOne(NativeDataset):
    """A dataset whose samples are those of one other."""

    dataset: FixedRows

    @property
    def schema(self) -> Schema:
        return self.dataset.schema

    @property
    def _metadata(self) -> dict[str, Any]:
        return self.dataset._metadata

    @property
    def _inputs(self) -> Sequence[NativeDataset]:
        return [self.dataset]

    def _stored(self) -> Iterator[tuple[Any, int]]:
        return self.dataset._stored()

    def _class_names(self, columns: Sequence[str] | None) -> ClassNames:
        return self.dataset._class_names(columns)

    def _narrowed(self, kind: Type) -> NativeDataset:
        narrow: NativeDataset = self._with(dataset=self.dataset._narrowed(kind))
        return narrow


class View(OverOne, FixedRows):
    """What `select`, `filter` and `split` return."""

    _rows: Rows

    def __init__(self, dataset: FixedRows, rows: Rows, *, split: str = "") -> None:
        self._splits = (split,) if split else ()
        # A view of a view reads straight from the dataset behind it, unless that would take a table where none is.
        while isinstance(dataset, View):
            outer = dataset._rows
            if isinstance(rows, range) and isinstance(outer, range):
                rows = simplest(rows)
                assert isinstance(rows, range)
                first, step = outer.start + outer.step * rows.start, outer.step * rows.step
                rows = range(first, first + step * len(rows), step)
            elif isinstance(rows, np.ndarray) or (isinstance(rows, range) and isinstance(outer, np.ndarray)):
                rows = choice(outer).apply(listed(simplest(rows)))
            else:
                break
            self._splits += dataset._splits
            dataset = dataset.dataset
        self.dataset, self._rows, self._size = dataset, simplest(rows), len(rows)

    def __len__(self) -> int:
        return self._size

    @property
    def indices(self) -> Any:
        """The index of each of its rows in `dataset`, as a new array."""
        return listed(self._rows).astype(np.int64)

    @functools.cached_property
    def identity(self) -> str:
        return digest(["view", self.dataset.identity, described(self._rows)])[:32]

    @functools.cached_property
    def _runs(self) -> Runs:
        return self.dataset._runs.of(self._rows)

    @property
    def _traits(self) -> StorageTraits:
        whole = self.dataset._traits
        leaps = whole.leaps if "windowed" in whole.leaps else ("stored",) * self._runs.leaps
        return replace(whole, chunks=len(self._runs.counts), leaps=leaps)

    def _row_keys(self) -> row_keys.KeysOf:
        return row_keys.selected(self.dataset._row_keys(), self._rows)

    def _open(self) -> _core.Source:
        return _core.selection(self.dataset._source, choice(self._rows))

    def __repr__(self) -> str:
        return f"View({len(self)} samples of {self.dataset})"
