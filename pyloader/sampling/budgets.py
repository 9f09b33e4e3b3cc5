"""Dynamic batching: rows of similar length, as many as fit a token budget. docs/format.md specifies the order."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.errors import StateError, UsageError
from pyloader.sampling.epoch_sampler import BY_BUDGET, DatasetInfo, EpochPass, EpochSampler

_MAX_ROWS = _core.BudgetPlan.most_rows
# A window is the rows that are sorted together. Under an order with lanes, each group of them holds one in memory.
_WINDOW_BYTES, _MIN_WINDOW = 128 << 20, 256
_STRIPED_GROUP = 32  # The lanes that a window spans, so that a batch has rows from all over sorted data.
_SAMPLED_EPOCHS = 8  # `even_out` plans this many, to estimate the most batches that any epoch needs.


class Budget:
    """Pass this in place of a batch size. A batch then has rows of similar length, as many as fit in `total`.

    Args:
        column: Gives each row's length: a list, an array whose length varies, or a number such as a duration. For a
            dataset of your own, pass each sample's length in place of a name.
        total: The most that a batch's rows times its longest row may be, on each rank. That counts the rounding of the
            column's `Pad`.
        max_rows: The most rows in a batch.
        window: How many rows are sorted together. More pad less, and fewer mix better.
        multiple_of: Rounds each length up, as the padding will. Lengths that you pass need this if a `Pad` rounds any
            field, since it is not known which field they measure. With 1 they count as they are.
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
        self.max_rows: int | None = None if max_rows is None else integer("max_rows", max_rows, 1, _MAX_ROWS)
        self.window: int = integer("window", window, 1)
        self.multiple_of: int | None = None if multiple_of is None else integer("multiple_of", multiple_of, 1)

    def __repr__(self) -> str:
        column = repr(self.column) if isinstance(self.column, str) else "..."
        rounding = f", multiple_of={self.multiple_of}" if self.multiple_of else ""
        return f"Budget({column}, {self.total}, max_rows={self.max_rows}, window={self.window}{rounding})"


