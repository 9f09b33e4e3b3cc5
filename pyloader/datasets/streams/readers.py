"""Lets the lanes of one process that are close together in a shard read it once."""

from __future__ import annotations

import bisect
import math
import threading
import weakref
from collections.abc import Iterator

from pyloader.formats.shards.base import Block, Shards
from pyloader.storage.cancellation import Cancelled, IsCancelled

_KEPT_BYTES = 1 << 20  # For each lane that reads a shard.


class _Cursor:
    def __init__(self, blocks: Iterator[Block]) -> None:
        self.blocks, self.reached = blocks, 0.0  # The end of its latest block; infinite once it is of no more use.


class _Visit:
    """One lane's way through a shard. It keeps the cursor that it last used open."""

    cursor: _Cursor | None = None

    def __init__(self, record: int) -> None:
        self.record = record  # The next that it wants.


class _OpenShard:
    def __init__(self, shards: Shards, number: int, is_cancelled: IsCancelled) -> None:
        self._shards, self._number, self._is_cancelled = shards, number, is_cancelled
        self._lock = threading.Lock()
        self._visits: list[weakref.ref[_Visit]] = []
        self._kept: dict[int, Block] = {}  # By their first records.
        self._end = math.inf

    def next_block(self, visit: _Visit, room: int) -> Block | None:
        """The block that has the visit's record. None at the shard's end."""
        with self._lock:
            visits = list({visit, *filter(None, (other() for other in self._visits))})
            self._visits = list(map(weakref.ref, visits))
            block = next((one for one in self._kept.values() if one.first <= visit.record < one.end), None)
            if block or visit.record >= self._end:
                return block
            behind = [one.cursor for one in visits if one.cursor and one.cursor.reached <= visit.record]
            fresh = _Cursor(self._shards.blocks(self._number, visit.record, self._is_cancelled))
            cursor = visit.cursor = max([*behind, fresh], key=lambda one: one.reached)
            while not block or block.end <= visit.record:
                if self._is_cancelled():
                    raise Cancelled
                cursor.reached = math.inf  # Unless the next line succeeds.
                if (block := next(cursor.blocks, None)) is None:
                    self._end = visit.record
                    return None
                cursor.reached = block.end
                self._keep(block, room, sorted(one.record for one in visits))
            return block

    def _keep(self, block: Block, room: int, wanted: list[int]) -> None:
        """Makes room by dropping the blocks that no lane is coming to, and then those that are farthest ahead."""

        def distance(kept: Block) -> tuple[float, int]:
            coming = bisect.bisect_left(wanted, kept.end)
            return kept.first - wanted[coming - 1] if coming else math.inf, -kept.first

        self._kept[block.first] = block
        while sum(one.size for one in self._kept.values()) > room:
            del self._kept[max(self._kept.values(), key=distance).first]


class SharedReaders:
    """A shard stays open while a lane is in it. A lane that has fallen too far behind the others opens it again."""

    def __init__(self, shards: Shards, is_cancelled: IsCancelled) -> None:
        self._shards, self._is_cancelled = shards, is_cancelled
        self._lock = threading.Lock()
        self._open: weakref.WeakValueDictionary[int, _OpenShard] = weakref.WeakValueDictionary()

    def blocks(self, number: int, start: int, sharers: int) -> Iterator[Block]:
        """A shard's blocks, from the one that has record `start`."""
        with self._lock:
            shard = self._open.setdefault(number, _OpenShard(self._shards, number, self._is_cancelled))
        visit = _Visit(start)
        while block := shard.next_block(visit, _KEPT_BYTES * sharers):
            visit.record = block.end
            yield block
