"""Packs whole examples into rows of one length."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._core import Grouping
from pyloader._util.arguments import one_of
from pyloader.datasets.blocks import Blocks
from pyloader.datasets.chunk_cache import ChunkCache
from pyloader.datasets.grouping import Grouped, fields_in, grouped_source
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.native import position_in
from pyloader.datasets.pack_base import Pack, PackedImpl
from pyloader.datasets.rows import Runs
from pyloader.datasets.views import FixedRows
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.features import ClassNames
from pyloader.schema.media import Media
from pyloader.schema.types import Array, List, Schema, members, required

# Small chunks are packed together, until they fill this many rows or would pass this size.
_ENOUGH_ROWS, _MOST_BYTES = 1024, 32 << 20
_MOST_DOCUMENTS = 1 << 16
_LABELS, _IGNORED = "labels", -100


class WholePack(Pack):
    """What `pack` returns with `split=False`.

    Attributes:
        overlong: The indices of the examples that were truncated or dropped.
    """

    _dataset_impl: WholePackImpl

    def __init__(self, dataset: FixedRows, impl: WholePackImpl) -> None:
        super().__init__(dataset, impl)
        self.too_long, self.overlong = impl.too_long, impl.overlong

    def examples(self, row: int) -> list[int]:
        """The indices of a row's examples, in their order."""
        impl, position = self._dataset_impl, position_in(self, row)
        return list(impl.documents[impl.starts[position] : impl.starts[position + 1]].tolist())


