"""Where the runs of a stream's lanes are computed: on threads, or in worker processes."""

from __future__ import annotations

import abc
import atexit
import collections
import concurrent.futures
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from pyloader._util import randomness, torch_internals
from pyloader._util.weak_set import WeakSet
from pyloader.datasets.streams.lane import Lanes, Reading, Run
from pyloader.datasets.streams.packing import Document
from pyloader.execution.jobs.job import BatchIndices, Job, Slowest, WorkerContext
from pyloader.execution.workers.pool import Pool
from pyloader.execution.workers.worker import WorkerConfig
from pyloader.sampling.hints import Hint
from pyloader.storage.cancellation import Cancelled, IsCancelled, never

_LOOK_SECONDS = 0.05  # How soon a wait ends when its loop is closed.
# When a loop ends: how long it waits for the runs that are being computed, and how long those may go on.
_PATIENCE_SECONDS, _GRACE_SECONDS = 1.0, 60.0
_MOST_POSTED = 256


class RunRequest(NamedTuple):
    stream: int
    lane: int
    hint: Hint
    leftovers: list[Document] | None = None  # To pack these, in place of reading.


class RunJob(Job):
    """Computes runs. A lane goes on from its latest run if it is asked for the next."""

    def __init__(self, source: Any, readings: Mapping[int, Reading]) -> None:
        self.dataset, self.readings = source, readings
        self._lanes: dict[int, Lanes] = {}

    def code(self) -> dict[str, Any]:
        steps = (step for reading in self.readings.values() for step in reading.steps)
        return {"steps": [step.function for step in steps if hasattr(step, "function")]}

    def open(self, context: WorkerContext, is_cancelled: IsCancelled) -> None:
        call, calling = functools.partial(context.run, 0), threading.Lock()
        self._lanes = {number: Lanes(one, call, is_cancelled, calling) for number, one in self.readings.items()}

    def close(self) -> None:
        self._lanes = {}

    def run(self, request: RunRequest) -> Run:
        lanes = self._lanes[request.stream]
        try:
            if request.leftovers is not None:
                return lanes.pack_leftovers(request.leftovers)
            return lanes.run(request.lane, request.hint)
        finally:
            randomness.key_rng(None)

    def make(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> tuple[Run, None]:
        if not self._lanes:
            # A `read` that saw a worker might keep only that worker's share of its shard, as Hugging Face's would.
            torch_internals.forget_worker_info()
            self.open(context, never)
        return self.run(task.request), None


class Runner(abc.ABC):
    is_sound = True  # Whether a later loop can use it.

    def wake(self, seed: int) -> None:  # noqa: B027
        """A loop begins."""

    @abc.abstractmethod
    def submit(self, request: RunRequest, worker: int) -> Future[Run]: ...

    def hurry(self, future: Future[Run]) -> None:  # noqa: B027
        """A step needs this run, so it goes before those that are made ahead."""

    @abc.abstractmethod
    def wait(self, future: Future[Run], is_cancelled: IsCancelled) -> None: ...

    @abc.abstractmethod
    def rest(self) -> None:
        """The loop has ended. What was submitted and is not done may be cancelled."""

    def close(self) -> None:
        self.is_sound = False
        self.rest()


class ThreadRunner(Runner):
    """Its threads last while there is work. With none, a run is computed by whoever waits for it."""

    def __init__(self, job: RunJob, count: int, slowest: Slowest) -> None:
        self._job, self._count = job, count
        deadline = self._deadline = [math.inf]  # For the runs that are being computed.
        job.open(WorkerContext(slowest), lambda: time.monotonic() > deadline[0])
        _thread_runners.add(self)
        self._lock = threading.Lock()
        self._queue: collections.OrderedDict[Future[Run], RunRequest] = collections.OrderedDict()
        self._threads: set[threading.Thread] = set()
        self._pid = os.getpid()

    def wake(self, seed: int) -> None:
        self._deadline[0] = math.inf

    def submit(self, request: RunRequest, worker: int) -> Future[Run]:
        with self._lock:
            self._queue[future := Future[Run]()] = request
            if len(self._threads) < self._count:
                self._threads.add(thread := threading.Thread(target=self._serve, name="pyloader-lane", daemon=True))
                thread.start()
        return future

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    return self._threads.discard(threading.current_thread())
                future, request = self._queue.popitem(last=False)
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(self._job.run(request))
            except BaseException as error:
                future.set_exception(error)

    def hurry(self, future: Future[Run]) -> None:
        with self._lock:
            if future in self._queue:
                self._queue.move_to_end(future, last=False)

    def wait(self, future: Future[Run], is_cancelled: IsCancelled) -> None:
        if not self._count and not future.done():
            future.set_result(self._job.run(self._queue.pop(future)))
        while not future.done():
            if is_cancelled():
                raise Cancelled
            concurrent.futures.wait([future], _LOOK_SECONDS)

    def rest(self) -> None:
        if self._pid != os.getpid():
            return
        # A run that ends by itself leaves its lane where the next loop needs it.
        self._deadline[0] = time.monotonic() + _GRACE_SECONDS * self.is_sound
        with self._lock:
            while self._queue:
                self._queue.popitem()[0].cancel()
            others = self._threads - {threading.current_thread()}
        end = time.monotonic() + _PATIENCE_SECONDS
        for thread in others:
            thread.join(max(0, end - time.monotonic()))

    def close(self) -> None:
        super().close()
        self._job.close()


_thread_runners: WeakSet[ThreadRunner] = WeakSet()


@atexit.register
def _at_exit() -> None:
    """A thread that came back from native code while Python is being torn down would abort the process."""
    for runner in _thread_runners:
        runner.close()


class WorkerRunner(Runner):
    """A lane keeps to one worker, which has its shard open."""

    def __init__(
        self, job: RunJob, count: int, init: Callable[[int], object] | None, persistent: bool, slowest: Slowest
    ) -> None:
        self._config = functools.partial(WorkerConfig, job, count, init=init, keyed=True)
        self._readings, self._persistent, self._slowest = job.readings, persistent, slowest
        self._pool: Pool | None = None
        self._posted: dict[int, Future[Run]] = {}  # By ticket.
        self._waiting: collections.deque[tuple[Future[Run], RunRequest, int]] = collections.deque()
        self._ticket = 0

    def wake(self, seed: int) -> None:
        if not (self._pool and self._pool.is_open):
            self._pool = Pool(self._config(seed), None, window=_MOST_POSTED, ahead_bytes=0)

    def submit(self, request: RunRequest, worker: int) -> Future[Run]:
        self._waiting.append((future := Future[Run](), request, worker))
        self._post()
        return future

    def _post(self) -> None:
        assert self._pool
        while self._waiting and len(self._posted) < _MOST_POSTED:
            future, request, worker = self._waiting.popleft()
            name = f"lane {request.lane} of {self._readings[request.stream].shards.name}"
            self._ticket += 1
            self._posted[self._ticket] = future
            self._pool.post(self._ticket, BatchIndices(name, request=request), worker, 1)

    def wait(self, future: Future[Run], is_cancelled: IsCancelled) -> None:
        def check() -> None:
            if is_cancelled():
                raise Cancelled

        pool = self._pool
        while pool and not future.done():
            ticket, slot = pool.wait(check, in_order=False)
            result, done = pool.result(slot), self._posted.pop(ticket)
            run: Any = pool.open(slot, result.batch, None) if result.batch else None
            pool.release(ticket)
            self._slowest.add(sample for times in result.worker_times for sample in times.slowest)
            if not done.cancelled():
                done.set_exception(result.failure.error()) if result.failure else done.set_result(run)
            self._post()

    def rest(self) -> None:
        if self._pool and not (self._persistent and self.is_sound):
            self._pool.close()
            unfinished: Sequence[Future[Run]] = [*self._posted.values(), *(one[0] for one in self._waiting)]
            for future in unfinished:
                future.cancel()
            self._posted, self._waiting = {}, collections.deque()
