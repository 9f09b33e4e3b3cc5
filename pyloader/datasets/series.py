"""Finds where a table's series begin, and where their times have gaps. It takes memory by the series."""

from __future__ import annotations

import datetime
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyloader._util.arrow import pa
from pyloader.datasets import columns
from pyloader.datasets.impl import DatasetImpl
from pyloader.errors import UsageError
from pyloader.schema import datetimes
from pyloader.schema.projection import find_column
from pyloader.schema.types import Number, Text, required

Rows = NDArray[np.int64]

_GAP = 1.5  # Usual steps. Months differ by less than that, and so do the times of a camera's frames.
_FEWEST_EVEN_STEPS = 8  # A series with so many gaps and no other step has a rate of its own.
_PIECE_ROWS = 1 << 20


class Series(NamedTuple):
    starts: Rows  # The first row of each, and then the number of rows.
    gaps: Rows  # The rows that follow a gap in time.

    @property
    def stretches(self) -> Rows:
        """As `starts`, for the runs of rows that have no gap."""
        return np.union1d(self.starts, self.gaps)


def find_series(dataset: DatasetImpl, by: Any, time: str | None, max_gap: Any) -> Series:
    if time is None and max_gap is not None:
        raise UsageError("max_gap cannot apply without time")
    names = columns.named_columns(dataset, by)
    if by is None:
        starts = np.array([0, dataset.size])
    elif names:
        starts = columns.remembered(dataset, ["series", names], lambda: _starts(dataset, by))
    else:
        starts = _starts(dataset, by)
    # A split of single rows thins the times, and so hides the gaps that it makes.
    is_thinned = any(split in ("exact", "keyed") for one in dataset.lineage() for split in one.splits)
    if time is None or (is_thinned and max_gap is None):
        _refuse_split_rows(dataset, starts)
    if time is None:
        return Series(starts, starts[:0])
    what = ["gaps", names or starts.tolist(), time, repr(max_gap)]
    return Series(starts, columns.remembered(dataset, what, lambda: _gaps(dataset, starts, time, max_gap)))


def _starts(dataset: DatasetImpl, by: Any) -> Rows:
    starts, keys, last = [np.empty(0, np.int64)], [np.empty(0, np.uint64)], np.empty(0, np.uint64)
    first = found = checked = 0
    for piece in columns.hashed_pieces(dataset, by, "by"):
        changes = np.flatnonzero(np.concatenate([piece[:1] != last if first else [True], piece[1:] != piece[:-1]]))
        starts.append(first + changes)
        keys.append(piece[changes])
        first, last, found = first + len(piece), piece[-1:], found + len(changes)
        if found > 2 * checked or first == dataset.size:  # A table that is sorted by time is refused early.
            _refuse_repeats(by, np.concatenate(starts), np.concatenate(keys))
            checked = found
    return np.concatenate([*starts, [dataset.size]])


def _refuse_repeats(by: Any, starts: Rows, keys: NDArray[np.uint64]) -> None:
    order = np.argsort(keys, kind="stable")
    if len(again := order[1:][keys[order[1:]] == keys[order[:-1]]]):
        first = np.flatnonzero(keys == keys[again.min()])[0]
        labels = f"dataset.column({by!r})" if isinstance(by, str) else "labels"
        raise UsageError(
            f"row {starts[again.min()]} belongs to the series that began at row {starts[first]}, and other rows lie "
            f"between. windows needs each series' rows together: sort the table, or pass "
            f'dataset.select(np.argsort({labels}, kind="stable"))'
        )


def _refuse_split_rows(dataset: DatasetImpl, starts: Rows) -> None:
    """A split by row has taken rows out of each series."""
    if not any(one.splits for one in dataset.lineage()):
        return
    for first in range(0, dataset.size, _PIECE_ROWS):
        rows = np.arange(first, min(dataset.size, first + _PIECE_ROWS + 2))
        stored = np.empty_like(rows)
        for _, own, places in dataset.origins(rows.view(np.uint64)):
            stored[places] = own
        series = np.searchsorted(starts, rows, "right")
        for row in rows[2:][(np.diff(stored, 2) != 0) & (series[2:] == series[:-2])][:1]:
            raise UsageError(
                f"a split has left out or moved rows of the series of row {row}, so its windows would skip them. Split "
                "whole series, with split(fractions, by=column), and give windows the same by; or part the rows by "
                "time, with filter"
            )


