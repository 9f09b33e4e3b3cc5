"""What the rest of the package knows of a dataset.

Users see and subclass `Dataset`, views, mixes and packs, so those classes have few members. Each holds a `DatasetImpl`,
which `native.impl_of` gives. These form a tree whose leaves have the providers, and which opens as the engine's source.
"""

from __future__ import annotations

import abc
import copy
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pyloader import _core
from pyloader.datasets.blocks import Blocks, most_lanes
from pyloader.datasets.chunk_cache import ChunkCache, Window, caches_for, largest_sum
from pyloader.datasets.rows import Runs
from pyloader.formats.provider import LONG_ROW_BYTES, ChunkProvider, StorageTraits
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.schema.features import ClassNames, in_metadata
from pyloader.schema.layout import lay_out
from pyloader.schema.projection import Column, Indices, columns_of, within
from pyloader.schema.reader import SampleReader
from pyloader.schema.types import Schema, Type
from pyloader.storage.manifest import digest

FULL_ORDER_BYTES = 512_000_000  # Up to this, "auto" shuffles fully. Loaded chunks then fit the default memory_bytes.
_EXACT_ADVICE = ". If it was saved on an exact split, as is every split of an earlier release, give split exact=True"
OVERLAP_KEY = "overlap_from"  # In the metadata of rows that were stored: their `overlap_from`.
OVERLAPS = ("pack", "windows", "weighted", "mix")
_NOT_COPIED = ("_opened", "_own_source", "blocks", "caches", "_choice", "known_columns", "_unselected")

Origin = tuple["DatasetImpl", Indices, Any]  # A source, rows' numbers in it, and their places among those asked for.


class _Opened(NamedTuple):
    process: int
    source: _core.Source
    reader: SampleReader
    draws: _core.Schedule | None  # Those of epoch 0, if each epoch has other rows.


