"""Finds the rows of each step in the lanes' runs."""

from __future__ import annotations

import abc
import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from pyloader import _core
from pyloader.datasets.streams.lane import Run, no_rows
from pyloader.datasets.streams.mixing import STREAM_INDICES, StreamMix
from pyloader.errors import UsageError
from pyloader.execution.jobs.job import BatchIndices
from pyloader.execution.skipping import SkippedRows
from pyloader.execution.streams.feed import Feed
from pyloader.execution.tasks import Tasks
from pyloader.sampling.epoch_sampler import EpochPass
from pyloader.sampling.hints import Hint, LaneKey
from pyloader.sampling.stream_sampler import END, OpenSchedule
from pyloader.storage.cancellation import Cancelled


class StreamRow(int):
    """The index of a stream's row. It has the row, and errors print it as its shard and line."""

    sample: Any
    place: str

    @classmethod
    def of(cls, index: int, run: Run, offset: int) -> StreamRow:
        row = cls(index)
        row.sample, row.place = run.rows[offset], run.places[offset]
        return row

    def __repr__(self) -> str:
        return repr(self.place)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.place,)


@dataclass
class _Step:
    rows: list[Any] = field(default_factory=list)
    hints: dict[LaneKey, Hint] = field(default_factory=dict)
    skipped: SkippedRows = field(default_factory=list)
    position: int = END  # After it.


class StreamTasks(Tasks):
    """A task's `request` lists the bad records that were passed on the way to its rows."""

    def __init__(self, loop: EpochPass, feed: Feed, lookahead: _core.Lookahead | None) -> None:
        super().__init__(loop.schedule, lookahead)
        self._epoch, self._feed, self._is_closed = loop.epoch, feed, False
        self._made: collections.deque[tuple[dict[LaneKey, Hint], int]] = collections.deque()

    def get(self, step: int) -> BatchIndices:
        task, found = self._find(step)
        self._made.append((found.hints, found.position))
        return task._replace(request=list(dict(found.skipped).items()))

    @abc.abstractmethod
    def _find(self, step: int) -> tuple[BatchIndices, _Step]: ...

    def _run_at(self, stream: int, lane: int, turn: int, step: _Step) -> Run:
        skipped: SkippedRows = []
        run = self._feed.run_at(stream, lane, turn, skipped, self._is_cancelled)
        step.skipped += [(~(stream << 64 | record), reason) for record, reason in skipped]  # No dataset's index.
        if turn < run.end:
            step.hints[self._feed.labels[stream], lane] = run.hint
        return run

    def _is_cancelled(self) -> bool:
        return self._is_closed

    def advance(self) -> None:
        super().advance()
        hints, position = self._made.popleft()
        self._feed.hints.add(hints, (self._epoch, position))

    def close(self) -> None:
        self._is_closed = True
        super().close()


class MixTasks(StreamTasks):
    """The engine's schedule gives each stream's rows by their numbers. Row `n` is turn `n div L` of lane `n mod L`."""

    def __init__(self, loop: EpochPass, feed: Feed, lookahead: _core.Lookahead | None, mix: StreamMix) -> None:
        super().__init__(loop, feed, lookahead)
        self._mix = mix

    def _turn_of(self, index: int) -> tuple[int, int, int] | None:
        """Its stream, lane and turn. None for a dataset's row."""
        stream, number = self._mix.locate(index)
        if stream not in self._feed.readings:
            return None
        if 2 * number >= STREAM_INDICES:
            raise UsageError(f"a stream has no rows for epoch {self._epoch}: that lies before its start, or too far on")
        turn, lane = divmod(number, self._feed.readings[stream].lanes)
        return stream, lane, turn

    def row(self, index: int, step: _Step | None = None) -> int:
        """The same index, which has its row if that is a stream's."""
        if (place := self._turn_of(index)) is None:
            return index
        run = self._run_at(*place, step or _Step())
        return StreamRow.of(index, run, place[2] - run.hint.turn)

    def _find(self, step: int) -> tuple[BatchIndices, _Step]:
        task, found = Tasks.get(self, step), _Step(position=self._schedule.position_after(step + 1))
        in_turn = sorted(set(task.indices))
        for (stream, lane), turn in {one[:2]: one[2] for one in map(self._turn_of, in_turn[::-1]) if one}.items():
            self._feed.ask(stream, lane, turn)
        rows = {index: self.row(index, found) for index in in_turn}
        return task._replace(indices=[rows[index] for index in task.indices]), found


