"""Gives JSON values one shape: a key that some objects lack is None in those."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import Any

from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa, pc
from pyloader.errors import SchemaError, UsageError
from pyloader.schema.codecs import JSON_CODEC, Json
from pyloader.schema.infer import EXACT_IN_FLOAT
from pyloader.schema.types import MAX_NESTING, Dict, Encoded, FreeDict, List, Nothing, Optional, Struct, Type, as_type

MOST_KEYS = 1000  # Past this, an object's keys are data, and not the names of fields.
_NAMES = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a number", float: "a number"}


class SpelledFloat(float):
    """A number that remembers how it was written, such as 1.10, in case its field is to be text."""

    def __init__(self, text: str) -> None:
        self.text = text


class _TooManyKeys(Exception):
    pass


class Shape:
    """All that was seen at one path."""

    def __init__(self, owner: JsonShapes, path: str, depth: int) -> None:
        self._owner, self._path, self._depth = owner, path, depth
        self._as_text, self._is_free = path in owner.text, path in owner.free
        self._kinds: dict[type, str] = {}  # With the place where each was first seen.
        self._wide, self._as_json = "", False
        self._values = self._objects = 0
        self._fields: dict[str, Shape] = {}
        self._items: Shape | None = None
        owner.text_found |= {path} if self._as_text else set()

    def _child(self, path: str, place: str) -> Shape:
        if self._depth >= MAX_NESTING:
            raise SchemaError(f"{place}: a value is nested more than {MAX_NESTING} levels deep")
        return Shape(self._owner, path, self._depth + 1)

    def _keep_as_json(self, place: str, reason: str) -> None:
        """Stores this field as JSON, since no one type holds all its values."""
        if not self._path:
            raise SchemaError(f"{place}: the sample {reason}")
        self._as_json, self._fields, self._items = True, {}, None
        self._owner.notes.append(
            f"{place}: the field {self._path!r} {reason}. It is stored as JSON, and reads back as it was"
        )

    def add(self, value: Any, place: str) -> None:
        self._values += 1
        kind = str if self._as_text and value is not None else type(value)
        if kind is SpelledFloat:
            kind = float
        if kind not in self._kinds:
            self._add_kind(kind, place)
        if self._as_json:
            return
        if kind is int and not -EXACT_IN_FLOAT <= value <= EXACT_IN_FLOAT:
            self._wide = self._wide or place
            if not -(2**63) <= value < 2**63:
                return self._keep_as_json(place, "is an integer beyond 64 bits")
        if self._wide and float in self._kinds:
            return self._keep_as_json(self._wide, f"is too large for a float, and {self._kinds[float]} has a fraction")
        if kind is list or (kind is dict and self._is_free):
            items = self._items = self._items or self._child(self._path + "[]", place)
            if kind is dict or not items._knows(value):
                for item in value.values() if kind is dict else value:
                    items.add(item, place)
        elif kind is dict:
            self._objects += 1
            for key, member in value.items():
                if key not in self._fields:
                    if len(self._fields) >= MOST_KEYS and self._path:
                        raise _TooManyKeys(self._path)
                    self._fields[key] = self._child(join_path(self._path, key), place)
                self._fields[key].add(member, place)

    def _knows(self, values: list[Any]) -> bool:
        """Whether a list tells nothing new. Most lists of tokens end here."""
        kinds = set(map(type, values))
        if kinds == {int} and int in self._kinds:
            return bool(min(values) >= -EXACT_IN_FLOAT and max(values) <= EXACT_IN_FLOAT)
        return kinds <= {str, float, bool}.intersection(self._kinds)

    def _add_kind(self, kind: type, place: str) -> None:
        for other, first in self._kinds.items():
            if not self._as_json and kind in _NAMES and other in _NAMES and _NAMES[other] != _NAMES[kind]:
                self._keep_as_json(place, f"is {_NAMES[kind]}, and in {first} it is {_NAMES[other]}")
        self._kinds[kind] = place

    def fill(self, value: Any) -> Any:
        if self._as_text and value is not None and not isinstance(value, str):
            return value.text if isinstance(value, SpelledFloat) else json.dumps(value, ensure_ascii=False)
        if self._as_json and value is not None:
            return Json(value)
        if type(value) is dict and dict in self._kinds:  # Else it is of a kind that the survey does not decode.
            if self._items:
                return FreeDict((key, self._items.fill(member)) for key, member in value.items())
            return {key: shape.fill(value.get(key)) for key, shape in self._fields.items()}
        items = self._items
        if type(value) is list and items and (items._as_text or items._as_json or {dict, list} & items._kinds.keys()):
            return list(map(items.fill, value))
        return value

    def arrow_type(self) -> pa.DataType | None:
        """The type as which Arrow can parse its values, if there is one."""
        if self._as_json or self._is_free:
            return None
        if self._items:
            item = self._items.arrow_type()
            return None if item is None else pa.list_(item)
        if dict in self._kinds:
            fields = {key: shape.arrow_type() for key, shape in self._fields.items()}
            return pa.struct(fields) if fields and all(kind is not None for kind in fields.values()) else None
        leaves = {float: pa.float64(), int: pa.int64(), str: pa.string(), bool: pa.bool_()}
        return next((leaves[leaf] for leaf in leaves if leaf in self._kinds), pa.null())

    def covers(self, values: pa.Array, *, may_lack: bool = False) -> bool:
        """Whether these values of its `arrow_type` tell nothing new, and are surely those that Python would parse."""
        if values.null_count and not (may_lack or None.__class__ in self._kinds):
            return False
        values = values.drop_null()
        if not len(values):
            return True
        if self._items:
            return self._items.covers(values.flatten())
        if self._fields:
            members = zip(self._fields.values(), values.flatten(), strict=True)
            return all(shape.covers(own, may_lack=shape._values < self._objects) for shape, own in members)
        if float in self._kinds or (int in self._kinds and not self._wide):
            return not pc.less(pc.abs(values.cast(pa.float64(), safe=False)), float(EXACT_IN_FLOAT)).false_count
        return True

    def type(self) -> Type:
        """The type of its values, which must all have come from JSON."""
        kind: Type = Nothing()
        if self._as_json:
            kind = Encoded(JSON_CODEC)
        elif self._items:
            kind = Dict(str, self._items.type()) if dict in self._kinds else List(self._items.type())
        elif dict in self._kinds:
            kind = Struct(
                {k: Optional(s.type()) if s._values < self._objects else s.type() for k, s in self._fields.items()}
            )
        elif leaves := [leaf for leaf in (float, int, str, bool) if leaf in self._kinds]:
            kind = as_type(leaves[0])
        return Optional(kind) if None.__class__ in self._kinds else kind


class JsonShapes:
    """Learns the shape of all samples in `survey`. The fields that `text` names are stored as text."""

    def __init__(self, text: Collection[str]) -> None:
        self.text, self.text_found = set(text), set[str]()
        self.free: set[str] = set()
        self.notes: list[str] = []
        self.root = Shape(self, "", 0)

    def survey(self, samples: Iterable[tuple[str, Any]]) -> bool:
        """Sees all samples. Returns False if it must see them again."""
        self.root, self.notes = Shape(self, "", 0), []
        try:
            for place, sample in samples:
                self.root.add(sample, place)
        except _TooManyKeys as error:
            self.free.add(error.args[0])
            return False
        if unknown := self.text - self.text_found:
            raise UsageError(f"--text names {min(unknown)!r}, which no sample has")
        return True
