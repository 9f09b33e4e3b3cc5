"""The job for the native path when Python has a part in it: a function among the steps, or worker processes."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from typing import Any

import torch

from pyloader import _core
from pyloader._util import native
from pyloader.datasets.native import NativeDataset, impl_of
from pyloader.execution.jobs.job import BatchIndices, Job, WorkerContext
from pyloader.execution.skipping import SkippedRows
from pyloader.execution.transfer.target import Target
from pyloader.plan.batch_plan import BatchPlan
from pyloader.transforms.slices import one_sample


class GatherJob(Job):
    """Has the engine gather a batch on the calling thread, on the host, and then applies the user's functions."""

    def __init__(
        self, dataset: NativeDataset, plan: BatchPlan, at_once: int, ahead_bytes: int, *, in_loop: bool
    ) -> None:
        """`in_loop` is false for a worker process, which may outlast the loop."""
        self._in_loop = in_loop
        self.dataset, self._plan, self._limits = dataset, plan, (at_once, ahead_bytes)
        if in_loop:
            self.reader  # noqa: B018  (Opened before several threads ask for it.)

    @functools.cached_property
    def reader(self) -> _core.Reader:
        """Opened at first use, and so in the worker process if there is one."""
        outlet = Target("cpu").native().open_outlet(native.transfer().TransferState(*self._limits), 1)
        return _core.Reader(impl_of(self.dataset).source, self._plan.compiled, outlet)

    def cancel(self) -> None:
        self.reader.cancel()

    def code(self) -> dict[str, Any]:
        return {"transforms": self._plan.transforms}

    def make(
        self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]
    ) -> tuple[list[Any], SkippedRows]:
        start, functions = time.perf_counter(), self._plan.functions
        notes: list[_core.PatchNotes] | None = [] if functions else None
        rows = task.indices, task.variants, task.real, task.keys
        outputs, skipped = self.reader.read(*rows, self._in_loop, task.turn, notes)
        context.gather_seconds += time.perf_counter() - start
        if not functions:
            return outputs, skipped

        def of_row(row: int, values: tuple[Any, ...]) -> list[Any]:
            with one_sample(notes[row] if notes else None):
                return [field.of_row(one, indices[row]) for field, one in zip(functions.values(), values, strict=True)]

        keys, indices = outputs.pop().view(torch.uint64).tolist(), outputs.pop().tolist()
        by_row = enumerate(zip(*(outputs[number] for number in functions), strict=True))
        results = [context.run(row, indices[row], keys[row], of_row, row, values) for row, values in by_row]
        for (number, field), column in zip(functions.items(), zip(*results, strict=True), strict=True):
            outputs[number] = field.join(list(column), indices, context.collate)
        return outputs, skipped