class DatasetImpl(abc.ABC):
    """The rows of a dataset. The defaults here suit one that has the samples of its only input."""

    schema: Schema
    size: int
    inputs: Sequence[DatasetImpl] = ()  # The datasets that it was made from.
    redrawn_by = ""  # The function that made it, if each epoch has other rows. Indexing then gives those of epoch 0.
    splits: tuple[str, ...] = ()  # For each split after its inputs: "exact" or "keyed", and maybe " by group".
    _opened: _Opened | None = None
    _labels_agree = False

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the content, which resume states are matched to."""
        return digest(self._definition())[:32]

    @functools.cached_property
    def depth(self) -> int:
        """The levels of datasets behind it."""
        return max((one.depth + 1 for one in self.inputs), default=0)

    @functools.cached_property
    def known_columns(self) -> dict[str, Column]:
        return columns_of(self.schema.root)

    def _definition(self) -> list[Any]:
        """All that decides its rows, as JSON. Only a dataset that is made from others has this."""
        raise NotImplementedError

    @property
    @abc.abstractmethod
    def traits(self) -> StorageTraits: ...

    @abc.abstractmethod
    def open(self, caches: list[ChunkCache]) -> _core.Source:
        """A new source for the engine, which keeps its loaded chunks in these caches."""

    @property
    def runs(self) -> Runs:
        """How its rows lie in chunks. Only a dataset that has the same rows in every epoch has this."""
        raise NotImplementedError

    @property
    def blocks(self) -> Blocks:
        """The same for the striped order."""
        raise NotImplementedError

    def recipe(self, striped: bool = False) -> _core.Recipe:
        """What the engine makes each epoch's order from. With lanes, that is windowed unless it is `striped`."""
        return self.blocks.recipe() if striped else _core.chunks_recipe(self.runs.counts, 0, self.runs.by_chunk)

    def origins(self, indices: Indices) -> Iterator[Origin]:
        """Traces these rows through views and concats, to the stored datasets or packs that are their sources."""
        yield self, indices, slice(None)

    def unfiltered(self) -> list[DatasetImpl]:
        """The sources, and parts of splits, that `select`, `filter` and `concat` have taken its rows from."""
        return [self]

    @property
    def overlap_from(self) -> str:
        """The function that has put the same data in several of its rows, which a split would part. Or ""."""
        return min(filter(None, (one.overlap_from for one in self.inputs)), key=OVERLAPS.index, default="")

    def overlap_groups(self, indices: Indices) -> Indices | None:
        """If it is known which rows share data: for each of these, a number that all those have."""
        return None

    def notes(self) -> list[tuple[str, str]]:
        """What `Loader.describe()` says of it, each with a heading."""
        return []

    def stored_at(self, path: str) -> list[tuple[StoredImpl, str]]:
        """The stored datasets that one of its columns comes from, and its path in each."""
        return list(dict.fromkeys(found for one in self.inputs for found in one.stored_at(path)))

    @property
    def index_range(self) -> int:
        """The indices that its order gives lie below this."""
        return sum(one.size for one in self.indexed())

    def indexed(self) -> list[DatasetImpl]:
        """The datasets whose rows those indices count through: itself, or those that it draws from."""
        return [inner for one in self.inputs for inner in one.indexed()] if self.redrawn_by else [self]

    @property
    def metadata(self) -> dict[str, Any]:
        return self.inputs[0].metadata

    def class_names(self, columns: Sequence[str] | None) -> ClassNames:
        """The names of these columns' labels. Raises if the labels do not mean the same in all its parts."""
        return self.inputs[0].class_names(columns)

    def narrowed(self, kind: Type) -> DatasetImpl:
        """The same rows, for reading little beyond the fields of `kind`, which is a part of its type."""
        narrow = copy.copy(self)
        narrow.inputs = [one.narrowed(within(kind, one.schema.root)) for one in self.inputs]
        narrow.schema = narrow.inputs[0].schema if len(self.inputs) == 1 else Schema(kind)
        return narrow

    def windows(self) -> list[Window]:
        return [window for one in self.inputs for window in one.windows()]

    @functools.cached_property
    def caches(self) -> list[ChunkCache]:
        """Where it keeps the chunks that must be loaded. There are none if all are read where they lie."""
        return self.inputs[0].caches if len(self.inputs) == 1 else caches_for(self.windows())

    def lineage(self) -> Iterator[DatasetImpl]:
        """Itself, and its inputs at any depth."""
        waiting = [self]
        while waiting:
            dataset = waiting.pop()
            yield dataset
            waiting += dataset.inputs

    def leaves(self) -> list[StoredImpl]:
        """The stored datasets behind it, each once."""
        return list(dict.fromkeys(one for one in self.lineage() if isinstance(one, StoredImpl)))

    def stored_chunks(self) -> int:
        """The most stored chunks that its rows lie in. For a view, these may be few."""
        return self.traits.chunks * self.traits.reach * (1 + max(window.spill for window in self.windows()))

    def info(self) -> DatasetInfo:
        """What a sampler needs. It follows from the data alone, and not from how that was opened."""
        traits, keyed = self.traits, any("keyed" in split for one in self.lineage() for split in one.splits)
        return DatasetInfo(
            self.size,
            self.identity,
            self.recipe,
            traits.chunks,
            prefers_stripes=self._prefers_stripes,
            most_lanes=self._most_lanes,
            redraws=bool(self.redrawn_by),
            row_bytes=traits.row_bytes,
            advice=_EXACT_ADVICE * keyed + "".join(dict.fromkeys(one.provider.state_advice for one in self.leaves())),
        )

    def providers(self) -> list[ChunkProvider]:
        """Those that its source reads from, each once."""
        return list(dict.fromkeys(provider for window in self.windows() for provider in window.providers))

    def _prefers_stripes(self) -> bool:
        """Whether a full shuffle of it would read much more from storage than it delivers."""
        stored, chunks = [one for one in self.providers() if not one.is_shuffled_freely], self.stored_chunks()
        if largest_sum([one for one in stored if one.footprint], chunks) > FULL_ORDER_BYTES:
            return True
        if largest_sum(stored, chunks) <= FULL_ORDER_BYTES or "striped" in self.traits.leaps:
            return False
        return any(one.blocks.row_bytes < LONG_ROW_BYTES and not one.blocks.whole for one in self.indexed())

    def _most_lanes(self) -> int:
        return most_lanes([one.blocks for one in self.indexed()])

    def _in_this_process(self) -> _Opened:
        if self._opened is None or self._opened.process != os.getpid():  # A forked child must not share our locks.
            source, draws = self.open(self.caches), _core.Schedule(self.recipe()) if self.redrawn_by else None
            reader = SampleReader(source, lay_out(self.schema.root, "samples"))
            self._opened = _Opened(os.getpid(), source, reader, draws)
        return self._opened

    @property
    def source(self) -> _core.Source:
        """The engine's source of its rows, opened once in each process."""
        return self._in_this_process().source

    def source_in(self, caches: list[ChunkCache]) -> _core.Source:
        """Its source as an input of another dataset, which has these caches."""
        return self.source if caches is self.caches or not self.caches else self.open(caches)

    def read(self, indices: Sequence[int], variants: Sequence[int] = ()) -> list[Any]:
        """The samples at indices that an order gave."""
        return self._in_this_process().reader.read(indices, variants)

    def samples(self, positions: Sequence[int]) -> list[Any]:
        """The samples that indexing gives."""
        if not self._labels_agree:
            self.class_names(None)
            self._labels_agree = True
        draws = self._in_this_process().draws
        return self.read([draws.deal(position)[0][0] for position in positions] if draws else positions)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has opened nothing."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}


