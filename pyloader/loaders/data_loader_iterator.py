"""The iterator of a `DataLoader`. It starts each epoch with the draws that torch's makes."""

from __future__ import annotations

import functools
import itertools
import pickle
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings

from pyloader._util import torch_internals
from pyloader.errors import UsageError
from pyloader.execution.jobs.iterable_style import IterableStyleJob, IteratorRequest
from pyloader.execution.jobs.job import Job, Slowest
from pyloader.execution.jobs.map_style import MapStyleJob
from pyloader.execution.loop import Loop, LoopOwner, Offer, run_epoch
from pyloader.execution.processes import ProcessExecutor
from pyloader.execution.python_threads import JobWork, ThreadExecutor
from pyloader.execution.transfer.target import Target, TransferOptions
from pyloader.execution.workers.pool import Pool
from pyloader.execution.workers.worker import WorkerConfig
from pyloader.loaders.data_loader_epoch import DataLoaderEpoch
from pyloader.loaders.data_loader_state import MIDDLE, EpochState
from pyloader.sampling.epoch_position import check_peeks

T_co = TypeVar("T_co", covariant=True)
_loop_numbers = itertools.count()
_DEPTH = 2  # Batches on the device or in pinned memory.


class DataLoaderBase(LoopOwner, torch.utils.data.DataLoader[T_co]):  # type: ignore[misc]
    """What the iterator reads from a `pyloader.DataLoader`, besides torch's own attributes."""

    keyed: bool
    shared_state: bool
    keep_on_host: tuple[str, ...]
    _target: Target | None
    _ahead_bytes: int
    _epoch_state: EpochState | None  # Of the latest loop.
    _loaded: Mapping[str, Any] | None  # The state for the next loop.


class DataLoaderIterator(Loop):
    """Like torch's, it goes on after an error, and starts over at each `iter` of a loader with persistent workers."""

    def __new__(cls, loader: DataLoaderBase[Any]) -> DataLoaderIterator:
        epochs = _Epochs(loader)
        return super().__new__(cls, epochs, epochs.is_over)  # type: ignore[return-value]

    def _reset(self, loader: DataLoaderBase[Any]) -> None:
        self._offers.begin(loader)

    # Programs use these two of torch's iterator, though they are private.
    _shutdown_workers = Loop.close

    @property
    def _workers(self) -> list[Any]:
        return list(self._offers.processes)

    def __len__(self) -> int:
        return len(self._offers.sampler)

    def __reduce__(self) -> Any:
        raise NotImplementedError("the iterator of a DataLoader cannot be pickled: save loader.state_dict()")


class _Epochs(Iterator[Offer]):
    """The offers of one epoch after another. No thread refers to it, so dropping the iterator stops its workers."""

    def __init__(self, loader: DataLoaderBase[Any]) -> None:
        self.sampler, self._loader = torch_internals.index_sampler(loader), weakref.ref(loader)
        self._stopwatch = loader._stopwatch
        self._offers: Generator[Offer, None, None] | None = None
        self.processes: list[Any] = []
        self.epoch: DataLoaderEpoch
        self._pool: Pool | None = None
        self._stop: Callable[[], object] = int
        is_pipe = isinstance(loader.dataset, IterDataPipe) and dist.is_available() and dist.is_initialized()
        self._group = dist.new_group(backend="gloo") if is_pipe else None
        self.begin(loader)

    def begin(self, loader: DataLoaderBase[Any]) -> None:
        try:
            self._begin(loader)
        except BaseException:
            self.close()
            raise

    def _begin(self, loader: DataLoaderBase[Any]) -> None:
        self._stop()
        self._offers = None
        state, saved, workers = EpochState(loader, begins=True), loader._loaded, loader.num_workers
        if before := loader._epoch_state:
            state.outer = next((one for one in (before, before.outer) if one and one.is_open), None)
            if saved is None and (saved := before.peeked_at()):
                state.outer, state.peeks = before.outer, before.peeks + 1
                check_peeks(state.peeks)
                state.prepare(saved)
        pool = self._pool if self._pool and self._pool.is_open and saved is None else None
        if pool:
            state.follow(self.epoch.state)
        pipe_seed = None
        options = {"keyed": loader.keyed, "persistent": loader.persistent_workers, "shared": loader.shared_state}
        if not (saved and state.resume(saved, **options)):
            if state.seed is None:
                pipe_seed = self._open(loader, state)
                state.seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
            if workers:
                later_seed = self._open(loader, state)
                pipe_seed = later_seed if pipe_seed is None else pipe_seed
        loader._epoch_state, loader._loaded = state, None
        if workers and not pool:
            self.close()
            pool = self._pool = _start_workers(loader, state)
            self.processes = list(pool.processes)
        self.epoch = _new_epoch(loader, state, pool, pipe_seed)
        self._stop = self.epoch.stop = weakref.finalize(self, self.epoch.close)
        self.epoch.submit_first()

    def _open(self, loader: DataLoaderBase[Any], state: EpochState) -> int | None:
        if state.sampler:
            state.sampler.open()
        if not isinstance(loader.dataset, IterDataPipe):
            return None
        return int(torch_internals.share_pipe_seed(loader.generator, self._group))

    def close(self) -> None:
        self._stop()
        self._offers = None  # That stops its stopwatch.
        if self._pool:
            self._pool.close()

    def is_over(self) -> bool:
        return self.epoch.is_over()

    def __next__(self) -> Offer:
        try:
            loader = self._loader()
            if loader is not None and loader._loaded:
                self._take_up(loader, loader._loaded)
            elif loader is not None and self.epoch.is_open:
                loader._epoch_state = self.epoch.state  # Another loop may have run since its last batch.
            offers = self._offers
            if offers is None or offers.gi_frame is None:  # type: ignore[attr-defined]
                offers = self._offers = run_epoch(self.epoch, self._stopwatch)  # An error ends a loop, not its epoch.
            return next(offers)
        finally:
            # A traceback keeps this frame, and must not keep the workers.
            self = loader = offers = None  # type: ignore[assignment]

    def _take_up(self, loader: DataLoaderBase[Any], saved: Mapping[str, Any]) -> None:
        """A state that is loaded while the latest loop is open applies to that loop, which may be the only one."""
        state, latest = self.epoch.state, loader._epoch_state
        if not (self.epoch.is_open and latest and state in (latest, latest.outer)):
            return
        if saved["phase"] == MIDDLE or not state.settle().batches:
            self.begin(loader)
        else:
            state.finished = True  # The state leads to another epoch, which is the next loop's.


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


