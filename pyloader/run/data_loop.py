"""The iterator of a `DataLoader`. It draws from the sampler and the generators just when torch's would."""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings
from torch.utils.data import dataloader as torchs
from torch.utils.data._utils.pin_memory import pin_memory

from pyloader import _core
from pyloader.batch.jobs import Desk, Hand, Job
from pyloader.batch.per_sample import SampleBatches
from pyloader.batch.streams import StreamBatches, Turn
from pyloader.device.target import Target
from pyloader.errors import UsageError
from pyloader.order.sampler_pass import SamplerPass
from pyloader.run.feed import Entry, Feed
from pyloader.run.loops import Loop
from pyloader.run.places import Place
from pyloader.run.pooled import PoolFeed, Report, Route, RoutedWork
from pyloader.workers.pool import ANY_WORKER, Pool
from pyloader.workers.worker import Brief

if TYPE_CHECKING:
    from pyloader.run.data_loader import DataLoader

_DEPTH = 2  # Batches on the device or in pinned memory.
_loops = itertools.count()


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
        self.sampler = loader._index_sampler
        self.processes: list[Any] = []
        self.epoch: _Epoch
        self._pool: Pool | None = None
        self._stop: Callable[[], object] = int
        is_pipe = isinstance(loader.dataset, IterDataPipe) and dist.is_available() and dist.is_initialized()
        self._group = dist.new_group(backend="gloo") if is_pipe else None
        self.begin(loader)

    def begin(self, loader: DataLoader[Any]) -> None:
        self._stop()
        place, state, workers = Place(loader), loader._loaded, loader.num_workers
        place.begin()
        pool = self._pool if self._pool and self._pool.is_open and state is None else None
        if pool:
            before = self.epoch.place
            place.seed, place.passes, place.streams = (
                before.seed,
                before.passes + 1,
                {} if place.is_stream else before.streams,
            )
        pipe_seed = None
        if not (state and place.resume(state, keyed=loader.keyed, persistent=loader.persistent_workers)):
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
        self.epoch = _Epoch(loader, place, pool, pipe_seed)
        self._stop = self.epoch.stop = weakref.finalize(self, self.epoch.close)
        self.epoch.start()

    def _open(self, loader: DataLoader[Any], place: Place) -> int | None:
        if isinstance(place.window, SamplerPass):
            place.window.open()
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
        return self.epoch.offer()


def _job(loader: DataLoader[Any], place: Place) -> Job:
    stacks = loader.collate_fn is default_collate and loader._auto_collation
    collate = None if stacks else loader.collate_fn
    if place.is_stream:
        return StreamBatches(loader.dataset, loader.batch_size, loader.drop_last, collate)
    if loader._auto_collation:
        return SampleBatches(loader.dataset, collate)
    return SampleBatches(loader.dataset, functools.partial(_of_the_only, loader.collate_fn), batched=False)


def _of_the_only(function: Callable[[Any], Any], samples: list[Any]) -> Any:
    return function(samples[0])


def _start_workers(loader: DataLoader[Any], place: Place) -> Pool:
    init, count = loader.worker_init_fn, loader.num_workers
    if not loader.prefetch_factor:
        raise UsageError("prefetch_factor must be greater than 0")
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        init = functools.partial(torchs._sharding_worker_init_fn, init, *torchs._get_distributed_settings())
    states = {} if place.is_stream else {worker: pickle.loads(saved) for worker, saved in place.streams.items()}
    brief = Brief(_job(loader, place), count, place.seed or 0, init, loader.keyed, not place.is_stream, states)
    window = loader.prefetch_factor * count
    return Pool(brief, loader.multiprocessing_context, window=window, ahead_bytes=loader._ahead_bytes)


def _route(loader: DataLoader[Any]) -> Route:
    pin = None
    if loader.pin_memory and loader._target is None:
        if torch.accelerator.is_available():
            pin = pin_memory
        else:
            warnings.warn("'pin_memory' argument is set as true but no accelerator is found", stacklevel=2)
    return Route(loader._target, _DEPTH, loader._ahead_bytes, loader.keep_on_host, pin=pin)


