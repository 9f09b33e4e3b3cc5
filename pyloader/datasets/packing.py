"""Joins documents and cuts them into rows of one length, for language models."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyloader import _core
from pyloader.base.arguments import integer, join_path
from pyloader.base.ragged import Ragged
from pyloader.datasets import columns
from pyloader.datasets.concatenating import fixed_rows
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import NativeDataset
from pyloader.datasets.rows import Runs
from pyloader.datasets.views import FixedRows
from pyloader.errors import UsageError
from pyloader.origins.origin import Traits
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.projection import Indices
from pyloader.schema.types import Array, List, Schema, Type
from pyloader.store.manifest import digest

_ADDED = ("position_ids", "seq_lens")


def pack(dataset: Any, column: str, length: int, *, separator: int | None = None) -> Pack:
    """Joins a column's documents, each followed by `separator`, and cuts rows of `length` tokens.

    A row is `{column: [length], "position_ids": [length], "seq_lens": List}`. A document that is cut goes on in the
    next row as a sequence of its own, from position 0. Only the last partial row is dropped.
    """
    return Pack(fixed_rows(dataset, "pack", [str(column)]), str(column), length, separator)


def _documents(node: Node, name: str, path: list[int]) -> Iterator[tuple[str, list[int], Node]]:
    """The columns that can be packed."""
    if node.optional:
        return
    if node.kind in ("struct", "tuple"):
        for number, (key, child) in enumerate(zip(node.keys, node.children, strict=True)):
            yield from _documents(child, join_path(name, key), [*path, number])
        return
    items, rank = node.elements, int(node.elements is node)
    if items.dtype and items.dtype.kind in "iu" and len(items.shape) == rank and not items.optional:
        yield name, path, items


class _Column(str):
    """On a pack, `column` is the name of the packed one, and also the method that every dataset has."""

    pack: Pack

    def __call__(self, path: str | int) -> Any:
        return columns.column(self.pack, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Pack(FixedRows):
    """What `pack` returns. Its views have the rows that indexing gives, under any order."""

    _starts: Indices | None = None  # The tokens before each document, where no chunk's offsets tell.

    def __init__(self, dataset: FixedRows, column: str, length: int, separator: int | None) -> None:
        found = {
            name or BARE_COLUMN: (name, path, items)
            for name, path, items in _documents(lay_out(dataset.schema.root), "", [])
        }
        if column not in found or column in _ADDED:
            raise UsageError(
                f"pack needs a column of lists or 1-D arrays of integers, named other than {' or '.join(_ADDED)}. "
                f"{column!r} is not one, and this dataset has: {', '.join(found) or 'none'}"
            )
        name, self._path, items = found[column]
        assert items.dtype
        limits = np.iinfo(items.dtype.carrier)
        vars(self)["column"] = column
        self.dataset, self.length = dataset, integer("length", length, 1, 2**31 - 1)
        self.separator = None if separator is None else integer("separator", separator, limits.min, limits.max)
        shape = (self.length,)
        self._schema = Schema(
            {column: Array(items.dtype.name, shape), "position_ids": Array("int64", shape), "seq_lens": List(int)}
        )
        counts = dataset._origin.counts(None if items.shape else name) if isinstance(dataset, Dataset) else None
        if counts is None:
            self._starts = np.zeros(len(dataset) + 1, np.uint64)
            np.cumsum(columns.lengths(dataset, column) + (separator is not None), out=self._starts[1:].view(np.int64))
            self._tokens = np.diff(self._starts[np.cumsum([0, *dataset._runs.counts])]).tolist()
        else:
            self._tokens = [
                (rows * items.shape[0] if items.shape else tokens) + rows * (separator is not None)
                for rows, tokens in counts
            ]
        self._rows = sum(self._tokens) // self.length

    @property
    def column(self) -> _Column:
        name = _Column(vars(self)["column"])
        name.pack = self
        return name

    @property
    def schema(self) -> Schema:
        return self._schema

    @functools.cached_property
    def identity(self) -> str:
        implied = self._starts is not None or all(one._origin.counts_are_content() for one, _ in self._stored())
        cuts = [] if implied else [self._tokens]  # The windowed order goes by them.
        return digest(["pack", self.dataset.identity, self.column, self.length, self.separator, *cuts])[:32]

    @property
    def _traits(self) -> Traits:
        whole = self.dataset._traits  # Its documents are joined in their own order, wherever they lie.
        return replace(whole, row_bytes=12 * self.length, leaps=("stored", "windowed") if whole.leaps else ())

    @functools.cached_property
    def _runs(self) -> Runs:
        """A row belongs to the chunk that it starts in."""
        ends = [min(self._rows, -(-end // self.length)) for end in itertools.accumulate(self._tokens, initial=0)]
        return Runs([end - start for start, end in itertools.pairwise(ends) if end > start])

    def _narrowed(self, kind: Type) -> NativeDataset:
        return self

    def __len__(self) -> int:
        return self._rows

    def _recipe(self) -> _core.Recipe:
        return _core.chunks_recipe(self._tokens, self.length)

    def _open(self) -> _core.Source:
        stored, row = (_core.CompiledSchema(lay_out(schema.root)) for schema in (self.dataset.schema, self._schema))
        separator = None if self.separator is None else self.separator % 2**64
        return _core.packer(self.dataset._source, stored, self._path, row, self._tokens, separator, self._starts)

    def _stored(self) -> Iterator[tuple[Dataset, int]]:
        return ((stored, more + 2) for stored, more in self.dataset._stored())

    def __repr__(self) -> str:
        return f"pack({self.dataset}, {self.column!r}, {self.length}, separator={self.separator})"


def cu_seqlens(batch: Mapping[str, Any]) -> tuple[torch.Tensor, int]:
    """For a batch of packed rows, or a piece of one: flat int32 offsets of its documents, and the longest's length.

    The offsets are on the device of `position_ids`. With `keep_on_host=["seq_lens"]`, this never waits for the device.
    """
    lengths = batch.get("seq_lens") if isinstance(batch, Mapping) else None
    if not isinstance(lengths, Ragged):
        raise UsageError('cu_seqlens takes a batch of a packed dataset, which has a Ragged "seq_lens"')
    values = lengths.values
    offsets = torch.nn.functional.pad(values.cumsum(0, dtype=torch.int32), (1, 0))
    device = next(
        (v.device for v in (batch.get("position_ids"), *batch.values()) if isinstance(v, torch.Tensor)), values.device
    )
    return offsets.to(device, non_blocking=offsets.is_cpu), int(values.max()) if len(values) else 0
