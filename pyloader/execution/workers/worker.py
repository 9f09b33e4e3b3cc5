"""A worker process: it claims rows of tasks, makes them, and leaves the results in their slots."""

from __future__ import annotations

import gc
import pickle
import random
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from pyloader import _core
from pyloader._util import generators, randomness, torch_internals
from pyloader.execution.jobs.job import STOPPED, WHOLE_BATCH, BatchIndices, EarlierError, Job, Slowest, WorkerContext
from pyloader.execution.workers.exceptions import Failure
from pyloader.execution.workers.serialization import Serialized, serialize
from pyloader.execution.workers.shared_collation import SharedBatch

# To share a batch with another worker costs some microseconds a row, and some tens for the part.
_COSTLY_ROW_SECONDS = 1e-3  # A worker whose rows take so long helps with an earlier batch before it begins a later one.
_WORTH_SHARING_SECONDS = 2e-3


@dataclass(frozen=True)
class WorkerConfig:
    """What every worker of a pool starts with."""

    job: Job
    count: int
    seed: int  # Each worker's global generators start from it as in torch's workers.
    init: Callable[[int], object] | None = None
    keyed: bool = False  # Whether tasks have keys for their random draws.
    tracks_generators: bool = False  # Whether each result has the state of its worker's generators.
    generator_states: Mapping[int, generators.States] = field(default_factory=dict)  # To start from.


class WorkerTimes(NamedTuple):
    source: float
    gather: float
    transport: float
    slowest: list[tuple[Any, float]]


class Result(NamedTuple):
    worker: int
    batch: Serialized | None
    details: Any
    failure: Failure | None
    worker_times: list[WorkerTimes]  # One for each worker that had a part in it.
    generator_states: bytes | None  # Of those that have been drawn from, pickled.


def serve(config: WorkerConfig, descriptor: int, number: int) -> None:
    slot = _core.WorkerSlot(descriptor, number)
    slot.die_with_parent()
    gc.freeze()  # A collection would go through all that a fork has inherited, and so copy it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A trainer's handler is not for us.
    torch.set_num_threads(1)
    # Once glibc has freed a block of this size, it keeps smaller ones for reuse, in place of faulting them in anew.
    np.empty(31 << 20, np.uint8)
    torch_internals.replace_shared_storage(_new_private)
    with torch_internals.on_the_host():
        _Worker(config, slot, number).serve()


def _new_private(cls: type[torch.UntypedStorage], size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
    """In a worker, torch's collation and its imitators stack into a new file in /dev/shm, which may be tiny."""
    if size and torch.device(device).type == "cpu":
        return torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()  # numpy asks for huge pages.
    return cls(size, device=device)


class _Worker(WorkerContext):
    def __init__(self, config: WorkerConfig, slot: _core.WorkerSlot, number: int) -> None:
        super().__init__(Slowest())
        self._config, self._slot, self._number, self._progress = config, slot, number, slot.progress
        self._row_seconds = _COSTLY_ROW_SECONDS
        self._named: tuple[Exception, str] | None = None
        self._reported: list[tuple[Any, float]] = []
        self._tracked: generators.Generators = {}
        self._broken: Failure | None = None
        try:
            self._start()
        except Exception as error:
            self._broken = Failure.of(error, f"at the start of worker {number}")

    def _start(self) -> None:
        config, number = self._config, self._number
        random.seed(config.seed + number)
        torch.manual_seed(config.seed + number)
        torch_internals.become_worker(number, config.count, config.seed, config.job.dataset)
        randomness.key_rng(None)
        if config.init:
            config.init(number)
        if config.keyed:
            self._key = randomness.keying_all(config.job.code())
        elif config.tracks_generators:
            self._tracked = generators.GLOBAL | generators.held_by(config.job.code())
            self._first_states = generators.states_of(self._tracked)
            generators.restore(self._tracked, config.generator_states.get(number, {}))

    def serve(self) -> None:
        while not self._slot.stopped:
            least_rows = min(int(_WORTH_SHARING_SECONDS / self._row_seconds), 2**31)
            if (row := self._slot.claim(self._row_seconds >= _COSTLY_ROW_SECONDS, least_rows)) is not None:
                self._began, self.source_seconds, self.gather_seconds = time.perf_counter(), 0.0, 0.0
                self._shared_batch = SharedBatch(self._slot)
                self._work(row)

    def _work(self, first_row: int) -> None:
        """Makes rows of the claimed task. The worker that is last at a task collates it, and reports any error."""
        slot, worker_times = self._slot, list[WorkerTimes]()
        task, made = pickle.loads(slot.task()), {}
        if slot.rows > 1:
            made = self._make_rows(task, first_row)
            if slot.stopped or not (slot.has_the_rest(len(made)) or self._deposit(made)):
                return
        batch = details = failure = None
        try:
            for serialized, times in map(pickle.loads, slot.parts()):
                made |= serialized.open(slot.memory())
                worker_times.append(times)
            if self._broken:
                raise EarlierError(self._broken)
            batch, details = self._config.job.make(task, self, made)
            batch = serialize(batch, slot)
        except Exception as error:
            batch, failure = None, self._failure(error, task)
        states = pickle.dumps(self._changed_states()) if self._tracked else None
        slot.finish(pickle.dumps(Result(self._number, batch, details, failure, [*worker_times, self._times()], states)))

    def _make_rows(self, task: BatchIndices, row: int | None) -> dict[int, Any]:
        made, sample, next_row = {}, self._config.job.sample, self._slot.next_row
        while row is not None:
            try:
                made[row] = EarlierError(self._broken) if self._broken else sample(task, row, self)
            except Exception as error:
                made[row] = EarlierError(self._failure(error, task))
            row = next_row()
        self._row_seconds = max((time.perf_counter() - self._began) / len(made), 1e-9)
        return made

    def _deposit(self, made: dict[int, Any]) -> bool:
        """Returns whether this worker is the last after all."""
        try:
            serialized = serialize(made, self._slot)
        except Exception:  # The worker that finishes the batch makes these rows again, and then need not pickle them.
            serialized = serialize({})
        return self._slot.deposit(len(made), pickle.dumps((serialized, self._times())))

    def _times(self) -> WorkerTimes:
        """The time spent since the task was claimed, or since the last call."""
        source, gather, now = self.source_seconds, self.gather_seconds, time.perf_counter()
        slowest = self.slowest.samples if self.slowest.samples is not self._reported else []
        times = WorkerTimes(source, gather, max(0.0, now - self._began - source - gather), slowest)
        self._began, self.source_seconds, self.gather_seconds, self._reported = now, 0.0, 0.0, self.slowest.samples
        return times

    def _changed_states(self) -> generators.States:
        states = generators.states_of(self._tracked).items()
        return {name: state for name, state in states if state != self._first_states[name]}

    def _failure(self, error: Exception, task: BatchIndices) -> Failure:
        if type(error) is EarlierError:
            return error.args[0]  # type: ignore[no-any-return]
        named, self._named = self._named, None
        samples = named[1] if named and named[0] is error else task.describe(WHOLE_BATCH)
        if isinstance(error, StopIteration):
            cause, error = error, RuntimeError(STOPPED)
            error.__cause__ = cause
        return Failure.of(error, f"for {samples} in worker {self._number}")

    def name_sample(self, error: Exception, name: str) -> None:
        self._named = error, name

    def store_early(self, sample: Any, row: int, rows: int) -> Any:
        return self._shared_batch.store_early(sample, row, rows)

    def collate(self, samples: Sequence[Any], *, stored_early: bool = False) -> Any:
        return self._shared_batch.collate(samples, stored_early=stored_early)
