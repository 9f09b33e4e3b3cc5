"""Joins the rows of streams into batches that look like those of stored data."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pyloader._util.ragged import Ragged
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.streams.mixing import StreamMix
from pyloader.errors import SchemaError
from pyloader.execution import collation
from pyloader.execution.jobs.job import WHOLE_BATCH, BatchIndices, WorkerContext
from pyloader.execution.jobs.map_style import LoaderSampleJob
from pyloader.execution.skipping import SkippedRows
from pyloader.execution.streams.steps import MixTasks, StreamRow, StreamTasks
from pyloader.plan.resolve import Resolved
from pyloader.plan.sample_steps import SampleSteps

_ATOMS = (int, float, str, bytes, bool, type(None))


class StreamJob(LoaderSampleJob):
    def __init__(self, resolved: Resolved, steps: SampleSteps, tasks: StreamTasks) -> None:
        super().__init__(resolved.data, resolved.collate_fn, resolved.request, steps)
        self._source, self._tasks = resolved.streamed, tasks

    def _sample_at(self, index: int, variant: int) -> Any:
        if isinstance(self._tasks, MixTasks) and not isinstance(index, StreamRow):
            index = self._tasks.row(index)  # It may be a filler's.
        if isinstance(index, StreamRow):
            sample = _copied(index.sample)  # After a `break` it is given again, and the user's code may change it.
        else:
            assert isinstance(self._source, StreamMix)
            sample = self._source.read(index, variant)
        return self.dataset.apply(sample) if isinstance(self.dataset, Mapped) else sample

    def _index_range(self) -> int:
        return sum(leaf.indices for leaf in self._source.leaves) if isinstance(self._source, StreamMix) else 2**62

    def make(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> tuple[Any, SkippedRows]:
        batch, skipped = super().make(task._replace(request=None), context, made)
        return batch, task.request + skipped

    def _join(self, samples: Any, task: BatchIndices, context: WorkerContext) -> Any:
        if self._collate:
            return super()._join(samples, task, context)
        return context.run(WHOLE_BATCH, task.indices, None, _collate, samples, "")


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(member) for key, member in value.items()}
    if type(value) is list:
        return value.copy() if set(map(type, value)).issubset(_ATOMS) else list(map(_copied, value))
    return value if type(value) in _ATOMS else value.copy() if type(value) is np.ndarray else copy.deepcopy(value)


def _collate(values: Sequence[Any], path: str) -> Any:
    """Numbers and arrays become a tensor, and lists of numbers a `Ragged`. What has no other form stays a list."""
    kinds = set(map(type, values))
    if all(issubclass(kind, Mapping) for kind in kinds):
        keys = dict.fromkeys(itertools.chain.from_iterable(values))
        return {key: _collate([value.get(key) for value in values], f"{path}.{key}") for key in keys}
    if all(issubclass(kind, tuple) for kind in kinds) and len(set(map(len, values))) == 1:
        members = [_collate(own, f"{path}.{number}") for number, own in enumerate(zip(*values, strict=True))]
        return getattr(values[0], "_make", tuple)(members)
    if kinds == {list}:
        numbers = _numbers(list(itertools.chain.from_iterable(values)))
        offsets = torch.tensor([0, *itertools.accumulate(map(len, values))])
        return list(values) if numbers is None else Ragged(numbers, offsets, offsets)
    if all(issubclass(kind, np.ndarray | torch.Tensor) for kind in kinds):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise SchemaError(
                f"the arrays in {path[1:] or 'these samples'} have several shapes, such as {sorted(shapes)[:2]}. End "
                "that field's transforms with Pad or AsList, or give lists"
            )
        return collation.collate(list(values if len(kinds) == 1 else map(torch.as_tensor, values)))
    numbers = _numbers(values)
    return list(values) if numbers is None else numbers


def _numbers(values: Sequence[Any]) -> torch.Tensor | None:
    kinds = set(map(type, values))
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        with contextlib.suppress(OverflowError):
            return torch.from_numpy(np.array(values, np.int64 if kinds <= {int} else None))
    return None
