"""Draws rows from several datasets, by weight."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.datasets.concatenating import native_rows, several
from pyloader.datasets.joining import Joined
from pyloader.datasets.native import NativeDataset
from pyloader.datasets.splitting import quotas
from pyloader.datasets.views import Redrawn
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.sampling.mix_state import Source
from pyloader.storage.manifest import digest
from pyloader.storage.remote.urls import is_url, local_path


def mix(
    datasets: Iterable[Any] | Mapping[str, Any],
    weights: Iterable[float] | Mapping[str, float] | None = None,
    *,
    length: int | None = None,
) -> Mix:
    """Draws rows from several datasets by weight. A source that runs out starts a new, reshuffled pass.

    Args:
        datasets: A list, or a dict that names them. With names, a `Loader` can carry its state over to other weights
            and sources.
        weights: One for each dataset, by default in proportion to its size. They count rows: to weight by tokens, mix
            packed datasets.
        length: The rows in an epoch, by default those of all the datasets.
    """
    given, names = several(datasets, "mix"), None
    if isinstance(datasets, Mapping) and not _keyed_by_datasets(datasets):
        names, given = given, list(datasets.values())
        if strays := [name for name in names if not isinstance(name, str)]:
            raise UsageError(f"the names of a mix's sources are strings, not {strays[0]!r}")
    if isinstance(weights, Mapping):
        if names is None:
            raise UsageError("weights in a dict need the datasets in a dict too, under the same names")
        if strays := [name for name in (*weights, *names) if name not in weights or name not in names]:
            raise UsageError(f"{strays[0]!r} is in only one of this mix's datasets, {names}, and weights, {[*weights]}")
        weights = [weights[name] for name in names]
    sources = [native_rows(source, "mix") for source in given]
    sizes = [len(source) for source in sources]
    shares: list[Any] = list(sizes if weights is None else weights)
    if (
        len(shares) != len(sources)
        or not all(isinstance(w, numbers.Real) for w in shares)
        or not all(0 <= w < math.inf for w in shares)
        or not any(shares)
    ):
        got = dict(zip(names, shares, strict=True)) if names and len(names) == len(shares) else shares
        raise UsageError(
            f"mix needs a weight of 0 or more for each of its {len(sources)} datasets, not all 0; it got {got}"
        )
    for name, share, size in zip(names or range(len(sources)), shares, sizes, strict=True):
        if share and not size:
            raise UsageError(f"dataset {name!r} of this mix is empty, and has the weight {share}")
    total = sum(sizes) if length is None else integer("length", length, 1, 2**56)
    return Mix(sources, quotas([Fraction(w if isinstance(w, int) else float(w)) for w in shares], total), names)


def _keyed_by_datasets(given: Mapping[Any, Any]) -> bool:
    """A dict from datasets, or their paths, to their weights or notes on them stands for its keys."""

    def exists(one: Any) -> bool:
        return not isinstance(one, str) or is_url(one) or local_path(one).exists() or "*" in one

    notes = [one for one in given.values() if not isinstance(one, numbers.Number | Mapping | None)]
    return not any(map(exists, notes)) and (not notes or all(map(exists, given)))


class Mix(Joined, Redrawn):
    """What `mix` returns. Indexing it gives the draws of epoch 0, unshuffled.

    Attributes:
        quotas: The rows that each source gives to an epoch.
        names: Those of the sources, or None.
    """

    _maker = _redrawn_by = "mix"

    def __init__(self, sources: list[NativeDataset], quotas: list[int], names: list[str] | None = None) -> None:
        self.quotas, self.names = quotas, names
        super().__init__(sources)

    @functools.cached_property
    def identity(self) -> str:
        names = [self.names] if self.names else []
        return digest(["mix", [source.identity for source in self.sources], self.quotas, *names])[:32]

    def __len__(self) -> int:
        return sum(self.quotas)

    def _indexed(self, path: str) -> Sequence[Any]:
        return [inner for source in self.sources for inner in source._indexed(path)]

    def _subject(self) -> DatasetInfo:
        named = zip(self.names or (), self.sources, self.quotas, strict=False)
        return replace(super()._subject(), sources=tuple(Source(name, one.identity, n) for name, one, n in named))

    def _recipe(self, firsts: Sequence[int] = ()) -> _core.Recipe:
        parts = []
        for number, (source, quota) in enumerate(zip(self.sources, self.quotas, strict=True)):
            passes, position = divmod(firsts[number] if firsts else 0, max(1, len(source)))
            label = _label(self.names[number]) if self.names else number
            parts.append((source._recipe(), quota, label, passes % 2**64, position))
        return _core.MixRecipe(parts)

    def __repr__(self) -> str:
        sources = dict(zip(self.names, self.sources, strict=True)) if self.names else self.sources
        return f"mix({sources}, quotas={self.quotas})"


def _label(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8], "little")
