"""One epoch of a `DataLoader`. It draws from the sampler, and gives the workers tasks, just when torch's would."""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, default_collate, graph_settings

from pyloader import _core
from pyloader._util.torch_internals import pipe_sharding, pipe_worker_init, reported_length
from pyloader.errors import UsageError
from pyloader.execution.executor import Entry, Executor
from pyloader.execution.jobs.iterable_style import IterableStyleJob, IteratorRequest
from pyloader.execution.jobs.job import BatchIndices, Job, Slowest
from pyloader.execution.jobs.map_style import MapStyleJob
from pyloader.execution.loop import Epoch, LoopOwner, Offer
from pyloader.execution.processes import PoolWork, ProcessExecutor
from pyloader.execution.python_threads import JobWork, ThreadExecutor
from pyloader.execution.transfer.target import Target, TransferOptions
from pyloader.execution.workers.pool import ANY_WORKER, Pool
from pyloader.execution.workers.worker import WorkerConfig
from pyloader.loaders.data_loader_state import EpochProgress, EpochState
from pyloader.sampling.epoch_sampler import EpochPass

T_co = TypeVar("T_co", covariant=True)
_loop_numbers = itertools.count()
_DEPTH = 2  # Batches on the device or in pinned memory.


class DataLoaderBase(LoopOwner, DataLoader[T_co]):  # type: ignore[misc]
    """What its loops read from a `pyloader.DataLoader`, besides torch's own attributes."""

    keyed: bool
    shared_state: bool
    keep_on_host: tuple[str, ...]
    _target: Target | None
    _ahead_bytes: int
    _epoch_state: EpochState | None  # Of the latest loop.
    _loaded: Mapping[str, Any] | None  # The state for the next loop.


class DataLoaderEpoch(Epoch):
    """It outlasts an error or an interrupt, as the iterator of torch's `DataLoader` does."""

    stop: Callable[[], object]  # Calls `close`, once.

    def __init__(
        self, loader: DataLoaderBase[Any], state: EpochState, pool: Pool | None, pipe_seed: int | None
    ) -> None:
        self.state, self._keyed = state, loader.keyed
        progress, streams = state.settle(), range(max(1, state.workers) if state.is_stream else 0)
        # These start an iterable, one in each worker.
        self._requests = [IteratorRequest(next(_loop_numbers), pipe_seed, progress.streams.get(n)) for n in streams]
        self._executor, self._tasks = self._open(loader, pool)
        loader._open_loops.add(self._executor)
        self._batched, self._in_order = loader.batch_sampler is not None, loader.in_order
        self._told_length = reported_length(loader)
        self._key, self._by_index = _core.derive(state.seed or 0, state.passes), state.chain.gives_each_once
        self._assigned: dict[int, int] = {}  # The worker of each batch that has been submitted and not handed over.
        self._next, self._turn = progress.delivered.below, progress.turn
        self._sampler_loop: EpochPass | None = None  # An `ElasticSampler` must know how far its user has come.
        state.queue, state.is_open = self._executor.queue, True

    def _open(self, loader: DataLoaderBase[Any], pool: Pool | None) -> tuple[ThreadExecutor, PoolWork | JobWork]:
        """The executor, and what takes its tasks."""
        options, slowest = _transfer_options(loader), loader._stopwatch.slowest or Slowest()
        if pool:
            workers = PoolWork(pool, slowest, loader.persistent_workers, loader.in_order, loader.timeout)
            return ProcessExecutor(workers, None, options), workers
        if loader.timeout:
            raise UsageError("timeout cannot apply without num_workers")
        if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(loader.dataset, *pipe_sharding())
        job = _job(loader, self.state)
        if isinstance(job, IterableStyleJob) and not self.state.has_ended(self.state.settle()):
            job.begin(self._requests[0])
        # Nothing is made ahead, since the dataset may draw from the generators that the training draws from.
        work = JobWork(job, None, slowest)
        return ThreadExecutor(work, replace(options, depth=0, ahead_bytes=1, copies=options.to_device)), work

    def submit_first(self) -> None:
        """Torch's workers start on their batches at `iter`, before any is asked for."""
        self._submit(self.state.settle(), self._tasks.window)

    def start(self) -> Executor:
        return self._executor

    @property
    def is_open(self) -> bool:
        return not self._executor.closings

    def close(self) -> None:
        self.state.is_open = False
        self._executor.close()
        self._executor.drop()
        if self._sampler_loop:
            self._sampler_loop.running = False

    def offer(self, entry: Entry) -> Offer:
        report, progress = entry.note, self.state.settle()
        commit = functools.partial(self._executor.queue.take, entry, report)
        if self._tasks.window:
            self._submit(progress.after(report, is_stream=self.state.is_stream), self._tasks.window)
        if report.error:
            commit()
            raise report.error()
        if self._told_length is not None and progress.batches >= self._told_length:
            advice = " For multiprocessing data-loading, this may mean that each worker yields all samples."
            warnings.warn(
                f"len(loader) found that the IterableDataset has {self._told_length} samples, "
                f"but {progress.batches + 1} samples have been fetched.{advice if self.state.workers else ''}",
                stacklevel=4,
            )
        return entry.batch, commit

    def finish(self, final: Entry | None) -> None:
        self.state.finished |= final is None
        self.stop()  # This also empties the queue, where an error's traceback would keep the loop alive.

    def has_next(self) -> bool:
        """A worker whose iterable has ended gives a report with no batch, which is passed over here."""
        while self._has_tasks():
            if not self.state.is_stream:
                return True
            entry = self._executor.peek(0)
            if entry.final or entry.note.error or entry.note.details.has_batch:
                return True
            self._executor.queue.take(entry, entry.note)
        return False

    def _has_tasks(self) -> bool:
        state, progress = self.state, self.state.settle()
        if state.has_ended(progress) or state.finished:
            return False
        self._submit(progress, self._tasks.window or 1)
        return not state.sampler or progress.delivered.total < state.sampler.drawn

    def _submit(self, progress: EpochProgress, ahead: int) -> None:
        """Draws from the sampler until it is so many batches ahead, and submits those that there is room for."""
        sampler, end = self.state.sampler, progress.delivered.total + ahead
        while sampler and sampler.drawn < end and sampler.draw():
            pass
        if sampler and sampler.drawn and (loop := self.state.chain.latest_loop):
            self._sampler_loop = loop
            loop.waiting = range(sampler.drawn - progress.delivered.total if self._tasks.window else 0)
        if progress.report:
            self._assigned.pop(progress.report.number, None)
        while (number := self._next) < (sampler.drawn if sampler else end) and not self._executor.closings:
            if not progress.delivered.has(number):
                if number not in self._assigned and not self._assign(number, progress):
                    return
                worker = self._assigned[number]
                self._tasks.submit(number, self._task(number, worker), worker)
                self._turn = worker + 1
            self._next = number + 1

    def _assign(self, number: int, progress: EpochProgress) -> bool:
        """Picks the next worker that has not ended. If the order does not matter, a busy one is passed over."""
        if len(self._assigned) >= self._tasks.capacity():
            return False
        count = max(1, self.state.workers)
        workers = (worker % count for worker in range(self._turn, self._turn + count))
        workers = (worker for worker in workers if worker not in progress.ended)
        if not self._in_order and self._tasks.window and len(progress.ended) < count:
            loads = collections.Counter(self._assigned.values())
            most = self._tasks.window // (count - len(progress.ended))
            workers = (worker for worker in workers if loads[worker] < most)
        worker = ANY_WORKER if self._keyed else next(workers, None)
        if worker is not None:
            self._assigned[number] = worker
        return worker is not None

    def _task(self, number: int, worker: int) -> BatchIndices:
        if not self.state.sampler:
            return BatchIndices(None, request=self._requests[worker])
        indices = self.state.sampler.batches[number]
        indices = indices if self._batched else [indices]
        if not self._keyed:
            return BatchIndices(indices)
        indices = indices if isinstance(indices, list) else list(indices)
        if self._by_index and all(type(index) is int and index >= 0 for index in indices):
            return BatchIndices(indices, keys=[_core.derive(self._key, index) for index in indices])
        # An index may come again, and must then get other draws.
        key = _core.derive(_core.derive(self._key, 2**63 + self.state.chain.ranks[0]), number)
        return BatchIndices(indices, keys=[_core.derive(key, row) for row in range(len(indices))])