class StoredImpl(DatasetImpl):
    """The rows of one provider."""

    _own_source: tuple[int, _core.Source] | None = None

    def __init__(self, provider: ChunkProvider) -> None:
        self.provider, self.schema, self.size = provider, provider.schema, sum(provider.chunk_rows)

    @functools.cached_property
    def identity(self) -> str:
        return self.provider.identity

    @property
    def traits(self) -> StorageTraits:
        return self.provider.traits

    @property
    def runs(self) -> Runs:
        return Runs(self.provider.chunk_rows)

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks.cut(*self.provider.extents(), whole=self.provider.loads_whole_chunks)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.provider.metadata

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        for cache in caches:
            if self.provider in cache.footprints:
                return cache.source_of(self.provider)
        return self.own_source()

    def own_source(self) -> _core.Source:
        """Its source where no cache has its chunks, opened once in each process."""
        if self._own_source is None or self._own_source[0] != os.getpid():
            self._own_source = os.getpid(), self.provider.open()
        return self._own_source[1]

    @functools.cached_property
    def _unselected(self) -> DatasetImpl:
        return StoredImpl(self.provider.unselected())

    def origins(self, indices: Indices) -> Iterator[Origin]:
        numbers = self.provider.row_numbers()
        return super().origins(indices) if numbers is None else self._unselected.origins(numbers[indices])

    def unfiltered(self) -> list[DatasetImpl]:
        return [self if self.provider.row_numbers() is None else self._unselected]

    @property
    def overlap_from(self) -> str:
        return next((maker for maker in OVERLAPS if maker == self.metadata.get(OVERLAP_KEY)), "")

    def stored_at(self, path: str) -> list[tuple[StoredImpl, str]]:
        return [(self, path)]

    def class_names(self, columns: Sequence[str] | None) -> ClassNames:
        known = in_metadata(self.metadata).items()
        if columns is None:
            return dict(known)
        roots = set(columns)
        return {path: names for path, names in known if roots.intersection(_paths_down_to(path))}

    def narrowed(self, kind: Type) -> DatasetImpl:
        provider = self.provider.narrowed(kind)
        return self if provider is self.provider else StoredImpl(provider)

    def windows(self) -> list[Window]:
        return [Window([self.provider])]

    def __repr__(self) -> str:
        return f"Dataset({self.provider.name!r}, {self.size} samples, {self.schema})"


def _paths_down_to(path: str) -> list[str]:
    """For "a.b", these are "a" and "a.b"."""
    return [path.rsplit(".", cuts)[0] for cuts in range(path.count(".") + 1)]
