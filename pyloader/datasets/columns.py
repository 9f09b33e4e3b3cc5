"""One field of all a dataset's rows, as an array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader.datasets.hashing import hashes
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.retyping import with_keys
from pyloader.datasets.rows import as_array
from pyloader.datasets.scanning import goes_by_chunk, scan
from pyloader.errors import CorruptDataError, UsageError
from pyloader.formats.provider import KEY
from pyloader.schema import datetimes
from pyloader.schema.arrow import arrow_type
from pyloader.schema.codecs import codec_named
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.layout import lay_out
from pyloader.schema.projection import SHAPES_ALONE, Column, Indices, as_source, find_column, narrowed
from pyloader.schema.reader import SampleReader
from pyloader.schema.types import Array, Bytes, Dict, Encoded, List, Nothing, Number, Optional, Text, required
from pyloader.storage.derived import derived

Labels = NDArray[np.unsignedinteger[Any]]

_PIECE_ROWS = 1 << 16


def _find(dataset: DatasetImpl, path: object, user: str) -> tuple[DatasetImpl, Column]:
    """The column, and the dataset to read it from, which has `__key__` if that is the one."""
    dataset = with_keys(dataset) if isinstance(path, str) and path == KEY else dataset
    return dataset, find_column(dataset.schema.root, path, user)


def _fill(
    result: NDArray[Any], dataset: DatasetImpl, field: Column, convert: Callable[[pa.Array], Any]
) -> NDArray[Any]:
    for indices, samples in scan(dataset, narrowed(dataset.schema.root, [field])):
        result[indices.view(np.int64)] = convert(field.of(samples))
    return result


def column(dataset: DatasetImpl, path: str | int) -> NDArray[Any]:
    dataset, field = _find(dataset, path, "column")
    kind, size = required(field.type), dataset.size
    dataset.class_names([str(path)])
    if isinstance(kind, Encoded) and (unit := time_type(dataset, str(path))):
        return _fill(np.empty(size, unit), dataset, field, lambda one: datetimes.to_numpy(one, kind, unit, str(path)))
    if (isinstance(kind, Number) or (isinstance(kind, Array) and kind.fixed)) and DTYPES[kind.dtype].kind != "x":
        return _numbers(dataset, field, DTYPES[kind.dtype].carrier, lay_out(kind).shape)

    def objects(values: pa.Array) -> NDArray[Any]:
        reader = SampleReader(as_source(values, field.type), lay_out(field.type, "samples"))
        return np.fromiter(reader.read(range(len(values))), object, len(values))

    return _fill(np.empty(size, object), dataset, field, objects)


def _numbers(dataset: DatasetImpl, field: Column, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    optional = isinstance(field.type, Optional)

    def numbers(values: pa.Array) -> Any:
        data = (values.values if shape else values).buffers()[1] or b""
        flat = np.frombuffer(data, np.uint8)
        flat = np.unpackbits(flat, bitorder="little") if dtype.kind == "b" else flat
        found = flat.view(dtype)[: len(values) * int(np.prod(shape))].reshape(len(values), *shape)
        if not values.null_count:
            return found
        found = np.ma.array(found, copy=True)
        found[values.is_null().to_numpy(zero_copy_only=False)] = np.ma.masked
        return found

    result = np.zeros((dataset.size, *shape), dtype)
    result = _fill(np.ma.array(result, mask=False) if optional else result, dataset, field, numbers)
    if optional and dtype.kind == "f":  # So that they stay visible to code that drops the mask.
        np.ma.getdata(result)[np.ma.getmaskarray(result)] = np.nan
    return result


def unique(dataset: DatasetImpl, path: str | int) -> list[Any]:
    dataset, field = _find(dataset, path, "unique")
    kind = required(field.type)
    while isinstance(kind, List):
        kind = required(kind.item)
    if isinstance(kind, Number) or (isinstance(kind, Array) and (kind.fixed or kind.ragged)):
        fits = DTYPES[kind.dtype].kind in "biu"
    else:
        fits = isinstance(kind, Text | Bytes | Nothing)
    if not fits:
        raise UsageError(f"unique needs integers, text or bytes, or lists of them, and {path!r} is {field.type}")
    dataset.class_names([str(path)])
    found: set[Any] = set()
    for values in _items(dataset, field):
        found.update(values.unique().to_pylist())
    return sorted(found - {None})


def _items(dataset: DatasetImpl, field: Column) -> Iterator[pa.Array]:
    """The values of a column, or the items of its lists, a piece at a time."""
    for _, samples in scan(dataset, narrowed(dataset.schema.root, [field])):
        values = field.of(samples)
        while pa.types.is_large_list(values.type) or pa.types.is_fixed_size_list(values.type):
            values = values.flatten()
        yield values


def remembered(dataset: DatasetImpl, what: Any, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The result of `compute`, which is kept in the cache on disk if it takes downloading or decoding."""
    stamps = [leaf.provider.stamp for leaf in dataset.leaves()] if dataset.traits.loaded_bytes else [None]
    return compute() if None in stamps else derived([what, dataset.identity, stamps], compute)


