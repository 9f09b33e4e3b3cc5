"""Which rows a view has, and in which chunks they lie."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import UsageError
from pyloader.schema.projection import Indices


@dataclass(frozen=True)
class Shares:
    """One part of an exact split: a stretch of each chunk, once its rows are shuffled by the key."""

    key: int
    chunks: Sequence[tuple[int, int, int]]  # Its rows, how many are passed over, and how many are taken.

    def __len__(self) -> int:
        return sum(taken for _, _, taken in self.chunks)


@dataclass(frozen=True)
class NumberPart:
    """One part of a split by number, of a whole dataset. It needs no table of rows."""

    cuts: Sequence[tuple[int, int]]
    key: int
    part: int
    among: int  # The dataset's rows.

    def __len__(self) -> int:
        return choice(self).size


@dataclass(frozen=True, eq=False)
class Marked:
    """A bit for each row of the dataset, which is set if the view has that row."""

    words: Indices

    def __len__(self) -> int:
        return choice(self).size


Rows = range | Shares | NumberPart | Marked | Indices


class _NoSuchRow(UsageError, IndexError):
    pass


def as_rows(chosen: Any, size: int) -> range | Indices:
    """Checks what `select` was given. An array that this returns is a copy, and is never changed."""
    if isinstance(chosen, slice):
        try:
            return range(size)[chosen]
        except (TypeError, ValueError) as error:
            raise UsageError(f"select cannot take {chosen}: {error}") from None
    if isinstance(chosen, range):
        _check_range([*chosen[:1], *chosen[-1:]], size)
        if not chosen or min(chosen[0], chosen[-1]) >= 0:
            return chosen
    if type(chosen).__module__.startswith("pyarrow") and getattr(chosen, "type", None) == pa.bool_():
        chosen = chosen.fill_null(False)  # As in a filter.
    found = as_array(list(chosen) if isinstance(chosen, Iterator | Set) else chosen, "select")
    if found.dtype == bool:
        if len(found) != size:
            raise UsageError(f"select got a mask of {len(found)} entries, and this dataset has {size} rows")
        return np.flatnonzero(np.ma.filled(found, False)).view(np.uint64)
    if found.dtype.kind not in "iu" or np.ma.is_masked(found):
        for index in found.tolist():
            if type(index) is not int:
                raise UsageError(f"select takes integers or a bool mask, and got the index {index!r}")
    _check_range([int(found.min()), int(found.max())] if len(found) else [], size)
    table = np.array(found, np.int64)
    table[table < 0] += size
    return table.view(np.uint64)


def _check_range(ends: list[int], size: int) -> None:
    for index in ends:
        if not -size <= index < size:
            raise _NoSuchRow(f"index {index} is out of range for {size} samples")


def as_array(values: Any, user: str) -> NDArray[Any]:
    try:
        found = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asanyarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{user} cannot read this {type(values).__name__} as an array: {error}") from None
    if found.ndim != 1:
        raise UsageError(f"{user} takes a sequence of one dimension, not {repr(values)[:100]}")
    return found


def simplest(rows: Rows) -> Rows:
    """Evenly spaced rows as a range, so that equal rows have one identity however they were given."""
    if isinstance(rows, Shares | NumberPart | Marked):
        return rows
    if len(rows) < 2:
        return range(int(rows[0]), int(rows[0]) + 1) if len(rows) else range(0)
    first, step = int(rows[0]), int(rows[1]) - int(rows[0])
    if not step or int(rows[-1]) != first + step * (len(rows) - 1):
        return rows
    even = isinstance(rows, range) or (np.diff(rows.view(np.int64)) == step).all()
    return range(first, first + step * len(rows), step) if even else rows


def choice(rows: Rows) -> _core.Choice:
    if isinstance(rows, range):
        return _core.choose_range(rows.start, rows.step, len(rows))
    if isinstance(rows, NumberPart):
        return _core.choose_part(rows.cuts, rows.key, rows.part, rows.among)
    if isinstance(rows, Marked):
        return _core.choose_marked(rows.words)
    return _core.choose_shares(rows.chunks, rows.key) if isinstance(rows, Shares) else _core.choose_listed(rows)


def listed(rows: Rows) -> Indices:
    return rows if isinstance(rows, np.ndarray) else choice(rows).apply(np.arange(len(rows), dtype=np.uint64))


def composed(outer: Rows, inner: Rows) -> Rows | None:
    """The rows that `inner` picks from `outer`. None if that would take a table where there is none."""
    if isinstance(inner, range) and isinstance(outer, range):
        plain = simplest(inner)
        assert isinstance(plain, range)
        first, step = outer.start + outer.step * plain.start, outer.step * plain.step
        return range(first, first + step * len(plain), step)
    if isinstance(inner, np.ndarray) or (isinstance(inner, range) and isinstance(outer, np.ndarray)):
        return choice(outer).apply(listed(simplest(inner)))
    return None


def described(rows: Rows) -> Any:
    """The rows as JSON, for a view's identity."""
    if isinstance(rows, range):
        return ["range", rows.start, rows.step, len(rows)]
    if isinstance(rows, NumberPart):
        return ["part", rows.cuts, rows.key, rows.part]
    if isinstance(rows, Marked):
        return ["marked", described(rows.words)]
    return ["shares", rows.key, rows.chunks] if isinstance(rows, Shares) else hashlib.sha256(rows.data).hexdigest()


