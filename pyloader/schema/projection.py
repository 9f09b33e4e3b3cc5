"""Rows that are stored under one type, seen under another: with fewer fields, or with wider integers."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa, pc
from pyloader.errors import UsageError
from pyloader.schema.arrow import BARE_COLUMN, describe, from_buffers
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.media import Media, StoredField
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.operations import Place, leaves, map_leaves
from pyloader.schema.reader import SampleReader
from pyloader.schema.types import Array, List, Nothing, Number, Optional, Struct, Tuple, Type, members, required

Indices = NDArray[np.uint64]
SHAPES_ALONE = Struct({"shape": List(int)})  # What arrays that vary past their first dimension can be seen as.


class Column(NamedTuple):
    keys: tuple[str, ...]  # From the sample down to it.
    type: Type  # Optional too if something that it lies in is.

    def of(self, samples: pa.Array) -> pa.Array:
        for key in self.keys:
            samples = pc.struct_field(samples, [samples.type.get_field_index(key)])
        return samples


def columns_of(kind: Type) -> dict[str, Column]:
    """The columns that lie in no list, by their dotted paths."""

    def below(path: str, column: Column) -> Iterator[tuple[str, Column]]:
        for key, member in (members(required(column.type)) or {}).items():
            inner = Column((*column.keys, key), Optional(member) if isinstance(column.type, Optional) else member)
            yield join_path(path, key), inner
            yield from below(join_path(path, key), inner)

    return {BARE_COLUMN: Column((), kind)} if members(required(kind)) is None else dict(below("", Column((), kind)))


def stored_fields(kind: Type, name: str = "", path: Sequence[int] = ()) -> Iterator[StoredField]:
    """The fields that each become one value of a batch. A dict or tuple that is optional counts as one."""
    inside = members(kind)
    if inside is None:
        yield StoredField(name if path else BARE_COLUMN, kind, list(path))
    for number, (key, member) in enumerate((inside or {}).items()):
        yield from stored_fields(member, join_path(name, key), [*path, number])


def check_known(user: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuses any name that is not a field's. `user` is the option or step that has the names."""
    if unknown := set(names).difference(known):
        choices = ", ".join(name for name in list(known)[:50] if name) or "none"
        raise UsageError(f"{user} names {min(unknown)!r}, which is not a field. The fields are: {choices}")


def find_column(kind: Type, path: object, user: str) -> Column:
    known = columns_of(kind)
    check_known(user, [str(path)], known)
    return known[str(path)]


def narrowed(kind: Type, columns: Sequence[Column]) -> Type:
    """The type with these columns alone. A tuple keeps its length, with `Nothing` in the other places."""
    if whole := [column.type for column in columns if not column.keys]:
        inner = required(whole[0])
    else:
        own = members(required(kind)) or {}
        below = collections.defaultdict(list)
        for column in columns:
            below[column.keys[0]].append(column._replace(keys=column.keys[1:]))
        kept = {key: narrowed(member, below[key]) for key, member in own.items() if key in below}
        inner = Tuple(kept.get(key, Nothing()) for key in own) if isinstance(required(kind), Tuple) else Struct(kept)
    return Optional(inner) if isinstance(kind, Optional) else inner


def within(part: Type, kind: Type) -> Type:
    """The fields of `kind` that `part` has, in the order and with the integer types of `kind`."""
    own, inner = required(kind), required(part)
    if isinstance(own, Struct) and isinstance(inner, Struct):
        own = Struct({key: within(inner.fields[key], one) for key, one in own.fields.items() if key in inner.fields})
    elif isinstance(own, Tuple) and isinstance(inner, Tuple):
        own = Tuple(map(within, inner.items, own.items))
    elif inner in (Nothing(), List(Nothing()), SHAPES_ALONE):
        own = inner
    return Optional(own) if isinstance(kind, Optional) else own


def _leaves_by_place(kinds: Sequence[Type]) -> dict[Place, list[Type]]:
    found = collections.defaultdict(list)
    for kind in kinds:
        for place, leaf in leaves(kind):
            found[place].append(leaf)
    return found


