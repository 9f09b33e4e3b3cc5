"""Chooses and sets up the producer for one loop of a `Loader`. Each item's note is the rows that it skipped."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pyloader import _core
from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader._util.default_device import on_the_host
from pyloader.datasets.loop_setup import LoopLimits, load_threads
from pyloader.datasets.native import NativeDataset
from pyloader.execution.executor import Producer
from pyloader.execution.jobs.gathered import HostBatches
from pyloader.execution.jobs.job import BatchIndices, Job, Slowest, WorkerContext
from pyloader.execution.native_threads import Engine
from pyloader.execution.processes import PoolFeed, Route, RoutedWork
from pyloader.execution.python_threads import Feed
from pyloader.execution.transfer.target import Target
from pyloader.execution.workers.pool import Pool
from pyloader.execution.workers.worker import WorkerConfig
from pyloader.plan.batch_plan import BatchPlan
from pyloader.sampling.epoch_sampler import EpochPass

_MOST_DECODE_THREADS = 32
_SMALL_QUEUE_BYTES = 2 << 20
_DEEPEST_DEFAULT = 64
_WIDEST_WINDOW = 256


class Workers:
    """A loader's worker processes. It pickles without them."""

    def __init__(self, count: int, init: Callable[[int], object] | None = None, *, persistent: bool = False) -> None:
        self.count, self.init, self.persistent = count, init, persistent
        self._pool: Pool | None = None
        self._user: tuple[EpochPass, weakref.ref[PoolFeed]] | None = None  # The latest loop of that pool.

    def feed(self, loop: EpochPass, start: Callable[[], Pool], use: Callable[[Pool, bool], PoolFeed]) -> PoolFeed:
        """A loop inside another gets workers of its own."""
        pool = self._pool if self._pool and self._pool.is_open else None
        last = self._user[1]() if pool and self._user else None
        if not self.persistent or (last and not last.closings and self._user and self._user[0].running):
            return use(start(), False)
        if last:
            last.close()  # An interrupt may have kept its loop from that.
        self._pool = pool or start()
        self._user = loop, weakref.ref(feed := use(self._pool, True))
        return feed

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"count": self.count, "init": self.init, "persistent": self.persistent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Workers.__init__(self, **state)


@dataclass(frozen=True)
class Run:
    """One loop."""

    stored: NativeDataset | None  # What the samples come from, if that is ours.
    current: EpochPass
    target: Target
    depth: int | None
    ahead_bytes: int
    allowed: LoopLimits
    slowest: Slowest

    def on_threads(self, plan: BatchPlan, batch_size: int, threads: int | None) -> Producer:
        """The engine's threads; or, for a plan with the user's functions, Python's, which each gather too."""
        assert self.stored is not None
        most = _MOST_DECODE_THREADS if plan.has_images else MOST_COPY_THREADS
        threads = threads or min(usable_cores(), most)
        threads = min(threads, self.allowed.most_threads or threads)
        # Small batches queue deeper: threads are woken less often, and one that is held up does not stop the others.
        batch_bytes = max(1, int(batch_size * self.stored._traits.row_bytes))
        small = 0 if plan.has_images or plan.functions else min(_DEEPEST_DEFAULT, _SMALL_QUEUE_BYTES // batch_bytes)
        depth = max(threads + 2, small) if self.depth is None else self.depth
        limits = {"threads": threads, "depth": depth, "ahead_bytes": self.ahead_bytes}
        if not plan.functions:
            return Engine(
                self.stored, plan, self.current.schedule, self.target, **limits, load_threads=self.load_threads()
            )
        job = HostBatches(self.stored, plan, depth, self.ahead_bytes, in_loop=True)
        feed = Feed(_Steps(job, self, self.route(plan.on_host, checked=True)), self.target, **limits)
        return _LoadingAhead(feed, self, job.reader)

    def on_one_thread(self, job: Job, route: Route, *, copy: bool) -> Producer:
        work = _Steps(job, self, route)
        work.copy = copy
        feed = Feed(work, self.target, threads=1, depth=route.depth, ahead_bytes=self.ahead_bytes)
        return feed if self.stored is None else _LoadingAhead(feed, self, None)

    def in_workers(self, job: Job, route: Route, workers: Workers, seed: int) -> Producer:
        def start() -> Pool:
            config = WorkerConfig(job, workers.count, seed, workers.init, keyed=True)
            window = max(2 * workers.count, min(route.depth, _WIDEST_WINDOW))
            return Pool(config, None, window=window, ahead_bytes=self.ahead_bytes)

        def use(pool: Pool, lasting: bool) -> PoolFeed:
            return _Scheduled(pool, replace(route, depth=min(route.depth, _WIDEST_WINDOW)), self, lasting)

        feed = workers.feed(self.current, start, use)
        # Workers share what this process downloads, and not what it decodes.
        return _LoadingAhead(feed, self, None) if self.stored is not None and self.stored._traits.remote else feed

    def route(self, keep_on_host: Any, *, checked: bool) -> Route:
        return Route(self.target, 2 if self.depth is None else self.depth, self.ahead_bytes, keep_on_host, not checked)

    def load_threads(self) -> int:
        return 0 if self.depth == 0 or self.stored is None else load_threads(self.stored, self.allowed)


class _Steps(RoutedWork):
    def __init__(self, job: Job, run: Run, route: Route) -> None:
        super().__init__(route)
        self._job, self._schedule, self._context = job, run.current.schedule, WorkerContext(run.slowest)

    def make(self, number: int) -> tuple[Any, Any] | None:
        if number >= self._schedule.steps:
            return None
        with on_the_host():
            batch, skipped = self._job.make_here(BatchIndices(*self._schedule.deal_keyed(number)), self._context)
        return self.routed(batch), skipped


class _Scheduled(PoolFeed):
    def __init__(self, pool: Pool, route: Route, run: Run, lasting: bool) -> None:
        super().__init__(pool, route, run.slowest, lasting=lasting)
        self._schedule, self._posted = run.current.schedule, 0

    def take(self) -> tuple[Any, Any]:
        self._deal()
        batch, report = super().take()
        if report.error:
            raise report.error()
        self._deal()
        return batch, report.note

    def _deal(self) -> None:
        while not self.closings and self._posted < min(self._schedule.steps, self.queue.taken + self.room()):
            self.post(self._posted, BatchIndices(*self._schedule.deal_keyed(self._posted)))
            self._posted += 1


class _LoadingAhead(Producer):
    """A feed, with chunks loaded ahead of it as the engine's own threads have them."""

    def __init__(self, feed: Feed, run: Run, reader: _core.Reader | None) -> None:
        assert run.stored is not None
        self._feed, self._reader = feed, reader
        self._lookahead = _core.Lookahead(run.stored._source, run.current.schedule, run.load_threads())

    def take(self) -> tuple[Any, Any]:
        taken = self._feed.take()
        self._lookahead.advance()
        return taken

    def seconds(self) -> dict[str, float]:
        return self._feed.seconds()

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._feed.close()
        self._lookahead.close()