def _counts_below(rising: _core.Choice, ends: Sequence[int]) -> Indices:
    """For each end, how many of the chosen rows lie below it."""
    limits, counts = np.array(ends, np.uint64), np.zeros(len(ends), np.uint64)
    for power in reversed(range(rising.size.bit_length())):
        tried = np.minimum(counts + np.uint64(2**power), np.uint64(rising.size))
        counts = np.where(rising.apply(tried - np.uint64(1)) < limits, tried, counts)
    return counts


@dataclass(frozen=True)
class Runs:
    """How a dataset's rows lie in chunks, which is what the windowed order and loading ahead go by."""

    counts: Sequence[int]  # None is 0.
    numbers: NDArray[Any] | None = None  # Each row's chunk, unless the rows go chunk by chunk.

    @functools.cached_property
    def by_chunk(self) -> Indices | None:
        return None if self.numbers is None else np.argsort(self.numbers, kind="stable").view(np.uint64)

    @functools.cached_property
    def leaps(self) -> bool:
        """Whether reading the rows in their own order comes back to the same chunks again and again."""
        return self.numbers is not None and int(np.count_nonzero(np.diff(self.numbers))) > 16 * len(self.counts)

    def of(self, rows: Rows) -> Runs:
        """The runs of a view that has these rows."""
        ends = list(itertools.accumulate(self.counts))
        if self.numbers is None and isinstance(rows, Shares):
            return Runs([taken for _, _, taken in rows.chunks if taken])
        if self.numbers is None and isinstance(rows, range):
            rising = rows if rows.step > 0 else rows[::-1]
            below = [0, *(len(range(rising.start, min(end, rising.stop), rising.step)) for end in ends)]
            return Runs([b - a for a, b in itertools.pairwise(below) if b > a][:: 1 if rows.step > 0 else -1])
        if self.numbers is None and isinstance(rows, NumberPart | Marked):
            return Runs([count for count in np.diff(_counts_below(choice(rows), [0, *ends])).tolist() if count])
        table = listed(rows).view(np.int64)
        if self.numbers is None and (table[1:] >= table[:-1]).all():
            return Runs([count for count in np.diff(np.searchsorted(table, [0, *ends])).tolist() if count])
        numbers = np.searchsorted(ends, table, "right") if self.numbers is None else self.numbers[table]
        counts = np.bincount(numbers)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        if len(starts) == np.count_nonzero(counts):
            return Runs(np.diff(starts, append=len(numbers)).tolist())
        return Runs._listing(counts[counts > 0].tolist(), (np.cumsum(counts > 0) - 1)[numbers])

    @staticmethod
    def joined(parts: Sequence[Runs]) -> Runs:
        counts = [count for part in parts for count in part.counts]
        if all(part.numbers is None for part in parts):
            return Runs(counts)
        firsts = itertools.accumulate((len(part.counts) for part in parts), initial=0)
        numbers = [first + part._all_numbers() for first, part in zip(firsts, parts, strict=False)]
        return Runs._listing(counts, np.concatenate(numbers))

    @staticmethod
    def _listing(counts: list[int], numbers: NDArray[Any]) -> Runs:
        return Runs(counts, numbers.astype(np.min_scalar_type(-len(counts))))

    def _all_numbers(self) -> NDArray[np.int64]:
        own = np.repeat(np.arange(len(self.counts)), self.counts) if self.numbers is None else self.numbers
        return own.astype(np.int64)