def lengths(dataset: DatasetImpl, path: str | int, dim: int = 0) -> NDArray[np.int64]:
    """Each row's length in this column. `dim` picks the dimension, for arrays that vary past their first."""
    dataset, field = _find(dataset, path, "lengths")
    kind = required(field.type)
    measure: Callable[[pa.Array], Any]
    if isinstance(kind, List | Dict) or (isinstance(kind, Array) and kind.ragged):
        field, measure = field._replace(type=List(Nothing())), pc.list_value_length
    elif isinstance(kind, Text | Bytes):
        measure = pc.utf8_length if isinstance(kind, Text) else pc.binary_length
    elif isinstance(kind, Array) and kind.shape and not kind.fixed:
        field, measure = field._replace(type=SHAPES_ALONE), functools.partial(_size_in, dim)
    elif isinstance(kind, Array) and kind.shape:
        if not isinstance(field.type, Optional):
            return np.full(dataset.size, kind.shape[0], np.int64)
        measure = functools.partial(_where_valid, kind.shape[0])
    else:
        raise UsageError(f"lengths needs lists, arrays, text or bytes, and {path!r} is {field.type}")

    def compute() -> NDArray[Any]:
        found = np.empty(dataset.size, np.int64)
        _fill(found, dataset, field, lambda one: measure(one).fill_null(0).to_numpy())
        return found.astype(np.min_scalar_type(found.max(initial=0)))

    return remembered(dataset, ["lengths", str(path), dim], compute).astype(np.int64)


