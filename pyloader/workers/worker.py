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
from torch.utils.data._utils import worker as torchs

from pyloader import _core
from pyloader.base import generators, randomness
from pyloader.base.host import on_the_host
from pyloader.batch.jobs import STOPPED, WHOLE_BATCH, Desk, Failed, Hand, Job, Slowest, describe
from pyloader.workers.columns import Columns
from pyloader.workers.failures import Failure
from pyloader.workers.parcels import Parcel, pack

# To share a batch with another worker costs some microseconds a row, and some tens for the part.
_COSTLY_ROW_SECONDS = 1e-3  # A worker whose rows take so long helps with an earlier batch before it begins a later one.
_WORTH_SHARING_SECONDS = 2e-3


@dataclass(frozen=True)
class Brief:
    """What all workers of a pool are told."""

    job: Job
    count: int
    seed: int  # Each worker's global generators start from it as in torch's workers.
    init: Callable[[int], object] | None = None
    keyed: bool = False  # Whether hands have keys.
    tracks_generators: bool = False  # Whether each result has the state of its worker's generators.
    generator_states: Mapping[int, generators.States] = field(default_factory=dict)  # To start from.


class Effort(NamedTuple):
    source: float
    gather: float
    transport: float
    slowest: list[tuple[Any, float]]


class Result(NamedTuple):
    worker: int
    batch: Parcel | None
    note: Any
    failure: Failure | None
    efforts: list[Effort]  # One for each worker that had a part in it.
    generator_states: bytes | None  # Of those that have been drawn from, pickled.


def serve(brief: Brief, descriptor: int, number: int) -> None:
    seat = _core.Seat(descriptor, number)
    seat.die_with_the_dealer()
    gc.freeze()  # A collection would go through all that a fork has inherited, and so copy it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A trainer's handler is not for us.
    torch.multiprocessing._set_thread_name("pyloader-worker")
    torch.set_num_threads(1)
    # Once glibc has freed a block of this size, it keeps smaller ones for reuse, in place of faulting them in anew.
    np.empty(31 << 20, np.uint8)
    torch.UntypedStorage._new_shared = classmethod(_new_private)  # type: ignore[assignment, method-assign]
    with on_the_host():
        _Worker(brief, seat, number).serve()


