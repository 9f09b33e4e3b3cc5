"""The base of everything that the engine reads: stored datasets, and views, mixes and packs of them."""

from __future__ import annotations

import abc
import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, SupportsIndex, TypeGuard, TypeVar

import numpy as np
import torch.utils.data
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import overridden
from pyloader.datasets import columns
from pyloader.datasets.loop_setup import FULL_ORDER_BYTES, bytes_to_load
from pyloader.datasets.mapping import Mapped
from pyloader.errors import UsageError
from pyloader.formats.provider import StorageTraits
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.schema.features import ClassNames
from pyloader.schema.layout import lay_out
from pyloader.schema.reader import SampleReader
from pyloader.schema.types import Schema, Type

T = TypeVar("T")

_EXACT_ADVICE = ". If it was saved on an exact split, as is every split of an earlier release, give split exact=True"


class _Settable(Generic[T]):
    """A property that gives way to an attribute of that name, which a subclass may set."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self if instance is None else self._get(instance)  # type: ignore[return-value]


class NativeDataset(torch.utils.data.Dataset[Any], abc.ABC):
    _opened: tuple[int, _core.Source, SampleReader, _core.Schedule | None] | None = None
    _labels_agree = False
    _redrawn_by = ""  # The function that made it, if each epoch has other rows. Indexing then gives those of epoch 0.
    _rows_overlap = ""  # If its rows share data, why a split would leak, and what to do instead.
    _splits: tuple[str, ...] = ()  # "exact" or "keyed", for each split between its inputs and its rows.

    @property
    @abc.abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A digest of the content. Copies of a dataset share it."""

    @property
    @abc.abstractmethod
    def _traits(self) -> StorageTraits: ...

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _recipe(self) -> _core.Recipe: ...

    @abc.abstractmethod
    def _open(self) -> _core.Source: ...

    @abc.abstractmethod
    def _stored(self) -> Iterator[tuple[Any, int]]:
        """Each `Dataset` behind it, and how many more of its chunks a row may reach into."""

    @abc.abstractmethod
    def _narrowed(self, kind: Type) -> NativeDataset:
        """The same rows, with at least the fields of this part of its type. To read it costs little for the others."""

    @property
    def _metadata(self) -> dict[str, Any]:
        return {}

    @property
    def _inputs(self) -> Sequence[NativeDataset]:
        """The datasets that it was made from."""
        return ()

    def _lineage(self) -> Iterator[NativeDataset]:
        """Itself, and its inputs at any depth."""
        waiting = [self]
        while waiting:
            yield (dataset := waiting.pop())
            waiting += dataset._inputs

    @property
    def _index_range(self) -> int:
        """The indices that its order gives lie below this."""
        return len(self)

    def _indexed(self, path: str) -> Sequence[Any]:
        """The datasets whose rows those indices count through, for a look at this column."""
        return [self]

    def _class_names(self, columns: Sequence[str] | None) -> ClassNames:
        """Raises if the labels of these columns do not mean the same in all its parts."""
        return {}

    def _subject(self) -> DatasetInfo:
        traits, keyed = self._traits, any("keyed" in one._splits for one in self._lineage())
        return DatasetInfo(
            len(self),
            self.identity,
            self._recipe,
            traits.chunks,
            prefers_windows=bytes_to_load(self) > FULL_ORDER_BYTES,
            redraws=bool(self._redrawn_by),
            row_bytes=traits.row_bytes,
            advice=_EXACT_ADVICE if keyed else "",
        )

    def _native(self) -> tuple[int, _core.Source, SampleReader, _core.Schedule | None]:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked child must not share our locks.
            source, draws = self._open(), _core.Schedule(self._recipe()) if self._redrawn_by else None
            self._opened = os.getpid(), source, SampleReader(source, lay_out(self.schema.root, "samples")), draws
        return self._opened

    def _with(self, **members: Any) -> Any:
        """A copy that has opened nothing."""
        vars(changed := copy.copy(self)).update(members)
        return changed

    @property
    def _source(self) -> _core.Source:
        return self._native()[1]

    def _read(self, indices: Sequence[int], variants: Sequence[int] = ()) -> list[Any]:
        """The samples that an order resolved."""
        return self._native()[2].read(indices, variants)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """One sample, or a list of them for a slice."""
        read = self.__getitems__ if _own(self, "__getitems__") else self._samples
        return read(range(len(self))[index]) if isinstance(index, slice) else read([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """torch calls this in place of `__getitem__`, which a subclass may have changed."""
        if _own(self, "__getitem__") and not _own(self, "__getitems__"):
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        if not self._labels_agree:
            self._class_names(None)
            self._labels_agree = True
        positions, draws = [self._position(index) for index in indices], self._native()[3]
        return self._read([draws.deal(position)[0][0] for position in positions] if draws else positions)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def map(self, fn: Callable[[Any], Any]) -> Mapped:
        """A dataset whose samples are `fn` of these. It is called as each is read, and nothing is stored."""
        return Mapped(self, (fn,))

    @_Settable
    def metadata(self) -> dict[str, Any]:
        """What the writer was given. For joined datasets, what they have in common."""
        return copy.deepcopy(self._metadata)

    @_Settable
    def classes(self) -> list[str]:
        """The name of each value of `label`, or of the only field that has names. `metadata["classes"]` has all."""
        named = self._metadata.get("classes")
        if not isinstance(named, dict) or not (len(named) == 1 or "label" in named):
            raise AttributeError("this dataset does not have class names for a field `label`, or for just one field")
        return list(named.get("label", next(iter(named.values()))))

    def column(self, path: str | int) -> NDArray[Any]:
        """One field of every row, read without the others. Numbers that may be null are a masked array."""
        check_native(self, "column")
        return columns.column(self, path)

    def lengths(self, path: str | int) -> NDArray[np.int64]:
        """The `len` of one field in every row, or 0 for a null."""
        check_native(self, "lengths")
        return columns.lengths(self, path)

    def unique(self, path: str | int) -> list[Any]:
        """The different integers or strings in one field, or in its lists: sorted, and without nulls. For `Lookup`."""
        check_native(self, "unique")
        return columns.unique(self, path)

    def _position(self, index: SupportsIndex) -> int:
        position, size = operator.index(index), len(self)
        if not -size <= position < size:
            raise IndexError(f"index {position} is out of range for {size} samples")
        return position % size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}


def _own(dataset: NativeDataset, *methods: str) -> str:
    return overridden(dataset, "pyloader", methods)


def changes_samples(dataset: NativeDataset) -> str:
    """The method by which a user's subclass does so, if it does. The engine would read past it."""
    return _own(dataset, "__len__", "__getitem__", "__getitems__")


def is_native(dataset: object) -> TypeGuard[NativeDataset]:
    return isinstance(dataset, NativeDataset) and not changes_samples(dataset)


def check_native(dataset: NativeDataset, user: str) -> None:
    if method := changes_samples(dataset):
        raise UsageError(f"{user} reads the stored rows, and would ignore the {method} of {type(dataset).__name__}")


def reads_batches(dataset: object) -> bool:
    """Whether its `__getitems__` does more than call `__getitem__` for each index."""
    if type(dataset) is torch.utils.data.Subset:
        return reads_batches(dataset.dataset)
    if type(dataset) is torch.utils.data.StackDataset:
        parts = dataset.datasets
        return any(map(reads_batches, parts.values() if isinstance(parts, dict) else parts))
    if isinstance(dataset, NativeDataset) and _own(dataset, "__getitem__"):
        return bool(_own(dataset, "__getitems__"))
    return callable(getattr(dataset, "__getitems__", None))
