"""The base of everything that the engine reads: stored datasets, and mixes and packs of them."""

from __future__ import annotations

import abc
import contextlib
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

import torch.utils.data

from pyloader import _core
from pyloader.order.epochs import Subject
from pyloader.origins.origin import Traits
from pyloader.schema.layout import lay_out
from pyloader.schema.reader import SampleReader
from pyloader.schema.types import Schema


class NativeDataset(torch.utils.data.Dataset[Any], abc.ABC):
    _opened: tuple[int, _core.Source, SampleReader] | None = None

    @property
    @abc.abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A digest of the content. Copies of a dataset share it."""

    @property
    @abc.abstractmethod
    def _traits(self) -> Traits: ...

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _recipe(self) -> _core.Recipe: ...

    @abc.abstractmethod
    def _open(self) -> _core.Source: ...

    @abc.abstractmethod
    def _window(self, chunks: int) -> contextlib.AbstractContextManager[object]:
        """Lasts while a loop reads this many chunks of each source side by side."""

    def _subject(self) -> Subject:
        return Subject(len(self), self.identity, self._recipe, self._traits.chunks, self._traits.loaded_bytes > 0)

    def _native(self) -> tuple[int, _core.Source, SampleReader]:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked child must not share our locks.
            source = self._open()
            self._opened = os.getpid(), source, SampleReader(source, lay_out(self.schema.root, "samples"))
        return self._opened

    @property
    def _source(self) -> _core.Source:
        return self._native()[1]

    def _read(self, indices: Sequence[int], variants: Sequence[int] = ()) -> list[Any]:
        """The samples that an order resolved."""
        return self._native()[2].read(indices, variants)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """One sample, or a list of them for a slice."""
        return self.__getitems__(range(len(self))[index]) if isinstance(index, slice) else self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        return self._read([self._position(index) for index in indices])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _position(self, index: SupportsIndex) -> int:
        position, size = operator.index(index), len(self)
        if not -size <= position < size:
            raise IndexError(f"index {position} is out of range for {size} samples")
        return position % size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}
