"""A set that holds its members by weak references."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakSet(Generic[T]):
    """Unlike `weakref.WeakSet`, it has no Python callback, which could swallow Ctrl-C. A pickled copy is empty."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def __iter__(self) -> Iterator[T]:
        members = [reference() for reference in self._references.copy()]
        return iter([member for member in members if member is not None])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
