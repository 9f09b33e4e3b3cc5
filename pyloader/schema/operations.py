"""Walks, rewrites and compares types, whatever they are nested in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pyloader._util.tree import with_attributes
from pyloader.schema.types import Dict, List, Optional, Struct, Tuple, Type, required

Place = tuple[str | int, ...]  # The way down to a type: a struct's key, or a child's number.


def _children(kind: Type) -> dict[Any, Type]:
    return kind.fields if isinstance(kind, Struct) else dict(enumerate(kind.children()))


def leaves(kind: Type, place: Place = ()) -> Iterator[tuple[Place, Type]]:
    """Each type in it that holds no others, with its place."""
    kind = required(kind)
    if not isinstance(kind, Struct | Tuple | List | Dict):
        yield place, kind
    for key, child in _children(kind).items():
        yield from leaves(child, (*place, key))


def map_leaves(kind: Type, change: Callable[[Place, Type], Type], place: Place = ()) -> Type:
    """The same nesting, with `change(place, leaf)` in the place of each of its `leaves`."""
    if isinstance(kind, Optional):
        return Optional(map_leaves(kind.item, change, place))
    changed = {key: map_leaves(child, change, (*place, key)) for key, child in _children(kind).items()}
    match kind:
        case Struct():
            return Struct(changed)
        case Tuple():
            return Tuple(changed.values())
        case List():
            return with_attributes(List(changed[0]), {"window": kind.window} if kind.window else {})
        case Dict():
            return Dict(*changed.values())
    return change(place, kind)


def exact_key(kind: object) -> Any:
    """A key that tells apart what `==` does not: the order of fields, and whether images follow their EXIF."""
    if isinstance(kind, Type):
        changed = {name: value for name, value in vars(kind).items() if value is not getattr(type(kind), name, ...)}
        return type(kind), exact_key(changed)
    if isinstance(kind, dict):
        return tuple(kind), tuple(map(exact_key, kind.values()))
    return tuple(map(exact_key, kind)) if isinstance(kind, tuple) else kind