def _start_workers(loader: DataLoaderBase[Any], state: EpochState) -> Pool:
    init, count = loader.worker_init_fn, loader.num_workers
    if not loader.prefetch_factor:
        raise UsageError("prefetch_factor must be greater than 0")
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        init = functools.partial(torch_internals.pipe_worker_init, init, *torch_internals.pipe_sharding())
    streams = {} if state.is_stream else state.settle().streams
    states = {worker: pickle.loads(pickled) for worker, pickled in streams.items()}
    config = WorkerConfig(_job(loader, state), count, state.seed or 0, init, loader.keyed, not state.is_stream, states)
    window = loader.prefetch_factor * count
    return Pool(config, loader.multiprocessing_context, window=window, ahead_bytes=loader._ahead_bytes)


def _new_epoch(
    loader: DataLoaderBase[Any], state: EpochState, pool: Pool | None, pipe_seed: int | None
) -> DataLoaderEpoch:
    options, slowest = _transfer_options(loader), loader._stopwatch.slowest or Slowest()
    progress, workers = state.settle(), range(max(1, state.workers) if state.is_stream else 0)
    requests = [IteratorRequest(next(_loop_numbers), pipe_seed, progress.streams.get(worker)) for worker in workers]
    executor: ThreadExecutor
    tasks: ProcessExecutor | JobWork
    if pool:
        persistent = loader.persistent_workers
        executor = tasks = ProcessExecutor(
            pool, None, options, slowest, persistent=persistent, in_order=loader.in_order, timeout=loader.timeout
        )
    else:
        if loader.timeout:
            raise UsageError("timeout cannot apply without num_workers")
        if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(loader.dataset, *torch_internals.pipe_sharding())
        job = _job(loader, state)
        if isinstance(job, IterableStyleJob) and not state.has_ended(progress):
            job.begin(requests[0])
        # Nothing is made ahead, since the dataset may draw from the generators that the training draws from.
        tasks = JobWork(job, None, slowest)
        executor = ThreadExecutor(tasks, replace(options, depth=0, ahead_bytes=1, copies=options.to_device))
    loader._open_loops.add(executor)
    return DataLoaderEpoch(loader, state, executor, tasks, requests, keyed=loader.keyed)


def _transfer_options(loader: DataLoaderBase[Any]) -> TransferOptions:
    if loader._target is not None:
        return TransferOptions(loader._target, _DEPTH, loader._ahead_bytes, loader.keep_on_host)
    pins = loader.pin_memory and torch.accelerator.is_available()
    if loader.pin_memory and not pins:
        warnings.warn("'pin_memory' argument is set as true but no accelerator is found", stacklevel=2)
    return TransferOptions(Target("cpu"), _DEPTH, loader._ahead_bytes, moves=False, pins=pins)
