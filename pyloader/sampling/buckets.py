"""Batches of rows that belong together. docs/format.md specifies the order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.sampling.planned_sampler import PlannedSampler

_LONGEST_SIDE, _MOST_COLUMNS = 2**20, 8
_LEAST_WINDOW, _LAG = 8192, 4  # A batch is usually full before the order has gone on by so many of each bucket's.


class Buckets:
    """Pass this as a `Loader`'s batch size. A batch then has rows of one bucket.

    In an epoch, one batch of each bucket may be short, and the last step's may be cut so that every rank has one.
    `drop_last` leaves the short ones out. If `weighted` or a `mix` repeats a row, a batch has it twice only if it is
    drawn more often than its bucket has batches.

    The buckets, the batch size and `drop_last` can change at the end of an epoch, but not in its middle. Image headers
    are read when the loader is made. A rare bucket collects its rows from a long stretch of the epoch, so for data that
    is not in memory their blocks are read twice.

    Args:
        batch_size: The rows in each rank's batch.
        by: A column whose values are the buckets; or a list of columns, or a label for each row. For a `mix`,
            "__source__" is the number of a row's source.
        image: The field whose aspect ratio gives the bucket, as found in its header. For a dataset of your own, pass
            each sample's height and width instead of a name. With `by` too, a batch is alike in both.
        sizes: The height and width of each bucket of images. An image goes to the one that is nearest in aspect ratio,
            and `FitBucket` gives it that size.
    """

    def __init__(
        self, batch_size: int, *, by: Any = None, image: Any = None, sizes: Iterable[Sequence[int]] | None = None
    ) -> None:
        self.batch_size: int = integer("batch_size", batch_size, 1, 2**31)
        self.by: Any = str(by) if isinstance(by, int) else by
        self.image: Any = str(image) if isinstance(image, int) else image
        self.sizes: list[tuple[int, ...]] = [] if sizes is None else list(map(_size, sizes))
        if (image is None) == bool(self.sizes) or (image is None and by is None):
            raise UsageError('Buckets takes by="column", or else image="field" with sizes=[(height, width), ...]')
        if not isinstance(self.by, Sized | None):
            raise UsageError(f"by names a column, or has a label for each row, and cannot be {by!r}")

    @property
    def by_columns(self) -> list[str]:
        """Empty if `by` has labels. A list of a few different strings names columns."""
        is_list = isinstance(self.by, list | tuple) and len(self.by) <= _MOST_COLUMNS
        are_names = is_list and all(isinstance(name, str) for name in self.by) and len(set(self.by)) == len(self.by)
        return [self.by] if isinstance(self.by, str) else list(self.by) if are_names else []

    @property
    def columns(self) -> list[str]:
        return self.by_columns + [self.image] * isinstance(self.image, str)

    def __repr__(self) -> str:
        given = {name: value for name in ("by", "image") if (value := getattr(self, name)) is not None}
        named = "".join(f", {name}={repr(value) if isinstance(value, str) else '...'}" for name, value in given.items())
        return f"Buckets({self.batch_size}{named}{f', sizes={self.sizes}' * bool(self.sizes)})"


def _size(size: Any) -> tuple[int, ...]:
    if not isinstance(size, Sized) or not isinstance(size, Iterable) or len(size) != 2:
        raise UsageError(f"each of sizes is a height and a width, not {size!r}")
    return tuple(integer("a bucket's side", side, 1, _LONGEST_SIDE) for side in size)


class BucketSampler(PlannedSampler):
    _name, _other_rows = "Buckets", "with rows in other buckets"

    def __init__(self, info: DatasetInfo, buckets: Buckets, numbers: NDArray[np.uint32], **options: Any) -> None:
        window = max(_LEAST_WINDOW, _LAG * buckets.batch_size * (int(numbers.max(initial=0)) + 1))
        super().__init__(info, numbers, buckets.batch_size, buckets.batch_size, window, **options)
        # The window follows from the rows' buckets, so an error should name those first.
        self._settings |= {"window": self._settings.pop("window"), "drop_short": self.drop_last}

    def _new_plan(self, **options: Any) -> _core.BudgetPlan:
        return _core.BudgetPlan(self._recipe(), self._table, drop_short=self.drop_last, **options)

    @property
    def _epochs_vary(self) -> bool:
        return self._info.redraws

    def _called(self, setting: str) -> str:
        return {"total": "batch size", "drop_short": "drop_last"}.get(setting, setting)
