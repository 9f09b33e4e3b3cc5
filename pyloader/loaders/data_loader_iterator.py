"""The iterator of a `DataLoader`. It starts each epoch with the draws that torch's makes."""

from __future__ import annotations

import functools
import pickle
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings
from torch.utils.data import dataloader as torchs
from torch.utils.data._utils.pin_memory import pin_memory

from pyloader.errors import UsageError
from pyloader.execution.jobs.iterable_style import IteratorRequest, StreamBatches
from pyloader.execution.jobs.job import Job, Slowest, WorkerContext
from pyloader.execution.jobs.map_style import SampleBatches
from pyloader.execution.loop import Loop
from pyloader.execution.processes import PoolFeed, Route
from pyloader.execution.workers.pool import Pool
from pyloader.execution.workers.worker import WorkerConfig
from pyloader.loaders.data_loader_epoch import Epoch, InlineFeed, first_turns
from pyloader.loaders.data_loader_state import MIDDLE, EpochState

if TYPE_CHECKING:
    from pyloader.loaders.data_loader import DataLoader

_DEPTH = 2  # Batches on the device or in pinned memory.


class DataLoop(Loop):
    """Like torch's, it goes on after an error, and starts over at each `iter` of a loader with persistent workers."""

    _offers: Any

    def __new__(cls, loader: DataLoader[Any]) -> DataLoop:
        return super().__new__(cls, _Epochs(loader))  # type: ignore[arg-type, return-value]

    def _reset(self, loader: DataLoader[Any]) -> None:
        self._offers.begin(loader)

    # Programs use these two of torch's iterator, though they are private.
    _shutdown_workers = Loop.close

    @property
    def _workers(self) -> list[Any]:
        return list(self._offers.processes)

    def is_over(self) -> bool:
        """Whether the last batch has been handed over. For an iterable, that means waiting for the next."""
        return bool(self._offers.epoch.is_over())

    def __len__(self) -> int:
        return len(self._offers.sampler)

    def __reduce__(self) -> Any:
        raise NotImplementedError("the iterator of a DataLoader cannot be pickled: save loader.state_dict()")


class _Epochs:
    """It holds the workers. No thread holds it, so an iterator that is dropped stops its epoch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.sampler, self._loader = loader._index_sampler, weakref.ref(loader)
        self.processes: list[Any] = []
        self.epoch: Epoch
        self._pool: Pool | None = None
        self._stop: Callable[[], object] = int
        is_pipe = isinstance(loader.dataset, IterDataPipe) and dist.is_available() and dist.is_initialized()
        self._group = dist.new_group(backend="gloo") if is_pipe else None
        self.begin(loader)

    def begin(self, loader: DataLoader[Any]) -> None:
        try:
            self._begin(loader)
        except BaseException:
            self.close()
            raise

    def _begin(self, loader: DataLoader[Any]) -> None:
        self._stop()
        place, state, workers = EpochState(loader, begins=True), loader._loaded, loader.num_workers
        pool = self._pool if self._pool and self._pool.is_open and state is None else None
        if pool:
            place.follow(self.epoch.place)
        pipe_seed = None
        options = {"keyed": loader.keyed, "persistent": loader.persistent_workers, "shared": loader.shared_state}
        if not (state and place.resume(state, **options)):
            if place.seed is None:
                pipe_seed = self._open(loader, place)
                place.seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
            if workers:
                later_seed = self._open(loader, place)
                pipe_seed = later_seed if pipe_seed is None else pipe_seed
        loader._place, loader._loaded = place, None
        if workers and not pool:
            self.close()
            pool = self._pool = _start_workers(loader, place)
            self.processes = list(pool.processes)
        turns = first_turns(place, pipe_seed) if place.is_stream else []
        loader._loops.add(feed := _feed(loader, place, pool, turns))
        self.epoch = Epoch(loader, place, feed, turns, loader._stopwatch, keyed=loader.keyed)
        self._stop = self.epoch.stop = weakref.finalize(self, self.epoch.close)
        self.epoch.start()

    def _open(self, loader: DataLoader[Any], place: EpochState) -> int | None:
        if place.sampler:
            place.sampler.open()
        if not isinstance(loader.dataset, IterDataPipe):
            return None
        return int(torchs._share_dist_seed(loader.generator, self._group))

    def close(self) -> None:
        self._stop()
        if self._pool:
            self._pool.close()

    def __iter__(self) -> _Epochs:
        return self

    def __next__(self) -> tuple[Any, Callable[[], object]]:
        try:
            loader = self._loader()
            if loader is not None and loader._loaded:
                self._take_up(loader, loader._loaded)
            return self.epoch.offer()
        finally:
            self = loader = None  # type: ignore[assignment]  # A traceback keeps this frame, but not the workers.

    def _take_up(self, loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
        """A state that is loaded while the latest loop is open applies to that loop, which may be the only one."""
        place = self.epoch.place
        if loader._place is not place or not self.epoch.is_open:
            return
        if state["phase"] == MIDDLE or not place.settle().batches:
            self.begin(loader)
        else:
            place.finished = True  # The state leads to another epoch, which is the next loop's.


def _job(loader: DataLoader[Any], place: EpochState) -> Job:
    stacks = loader.collate_fn is default_collate and loader._auto_collation
    collate = None if stacks else loader.collate_fn
    if place.is_stream:
        return StreamBatches(loader.dataset, loader.batch_size, loader.drop_last, collate)
    if loader._auto_collation:
        return SampleBatches(loader.dataset, collate)
    return SampleBatches(loader.dataset, functools.partial(_of_the_only, loader.collate_fn), batched=False)


def _of_the_only(function: Callable[[Any], Any], samples: list[Any]) -> Any:
    return function(samples[0])


def _start_workers(loader: DataLoader[Any], place: EpochState) -> Pool:
    init, count = loader.worker_init_fn, loader.num_workers
    if not loader.prefetch_factor:
        raise UsageError("prefetch_factor must be greater than 0")
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        init = functools.partial(torchs._sharding_worker_init_fn, init, *torchs._get_distributed_settings())
    streams = {} if place.is_stream else place.settle().streams
    states = {worker: pickle.loads(saved) for worker, saved in streams.items()}
    config = WorkerConfig(_job(loader, place), count, place.seed or 0, init, loader.keyed, not place.is_stream, states)
    window = loader.prefetch_factor * count
    return Pool(config, loader.multiprocessing_context, window=window, ahead_bytes=loader._ahead_bytes)


def _feed(
    loader: DataLoader[Any], place: EpochState, pool: Pool | None, turns: list[IteratorRequest]
) -> PoolFeed | InlineFeed:
    route, slowest = _route(loader), loader._stopwatch.slowest or Slowest()
    if pool:
        lasting, in_order = loader.persistent_workers, loader.in_order
        return PoolFeed(pool, route, slowest, lasting=lasting, in_order=in_order, timeout=loader.timeout)
    if loader.timeout:
        raise UsageError("timeout cannot apply without num_workers")
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(loader.dataset, *torchs._get_distributed_settings())
    job = _job(loader, place)
    if isinstance(job, StreamBatches) and not place.has_ended(place.settle()):
        job.begin(turns[0])
    return InlineFeed(job, WorkerContext(slowest), route)


def _route(loader: DataLoader[Any]) -> Route:
    pin = None
    if loader.pin_memory and loader._target is None:
        if torch.accelerator.is_available():
            pin = pin_memory
        else:
            warnings.warn("'pin_memory' argument is set as true but no accelerator is found", stacklevel=2)
    return Route(loader._target, _DEPTH, loader._ahead_bytes, loader.keep_on_host, pin=pin)
