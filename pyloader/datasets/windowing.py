"""Windows: fields that hold a column's values in the rows around each row."""

from __future__ import annotations

import copy
import functools
import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyloader import _core
from pyloader._core import Grouping
from pyloader._util.arguments import integer, one_of
from pyloader._util.tree import lies_in, with_attributes
from pyloader.datasets.blocks import Blocks
from pyloader.datasets.chunk_cache import ChunkCache
from pyloader.datasets.concatenating import fixed_rows
from pyloader.datasets.grouping import Grouped, fields_in, grouped_source
from pyloader.datasets.impl import DatasetImpl, StoredImpl
from pyloader.datasets.native import impl_of
from pyloader.datasets.rows import Rule, Runs, listed
from pyloader.datasets.series import Series, find_series
from pyloader.datasets.views import FixedRows, ViewImpl
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.features import ClassNames
from pyloader.schema.projection import Indices, columns_of
from pyloader.schema.types import Array, List, Number, Schema, Struct, Tuple, Type, members

_MOST_OFFSETS, _FURTHEST = 1 << 24, 1 << 48
_PADDING = "_is_pad"

Wanted = dict[str, tuple[str, tuple[int, ...]]]  # For each field: its column, and its offsets.


def windows(
    dataset: Any,
    fields: Mapping[str, Any],
    *,
    by: Any = None,
    time: str | None = None,
    stride: int = 1,
    edges: str = "drop",
    max_gap: Any = None,
) -> Windows:
    """A dataset in which some fields hold a column's values in the rows around each row. It copies nothing.

    A window of numbers, arrays or images is one tensor, with the offsets as its second dimension. A window of text,
    times or nullable numbers is a list, unless `Lookup`, `Cast` or `FillNull` makes it a tensor. Over a `filter` or
    `select`, offsets count the rows that are left.

    A sample reads all its fields even if the loader's `columns` leaves some out, so leave large ones out in the
    dataset's `columns`.

    Args:
        dataset: One whose rows are the same in every epoch, or anything that `Dataset` opens.
        fields: Maps a column to its offsets from the row, as in `{"action": range(16)}`; or a new field's name to a
            column and offsets, as in `{"past": ("y", range(-96, 0))}`. Other fields are the row's own.
        by: The column whose value names a row's series; or several columns, or a label for each row. A series' rows
            must lie together, and no window crosses from one series to the next.
        time: A column of numbers, dates or times that rises within each series. No window crosses a gap in it.
        stride: How many rows lie from one window to the next in a series.
        edges: "drop" leaves out the rows whose windows do not fit. "repeat" fills them with the nearest row, and adds a
            bool field `NAME_is_pad` that is true for those entries.
        max_gap: The longest interval in `time` that is no gap, as a number or a timedelta. By default a gap is at least
            1.5 times the usual interval, which is the lower quartile of all intervals.
    """
    one_of("edges", edges, ("drop", "repeat"))
    stride, wanted, rows = integer("stride", stride, 1, _FURTHEST), _parsed(fields), fixed_rows(dataset, "windows")
    impl = WindowsImpl(impl_of(rows), wanted, edges == "repeat", stride)
    impl.series = find_series(impl_of(rows), by, None if time is None else str(time), max_gap)
    firsts, counts = impl.anchors()
    if not counts.any():
        longest = int(np.diff(impl.series.stretches).max(initial=0))
        raise UsageError(
            f"no window fits: each spans {impl.after - impl.before + 1} rows, and the longest series has {longest}"
            + f" between its gaps in {time!r}. Pass max_gap to cross some gaps" * bool(len(impl.series.gaps))
        )
    return Windows(rows, ViewImpl(impl, Rule("runs", (firsts, counts, stride), [stride, edges]), (), None))


