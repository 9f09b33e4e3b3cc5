"""Checks samples against a schema, or infers one, and holds them as columns."""

from __future__ import annotations

import pyarrow as pa

from pyloader import _core
from pyloader.errors import SchemaError
from pyloader.schema.arrow import from_buffers
from pyloader.schema.infer import join, settle, type_of
from pyloader.schema.layout import lay_out
from pyloader.schema.misfit import Misfit
from pyloader.schema.types import Nothing, Type, check_limits
from pyloader.write.widen import widen


class Encoder:
    """Without a declared type, the type starts as `Nothing` and widens whenever a sample does not fit."""

    def __init__(self, declared: Type | None) -> None:
        self.inferring = declared is None
        self._sealed: list[tuple[pa.Array, Type]] = []
        self.sealed_bytes = 0
        self._adopt(declared or Nothing())

    def _adopt(self, kind: Type) -> None:
        self.type = kind
        self._node = lay_out(kind, "inferring" if self.inferring else "stored")
        self.builder = _core.Builder(_core.CompiledSchema(self._node))

    def append(self, sample: object) -> int:
        """Stores the whole sample, or raises `Misfit` and changes nothing. Returns the bytes now held."""
        try:
            return self.builder.append(sample) + self.sealed_bytes
        except Misfit:
            if not self.inferring:
                raise
        wider = self.widened(type_of(sample))
        self.seal()
        narrower = self.type
        self._adopt(wider)
        try:
            return self.builder.append(sample) + self.sealed_bytes
        except BaseException:
            self._adopt(narrower)
            raise

    def widened(self, other: Type) -> Type:
        wider = join(self.type, other)
        try:
            check_limits(wider)
        except SchemaError as error:
            raise Misfit("a sample within the limits", "a larger one", str(error).capitalize()) from None
        return wider

    def seal(self) -> None:
        if self.builder.rows:
            self.sealed_bytes += self.builder.bytes
            self._sealed.append((from_buffers(self._node, iter(self.builder.finish())), self.type))

    def take(self) -> tuple[pa.Array, Type] | None:
        """All samples held, and their type."""
        self.seal()
        kind = settle(self.type)
        parts = [widen(part, old, kind) for part, old in self._sealed]
        self._sealed, self.sealed_bytes = [], 0
        if not parts:
            return None
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts), kind