class _Found(NamedTuple):
    row: StreamRow
    position: int  # After it.


class PlainTasks(StreamTasks):
    """It looks a step ahead, so that the last one is known to be that."""

    def __init__(self, loop: EpochPass, feed: Feed, batch_size: int, drop_last: bool, pad_last: bool) -> None:
        super().__init__(loop, feed, None)
        self._start, self._batch_size, self._drop_last, self._pad_last = loop.start, batch_size, drop_last, pad_last
        self._reading, self._step = feed.readings[0], _Step()  # The step that is being filled.
        self._ahead: _Step | Exception | None = None
        self._rows: Iterator[_Found] | None = None

    def _all_rows(self) -> Iterator[_Found]:
        """The lanes take turns, until all have ended. Then come the rows that their leftovers fill."""
        lanes = self._reading.lanes
        turn, first = divmod(self._start, lanes)
        live, last_runs = list(range(lanes)), dict[int, Run]()
        while live:
            due = [lane for lane in live if lane >= first]
            unasked = iter(due)
            for number, lane in enumerate(due):
                for later in itertools.islice(unasked, 1 if number else self._batch_size):  # A batch ahead.
                    self._feed.ask(0, later, turn)
                run = self._run_at(0, lane, turn, self._step)
                if turn < run.end:
                    yield _Found(StreamRow.of(turn * lanes + lane, run, turn - run.hint.turn), turn * lanes + lane + 1)
                else:
                    last_runs[lane] = run
            live, turn, first = [lane for lane in live if lane not in last_runs], turn + 1, 0
        if leftovers := [document for lane in range(lanes) for document in last_runs[lane].leftover]:
            run = self._feed.pack_leftovers(0, leftovers, self._is_cancelled)
            self._step.skipped += [(~record, reason) for record, reason in run.skipped]
            longest = max(one.end for one in last_runs.values())
            for turn in range(max(longest, self._start // lanes), longest + len(run.rows)):
                yield _Found(StreamRow.of(turn * lanes, run, turn - longest), (turn + 1) * lanes)

    def _fill(self) -> _Step:
        step = self._step = _Step()
        self._rows = self._rows or self._all_rows()
        for row, step.position in itertools.islice(self._rows, self._batch_size):
            step.rows.append(row)
        return step

    def _is_batch(self, step: _Step) -> bool:
        return len(step.rows) >= (self._batch_size if self._drop_last else 1)

    def has(self, step: int) -> bool:
        if self._ahead is None and super().has(step):
            first = self._ahead = self._fill()
            if not self._is_batch(first) and self._start:
                cast(OpenSchedule, self._schedule).end_with_no_step()
            elif not self._is_batch(first):
                reason = f"drop_last drops all {len(first.rows)} rows" if first.rows else no_rows(self._reading)
                raise UsageError(
                    "; ".join([f"an epoch has no batch, since {reason}", *(why for _, why in first.skipped[:1])])
                )
        return super().has(step)

    def _find(self, step: int) -> tuple[BatchIndices, _Step]:
        if not isinstance(found := self._ahead, _Step):
            raise found or Cancelled
        try:
            self._ahead = self._fill()
            if not self._is_batch(self._ahead):
                found.position, found.skipped = END, found.skipped + self._ahead.skipped
        except Cancelled:
            raise
        except Exception as error:  # It belongs to the next step.
            self._ahead = error
        real = len(found.rows)
        cast(OpenSchedule, self._schedule).add_step(real, found.position)
        rows = list(itertools.islice(itertools.cycle(found.rows), self._batch_size if self._pad_last else real))
        key = _core.derive(_core.derive(self._reading.seed, self._epoch), 4)
        return BatchIndices(rows, [0] * len(rows), real, [_core.derive(key, row) for row in rows]), found

    def close(self) -> None:
        super().close()
        self._ahead = None
