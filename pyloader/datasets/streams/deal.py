"""Deals a pass over the shards to the lanes, in equal shares of their bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyloader import _core

_POINTS = 1 << 63
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Its multiples are spread as evenly as any can be.
_SLIVERS = 100  # A lane's end moves to a shard's end that is within one in so many of a share.


class Part(NamedTuple):
    """A lane's share of one shard. Each record has a point, and those from `low` up to `high` are the lane's."""

    shard: int
    low: int
    high: int
    offset: int
    sharers: int  # About how many lanes read the shard.

    def owned(self, first: int, end: int) -> NDArray[np.uint64]:
        """The numbers of its records among these."""
        numbers = np.arange(first, end, dtype=np.uint64)
        points = (numbers * _GOLDEN + np.uint64(self.offset)) >> np.uint64(1)
        return numbers[(points >= np.uint64(self.low)) & (points < np.uint64(self.high))]


class Deal:
    """Lays the shards end to end, in their own order if there is no key, and cuts them into a stretch for each lane."""

    def __init__(self, sizes: Sequence[int], lanes: int, key: int | None) -> None:
        self._lanes, self._key = lanes, key or 0
        self._shards = np.arange(len(sizes), dtype=np.uint64)
        if key is not None:
            self._shards = _core.permute(len(sizes), _core.derive(key, 0), self._shards)
        self._edges = np.cumsum([0, *np.maximum(sizes, 1)[self._shards].tolist()])
        self._share = int(self._edges[-1])  # From here on, bytes are multiplied by the lanes.

    def _edge(self, place: int) -> int:
        return int(self._edges[place]) * self._lanes

    def _shard_at(self, point: int) -> int:
        return int(np.searchsorted(self._edges, point // self._lanes, "right")) - 1

    def _start(self, stretch: int) -> int:
        """A sliver of a shard would cost as much to read as all of it."""
        point = stretch * self._share
        place = self._shard_at(point)
        nearest = min(map(self._edge, range(place, min(place + 2, len(self._edges)))), key=lambda at: abs(at - point))
        return nearest if abs(nearest - point) * _SLIVERS <= self._share else point

    def parts(self, lane: int) -> list[Part]:
        stretch = stretch_of(lane, self._lanes)
        start, end, parts = self._start(stretch), self._start(stretch + 1), []
        for place in range(self._shard_at(start), self._shard_at(end - 1) + 1):
            shard, first, last = int(self._shards[place]), self._edge(place), self._edge(place + 1)
            low, high = ((at - first) * _POINTS // (last - first) for at in (max(start, first), min(end, last)))
            sharers = 1 if high - low == _POINTS else (last - first) // self._share + 2
            parts.append(Part(shard, low, high, _core.derive(_core.derive(self._key, 1), shard), sharers))
        return parts


def stretch_of(lane: int, lanes: int) -> int:
    """A rank's lanes have the same low bits. With the bits reversed they are neighbours, and share shards."""
    return int(f"{lane + lanes:b}"[:0:-1] or "0", 2)
