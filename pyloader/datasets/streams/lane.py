"""Computes a stream's lanes, a *run* at a time: the rows that one group of records completes.

A run follows from the hint at which it starts, so any thread, worker or rank can compute it.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pyloader import _core
from pyloader._util.checksums import checksum
from pyloader.datasets.streams.deal import Deal
from pyloader.datasets.streams.packing import Document, GroupStart, Packer, PackStep
from pyloader.datasets.streams.readers import SharedReaders
from pyloader.datasets.streams.steps import Item, Step, StepContext
from pyloader.errors import CorruptDataError, StateError, UsageError
from pyloader.formats.shards.base import NO_SAMPLE, Shards
from pyloader.sampling.hints import Hint
from pyloader.storage.cancellation import Cancelled, IsCancelled

GROUP_BYTES = 1 << 17
_RECORD_BITS = 40
_EMPTY_PASSES = 4  # Times the lanes. Even a single sample comes to each lane sooner, as a rule.

Call = Callable[[str, int, Callable[[Any], Any], Any], Any]  # Given a sample's place and key, calls a function on it.


@dataclass(frozen=True)
class Reading:
    """A stream, and all else that its lanes' rows depend on."""

    shards: Shards
    steps: Sequence[Step | PackStep]
    seed: int
    lanes: int = 1
    shuffles: bool = False
    only_pass: int | None = 0  # None if a lane goes on with its next pass.
    max_skipped: int | None = None  # None if a bad record is an error.

    @property
    def origin(self) -> Hint:
        """Where any lane begins."""
        return Hint(passes=self.only_pass or 0)


class Run(NamedTuple):
    hint: Hint  # Where it starts, with its checksums.
    rows: list[Any]  # There are none only if the lane has ended.
    places: list[str]
    skipped: list[tuple[int, str]]  # Each bad record, and why.
    following: Hint | None  # None if the lane has ended.
    leftover: list[Document]  # What then fills no row.

    @property
    def end(self) -> int:
        return self.hint.turn + len(self.rows)


@dataclass(eq=False)
class Lanes:
    """The lanes of one stream in one process. Threads may compute runs side by side."""

    reading: Reading
    call: Call
    is_cancelled: IsCancelled
    calling: threading.Lock = field(default_factory=threading.Lock)  # Users' functions need not bear threads.

    def __post_init__(self) -> None:
        self.readers = SharedReaders(self.reading.shards, self.is_cancelled)
        self.deal = functools.lru_cache(4)(functools.partial(_deal, self.reading))
        self.layouts: dict[Any, Any] = {}
        self._open: dict[int, _Lane] = {}  # Each as its latest run has left it.
        self._has_rows = False

    def run(self, number: int, hint: Hint) -> Run:
        last = self._open.pop(number, None)  # Even a lane that starts anew can use its reader.
        lane = last if last and last.hint == hint.unchecked else _Lane(self, number, hint)
        run = lane.run()
        if hint.places is not None and run.hint != hint:
            self._check_changed(number, hint, run.hint)
        if run.following:
            self._open[number] = lane
        self._has_rows |= bool(run.rows)
        return run

    def _check_changed(self, number: int, saved: Hint, found: Hint) -> None:
        """Rows may differ if a function draws from a generator that is not keyed, as long as they are the same rows."""
        if found.places != saved.places or _Lane(self, number, saved).run().hint == found:
            raise StateError(
                f"the stream of {self.reading.shards.name} gives other rows than it did when this state was saved, so "
                "samples would be lost and repeated. Its shards, functions and tokenizer must stay the same, and "
                "random draws must come from pyloader.rng()"
            )

    def pack_leftovers(self, documents: list[Document]) -> Run:
        """The rows that all lanes' last documents fill together."""
        return _Lane(self, self.reading.lanes, self.reading.origin).pack(documents)

    def require_rows(self, passes: int, empty: int) -> None:
        """A lane's last `empty` passes had no row. Raises if no lane's would, or it would look for one for ever."""
        if not self._has_rows or empty % (_EMPTY_PASSES * self.reading.lanes) == 0:
            whole = replace(self.reading, lanes=1, only_pass=passes)
            if not Lanes(whole, self.call, self.is_cancelled, self.calling).run(0, whole.origin).rows:
                raise UsageError(no_rows(self.reading))
            self._has_rows = True


def no_rows(reading: Reading) -> str:
    return (
        f"a whole pass over {reading.shards.name} gives no row: its shards are empty, or a filter keeps nothing, or "
        "its tokens do not fill one row"
    )


def _pass_key(reading: Reading, passes: int) -> int:
    return _core.derive(reading.seed, passes)


def _deal(reading: Reading, passes: int) -> Deal:
    return Deal(reading.shards.sizes, reading.lanes, _pass_key(reading, passes) if reading.shuffles else None)


def _records(
    readers: SharedReaders, deal: Deal, lane: int, first_part: int, start: int
) -> Iterator[tuple[int, int, int, Any, int]]:
    """The rest of a lane's pass. Each has its part, shard, number, content and weight. Damage stands for a content."""
    for number, part in enumerate(deal.parts(lane)[first_part:], first_part):
        for block in readers.blocks(part.shard, start, part.sharers):
            if block.damage:
                yield number, part.shard, block.first, block.damage, 0
                continue
            owned = part.owned(max(start, block.first), block.end).tolist()
            for record, picked in zip(owned, block.pick([one - block.first for one in owned]), strict=True):
                yield number, part.shard, record, *picked
        start = 0


