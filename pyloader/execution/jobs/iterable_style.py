"""The job for an `IterableDataset`. Each batch comes with the dataset's state after it."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, graph_settings

from pyloader._util.arguments import has_state
from pyloader.execution.jobs.hugging_face_streams import forget_loaded_state, resumable
from pyloader.execution.jobs.job import WHOLE_BATCH, BatchIndices, Collate, Job, WorkerContext


class IteratorRequest(NamedTuple):
    """Asks for the next batch."""

    loop: int  # A new number starts the dataset anew.
    pipe_seed: int | None
    resume: bytes | None  # The state to start from, as in an `IteratorResult`.


class IteratorResult(NamedTuple):
    has_batch: bool
    ended: bool
    state: bytes | str | None  # Pickled, or why there is none.
    samples: int


class IterableStyleJob(Job):
    def __init__(self, dataset: Any, batch_size: int | None, drop_last: bool, collate_fn: Collate | None) -> None:
        self.dataset, self._size, self._drop_last, self._collate = dataset, batch_size, drop_last, collate_fn
        self._has_state = has_state(dataset)
        self._loop = -1
        self._samples: Iterator[Any] | None = None  # None once it has ended.
        self._group: list[Any] = []  # It outlasts an interrupt.

    def begin(self, request: IteratorRequest) -> None:
        self._loop, self._samples, self._group = request.loop, None, []
        if isinstance(self.dataset, IterDataPipe) and request.pipe_seed is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(request.pipe_seed))
        state = None if request.resume is None else pickle.loads(request.resume)
        self._stream, self._resumes = resumable(self.dataset, state), request.resume is not None
        if self._resumes:
            self._stream.load_state_dict(state)
        self._samples = iter(self._stream)

    def make(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> tuple[Any, IteratorResult]:
        if task.request.loop != self._loop:
            self.begin(task.request)
        try:
            context.run(WHOLE_BATCH, None, None, self._fill)
        except Exception:
            self._group = []
            raise
        if self._resumes:
            self._resumes = False
            forget_loaded_state(self.dataset)
        group, batch = self._group, None
        self._group = []
        has_batch = bool(group) and not (self._drop_last and self._samples is None)
        if has_batch and self._collate:
            batch = context.run(WHOLE_BATCH, None, None, self._collate, group if self._size else group[0])
        elif has_batch:
            batch = context.collate(group)
        return batch, IteratorResult(has_batch, self._samples is None, self._state(), len(group))

    def _fill(self) -> None:
        try:
            while self._samples is not None and len(self._group) < (self._size or 1):
                self._group.append(next(self._samples))
        except StopIteration:
            self._samples = None

    def _state(self) -> bytes | str | None:
        if not self._has_state or self._samples is None:
            return None
        try:
            return pickle.dumps(self._stream.state_dict())
        except Exception as error:  # It matters only if a state is asked for.
            return repr(error)
