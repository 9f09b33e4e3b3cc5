"""Which rows a view has, and in which chunks they lie."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import UsageError
from pyloader.schema.projection import Indices

_RULES: dict[str, Callable[..., _core.Choice]] = {
    "shares": _core.choose_shares,  # A stretch of each chunk, once its rows are shuffled.
    "part": _core.choose_part,  # A part by number, of a whole dataset.
    "runs": _core.choose_runs,  # Evenly spaced rows of each series.
    "marked": _core.choose_marked,  # A bit for each row of the dataset.
}


@dataclass(frozen=True, eq=False)
class Rule:
    """Rows that the engine computes, such as a part of a split. They go chunk by chunk, and need no table."""

    name: str  # A key of `_RULES`.
    arguments: tuple[Any, ...]
    definition: list[Any]  # What a view's identity has of them, as JSON.

    def __len__(self) -> int:
        return choice(self).size


Rows = range | Rule | Indices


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
    if isinstance(rows, Rule):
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
    return _RULES[rows.name](*rows.arguments) if isinstance(rows, Rule) else _core.choose_listed(rows)


def listed(rows: Rows) -> Indices:
    return rows if isinstance(rows, np.ndarray) else choice(rows).apply(np.arange(len(rows), dtype=np.uint64))


def composed(outer: Rows, inner: Rows) -> Rows | None:
    """The rows that `inner` picks from `outer`. None if that would take a table where there is none."""
    if isinstance(inner, range) and isinstance(outer, range):
        first, step = outer.start + outer.step * inner.start, outer.step * inner.step
        return range(first, first + step * len(inner), step)
    if isinstance(inner, np.ndarray) or (isinstance(inner, range) and isinstance(outer, np.ndarray)):
        return choice(outer).apply(listed(simplest(inner)))
    return None


def described(rows: Rows) -> Any:
    """The rows as JSON, for a view's identity."""
    if isinstance(rows, range):
        return ["range", rows.start, rows.step, len(rows)]
    return [rows.name, *rows.definition] if isinstance(rows, Rule) else hashlib.sha256(rows.data).hexdigest()


def is_ascending(rows: Rows) -> bool:
    if isinstance(rows, Rule):
        return rows.name != "shares"
    return rows.step > 0 if isinstance(rows, range) else bool((rows[1:] >= rows[:-1]).all())


def counts_below(chosen: _core.Choice, ends: Sequence[int]) -> Indices:
    """For each end of a chunk, how many of the chosen rows lie below it. They must go chunk by chunk."""
    limits, counts = np.array(ends, np.uint64), np.zeros(len(ends), np.uint64)
    for power in reversed(range(chosen.size.bit_length())):
        tried = np.minimum(counts + np.uint64(2**power), np.uint64(chosen.size))
        counts = np.where(chosen.apply(tried - np.uint64(1)) < limits, tried, counts)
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
        if self.numbers is None and isinstance(rows, range) and rows.step < 0:
            return Runs(self.of(rows[::-1]).counts[::-1])
        if self.numbers is None and (not isinstance(rows, np.ndarray) or (rows[1:] >= rows[:-1]).all()):
            return Runs([count for count in np.diff(counts_below(choice(rows), [0, *ends])).tolist() if count])
        table = listed(rows).view(np.int64)
        numbers = np.searchsorted(ends, table, "right") if self.numbers is None else self.numbers[table]
        counts = np.bincount(numbers)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        if len(starts) == np.count_nonzero(counts):
            return Runs(np.diff(starts, append=len(numbers)).tolist())
        return _numbered(counts[counts > 0].tolist(), (np.cumsum(counts > 0) - 1)[numbers])

    @staticmethod
    def joined(parts: Sequence[Runs]) -> Runs:
        counts = [count for part in parts for count in part.counts]
        if all(part.numbers is None for part in parts):
            return Runs(counts)
        first, numbers = 0, []
        for part in parts:
            own = np.repeat(np.arange(len(part.counts)), part.counts) if part.numbers is None else part.numbers
            numbers.append(first + own.astype(np.int64))
            first += len(part.counts)
        return _numbered(counts, np.concatenate(numbers))


def _numbered(counts: list[int], numbers: NDArray[Any]) -> Runs:
    return Runs(counts, numbers.astype(np.min_scalar_type(-len(counts))))
