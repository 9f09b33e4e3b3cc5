"""The public base of everything that the engine reads: stored datasets, and views, mixes and packs of them."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, SupportsIndex, TypeGuard, TypeVar

import numpy as np
import torch.utils.data
from numpy.typing import NDArray

from pyloader._util.arguments import overridden
from pyloader.datasets import columns
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.mapping import Mapped
from pyloader.errors import UsageError
from pyloader.sampling.shuffling import DatasetInfo
from pyloader.schema.types import Schema

T = TypeVar("T")

_MAX_DEPTH = 100  # Most methods of an impl call themselves on its inputs, and so does pickle.


class _Settable(Generic[T]):
    """A property that gives way to an attribute of that name, which a subclass may set."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self if instance is None else self._get(instance)  # type: ignore[return-value]


class NativeDataset(torch.utils.data.Dataset[Any]):
    """What users can do with any dataset of ours. All else is in its `DatasetImpl`."""

    def __init__(self, impl: DatasetImpl) -> None:
        if impl.depth > _MAX_DEPTH:
            raise UsageError(
                f"subsets, joins and packs can be nested {_MAX_DEPTH} deep at most. Give mix or concat all datasets in "
                "one list; take s.select(list(range(len(s)))), which reads straight from the dataset behind a "
                "subset of subsets; or store the rows with save"
            )
        self._dataset_impl = impl

    @property
    def schema(self) -> Schema:
        """The type of its samples."""
        return impl_of(self).schema

    @property
    def identity(self) -> str:
        """A digest of the content. Copies of a dataset share it, and a resume state is matched to it."""
        return impl_of(self).identity

    def __len__(self) -> int:
        return impl_of(self).size

    def __repr__(self) -> str:
        return repr(impl_of(self))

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
        return impl_of(self).samples([position_in(self, index) for index in indices])

    def _info_for_sampler(self) -> DatasetInfo:
        """`ElasticSampler` looks for this method, to learn the data's identity and whether each epoch redraws it."""
        return impl_of(self).info()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def map(self, fn: Callable[[Any], Any]) -> Mapped:
        """A dataset whose samples are `fn` of these. It is called as each is read, and nothing is stored."""
        return Mapped(self, (fn,))

    @_Settable
    def metadata(self) -> dict[str, Any]:
        """What the writer was given. For joined datasets, what they have in common."""
        return copy.deepcopy(impl_of(self).metadata)

    @_Settable
    def classes(self) -> list[str]:
        """The name of each value of `label`, or of the only field that has names. `metadata["classes"]` has all."""
        named = impl_of(self).metadata.get("classes")
        if not isinstance(named, dict) or not (len(named) == 1 or "label" in named):
            raise AttributeError("this dataset does not have class names for a field `label`, or for just one field")
        return list(named.get("label", next(iter(named.values()))))

    def column(self, path: str | int) -> NDArray[Any]:
        """One field of every row, read without the others. Numbers that may be null are a masked array.

        Numbers and arrays of one shape keep their dtype. Dates and times are `datetime64` or `timedelta64`, with NaT
        for a null. Other fields give objects.
        """
        return columns.column(stored_rows(self, "column"), path)

    def lengths(self, path: str | int) -> NDArray[np.int64]:
        """The `len` of one field in every row, or 0 for a null."""
        return columns.lengths(stored_rows(self, "lengths"), path)

    def unique(self, path: str | int) -> list[Any]:
        """The different integers or strings in one field, or in its lists: sorted, and without nulls. For `Lookup`."""
        return columns.unique(stored_rows(self, "unique"), path)


def impl_of(dataset: NativeDataset) -> DatasetImpl:
    return dataset._dataset_impl


def position_in(dataset: NativeDataset, index: SupportsIndex) -> int:
    """Checks an index, which may count from the end."""
    position, size = operator.index(index), len(dataset)
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for {size} samples")
    return position % size


def _own(dataset: NativeDataset, *methods: str) -> str:
    return overridden(dataset, "pyloader", methods)


def changes_samples(dataset: NativeDataset) -> str:
    """The name of the method by which a user's subclass changes the samples, or "". The engine would bypass it."""
    return _own(dataset, "__len__", "__getitem__", "__getitems__")


def is_native(dataset: object) -> TypeGuard[NativeDataset]:
    return isinstance(dataset, NativeDataset) and not changes_samples(dataset)


def stored_rows(dataset: NativeDataset, user: str) -> DatasetImpl:
    """Its impl, for the function `user`. Raises if a subclass changes the samples, which that would ignore."""
    if method := changes_samples(dataset):
        raise UsageError(f"{user} reads the stored rows, and would ignore the {method} of {type(dataset).__name__}")
    return impl_of(dataset)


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
