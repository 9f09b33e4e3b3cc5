"""Keeps the runs that a loop is reading, and asks for each lane's next one in good time."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from pyloader.datasets.streams.deal import stretch_of
from pyloader.datasets.streams.lane import Reading, Run
from pyloader.datasets.streams.packing import Document
from pyloader.execution.skipping import SkippedRows
from pyloader.execution.streams.runners import Runner, RunRequest
from pyloader.sampling.hints import Hint, Hints
from pyloader.storage.cancellation import Cancelled, IsCancelled

_LONG_REPLAY = 100_000  # Rows, in all of a stream's lanes.
_LONGEST_RUN = 4096


@dataclass
class _LaneRuns:
    next: Hint | None  # Where the run after `runs` starts. None if the lane has ended.
    runs: list[Run] = field(default_factory=list)
    pending: Future[Run] | None = None  # The run that starts at `next`.
    wanted: int = 0  # The turn that it is on its way to.

    def find(self, turn: int) -> Run | None:
        return next((run for run in self.runs if run.hint.turn <= turn and (turn < run.end or not run.following)), None)


@dataclass(eq=False)
class Feed:
    """It outlasts a loop, so that the next one finds the shards open. One thread uses it at a time."""

    readings: Mapping[int, Reading]
    labels: Mapping[int, str]  # By which `hints` knows the streams.
    hints: Hints
    runner: Runner
    workers: int
    world_size: int
    reach: int  # How many turns a lane may have to go back, when a loop is left and its batches are made again.

    def __post_init__(self) -> None:
        self._lanes: dict[tuple[int, int], _LaneRuns] = {}
        self._has_warned = False

    def ask(self, stream: int, lane: int, turn: int) -> None:
        """Starts on the way to the run that has this turn, if that is not at hand."""
        own = self._lanes.get((stream, lane))
        if own is None or not own.find(turn):
            own = self._lanes[stream, lane] = self._nearest(stream, lane, turn, own)
            own.wanted = turn
            self._ask_for_next(stream, lane)
            if own.pending:
                self.runner.hurry(own.pending)

    def _nearest(self, stream: int, lane: int, turn: int, own: _LaneRuns | None) -> _LaneRuns:
        """The lane as it is, or anew from a hint."""
        if own and own.next and own.next.turn == turn:
            return own
        reading = self.readings[stream]
        best = self.hints.best((self.labels[stream], lane), turn) or reading.origin
        if not (own and own.next and best.turn <= own.next.turn <= turn):
            if own and own.pending:
                own.pending.cancel()
            own = _LaneRuns(best)
        behind = turn - (own.next or best).turn
        may_have_ended = reading.only_pass is not None
        if behind > max(_LONGEST_RUN, _LONG_REPLAY // reading.lanes) and not (self._has_warned or may_have_ended):
            self._has_warned = True
            warnings.warn(
                f"a stream cannot skip rows, so {behind} of one lane are being made to reach this position. If the "
                "ranks have no process group, give load_state_dict a list of all their states",
                stacklevel=1,
            )
        return own

    def _ask_for_next(self, stream: int, lane: int) -> None:
        own, lanes = self._lanes[stream, lane], self.readings[stream].lanes
        if own.next and (own.pending is None or own.pending.cancelled()):
            # This rank's lanes are neighbours, and so are each worker's.
            worker = stretch_of(lane, lanes) * self.workers * min(self.world_size, lanes) // lanes + stream
            own.pending = self.runner.submit(RunRequest(stream, lane, own.next), worker % max(1, self.workers))

    def run_at(self, stream: int, lane: int, turn: int, skipped: SkippedRows, is_cancelled: IsCancelled) -> Run:
        """The run that has this turn, or the lane's last. Adds the bad records on the way to `skipped`."""
        self.ask(stream, lane, turn)
        while not (run := (own := self._lanes[stream, lane]).find(turn)):
            if arrived := self._wait_for(own.pending, is_cancelled):
                skipped += arrived.skipped
            self._take(stream, lane, arrived)
            if not own.find(turn):
                self._replay_others()
        if run is own.runs[-1]:
            self._ask_for_next(stream, lane)
        # Also if the batch that first came to them was never handed over.
        skipped += (pair for one in own.runs if one.hint.turn == turn for pair in one.skipped)
        return run

    def _wait_for(self, pending: Future[Run] | None, is_cancelled: IsCancelled) -> Run | None:
        """None if the run was given up between two loops."""
        assert pending
        try:
            self.runner.wait(pending, is_cancelled)
            return None if isinstance(pending.exception(), Cancelled) else pending.result()
        except BaseException as error:
            self.runner.is_sound &= isinstance(error, Cancelled)  # The next loop tries again, from the hints.
            raise

    def _take(self, stream: int, lane: int, run: Run | None) -> None:
        own = self._lanes[stream, lane]
        own.pending = None
        if run:
            own.runs = [one for one in own.runs if one.end + self.reach > own.wanted] + [run]
            own.next = run.following
        self.ask(stream, lane, own.wanted)

    def _replay_others(self) -> None:
        """Lanes that are behind catch up side by side."""
        for key, own in list(self._lanes.items()):
            has_arrived = own.pending and own.pending.done() and not own.pending.cancelled()
            if own.pending and has_arrived and not own.pending.exception() and own.pending.result().end < own.wanted:
                self._take(*key, own.pending.result())

    def pack_leftovers(self, stream: int, documents: list[Document], is_cancelled: IsCancelled) -> Run:
        run = self._wait_for(self.runner.submit(RunRequest(stream, 0, Hint(), documents), 0), is_cancelled)
        if run is None:
            raise Cancelled
        return run
