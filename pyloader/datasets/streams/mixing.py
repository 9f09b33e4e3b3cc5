"""A mix that has streams among its sources. The engine orders it as any mix, and reads the rows of its datasets."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyloader import _core
from pyloader.datasets.chunk_cache import ChunkCache
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.joining import JoinedImpl
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import NativeDataset, impl_of
from pyloader.datasets.streams.stream import Stream, Streamed
from pyloader.errors import UsageError
from pyloader.sampling.mix_state import Source, label_of, mix_recipe
from pyloader.sampling.shuffling import DatasetInfo
from pyloader.schema.projection import projection
from pyloader.schema.types import Array, Struct, required
from pyloader.storage.manifest import digest

STREAM_INDICES = 1 << 44  # Those that a stream takes up. An index is the number of a row, counted through all passes.
LANES = 64


class Leaf(NamedTuple):
    """A source of a mix, or of a mix in it."""

    source: Stream | DatasetImpl
    labels: tuple[int, ...]  # Those that its seed is derived with, from the outermost mix on.

    @property
    def indices(self) -> int:
        return STREAM_INDICES if isinstance(self.source, Stream) else self.source.index_range


class StreamMix(Streamed):
    """What `mix` and `repeat` return for streams. Only a `Loader` reads it.

    Attributes:
        quotas: The rows that each source gives to an epoch.
        names: Those of the sources, or None.
    """

    def __init__(self, sources: list[Any], quotas: list[int], names: list[str] | None) -> None:
        self.sources, self.quotas, self.names = sources, quotas, names
        if 2 * sum(quotas) > STREAM_INDICES:
            raise UsageError(f"an epoch of streams may have {STREAM_INDICES // 2} rows at most")
        self.leaves = list(self._leaves())
        self._starts = list(itertools.accumulate((leaf.indices for leaf in self.leaves), initial=0))
        has_datasets = any(isinstance(leaf.source, DatasetImpl) for leaf in self.leaves)
        self.datasets = NativeDataset(_Datasets(self.leaves)) if has_datasets else None
        self._check_packing()

    def _leaves(self) -> Iterator[Leaf]:
        for number, source in enumerate(self.sources):
            own = source if isinstance(source, Streamed) else impl_of(source)
            inner = own.leaves if isinstance(own, StreamMix) else [Leaf(own, ())]  # type: ignore[arg-type]
            yield from (leaf._replace(labels=(label_of(self.names, number), *leaf.labels)) for leaf in inner)

    def _check_packing(self) -> None:
        """A stream's fields are known only if its last step packs."""
        streams = [leaf.source for leaf in self.leaves if isinstance(leaf.source, Stream)]
        packs = [one.packing for one in streams if one.packing and one.packing is one.steps[-1]]
        kinds = {(*sorted(one.columns), *["padding"] * (not one.split), one.length): repr(one) for one in packs}
        if self.datasets and packs:
            root = self.datasets.schema.root
            fields = root.fields if isinstance(root, Struct) else {}
            columns = sorted(fields.keys() - {"position_ids", "seq_lens", "padding"})
            length = getattr(fields.get("position_ids"), "shape", None) or ()
            kinds[(*columns, *fields.keys() & {"padding"}, *length)] = str(self.datasets.schema)
        if len(kinds) > 1:
            raise UsageError(
                "the sources of a mix need the same columns, packed to the same length with the same split. These "
                f"have {' and '.join(kinds.values())}"
            )

    def map(self, fn: Callable[[Any], Any]) -> Mapped:
        """Its rows are `fn` of these. Only a stream's own `map` runs in worker processes."""
        return Mapped(self, (fn,))

    def __len__(self) -> int:
        return sum(self.quotas)

    def __getitem__(self, index: Any) -> NoReturn:
        raise UsageError("a mix that has streams cannot be indexed. Give it directly to a Loader")

    @functools.cached_property
    def identity(self) -> str:
        return digest(["mix", [source.identity for source in self.sources], self.quotas, self.names])[:32]

    def info(self) -> DatasetInfo:
        named = zip(self.names or (), self.sources, self.quotas, strict=False)
        sources = tuple(Source(name, source.identity, quota) for name, source, quota in named)
        return stream_info(len(self), self.identity, self._recipe, sources)

    def _recipe(self, striped: bool = False, firsts: Sequence[int] = ()) -> _core.Recipe:
        def part(source: Any) -> tuple[_core.Recipe, int]:
            if isinstance(source, Stream):
                return _core.stream_recipe(STREAM_INDICES), STREAM_INDICES
            own = source._recipe if isinstance(source, StreamMix) else impl_of(source).recipe
            return own(striped), len(source)

        return mix_recipe(list(map(part, self.sources)), self.quotas, self.names, firsts)

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the leaf that has an index of the order, and the index within it."""
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def read(self, index: int, variant: int) -> Any:
        """A dataset's row, with its tokens as a stream has them."""
        assert self.datasets
        row, kind = impl_of(self.datasets).read([index], [variant])[0], self.datasets.schema.root
        for name, field in kind.fields.items() if isinstance(kind, Struct) else ():
            own = required(field)
            if isinstance(own, Array) and row[name] is not None and len(own.shape or ()) == 1:
                values = np.asarray(row[name])
                is_packed = "position_ids" in row and values.dtype.kind in "iu"
                row[name] = values.tolist() if not own.fixed else values.astype(np.int64) if is_packed else row[name]
        return row

    def __repr__(self) -> str:
        return f"mix({dict(zip(self.names, self.sources, strict=True)) if self.names else self.sources}, {self.quotas})"


def stream_info(size: int, identity: str, recipe: Any, sources: tuple[Source, ...] = ()) -> DatasetInfo:
    advice = (
        ". Streams need the same shards, columns, tokenizer, packing and length. To train for longer, run more epochs"
    )
    always, lanes = functools.partial(bool, True), functools.partial(int, LANES)
    return DatasetInfo(size, identity, recipe, 1, always, lanes, True, sources, advice=advice)


class _Datasets(JoinedImpl):
    """The datasets of such a mix, with a gap for each stream, so that the order's indices fit."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._is_stream = [isinstance(leaf.source, Stream) for leaf in leaves]
        datasets = [leaf.source for leaf in leaves if isinstance(leaf.source, DatasetImpl)]
        super().__init__(datasets, "mix", sum(leaf.indices for leaf in leaves))

    def indexed(self) -> list[DatasetImpl]:
        return [inner for one in self.inputs for inner in one.indexed()]

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        kind, inputs = self.schema.root, iter(self.inputs)
        sources = [None if is_stream else next(inputs) for is_stream in self._is_stream]
        gap = _core.gap(STREAM_INDICES), projection(kind, kind)
        return _core.mixture(
            [(one.source_in(caches), projection(kind, one.schema.root)) if one else gap for one in sources]
        )
