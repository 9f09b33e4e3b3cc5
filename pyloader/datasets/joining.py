"""Several datasets under one schema: what `concat` and `mix` share."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from pyloader import _core
from pyloader.datasets.native import NativeDataset
from pyloader.errors import SchemaError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.features import ClassNames, common_names
from pyloader.schema.infer import join, settle
from pyloader.schema.misfit import Misfit
from pyloader.schema.projection import projection, with_common_integers, with_common_turning, within
from pyloader.schema.types import Schema, Type


class Joined(NativeDataset):
    """Its indices count through its sources, one after another."""

    _maker: str
    _stand_ins: Sequence[Any] = ()  # With the rows of the sources, and read in their place.
    names: Sequence[str] | None = None

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources = list(sources)
        try:
            kinds = with_common_integers([source.schema.root for source in sources])
        except Misfit as misfit:
            raise SchemaError(f"{misfit.at(f'the datasets of this {self._maker}')}") from None
        kind = kinds[0]
        for number, own in enumerate(kinds):
            try:
                kind = settle(join(kind, own))
            except Misfit as misfit:
                raise SchemaError(f"{misfit.at(self._called(number))}") from None
        self._schema = Schema(kind := with_common_turning(kind, kinds))
        for number, source in enumerate(sources):
            try:
                projection(kind, source.schema.root)
            except LookupError:
                raise SchemaError(
                    f"{self._called(number)} has {source.schema}, and together they need {self._schema}. "
                    "Write them all with that schema"
                ) from None

    def _called(self, number: int) -> str:
        return f"dataset {self.names[number] if self.names else number!r} of this {self._maker}"

    @property
    def schema(self) -> Schema:
        return self._schema

    @functools.cached_property
    def _traits(self) -> StorageTraits:
        traits = [source._traits for source in self.sources]
        return StorageTraits(
            sum(t.chunks for t in traits),
            max(t.row_bytes for t in traits),
            max(t.loaded_bytes for t in traits),
            any(t.remote for t in traits),
            max((t.leaps for t in traits), key=len),
            max(t.reach for t in traits),
        )

    @property
    def _inputs(self) -> Sequence[NativeDataset]:
        return self.sources

    @property
    def _index_range(self) -> int:
        return sum(source._index_range for source in self.sources)

    @property
    def _metadata(self) -> dict[str, Any]:
        first, *others = parts = [source._metadata for source in self.sources]
        shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
        names = self._class_names(None)
        for key in ("classes", "inner_classes"):
            paths = [path for part in parts if isinstance(part.get(key), dict) for path in part[key] if path in names]
            shared |= {key: {path: names[path] for path in paths}} if paths else {}
        return shared

    @property
    def _read_from(self) -> Sequence[Any]:
        return self._stand_ins or self.sources

    def _open(self) -> _core.Source:
        return _core.mixture([(one._source, projection(self._schema.root, one.schema.root)) for one in self._read_from])

    def _narrowed(self, kind: Type) -> NativeDataset:
        sources = [source._narrowed(within(kind, source.schema.root)) for source in self._read_from]
        narrow: NativeDataset = self._with(_stand_ins=sources, _schema=Schema(kind))
        return narrow

    def _stored(self) -> Iterator[tuple[Any, int]]:
        for source in self._read_from:
            yield from source._stored()

    def _class_names(self, columns: Sequence[str] | None) -> ClassNames:
        return common_names((self._called(n), one._class_names(columns)) for n, one in enumerate(self.sources))
