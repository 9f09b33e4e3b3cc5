"""The split in which a row's part follows from the seed and its key alone. docs/format.md specifies it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.datasets import columns
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.row_keys import HASHED, Keys, KeysOf, hashes
from pyloader.datasets.rows import Marked, NumberPart
from pyloader.schema.projection import Indices, columns_of

_NUMBERS, _HASHES, _VALUES = range(3)
_PIECE_ROWS = 1 << 18  # A multiple of 64, so that a piece's marks fill whole words.


class KeyedSplit:
    """Assigns rows to the parts of a split by their keys. Every part has a weight above 0."""

    def __init__(self, weights: Sequence[Fraction], key: int) -> None:
        self._count, self._key, ends = len(weights), key, list(itertools.accumulate(weights))
        self._boundaries = np.array([float(end / ends[-1]) for end in ends[:-1]])
        self._cuts = _cuts(weights)

    def _own_key(self, label: int) -> Indices:
        return np.array([_core.derive(self._key, label)], np.uint64)

    def of_whole(self, size: int) -> list[NumberPart]:
        """For a dataset whose keys are its indices."""
        key = _core.derive(self._key, _NUMBERS)
        return [NumberPart(self._cuts, key, part, size) for part in range(self._count)]

    def of_keys(self, keys_of: KeysOf, size: int) -> list[Marked]:
        marks = [np.zeros(-(-size // 64) * 8, np.uint8) for _ in range(self._count)]
        for first in range(0, size, _PIECE_ROWS):
            keys = keys_of(np.arange(first, min(size, first + _PIECE_ROWS), dtype=np.uint64))
            parts, hashed = np.empty(len(keys.values), np.uint64), keys.sources == HASHED
            parts[~hashed] = _core.parts_of_numbers(self._cuts, self._own_key(_NUMBERS), keys.values[~hashed])
            draws = _core.derive_each(self._own_key(_HASHES), keys.values[hashed])
            parts[hashed] = self._parts_at(_fraction(draws, 53))
            for part, own in enumerate(marks):
                bits = np.packbits(parts == part, bitorder="little")
                own[first // 8 :][: len(bits)] = bits
        return [Marked(own.view(np.uint64)) for own in marks]

    def stratified(self, keys: Keys, codes: columns.Labels, values: Indices) -> NDArray[Any]:
        """The part of each row. A row's value has the hash `values[codes[row]]`."""
        hashed = keys.sources == HASHED
        if hashed.any():
            keys = keys._replace(values=keys.values.copy())
            keys.values[hashed] = _core.derive_each(self._own_key(_HASHES), keys.values[hashed])
        order, starts, units = _ranked(keys, codes)
        firsts = starts if units is None else units[starts]
        sizes = np.diff(firsts, append=len(order) if units is None else units[-1] + 1)
        run_keys = _core.derive_each(self._own_key(_VALUES), values[codes[order[starts]]])

        parts = np.empty(len(order), np.min_scalar_type(self._count))
        for first in range(0, len(order), _PIECE_ROWS):
            places = np.arange(first, min(len(order), first + _PIECE_ROWS))
            rows, runs = order[places], np.searchsorted(starts, places, "right") - 1
            ranks = (places if units is None else units[places]) - firsts[runs]
            numbered = ~hashed[rows]
            if not numbered.all():
                parts[rows] = self._parts_at((ranks + _fraction(run_keys[runs], 20)) / sizes[runs])
            own_keys, numbers = run_keys[runs[numbered]], ranks[numbered].view(np.uint64)
            parts[rows[numbered]] = _core.parts_of_numbers(self._cuts, own_keys, numbers)
        return parts

    def _parts_at(self, places: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.searchsorted(self._boundaries, places, "right")


def _cuts(weights: Sequence[Fraction]) -> list[tuple[int, int]]:
    """For each node of the tree that halves the parts, the fraction that goes left."""
    if len(weights) < 2:
        return []
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = Fraction(sum(left), sum(weights)).limit_denominator(10**9)
    return [*_cuts(left), share.as_integer_ratio(), *_cuts(right)]


def _fraction(draws: Indices, bits: int) -> NDArray[np.float64]:
    return np.asarray((draws >> np.uint64(64 - bits)) / 2.0**bits)


def _changes(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each differs from the one before it, as the first does."""
    return np.concatenate([np.ones(len(values[:1]), bool), values[1:] != values[:-1]])


def _ranked(keys: Keys, codes: columns.Labels) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp] | None]:
    """Sorts the rows by key, in a run for each value and source.

    Returns that order, where each run starts, and for each place a count in which rows with one key share a number.
    The count is None if it would be the place itself.
    """
    if (keys.values[1:] > keys.values[:-1]).all() and (keys.sources == keys.sources[:1]).all():
        order = np.argsort(codes, kind="stable")
        return order, np.flatnonzero(_changes(codes[order])), None
    order = np.lexsort((keys.values, keys.sources, codes))
    begins_run = _changes(codes[order]) | _changes(keys.sources[order])
    return order, np.flatnonzero(begins_run), np.cumsum(begins_run | _changes(keys.values[order]))


def group_hashes(dataset: DatasetImpl, by: Any) -> Indices:
    """The hash of each row's value of `by`."""
    found = columns.labels(dataset, _in_any_unit(dataset, by), "by", hashes, any_type=True)
    return _by_class_name(dataset, by, found.to_numpy())


def _in_any_unit(dataset: DatasetImpl, labels: Any) -> Any:
    """Replaces dates, times and durations by hashes that do not depend on the unit that they are stored in."""
    if isinstance(labels, str) and labels in columns_of(dataset.schema.root) and columns.time_type(dataset, labels):
        labels = columns.column(dataset, labels)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "Mm":
        return labels
    seconds = labels.astype(f"{labels.dtype.kind}8[s]")
    return _core.derive_each(seconds.view(np.uint64), (labels - seconds).astype("m8[ns]").view(np.uint64))


def strata(dataset: DatasetImpl, stratify: Any, groups: Indices | None) -> tuple[columns.Labels, Indices]:
    """The number of each row's value, and the hash of each value. A group has the value of its first row."""
    found = columns.labels(dataset, _in_any_unit(dataset, stratify), "stratify", hashes)
    codes = columns.numbered(found)
    if groups is not None:
        numbers = columns.numbered(pa.chunked_array([groups]))  # They rise by one at each group's first row.
        codes = codes[_changes(np.maximum.accumulate(numbers))][numbers]
    return codes, _by_class_name(dataset, stratify, found.unique().to_numpy())


def _by_class_name(dataset: DatasetImpl, column: Any, found: Indices) -> Indices:
    """Replaces the hashes of an image folder's labels by those of their names, since one more class renumbers them."""
    in_files = any(leaf.provider.row_names() is not None for leaf in dataset.leaves())
    names = dataset.class_names([column]).get(column) if in_files and isinstance(column, str) else None
    if not names or found.max(initial=0) >= len(names):
        return found
    return hashes(pa.array([str(name).encode(errors="surrogateescape") for name in names]))[found.view(np.int64)]