def _parsed(fields: Mapping[str, Any]) -> Wanted:
    if not isinstance(fields, Mapping) or not fields:
        raise UsageError('windows takes a dict of fields, such as {"y": range(24), "past": ("y", range(-96, 0))}')
    wanted = {}
    for name, given in fields.items():
        is_pair = isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[1], Iterable)
        column, offsets = given if is_pair else (name, given)
        try:
            whole = tuple(map(operator.index, offsets)) if 0 < len(offsets) <= _MOST_OFFSETS else ()
        except TypeError:
            whole = ()
        if not whole or max(map(abs, whole)) > _FURTHEST:
            raise UsageError(
                f"the offsets of {name!r} must be a list or a range of 1 to {_MOST_OFFSETS} integers, which count "
                f"rows, and not {repr(offsets)[:100]}"
            )
        wanted[str(name)] = str(column), whole
    return wanted


class Windows(FixedRows):
    """What `windows` returns."""

    _dataset_impl: ViewImpl

    def __init__(self, dataset: FixedRows, impl: ViewImpl) -> None:
        super().__init__(impl)
        self.dataset = dataset

    @property
    def indices(self) -> Any:
        """For each window, the index in `dataset` of the row that its offsets count from."""
        return listed(self._dataset_impl.rows).astype(np.int64)

    def __repr__(self) -> str:
        return repr(self._dataset_impl.inputs[0])


