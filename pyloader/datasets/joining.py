"""Several datasets under one schema: the rows of a `concat`, and the base of a `mix`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pyloader import _core
from pyloader.datasets.blocks import Blocks
from pyloader.datasets.chunk_cache import ChunkCache, Window
from pyloader.datasets.impl import DatasetImpl, Origin
from pyloader.datasets.rows import Runs
from pyloader.errors import SchemaError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.features import ClassNames, common_names
from pyloader.schema.infer import join, settle
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.projection import Indices, projection, with_common_integers, with_common_turning
from pyloader.schema.types import Schema

_DEEP = 64  # Concats that are nested this deep become one.


class JoinedImpl(DatasetImpl):
    """Several datasets whose indices count through them, one after another. `maker` and `names` are for errors."""

    def __init__(
        self, sources: Sequence[DatasetImpl], maker: str, size: int, names: Sequence[str] | None = None
    ) -> None:
        self.inputs, self._maker, self.size, self.names = sources, maker, size, names
        where = f"the datasets of this {maker}"
        try:
            kinds = with_common_integers([source.schema.root for source in sources])
            kind = kinds[0]
            for number, own in enumerate(kinds):
                where = self._called(number)
                kind = settle(join(kind, own))
        except TypeMismatch as mismatch:
            raise mismatch.at(where) from None
        kind = with_common_turning(kind, kinds)
        self.schema = Schema(kind)
        for number, source in enumerate(sources):
            try:
                projection(kind, source.schema.root)
            except LookupError:
                raise SchemaError(
                    f"{self._called(number)} has {source.schema}, and together they need {self.schema}. "
                    "Write them all with that schema"
                ) from None

    def _called(self, number: int) -> str:
        return f"dataset {self.names[number] if self.names else number!r} of this {self._maker}"

    @functools.cached_property
    def traits(self) -> StorageTraits:
        traits = [source.traits for source in self.inputs]
        return StorageTraits(
            sum(t.chunks for t in traits),
            max(t.row_bytes for t in traits),
            max(t.loaded_bytes for t in traits),
            any(t.remote for t in traits),
            max((t.leaps for t in traits), key=len),
            max(t.reach for t in traits),
        )

    @property
    def metadata(self) -> dict[str, Any]:
        first, *others = parts = [source.metadata for source in self.inputs]
        shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
        names = self.class_names(None)
        for key in ("classes", "inner_classes"):
            paths = [path for part in parts if isinstance(part.get(key), dict) for path in part[key] if path in names]
            shared |= {key: {path: names[path] for path in paths}} if paths else {}
        return shared

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        kind = self.schema.root
        return _core.mixture([(one.source_in(caches), projection(kind, one.schema.root)) for one in self.inputs])

    def class_names(self, columns: Sequence[str] | None) -> ClassNames:
        return common_names((self._called(n), one.class_names(columns)) for n, one in enumerate(self.inputs))


class ConcatImpl(JoinedImpl):
    def __init__(self, sources: Sequence[DatasetImpl]) -> None:
        self.inputs = sources
        if max(source.depth for source in sources) >= _DEEP:  # As when a loop adds one dataset at a time.
            self.identity = super().identity  # That of the concats as they were given.
            sources = _spliced(sources)
        super().__init__(sources, "concat", sum(source.size for source in sources))

    def windows(self) -> list[Window]:
        """Its sources take turns in one window."""
        own = super().windows()
        providers = dict.fromkeys(provider for window in own for provider in window.providers)
        return [Window(list(providers), max(window.spill for window in own))]

    def _definition(self) -> list[Any]:
        return ["concat", [source.identity for source in self.inputs]]

    @functools.cached_property
    def runs(self) -> Runs:
        return Runs.joined([source.runs for source in self.inputs])

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks.joined([source.blocks for source in self.inputs])

    def origins(self, indices: Indices) -> Iterator[Origin]:
        starts = np.cumsum([0, *(one.size for one in self.inputs)], dtype=np.uint64)
        order = np.argsort(indices, kind="stable")
        edges = np.searchsorted(indices[order], starts)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            places = order[edges[number] : edges[number + 1]]
            for source, numbers, inner in self.inputs[number].origins(indices[places] - starts[number]):
                yield source, numbers, places[inner]

    def unfiltered(self) -> list[DatasetImpl]:
        return list(dict.fromkeys(whole for one in self.inputs for whole in one.unfiltered()))

    def __repr__(self) -> str:
        return f"concat({self.inputs})"


def _spliced(sources: Sequence[DatasetImpl]) -> list[DatasetImpl]:
    """With its own sources in the place of each concat."""
    return [inner for one in sources for inner in (_spliced(one.inputs) if isinstance(one, ConcatImpl) else [one])]