def _job(loader: DataLoaderBase[Any], state: EpochState) -> Job:
    stacks = loader.collate_fn is default_collate and loader.batch_sampler is not None
    collate = None if stacks else loader.collate_fn
    if state.is_stream:
        return IterableStyleJob(loader.dataset, loader.batch_size, loader.drop_last, collate)
    if loader.batch_sampler is not None:
        return MapStyleJob(loader.dataset, collate)
    return MapStyleJob(loader.dataset, functools.partial(_of_the_only, loader.collate_fn), batched=False)


def _of_the_only(function: Callable[[Any], Any], samples: list[Any]) -> Any:
    return function(samples[0])


def start_workers(loader: DataLoaderBase[Any], state: EpochState) -> Pool:
    init, count = loader.worker_init_fn, loader.num_workers
    if not loader.prefetch_factor:
        raise UsageError("prefetch_factor must be greater than 0")
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        init = functools.partial(pipe_worker_init, init, *pipe_sharding())
    streams = {} if state.is_stream else state.settle().streams
    states = {worker: pickle.loads(pickled) for worker, pickled in streams.items()}
    config = WorkerConfig(_job(loader, state), count, state.seed or 0, init, loader.keyed, not state.is_stream, states)
    window = loader.prefetch_factor * count
    return Pool(config, loader.multiprocessing_context, window=window, ahead_bytes=loader._ahead_bytes)


def _transfer_options(loader: DataLoaderBase[Any]) -> TransferOptions:
    if loader._target is not None:
        return TransferOptions(loader._target, _DEPTH, loader._ahead_bytes, loader.keep_on_host)
    pins = loader.pin_memory and torch.accelerator.is_available()
    if loader.pin_memory and not pins:
        warnings.warn("'pin_memory' argument is set as true but no accelerator is found", stacklevel=2)
    return TransferOptions(Target("cpu"), _DEPTH, loader._ahead_bytes, moves=False, pins=pins)