class WindowsImpl(DatasetImpl):
    """Has a window at every row of its input. A view of it picks those that fit, at the stride."""

    series: Series

    def __init__(self, rows: DatasetImpl, wanted: Wanted, repeats: bool, stride: int) -> None:
        self.inputs, self.size = [rows], rows.size
        self._wanted, self._repeats, self._stride = wanted, repeats, stride
        self._offsets = list(dict.fromkeys(offsets for _, offsets in wanted.values()))
        self.before, self.after = min(0, *map(min, self._offsets)), max(0, *map(max, self._offsets))
        self._grouped: dict[str, Grouped] = {}
        stored = rows.schema.root
        kind: Type = Struct(members(stored) or {BARE_COLUMN: stored})
        own = columns_of(kind)
        for name, (column, offsets) in wanted.items():
            number, keys = self._offsets.index(offsets), own[name].keys if name in own else (name,)
            for field in fields_in(stored, column, "windows"):
                how = Grouping.stacked if _stacks(field.type) else Grouping.listed
                self._grouped[name + field.name.removeprefix(column)] = Grouped(how, field.name, number)
            kind = _with_field(kind, keys, _window_of(own[column].type, len(offsets)))
            if repeats and (name + _PADDING in own or name + _PADDING in wanted):
                raise UsageError(f'edges="repeat" adds the field {name + _PADDING!r}, and there is one already')
            if repeats:
                self._grouped[name + _PADDING] = Grouped(Grouping.padding, field.name, number)
                kind = _with_field(kind, (*keys[:-1], keys[-1] + _PADDING), Array("bool", (len(offsets),)))
        self.schema = Schema(kind)

    @functools.cached_property
    def _stretches(self) -> Indices:
        return self.series.stretches.astype(np.uint64)

    def anchors(self) -> tuple[Indices, Indices]:
        """For each stretch of rows with no gap: the first row that has a window, and the number of its windows."""
        starts, (before, after) = self.series.stretches, (0, 0) if self._repeats else (self.before, self.after)
        counts = np.maximum(0, -(-(np.diff(starts) - after + before) // self._stride))
        return (starts[:-1] - before).astype(np.uint64), counts.astype(np.uint64)

    def _definition(self) -> list[Any]:
        fields = [[name, column, list(offsets)] for name, (column, offsets) in sorted(self._wanted.items())]
        return ["windows", self.inputs[0].identity, fields, hashlib.sha256(self._stretches.data).hexdigest()]

    @property
    def overlap_from(self) -> str:
        return super().overlap_from or "windows" * (self._stride <= self.after - self.before)

    def overlap_groups(self, indices: Indices) -> Indices:
        return np.searchsorted(self._stretches, indices, "right").astype(np.uint64)

    def notes(self) -> list[tuple[str, str]]:
        (starts, gaps), counts = self.series, self.anchors()[1]
        windows_before = np.concatenate([[0], np.cumsum(counts)])[np.searchsorted(self.series.stretches, starts)]
        short = np.count_nonzero(np.diff(windows_before) == 0)
        text = f"{int(counts.sum())} windows; {short} of {len(starts) - 1} series are too short for any window"
        return [("(windows)", text + f"; {len(gaps)} gaps in time" * bool(len(gaps)))]

    @property
    def _spill(self) -> int:
        """How many other chunks the windows of one chunk's rows reach into."""
        rows = max(1, self.size // max(1, self.inputs[0].traits.chunks))
        return -(self.before // rows) - (-self.after // rows)

    @property
    def traits(self) -> StorageTraits:
        whole = self.inputs[0].traits
        share = sum(len(offsets) for _, offsets in self._wanted.values()) / max(1, len(self.inputs[0].known_columns))
        return replace(whole, row_bytes=whole.row_bytes * (1 + share), reach=whole.reach * (1 + self._spill))

    @property
    def runs(self) -> Runs:
        return self.inputs[0].runs

    @property
    def blocks(self) -> Blocks:
        """A lane reads whole chunks in their order, so that each is loaded once for all windows that reach it."""
        own = self.inputs[0].blocks
        return replace(own, block_bytes=own.block_bytes * (1 + self._spill), chained=True) if own.whole else own

    def _column_of(self, path: str) -> str:
        return self._grouped[path].column if path in self._grouped else path

    def stored_at(self, path: str) -> list[tuple[StoredImpl, str]]:
        return super().stored_at(self._column_of(path))

    def class_names(self, columns: Sequence[str] | None) -> ClassNames:
        paths = [path for path in self.known_columns if columns is None or lies_in(path, columns)]
        labels = [path for path in paths if not (path in self._grouped and self._grouped[path].how == Grouping.padding)]
        names = self.inputs[0].class_names(list(map(self._column_of, labels)))
        return {path: names[self._column_of(path)] for path in labels if self._column_of(path) in names}

    def narrowed(self, kind: Type) -> DatasetImpl:
        narrow, rows = copy.copy(self), self.inputs[0]
        narrow.schema = Schema({name: self.schema[name] for name in self.schema if name in (members(kind) or {})})
        narrow._grouped = {path: one for path, one in self._grouped.items() if path in narrow.known_columns}
        if isinstance(rows.schema.root, Struct):
            read = [rows.known_columns.get(self._column_of(path)) for path in narrow.known_columns]
            needed = {column.keys[0] for column in read if column}
            narrow.inputs = [rows.narrowed(Struct({name: rows.schema[name] for name in rows.schema if name in needed}))]
        return narrow

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        rows = self.inputs[0].source_in(caches), self.inputs[0].schema.root
        used = sorted({field.groups for field in self._grouped.values()})
        grouped = {name: field._replace(groups=used.index(field.groups)) for name, field in self._grouped.items()}
        groups = [_core.windows(self._stretches, self._offsets[number]) for number in used]
        return grouped_source(rows, rows, groups, grouped, self.schema.root)

    def __repr__(self) -> str:
        return f"windows({self.inputs[0]}, {list(self._wanted)})"


def _stacks(kind: Type) -> bool:
    return isinstance(kind, Number) or (isinstance(kind, Array) and kind.fixed)


def _window_of(kind: Type, length: int) -> Type:
    if (inside := members(kind)) is not None:
        inner = {key: _window_of(member, length) for key, member in inside.items()}
        return Struct(inner) if isinstance(kind, Struct) else Tuple(inner.values())
    if isinstance(kind, Array) and kind.fixed:
        return Array(kind.dtype, (length, *(kind.shape or ())), tensor=kind.tensor)
    if isinstance(kind, Number):
        return Array(kind.dtype, (length,))
    window: Type = with_attributes(List(kind), {"window": length})
    return window


def _with_field(kind: Type, keys: Sequence[str], field: Type) -> Type:
    inside = members(kind)
    if not isinstance(kind, Struct) or inside is None:
        raise UsageError(
            "windows cannot put a field into a tuple or an optional dict. Give the field a name of its own"
        )
    return Struct({**inside, keys[0]: _with_field(inside[keys[0]], keys[1:], field) if keys[1:] else field})
