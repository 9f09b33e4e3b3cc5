"""Checks samples against a schema, or infers one, and holds them as columns."""

from __future__ import annotations

from pyloader import _core
from pyloader.base.arrow import pa
from pyloader.errors import SchemaError
from pyloader.schema.arrow import from_buffers
from pyloader.schema.infer import join, sentence, type_of
from pyloader.schema.layout import lay_out
from pyloader.schema.misfit import Misfit
from pyloader.schema.types import Type, check_limits
from pyloader.write.widen import widen


class Encoder:
    """When inferring, the type widens whenever a sample does not fit it."""

    def __init__(self, kind: Type, *, inferring: bool) -> None:
        self.inferring = inferring
        self._sealed: list[tuple[pa.Array, Type]] = []
        self._sealed_bytes = 0
        self._adopt(kind)

    @property
    def held_bytes(self) -> int:
        return self._builder.bytes + self._sealed_bytes

    @property
    def empty(self) -> bool:
        return not self._sealed and not self._builder.rows

    def _adopt(self, kind: Type) -> None:
        self.type = kind
        self._node = lay_out(kind, "inferring" if self.inferring else "stored")
        self._builder = _core.Builder(_core.CompiledSchema(self._node))

    def append(self, sample: object) -> int:
        """Stores the whole sample, or raises `Misfit` and changes nothing. Returns the bytes now held."""
        try:
            return self._builder.append(sample) + self._sealed_bytes
        except Misfit:
            if not self.inferring:
                raise
        narrower = self.type
        self.widen_to(join(narrower, type_of(sample)))
        try:
            return self._builder.append(sample) + self._sealed_bytes
        except BaseException:
            self._adopt(narrower)
            raise

    def widen_to(self, kind: Type) -> None:
        try:
            check_limits(kind)
        except SchemaError as error:
            raise Misfit("a sample within the limits", "a larger one", sentence(error)) from None
        self._seal()
        self._adopt(kind)

    def extend(self, samples: pa.Array) -> None:
        """Adds samples that have the current type."""
        self._seal()
        self._sealed.append((samples, self.type))
        self._sealed_bytes += samples.nbytes

    def _seal(self) -> None:
        if self._builder.rows:
            self._sealed_bytes += self._builder.bytes
            self._sealed.append((from_buffers(self._node, iter(self._builder.finish())), self.type))

    def take(self) -> pa.Array:
        """All samples held, of which there must be some, in the current type."""
        self._seal()
        parts = [widen(part, old, self.type) for part, old in self._sealed]
        self._sealed, self._sealed_bytes = [], 0
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
