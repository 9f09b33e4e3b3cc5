"""Takes a batch apart into leaves, and builds others like it. Containers keep their exact types."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pyloader._util.arguments import join_path
from pyloader.errors import UsageError

MAX_DEPTH = 100

T = TypeVar("T")
Rebuild = Callable[[list[Any]], Any]
IsLeaf = Callable[[str, Any], bool]


class Tree:
    """A nested value, flattened into `leaves` and their `paths`.

    `is_leaf(path, value)` is asked about every value, the root first, and may keep a container whole.
    A path is the keys, attribute names and positions that lead to a value, joined by dots.
    """

    def __init__(self, root: Any, is_leaf: IsLeaf = lambda *_: False) -> None:
        self.paths: list[str] = []
        self.leaves: list[Any] = []
        self._build = self._flatten(root, "", 0, is_leaf)

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """Builds the same structure around other leaves. The original is never changed."""
        return self._build(iter(leaves))

    def _flatten(self, value: Any, path: str, depth: int, is_leaf: IsLeaf) -> Callable[[Iterator[Any]], Any]:
        if is_leaf(path, value) or (children := _children(value)) is None:
            self.paths.append(path)
            self.leaves.append(value)
            return next
        if depth == MAX_DEPTH:
            raise UsageError(
                f"a batch is nested more than {MAX_DEPTH} levels deep at {path[:60]}...; it may contain itself"
            )
        members, rebuild = children
        builders = [self._flatten(member, join_path(path, key), depth + 1, is_leaf) for key, member in members]
        return lambda new: rebuild([build(new) for build in builders])


def is_container(value: Any) -> bool:
    return _children(value) is not None


def lies_in(path: str, roots: Iterable[str]) -> bool:
    return any(path == root or path.startswith(root + ".") for root in roots)


def _children(value: Any) -> tuple[Iterable[tuple[object, Any]], Rebuild] | None:
    kind = type(value)
    if kind is list or kind is tuple:
        return enumerate(value), kind
    if isinstance(value, Mapping):
        keys = list(value)
        return value.items(), lambda new: _with_items(value, dict(zip(keys, new, strict=True)))
    if isinstance(value, tuple):
        names = getattr(value, "_fields", range(len(value)))
        return zip(names, value, strict=True), lambda new: _tuple_like(value, new)
    if isinstance(value, list | deque):
        return enumerate(value), lambda new: _list_like(value, new)
    if isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(kind):
        members = attributes(value)
        return members.items(), lambda new: with_attributes(value, dict(zip(members, new, strict=True)))
    return None


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(_own_dict(value))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def with_attributes(value: T, members: Mapping[str, Any]) -> T:
    """A shallow copy with these attributes set, even if it is frozen. No `__init__` or `__post_init__` runs again."""
    return set_attributes(copy.copy(value), members)


def set_attributes(clone: T, members: Mapping[str, Any]) -> T:
    for name, member in members.items():
        if name in _own_dict(clone):
            vars(clone)[name] = member
        else:
            object.__setattr__(clone, name, member)
    return clone


def _tuple_like(value: tuple[Any, ...], items: list[Any]) -> Any:
    try:
        clone = tuple.__new__(type(value), items)
    except TypeError:  # Defined in C, like torch.Size and the results of torch.max.
        return type(value)(items)
    if _own_dict(value):
        vars(clone).update(vars(value))
    return clone


def _list_like(value: list[Any] | deque[Any], items: list[Any]) -> Any:
    clone = copy.copy(value)
    clone.clear()
    clone.extend(items)
    return clone


def _with_items(value: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(value) is dict:
        return items
    if isinstance(value, dict):
        return _dict_like(value, items)
    # A shallow copy of any other mapping shares its store, so replace the store and assign nothing through it.
    members = attributes(value)
    for name, store in members.items():
        if isinstance(store, Mapping) and store.keys() == items.keys():
            return with_attributes(value, {name: _with_items(store, items)})
    if items and items.keys() <= members.keys():
        return with_attributes(value, items)
    return type(value)(items)  # type: ignore[call-arg]


def _dict_like(value: dict[Any, Any], items: dict[Any, Any]) -> Any:
    # copy.copy fails on the dicts that answer every attribute lookup with a key lookup.
    clone = type(value).__new__(type(value))
    if isinstance(value, defaultdict):
        object.__setattr__(clone, "default_factory", value.default_factory)
    if _own_dict(value) is value:
        object.__setattr__(clone, "__dict__", clone)
    elif _own_dict(value):
        vars(clone).update(vars(value))
    try:
        for key, item in items.items():
            clone[key] = item
    except TypeError:  # It is frozen.
        return type(value)(items)
    return clone


def _own_dict(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ else {}
