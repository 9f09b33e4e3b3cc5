"""Makes another program's Arrow array readable by the engine. Most need no change, and are not copied."""

from __future__ import annotations

import math

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader.schema.arrow import arrow_type, element_type, own_time_type
from pyloader.schema.arrow_inference import is_list, map_entries, plain
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.layout import lay_out
from pyloader.schema.media import Media
from pyloader.schema.types import Array, Bytes, Dict, Encoded, List, Struct, Text, Type, required


def is_readable(stored: pa.DataType, kind: Type) -> bool:
    kind, types = required(kind), pa.types
    if stored == arrow_type(lay_out(kind)):
        return True
    if isinstance(kind, Struct):
        same = types.is_struct(stored) and [field.name for field in stored] == list(kind.fields)
        return same and all(is_readable(field.type, kind.fields[field.name]) for field in stored)
    if isinstance(kind, List):
        return (types.is_list(stored) or types.is_large_list(stored)) and is_readable(stored.value_type, kind.item)
    if isinstance(kind, Dict):
        has_keys = types.is_map(stored) and is_readable(stored.key_type, kind.key)
        return has_keys and is_readable(stored.item_type, kind.value)
    if types.is_dictionary(stored):
        return isinstance(kind, Text | Bytes) and is_readable(stored.value_type, kind)
    return stored in (pa.string(), pa.binary()) or bool(own_time_type(stored))


def has_codes(stored: pa.DataType) -> bool:
    """Whether some part of it is a dictionary or a time, which the engine converts to our form as it reads."""
    inner = (stored.field(number).type for number in range(stored.num_fields))
    return pa.types.is_dictionary(stored) or bool(own_time_type(stored)) or any(map(has_codes, inner))


def _needs_no_change(array: pa.Array, kind: Type) -> bool:
    """A dictionary that has a null among its values must be decoded, since its rows' flags do not show those."""
    return is_readable(array.type, kind) and not _has_null_entries(array)


def _has_null_entries(array: pa.Array) -> bool:
    if pa.types.is_dictionary(array.type):
        return bool(array.dictionary.null_count)
    if not has_codes(array.type) or not array.type.num_fields:
        return False
    if pa.types.is_struct(array.type):
        return any(_has_null_entries(array.field(number)) for number in range(array.type.num_fields))
    return _has_null_entries(array.values)


def to_readable(array: pa.Array, kind: Type, *, links: bool = False) -> pa.Array:
    """The array in a layout that the engine reads as `kind`. With `links`, media may be the paths of files."""
    if _needs_no_change(array, kind):
        return array
    array = plain(array)
    if _needs_no_change(array, kind):
        return array
    kind = required(kind)
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), arrow_type(lay_out(kind)))
    mask = array.is_null() if array.null_count else None
    if isinstance(kind, Struct):
        members = [to_readable(array.field(name), member, links=links) for name, member in kind.fields.items()]
        return pa.StructArray.from_arrays(members, list(kind.fields), mask=mask)
    if isinstance(kind, Media):
        return _files(array, links)
    if isinstance(kind, Array):
        return _fixed(array, kind, mask)
    array.validate(full=True)  # Arrow's kernels trust offsets.
    if isinstance(kind, List):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], lengths.cumsum(dtype=np.int64)]))
        return pa.LargeListArray.from_arrays(offsets, to_readable(array.flatten(), kind.item, links=links), mask=mask)
    if isinstance(kind, Dict):
        keys, values = map(to_readable, map_entries(array).flatten(), (kind.key, kind.value))
        entries = pa.StructArray.from_arrays([keys, values], ["key", "value"])
        ends = array.offsets.to_numpy().astype(np.int64)
        return pa.LargeListArray.from_arrays(pa.array(ends - ends[0]), entries, mask=mask)
    return (array.cast(pa.large_string()) if isinstance(kind, Encoded) else array).cast(arrow_type(lay_out(kind)))


def _files(array: pa.StructArray, links: bool) -> pa.Array:
    """From Hugging Face's pairs of bytes and a path."""
    members = dict(zip((field.name for field in array.type), map(plain, array.flatten()), strict=True))
    content = members["bytes"]
    if content.type not in (pa.binary(), pa.large_binary()):
        content = content.cast(pa.large_binary())
    if content.null_count == array.null_count:
        return content
    paths = members["path"].filter(pc.and_(content.is_null(), array.is_valid())).cast(pa.large_string())
    if not links or paths.null_count or pc.any(pc.match_substring(paths, "://")).as_py():
        raise LinkedFile(paths[0].as_py())
    binary = pa.large_binary()
    paths = pc.if_else(array.is_valid(), members["path"], None).cast(binary)
    marked = pc.binary_join_element_wise(pa.scalar(_core.LINK_MARK, binary), paths, pa.scalar(b"", binary))
    return pc.coalesce(content.cast(binary), marked)


class LinkedFile(Exception):
    """A file's bytes are elsewhere, and cannot be fetched from there."""


def _fixed(array: pa.Array, kind: Array, mask: pa.Array | None) -> pa.Array:
    flat, size = array, math.prod(kind.shape or ())  # type: ignore[arg-type]
    if mask is not None and not pa.types.is_fixed_size_list(array.type):  # Its null rows have no elements.
        places = pc.subtract(pc.cumulative_sum(array.is_valid().cast("int64")), 1)
        return _fixed(array.drop_null(), kind, None).take(pc.if_else(mask, None, places))
    while is_list(flat.type):
        if pa.types.is_fixed_size_list(flat.type):
            flat = plain(flat.values[flat.offset * flat.type.list_size :][: len(flat) * flat.type.list_size])
        else:
            flat = plain(flat.flatten())
    validity = None if mask is None else pc.invert(mask).buffers()[1]
    fixed_lists = pa.list_(element_type(DTYPES[kind.dtype]), size)
    return pa.Array.from_buffers(fixed_lists, len(array), [validity], children=[flat])