def _ticks(dataset: DatasetImpl, time: str) -> tuple[Callable[[pa.Array], NDArray[Any]], str | None]:
    """A function that makes numbers or numpy's times of a piece of the column, and the unit of such times."""
    kind = required(find_column(dataset.schema.root, time, "time").type)
    if isinstance(kind, Number) and np.dtype(kind.dtype).kind in "iuf":
        return lambda values: values.to_numpy(zero_copy_only=False), None
    if isinstance(kind, Text):
        return _parsed, "us"
    if not list(kind.children()) and (dtype := columns.time_type(dataset, time)):
        return lambda values: datetimes.to_numpy(values, kind, dtype, time), datetimes.unit_of(dtype)
    raise UsageError(f"time needs a column of numbers, dates or times, and {time!r} is {kind}")


def _parsed(texts: pa.Array) -> NDArray[Any]:
    first = texts.drop_null()[:1].to_pylist()
    zone = "UTC" if first and re.search(r":.*[Z+-]", first[0]) else None
    try:
        return np.asarray(texts.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid as error:
        raise UsageError(
            f"time takes text only in the form 2024-01-31 12:00:00, with a zone in all rows or in none: {error}"
        ) from None


def _steps(dataset: DatasetImpl, starts: Rows, time: str) -> Iterator[tuple[Rows, NDArray[np.float64]]]:
    """The rows that do not begin a series, and how much later each is than the row before it."""
    first, last = 0, None
    for piece in columns.pieces(dataset, time, "time", _ticks(dataset, time)[0]):
        for row in first + np.flatnonzero(~np.isfinite(piece))[:1]:
            raise UsageError(f"row {row} has no time in {time!r}. Leave such rows out with filter")
        times = piece.astype(np.float64 if piece.dtype.kind == "f" else np.int64)
        steps = np.diff(times, prepend=times[:1] if last is None else last).astype(np.float64)
        goes_on = np.ones(len(times), bool)
        goes_on[starts[slice(*np.searchsorted(starts, [first, first + len(times)]))] - first] = False
        rows, steps = first + np.flatnonzero(goes_on), steps[goes_on]
        for row in rows[steps <= 0][:1]:
            raise UsageError(
                f"row {row} is not later in {time!r} than the row before it. windows needs each series in the order of "
                "time, with each time once: sort the table, or if another series begins there, name its column in by"
            )
        yield rows, steps
        first, last = first + len(times), times[-1:]


def _usual_step(dataset: DatasetImpl, starts: Rows, time: str) -> float:
    """The lower quartile of the steps, to within 1%: they are counted by the first 16 bits of their float32."""
    counts = np.zeros(1 << 15, np.int64)
    for _, steps in _steps(dataset, starts, time):
        counts += np.bincount(steps.astype(np.float32).view(np.uint32) >> 16, minlength=len(counts))
    quartile = np.searchsorted(np.cumsum(counts), -(-counts.sum() // 4))
    return float(np.uint32(quartile << 16).view(np.float32))


def _gaps(dataset: DatasetImpl, starts: Rows, time: str, max_gap: Any) -> Rows:
    unit = _ticks(dataset, time)[1]
    if max_gap is None:
        shortest = _GAP * _usual_step(dataset, starts, time)
    elif unit and isinstance(max_gap, datetime.timedelta | np.timedelta64):
        shortest = np.nextafter(np.timedelta64(max_gap) / np.timedelta64(1, unit), np.inf)  # type: ignore[call-overload]
    elif not unit and isinstance(max_gap, numbers.Real) and not isinstance(max_gap, np.timedelta64):
        shortest = np.nextafter(float(max_gap), np.inf)
    else:
        raise UsageError(f"max_gap must be {'a timedelta' if unit else 'a number'} for {time!r}, not {max_gap!r}")
    found, faster = [starts[:0]], np.zeros(len(starts) - 1, np.int64)
    for rows, lengths in _steps(dataset, starts, time):
        found.append(rows[lengths >= shortest])
        np.add.at(faster, np.searchsorted(starts, rows[lengths * _GAP**2 <= shortest], "right") - 1, 1)
    gaps = np.concatenate(found)
    counts, steps = np.diff(np.searchsorted(gaps, starts)), np.diff(starts) - 1
    for is_unlike, how in [
        (
            (counts == steps) & (steps >= _FEWEST_EVEN_STEPS),
            "longer steps in {!r} than the others, so each would be a gap",
        ),
        ((2 * faster > steps) & (faster > 1), "shorter steps in {!r} than the others, so its gaps would be missed"),
    ]:
        for row in starts[:-1][is_unlike & (max_gap is None)][:1]:
            raise UsageError(
                f"the series that begins at row {row} has {how.format(time)}. Pass max_gap, the longest step that a "
                "window may cross; or call windows on the series of each rate"
            )
    return gaps
