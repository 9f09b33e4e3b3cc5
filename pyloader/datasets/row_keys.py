"""What identifies a row when the data around it changes: its file's path, its key in a tar, or else its number."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyloader._util.arrow import pa
from pyloader.datasets.hashing import hashes
from pyloader.datasets.rows import Rows, choice
from pyloader.schema.projection import Indices

HASHED = 0


class Keys(NamedTuple):
    values: Indices
    sources: Indices  # For each row, a tag of the dataset in which the value is its number; or `HASHED`.

    @classmethod
    def of_source(cls, values: Indices, source: int) -> Keys:
        return cls(values, np.broadcast_to(np.uint64(source), len(values)))


KeysOf = Callable[[Indices], Keys]  # From the indices of some rows.


@dataclass(frozen=True)
class Numbered:
    """The keys of a dataset whose rows have only their own numbers."""

    identity: str

    def __call__(self, indices: Indices) -> Keys:
        return Keys.of_source(indices, int(self.identity[:16], 16) | 1)


def named(names: Iterable[pa.Array]) -> KeysOf:
    return hashed(np.concatenate([np.empty(0, np.uint64), *map(hashes, names)]))


def hashed(table: Indices) -> KeysOf:
    return lambda indices: Keys.of_source(table[indices.view(np.int64)], HASHED)


def selected(keys_of: KeysOf, rows: Rows) -> KeysOf:
    chosen = choice(rows)
    return lambda indices: keys_of(chosen.apply(indices))


def joined(parts: Sequence[KeysOf], sizes: Sequence[int]) -> KeysOf:
    starts = np.array([0, *itertools.accumulate(sizes)], np.uint64)

    def keys_of(indices: Indices) -> Keys:
        found, order = Keys(np.empty_like(indices), np.empty_like(indices)), np.argsort(indices, kind="stable")
        edges = np.searchsorted(indices[order], starts)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            places = order[edges[number] : edges[number + 1]]
            found.values[places], found.sources[places] = parts[number](indices[places] - starts[number])
        return found

    return keys_of
