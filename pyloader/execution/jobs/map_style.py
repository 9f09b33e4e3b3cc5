"""The jobs that read a dataset by index and collate its samples in Python."""

from __future__ import annotations

import bisect
import itertools
import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pyloader import _core
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.mixing import SOURCE
from pyloader.datasets.native import impl_of, is_native, reads_batches
from pyloader.execution import collation
from pyloader.execution.jobs.job import WHOLE_BATCH, BatchIndices, Collate, EarlierError, Job, WorkerContext
from pyloader.execution.skipping import SkippedRows
from pyloader.plan.request import Request
from pyloader.plan.sample_steps import SampleSteps, add_key


class MapStyleJob(Job):
    """The batches of a map-style dataset, as torch makes them. With no `collate_fn`, they are joined by its rules."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, *, batched: bool = True) -> None:
        """`batched` is false if `__getitems__` is not to be used."""
        self.dataset, self._collate = dataset, collate_fn
        self._batched = batched and reads_batches(dataset)
        self._stores_early = collate_fn is None and not self._batched
        self.shares_rows = self._stores_early and collation.has_torchs_rules()

    def sample(self, task: BatchIndices, row: int, context: WorkerContext) -> Any:
        index = task.indices[row]
        sample = context.run(row, index, task.keys[row] if task.keys else None, operator.getitem, self.dataset, index)
        return context.store_early(sample, row, len(task.indices)) if self._stores_early else sample

    def make(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> tuple[Any, Any]:
        if self._batched:
            samples = context.run_for_batch(task, self.dataset.__getitems__, task.indices)
        else:
            task = task._replace(indices=list(task.indices))
            samples = self._one_by_one(task, context, made)
        return self._join(samples, task, context), ()

    def _one_by_one(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> list[Any]:
        rows = range(len(task.indices))
        return [_unless_failed(made[row]) if row in made else self.sample(task, row, context) for row in rows]

    def _join(self, samples: Any, task: BatchIndices, context: WorkerContext) -> Any:
        if self._collate:
            key = task.batch_key()
            return context.run(WHOLE_BATCH, task.indices, key and _core.derive(key, 0), self._collate, samples)
        try:
            return context.collate(samples, stored_early=self._stores_early)
        except Exception as error:
            context.name_sample(error, task.describe(WHOLE_BATCH))
            raise


def _unless_failed(made: Any) -> Any:
    if type(made) is EarlierError:
        raise made
    return made


class _Unreadable(Exception):
    """A sample that may be skipped. An error in the options or in a transform may not."""


class LoaderSampleJob(MapStyleJob):
    """Adds what a `Loader` offers beyond torch: columns, transforms, indices, masks and skipping."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, request: Request, steps: SampleSteps) -> None:
        self._request, self._steps = request, steps
        self._is_native = is_native(dataset)
        self._maps_native = isinstance(dataset, Mapped) and is_native(dataset.source)
        super().__init__(dataset, collate_fn)

    def code(self) -> dict[str, Any]:
        return {**super().code(), "transforms": self._steps.transforms}

    def sample(self, task: BatchIndices, row: int, context: WorkerContext) -> tuple[Any, Any] | str:
        """The sample and the values that are kept out of its collation; or the reason why it is skipped."""
        index = task.indices[row]
        try:
            sample, apart = context.run(row, index, task.keys[row], self._read, index, task.variants[row])
        except _Unreadable as unreadable:
            return str(unreadable)
        return context.store_early(sample, row, len(task.indices)) if self._stores_early else sample, apart

    def _read(self, index: int, variant: int) -> tuple[Any, Any]:
        try:
            sample = self._sample_at(index, variant)
        except Exception as error:
            if self._request.max_skipped is None:
                raise
            raise _Unreadable(f"sample {index}: {error!r}") from None
        return self._steps.of_sample(sample, index) if self._steps else (sample, None)

    def _sample_at(self, index: int, variant: int) -> Any:
        dataset = self.dataset
        if self._maps_native:
            return dataset.apply(impl_of(dataset.source).read([index], [variant])[0])
        return self._read_all([index], [variant])[0] if self._batched else dataset[index]

    def _read_all(self, indices: Sequence[int], variants: Sequence[int]) -> list[Any]:
        if self._is_native:
            return list(impl_of(self.dataset).read(indices, variants))
        return list(self.dataset.__getitems__(indices))

    def make(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> tuple[Any, SkippedRows]:
        request, count = self._request, len(task.indices)
        mask: list[Any] = [row < task.real for row in range(count)]
        skipped: SkippedRows = []
        if request.max_skipped is not None:
            fillers = _core.Fillers(task.indices, task.variants, task.real, self._index_range(), request.max_skipped)
            task, rows = self._with_fillers(task, context, made, fillers)
            mask, skipped = fillers.mask, fillers.skipped
        elif self._batched:
            rows = self._at_once(task, context)
        else:
            rows = self._one_by_one(task, context, made)
        batch = self._join([sample for sample, _ in rows], task, context)
        batch = self._steps.join(batch, [apart for _, apart in rows], task.indices, context.collate)
        if request.index_key is not None:
            add_key(batch, request.index_key, torch.tensor(task.indices))
        if request.source_sizes:
            ends = list(itertools.accumulate(request.source_sizes))
            add_key(batch, SOURCE, torch.tensor([bisect.bisect_right(ends, index) for index in task.indices]))
        if request.mask_key is not None:
            add_key(batch, request.mask_key, torch.tensor(mask, dtype=torch.bool))
        return batch, skipped

    def _index_range(self) -> int:
        rows = self.dataset.source if self._maps_native else self.dataset
        return impl_of(rows).index_range if is_native(rows) else len(rows)

    def _at_once(self, task: BatchIndices, context: WorkerContext) -> list[Any]:
        if self._is_native:
            start = time.perf_counter()
            samples = self._read_all(task.indices, task.variants)
            context.gather_seconds += time.perf_counter() - start
        else:
            samples = context.run_for_batch(task, self._read_all, task.indices, task.variants)
        if not self._steps:
            return [(sample, None) for sample in samples]
        rows = enumerate(zip(samples, task.indices, strict=True))
        return [context.run(row, i, task.keys[row], self._steps.of_sample, sample, i) for row, (sample, i) in rows]

    def _with_fillers(
        self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any], fillers: _core.Fillers
    ) -> tuple[BatchIndices, list[Any]]:
        now = task._replace(indices=list(task.indices), variants=list(task.variants))
        rows: list[Any] = []
        given = {index: index for index in task.indices}  # A stream's indices have their rows.
        while (row := len(rows)) < len(task.indices):
            index, now.variants[row] = fillers.row(row)  # type: ignore[index]
            now.indices[row] = given.get(index, index)
            is_made = row in made and now.indices[row] == task.indices[row]
            result = _unless_failed(made[row]) if is_made else self.sample(now, row, context)
            if isinstance(result, str):
                fillers.replace(row, result.encode(errors="backslashreplace"))
            else:
                rows.append(result)
        return now, rows
