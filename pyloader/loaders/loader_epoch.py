"""One loop of a `Loader`: its sampler gives the schedule, and the state is the count of steps handed over."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader._util import randomness
from pyloader.datasets.budget_sizes import check_batch
from pyloader.datasets.loop_setup import LoopLimits, reading
from pyloader.datasets.native import impl_of, is_native
from pyloader.execution.choose import ExecutorChoice
from pyloader.execution.executor import Entry, Executor, OpenLoops
from pyloader.execution.loop import Epoch, Offer
from pyloader.execution.python_threads import ThreadExecutor
from pyloader.execution.skipping import Skipped, note_skipped
from pyloader.execution.transfer.target import Target
from pyloader.plan.batch_plan import BatchPlan
from pyloader.plan.sample_steps import SampleSteps
from pyloader.sampling.budgets import Budget
from pyloader.sampling.epoch_sampler import EpochPass, EpochSampler


@dataclass(eq=False)
class LoaderEpoch(Epoch):
    choice: ExecutorChoice
    plan: BatchPlan | SampleSteps
    sampler: EpochSampler
    batch_transforms: Sequence[Callable[[Any], Any]]
    target: Target
    open_loops: OpenLoops
    skipped: list[Skipped]
    shares_executor = False

    def __post_init__(self) -> None:
        self._loop: EpochPass | None = None
        self._executor: Executor | None = None
        self._resources = contextlib.ExitStack()
        self._step = 0  # How many batches have been offered.
        plan, self.resolved = self.plan, self.choice.resolved
        self._assemble = plan.assemble if isinstance(plan, BatchPlan) else plan.after_transfer
        changes_rows = not is_native(self.resolved.data) or (isinstance(plan, BatchPlan) and bool(plan.functions))
        budget = self.resolved.budget
        self._budget_to_check = budget if changes_rows and isinstance(budget, Budget) and budget.columns else None

    def start(self) -> Executor:
        self.target.resolve()
        self.resolved.check_subsets()
        sampler, stored, limits = self.sampler, self.resolved.stored, LoopLimits()
        loop = self._loop = sampler.begin()
        self.mark_stopped = functools.partial(setattr, loop, "running", False)
        loop.running, self._steps = True, loop.schedule.steps
        if stored is not None:
            limits = self._resources.enter_context(reading(impl_of(stored), sampler.chunks_at_a_time(), sampler.order))
        self._resources.callback(self._close)
        worker_seed = self._key_at(loop, loop.start) >> 2
        self._executor = self.choice.start(self.plan, sampler, loop, self.target, limits, worker_seed)
        self.open_loops.add(self._executor)
        return self._executor

    def has_next(self) -> bool:
        return self._step < self._steps

    def offer(self, entry: Entry) -> Offer:
        loop, report = self._loop, entry.note
        assert loop and self._executor
        self._executor.discard(entry)
        if report.error:
            raise report.error()
        if report.details:
            note_skipped(self.skipped, report.details, self.resolved.request.max_skipped or 0)
        step = self._step = self._step + 1
        if not self.sampler.has_length:
            self._steps = loop.schedule.steps
        batch = self._assemble(entry.batch)
        if budget := self._budget_to_check:
            steps = self.resolved.request.transforms.get(budget.column, ())
            check_batch(budget, self.resolved.stored and self.resolved.measured, steps, batch)
        if self.batch_transforms:
            batch = self._transformed(batch, self._key_at(loop, loop.schedule.position_after(step)))
        if step == self._steps:  # Trainers stop at len(), and never ask for more.
            self._resources.close()
        self.sampler.before_batch(loop)
        return batch, functools.partial(setattr, loop, "done", step)

    def _transformed(self, batch: Any, key: int) -> Any:
        try:
            randomness.key_rng(key)
            for function in self.batch_transforms:
                batch = function(batch)
            return batch
        finally:
            randomness.key_rng(None)

    def _key_at(self, loop: EpochPass, position: int) -> int:
        rank = self.sampler.ranks.resolve()[0]
        return functools.reduce(_core.derive, (loop.epoch, position, rank), self.sampler.seed)

    def finish(self, final: Entry | None) -> None:
        if self._loop and not final:
            self.sampler.after_batches(self._loop)

    def leave(self) -> None:
        try:
            self._resources.close()
        finally:
            if self._loop:
                self.sampler.end(self._loop)

    def _close(self) -> None:
        """Stops the threads and workers, and frees what was made ahead. Only the loop may, or it could miss a batch."""
        if self._executor:
            self._executor.close()
        if isinstance(self._executor, ThreadExecutor):
            self._executor.drop()
