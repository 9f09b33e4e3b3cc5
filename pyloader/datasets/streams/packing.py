"""Packs a lane's documents. Each time there are enough, they become a table for the engine's packer."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyloader._util.arguments import integer, one_of
from pyloader._util.arrow import pa
from pyloader._util.forks import without_forks
from pyloader.datasets.dataset import open_columns
from pyloader.datasets.native import impl_of
from pyloader.datasets.pack_base import PackedImpl
from pyloader.datasets.pack_cut import PackImpl
from pyloader.datasets.pack_whole import WholePackImpl
from pyloader.datasets.streams.steps import Item, StepContext
from pyloader.errors import CorruptDataError, UsageError

_ENOUGH_ROWS = 16  # Whole examples are fitted into so many rows at a time, or more.

GroupStart = tuple[int, int, int]  # A pass, a part and a record.


@dataclass(frozen=True)
class PackStep:
    """The arguments of `pack`."""

    columns: Sequence[str]
    length: int
    separator: Any
    split: bool
    pad: Any
    too_long: str
    where = "native"

    def __post_init__(self) -> None:
        integer("length", self.length, 1, 2**31 - 1)
        one_of("too_long", self.too_long, ("raise", "truncate", "drop"))

    def definition(self) -> Any:
        given = self.separator, self.pad
        constants = [{str(k): float(v) for k, v in one.items()} if hasattr(one, "items") else one for one in given]
        numbers = [one if one is None or isinstance(one, dict) else float(one) for one in constants]
        return ["pack", list(self.columns), int(self.length), self.split, self.too_long == "drop", *numbers]

    def __repr__(self) -> str:
        return f"pack({', '.join(map(repr, self.columns))}, {self.length}{', split=False' * (not self.split)})"


class Document(NamedTuple):
    values: list[NDArray[Any]]  # For each column.
    item: Item  # Without its sample.
    group: GroupStart
    before: int  # The tokens of its group that come before it, with their separators.


class Packer:
    """`documents` are those that are in no row yet. The first may be the rest of one."""

    def __init__(self, step: PackStep) -> None:
        self._step, self.documents = step, list[Document]()

    def _size(self, document: Document) -> int:
        return len(document.values[0]) + (self._step.separator is not None)

    def add(self, items: list[Item], group: GroupStart, skip: int, context: StepContext) -> None:
        """Takes a group's samples, but for their first `skip` tokens."""
        before = 0
        for item in items:
            if values := self._values(item, context):
                self.documents.append(Document(values, item._replace(sample=None), group, before))
                before += self._size(self.documents[-1])
        self._drop(skip)

    def _values(self, item: Item, context: StepContext) -> list[NDArray[Any]] | None:
        step, values = self._step, list[NDArray[Any]]()
        for name in step.columns:
            if (given := context.field(item, name)) is None:
                return None
            own = _as_array(given)
            if own.ndim != 1 or (len(own) and own.dtype.kind not in ("iubf" if values else "iu")):
                fault = f"pack needs a list of integers in {name!r}, not {repr(given)[:50]}. Text needs tokenize first"
            elif values and len(own) != len(values[0]):
                fault = f"it has {len(values[0])} entries in {step.columns[0]!r}, and {len(own)} in {name!r}"
            else:
                values.append(own)
                continue
            context.bad(item.record, CorruptDataError(f"{item.place}: {fault}"))
            return None
        size = len(values[0]) + (step.separator is not None)
        is_too_long = size > step.length and not step.split
        if is_too_long and step.too_long == "raise":
            raise UsageError(
                f"{item.place} has {size} tokens in {step.columns[0]!r}, and a row has room for {step.length}. "
                'Raise length, or pass too_long="truncate" or "drop"'
            )
        return values if size and not (is_too_long and step.too_long == "drop") else None

    def _drop(self, tokens: int) -> None:
        whole = 0
        while whole < len(self.documents) and self._size(self.documents[whole]) <= tokens:
            tokens, whole = tokens - self._size(self.documents[whole]), whole + 1
        del self.documents[:whole]
        if tokens and self.documents:
            values, item, group, before = self.documents[0]
            self.documents[0] = Document([own[tokens:] for own in values], item, group, before + tokens)

    def rows(self, *, ends_pass: bool) -> list[Item]:
        """Those that the documents fill. Each has the place of its first document."""
        step, documents = self._step, self.documents
        ends = np.cumsum([0, *(self._size(one) for one in documents)])
        least = step.length if step.split else 1 if ends_pass else _ENOUGH_ROWS * step.length
        if (ends[-1] if step.split else np.minimum(np.diff(ends), step.length).sum()) < least:
            return []
        packed: PackedImpl
        with without_forks():
            columns = zip(*(one.values for one in documents), strict=True)
            table = pa.table(dict(zip(step.columns, map(_as_lists, columns), strict=True)))
            stored = impl_of(open_columns(table, None))
            if step.split:
                packed = PackImpl(stored, step.columns, step.length, step.separator)
                firsts = np.searchsorted(ends, np.arange(packed.size) * step.length, "right") - 1
            else:
                packed = WholePackImpl(stored, step.columns, step.length, step.separator, step.pad, "truncate")
                firsts = packed.documents[packed.starts[:-1]].astype(np.int64)
            rows = packed.read(range(packed.size))
        items = [documents[first].item._replace(sample=row) for first, row in zip(firsts.tolist(), rows, strict=True)]
        self._drop(len(rows) * step.length if step.split else int(ends[-1]))
        return items


def _as_array(values: Any) -> NDArray[Any]:
    """One of no dimensions, unless they are numbers."""
    with contextlib.suppress(TypeError, OverflowError):
        if type(values) is list and values and type(values[0]) is int:  # This is twice as fast.
            return np.frombuffer(array.array("q", values), np.int64)
    with contextlib.suppress(TypeError, ValueError):
        return np.array(values) if isinstance(values, list | tuple) else np.asarray(values).copy()
    return np.empty(())


def _as_lists(documents: Sequence[NDArray[Any]]) -> pa.Array:
    """Integers become int64, so that all rows have one type."""
    filled = [own.astype(np.int64, copy=False) if own.dtype.kind in "iu" else own for own in documents if len(own)]
    values = np.concatenate(filled or [np.empty(0, np.int64)])
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, documents)]), values)