class _Epoch:
    stop: Callable[[], object]  # Calls `close`, once.

    def __init__(self, loader: DataLoader[Any], place: Place, pool: Pool | None, pipe_seed: int | None) -> None:
        self.place, self._pool, self._stopwatch = place, pool, loader._stopwatch
        self._batched, self._keyed, self._in_order = loader._auto_collation, loader.keyed, loader.in_order
        self._ahead = pool.window if pool else 0
        self._key = _core.derive(place.seed or 0, place.passes)
        self._by_index = place.chain.gives_each_once
        self._turns = (
            {
                worker: Turn(next(_loops), pipe_seed, place.streams.get(worker))
                for worker in range(max(1, place.workers))
            }
            if place.is_stream
            else {}
        )
        self._dealt: dict[int, int] = {}  # The worker of each batch that is out.
        self._next, self._turn, self._rows = 0, place.turn, 1
        self._told_length = loader._IterableDataset_len_called
        route, slowest, self._before = _route(loader), loader._stopwatch.slowest, place.batches
        assert slowest is not None
        self._feed: Feed
        if pool:
            options = {"lasting": loader.persistent_workers, "in_order": loader.in_order, "timeout": loader.timeout}
            self._feed = PoolFeed(pool, route, slowest, **options)  # type: ignore[arg-type]
        else:
            if loader.timeout:
                raise UsageError("timeout cannot apply without num_workers")
            if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
                graph_settings.apply_sharding(loader.dataset, *torchs._get_distributed_settings())
            job = _job(loader, place)
            if isinstance(job, StreamBatches) and not place.has_ended:
                job.begin(self._turns[0])
            self._inline = _Inline(job, Desk(slowest), route)
            self._feed = Feed(self._inline, route.target or Target("cpu"), threads=0, depth=0, ahead_bytes=1)
        place.queue = self._feed.queue
        loader._loops.add(self._feed)

    def start(self) -> None:
        self._stopwatch.start(self._times)
        self._deal(self._ahead)

    def _times(self) -> dict[str, float]:
        self.place.settle(errors=False)
        return {"batches": self.place.batches - self._before, **self._feed.seconds()}

    def close(self) -> None:
        self._feed.close()
        self._stopwatch.stop(self._times)
        self._feed.drop()

    def offer(self) -> tuple[Any, Callable[[], object]]:
        if (entry := self._peek()) is None:
            self.place.finished = True
            self.stop()
            raise StopIteration
        commit = functools.partial(self._feed.queue.take, entry, entry.note)
        if entry.note.error:
            commit()
            raise entry.note.error()
        if self._pool:
            self._deal(self._ahead + 1, offered=1)
        if self._told_length is not None and self.place.batches >= self._told_length:
            self._warn_of_length(self.place.batches + 1)
        entry.shipment.receive()
        return entry.item, commit

    def is_over(self) -> bool:
        return self._peek() is None if self.place.is_stream else not self._has_more()

    def _has_more(self) -> bool:
        place = self.place
        place.settle()
        if place.finished or place.has_ended:
            return False
        self._deal(max(1, self._ahead))
        return place.window.handed < place.window.drawn

    def _peek(self) -> Entry | None:
        while self._has_more():
            entry = self._feed.peek(0)
            if entry.error:
                raise entry.error
            if not self.place.is_stream or entry.note.error or entry.note.note.has_batch:
                return entry
            self._feed.queue.take(entry, entry.note)
        return None

    def _deal(self, ahead: int, offered: int = 0) -> None:
        """Draws until so many are pending, and gives out as many of them as there is room for."""
        window = self.place.window
        while window.drawn - window.handed < ahead and window.draw():
            pass
        if self._feed.closings:
            return
        if (last := self._feed.queue.note) is not None:
            self._dealt.pop(last.number, None)
        for number in window.pending(self._next):
            room = self._pool.room(self._rows) + offered if self._pool else 1
            if number not in self._dealt and (len(self._dealt) >= room or not self._assign(number, offered)):
                return
            hand = self._hand(number, worker := self._dealt[number])
            if isinstance(self._feed, PoolFeed):
                self._feed.post(number, hand, worker)
                self._rows = max(self._rows, self._feed.rows_of(hand))
            else:
                self._inline.task = number, hand
            self._next, self._turn = number + 1, worker + 1

    def _assign(self, number: int, offered: int) -> bool:
        """In turn, among the workers that have not ended. If the order does not matter, a busy one is passed over."""
        count = max(1, self.place.workers)
        workers = [(self._turn + step) % count for step in range(count)] if not self._keyed else [ANY_WORKER]
        if self.place.ended:
            workers = [worker for worker in workers if worker not in self.place.ended]
        if self._pool and not self._in_order and not self._keyed:
            loads = collections.Counter(self._dealt.values())
            if offered:
                loads[self._feed.queue.peek().note.worker] -= 1
            workers = [worker for worker in workers if loads[worker] < self._ahead // len(workers)]
        if workers:
            self._dealt[number] = workers[0]
        return bool(workers)

    def _hand(self, number: int, worker: int) -> Hand:
        if not isinstance(self.place.window, SamplerPass):
            return Hand(None, turn=self._turns[worker])
        indices = self.place.window.batches[number]
        indices = indices if self._batched else [indices]
        if not self._keyed:
            return Hand(indices)
        indices = indices if isinstance(indices, list) else list(indices)
        if self._by_index and all(type(index) is int and index >= 0 for index in indices):
            return Hand(indices, keys=[_core.derive(self._key, index) for index in indices])
        # An index may come again, and must then get other draws.
        key = _core.derive(_core.derive(self._key, 2**63 + self.place.chain.ranks[0]), number)
        return Hand(indices, keys=[_core.derive(key, row) for row in range(len(indices))])

    def _warn_of_length(self, count: int) -> None:
        advice = " For multiprocessing data-loading, this may mean that each worker yields all samples."
        warnings.warn(
            f"len(loader) found that the IterableDataset has {self._told_length} samples, "
            f"but {count} samples have been fetched.{advice if self._pool else ''}",
            stacklevel=4,
        )


class _Inline(RoutedWork):
    """With no workers, nothing is made ahead: the dataset may draw from the generators that the training does."""

    task: tuple[int, Hand]

    def __init__(self, job: Job, desk: Desk, route: Route) -> None:
        super().__init__(route)
        self._job, self._desk = job, desk
        self.copy = route.target is not None and route.target.resolve().type != "cpu"

    def make(self, count: int) -> tuple[Any, Report]:
        number, hand = self.task
        try:
            batch, note = self._job.make_here(hand, self._desk)
        except Exception as error:
            return None, Report(number, 0, None, [error].pop)
        return self.routed(batch), Report(number, 0, note, None)
