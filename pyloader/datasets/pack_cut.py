"""Joins documents end to end, and cuts them into rows of one length."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyloader import _core
from pyloader.datasets.blocks import Blocks
from pyloader.datasets.chunk_cache import ChunkCache, Window
from pyloader.datasets.impl import DatasetImpl, StoredImpl
from pyloader.datasets.pack_base import PackedImpl
from pyloader.datasets.rows import Runs
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.schema.projection import Indices


class PackImpl(PackedImpl):
    overlap_from = "pack"

    def __init__(self, dataset: DatasetImpl, names: Sequence[str], length: int, separator: Any) -> None:
        super().__init__(dataset, names, length, separator, None)
        self._starts: Indices | None = None  # The tokens before each document, where no chunk's offsets tell.
        path, items = self._paths[self.columns[0]], self._items
        counted = None if items.shape else self.columns[0] if path else ""
        counts = dataset.provider.counts(counted) if isinstance(dataset, StoredImpl) else None
        if counts is None:
            self._starts = np.zeros(dataset.size + 1, np.uint64)
            np.cumsum(self._document_sizes(), out=self._starts[1:].view(np.int64))
            self._tokens = np.diff(self._starts[np.cumsum([0, *dataset.runs.counts])]).tolist()
        else:
            if self._beside:
                self._document_sizes()  # It compares the columns.
            self._tokens = [
                (rows * items.shape[0] if items.shape else tokens) + rows * (separator is not None)
                for rows, tokens in counts
            ]
        self.size = sum(self._tokens) // self.length
        if not self.size:
            raise UsageError(
                f"this pack would be empty: {dataset} has {sum(self._tokens)} tokens in {self.columns[0]!r}, and a row "
                f"takes {self.length}. Lower length, or pass split=False to pad the row"
            )

    def _definition(self) -> list[Any]:
        implied = self._starts is not None or all(leaf.provider.counts_are_content() for leaf in self.leaves())
        cuts = [] if implied else [self._tokens]  # The windowed order goes by them.
        separator = repr(self.separator) if self._beside else self.separator
        return ["pack", self.dataset.identity, self._named, self.length, separator, *cuts]

    @property
    def traits(self) -> StorageTraits:
        whole = self.dataset.traits  # Its documents are joined in their own order, wherever they lie.
        return replace(whole, row_bytes=self._row_bytes, leaps=("stored", "windowed", "striped") if whole.leaps else ())

    @functools.cached_property
    def runs(self) -> Runs:
        """A row belongs to the chunk that it starts in."""
        ends = [min(self.size, -(-end // self.length)) for end in itertools.accumulate(self._tokens, initial=0)]
        return Runs([end - start for start, end in itertools.pairwise(ends) if end > start])

    @functools.cached_property
    def blocks(self) -> Blocks:
        documents, rows = self.dataset.blocks, self.runs.counts
        row_bytes = self.length * sum(dtype.size for dtype in self._dtypes.values())
        cut = Blocks.cut(rows, [count * row_bytes for count in rows], whole=documents.whole)
        return replace(cut, block_bytes=documents.block_bytes, chained=True) if cut.whole else cut

    def recipe(self, striped: bool = False) -> _core.Recipe:
        return super().recipe(striped) if striped else _core.chunks_recipe(self._tokens, self.length)

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        return _core.packer(self.dataset.source_in(caches), self.packing(), self._tokens, self._starts)

    def windows(self) -> list[Window]:
        return [window._replace(spill=window.spill + 2) for window in self.dataset.windows()]
