"""Hashes of values, which are the same in every process and release. docs/format.md specifies them."""

from __future__ import annotations

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader.schema.projection import Indices

_NULL = np.uint64(2**63)
_INTEGER = "^(0|-?[1-9][0-9]{0,17})$"


def hashes(values: pa.Array) -> Indices:
    """Equal numbers have one hash, whatever their type. One odd id turns a CSV's column to text, so that counts too."""
    if pa.types.is_null(values.type) or not len(values):
        return np.full(len(values), _NULL)
    found = _of_valid(values)
    return np.where(values.is_null().to_numpy(zero_copy_only=False), _NULL, found) if values.null_count else found


def _of_valid(values: pa.Array) -> Indices:
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return np.asarray(values.cast(pa.uint64(), safe=False).fill_null(0).to_numpy())
    if pa.types.is_floating(kind):
        return _of_floats(values)
    if pa.types.is_struct(kind):
        names, total = hashes(pa.array([field.name for field in kind])), np.zeros(len(values), np.uint64)
        for number, member in enumerate(values.flatten()):
            total += _core.derive_each(names[number : number + 1], hashes(member))
        return total
    if kind.num_fields:
        return _of_lists(values)
    if not (pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind) or pa.types.is_binary(kind)):
        values = values.cast(pa.large_string())
    _, offsets, data = (values := values.cast(pa.large_binary())).buffers()
    edges = np.frombuffer(offsets, np.uint64)[values.offset :][: len(values) + 1]
    found = _core.hash_bytes(np.frombuffer(data or b"", np.uint8), edges[:-1], edges[1:])
    is_integer = pc.match_substring_regex(values, _INTEGER).fill_null(False)
    integers = values.filter(is_integer).cast(pa.large_string()).cast(pa.int64())
    found[is_integer.to_numpy(zero_copy_only=False)] = integers.to_numpy().view(np.uint64)
    return found


def _of_floats(values: pa.Array) -> Indices:
    numbers = values.to_numpy(zero_copy_only=False).astype(np.float64)
    whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 2**63)
    found = np.where(whole, np.where(whole, numbers, 0).astype(np.int64), numbers.view(np.int64))
    return np.where(np.isnan(numbers), _NULL, found.view(np.uint64))


def _of_lists(values: pa.Array) -> Indices:
    lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
    ends, items = np.cumsum(lengths), hashes(values.flatten())
    places = np.arange(len(items)) - np.repeat(ends - lengths, lengths)
    sums = np.zeros(len(items) + 1, np.uint64)
    np.cumsum(_core.derive_each(places.view(np.uint64), items), out=sums[1:])
    return np.asarray(sums[ends] - sums[ends - lengths])
