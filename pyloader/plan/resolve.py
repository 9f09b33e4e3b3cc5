"""Decides what a `Loader` reads, and whether the engine or Python makes its batches.

The answer follows from the source, the request and the `collate_fn` alone. No option for speed has a say in it.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate

from pyloader._util.arrow import is_table
from pyloader._util.tree import with_attributes
from pyloader.datasets.by_index import check_indexable
from pyloader.datasets.columns import time_type
from pyloader.datasets.concatenating import could_be_a_view, native_rows
from pyloader.datasets.dataset import offering, open_columns
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.mixing import SOURCE, source_sizes
from pyloader.datasets.native import NativeDataset, changes_samples, impl_of, is_native
from pyloader.datasets.retyping import with_npy_files
from pyloader.datasets.streams.mixing import StreamMix, stream_info
from pyloader.datasets.streams.stream import Stream, Streamed
from pyloader.errors import SchemaError, UsageError
from pyloader.formats import hugging_face
from pyloader.formats.opening import is_file_list
from pyloader.plan.batch_plan import BatchPlan
from pyloader.plan.parsing import parse_transforms
from pyloader.plan.plain_fields import cleans
from pyloader.plan.request import Request
from pyloader.plan.sample_steps import SampleSteps
from pyloader.plan.slices import NPY, first_slice, npy_type
from pyloader.sampling.buckets import Buckets
from pyloader.sampling.budgets import Budget
from pyloader.sampling.epoch_sampler import DatasetInfo
from pyloader.sampling.stream_sampler import END
from pyloader.schema.datetimes import time_codec
from pyloader.schema.projection import columns_of
from pyloader.schema.types import Array, required

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Resolved:
    data: Any  # What is read: the source, or a dataset of ours that has its rows.
    shown: Any  # What `Loader.dataset` gives: the source if that is a dataset, else `data`.
    stored: NativeDataset | None  # The dataset of ours that the samples come from, if there is one.
    info: DatasetInfo
    request: Request
    collate_fn: Collate | None
    budget: Budget | Buckets | None
    subsets: Sequence[tuple[Subset[Any], Any]]  # Each that has become a view, with a copy of its indices.
    measured: Any = None  # What a budget or buckets go by: the samples before any `map`, with their stored types.

    @property
    def streamed(self) -> Stream | StreamMix | None:
        inner = self.data.source if isinstance(self.data, Mapped) else self.data
        return inner if isinstance(inner, Stream | StreamMix) else None

    @property
    def streams(self) -> list[Stream]:
        source = self.streamed
        parts = [leaf.source for leaf in source.leaves] if isinstance(source, StreamMix) else [source]
        return [part for part in parts if isinstance(part, Stream)]

    def plan(self) -> BatchPlan | SampleSteps:
        """A `BatchPlan` if the engine gathers the batches, and `SampleSteps` if Python collates them."""
        request, collates = self.request, self.collate_fn is None
        if collates and is_native(self.data):
            return BatchPlan(self.data.schema.root, request)
        mapped = isinstance(self.data, Mapped | Streamed)
        return SampleSteps(request, mapped=mapped, collates=collates)

    def collate(self) -> Collate | None:
        """What joins the samples in Python. None stands for torch's `default_collate`."""
        data = self.data
        is_unformatted = self.collate_fn is None and hugging_face.is_dataset(data) and data.format["type"] is None
        if is_unformatted and hugging_face.library_decodes(data, self.request.columns):
            return _numbers_and_lists
        return self.collate_fn

    def check_subsets(self) -> None:
        for subset, before in self.subsets:
            now = subset.indices
            are_lists = isinstance(now, list | tuple | range) and type(before) is type(now)
            if not (now == before if are_lists else np.array_equal(now, before)):
                raise UsageError("the indices of a Subset have changed since its Loader was made. Make a new Loader")


def resolve(source: Any, request: Request, collate_fn: Collate | None, budget: Budget | Buckets | None) -> Resolved:
    inner = source.source if isinstance(source, Mapped) else source
    if SOURCE in (request.columns or ()) and (sizes := source_sizes(inner)):
        request = replace(
            request, columns=[name for name in request.columns or () if name != SOURCE], source_sizes=sizes
        )
    if isinstance(inner, Stream | StreamMix):
        return _of_streams(source, inner, request, collate_fn, budget)
    measured = budget.columns if budget else []  # They must be opened even if they are not delivered.
    data, shown, subsets = source, source, []
    columns = request.columns and (*request.columns, *measured)
    if could_be_a_view(source):
        # Python can still join the samples of datasets whose types differ.
        with contextlib.nullcontext() if request.transforms or measured else contextlib.suppress(SchemaError):
            data = native_rows(source, "Loader")
            subsets = [(subset, copy.copy(_listed(subset.indices))) for subset in _subsets(source)]
    elif isinstance(source, str | os.PathLike) or is_table(source) or (collate_fn is None and is_file_list(source)):
        data = shown = open_columns(source, columns)
    elif hugging_face.is_dataset(source) and collate_fn is None:
        data = _of_hugging_face(source, columns, request)
    inner = data.source if isinstance(data, Mapped) else data
    if is_native(inner) and (keyed := offering(inner, columns)) is not inner:
        data, inner = Mapped(keyed, data.functions) if isinstance(data, Mapped) else keyed, keyed
    before = inner if isinstance(inner, NativeDataset) else data
    if is_native(data) and collate_fn is None:
        data, request = _with_npy_types(data, request)
        inner = data
    request = replace(request, time_types=_time_types(data, request))
    stored = inner if isinstance(inner, NativeDataset) else None
    return Resolved(data, shown, stored, _info(inner), request, collate_fn, budget, subsets, before)