def with_common_integers(kinds: Sequence[Type]) -> list[Type]:
    """Where their integers differ, all become int64; or uint64, if one is that and none has a sign."""
    integers = {
        place: {leaf.dtype for leaf in found if isinstance(leaf, Number | Array) and DTYPES[leaf.dtype].kind in "iu"}
        for place, found in _leaves_by_place(kinds).items()
    }

    def widen(place: Place, leaf: Type) -> Type:
        names = integers[place]
        if not isinstance(leaf, Number | Array) or leaf.dtype not in names or len(names) == 1:
            return leaf
        signed = [name for name in names if DTYPES[name].kind == "i"]
        if "uint64" in names and signed:
            mismatch = TypeMismatch("uint64", min(signed), "No integer type holds both")
            mismatch.path = list(place)
            raise mismatch
        name = "uint64" if "uint64" in names else "int64"
        if isinstance(leaf, Array):
            return Array(name, leaf.shape, tensor=leaf.tensor)
        return Number(name, python=name == "int64")

    return [map_leaves(kind, widen) for kind in kinds]


def with_common_turning(joined: Type, kinds: Sequence[Type]) -> Type:
    """`joined`, with images that follow their EXIF as those of `kinds` do. Where those differ, each row decides."""
    found = _leaves_by_place(kinds)

    def with_rule(place: Place, leaf: Type) -> Type:
        if not isinstance(leaf, Media):
            return leaf
        rules = {other.upright for other in found[place] if isinstance(other, Media)}
        return leaf.with_upright(rules.pop() if len(rules) == 1 else None)

    return map_leaves(joined, with_rule)


def _has_rule(kind: Type, upright: bool | None) -> bool:
    """Whether any of its images has this rule for EXIF."""
    return any(isinstance(leaf, Media) and leaf.upright is upright for _, leaf in leaves(kind))


def projection(wanted: Type, stored: Type) -> _core.Projection:
    """Has the engine read rows of one type as another. Raises `LookupError` if it cannot."""
    to, own = lay_out(wanted), lay_out(stored)
    return _core.Projection(_core.CompiledSchema(to), _core.CompiledSchema(own), list(_column_numbers(to, own, 0)))


def _column_numbers(wanted: Node, own: Node, first: int) -> Iterator[int]:
    widens = wanted.dtype and own.dtype and {wanted.dtype.kind, own.dtype.kind} <= set("iu")
    same = wanted.kind == own.kind and (wanted.dtype == own.dtype or widens)
    only_lengths = wanted.kind == "list" and wanted.elements.kind == "null" and own.kind in ("rows", "map")
    only_lengths |= (wanted.kind, wanted.keys, own.kind) == ("struct", ("shape",), "shaped")
    if not (same or only_lengths or wanted.kind == "null") or (wanted.dtype and wanted.shape != own.shape):
        raise LookupError
    yield first
    starts = list(itertools.accumulate((child.count for child in own.children), initial=first + 1))
    places = {key: place for place, key in enumerate(own.keys)}
    for number, child in enumerate(wanted.children):
        place = places[wanted.keys[number]] if wanted.keys else number
        yield from _column_numbers(child, own.children[place], starts[place])


def as_source(samples: pa.Array, kind: Type) -> _core.Source:
    node = lay_out(kind)
    return _core.memory_table(_core.CompiledSchema(node), [(b"a batch", describe(samples, node))], samples)


def copier(stored: Type, wanted: Type) -> Callable[[_core.Source, Indices], pa.Array]:
    """A function that copies some rows of a source into the layout of our own chunks."""
    node, seen = lay_out(wanted), projection(wanted, stored)

    def one_by_one(source: _core.Source, indices: Indices) -> pa.Array:
        """A copy has no source to say whether it is turned, so this turns the images that need it."""
        builder = _core.Builder(_core.CompiledSchema(node))
        for sample in SampleReader(_core.mixture([(source, seen)]), node).read(indices.tolist()):
            builder.append(sample)
        return from_buffers(node, iter(builder.finish()))

    if _has_rule(wanted, None):
        return one_by_one
    return lambda source, indices: from_buffers(node, iter(_core.take(source, seen, indices)))


def turned_for(kind: Type, samples: pa.Array, own: Type) -> pa.Array:
    """Samples of the type `own`, with those images stored upright that it turns and `kind` would not."""
    both = with_common_turning(own, [own, kind]) if _has_rule(own, True) else None
    if both and _has_rule(both, None):
        return copier(own, both)(as_source(samples, own), np.arange(len(samples), dtype=np.uint64))
    return samples
