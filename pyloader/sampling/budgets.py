"""Dynamic batching: rows of similar length, as many as fit a token budget. docs/format.md specifies the order."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.sampling.planned_sampler import MAX_ROWS, PlannedSampler


class Budget:
    """Pass this as a `Loader`'s batch size. A batch then has rows of similar length, as many as fit in `total`.

    The lengths are the stored ones, after any `Truncate`. A row that is over the budget by itself is an error. The
    budget can change at the end of an epoch, but not in its middle. With `on_error="skip"`, a batch with no good row
    gets a filler that may be over the budget.

    For the lengths of lists, the loader reads only their offsets. Data at a URL is downloaded once for them, and the
    lengths are then cached.

    Args:
        column: Gives each row's length: a list, an array whose length varies, a number such as a duration, or audio,
            which counts seconds. For a dataset of your own, pass each sample's length instead of a name.
        total: The most that a batch's rows times its longest row may be, on each rank. That counts the rounding of the
            column's `Pad`.
        max_rows: The most rows in a batch.
        window: How many rows are sorted together. More pad less, and fewer mix better.
        multiple_of: Rounds each length up, as the padding will. You must give it if you pass the lengths yourself and
            any `Pad` has a `multiple_of`. Give 1 if that `Pad` is for another field.
    """

    def __init__(
        self,
        column: Any,
        total: float,
        *,
        max_rows: int | None = None,
        window: int = 8192,
        multiple_of: int | None = None,
    ) -> None:
        if isinstance(total, bool) or not isinstance(total, numbers.Real) or not 0 < float(total) < math.inf:
            raise UsageError(f"a Budget's total must be a number above 0, not {total!r}")
        self.column: Any = str(column) if isinstance(column, int) else column
        self.total: float = total
        self.max_rows: int | None = None if max_rows is None else integer("max_rows", max_rows, 1, MAX_ROWS)
        self.window: int = integer("window", window, 1)
        self.multiple_of: int | None = None if multiple_of is None else integer("multiple_of", multiple_of, 1)

    @property
    def columns(self) -> list[str]:
        return [self.column] if isinstance(self.column, str) else []

    def __repr__(self) -> str:
        column = repr(self.column) if isinstance(self.column, str) else "..."
        rounding = f", multiple_of={self.multiple_of}" if self.multiple_of else ""
        return f"Budget({column}, {self.total}, max_rows={self.max_rows}, window={self.window}{rounding})"


class BudgetSampler(PlannedSampler):
    _name, _other_rows = "a Budget", "with rows of other lengths, or another rounding by Pad or multiple_of"

    def __init__(self, info: DatasetInfo, budget: Budget, sizes: NDArray[np.float64], **options: Any) -> None:
        super().__init__(info, sizes, budget.total, budget.max_rows or MAX_ROWS, budget.window, **options)

    def _new_plan(self, **options: Any) -> _core.BudgetPlan:
        return _core.BudgetPlan(self._recipe(), self._table, total=self._settings["total"], **options)

    @property
    def _epochs_vary(self) -> bool:
        has_several_windows = self._info.size > self._window or bool(self.lanes)
        return self._info.redraws or (self.order != "stored" and has_several_windows)
