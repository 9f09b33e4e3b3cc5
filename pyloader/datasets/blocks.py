"""How a dataset's rows lie in blocks, which the striped order goes by. docs/format.md specifies it.

Stored states rely on these numbers, so each must follow from what the dataset's identity covers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyloader import _core
from pyloader.datasets.rows import Rows, choice, counts_below, is_ascending, listed
from pyloader.sampling.shuffling import LANE_COUNTS
from pyloader.schema.projection import Indices

OPEN_BYTES = 512_000_000  # What the open blocks of all lanes may take, by default.
SMALLEST_BLOCK, LARGEST_BLOCK = 250_000, 1_000_000
_BLOCKS_PER_STRIPE = 16
_ENOUGH_BLOCKS = 256 * _BLOCKS_PER_STRIPE  # With 256 lanes, sorted data mixes as under a full shuffle.


@dataclass(frozen=True)
class Blocks:
    """A dataset's chunks, in the order of storage."""

    rows: Sequence[int]  # Of each chunk. Some may be 0.
    counts: Sequence[int]  # In how many blocks each is read.
    block_bytes: float  # What a lane holds, on average.
    row_bytes: float
    whole: bool = False  # Whether the rows of some chunks cannot be read alone.
    chained: bool = False  # Whether such a chunk's last row reaches into the next.
    by_place: Indices | None = None  # The rows' indices in the order of storage, unless that is their own order.

    @staticmethod
    def cut(rows: Sequence[int], sizes: Sequence[int], *, whole: bool) -> Blocks:
        """For chunks that have these rows and bytes."""
        total = sum(sizes)
        each = min(max(total // _ENOUGH_BLOCKS, SMALLEST_BLOCK), LARGEST_BLOCK)
        counts = [1 if whole else max(1, min(n, -(-size // each))) for n, size in zip(rows, sizes, strict=True)]
        return Blocks(rows, counts, total / max(1, sum(counts)), total / max(1, sum(rows)), whole)

    @staticmethod
    def joined(parts: Sequence[Blocks]) -> Blocks:
        by_place = None
        if any(part.by_place is not None for part in parts):
            starts = itertools.accumulate((sum(part.rows) for part in parts), initial=0)
            by_place = np.concatenate([part._places() + np.uint64(n) for part, n in zip(parts, starts, strict=False)])
        return Blocks(
            [rows for part in parts for rows in part.rows],
            [count for part in parts for count in part.counts],
            max(part.block_bytes for part in parts),
            min(part.row_bytes for part in parts),
            any(part.whole for part in parts),
            any(part.chained for part in parts),
            by_place,
        )

    def _places(self) -> Indices:
        return np.arange(sum(self.rows), dtype=np.uint64) if self.by_place is None else self.by_place

    def of(self, rows: Rows) -> Blocks:
        """Those of a view that has these rows."""
        ends, by_place = list(itertools.accumulate(self.rows, initial=0)), None
        if self.by_place is not None or not is_ascending(rows):
            places = listed(rows).view(np.int64)
            places = places if self.by_place is None else np.argsort(self.by_place)[places]
            by_place = np.argsort(places, kind="stable").view(np.uint64)
            rows = places[by_place].view(np.uint64)
        chosen, counts = choice(rows), list(self.counts)
        below = counts_below(chosen, ends)
        held = np.flatnonzero(np.diff(below))
        # A chunk of which it has one stretch keeps only that stretch's share of blocks, or they would be tiny.
        spans = chosen.apply(below[held + 1] - np.uint64(1)) - chosen.apply(below[held])
        for chunk, span in zip(held.tolist(), spans.tolist(), strict=True):
            counts[chunk] = -(-counts[chunk] * (span + 1) // self.rows[chunk])
        return replace(self, rows=np.diff(below).tolist(), counts=counts, by_place=by_place)

    def __len__(self) -> int:
        """About how many blocks hold any rows."""
        return sum(map(min, self.rows, self.counts))

    def recipe(self) -> _core.Recipe:
        return _core.striped_recipe(self.rows, self.counts, self.chained, self.by_place)


def most_lanes(sources: Sequence[Blocks]) -> int:
    """As many as the open blocks of all these sources have room for, while stripes are long enough to shuffle."""
    sizes = [(len(source), source.block_bytes) for source in sources]
    blocks = sum(count for count, _ in sizes)

    def fits(lanes: int) -> bool:
        return sum(min(lanes, count) * each for count, each in sizes) <= OPEN_BYTES

    return max((lanes for lanes in LANE_COUNTS if lanes * _BLOCKS_PER_STRIPE <= blocks and fits(lanes)), default=1)
