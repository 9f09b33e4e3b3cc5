"""Starts a loop over streams, with the lanes of the loop before it if they are still of use."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.cores import usable_cores
from pyloader.datasets.streams.lane import Reading
from pyloader.datasets.streams.mixing import Leaf, StreamMix
from pyloader.datasets.streams.stream import Stream
from pyloader.execution.jobs.job import Slowest
from pyloader.execution.python_threads import JobWork, ThreadExecutor
from pyloader.execution.streams.batching import StreamJob
from pyloader.execution.streams.feed import Feed
from pyloader.execution.streams.runners import RunJob, Runner, ThreadRunner, WorkerRunner
from pyloader.execution.streams.steps import MixTasks, PlainTasks, StreamTasks
from pyloader.execution.transfer.target import TransferOptions
from pyloader.plan.resolve import Resolved
from pyloader.plan.sample_steps import SampleSteps
from pyloader.sampling.epoch_sampler import EpochPass
from pyloader.sampling.stream_sampler import StreamSampler

_MOST_THREADS, _REMOTE_THREADS = 8, 8  # A tokenizer has threads of its own.
_inherited: list[Feed] = []  # Closing one would close the parent's connections.


class LaneOptions(NamedTuple):
    num_threads: int | None
    num_workers: int
    worker_init_fn: Callable[[int], object] | None
    persistent_workers: bool
    slowest: Slowest


class StreamExecutor(ThreadExecutor):
    def __init__(self, work: JobWork, options: TransferOptions, runner: Runner) -> None:
        super().__init__(work, options)
        self._runner, self._pid = runner, os.getpid()

    def close(self) -> None:
        is_first = not self.closings  # After that, the runner may serve another loop.
        try:
            super().close()
        finally:
            if is_first and self._pid == os.getpid():
                self._runner.is_sound &= not self.is_working
                self._runner.rest()


class StreamLoops:
    """One loader's loops over streams."""

    def __init__(self) -> None:
        self._latest: tuple[Feed, Any, weakref.ref[StreamExecutor], int] | None = None

    def start(
        self,
        resolved: Resolved,
        plan: SampleSteps,
        sampler: StreamSampler,
        loop: EpochPass,
        lanes: LaneOptions,
        options: TransferOptions,
        lookahead: Callable[[], _core.Lookahead | None],
        seed: int,
    ) -> StreamExecutor:
        source, world_size = resolved.streamed, sampler.ranks.resolve()[1]
        # A rank has other lanes in each epoch, unless every quota is a whole number of turns.
        turns = sampler.stream_lanes
        moves = not isinstance(source, StreamMix) or (world_size > 1 and any(quota % turns for quota in source.quotas))
        fits = sampler.seed, sampler.loads, lanes.num_workers, loop.epoch * moves
        is_nested = False
        if self._latest:
            feed, fitted, last, pid = self._latest
            is_nested = pid == os.getpid() and not getattr(last(), "closings", True)
            if not is_nested and (fitted != fits or pid != os.getpid() or not feed.runner.is_sound):
                self.close()
        if not self._latest or is_nested:
            # New workers would have to read each shard again, up to where the last epoch ended.
            persistent = lanes.persistent_workers or isinstance(source, StreamMix)
            lanes = lanes._replace(persistent_workers=persistent and not is_nested)
            feed = _new_feed(resolved, sampler, loop.epoch, lanes, options.depth)
        feed.runner.wake(seed)
        tasks: StreamTasks
        if isinstance(source, StreamMix):
            tasks = MixTasks(loop, feed, lookahead(), source)
        else:
            tasks = PlainTasks(loop, feed, sampler.batch_size, sampler.drop_last, sampler.pad_last)
        options = replace(options, keep_on_host=resolved.request.keep_on_host, copies=resolved.collate_fn is not None)
        executor = StreamExecutor(JobWork(StreamJob(resolved, plan, tasks), tasks, lanes.slowest), options, feed.runner)
        if not is_nested:
            self._latest = feed, fits, weakref.ref(executor), os.getpid()
        return executor

    def close(self) -> None:
        latest, self._latest = self._latest, None
        if latest:
            latest[0].runner.close() if latest[3] == os.getpid() else _inherited.append(latest[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamLoops, ()


def _new_feed(resolved: Resolved, sampler: StreamSampler, epoch: int, options: LaneOptions, depth: int) -> Feed:
    source, lanes, readings, labels = resolved.streamed, sampler.stream_lanes, {}, {}
    assert source
    is_plain = isinstance(source, Stream)
    for number, (stream, path) in enumerate([Leaf(source, (0,))] if isinstance(source, Stream) else source.leaves):
        if isinstance(stream, Stream):
            seed, shuffles = functools.reduce(_core.derive, path, sampler.seed), sampler.order != "stored"
            only_pass, max_skipped = epoch if is_plain else None, resolved.request.max_skipped
            readings[number] = Reading(stream.shards, stream.steps, seed, lanes, shuffles, only_pass, max_skipped)
            labels[number] = str(epoch) if is_plain else "/".join(map(str, path))
    pa.load()
    job = RunJob(source, readings)
    runner: Runner
    if options.num_workers:
        runner = WorkerRunner(job, *options[1:])
    else:
        waits = any(reading.shards.is_remote for reading in readings.values())
        threads = options.num_threads or min(usable_cores() + 1, _MOST_THREADS) + _REMOTE_THREADS * waits
        runner = ThreadRunner(job, threads * (depth > 0), options.slowest)
    reach = (depth + 3) * -(-sampler.global_batch // lanes)
    return Feed(readings, labels, sampler.hints, runner, options.num_workers, sampler.ranks.resolve()[1], reach)
