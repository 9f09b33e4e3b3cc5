"""Packs a lane's documents. Each time there are enough, the engine's packer makes rows of them."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer, one_of
from pyloader._util.arrow import pa
from pyloader._util.forks import without_forks
from pyloader.datasets.dataset import open_columns
from pyloader.datasets.native import impl_of
from pyloader.datasets.pack_cut import PackImpl
from pyloader.datasets.pack_whole import WholePackImpl
from pyloader.datasets.streams.steps import Item, StepContext
from pyloader.errors import CorruptDataError, UsageError
from pyloader.schema.arrow import describe
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.reader import SampleReader

_ENOUGH_ROWS = 16  # Whole examples are fitted into so many rows at a time, or more.

GroupStart = tuple[int, int, int]  # A pass, a part and a record.
_Layout = tuple[Node, _core.CompiledSchema, _core.Packing, Node]  # Of the documents, twice; the packing; of a row.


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
    token: int = 0  # How many of its tokens are in earlier rows.


class Packer:
    """`documents` are those that are in no row yet. The first may be the rest of one."""

    def __init__(self, step: PackStep, layouts: dict[pa.DataType, _Layout]) -> None:
        """`layouts` is a cache, which lanes share."""
        self._step, self.documents = step, list[Document]()
        self._layouts = layouts

    def _size(self, document: Document) -> int:
        return len(document.values[0]) + (self._step.separator is not None)

    def add(self, items: list[Item], group: GroupStart, skip: int, context: StepContext) -> None:
        """Takes a group's samples, but for their first `skip` tokens."""
        for item in items:
            if values := self._values(item, context):
                self.documents.append(Document(values, item._replace(sample=None), group))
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
            values, item, group, token = self.documents[0]
            self.documents[0] = Document([own[tokens:] for own in values], item, group, token + tokens)

    def rows(self, *, ends_pass: bool, leaves_one: bool = False) -> list[Item]:
        """Those that the documents fill. Each has the place of its first document.

        With `leaves_one`, the examples of the emptiest row stay, so that they can be packed with other lanes'.
        """
        step, documents = self._step, self.documents.copy()
        sizes = np.array([self._size(one) for one in documents], np.uint64)
        fitted = sizes if step.split else np.minimum(sizes, np.uint64(step.length))
        total = int(fitted.sum())
        if total < (step.length if step.split else 1 if ends_pass else _ENOUGH_ROWS * step.length):
            return []
        with without_forks():
            columns = map(_as_lists, zip(*(one.values for one in documents), strict=True))
            table = pa.StructArray.from_arrays(list(columns), step.columns)
            if table.type not in self._layouts:
                self._layouts[table.type] = _layout(step, table)
            stored, compiled, packing, row = self._layouts[table.type]
            source = _core.memory_table(compiled, [(b"", describe(table, stored))], table)
        if step.split:
            starts = _starts(sizes)
            packed = _core.packer(source, packing, [total], starts)
            cuts = np.arange(total // step.length, dtype=np.uint64) * np.uint64(step.length)
            firsts = np.searchsorted(starts, cuts, "right") - 1
        else:
            rows_of = _core.best_fit(fitted, step.length).view(np.int64)
            order, starts = np.argsort(rows_of, kind="stable"), _starts(np.bincount(rows_of))
            packed, firsts = (
                _core.whole_packer(source, packing, order.view(np.uint64), starts, True),
                order[starts[:-1]],
            )
        rows = SampleReader(packed, row).read(range(len(firsts)))
        items = [documents[first].item._replace(sample=row) for first, row in zip(firsts.tolist(), rows, strict=True)]
        self._drop(len(rows) * step.length if step.split else int(sizes.sum()))
        if leaves_one and not step.split:
            del items[emptiest := int(np.argmin(np.bincount(rows_of, fitted.view(np.int64))))]
            self.documents = [documents[number] for number in np.flatnonzero(rows_of == emptiest)]
        return items


def _starts(sizes: NDArray[Any]) -> NDArray[np.uint64]:
    return np.cumsum([0, *sizes.tolist()], dtype=np.uint64)


def _layout(step: PackStep, table: pa.StructArray) -> _Layout:
    """A stored pack of one document with these types checks the arguments, and says how rows are filled."""
    columns = [pa.array(np.zeros(step.length, np.uint8)).cast(field.type.value_type) for field in table.type]
    columns = [pa.LargeListArray.from_arrays([0, step.length], values) for values in columns]
    stored = impl_of(open_columns(pa.table(columns, step.columns), None))
    arguments = stored, step.columns, step.length, step.separator
    packed = PackImpl(*arguments) if step.split else WholePackImpl(*arguments, step.pad, "truncate")
    node = lay_out(stored.schema.root)
    return node, _core.CompiledSchema(node), packed.packing(), lay_out(packed.schema.root)


def _as_array(values: Any) -> NDArray[Any]:
    """One of no dimensions, unless they are numbers."""
    with contextlib.suppress(struct.error):
        if type(values) is list and values and type(values[0]) is int:  # This is several times as fast.
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    with contextlib.suppress(TypeError, ValueError):
        return np.array(values) if isinstance(values, list | tuple) else np.asarray(values).copy()
    return np.empty(())


def _as_lists(documents: Sequence[NDArray[Any]]) -> pa.Array:
    """Integers become int64, so that all rows have one type."""
    filled = [own.astype(np.int64, copy=False) if own.dtype.kind in "iu" else own for own in documents if len(own)]
    values = np.concatenate(filled or [np.empty(0, np.int64)])
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, documents)]), values)
