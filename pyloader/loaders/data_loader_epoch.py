"""One epoch of a `DataLoader`. It draws from the sampler, and deals to the workers, just when torch's would."""

from __future__ import annotations

import collections
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from pyloader import _core
from pyloader.execution.jobs.iterable_style import IteratorRequest
from pyloader.execution.jobs.job import BatchIndices, Job, WorkerContext
from pyloader.execution.processes import PoolFeed, Report, Route, RoutedWork
from pyloader.execution.python_threads import Entry, Feed
from pyloader.execution.stats import Stopwatch
from pyloader.execution.transfer.target import Target
from pyloader.execution.workers.pool import ANY_WORKER
from pyloader.loaders.data_loader_state import EpochProgress, EpochState
from pyloader.sampling.epoch_sampler import EpochPass

_loops = itertools.count()


class InlineFeed(Feed):
    """With no workers, nothing is made ahead: the dataset may draw from the generators that the training does."""

    ahead = 0

    def __init__(self, job: Job, context: WorkerContext, route: Route) -> None:
        self._inline = _Inline(job, context, route)
        super().__init__(self._inline, route.target or Target("cpu"), threads=0, depth=0, ahead_bytes=1)

    def room(self) -> int:
        return 1

    def post(self, number: int, task: BatchIndices, worker: int) -> None:
        self._inline.task = number, task


class _Inline(RoutedWork):
    task: tuple[int, BatchIndices]

    def __init__(self, job: Job, context: WorkerContext, route: Route) -> None:
        super().__init__(route)
        self._job, self._context = job, context
        self.copy = route.target is not None and route.target.resolve().type != "cpu"

    def make(self, count: int) -> tuple[Any, Report]:
        number, task = self.task
        try:
            batch, note = self._job.make_here(task, self._context)
        except Exception as error:
            return None, Report(number, 0, None, [error].pop)
        return self.routed(batch), Report(number, 0, note, None)


def first_turns(place: EpochState, pipe_seed: int | None) -> list[IteratorRequest]:
    """What starts an iterable, for each worker."""
    streams = place.settle().streams
    return [IteratorRequest(next(_loops), pipe_seed, streams.get(worker)) for worker in range(max(1, place.workers))]


