"""Brings other programs' Arrow arrays into our types and layout."""

from __future__ import annotations

import json

from pyloader._util.arrow import pa
from pyloader.schema.arrow import TYPE_TAG, arrow_type, scalar_type
from pyloader.schema.infer import EXACT_IN_FLOAT
from pyloader.schema.layout import lay_out
from pyloader.schema.operations import Place, map_leaves
from pyloader.schema.serialization import from_json
from pyloader.schema.types import MAX_NESTING, Array, List, Nothing, Number, Optional, Struct, Type


def adopt(array: pa.Array, field: pa.Field | None = None) -> tuple[pa.Array, Type] | None:
    """The array in our layout, and its type as inference would find it. None if it must go through Python values."""
    if field is not None and TYPE_TAG in (field.metadata or {}):
        tagged = map_leaves(from_json(json.loads(field.metadata[TYPE_TAG])), _assume_wide)
        if array.type == arrow_type(lay_out(tagged)) and (isinstance(tagged, Optional) or not array.null_count):
            return array, tagged
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    try:
        kind = _type_of(array)
        return array.cast(arrow_type(lay_out(kind))), kind
    except NotImplementedError:  # Arrow's too.
        return None


def _assume_wide(_: Place, leaf: Type) -> Type:
    """A tag does not say how large its integers are."""
    if isinstance(leaf, Number) and leaf.dtype in ("int64", "uint64"):
        return Number(leaf.dtype, python=leaf.python, wide=True)
    return leaf


def _type_of(array: pa.Array, depth: int = 0) -> Type:
    kind = array.type
    if depth > MAX_NESTING:
        raise NotImplementedError
    if pa.types.is_null(kind):
        return Optional(Nothing()) if len(array) else Nothing()
    if array.null_count:
        return Optional(_type_of(array.drop_null(), depth))
    if scalar := scalar_type(kind):
        if isinstance(scalar, Number) and scalar.dtype in ("int64", "uint64") and len(array):
            numbers = array.to_numpy()
            scalar.wide = max(int(numbers.max()), -int(numbers.min())) > EXACT_IN_FLOAT
        return scalar
    if pa.types.is_struct(kind) and len({field.name for field in kind}) == kind.num_fields:
        return Struct({field.name: _type_of(array.field(n), depth + 1) for n, field in enumerate(kind)})
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items = _type_of(array.flatten(), depth + 1)
        if pa.types.is_fixed_size_list(kind) and isinstance(items, Number):
            return Array(items.dtype, (kind.list_size,))
        return List(items)
    raise NotImplementedError
