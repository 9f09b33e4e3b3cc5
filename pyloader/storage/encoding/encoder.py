"""Checks samples against a schema, or infers one, and holds them as columns."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import SchemaError
from pyloader.schema.arrow import from_buffers
from pyloader.schema.coerce import coerce_inferred
from pyloader.schema.infer import join, sentence, type_of
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.types import Struct, Type, check_limits, count_fields, required
from pyloader.storage.encoding.widen import widen

_MOST_FIELDS_TOGETHER = 16  # In a wider dict, each field widens by itself, at a cost that the others do not add to.


class _Run(NamedTuple):
    """The rows added since the type last widened. Widening makes a new one, and so cannot be left half done."""

    type: Type
    builder: Any
    node: Node | None = None
    fields: Mapping[str, _Run] = {}  # In place of `node`, if each has a builder of its own.
    before: _Run | None = None
    other_bytes: int = 0  # What the earlier runs hold, those of the fields included.


class Encoder:
    """Collects samples as columns. When inferring, the type widens whenever a sample does not fit it."""

    def __init__(self, kind: Type, *, inferring: bool) -> None:
        self.inferring = inferring
        self._sealed: list[tuple[pa.Array, Type]] = []
        self._sealed_bytes = 0
        self._run = self._new_run(kind, None)

    @property
    def type(self) -> Type:
        return self._run.type

    @property
    def held_bytes(self) -> int:
        return int(self._run.builder.bytes + self._run.other_bytes + self._sealed_bytes)

    @property
    def empty(self) -> bool:
        return not (self._sealed or self._run.builder.rows or self._run.before)

    def append(self, sample: object) -> int:
        """Stores the whole sample, or raises and changes nothing. Returns the bytes now held."""
        narrower = self._run
        try:
            return narrower.builder.append(sample) + narrower.other_bytes + self._sealed_bytes  # type: ignore[no-any-return]
        except TypeMismatch:
            if not self.inferring:
                raise
        wider, nests = self._widened(narrower, sample)
        if nests:
            _check_limits(wider.type)
        rows, self._run = wider.builder.rows, wider
        try:
            wider.builder.append(sample)
        finally:
            if wider.builder.rows == rows:
                self._run = narrower
        return self.held_bytes

    def widen_to(self, kind: Type) -> None:
        _check_limits(kind)
        self._run = self._new_run(kind, self._run)

    def _new_run(self, kind: Type, last: _Run | None) -> _Run:
        before = last if last is None or last.builder.rows else last.before
        other_bytes = before.builder.bytes + before.other_bytes if before else 0
        if self.inferring and isinstance(kind, Struct) and count_fields(kind) > _MOST_FIELDS_TOGETHER:
            fields = {key: self._new_run(field, None) for key, field in kind.fields.items()}
            return _Run(kind, _builders(kind, fields, 0), None, fields, before, other_bytes)
        node = lay_out(kind, "inferring" if self.inferring else "stored")
        return _Run(kind, _core.Builder(_core.CompiledSchema(node)), node, {}, before, other_bytes)

    def _widened(self, run: _Run, value: Any) -> tuple[_Run, bool]:
        """A run that has room for the value, and whether its type may have more fields or levels."""
        try:
            keys = run.builder.misfits(value) if run.fields else ()
        except TypeMismatch:
            keys = ()
        if not keys:
            kind = join(run.type, type_of(value))
            return self._new_run(kind, run), bool(required(kind).children())
        fields, other_bytes, nests = dict(run.fields), run.other_bytes, False
        for key in keys:
            try:
                fields[key], nested = self._widened(run.fields[key], value[key])
            except TypeMismatch as mismatch:
                raise mismatch.enclose(key) from None
            nests |= nested
            other_bytes += fields[key].other_bytes - run.fields[key].other_bytes
        assert isinstance(run.type, Struct)
        kind = run.type.replacing({key: fields[key].type for key in keys})
        return _Run(kind, _builders(kind, fields, run.builder.rows), None, fields, run.before, other_bytes), nests

    def extend(self, samples: pa.Array) -> None:
        """Adds samples that have the current type."""
        self._seal()
        self._sealed.append((samples, self.type))
        self._sealed_bytes += samples.nbytes

    def _seal(self) -> None:
        if self._run.builder.rows or self._run.before:
            self._sealed_bytes = self.held_bytes
            self._sealed += _finish(self._run)
            self._run = _emptied(self._run)

    def take(self) -> pa.Array:
        """All samples held, of which there must be some, in the current type."""
        self._seal()
        parts, self._sealed, self._sealed_bytes = self._sealed, [], 0
        return _joined(parts, self.type)


def _check_limits(kind: Type) -> None:
    try:
        check_limits(kind, stored=True)
    except SchemaError as error:
        raise TypeMismatch("a sample within the limits", "a larger one", sentence(error)) from None


def _builders(kind: Type, fields: Mapping[str, _Run], rows: int) -> _core.FieldBuilders:
    builders = [field.builder for field in fields.values()]
    return _core.FieldBuilders(tuple(fields), builders, functools.partial(coerce_inferred, kind), rows)


def _finish(run: _Run | None) -> list[tuple[pa.Array, Type]]:
    """The rows of this run and of those before it, in order."""
    parts = []
    while run:
        if run.builder.rows and run.node:
            parts.append((from_buffers(run.node, iter(run.builder.finish())), run.type))
        elif run.builder.rows:
            columns = [_joined(_finish(field), field.type) for field in run.fields.values()]
            parts.append((pa.StructArray.from_arrays(columns, list(run.fields)), run.type))
        run = run.before
    return parts[::-1]


def _emptied(run: _Run) -> _Run:
    """An empty run of the same type. It keeps the builders, which have reserved room for as much again."""
    if run.node:
        return _Run(run.type, run.builder, run.node)
    fields = {key: _emptied(field) for key, field in run.fields.items()}
    return _Run(run.type, _builders(run.type, fields, 0), None, fields)


def _joined(parts: list[tuple[pa.Array, Type]], kind: Type) -> pa.Array:
    arrays = [part if own is kind else widen(part, own, kind) for part, own in parts]
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