class Epoch:
    stop: Callable[[], object]  # Calls `close`, once.

    def __init__(
        self,
        loader: DataLoader[Any],
        place: EpochState,
        feed: PoolFeed | InlineFeed,
        turns: list[IteratorRequest],
        stopwatch: Stopwatch,
        *,
        keyed: bool,
    ) -> None:
        self.place, self._feed, self._turns, self._stopwatch, self._keyed = place, feed, turns, stopwatch, keyed
        self._batched, self._in_order = loader._auto_collation, loader.in_order
        self._told_length = loader._IterableDataset_len_called
        self._key, self._by_index = _core.derive(place.seed or 0, place.passes), place.chain.gives_each_once
        self._first = mark = place.settle()
        self._dealt: dict[int, int] = {}  # The worker of each batch that is out.
        self._next, self._turn = mark.handed.below, mark.turn
        self._sampler_loop: EpochPass | None = None  # An `ElasticSampler` must know how far its user has come.
        place.queue = feed.queue

    def start(self) -> None:
        self._stopwatch.start(self._times)
        self._deal(self._first, self._feed.ahead)

    def _times(self) -> dict[str, float]:
        return {"batches": self.place.settle(errors=False).batches - self._first.batches, **self._feed.seconds()}

    @property
    def is_open(self) -> bool:
        return not self._feed.closings

    def close(self) -> None:
        self._feed.close()
        self._stopwatch.stop(self._times)
        self._feed.drop()
        if self._sampler_loop:
            self._sampler_loop.running = False

    def offer(self) -> tuple[Any, Callable[[], object]]:
        """The next batch, and the function that records its hand-over."""
        if (entry := self._peek()) is None:
            self.place.finished = True
            self.stop()
            raise StopIteration
        commit, mark = functools.partial(self._feed.queue.take, entry, entry.note), self.place.settle()
        if self._feed.ahead:
            self._deal(mark.after(entry.note, is_stream=self.place.is_stream), self._feed.ahead)
        if entry.note.error:
            commit()
            raise entry.note.error()
        if self._told_length is not None and mark.batches >= self._told_length:
            advice = " For multiprocessing data-loading, this may mean that each worker yields all samples."
            warnings.warn(
                f"len(loader) found that the IterableDataset has {self._told_length} samples, "
                f"but {mark.batches + 1} samples have been fetched.{advice if self.place.workers else ''}",
                stacklevel=3,
            )
        entry.pending_copy.receive()
        return entry.item, commit

    def is_over(self) -> bool:
        return self._peek() is None if self.place.is_stream else not self._has_more()

    def _has_more(self) -> bool:
        place = self.place
        if place.has_ended(mark := place.settle()) or place.finished:
            return False
        self._deal(mark, self._feed.ahead or 1)
        return not place.sampler or mark.handed.total < place.sampler.drawn

    def _peek(self) -> Entry | None:
        while self._has_more():
            entry = self._feed.peek(0)
            if entry.error:  # No batch can follow it, and in the queue its traceback would keep the loop alive.
                self.stop()
                raise entry.error
            if not self.place.is_stream or entry.note.error or entry.note.note.has_batch:
                return entry
            self._feed.queue.take(entry, entry.note)
        return None

    def _deal(self, mark: EpochProgress, ahead: int) -> None:
        """Draws until so many batches follow the mark, and gives out as many of them as there is room for."""
        sampler, end = self.place.sampler, mark.handed.total + ahead
        while sampler and sampler.drawn < end and sampler.draw():
            pass
        if sampler and sampler.drawn and (loop := self.place.chain.latest_loop):
            self._sampler_loop, loop.waiting = loop, range(sampler.drawn - mark.handed.total if self._feed.ahead else 0)
        if mark.report:
            self._dealt.pop(mark.report.number, None)
        while (number := self._next) < (sampler.drawn if sampler else end) and not self._feed.closings:
            if not mark.handed.has(number):
                if number not in self._dealt and not self._assign(number, mark):
                    return
                worker = self._dealt[number]
                self._feed.post(number, self._task(number, worker), worker)
                self._turn = worker + 1
            self._next = number + 1

    def _assign(self, number: int, mark: EpochProgress) -> bool:
        """In turn, among the workers that have not ended. If the order does not matter, a busy one is passed over."""
        if len(self._dealt) >= self._feed.room():
            return False
        count = max(1, self.place.workers)
        workers = (worker % count for worker in range(self._turn, self._turn + count))
        workers = (worker for worker in workers if worker not in mark.ended)
        if not self._in_order and self._feed.ahead and len(mark.ended) < count:
            loads, most = collections.Counter(self._dealt.values()), self._feed.ahead // (count - len(mark.ended))
            workers = (worker for worker in workers if loads[worker] < most)
        if (worker := ANY_WORKER if self._keyed else next(workers, None)) is not None:
            self._dealt[number] = worker
        return worker is not None

    def _task(self, number: int, worker: int) -> BatchIndices:
        if not self.place.sampler:
            return BatchIndices(None, turn=self._turns[worker])
        indices = self.place.sampler.batches[number]
        indices = indices if self._batched else [indices]
        if not self._keyed:
            return BatchIndices(indices)
        indices = indices if isinstance(indices, list) else list(indices)
        if self._by_index and all(type(index) is int and index >= 0 for index in indices):
            return BatchIndices(indices, keys=[_core.derive(self._key, index) for index in indices])
        # An index may come again, and must then get other draws.
        key = _core.derive(_core.derive(self._key, 2**63 + self.place.chain.ranks[0]), number)
        return BatchIndices(indices, keys=[_core.derive(key, row) for row in range(len(indices))])
