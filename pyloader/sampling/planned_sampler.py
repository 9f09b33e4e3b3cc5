"""The sampler for a `Budget` or `Buckets`, whose batches are planned for a whole epoch at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from pyloader import _core
from pyloader.errors import StateError, UsageError
from pyloader.sampling.epoch_sampler import BY_BUDGET, DatasetInfo, EpochPass, EpochSampler

MAX_ROWS = _core.BudgetPlan.most_rows
# A window is the rows that are sorted together. Under an order with lanes, each group of them holds one in memory.
_WINDOW_BYTES, _MIN_WINDOW = 128 << 20, 256
_STRIPED_GROUP = 32  # The lanes that a window spans, so that a batch has rows from all over sorted data.
_SAMPLED_EPOCHS = 8  # `even_out` plans this many, to estimate the most batches that any epoch needs.


class PlannedSampler(EpochSampler):
    """Its position counts rows along the epoch's batches, whatever the number of ranks."""

    _name: str  # These are for errors.
    _other_rows: str

    def __init__(
        self, info: DatasetInfo, table: NDArray[Any], total: float, max_rows: int, window: int, **options: Any
    ) -> None:
        """`table` has the size or the bucket of each index."""
        if options["pad_last"]:
            raise UsageError(f"pad_last fills a batch up to batch_size, and cannot apply to {self._name}")
        if info.size > MAX_ROWS:
            raise UsageError(f"epochs under {self._name} may have up to {MAX_ROWS} rows, and this has {info.size}")
        super().__init__(info, 1, **options)  # A rank takes one batch a step, as it would take one row.
        self._table = table
        self._settings = {
            "total": float(total),
            "max_rows": max_rows,
            "window": min(window, MAX_ROWS),
            "sizes": _core.crc32c(table),
        }
        self._loaded_window: int | None = None
        self._batches = 0  # The number of batches in every epoch, or 0 before `even_out`.
        self._cached_plan: tuple[Any, _core.BudgetPlan] | None = None  # The latest plan's inputs, and that plan.
        self._last_len: tuple[int, int] | None = None  # The epoch and the result of the latest `len`.
        self._cut_short: EpochPass | None = None  # A loop that was stopped at the `len` of another epoch.

    def _new_plan(self, **options: Any) -> _core.BudgetPlan:
        raise NotImplementedError

    @property
    def _epochs_vary(self) -> bool:
        """Whether they may differ in their number of batches."""
        raise NotImplementedError

    def _called(self, setting: str) -> str:
        return setting

    @property
    def _group(self) -> int:
        return min(self.lanes, _STRIPED_GROUP) if self.order == "striped" else 1

    @property
    def _window(self) -> int:
        room = _WINDOW_BYTES // (self.lanes // self._group if self.order == "striped" else 1)
        most = max(_MIN_WINDOW, int(room / max(1, self._info.row_bytes))) if self.lanes else MAX_ROWS
        return self._loaded_window or min(int(self._settings["window"]), most)

    @property
    def _mid_epoch(self) -> bool:
        return 0 < self._tracker.position < self._info.size

    def _plan(self, epoch: int) -> _core.BudgetPlan:
        options = self._shuffle_options(epoch) | {"max_rows": self._settings["max_rows"], "window": self._window}
        options |= {"batches": self._batches, "group": self._group}
        inputs, cached = (options, self.order, self._sources), self._cached_plan
        if not cached or cached[0] != inputs:
            self._cached_plan = None
            self._cached_plan = cached = inputs, self._new_plan(**options)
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
        varies = self._epochs_vary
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
                f"another epoch, so its other samples would be lost. Under {self._name}, ask for len in each epoch, or "
                "call loader.sampler.even_out() before the first len"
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
        changes = [name for name, value in self._settings.items() if saved and saved.get(name) != value]
        is_other_rule = saved is not None and ("drop_short" in saved) != ("drop_short" in self._settings)
        if mid_epoch and (changes or is_other_rule or not saved):
            why = self._other_rows
            if not saved or is_other_rule:
                why = (
                    "with a batch size" if not saved else "under Buckets" if "drop_short" in saved else "under a Budget"
                )
            elif changes[0] != "sizes":
                was, now = (_shown(settings[changes[0]]) for settings in (saved, self._settings))
                why = f"under {self._name} whose {self._called(changes[0])} was {was}, and is now {now}"
            raise StateError(
                f"this state was saved in the middle of an epoch, {why}. Batches are cut otherwise now, so samples "
                "would be lost and repeated. Finish that epoch as it began; any batching can follow an epoch's end"
            )
        if saved and not changes and not is_other_rule:
            self._loaded_window = int(saved["sorted"])
            self._batches = int(saved["batches"]) or (0 if mid_epoch else self._batches)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached_plan": None, "_cut_short": None}


def _shown(setting: Any) -> str:
    return str(setting) if isinstance(setting, bool) else "None" if setting == MAX_ROWS else f"{setting:.12g}"