def _of_streams(
    source: Any,
    inner: Stream | StreamMix,
    request: Request,
    collate_fn: Collate | None,
    budget: Budget | Buckets | None,
) -> Resolved:
    if isinstance(budget, Buckets):
        raise UsageError(
            "Buckets needs all rows' buckets, which a stream does not know. Store its samples with a Writer"
        )
    if budget:
        raise UsageError("a Budget needs all rows' lengths, which a stream does not know. Use pack, with split=False")
    if request.index_key is not None:
        raise UsageError("index_key cannot apply to a stream, whose rows have no indices. Keep a column of ids")
    if isinstance(inner, StreamMix):
        return Resolved(source, source, inner.datasets, inner.info(), request, collate_fn, None, ())
    return Resolved(source, source, None, stream_info(END, inner.identity, None), request, collate_fn, None, ())


def _listed(indices: Any) -> Any:
    """A copy of a tensor would share its memory."""
    return indices if isinstance(indices, list | tuple | range) else np.asarray(indices)


def _subsets(source: Any) -> list[Subset[Any]]:
    parts = [source]
    for part in parts:  # `a + b + c` nests too deep for recursion.
        parts += [part.dataset] if isinstance(part, Subset) else []
        parts += part.datasets if isinstance(part, ConcatDataset) else []
    return [part for part in parts if isinstance(part, Subset)]


def _of_hugging_face(source: Any, columns: Sequence[str] | None, request: Request) -> Any:
    if hugging_face.decodes_recordings(source, columns) and not request.decoded_files:
        return source
    if request.transforms:
        return open_columns(source, columns)
    # A format such as "torch" has its own dtypes and shapes, which its user expects.
    if source.format["type"] is None and not hugging_face.needs_python(source, columns):
        with contextlib.suppress(SchemaError):
            return open_columns(source, columns)
    return source


def _info(dataset: Any) -> DatasetInfo:
    if isinstance(dataset, NativeDataset) and changes_samples(dataset) != "__len__":
        return impl_of(dataset).info()
    by_column = type(dataset).__module__.startswith("pyarrow") or hasattr(type(dataset), "iloc")
    by_index = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if by_column or isinstance(dataset, IterableDataset) or not by_index:
        raise UsageError(
            f"Loader needs a dataset whose __len__ and __getitem__ go by sample, not {type(dataset).__name__}. "
            "For an IterableDataset, use pyloader.stream or pyloader.DataLoader, and for a plain iterable, use "
            "pyloader.prefetch; pass a data frame as an Arrow table"
        )
    check_indexable(dataset)
    return DatasetInfo(len(dataset))


def _with_npy_types(data: NativeDataset, request: Request) -> tuple[NativeDataset, Request]:
    """Lets the engine read only parts of the .npy files that are sliced."""
    dataset, types = impl_of(data), {}
    for name, parsed in parse_transforms(request.transforms).items():
        if name not in dataset.known_columns or not first_slice(parsed.steps)[0]:
            continue
        kind = required(dataset.known_columns[name].type)
        if isinstance(kind, Array) and kind.shape and (files := with_npy_files(dataset, name)) is not dataset:
            dataset, types[name] = files, kind
        elif kind == NPY and (found := npy_type(dataset, name, parsed.steps)):
            types[name] = found
    data = data if dataset is impl_of(data) else with_attributes(data, {"_dataset_impl": dataset})
    return data, replace(request, npy_types=types)


def _time_types(data: Any, request: Request) -> dict[str, str | None]:
    known = columns_of(data.schema.root) if request.transforms and is_native(data) else {}
    parsed = parse_transforms(request.transforms)
    cleaned = [name for name in parsed if name in known and cleans(known[name].type, parsed[name].steps)]
    return {name: time_type(impl_of(data), name) for name in cleaned if time_codec(known[name].type)}


def _numbers_and_lists(samples: list[Any]) -> dict[str, Any]:
    """Collates dicts that hold another library's objects: a field of numbers as a tensor, and any other as a list."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: default_collate(values) if all(isinstance(value, int | float) for value in values) else values
        for key, values in columns.items()
    }
