"""Finds our type for a column that another program wrote.

Arrow declares nearly everything nullable, so a value is optional only where a null is really there.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa, pc
from pyloader.errors import SchemaError
from pyloader.schema.arrow import TYPE_TAG, arrow_type, scalar_type
from pyloader.schema.codecs import JSON_CODEC, NUMPY_SCALAR
from pyloader.schema.infer import join
from pyloader.schema.layout import lay_out
from pyloader.schema.media import Media, media_of_feature
from pyloader.schema.serialization import from_json
from pyloader.schema.types import MAX_NESTING, Array, Dict, Encoded, List, Nothing, Number, Optional, Struct, Text, Type

Feature = Any  # How Hugging Face describes a column, as JSON; or None.
RECORDINGS = ("Audio", "Video")


def features_of(schema: pa.Schema) -> Mapping[str, Feature]:
    return _parsed((schema.metadata or {}).get(b"huggingface", b""))


@functools.lru_cache(maxsize=8)
def _parsed(metadata: bytes) -> Mapping[str, Feature]:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return dict(json.loads(metadata, object_hook=_as_stored)["info"]["features"])
    return {}


def _as_stored(feature: dict[str, Any]) -> dict[str, Any]:
    """In a file, video and audio keep their bytes and their path, which the steps that decode them also take."""
    return feature | {"decode": False} if feature_name(feature) in RECORDINGS else feature


def feature_name(feature: Feature) -> str:
    name = feature.get("_type") if isinstance(feature, Mapping) else None
    return name if isinstance(name, str) else ""


def media_type(kind: pa.DataType, feature: Feature) -> Media | None:
    """Our type for a column in which Hugging Face keeps files, if it is one that we decode."""
    media = media_of_feature(feature_name(feature))
    holds_files = pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
    return media.of_feature(feature) if media and holds_files and feature.get("decode", True) else None


def is_list(kind: pa.DataType) -> bool:
    checks = ("is_list", "is_large_list", "is_fixed_size_list", "is_list_view", "is_large_list_view")
    return any(getattr(pa.types, check)(kind) for check in checks)


def infer_column_type(column: pa.ChunkedArray, field: pa.Field, feature: Feature) -> Type:
    if tag := (field.metadata or {}).get(TYPE_TAG):
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            tagged = from_json(json.loads(tag))
            if arrow_type(lay_out(tagged)) == column.type:
                return Optional(tagged) if column.null_count else tagged
    return _infer(column, feature, field.name, 0)


def plain(array: pa.Array) -> pa.Array:
    """The array without an extension type, a dictionary or run ends, which only change how its values are stored."""
    if isinstance(array.type, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(array.type) or pa.types.is_run_end_encoded(array.type):
        array.validate(full=True)
        if pa.types.is_dictionary(array.type):
            return plain(_without_views(array.dictionary).take(array.indices))
        return plain(pc.run_end_decode(array))
    return array


def _without_views(array: pa.Array) -> pa.Array:
    """Arrow cannot pick rows from views of strings, which is how Polars writes text."""

    def replaced(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([field.with_type(replaced(field.type)) for field in kind])
        if is_list(kind) and (items := replaced(kind.value_type)) != kind.value_type:
            return pa.large_list(items)
        return {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}.get(kind.id, kind)

    return array if (kind := replaced(array.type)) == array.type else array.cast(kind)


def _infer(column: pa.ChunkedArray, feature: Feature, path: str, depth: int) -> Type:
    kind = column.type
    if depth > MAX_NESTING:
        raise SchemaError(f"the column {path!r} is nested more than {MAX_NESTING} levels deep")
    if pa.types.is_null(kind):
        return Optional(Nothing()) if len(column) else Nothing()
    if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation not in (None, sorted(kind.permutation or ())):
        raise _unsupported(path, kind)
    if media := media_type(kind, feature):
        return Optional(media) if column.null_count else media
    wrapped = isinstance(kind, pa.BaseExtensionType | pa.DictionaryType | pa.RunEndEncodedType)
    if not wrapped and not column.null_count:
        return _without_nulls(column, feature, path, depth)

    def of_part(part: pa.Array) -> Type:
        if isinstance(kind, pa.DictionaryType) and scalar_type(kind.value_type) and not part.dictionary.null_count:
            found = _infer(pa.chunked_array([], kind.value_type), feature, path, depth)  # Which spares decoding it.
            return Optional(found) if part.null_count else found
        part = plain(part)
        if part.null_count and part.type.num_fields:
            part.validate(full=True)
        valid = part[:0] if not part.type.num_fields else _without_views(part).drop_null() if part.null_count else part
        found = _infer(pa.chunked_array([valid]), feature, path, depth)
        if isinstance(kind, pa.FixedShapeTensorType) and isinstance(found, Array):
            found = Array(found.dtype, kind.shape)
        return Optional(found) if part.null_count else found

    # Part by part, since each is copied.
    return functools.reduce(join, map(of_part, column.chunks or [pa.nulls(0, kind)]))


def _without_nulls(column: pa.ChunkedArray, feature: Feature, path: str, depth: int) -> Type:
    kind, types = column.type, pa.types
    if types.is_struct(kind) and len({field.name for field in kind}) == kind.num_fields:
        hints = feature if isinstance(feature, Mapping) and not feature_name(feature) else {}
        if feature_name(feature) == "Sequence" and isinstance(feature.get("feature"), Mapping):  # A dict of lists.
            hints = {key: [member] for key, member in feature["feature"].items()}
        members = zip(kind, column.flatten(), strict=True)
        return Struct({f.name: _infer(c, hints.get(f.name), join_path(path, f.name), depth + 1) for f, c in members})
    if types.is_map(kind):
        entries = pa.chunked_array(list(map(map_entries, column.chunks)), pa.struct([kind.key_field, kind.item_field]))
        return Dict(*(_infer(part, None, path, depth + 1) for part in entries.flatten()))
    if feature_name(feature) == "Json" and feature.get("decode", True) and scalar_type(kind) == Text():
        return Encoded(JSON_CODEC)
    if not is_list(kind):
        return _leaf(kind, path)
    inner = feature.get("feature") if feature_name(feature) else None
    if isinstance(feature, list) and feature:
        inner = feature[0]
    items = _infer(_items_of(column), inner, path, depth + 1)
    if types.is_fixed_size_list(kind) and isinstance(items, Number | Array):
        return Array(items.dtype, (kind.list_size, *(items.shape or () if isinstance(items, Array) else ())))
    if feature_name(feature).startswith("Array") and isinstance(feature.get("shape"), list | tuple):
        return _as_array(column, List(items), feature["shape"])
    return List(items)


def _items_of(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    """pyarrow aborts the process if it is to flatten no rows of an extension type."""
    return pc.list_flatten(lists) if len(lists) else pa.chunked_array([], lists.type.value_type)


def map_entries(array: pa.Array) -> pa.Array:
    first, last = (array.offsets[0].as_py(), array.offsets[-1].as_py()) if len(array) else (0, 0)
    return array.values[first:last]


def _as_array(column: pa.ChunkedArray, lists: Type, shape: Any) -> Type:
    """Hugging Face stores its arrays as nested lists."""
    items = lists
    for size in shape:
        if not isinstance(items, List) or not isinstance(size, int):
            return lists
        if len(column) and {end.as_py() for end in pc.min_max(pc.list_value_length(column)).values()} != {size}:
            return lists
        items, column = items.item, _items_of(column)
    return Array(items.dtype, shape) if isinstance(items, Number) else lists


def _leaf(kind: pa.DataType, path: str) -> Type:
    if scalar := scalar_type(kind):
        return scalar
    if getattr(kind, "unit", None) == "ns":  # Finer than Python's own types.
        return Encoded(NUMPY_SCALAR)
    codecs = {"timestamp": "datetime", "date": "date", "time": "time", "duration": "timedelta", "decimal": "Decimal"}
    for check, codec in codecs.items():
        if getattr(pa.types, f"is_{check}")(kind):
            return Encoded(f"pyloader.{codec}")
    raise _unsupported(path, kind)


def _unsupported(path: str, kind: pa.DataType) -> SchemaError:
    return SchemaError(
        f"the column {path!r} has the Arrow type {kind}, which we cannot read. Leave it out with columns"
    )
