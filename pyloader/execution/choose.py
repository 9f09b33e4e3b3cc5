"""Chooses the executor for one loop of a `Loader`. This is all that the options for speed decide."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pyloader import _core
from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader.datasets.loop_setup import LoopLimits, read_ahead
from pyloader.datasets.native import impl_of
from pyloader.execution.executor import Executor
from pyloader.execution.jobs.gathered import GatherJob
from pyloader.execution.jobs.job import Job, Slowest
from pyloader.execution.jobs.map_style import LoaderSampleJob
from pyloader.execution.native_threads import NativeExecutor
from pyloader.execution.processes import PoolWork, ProcessExecutor
from pyloader.execution.python_threads import JobWork, ThreadExecutor
from pyloader.execution.streams.choose import LaneOptions, StreamLoops
from pyloader.execution.tasks import Tasks
from pyloader.execution.transfer.target import Target, TransferOptions
from pyloader.execution.workers.pool import Pool
from pyloader.execution.workers.worker import WorkerConfig
from pyloader.plan.batch_plan import BatchPlan
from pyloader.plan.resolve import Resolved
from pyloader.plan.sample_steps import SampleSteps
from pyloader.sampling.epoch_sampler import EpochPass, EpochSampler
from pyloader.sampling.stream_sampler import StreamSampler

_MOST_DECODE_THREADS = 32
_SMALL_QUEUE_BYTES = 2 << 20
_DEEPEST_DEFAULT = 64
_WIDEST_WINDOW = 256


@dataclass
class ExecutorChoice:
    """A loader's data and options for speed, and the worker processes that it keeps between loops."""

    resolved: Resolved
    num_threads: int | None
    num_workers: int
    depth: int | None
    ahead_bytes: int
    worker_init_fn: Callable[[int], object] | None
    persistent_workers: bool
    slowest: Slowest = field(default_factory=Slowest)
    _streams: StreamLoops = field(default_factory=StreamLoops)
    _pool: Pool | None = None
    _pool_user: tuple[EpochPass, weakref.ref[Executor]] | None = None  # The latest loop that used `_pool`.

    def start(
        self,
        plan: BatchPlan | SampleSteps,
        sampler: EpochSampler,
        loop: EpochPass,
        target: Target,
        limits: LoopLimits,
        seed: int,
    ) -> Executor:
        """`seed` is for new workers."""
        resolved, rows = self.resolved, sampler.usual_rows
        options = TransferOptions(target, 2 if self.depth is None else self.depth, self.ahead_bytes)
        if isinstance(sampler, StreamSampler) and isinstance(plan, SampleSteps):
            workers = self.num_workers, self.worker_init_fn, self.persistent_workers
            lanes = LaneOptions(self.num_threads, *workers, self.slowest)
            lookahead = functools.partial(self._lookahead, plan, loop, limits)
            return self._streams.start(resolved, plan, sampler, loop, lanes, options, lookahead, seed)
        job: Job
        threads = 1
        if isinstance(plan, SampleSteps):
            collate = resolved.collate()
            job = LoaderSampleJob(resolved.data, collate, resolved.request, plan)
            # A collate_fn can return a buffer that it refills.
            options = replace(options, keep_on_host=resolved.request.keep_on_host, copies=collate is not None)
        elif self.num_workers:
            job = GatherJob(resolved.data, plan, 1, self.ahead_bytes, in_loop=False)
            options = replace(options, keep_on_host=plan.on_host, checks_paths=False)
        else:
            dataset = impl_of(resolved.data)
            threads, depth = self._threads_and_depth(plan, limits, rows * dataset.traits.row_bytes)
            options = replace(options, depth=depth, keep_on_host=plan.on_host, checks_paths=False)
            if not plan.functions:
                ahead = read_ahead(dataset, limits, plan.compiled, depth > 0)
                return NativeExecutor(dataset.source, plan.compiled, loop.schedule, options, threads, ahead)
            job = GatherJob(resolved.data, plan, depth, self.ahead_bytes, in_loop=True)
        tasks = Tasks(loop.schedule, self._lookahead(plan, loop, limits))
        if self.num_workers:
            return self._in_workers(job, loop, tasks, options, seed)
        return ThreadExecutor(JobWork(job, tasks, self.slowest), options, threads)

    def _lookahead(self, plan: BatchPlan | SampleSteps, loop: EpochPass, limits: LoopLimits) -> _core.Lookahead | None:
        if self.resolved.stored is None or self.depth == 0:
            return None
        dataset = impl_of(self.resolved.stored)
        in_workers = self.num_workers and not self.resolved.streamed
        if in_workers and dataset.traits.loaded_bytes and not dataset.traits.remote:
            return None  # Workers share what we download or map, but not what we decode.
        ahead = read_ahead(dataset, limits, plan.compiled if isinstance(plan, BatchPlan) else None, True)
        return _core.Lookahead(dataset.source, loop.schedule, ahead)

    def _threads_and_depth(self, plan: BatchPlan, limits: LoopLimits, batch_bytes: float) -> tuple[int, int]:
        most = _MOST_DECODE_THREADS if plan.has_decoders else MOST_COPY_THREADS
        threads = self.num_threads or min(usable_cores(), most)
        threads = min(threads, limits.most_threads or threads)
        # Small batches queue deeper: threads are woken less often, and one that is held up does not stop the others.
        small = min(_DEEPEST_DEFAULT, _SMALL_QUEUE_BYTES // max(1, int(batch_bytes)))
        default = threads + 2 if plan.has_decoders or plan.functions else max(threads + 2, small)
        return threads, default if self.depth is None else self.depth

    def _in_workers(self, job: Job, loop: EpochPass, tasks: Tasks, options: TransferOptions, seed: int) -> Executor:
        options = replace(options, depth=min(options.depth, _WIDEST_WINDOW))
        pool = self._pool if self._pool and self._pool.is_open and self._pool.config.count == self.num_workers else None
        last_loop, last = (self._pool_user[0], self._pool_user[1]()) if pool and self._pool_user else (None, None)
        # A loop inside another gets workers of its own.
        persistent = self.persistent_workers and not (last and not last.closings and last_loop and last_loop.running)
        if persistent and last:
            last.close()  # An interrupt may have kept its loop from that.
        if not (persistent and pool):
            config = WorkerConfig(job, self.num_workers, seed, self.worker_init_fn, keyed=True)
            pool = Pool(config, None, window=max(2 * self.num_workers, options.depth), ahead_bytes=self.ahead_bytes)
        if persistent:
            self._pool = pool
        executor = ProcessExecutor(PoolWork(pool, self.slowest, persistent), tasks, options)
        if persistent:
            self._pool_user = loop, weakref.ref(executor)
        return executor

    def close(self) -> None:
        self._streams.close()
        if self._pool:
            self._pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_pool_user": None}