def _new_private(cls: type[torch.UntypedStorage], size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
    """In a worker, torch's collation and its imitators stack into a new file in /dev/shm, which may be tiny."""
    if size and torch.device(device).type == "cpu":
        return torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()  # numpy asks for huge pages.
    return cls(size, device=device)


class _Worker(Desk):
    def __init__(self, brief: Brief, seat: _core.Seat, number: int) -> None:
        super().__init__(Slowest())
        self._brief, self._seat, self._number, self._progress = brief, seat, number, seat.progress
        self._row_seconds = _COSTLY_ROW_SECONDS
        self._blamed: tuple[Exception, str] | None = None
        self._reported: list[tuple[Any, float]] = []
        self._tracked: generators.Generators = {}
        self._broken: Failure | None = None
        try:
            self._start()
        except Exception as error:
            self._broken = Failure.of(error, f"at the start of worker {number}")

    def _start(self) -> None:
        brief, number = self._brief, self._number
        random.seed(seed := brief.seed + number)
        torch.manual_seed(seed)
        np.random.seed(torchs._generate_state(brief.seed, number))
        randomness.key_rng(None)
        torchs._worker_info = torchs.WorkerInfo(
            id=number, num_workers=brief.count, seed=seed, dataset=brief.job.dataset
        )
        if brief.init:
            brief.init(number)
        if brief.keyed:
            self._key = randomness.keying_all(brief.job.code())
        elif brief.tracks_generators:
            self._tracked = generators.GLOBAL | generators.held_by(brief.job.code())
            self._first_states = generators.states_of(self._tracked)
            generators.restore(self._tracked, brief.generator_states.get(number, {}))

    def serve(self) -> None:
        while not self._seat.stopped:
            least_rows = min(int(_WORTH_SHARING_SECONDS / self._row_seconds), 2**31)
            if (row := self._seat.claim(self._row_seconds >= _COSTLY_ROW_SECONDS, least_rows)) is not None:
                self._began, self.source_seconds, self.gather_seconds = time.perf_counter(), 0.0, 0.0
                self._columns = Columns(self._seat)
                self._work(row)

    def _work(self, first_row: int) -> None:
        """An error before it is the last at the task ends the worker, since only the last may finish a task."""
        seat, efforts = self._seat, list[Effort]()
        hand, made = pickle.loads(seat.task()), {}
        if seat.rows > 1:
            made = self._make_rows(hand, first_row)
            if seat.stopped or not (seat.has_the_rest(len(made)) or self._deposit(made)):
                return
        batch = note = failure = None
        try:
            for parcel, effort in map(pickle.loads, seat.parts()):
                made |= parcel.open(seat.memory())
                efforts.append(effort)
            if self._broken:
                raise Failed(self._broken)
            batch, note = self._brief.job.make(hand, self, made)
            batch = pack(batch, seat)
        except Exception as error:
            batch, failure = None, self._failure(error, hand)
        states = pickle.dumps(self._changed_states()) if self._tracked else None
        seat.finish(pickle.dumps(Result(self._number, batch, note, failure, [*efforts, self._effort()], states)))

    def _make_rows(self, hand: Hand, row: int | None) -> dict[int, Any]:
        made, sample, next_row = {}, self._brief.job.sample, self._seat.next_row
        while row is not None:
            try:
                made[row] = Failed(self._broken) if self._broken else sample(hand, row, self)
            except Exception as error:
                made[row] = Failed(self._failure(error, hand))
            row = next_row()
        self._row_seconds = max((time.perf_counter() - self._began) / len(made), 1e-9)
        return made

    def _deposit(self, made: dict[int, Any]) -> bool:
        """Returns whether this worker is the last after all."""
        try:
            parcel = pack(made, self._seat)
        except Exception:  # The worker that finishes the batch makes these rows again, and then need not pickle them.
            parcel = pack({})
        return self._seat.deposit(len(made), pickle.dumps((parcel, self._effort())))

    def _effort(self) -> Effort:
        """Since the last call, or the claim."""
        source, gather, now = self.source_seconds, self.gather_seconds, time.perf_counter()
        slowest = self.slowest.samples if self.slowest.samples is not self._reported else []
        effort = Effort(source, gather, max(0.0, now - self._began - source - gather), slowest)
        self._began, self.source_seconds, self.gather_seconds, self._reported = now, 0.0, 0.0, self.slowest.samples
        return effort

    def _changed_states(self) -> generators.States:
        states = generators.states_of(self._tracked).items()
        return {name: state for name, state in states if state != self._first_states[name]}

    def _failure(self, error: Exception, hand: Hand) -> Failure:
        if type(error) is Failed:
            return error.args[0]  # type: ignore[no-any-return]
        blamed, self._blamed = self._blamed, None
        samples = blamed[1] if blamed and blamed[0] is error else held(hand, WHOLE_BATCH)
        if isinstance(error, StopIteration):
            cause, error = error, RuntimeError(STOPPED)
            error.__cause__ = cause
        return Failure.of(error, f"for {samples} in worker {self._number}")

    def blame(self, error: Exception, row: int, index: Any) -> None:
        self._blamed = error, describe(row, index)

    def place(self, sample: Any, row: int, rows: int) -> Any:
        return self._columns.place(sample, row, rows)

    def collate(self, samples: Sequence[Any], *, placed: bool = False) -> Any:
        return self._columns.collate(samples, placed=placed)


def held(hand: Hand, row: int) -> str:
    """Names a row of a task, or all of it."""
    return describe(row, hand.indices if row == WHOLE_BATCH or hand.turn else list(hand.indices)[row])
