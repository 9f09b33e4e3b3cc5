"""Plans `RandomPatch` and `Truncate`, so that the engine reads only the part that they keep."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyloader import _core
from pyloader.datasets.impl import DatasetImpl
from pyloader.errors import CorruptDataError, UsageError
from pyloader.media.decoders import TensorDecoder
from pyloader.media.image import Image
from pyloader.media.recording import Recording
from pyloader.schema.codecs import NUMPY_ARRAY
from pyloader.schema.dtypes import DTYPES, DType, find_dtype
from pyloader.schema.media import Media, StoredField
from pyloader.schema.projection import narrowed
from pyloader.schema.types import Array, Bytes, Encoded, List, Type, required
from pyloader.transforms.slices import RandomPatch, Slice, Truncate
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import AsList, Cast, Pad, can_cast

NPY = Encoded(NUMPY_ARRAY)
_ROWS_TRIED = 16


def first_slice(steps: Sequence[Any]) -> tuple[Slice | None, list[Any]]:
    """The slice that can be taken before all else, since the steps before it go item by item; and the other steps."""
    first = next((step for step in steps if type(step) not in (Cast, FillNull, Lookup)), None)
    if type(first) not in (RandomPatch, Truncate):
        return None, list(steps)
    return first, [step for step in steps if step is not first]


def cuts_list(kind: Type, step: Slice) -> bool:
    """Whether it keeps a run of a list's items, or of a ragged array's."""
    kind = required(kind)
    if isinstance(kind, List):
        return isinstance(step, Truncate) or not isinstance(required(kind.item), List | Array)
    return isinstance(kind, Array) and kind.ragged and list(step.sizes(len(kind.shape or ()))) == [0]


def slice_decoder(field: StoredField, step: Slice, steps: Sequence[Any], npy: Array | None) -> TensorDecoder | None:
    """For an array. `npy` is that of a field of .npy files. None if only Python can take the slice."""
    kind = npy or required(field.type)
    if isinstance(kind, Media) or not isinstance(kind, Array | List | Encoded):
        advice = ". Crop an image with RandomCrop" * isinstance(kind, Image)
        advice += ". Decode it first, with DecodeAudio or RandomClip" * isinstance(kind, Recording | Bytes)
        raise UsageError(f"{step!r} takes an array or a list, and {field.name!r} is {kind}{advice}")
    if not isinstance(kind, Array) or kind.shape is None or any(type(one) in (FillNull, Lookup) for one in steps):
        return None
    stored, shape = DTYPES[kind.dtype], list(kind.shape)
    sizes = step.sizes(len(shape))
    if not shape or min(sizes) < 0:
        raise UsageError(f"{step!r} needs more dimensions than {field.name!r} has, which is {kind}")
    for number, size in sizes.items():
        extent = shape[number]
        shape[number] = size if isinstance(step, RandomPatch) else extent and min(size, extent)
    columns = [field.path] if npy or kind.fixed or kind.ragged else [[*field.path, 0], [*field.path, 1]]
    extents = [-1 if extent is None else extent for extent in kind.shape]
    casts = any(type(one) is Cast for one in steps[:1])

    def compile(dtype: DType) -> _core.RowDecoder:
        if dtype is not stored and not can_cast(stored):
            raise UsageError(f"Cast needs real numbers, and {field.name!r} is {kind}")
        made = None if None in shape else shape
        return _core.slice_decoder(columns, bool(npy), stored, extents, step.slicing(), dtype, made, casts)

    decoder = TensorDecoder([step], steps, compile, stored, len(shape))
    if None in shape:
        decoder.joins_as = "stacked" if None in shape[1:] else "ragged"
    return decoder


def npy_type(dataset: DatasetImpl, name: str, steps: Sequence[Any]) -> Array | None:
    """What a field of .npy files is taken to hold, which its first file shows. None if the engine cannot read that.

    The other files may differ in the dimensions that are cut. If other steps pad, list or cut them, in all.
    """
    column, step = dataset.known_columns[name], first_slice(steps)[0]
    rows = dataset.narrowed(narrowed(dataset.schema.root, [column]))
    assert step
    for index in range(min(_ROWS_TRIED, rows.index_range)):
        with contextlib.suppress(CorruptDataError):  # Its own batch reports it.
            (value,) = rows.read([index])
            for key in column.keys:
                value = value and value[int(key) if isinstance(value, tuple) else key]
            if not isinstance(value, np.ndarray):
                continue
            if not find_dtype(dtype := value.dtype.newbyteorder("=")):
                return None
            evened = any(type(one) in (Pad, AsList) or isinstance(one, Slice) for one in steps if one is not step)
            varies = range(value.ndim) if evened else step.sizes(value.ndim)
            return Array(dtype, [None if number in varies else size for number, size in enumerate(value.shape)])
    return None
