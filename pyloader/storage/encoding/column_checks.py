"""Checks whole columns against a schema, for `write_batch`. The result is that of writing their rows one by one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa
from pyloader._util.ragged import Ragged
from pyloader.errors import UsageError
from pyloader.schema.arrow import arrow_type, from_elements
from pyloader.schema.coerce import coerce
from pyloader.schema.dtypes import find_dtype
from pyloader.schema.from_arrow import adopt
from pyloader.schema.infer import join, settle, type_of
from pyloader.schema.layout import lay_out
from pyloader.schema.mismatch import TypeMismatch, key_mismatch
from pyloader.schema.projection import turned_for
from pyloader.schema.types import Array, FreeDict, Nothing, Struct, Type
from pyloader.storage.encoding.encoder import Encoder
from pyloader.storage.encoding.widen import RowMismatch, rebuild, widen

Column = tuple["pa.Array", Type]


def as_columns(batch: Any) -> tuple[dict[Any, Any], int]:
    """A batch as nested dicts of columns, and its number of rows."""
    lengths: dict[str, int] = {}
    if not isinstance(batch, Mapping | pa.Table | pa.RecordBatch):
        raise UsageError(f"write_batch takes a dict of columns or an Arrow table, not {type(batch).__name__}")
    columns = _gather(batch, "", lengths)
    if len(set(lengths.values())) > 1:
        raise UsageError(f"write_batch needs columns of one length, and these have {lengths}")
    return columns, next(iter(lengths.values()), 0)


def _gather(column: Any, path: str, lengths: dict[str, int]) -> Any:
    if isinstance(column, pa.Table | pa.RecordBatch):
        if len(set(column.schema.names)) < column.num_columns:
            raise UsageError(f"a table's columns need names of their own, and these are {column.schema.names}")
        lengths |= {join_path(path, name): column.num_rows for name in column.schema.names}
        return {field.name: _Arrow(array, field) for field, array in zip(column.schema, column.columns, strict=True)}
    if isinstance(column, Mapping):
        return {key: _gather(member, join_path(path, key), lengths) for key, member in column.items()}
    if isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise UsageError(f"the column {path!r} must have one entry a row, and is one {type(column).__name__}")
    lengths[path] = len(column)
    return _Arrow(column, None) if isinstance(column, pa.Array | pa.ChunkedArray) else column


class _Arrow:
    def __init__(self, array: pa.Array | pa.ChunkedArray, field: pa.Field | None) -> None:
        self.array, self.field = array, field

    def whole(self) -> pa.Array:
        if isinstance(self.array, pa.Array):
            return self.array
        if self.array.num_chunks == 1:
            return self.array.chunk(0)
        # 32-bit offsets may not reach over all chunks.
        large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(self.array.type)
        return (self.array.cast(large) if large else self.array).combine_chunks()


def encode_columns(column: Any, rows: int, kind: Type, *, inferring: bool) -> Column:
    """The rows as one array, and its type: `kind`, or when inferring a wider one. Raises `RowMismatch`."""
    if not isinstance(column, dict):
        found = _without_python(column)
        return fit(found, kind, inferring) if found else _row_by_row(_values(column), kind, inferring)
    if not isinstance(kind, Struct) and not (inferring and isinstance(kind, Nothing)):
        return fit(encode_columns(column, rows, Nothing(), inferring=True), kind, inferring)
    if not all(isinstance(key, str) for key in column):
        raise UsageError(f"a column's name must be text, and these are {list(column)}")
    fields = kind.fields if isinstance(kind, Struct) else dict.fromkeys(column, Nothing())
    if fields.keys() != column.keys():
        raise RowMismatch(0, key_mismatch(list(fields), list(column)))
    members = {}
    for key, field in fields.items():
        try:
            members[key] = encode_columns(column[key], rows, field, inferring=inferring)
        except RowMismatch as error:
            error.mismatch.enclose(key)
            raise
    kind = Struct({key: member[1] for key, member in members.items()})
    children = [member[0] for member in members.values()]
    return pa.Array.from_buffers(arrow_type(lay_out(kind)), rows, [None], children=children), kind


def _values(column: Any) -> Iterable[Any]:
    if not isinstance(column, _Arrow):
        return column  # type: ignore[no-any-return]
    values = column.array.to_pylist()
    if pa.types.is_map(column.array.type):
        return (None if pairs is None else FreeDict(pairs) for pairs in values)
    return values  # type: ignore[no-any-return]


def _without_python(column: Any) -> Column | None:
    if isinstance(column, _Arrow):
        array = column.whole()
        if not isinstance(array, pa.FixedShapeTensorArray) or array.null_count:
            return adopt(array, column.field)
        column = array.to_numpy_ndarray()
    values = column.values if isinstance(column, Ragged) else column
    if type(values) not in (np.ndarray, np.memmap, torch.Tensor) or not (dtype := find_dtype(values.dtype)):
        return None
    if 0 in values.shape or (isinstance(values, torch.Tensor) and values.layout is not torch.strided):
        return None
    row = Array(dtype.name, values.shape[1:], tensor=isinstance(values, torch.Tensor))
    array = from_elements(lay_out(row), len(values), coerce(Array(dtype.name), values))
    if isinstance(column, Ragged):
        offsets = pa.array(column.host_offsets.numpy(), pa.int64())
        return pa.LargeListArray.from_arrays(offsets, array), Array(dtype.name, (None, *values.shape[1:]), tensor=True)
    if row.shape or row.tensor:
        return array, row
    ends = (values.min(), values.max()) if dtype.kind in "iu" else (values[0],)
    return array, join(type_of(ends[0]), type_of(ends[-1]))


def _row_by_row(values: Iterable[Any], kind: Type, inferring: bool) -> Column:
    encoder = Encoder(kind, inferring=inferring)
    for row, value in enumerate(values):
        try:
            encoder.append(value)
        except TypeMismatch as mismatch:
            raise RowMismatch(row, mismatch) from None
    return encoder.take(), encoder.type


def fit(found: Column, kind: Type, inferring: bool) -> Column:
    array, own = found
    array = turned_for(kind, array, own)
    try:
        wider = join(kind, own)
    except TypeMismatch as mismatch:
        if inferring:
            raise RowMismatch(0, mismatch) from None
    else:
        if inferring:
            return widen(array, own, wider), wider
        if settle(wider) == kind:
            return widen(array, own, kind), kind
    return rebuild(array, own, lay_out(kind)), kind  # The values may still fit, as small int64s do in an int32 field.
