"""Columns as Arrow arrays: from the builder's buffers to Arrow, and from Arrow to a table of buffers for the engine."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.serialization import to_json
from pyloader.schema.types import Bytes, Number, Text, Type, members

BARE_COLUMN = "value"
TYPE_TAG = b"pyloader:type"

_PLAIN, _LINKS, _CODED, _TIMESTAMP, _UTC_TIMESTAMP, _DATE, _TIME, _DURATION = range(8)  # As Column::Spelling.

Buffers = tuple[int, NDArray[np.uint8], NDArray[np.uint8], NDArray[np.uint8]]


@functools.cache
def element_type(dtype: DType) -> pa.DataType:
    return pa.binary(dtype.size) if dtype.kind in "cx" else pa.from_numpy_dtype(dtype.carrier)


def scalar_type(kind: pa.DataType) -> Number | Text | Bytes | None:
    """Our type for another program's numbers, text or bytes. None for anything else."""
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        name = next(dtype.name for dtype in DTYPES.values() if element_type(dtype) == kind)
        return Number(name, python=name in ("bool", "int64", "float64"))
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return Text()
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return Bytes()
    return None


def own_time_type(kind: pa.DataType) -> str | None:
    """numpy's name for the ticks of another program's dates, times or durations. None for anything else."""
    if pa.types.is_date(kind):
        return "datetime64[D]" if pa.types.is_date32(kind) else "datetime64[ms]"
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind) or pa.types.is_duration(kind):
        return f"{'datetime64' if pa.types.is_timestamp(kind) else 'timedelta64'}[{kind.unit}]"
    return None


def arrow_type(node: Node) -> pa.DataType:
    if node.dtype:
        return pa.list_(element_type(node.dtype), math.prod(node.shape)) if node.shape else element_type(node.dtype)
    if node.kind in ("list", "map", "rows"):
        return pa.large_list(arrow_type(node.children[0]))
    if node.kind in ("struct", "tuple", "shaped"):
        return pa.struct(zip(node.keys, map(arrow_type, node.children), strict=True))
    return {"text": pa.large_string(), "bytes": pa.large_binary(), "null": pa.null()}[node.kind]


def to_batch(samples: pa.Array, kind: Type) -> pa.RecordBatch:
    """A record batch with a column for each field of the samples, tagged with its type."""
    fields = members(kind)
    if fields == {}:
        return pa.RecordBatch.from_struct_array(samples)
    arrays = [samples] if fields is None else [samples.field(number) for number in range(len(fields))]
    schema = pa.schema(
        pa.field(name, array.type, metadata={TYPE_TAG: json.dumps(to_json(field))})
        for (name, field), array in zip((fields or {BARE_COLUMN: kind}).items(), arrays, strict=True)
    )
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def from_batch(batch: pa.RecordBatch, kind: Type) -> pa.Array:
    expected = arrow_type(lay_out(kind))
    bare = members(kind) is None
    if batch.schema.types != ([expected] if bare else [field.type for field in expected]):
        raise ValueError("its columns do not match the schema")
    return batch.column(0) if bare else pa.Array.from_buffers(expected, batch.num_rows, [None], children=batch.columns)


def from_buffers(node: Node, columns: Iterator[Buffers]) -> pa.Array:
    """An Arrow array around the buffers that a native builder has finished. Only bitmaps are copied."""
    rows, flags, offsets, values = next(columns)
    validity = None if flags.all() else _bitmap(flags)
    if node.kind == "null":
        return pa.nulls(rows)
    if node.dtype:
        return from_elements(node, rows, values, validity)
    buffers = [validity]
    if offsets.size:
        buffers += [pa.py_buffer(offsets)] if node.children else [pa.py_buffer(offsets), pa.py_buffer(values)]
    children = [from_buffers(child, columns) for child in node.children]
    return pa.Array.from_buffers(arrow_type(node), rows, buffers, children=children)


