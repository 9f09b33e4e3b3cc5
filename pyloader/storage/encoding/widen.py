"""Converts stored samples to a wider type."""

from __future__ import annotations

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.schema.arrow import arrow_type, from_buffers
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.projection import as_source
from pyloader.schema.reader import SampleReader
from pyloader.schema.types import Type, members

_ROWS_AT_ONCE = 256


class RowMismatch(Exception):
    def __init__(self, row: int, mismatch: TypeMismatch) -> None:
        self.row, self.mismatch = row, mismatch


def widen(samples: pa.Array, old: Type, new: Type) -> pa.Array:
    """The samples as `new`, which must hold every value of `old`. Columns whose layout stays are not touched."""
    node = lay_out(new)
    target = arrow_type(node)
    if samples.type == target:
        return samples
    old_fields, new_fields = members(old), members(new)
    if old_fields is None or new_fields is None:
        return rebuild(samples, old, node)
    columns = [widen(samples.field(name), old_fields[name], kind) for name, kind in new_fields.items()]
    return pa.Array.from_buffers(target, len(samples), [None], children=columns)


def rebuild(samples: pa.Array, old: Type, new: Node) -> pa.Array:
    """Reads each value and writes it again. Raises `RowMismatch` for one that does not fit."""
    reader, builder = SampleReader(as_source(samples, old), lay_out(old)), _core.Builder(_core.CompiledSchema(new))
    try:
        for start in range(0, len(samples), _ROWS_AT_ONCE):
            for value in reader.read(range(start, min(start + _ROWS_AT_ONCE, len(samples)))):
                builder.append(value)
    except TypeMismatch as mismatch:
        raise RowMismatch(builder.rows, mismatch) from None
    return from_buffers(new, iter(builder.finish()))