class WholePackImpl(PackedImpl):
    """The examples of a row come from one *block*: a few neighbouring chunks."""

    def __init__(
        self,
        dataset: DatasetImpl,
        names: Sequence[str],
        length: int,
        separator: Any,
        pad: Any,
        too_long: str,
        keep: Sequence[str] = (),
    ) -> None:
        one_of("too_long", too_long, ("raise", "truncate", "drop"))
        super().__init__(dataset, names, length, separator, 0 if pad is None else pad)
        self._pad_in_identity = self.pad  # Stored states have it, without the padding that labels get by default.
        if self._beside and not isinstance(self.pad, dict):
            self.pad = self._for_each_column(self.pad, in_masks=0)
        self._ignore_padded_labels(pad)
        sizes = self._document_sizes()
        self.too_long, self.overlong = too_long, np.flatnonzero(sizes > self.length)
        if too_long == "raise" and len(self.overlong):
            first = self.overlong[0]
            raise UsageError(
                f"sample {first} of {dataset} has {sizes[first]} tokens in {names[0]!r}"
                f"{', with its separator' * (separator is not None)}, and a row has room for {self.length}. "
                f'{len(self.overlong)} in all are too long: raise length, or pass too_long="truncate" or "drop"'
            )
        self._kept: dict[str, Grouped] = {}
        for name in keep:
            self._keep(name)
        for row in np.flatnonzero(sizes == 0)[: bool(keep)]:
            raise UsageError(
                f"sample {row} has no tokens in {names[0]!r}, so no row would have what it has in {keep[0]!r}. Leave "
                f"such samples out, with dataset.select(np.flatnonzero(dataset.lengths({names[0]!r})))"
            )
        sizes[self.overlong] = self.length if too_long == "truncate" else 0
        if not sizes.any():
            raise UsageError(
                f"this pack would be empty: all {len(sizes)} samples of {dataset} are longer than {self.length}. "
                'Raise length, or pass too_long="truncate"'
                if len(self.overlong) == len(sizes) > 0
                else f"this pack would be empty: {dataset} has no sample of 1 to {self.length} tokens in {names[0]!r}"
            )

        runs = dataset.runs
        indices = np.arange(len(sizes), dtype=np.uint64) if runs.by_chunk is None else runs.by_chunk
        sizes = sizes if runs.by_chunk is None else sizes[runs.by_chunk]
        documents, counts, self._reach = [indices[:0]], [], 1
        for begin, end, chunks in _blocks(runs.counts, sizes, self.length, dataset.traits.row_bytes):
            if len(kept := begin + np.flatnonzero(sizes[begin:end])):
                rows = _core.best_fit(sizes[kept].view(np.uint64), self.length).view(np.int64)
                documents.append(indices[kept[np.argsort(rows, kind="stable")]])
                counts.append(np.bincount(rows))
                self._reach = max(self._reach, chunks)
        self.documents, self._blocks = np.concatenate(documents), list(map(len, counts))
        self.starts = np.cumsum(np.concatenate([[0], *counts]), dtype=np.uint64)
        self.size = len(self.starts) - 1

    def _keep(self, name: str) -> None:
        field = fields_in(self.dataset.schema.root, name, "keep")[0]
        if field.name != name:
            raise UsageError(f"keep takes the fields inside {name!r}, such as {field.name!r}")
        if name in self.schema.keys():  # noqa: SIM118
            raise UsageError(f"keep names {name!r}, which a packed row has already")
        own = required(field.type)
        joins = isinstance(own, List) or (isinstance(own, Array) and own.ragged)
        if (joins or isinstance(own, Media)) and self.too_long == "truncate" and len(self.overlong):
            raise UsageError(
                f"sample {self.overlong[0]} would be truncated, and then no longer fit what it has in {name!r}. Pass "
                'too_long="drop", or raise length'
            )
        kind = (
            List(own.item)
            if isinstance(own, List)
            else own
            if joins
            else List(own if isinstance(own, Media) else field.type)
        )
        self._kept[name] = Grouped(Grouping.joined if joins else Grouping.listed, name)
        self.schema = Schema({**(members(self.schema.root) or {}), name: kind})

    def class_names(self, columns: Sequence[str] | None) -> ClassNames:
        return self.dataset.class_names([name for name in self._kept if columns is None or name in columns])

    def _ignore_padded_labels(self, given: Any) -> None:
        """Keeps a loss from counting the padding. One number is meant for the tokens, if labels can do without it."""
        if _LABELS not in self.columns or (isinstance(given, Mapping) and _LABELS in given):
            return
        dtype, has_number = self._dtypes[_LABELS], given is not None and not isinstance(given, Mapping)
        if dtype.kind not in "ub" and (self._beside or not has_number):
            self.pad = {**self.pad, _LABELS: _IGNORED} if self._beside else _IGNORED
        elif not has_number:
            raise UsageError(
                f"pack pads {_LABELS!r} with {_IGNORED}, which a loss ignores, and these are {dtype.name}. Store them "
                f'with a signed type, or say what to pad them with, as in pad={{"{_LABELS}": 0}}'
            )

    def _definition(self) -> list[Any]:
        tables = [hashlib.sha256(table.data).hexdigest() for table in (self.documents, self.starts)]
        constants = repr([self.separator, self._pad_in_identity])
        return ["whole", self.dataset.identity, self.columns, self.length, constants, tables, self._blocks]

    @property
    def traits(self) -> StorageTraits:
        whole = self.dataset.traits
        leaps = whole.leaps if "windowed" in whole.leaps else ()  # It goes chunk by chunk.
        reach = whole.reach * self._reach
        row_bytes = self._row_bytes + bool(self._kept) * whole.row_bytes * len(self.documents) / self.size
        return replace(whole, chunks=len(self._blocks), row_bytes=row_bytes, leaps=leaps, reach=reach)

    @property
    def runs(self) -> Runs:
        return Runs(self._blocks)

    @property
    def blocks(self) -> Blocks:
        """A row's examples lie anywhere in its block."""
        documents = self.dataset.blocks
        each = documents.block_bytes * len(documents) / len(self._blocks)
        return Blocks(self._blocks, [1] * len(self._blocks), each, self._row_bytes, whole=True)

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        packing, truncates = self.packing(), self.too_long == "truncate"
        examples = self.dataset.source_in(caches)
        rows = _core.whole_packer(examples, packing, self.documents, self.starts, truncates)
        if not self._kept:
            return rows
        groups, stored = [_core.listed_groups(self.documents, self.starts)], self.dataset.schema.root
        return grouped_source((rows, self._packed), (examples, stored), groups, self._kept, self.schema.root)


def _blocks(
    counts: Sequence[int], sizes: NDArray[np.int64], length: int, row_bytes: float
) -> Iterator[tuple[int, int, int]]:
    """Where each begins and ends among the documents, which go chunk by chunk, and how many chunks it has."""
    begin = end = chunks = tokens = 0
    for count, following in itertools.pairwise([*counts, 0]):
        tokens, end, chunks = tokens + int(sizes[end : end + count].sum()), end + count, chunks + 1
        if not following or tokens >= _ENOUGH_ROWS * length or (end + following - begin) * row_bytes > _MOST_BYTES:
            parts = -(-(end - begin) // _MOST_DOCUMENTS)
            edges = [begin + (end - begin) * part // parts for part in range(parts + 1)]
            yield from ((first, last, chunks) for first, last in itertools.pairwise(edges))
            begin, chunks, tokens = end, 0, 0