def from_elements(node: Node, rows: int, elements: NDArray[Any], validity: pa.Buffer | None = None) -> pa.Array:
    """Wraps the contiguous elements of a node of numbers or fixed arrays."""
    assert node.dtype
    data = _bitmap(elements) if node.dtype.kind == "b" else pa.py_buffer(elements.reshape(-1).view(np.uint8))
    if not node.shape:
        return pa.Array.from_buffers(element_type(node.dtype), rows, [validity, data])
    flat = pa.Array.from_buffers(element_type(node.dtype), rows * math.prod(node.shape), [None, data])
    return pa.Array.from_buffers(arrow_type(node), rows, [validity], children=[flat])


def _bitmap(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


@functools.cache
def _narrow_types() -> set[int]:
    """The ids of Arrow's types that have 32-bit offsets."""
    return {kind.id for kind in (pa.string(), pa.binary(), pa.list_(pa.int8()), pa.map_(pa.int8(), pa.int8()))}


def _spelling_of_ticks(kind: pa.DataType) -> int:
    if pa.types.is_timestamp(kind):
        return _UTC_TIMESTAMP if kind.tz else _TIMESTAMP
    return _DATE if pa.types.is_date(kind) else _TIME if pa.types.is_time(kind) else _DURATION


def describe(array: pa.Array, node: Node, base: int = 0, *, links: bool = False) -> list[list[int]]:
    """Tells the engine where an array's buffers are: for each node, the members of a `Column` of csrc/chunk/chunk.h.

    Addresses count from `base`. With `links`, media may be links to files.
    """

    def extent(buffer: pa.Buffer | None, skip: int = 0) -> list[int]:
        return [buffer.address - base + skip, buffer.size - skip] if buffer and buffer.size > skip else [0, 0]

    own = array.buffers()
    validity = extent(own[0]) if array.null_count else [0, 0]
    offsets, values, value_shift = [0, 0], [0, 0], 0
    width = 4 if array.type.id in _narrow_types() else 8
    spelling, codes = _LINKS if links and node.is_media else _PLAIN, [0, 0, 0, 0]
    children: list[pa.Array] = []
    ticks = own_time_type(array.type)
    if ticks or pa.types.is_dictionary(array.type):
        size = array.type.bit_width // 8
        nanoseconds = int(np.ones((), ticks).astype(ticks.partition("[")[0] + "[ns]").view("i8")) if ticks else 0
        codes = [*extent(own[1], array.offset * size), size, nanoseconds]
        spelling = _spelling_of_ticks(array.type) if ticks else _CODED
        if not ticks:
            entries = describe(array.dictionary, node, base)[0]
            width, values = entries[9], entries[5:7]
            offsets = [entries[3], min(entries[4], (len(array.dictionary) + 1) * width)]
    elif node.dtype:
        flat = array.values if node.shape else array
        first = flat.offset + (array.offset * math.prod(node.shape) if node.shape else 0)
        packed = node.dtype.kind == "b"
        values, value_shift = extent(flat.buffers()[1], 0 if packed else first * node.dtype.size), first * packed
    elif node.kind in ("struct", "tuple", "shaped"):
        children = [array.field(number) for number in range(len(node.children))]
    elif node.kind != "null":
        offsets = extent(own[1], array.offset * width)
        children, values = ([array.values], values) if node.children else ([], extent(own[2]))
    columns = [[len(array), *validity, *offsets, *values, array.offset, value_shift, width, spelling, *codes]]
    for child, child_node in zip(children, node.children, strict=True):
        columns += describe(child, child_node, base, links=links)
    return columns


def element_counts(array: pa.Array, node: Node, path: str = "") -> dict[str, int]:
    """How many items each list column holds in all, for those that lie in no other list."""
    if node.kind in ("list", "rows"):
        return {path: array.offsets[-1].as_py() - array.offsets[0].as_py()}
    counts: dict[str, int] = {}
    if node.kind in ("struct", "tuple"):
        for number, (key, child) in enumerate(zip(node.keys, node.children, strict=True)):
            counts |= element_counts(array.field(number), child, join_path(path, key))
    return counts