class _Lane(StepContext):
    def __init__(self, lanes: Lanes, number: int, hint: Hint) -> None:
        self._lanes: Lanes = weakref.proxy(lanes)  # So that the shards close as soon as the loader lets go of them.
        self._reading, self._number = lanes.reading, number
        self.hint = hint.unchecked  # Of its next run.
        self._next: GroupStart = hint.passes, hint.part, hint.record
        self._skip = hint.sample, hint.token  # In its first group.
        self._records = self._rest_of_pass()
        self._steps = list(enumerate(self._reading.steps))
        self._packer = next(
            (Packer(step, lanes.layouts) for _, step in self._steps if isinstance(step, PackStep)), None
        )
        self._packs_at = next((number for number, step in self._steps if isinstance(step, PackStep)), len(self._steps))
        self._skipped: dict[int, str] = {}
        self._step = self._packed = 0  # The step that is running; the rows that this run has packed.

    def _rest_of_pass(self) -> Iterator[tuple[int, int, int, Any, int]]:
        passes, part, record = self._next
        return _records(self._lanes.readers, self._lanes.deal(passes), self._number, part, record)

    def run(self) -> Run:
        rows: list[Item] = []
        first_pass, has_ended = self._next[0], False
        while not rows and not has_ended:
            if self._lanes.is_cancelled():
                raise Cancelled
            if self._next[0] > first_pass + 1 and self._next[1:] == (0, 0):
                self._lanes.require_rows(self._next[0], self._next[0] - first_pass - 1)
            start, (samples, tokens), self._skip = self._next, self._skip, (0, 0)
            rows = self._apply(self._steps[: self._packs_at], self._group()[samples:])
            ends_pass = self._next[0] > start[0]
            has_ended = ends_pass and self._reading.only_pass is not None
            if self._packer:
                self._packer.add(rows, start, tokens, self)
                leaves_one = has_ended and self._reading.lanes > 1
                rows = self._after_packing(self._packer.rows(ends_pass=ends_pass, leaves_one=leaves_one))
        return self._finished(rows, has_ended)

    def pack(self, documents: list[Document]) -> Run:
        assert self._packer
        self._packer.documents = documents
        return self._finished(self._after_packing(self._packer.rows(ends_pass=True)), True)

    def _group(self) -> list[Item]:
        """The next records' samples, shuffled. A group ends with its pass."""
        shards, (passes, _, _), items, size = self._reading.shards, self._next, [], 0
        key = _pass_key(self._reading, passes)
        for part, shard, number, record, weight in self._records:
            place, own = shards.place(shard, number), shard << _RECORD_BITS | number
            try:
                if isinstance(record, CorruptDataError):
                    raise CorruptDataError(str(record))
                if (sample := shards.sample(record, place)) is not NO_SAMPLE:
                    items.append(Item(sample, place, own, _core.derive(_core.derive(key, 2), own)))
            except CorruptDataError as error:
                self.bad(own, error)
            size += weight
            if size >= GROUP_BYTES:
                self._next = passes, part, number + 1
                break
        else:
            self._next = passes + 1, 0, 0
            self._records = self._rest_of_pass()
        items = sorted(items, key=lambda item: item.key) if self._reading.shuffles else items
        return [Item(*item[:4], number) for number, item in enumerate(items)]

    def _after_packing(self, rows: list[Item]) -> list[Item]:
        key = functools.reduce(_core.derive, (3, self._number, self.hint.passes, self.hint.turn), self._reading.seed)
        keys = _core.derive_each(np.array([key], np.uint64), np.arange(len(rows), dtype=np.uint64) + self._packed)
        self._packed += len(rows)
        keyed = [row._replace(key=own) for row, own in zip(rows, keys.tolist(), strict=True)]
        return self._apply(self._steps[self._packs_at + 1 :], keyed)

    def _apply(self, steps: Sequence[tuple[int, Any]], items: list[Item]) -> list[Item]:
        for self._step, step in steps:
            items = step.apply(items, self)
        return items

    def _finished(self, items: list[Item], has_ended: bool) -> Run:
        rows, left = [item.sample for item in items], self._packer.documents if self._packer else []
        places = checksum([item.record for item in items], left[0].token if left else 0)
        hint = self.hint._replace(places=places, content=checksum(rows))
        start = (*left[0].group, left[0].item.number, left[0].token) if left else self._next
        self.hint = Hint(hint.turn + len(rows), *start)
        skipped, self._skipped, self._packed = list(self._skipped.items()), {}, 0
        following = None if has_ended else self.hint
        return Run(hint, rows, [item.place for item in items], skipped, following, left if has_ended else [])

    def call_each(self, function: Callable[[Any], Any], items: list[Item]) -> list[tuple[Item, Any]]:
        results, call = [], self._lanes.call
        with self._lanes.calling:
            for item in items:
                if self._lanes.is_cancelled():
                    raise Cancelled
                try:
                    results.append((item, call(item.place, _core.derive(item.key, self._step), function, item.sample)))
                except Exception as error:
                    # These two need not happen again, and then a replay would give other rows.
                    if self._reading.max_skipped is None or isinstance(error, OSError | MemoryError):
                        raise
                    self.bad(item.record, CorruptDataError(f"{item.place}: {error!r}"))
        return results

    def bad(self, record: int, error: Exception) -> None:
        most = self._reading.max_skipped
        if most is None:
            raise error from None
        self._skipped[record] = str(error)
        if len(self._skipped) > most:
            raise CorruptDataError(f"more samples are bad than max_errors={most} allows. The last is {error}")
