"""What identifies a row when the data around it changes: its file's path, its key in a tar, or else its number.

The hashes of values are the same in every process and release. docs/format.md specifies them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader.datasets.rows import Rows, choice
from pyloader.schema.projection import Indices

HASHED = 0
_NULL = np.uint64(2**63)


class Keys(NamedTuple):
    values: Indices
    sources: Indices  # For each row, a tag of the dataset in which the value is its number; or `HASHED`.

    @classmethod
    def of_source(cls, values: Indices, source: int) -> Keys:
        return cls(values, np.broadcast_to(np.uint64(source), len(values)))


KeysOf = Callable[[Indices], Keys]  # From the indices of some rows.


@dataclass(frozen=True)
class Numbered:
    """The keys of a dataset whose rows have only their own numbers."""

    identity: str

    def __call__(self, indices: Indices) -> Keys:
        return Keys.of_source(indices, int(self.identity[:16], 16) | 1)


def named(names: Iterable[pa.Array]) -> KeysOf:
    return hashed(np.concatenate([np.empty(0, np.uint64), *map(hashes, names)]))


def hashed(table: Indices) -> KeysOf:
    return lambda indices: Keys.of_source(table[indices.view(np.int64)], HASHED)


def selected(keys_of: KeysOf, rows: Rows) -> KeysOf:
    chosen = choice(rows)
    return lambda indices: keys_of(chosen.apply(indices))


def joined(parts: Sequence[KeysOf], sizes: Sequence[int]) -> KeysOf:
    starts = np.array([0, *itertools.accumulate(sizes)], np.uint64)

    def keys_of(indices: Indices) -> Keys:
        found, order = Keys(np.empty_like(indices), np.empty_like(indices)), np.argsort(indices, kind="stable")
        edges = np.searchsorted(indices[order], starts)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            places = order[edges[number] : edges[number + 1]]
            found.values[places], found.sources[places] = parts[number](indices[places] - starts[number])
        return found

    return keys_of


def hashes(values: pa.Array) -> Indices:
    """Equal numbers have one hash, whatever their type."""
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
    return _core.hash_bytes(np.frombuffer(data or b"", np.uint8), edges[:-1], edges[1:])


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
