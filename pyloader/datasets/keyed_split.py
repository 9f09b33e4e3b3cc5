"""The split in which a row's part follows from the seed and its key alone. docs/format.md specifies it.

A row's key is what identifies it when the data around it changes: its group, its name (a file's path or a key in a
tar), or else its number in its source.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.datasets import columns
from pyloader.datasets.hashing import hashes
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.row_names import has_names, name_hashes, shared_files
from pyloader.datasets.rows import Rows, Rule, described
from pyloader.schema.projection import Indices

_Places = NDArray[np.intp]
_NUMBERS, _HASHES, _VALUES = range(3)
_PIECE_ROWS = 1 << 18  # A multiple of 64, so that a piece's marks fill whole words.
_HASHED = 0  # In place of a source's tag, for a key that is no number.


class KeyedSplit:
    """Assigns rows to the parts of a split by their keys. Every part has a weight above 0."""

    def __init__(self, dataset: DatasetImpl, weights: Sequence[Fraction], key: int, by: Any) -> None:
        self._dataset, self._count, self._key, ends = dataset, len(weights), key, list(itertools.accumulate(weights))
        self._boundaries = np.array([float(end / ends[-1]) for end in ends[:-1]])
        self._cuts, self._dtype = _cuts(weights), np.min_scalar_type(len(weights))
        self._groups = None if by is None else _label_hashes(dataset, by, "by")
        self._names = functools.cache(name_hashes)

    def _own_key(self, label: int) -> Indices:
        return np.array([_core.derive(self._key, label)], np.uint64)

    def _keys(self, rows: DatasetImpl, indices: Indices) -> tuple[Indices, Indices]:
        """Each row's number and a tag of its source; or a draw from its group or name, and `_HASHED`."""
        keys, tags = np.empty_like(indices), np.full_like(indices, _HASHED)
        if self._groups is not None:
            return _core.derive_each(self._own_key(_HASHES), self._groups[indices.view(np.int64)]), tags
        for source, numbers, places in rows.origins(indices):
            if (names := self._names(source)) is None:
                keys[places], tags[places] = numbers, int(source.identity[:16], 16) | 1
            else:
                keys[places] = _core.derive_each(self._own_key(_HASHES), names[numbers.view(np.int64)])
        return keys, tags

    def plain(self) -> Sequence[Rows]:
        dataset, size, key = self._dataset, self._dataset.size, _core.derive(self._key, _NUMBERS)
        is_source = any(source is dataset for source, _, _ in dataset.origins(np.empty(0, np.uint64)))
        if is_source and self._groups is None and self._names(dataset) is None:  # Its keys are its indices.
            return [Rule("part", (self._cuts, key, n, size), [self._cuts, key, n]) for n in range(self._count)]
        marks = np.zeros((self._count, -(-size // 64)), np.uint64)
        for first in range(0, size, _PIECE_ROWS):
            keys, tags = self._keys(dataset, np.arange(first, min(size, first + _PIECE_ROWS), dtype=np.uint64))
            parts, hashed = np.empty(len(keys), np.uint64), tags == _HASHED
            parts[~hashed] = _core.parts_of_numbers(self._cuts, self._own_key(_NUMBERS), keys[~hashed])
            parts[hashed] = self._parts_at(_fraction(keys[hashed], 53))
            for part, own in enumerate(marks.view(np.uint8)):
                bits = np.packbits(parts == part, bitorder="little")
                own[first // 8 :][: len(bits)] = bits
        return [Rule("marked", (words.copy(),), [described(words)]) for words in marks]

    def stratified(self, stratify: Any) -> Sequence[Rows]:
        dataset, by_number = self._dataset, self._groups is None and not has_names(self._dataset)
        if by_number and isinstance(stratify, str | int):
            in_sources, found = self._in_sources(stratify), np.empty(dataset.size, self._dtype)
            for source, numbers, places in dataset.origins(_indices(dataset)):
                found[places] = in_sources[source][numbers]
        else:
            found = self._within_strata(dataset, _indices(dataset), stratify)
        return [np.flatnonzero(found == part).view(np.uint64) for part in range(self._count)]

    def _in_sources(self, column: str | int) -> dict[DatasetImpl, NDArray[Any]]:
        """The parts of each source's rows. Those that `select` or `filter` left out count too, so these move no row."""
        counted: dict[DatasetImpl, NDArray[np.bool_]] = {}
        for whole in self._dataset.unfiltered():
            for source, numbers, _ in whole.origins(_indices(whole)):
                counted.setdefault(source, np.zeros(source.size, bool))[numbers] = True
        parts = {source: np.empty(source.size, self._dtype) for source in counted}
        for source, mask in counted.items():
            parts[source][mask] = self._within_strata(source, np.flatnonzero(mask).view(np.uint64), column)
        return parts

    def _within_strata(self, dataset: DatasetImpl, indices: Indices, stratify: Any) -> NDArray[Any]:
        """The part of each of these rows."""
        codes, values = strata(dataset, stratify, shared_files(dataset) if self._groups is None else self._groups)
        codes, (keys, tags) = codes[indices], self._keys(dataset, indices)
        order, starts, units = _ranked(keys, tags, codes)
        firsts = starts if units is None else units[starts]
        sizes = np.diff(firsts, append=len(order) if units is None else units[-1] + 1)
        run_keys = _core.derive_each(self._own_key(_VALUES), values[codes[order[starts]]])

        parts = np.empty(len(order), self._dtype)
        for first in range(0, len(order), _PIECE_ROWS):
            places = np.arange(first, min(len(order), first + _PIECE_ROWS))
            rows, runs = order[places], np.searchsorted(starts, places, "right") - 1
            ranks = (places if units is None else units[places]) - firsts[runs]
            numbered = tags[rows] != _HASHED
            if not numbered.all():
                parts[rows] = self._parts_at((ranks + _fraction(run_keys[runs], 20)) / sizes[runs])
            own_keys, numbers = run_keys[runs[numbered]], ranks[numbered].view(np.uint64)
            parts[rows[numbered]] = _core.parts_of_numbers(self._cuts, own_keys, numbers)
        return parts

    def _parts_at(self, places: NDArray[np.float64]) -> _Places:
        return np.searchsorted(self._boundaries, places, "right")


def _indices(dataset: DatasetImpl) -> Indices:
    return np.arange(dataset.size, dtype=np.uint64)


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


def _ranked(keys: Indices, tags: Indices, codes: columns.Labels) -> tuple[_Places, _Places, _Places | None]:
    """Sorts the rows by key, in a run for each value and source.

    Returns that order, where each run starts, and for each place a count in which rows with one key share a number.
    The count is None if it would be the place itself.
    """
    if (keys[1:] > keys[:-1]).all() and (tags == tags[:1]).all():
        order = np.argsort(codes, kind="stable")
        return order, np.flatnonzero(_changes(codes[order])), None
    order = np.lexsort((keys, tags, codes))
    begins_run = _changes(codes[order]) | _changes(tags[order])
    return order, np.flatnonzero(begins_run), np.cumsum(begins_run | _changes(keys[order]))


def _label_hashes(dataset: DatasetImpl, labels: Any, option: str) -> Indices:
    """The hash of each row's value, in a column or in a label for each row."""
    column = labels if isinstance(labels, str) and labels in dataset.known_columns else None
    if column and columns.time_type(dataset, column):
        labels = columns.column(dataset, column)
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "Mm":  # The unit that times are stored in has no say.
        seconds = labels.astype(f"{labels.dtype.kind}8[s]")
        labels = _core.derive_each(seconds.view(np.uint64), (labels - seconds).astype("m8[ns]").view(np.uint64))
    found: Indices = columns.labels(dataset, labels, option, hashes, any_type=option == "by").to_numpy()
    # An image folder's labels go by their names, since one more class renumbers them.
    names = dataset.class_names([column]).get(column) if column and has_names(dataset) else None
    if not names or found.max(initial=0) >= len(names):
        return found
    return hashes(pa.array([str(name).encode(errors="surrogateescape") for name in names]))[found.view(np.int64)]


def strata(dataset: DatasetImpl, stratify: Any, groups: Indices | None) -> tuple[columns.Labels, Indices]:
    """The number of each row's value, and the hash of each value. A group has the value of its first row."""
    found = pa.chunked_array([_label_hashes(dataset, stratify, "stratify")])
    codes = columns.numbered(found)
    if groups is not None:
        numbers = columns.numbered(pa.chunked_array([groups]))  # They rise by one at each group's first row.
        codes = codes[_changes(np.maximum.accumulate(numbers))][numbers]
    return codes, found.unique().to_numpy()