def first_unequal(dataset: DatasetImpl, paths: Sequence[str], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The first row in which one of these columns of lists or 1-D arrays does not have that row's size.

    Gives the row, the column's place among the paths, and its length there; or nothing. It takes one scan for all.
    """
    found, varying = [], {}
    for number, path in enumerate(paths):
        field = dataset.known_columns[path]
        if isinstance(field.type, Array) and field.type.fixed:
            length = lay_out(field.type).shape[0]
            found += [(row, number, length) for row in np.flatnonzero(sizes != length)[:1]]
        else:
            varying[number] = field._replace(type=List(Nothing()))
    for indices, samples in scan(dataset, narrowed(dataset.schema.root, list(varying.values()))) if varying else ():
        for number, field in varying.items():
            lists = functools.reduce(pa.StructArray.field, field.keys, samples)  # `of` takes time for each other field.
            own = pc.list_value_length(lists).to_numpy()
            found += [(indices[place], number, own[place]) for place in np.flatnonzero(own != sizes[indices])[:1]]
    return np.array(min(found, default=()), np.int64)


def _size_in(dim: int, arrays: pa.StructArray) -> pa.Array:
    return pc.list_element(arrays.flatten()[0], dim)


def _where_valid(size: int | None, arrays: pa.Array) -> pa.Array:
    return pc.if_else(arrays.is_valid(), size, 0)


def labels(
    dataset: DatasetImpl,
    by: Any,
    option: str,
    convert: Callable[[pa.Array], Any] = lambda values: values,
    *,
    any_type: bool = False,
) -> pa.ChunkedArray:
    """A column, or a label for each row, converted a piece at a time."""
    if isinstance(by, Sized) and not isinstance(by, str):
        if len(by) != dataset.size:
            raise UsageError(f"{option} names a column, or has a label for each of {dataset.size} rows, not {len(by)}")
        try:
            return pa.chunked_array([convert(pa.array(as_array(by, option)))])
        except (pa.ArrowException, OverflowError) as error:
            raise UsageError(f"{option} needs labels that are numbers or text: {error}") from None
    dataset, field = _find(dataset, by, option)
    kind = required(field.type)
    is_label = isinstance(kind, Number | Text | Bytes | Encoded | Nothing) or getattr(kind, "shape", None) == ()
    if not (is_label or any_type):
        raise UsageError(f"{option} needs a column with one label a row, and {by!r} is {field.type}")
    dataset.class_names([str(by)])
    by_chunk, pieces, places = goes_by_chunk(dataset), [], []
    for indices, samples in scan(dataset, narrowed(dataset.schema.root, [field])):
        pieces.append(convert(field.of(samples)))
        places += [indices] * by_chunk
    values = pa.chunked_array(pieces or [convert(pa.nulls(0, arrow_type(lay_out(kind))))])
    return values.take(np.argsort(np.concatenate(places))) if by_chunk else values


def pieces(dataset: DatasetImpl, by: Any, option: str, convert: Callable[[pa.Array], Any]) -> Iterator[NDArray[Any]]:
    """As `labels`, a piece at a time in the order of the rows, so that they need not all be in memory."""
    if isinstance(by, str) and not goes_by_chunk(dataset):
        dataset, field = _find(dataset, by, option)
        yield from (convert(field.of(samples)) for _, samples in scan(dataset, narrowed(dataset.schema.root, [field])))
    elif dataset.size:
        yield labels(dataset, by, option, convert, any_type=True).to_numpy()


def named_columns(dataset: DatasetImpl, by: Any) -> list[str]:
    """The columns that `by` names. None if it has a label for each row."""
    if isinstance(by, str | int):
        return [str(by)]
    are_names = isinstance(by, list | tuple) and len(by) > 0 and isinstance(by[0], str)
    return list(by) if are_names and (len(by) != dataset.size or dataset.known_columns.keys() >= set(by)) else []


def hashed_pieces(dataset: DatasetImpl, by: Any, option: str) -> Iterator[Indices]:
    """The hashes of the rows' values in some columns, or of their labels."""
    names = named_columns(dataset, by)
    dataset.class_names(names)
    each = [_in_equal_pieces(pieces(dataset, one, option, hashes)) for one in names or [by]]
    return (functools.reduce(_core.derive_each, own) for own in zip(*each, strict=True))


def _in_equal_pieces(arrays: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Columns of different types are scanned in pieces of different sizes."""
    waiting: list[NDArray[Any]] = []
    for array in arrays:
        waiting.append(array)
        if (count := sum(map(len, waiting))) >= _PIECE_ROWS:
            *whole, rest = np.split(np.concatenate(waiting), range(_PIECE_ROWS, count + 1, _PIECE_ROWS))
            yield from whole
            waiting = [rest]
    if any(map(len, waiting)):
        yield np.concatenate(waiting)


def numbered(values: pa.ChunkedArray) -> Labels:
    """The values, numbered as they first come. Null is a value too."""
    if pa.types.is_null(values.type) or not len(values):
        return np.zeros(len(values), np.uint8)
    coded = (values.cast(pa.float32()) if values.type == pa.float16() else values).dictionary_encode("encode").chunks
    dtype = np.min_scalar_type(len(coded[-1].dictionary))
    return np.concatenate([part.indices.to_numpy() for part in coded], dtype=dtype, casting="unsafe")


def time_type(dataset: DatasetImpl, path: str) -> str | None:
    """The numpy dtype of a column of dates, times or durations, in the finest unit of the datasets behind it."""
    if (codec := datetimes.time_codec(dataset.known_columns[path].type)) is None:
        return None
    found = [
        datetimes.known_time_type(leaf.metadata, own, codec) or _first_time_type(leaf, own)
        for leaf, own in dataset.stored_at(path)
    ]
    return datetimes.finest(filter(None, found)) if any(found) else None


def _first_time_type(dataset: DatasetImpl, path: str) -> str | None:
    """The dtype of the first of a column's numpy scalars that has a unit, which NaT may lack."""
    names = (value.dtype.name for value in decoded_values(dataset, path, datetimes.NUMPY_SCALAR))
    name = next((name for name in names if name not in ("datetime64", "timedelta64")), None)
    return name if datetimes.is_time_type(name) else None


def decoded_values(dataset: DatasetImpl, path: str, codec: str) -> Iterator[Any]:
    """A column's values that are not null, decoded lazily, for a look at the first few."""
    for values in _items(dataset, find_column(dataset.schema.root, path, "column")):
        for value in values.drop_null():
            try:
                decoded = codec_named(codec).decode(value.as_py())
            except (ValueError, EOFError) as error:
                raise CorruptDataError(f"field {path}: a stored value cannot be decoded: {error}") from None
            yield decoded
