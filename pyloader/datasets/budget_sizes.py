"""What each row counts for in a `Budget`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.native import ffmpeg
from pyloader._util.ragged import Ragged
from pyloader.datasets import columns
from pyloader.datasets.dataset import open_columns
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.native import NativeDataset, changes_samples, impl_of
from pyloader.datasets.pack_cut import PackImpl
from pyloader.datasets.rows import as_array
from pyloader.datasets.scanning import decoded_numbers
from pyloader.errors import UsageError
from pyloader.formats import hugging_face
from pyloader.media.audio import Audio
from pyloader.media.recording import Recording, content_of
from pyloader.sampling.budgets import Budget
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.media import StoredField
from pyloader.schema.projection import find_column, narrowed, stored_fields
from pyloader.schema.types import Array, Bytes, List, Number, Text, Type, required
from pyloader.transforms.from_torchvision import flattened
from pyloader.transforms.recordings import DecodeAudio
from pyloader.transforms.roles import Independent
from pyloader.transforms.slices import Slice
from pyloader.transforms.tensors import Pad


def count_of(data: Any) -> int:
    """How many indices its order gives."""
    is_stored = isinstance(data, NativeDataset) and changes_samples(data) != "__len__"
    return impl_of(data).index_range if is_stored else len(data)


def with_columns(data: Any, names: Sequence[str], user: str, what: str, call: str) -> NativeDataset:
    """The data as a dataset of ours that has these columns. The other arguments word the error if there is none."""
    data = open_columns(data.with_format(None), names) if hugging_face.is_dataset(data) else data
    if not isinstance(data, NativeDataset) or changes_samples(data) == "__len__":
        raise UsageError(
            f"{user} can read {names[0]!r} only from our datasets, and this is a {type(data).__name__}. "
            f"Give it each sample's {what} in place of the name, as in {call}"
        )
    return data


def sizes_for(budget: Budget, data: Any, transforms: Mapping[str, Sequence[Any]], skips: bool) -> NDArray[np.float64]:
    """The size of each index, once the column's steps have cut and padded it. It raises for a row that is too large.

    `skips` says that bad rows will be skipped.
    """
    pad, rate = None, 1
    if isinstance(path := budget.column, str):
        parts = impl_of(with_columns(data, [path], "a Budget", "length", "Budget(lengths, total)")).indexed()
        pad = _pad_among(steps := transforms.get(path, ()))
        if counts_seconds(parts[0].schema.root, path, steps):
            rate = next((step.sample_rate for step in _flat(steps) if isinstance(step, DecodeAudio)), 0)
            cuts = [step.sizes(1)[0] / rate for step in _flat(steps) if isinstance(step, Slice) and rate]
            sizes = np.concatenate([_seconds(part, path, skips) for part in parts]).clip(0, min(cuts, default=None))
            pad, rate = (pad, rate) if rate else (None, 1)
        else:
            sizes = np.concatenate([_stored(part, path, steps) for part in parts], dtype=np.float64)
    else:
        given, count = as_array(path, "Budget"), count_of(data)
        if given.dtype.kind not in "iuf" or len(given) != count:
            raise UsageError(f"Budget needs a column, or a number for each of {count} samples, not {repr(path)[:100]}")
        sizes = _as_floats(given)
    field = f", field {path}" if isinstance(path, str) else ""
    for row in np.flatnonzero(~(sizes >= 0))[:1]:
        raise UsageError(f"sample {row}{field}: a Budget needs a size of 0 or more, and this is null or {sizes[row]:g}")
    if not isinstance(path, str) and budget.multiple_of is None:
        _refuse_rounding(sizes, transforms)
    counted = _rounded(sizes, budget.multiple_of or 1)
    counted = _padded(counted, pad) if rate == 1 else _padded(np.round(counted * rate), pad) / rate
    if len(over := np.flatnonzero(counted > budget.total)):
        padded = f", and {counted[over[0]]:.12g} once padded" * bool(counted[over[0]] != sizes[over[0]])
        raise UsageError(
            f"sample {over[0]}{field}: its size is {sizes[over[0]]:.12g}{padded}, which is over the budget of "
            f"{budget.total:.12g}. {len(over)} in all are: raise the budget, or leave them out with select or filter"
        )
    return counted


def counts_seconds(kind: Type, path: str, steps: Sequence[Any]) -> bool:
    own = required(find_column(kind, path, "Budget").type)
    holds_files = isinstance(own, Recording | Bytes) or bool(content_of(StoredField(path, own, [])))
    is_decoded = holds_files and any(isinstance(step, DecodeAudio) for step in _flat(steps)[:1])
    return is_decoded or isinstance(own, Audio)


def _seconds(dataset: DatasetImpl, path: str, skips: bool) -> NDArray[np.float64]:
    rows = dataset.narrowed(narrowed(dataset.schema.root, [find_column(dataset.schema.root, path, "Budget")]))
    field = next(one for one in stored_fields(rows.schema.root) if one.name in (path, f"{path}.bytes"))
    decoder = _core.duration_decoder(ffmpeg().library, (content_of(field) or field).path)
    return columns.remembered(
        dataset, ["seconds", path, skips], lambda: decoded_numbers(rows, path, decoder, np.float64, skips) / 1e6
    )


def _flat(steps: Sequence[Any]) -> list[Any]:
    return [one for step in steps for one in flattened(step.steps if isinstance(step, Independent) else [step])]


def _pad_among(steps: Sequence[Any]) -> Pad | None:
    return next((step for step in _flat(steps) if isinstance(step, Pad)), None)


def _rounded(sizes: NDArray[np.float64], multiple_of: int) -> NDArray[np.float64]:
    return sizes if multiple_of == 1 else np.ceil(sizes / multiple_of) * multiple_of


def _padded(sizes: NDArray[np.float64], pad: Pad | None) -> NDArray[np.float64]:
    if pad and (length := pad.dimensions()[0][1]) > 0:
        return np.maximum(sizes, length)
    return _rounded(sizes, pad.multiple_of if pad else 1)


def _refuse_rounding(lengths: NDArray[np.float64], transforms: Mapping[str, Sequence[Any]]) -> None:
    """Raises if a `Pad` would round the lengths that the user gave. They may be those of its field, or of another."""
    for name, steps in transforms.items():
        if (pad := _pad_among(steps)) and not np.array_equal(_padded(lengths, pad), lengths):
            call = (
                "a batch size in its place" if pad.length else f"Budget(lengths, total, multiple_of={pad.multiple_of})"
            )
            raise UsageError(
                f"{pad} lengthens {name!r}, which would take batches past the budget if it has the lengths of that "
                f"field. If so, pass {call}. If it has other lengths, or to resume a state that counted them as they "
                "are, pass Budget(lengths, total, multiple_of=1)"
            )


def check_batch(budget: Budget, stored: NativeDataset | None, steps: Sequence[Any], batch: Any) -> None:
    """Raises if the user's code has made the budget's column longer than the rows that were counted."""
    if stored is not None and counts_seconds(stored.schema.root, budget.column, steps):
        return
    for name in budget.column.split("."):
        is_tuple = isinstance(batch, list | tuple) and name.isdigit() and int(name) < len(batch)
        batch = batch[int(name)] if is_tuple else batch.get(name) if isinstance(batch, Mapping) else None
    kind = None if stored is None else required(find_column(stored.schema.root, budget.column, "Budget").type)
    shape = getattr(kind, "shape", None) or ()
    dimension = shape.index(None) if None in shape else 0
    if isinstance(batch, Ragged):
        longest = batch.longest()
    elif isinstance(batch, list):
        longest = max((_extent(row, dimension) for row in batch), default=0)
    elif not (longest := _extent(batch, dimension + 1) if hasattr(batch, "shape") else 0):
        return
    if len(batch) * longest > budget.total:
        raise UsageError(
            f"a batch has {len(batch)} rows of up to {longest} items in {budget.column!r}, which is over the budget of "
            f"{budget.total:.12g}. A Budget counts the stored lengths, and your function has lengthened them. Give it "
            "each sample's final length, as in Budget(lengths, total), or store the function's results with optimize"
        )


def _extent(value: Any, dimension: int) -> int:
    shape = getattr(value, "shape", (len(value),) if isinstance(value, list | tuple | str | bytes) else ())
    return int(shape[dimension]) if dimension < len(shape) else 0


def _stored(dataset: DatasetImpl, path: str, steps: Sequence[Any]) -> NDArray[Any]:
    if isinstance(dataset, PackImpl) and path == "seq_lens":
        raise UsageError("a Budget cannot go by seq_lens: the rows of a pack all have one length")
    kind = required(find_column(dataset.schema.root, path, "Budget").type)
    if isinstance(kind, Number | Array) and getattr(kind, "shape", ()) == () and DTYPES[kind.dtype].kind in "iuf":
        return columns.remembered(dataset, ["numbers", path], lambda: _as_floats(columns.column(dataset, path)))
    shape = kind.shape if isinstance(kind, Array) else None
    varying = [number for number, size in enumerate(shape or ()) if size is None]
    if isinstance(kind, List | Text | Bytes) or (shape and len(varying) < 2):
        if (pad := _pad_among(steps)) and len(pad.dimensions()) > 1:
            raise UsageError(f"a Budget goes by one dimension, and {path!r} is padded in several")
        dimension, rank = varying[0] if varying else 0, len(shape) if shape else _rank_of_list(kind)
        kept = [step.sizes(rank).get(dimension) for step in _flat(steps) if isinstance(step, Slice)]
        return columns.lengths(dataset, path, dimension).clip(0, min(filter(None, kept), default=None))
    raise UsageError(
        f"a Budget needs a list, an array that varies in one dimension, or a number such as a duration, and "
        f"{path!r} is {kind}"
    )


def _rank_of_list(kind: Type) -> int:
    kind = required(kind)
    return 1 + _rank_of_list(kind.item) if isinstance(kind, List) else len(getattr(kind, "shape", None) or ())


def _as_floats(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.ma.filled(values.astype(np.float64), np.nan))
