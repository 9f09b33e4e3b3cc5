"""Draws rows from several datasets, by weight."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.datasets.concatenating import native_rows, several
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.joining import JoinedImpl
from pyloader.datasets.native import NativeDataset, impl_of
from pyloader.datasets.splitting import quotas
from pyloader.datasets.streams.mixing import STREAM_INDICES, StreamMix
from pyloader.datasets.streams.stream import Stream, Streamed
from pyloader.datasets.views import Redrawn
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.sampling.mix_state import Source, mix_recipe

SOURCE = "__source__"  # The column that numbers a mix's sources. It is there only where it is named.
_DICT_ADVICE = 'A dict maps names to datasets, as in mix({"web": web, "code": code}, weights=[3, 1])'


def mix(
    datasets: Iterable[Any] | Mapping[str, Any],
    weights: Iterable[float] | Mapping[str, float] | None = None,
    *,
    length: int | None = None,
) -> Any:
    """Draws rows from several datasets by weight. A source that runs out starts a new, reshuffled pass.

    The weights become a whole number of rows for each source, the result's `quotas`, and each epoch meets them exactly.
    With S sources, let d be log2(S) rounded up. Over any stretch of an epoch, a source's count is within d rows of its
    share, or under an order with lanes within lanes * (2d + 2).

    A loader's `index_key` counts through the sources, one after another. A batch has the number of each row's source if
    the loader's `columns` names "__source__".

    Args:
        datasets: A list of datasets or streams, or a dict that names them. With names, a `Loader` can carry its state
            over to other weights and sources.
        weights: One for each dataset, by default in proportion to its size. They count rows: to weight by tokens, mix
            packed datasets.
        length: The rows in an epoch, by default those of all the datasets. A stream has no size, so a mix that has one
            needs both this and weights.
    """
    given, names = several(datasets, "mix"), None
    if isinstance(datasets, Mapping):
        names, given = given, list(datasets.values())
        if strays := [name for name in names if not isinstance(name, str)]:
            raise UsageError(f"the names of a mix's sources are strings, not {strays[0]!r}. {_DICT_ADVICE}")
        if strays := [one for one in given if isinstance(one, numbers.Number)]:
            raise UsageError(f"mix got {strays[0]!r} in place of a dataset. {_DICT_ADVICE}")
    if isinstance(weights, Mapping):
        if names is None:
            raise UsageError("weights in a dict need the datasets in a dict too, under the same names")
        if strays := [name for name in (*weights, *names) if name not in weights or name not in names]:
            raise UsageError(f"{strays[0]!r} is in only one of this mix's datasets, {names}, and weights, {[*weights]}")
        weights = [weights[name] for name in names]
    sources: list[Any] = [one if isinstance(one, Streamed) else native_rows(one, "mix") for one in given]
    has_streams = any(isinstance(one, Streamed) for one in sources)
    sizes = [1 if isinstance(source, Stream) else len(source) for source in sources]
    if any(isinstance(one, Stream) for one in sources) and (length is None or (weights is None and len(sources) > 1)):
        raise UsageError(
            "a stream has no size, so a mix that has one needs weights, and the length of an epoch in rows"
        )
    shares: list[Any] = list(sizes if weights is None else weights)
    are_numbers = all(isinstance(share, numbers.Real) for share in shares)
    if len(shares) != len(sources) or not are_numbers or not all(0 <= w < math.inf for w in shares) or not any(shares):
        got = dict(zip(names, shares, strict=True)) if names and len(names) == len(shares) else shares
        raise UsageError(
            f"mix needs a weight of 0 or more for each of its {len(sources)} datasets, not all 0; it got {got}"
        )
    for name, share, size in zip(names or range(len(sources)), shares, sizes, strict=True):
        if share and not size:
            raise UsageError(f"dataset {name!r} of this mix is empty, and has the weight {share}")
    total = sum(sizes) if length is None else integer("length", length, 1, 2**56)
    exact = [Fraction(share if isinstance(share, int) else float(share)) for share in shares]
    return (StreamMix if has_streams else Mix)(sources, quotas(exact, total), names)


def repeat(source: Any, length: int) -> Any:
    """Epochs of `length` rows of a dataset or a stream, each going on where the last one ended.

    It is `mix([source], length=length)`. For a loop that counts steps, make `length` the steps times the global batch.
    """
    return mix([source], length=integer("length", length, 1, 2**56))


class Mix(Redrawn):
    """What `mix` returns. Indexing it gives the draws of epoch 0, unshuffled.

    Attributes:
        quotas: The rows that each source gives to an epoch.
        names: Those of the sources, or None.
    """

    def __init__(self, sources: list[NativeDataset], quotas: list[int], names: list[str] | None) -> None:
        self.sources, self.quotas, self.names = sources, quotas, names
        super().__init__(MixImpl(list(map(impl_of, sources)), quotas, names))

    def column(self, path: str | int) -> NDArray[Any]:
        if path != SOURCE or not (sizes := source_sizes(self)):
            return super().column(path)
        indices = _core.Schedule(impl_of(self).recipe(), batch_size=len(self)).rows(0)
        return np.searchsorted(np.cumsum(sizes, dtype=np.uint64), indices, "right")


def source_sizes(data: Any) -> list[int]:
    """How many of a mix's indices each of its sources has. Empty for other data, or if a column has that name."""
    if isinstance(data, StreamMix):
        return [sum(source_sizes(one)) if isinstance(one, StreamMix) else _indices_of(one) for one in data.sources]
    is_mix = isinstance(data, Mix) and SOURCE not in impl_of(data).known_columns
    return [one.index_range for one in impl_of(data).inputs] if is_mix else []


def _indices_of(source: Stream | NativeDataset) -> int:
    return STREAM_INDICES if isinstance(source, Stream) else impl_of(source).index_range


class MixImpl(JoinedImpl):
    redrawn_by = "mix"

    def __init__(self, sources: list[DatasetImpl], quotas: list[int], names: list[str] | None) -> None:
        super().__init__(sources, "mix", sum(quotas), names)
        self.quotas = quotas

    def _definition(self) -> list[Any]:
        names = [self.names] if self.names else []
        return ["mix", [source.identity for source in self.inputs], self.quotas, *names]

    @property
    def overlap_from(self) -> str:
        repeats = any(quota > source.size for source, quota in zip(self.inputs, self.quotas, strict=True))
        return super().overlap_from or "mix" * repeats

    def info(self) -> DatasetInfo:
        named = zip(self.names or (), self.inputs, self.quotas, strict=False)
        return replace(super().info(), sources=tuple(Source(name, one.identity, n) for name, one, n in named))

    def recipe(self, striped: bool = False, firsts: Sequence[int] = ()) -> _core.Recipe:
        return mix_recipe([(one.recipe(striped), one.size) for one in self.inputs], self.quotas, self.names, firsts)

    def __repr__(self) -> str:
        sources = dict(zip(self.names, self.inputs, strict=True)) if self.names else self.inputs
        return f"mix({sources}, quotas={self.quotas})"
