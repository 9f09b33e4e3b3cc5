"""Batches of like length, within a budget. docs/format.md specifies their order."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.errors import StateError, UsageError
from pyloader.sampling.epoch_sampler import BY_BUDGET, DatasetInfo, EpochPass, EpochSampler

_MOST = _core.BudgetPlan.most_rows
# Under the windowed order, a window's rows are in memory together, in every lane.
_WINDOW_BYTES, _LEAST_WINDOW = 128 << 20, 256
_SAMPLED_EPOCHS = 8


class Budget:
    """Stands in place of a batch size. A batch then has rows of like length, as many as fit in `total`.

    Args:
        column: Gives each row's length: a list, an array whose length varies, or a number such as a duration. For a
            dataset of your own, pass each sample's length in place of a name.
        total: The most that a batch's rows times its longest row may be, on each rank. That counts the rounding of the
            column's `Pad`.
        max_rows: The most rows in a batch.
        window: How many rows are sorted together. More pad less, and fewer mix better.
    """

    def __init__(self, column: Any, total: float, *, max_rows: int | None = None, window: int = 8192) -> None:
        if (
            isinstance(total, bool)
            or not isinstance(total, int | float | np.integer | np.floating)
            or not 0 < float(total) < math.inf
        ):
            raise UsageError(f"a Budget's total must be a number above 0, not {total!r}")
        self.column: Any = str(column) if isinstance(column, int) else column
        self.total: float = total
        self.max_rows: int | None = None if max_rows is None else integer("max_rows", max_rows, 1, _MOST)
        self.window: int = integer("window", window, 1)

    def __repr__(self) -> str:
        column = repr(self.column) if isinstance(self.column, str) else "..."
        return f"Budget({column}, {self.total}, max_rows={self.max_rows}, window={self.window})"


class BudgetSampler(EpochSampler):
    """A position counts rows along the epoch's sequence of batches, which is the same for any number of ranks."""

    _planned: tuple[Any, _core.BudgetPlan] | None = None  # And what it follows from.
    _cut_short: EpochPass | None = None  # A loop that was left at the `len` of another epoch.
    _told: tuple[int, int] | None = None  # The epoch and the answer of the last `len`.

    def __init__(self, info: DatasetInfo, budget: Budget, sizes: NDArray[np.float64], **options: Any) -> None:
        if options["pad_last"]:
            raise UsageError("pad_last fills a batch up to batch_size, and cannot apply to a Budget")
        if info.size > _MOST:
            raise UsageError(f"a Budget takes epochs of up to {_MOST} rows, and this has {info.size}")
        super().__init__(info, 1, **options)  # A rank takes one batch a step, as it would take one row.
        self._sizes = sizes
        self._asked = {
            "total": float(budget.total),
            "max_rows": budget.max_rows or _MOST,
            "window": min(budget.window, _MOST),
            "sizes": _core.crc32c(sizes),
        }
        self._loaded_window: int | None = None
        self._batches = 0  # In every epoch, once they have been evened out.

    @property
    def _window(self) -> int:
        most = max(_LEAST_WINDOW, int(_WINDOW_BYTES / max(1, self._info.row_bytes))) if self.lanes else _MOST
        return self._loaded_window or min(int(self._asked["window"]), most)

    @property
    def _midway(self) -> bool:
        return 0 < self._position < self._info.size

    def _plan(self, epoch: int) -> _core.BudgetPlan:
        options: dict[str, Any] = {name: self._asked[name] for name in ("total", "max_rows")}
        options |= {**self._shuffling(epoch), "window": self._window, "batches": self._batches}
        if not (planned := self._planned) or planned[0] != (options, self._sources):
            self._planned = None  # Its memory is free for the next.
            self._planned = planned = (options, self._sources), _core.BudgetPlan(self._recipe(), self._sizes, **options)
        if planned[1].batches > self._batches > 0:
            raise UsageError(
                f"epoch {epoch} needs {planned[1].batches} batches, and the trainer was told of {self._batches} in "
                "each, which was a wide margin over the first epochs. Resume from an epoch's end with another seed"
            )
        return planned[1]

    def _schedule(self, epoch: int, start: int) -> _core.Schedule:
        return self._plan(epoch).schedule(start, *self.ranks.resolve(), self.drop_last)

    def _needs_fillers(self, epoch: int, start: int, world_size: int) -> bool:
        last_rank = self._plan(epoch).schedule(start, world_size - 1, world_size, False)
        return last_rank.steps > 0 and last_rank.deal(last_rank.steps - 1)[2] == 0

    def _epoch_steps(self) -> int:
        self._told = self.epoch, self._schedule(self.epoch, 0).steps
        return self._told[1]

    def even_out(self) -> None:
        """Gives all epochs one `len`, for a trainer that asks only once. A few batches of each are halved for that."""
        if self._batches:
            return
        if self._midway:
            raise StateError(
                "this Loader is in the middle of an epoch that it began outside the trainer's adapter, and the trainer "
                "needs epochs of equal length. Start from an epoch's end"
            )
        varies = (self.order != "stored" or self._info.redraws) and (
            self._info.size > self._window or bool(self.lanes) or self._info.redraws
        )
        counts = [self._plan(epoch).batches for epoch in range(_SAMPLED_EPOCHS if varies else 1)]
        self._batches = min(self._info.size, max(counts) + varies * (2 * (max(counts) - min(counts)) + 2))

    def end(self, loop: EpochPass) -> None:
        super().end(loop)
        if self._told and loop.epoch != self._told[0] and loop.done == self._told[1] < loop.schedule.steps:
            self._cut_short = loop

    def _check_loop(self, coming: EpochPass) -> None:
        super()._check_loop(coming)
        cut, self._cut_short = self._cut_short, None
        if cut and not coming.loaded and (coming.epoch, coming.start) != (cut.epoch, cut.position):
            raise UsageError(
                f"the last loop was left after {cut.done} of its {cut.schedule.steps} batches, which was the len of "
                "another epoch, so its other samples would be lost. Under a Budget, ask for len in each epoch, or call "
                "loader.sampler.even_out() before the first len"
            )

    @property
    def usual_rows(self) -> int:
        return self._info.size // max(1, self._plan(self._epoch).batches)

    def chunks_at_a_time(self) -> int:
        spanned = min(self._window, self._info.size) * self._info.chunks / max(1, self._info.size)
        return math.ceil(super().chunks_at_a_time() * (1 + spanned))

    def _batching(self) -> dict[str, Any]:
        described = {**self._asked, "sorted": self._window, "batches": self._batches}
        if self._sources:
            described["reach"] = self._plan(self._epoch).reach(self._position) if self._midway else self._position
        return {"order": self.order + BY_BUDGET, "budget": json.dumps(described, separators=(",", ":"))}

    def _take_batching(self, saved: Mapping[str, Any] | None, midway: bool) -> None:
        changes = [name for name, value in self._asked.items() if saved and saved[name] != value]
        if midway and (changes or not saved):
            why = "with a batch size" if not saved else "with rows of other lengths, or another rounding in Pad"
            if saved and changes[0] != "sizes":
                was, now = ("None" if n == _MOST else f"{n:.12g}" for n in (saved[changes[0]], self._asked[changes[0]]))
                why = f"under a Budget whose {changes[0]} was {was}, and is now {now}"
            raise StateError(
                f"this state was saved in the middle of an epoch, {why}. Batches are cut otherwise now, so samples "
                "would be lost and repeated. Finish that epoch as it began; any budget can follow an epoch's end"
            )
        if saved and not changes:
            self._loaded_window = int(saved["sorted"])
            self._batches = int(saved["batches"]) or (0 if midway else self._batches)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_planned": None, "_cut_short": None}