class BudgetSampler(EpochSampler):
    """The sampler for a `Budget`. Its position counts rows along the epoch's batches, whatever the number of ranks."""

    def __init__(self, info: DatasetInfo, budget: Budget, sizes: NDArray[np.float64], **options: Any) -> None:
        if options["pad_last"]:
            raise UsageError("pad_last fills a batch up to batch_size, and cannot apply to a Budget")
        if info.size > _MAX_ROWS:
            raise UsageError(f"a Budget takes epochs of up to {_MAX_ROWS} rows, and this has {info.size}")
        super().__init__(info, 1, **options)  # A rank takes one batch a step, as it would take one row.
        self._sizes = sizes
        self._settings = {
            "total": float(budget.total),
            "max_rows": budget.max_rows or _MAX_ROWS,
            "window": min(budget.window, _MAX_ROWS),
            "sizes": _core.crc32c(sizes),
        }
        self._loaded_window: int | None = None
        self._batches = 0  # The number of batches in every epoch, or 0 before `even_out`.
        self._cached_plan: tuple[Any, _core.BudgetPlan] | None = None  # The latest plan's inputs, and that plan.
        self._last_len: tuple[int, int] | None = None  # The epoch and the result of the latest `len`.
        self._cut_short: EpochPass | None = None  # A loop that was stopped at the `len` of another epoch.

    @property
    def _group(self) -> int:
        return min(self.lanes, _STRIPED_GROUP) if self.order == "striped" else 1

    @property
    def _window(self) -> int:
        room = _WINDOW_BYTES // (self.lanes // self._group if self.order == "striped" else 1)
        most = max(_MIN_WINDOW, int(room / max(1, self._info.row_bytes))) if self.lanes else _MAX_ROWS
        return self._loaded_window or min(int(self._settings["window"]), most)

    @property
    def _mid_epoch(self) -> bool:
        return 0 < self._tracker.position < self._info.size

    def _plan(self, epoch: int) -> _core.BudgetPlan:
        options: dict[str, Any] = {name: self._settings[name] for name in ("total", "max_rows")}
        options |= {**self._shuffle_options(epoch), "window": self._window, "batches": self._batches}
        options["group"] = self._group
        inputs, cached = (options, self.order, self._sources), self._cached_plan
        if not cached or cached[0] != inputs:
            self._cached_plan = None
            self._cached_plan = cached = inputs, _core.BudgetPlan(self._recipe(), self._sizes, **options)
        if cached[1].batches > self._batches > 0:
            raise UsageError(
                f"epoch {epoch} needs {cached[1].batches} batches, and the trainer was told of {self._batches} in "
                "each, which was a wide margin over the first epochs. Resume from an epoch's end with another seed"
            )
        return cached[1]

    def _schedule(self, epoch: int, start: int) -> _core.Schedule:
        return self._plan(epoch).schedule(start, *self.ranks.resolve(), self.drop_last)

    def _needs_fillers(self, epoch: int, start: int, world_size: int) -> bool:
        last_rank = self._plan(epoch).schedule(start, world_size - 1, world_size, False)
        return last_rank.steps > 0 and last_rank.deal(last_rank.steps - 1)[2] == 0

    def _epoch_steps(self) -> int:
        self._last_len = self.epoch, self._schedule(self.epoch, 0).steps
        return self._last_len[1]

    def even_out(self) -> None:
        """Gives all epochs the same `len`, for a trainer that asks only once, by halving a few batches of each."""
        if self._batches:
            return
        if self._mid_epoch:
            raise StateError(
                "this Loader is in the middle of an epoch that it began outside the trainer's adapter, and the trainer "
                "needs epochs of equal length. Start from an epoch's end"
            )
        has_several_windows = self._info.size > self._window or bool(self.lanes)
        varies = self._info.redraws or (self.order != "stored" and has_several_windows)
        counts = [self._plan(epoch).batches for epoch in range(_SAMPLED_EPOCHS if varies else 1)]
        self._batches = min(self._info.size, max(counts) + varies * (2 * (max(counts) - min(counts)) + 2))

    def end(self, loop: EpochPass) -> None:
        super().end(loop)
        if self._last_len and loop.epoch != self._last_len[0] and loop.done == self._last_len[1] < loop.schedule.steps:
            self._cut_short = loop

    def _check_loop(self, loop: EpochPass) -> None:
        super()._check_loop(loop)
        cut, self._cut_short = self._cut_short, None
        if cut and not loop.loaded and (loop.epoch, loop.start) != (cut.epoch, cut.position):
            raise UsageError(
                f"the last loop was left after {cut.done} of its {cut.schedule.steps} batches, which was the len of "
                "another epoch, so its other samples would be lost. Under a Budget, ask for len in each epoch, or call "
                "loader.sampler.even_out() before the first len"
            )

    @property
    def usual_rows(self) -> int:
        return self._info.size // max(1, self._plan(self._tracker.epoch).batches)

    def chunks_at_a_time(self) -> int:
        spanned = min(self._window, self._info.size) * self._info.chunks / max(1, self._info.size) / self._group
        return math.ceil(super().chunks_at_a_time() * (1 + spanned))

    def _batching_state(self) -> dict[str, Any]:
        described = {**self._settings, "sorted": self._window, "batches": self._batches}
        if self._sources:
            position = self._tracker.position
            described["reach"] = self._plan(self._tracker.epoch).reach(position) if self._mid_epoch else position
        return {"order": self.order + BY_BUDGET, "budget": json.dumps(described, separators=(",", ":"))}

    def _load_batching_state(self, saved: Mapping[str, Any] | None, mid_epoch: bool) -> None:
        changes = [name for name, value in self._settings.items() if saved and saved[name] != value]
        if mid_epoch and (changes or not saved):
            why = (
                "with a batch size"
                if not saved
                else "with rows of other lengths, or another rounding by Pad or multiple_of"
            )
            if saved and changes[0] != "sizes":
                values = saved[changes[0]], self._settings[changes[0]]
                was, now = ("None" if value == _MAX_ROWS else f"{value:.12g}" for value in values)
                why = f"under a Budget whose {changes[0]} was {was}, and is now {now}"
            raise StateError(
                f"this state was saved in the middle of an epoch, {why}. Batches are cut otherwise now, so samples "
                "would be lost and repeated. Finish that epoch as it began; any budget can follow an epoch's end"
            )
        if saved and not changes:
            self._loaded_window = int(saved["sorted"])
            self._batches = int(saved["batches"]) or (0 if mid_epoch else self._batches)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached_plan": None, "_cut_short": None}
