"""Draws rows from several datasets, by weight."""

from __future__ import annotations

import functools
import json
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, SupportsIndex

from pyloader import _core
from pyloader.base.arguments import integer
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.mapping import Mapped, check_unmapped
from pyloader.datasets.native import NativeDataset, check_native
from pyloader.errors import SchemaError, UsageError
from pyloader.order.epochs import Subject
from pyloader.origins.features import ClassNames, common_names
from pyloader.origins.find import is_table
from pyloader.origins.hugging_face import is_dataset
from pyloader.origins.origin import Traits
from pyloader.schema.infer import join, settle
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.misfit import Misfit
from pyloader.schema.serial import UPRIGHT, from_json, to_json
from pyloader.schema.types import Schema, Type
from pyloader.store.manifest import digest


def mix(
    datasets: Iterable[Any],
    weights: Iterable[float] | None = None,
    *,
    length: int | None = None,
) -> Mix:
    """Draws rows by weight, by default in proportion to size, for `length` rows an epoch, by default the sum.

    A source that runs out starts a new, reshuffled pass. To weight by tokens, mix packed datasets.
    """
    if isinstance(datasets, NativeDataset | str | os.PathLike) or is_table(datasets) or is_dataset(datasets):
        raise UsageError("mix takes a list of datasets")
    datasets = list(datasets) if not isinstance(datasets, Mapped) else [datasets]
    for source in datasets:
        check_unmapped(source, "mix")
    sources = [source if isinstance(source, NativeDataset) else Dataset(source) for source in datasets]
    for source in sources:
        check_native(source, "mix")
    sizes = [len(source) for source in sources]
    shares = list(sizes if weights is None else weights)
    if (
        len(shares) != len(sources)
        or not all(isinstance(w, numbers.Real) and 0 <= w < math.inf for w in shares)
        or not any(shares)
    ):
        raise UsageError(
            f"mix needs a weight of 0 or more for each of its {len(sources)} datasets, not all 0; it got {shares}"
        )
    for number, (share, size) in enumerate(zip(shares, sizes, strict=True)):
        if share and not size:
            raise UsageError(f"dataset {number} of this mix is empty, and has the weight {share}")
    total = sum(sizes) if length is None else integer("length", length, 1, 2**56)
    return Mix(sources, _quotas([Fraction(w if isinstance(w, int) else float(w)) for w in shares], total))


def _quotas(weights: list[Fraction], total: int) -> list[int]:
    """By largest remainder; the earlier source wins a tie."""
    whole = sum(weights)
    exact = [weight * total / whole for weight in weights]
    quotas = [math.floor(share) for share in exact]
    for number in sorted(range(len(exact)), key=lambda n: quotas[n] - exact[n])[: total - sum(quotas)]:
        quotas[number] += 1
    return quotas


class Mix(NativeDataset):
    """What `mix` returns. Indexing it gives the draws of epoch 0, unshuffled.

    Attributes:
        quotas: The rows that each source gives to an epoch.
    """

    _labels_agree = False

    def __init__(self, sources: list[NativeDataset], quotas: list[int]) -> None:
        self.sources, self.quotas = sources, quotas
        kind = sources[0].schema.root
        for number, source in enumerate(sources):
            try:
                kind = settle(join(kind, source.schema.root))
            except Misfit as misfit:
                raise SchemaError(f"{misfit.at(f'dataset {number} of this mix')}") from None
        self._schema = Schema(kind := _turned_alike(kind, [source.schema.root for source in sources]))
        self._columns = []
        for number, source in enumerate(sources):
            try:
                self._columns.append(list(_column_numbers(lay_out(kind), lay_out(source.schema.root), 0)))
            except LookupError:
                raise SchemaError(
                    f"dataset {number} of this mix has {source.schema}, and together they need {self._schema}. "
                    "Write them all with that schema"
                ) from None

    @property
    def schema(self) -> Schema:
        return self._schema

    @functools.cached_property
    def identity(self) -> str:
        return digest(["mix", [source.identity for source in self.sources], self.quotas])[:32]

    @functools.cached_property
    def _traits(self) -> Traits:
        traits = [source._traits for source in self.sources]
        return Traits(
            sum(t.chunks for t in traits),
            max(t.row_bytes for t in traits),
            max(t.loaded_bytes for t in traits),
            any(t.remote for t in traits),
        )

    def __len__(self) -> int:
        return sum(self.quotas)

    def _subject(self) -> Subject:
        return replace(super()._subject(), redraws=True)

    def _recipe(self) -> _core.Recipe:
        return _core.mix_recipe([source._recipe() for source in self.sources], self.quotas)

    def _open(self) -> _core.Source:
        parts = [
            (s._source, [] if columns == sorted(columns) else columns)
            for s, columns in zip(self.sources, self._columns, strict=True)
        ]
        return _core.mixture(_core.CompiledSchema(lay_out(self._schema.root)), parts)

    def _stored(self) -> Iterator[tuple[Dataset, int]]:
        for source in self.sources:
            yield from source._stored()

    def _class_names(self, columns: Sequence[str] | None) -> ClassNames:
        return common_names(
            (f"dataset {n} of this mix", one._class_names(columns)) for n, one in enumerate(self.sources)
        )

    def _samples(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        if not self._labels_agree:
            self._class_names(None)
            self._labels_agree = True
        schedule = _core.Schedule(self._recipe())
        return self._read([schedule.deal(self._position(index))[0][0] for index in indices])

    def __repr__(self) -> str:
        return f"mix({self.sources}, quotas={self.quotas})"


def _turned_alike(kind: Type, sources: list[Type]) -> Type:
    """One decoder serves all sources, so images are turned by their EXIF only if those of each are."""
    if len({json.dumps(to_json(source)).count(UPRIGHT) for source in sources}) == 1:
        return kind
    return from_json(json.loads(json.dumps(to_json(kind)).replace(UPRIGHT, "")))


def _count(node: Node) -> int:
    return 1 + sum(map(_count, node.children))


def _column_numbers(wanted: Node, own: Node, first: int) -> Iterator[int]:
    """For each column of the mix, the source's number for it. Their fields may be in another order."""
    if (wanted.kind, wanted.dtype) != (own.kind, own.dtype) or (wanted.dtype and wanted.shape != own.shape):
        raise LookupError
    yield first
    starts = [first + 1]
    for child in own.children:
        starts.append(starts[-1] + _count(child))
    for number, child in enumerate(wanted.children):
        place = own.keys.index(wanted.keys[number]) if wanted.keys else number
        yield from _column_numbers(child, own.children[place], starts[place])
