"""A dataset with a function applied to each sample."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import torch.utils.data

from pyloader.errors import UsageError


def check_unmapped(dataset: object, user: str, *arguments: Any, **options: Any) -> None:
    if isinstance(dataset, Mapped):
        raise UsageError(
            f"{user} reads the stored rows, and would ignore map. Call map on the result of {user} instead"
        )


class Mapped(torch.utils.data.Dataset[Any]):
    """What `dataset.map` returns. A `Loader` gives it the order, state and cache of its `source`."""

    def __init__(self, source: Any, functions: tuple[Callable[[Any], Any], ...]) -> None:
        if not callable(functions[-1]):
            raise UsageError(f"map needs a function of one sample, not {functions[-1]!r}")
        self.source, self.functions = source, functions

    def map(self, fn: Callable[[Any], Any]) -> Mapped:
        return Mapped(self.source, (*self.functions, fn))

    def apply(self, sample: Any) -> Any:
        for function in self.functions:
            sample = function(sample)
        return sample

    select = functools.partialmethod(check_unmapped, "select")
    filter = functools.partialmethod(check_unmapped, "filter")
    split = functools.partialmethod(check_unmapped, "split")

    def _info_for_sampler(self) -> Any:
        return self.source._info_for_sampler()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        found = self.source[index]
        return [self.apply(sample) for sample in found] if isinstance(index, slice) else self.apply(found)

    def __iter__(self) -> Iterator[Any]:
        return (self.apply(sample) for sample in self.source)

    def __repr__(self) -> str:
        return repr(self.source) + "".join(f".map({function!r})" for function in self.functions)
