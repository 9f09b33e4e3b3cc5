"""Finds the bucket of each row, from a column or from its image's header."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.datasets import columns
from pyloader.datasets.budget_sizes import count_of, with_columns
from pyloader.datasets.hashing import hashes
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.mixing import SOURCE, source_sizes
from pyloader.datasets.native import impl_of
from pyloader.datasets.rows import as_array
from pyloader.datasets.scanning import decoded_numbers
from pyloader.errors import UsageError
from pyloader.media.image import Image
from pyloader.media.image_decoder import array_decoder, file_decoder
from pyloader.plan.parsing import parse_transforms
from pyloader.plan.request import Request
from pyloader.sampling.buckets import Buckets
from pyloader.schema.projection import Indices, find_column, narrowed, stored_fields
from pyloader.schema.types import required
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import AsImage


def bucket_numbers(buckets: Buckets, data: Any, request: Request) -> NDArray[np.uint32]:
    """For each index of the data. Buckets are numbered as they first come."""
    keys = np.zeros(count_of(data), np.uint64)
    if buckets.by is not None:
        keys = _label_hashes(buckets, data)
    if buckets.image is not None:
        heights, widths = np.maximum(_image_sizes(buckets.image, data, request), 1).T.astype(np.uint64, order="C")
        keys = _core.derive_each(keys, _core.nearest_buckets([size[::-1] for size in buckets.sizes], widths, heights))
    return columns.numbered(pa.chunked_array([keys])).astype(np.uint32)


def _label_hashes(buckets: Buckets, data: Any) -> Indices:
    if buckets.by_columns:
        return functools.reduce(_core.derive_each, (_column_hashes(data, name) for name in buckets.by_columns))
    if len(labels := as_array(buckets.by, "Buckets")) != count_of(data):
        raise UsageError(f"Buckets needs a column, or a label for each of {count_of(data)} samples, not {len(labels)}")
    try:
        return hashes(pa.array(labels.view(np.int64) if labels.dtype.kind in "Mm" else labels, from_pandas=True))
    except (pa.ArrowException, OverflowError) as error:
        raise UsageError(f"Buckets needs labels that are numbers or text: {error}") from None


def _column_hashes(data: Any, name: str) -> Indices:
    if name == SOURCE and (sizes := source_sizes(data)):
        return np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    dataset = impl_of(with_columns(data, [name], "Buckets", "label", "Buckets(8, by=labels)"))
    dataset.class_names([name])

    def hashed(part: DatasetImpl) -> Indices:
        return np.asarray(columns.labels(part, name, "Buckets", hashes, any_type=True).to_numpy(), np.uint64)

    parts = [columns.remembered(part, ["hashes", name], functools.partial(hashed, part)) for part in dataset.indexed()]
    return np.concatenate(parts)


def _image_sizes(image: Any, data: Any, request: Request) -> NDArray[Any]:
    """Heights and widths."""
    if not isinstance(image, str):
        sizes = np.asarray(image)
        if sizes.shape != (count_of(data), 2) or sizes.dtype.kind not in "iu" or not (sizes > 0).all():
            raise UsageError(f"image names a field, or has a height and a width for each of {count_of(data)} samples")
        return np.asarray(sizes.astype(np.int64).clip(1, 2**31 - 1))
    dataset = impl_of(with_columns(data, [image], "Buckets", "height and width", "Buckets(8, image=pairs, sizes=...)"))
    skips = request.max_skipped is not None
    return np.concatenate([_measured(part, image, request.transforms, skips) for part in dataset.indexed()])


def _measured(dataset: DatasetImpl, name: str, transforms: Mapping[str, Sequence[Any]], skips: bool) -> NDArray[Any]:
    """A header that cannot be read gives zeros if its row may be skipped. Otherwise it is an error."""
    rows = dataset.narrowed(narrowed(dataset.schema.root, [find_column(dataset.schema.root, name, "Buckets")]))
    field = next((one for one in stored_fields(rows.schema.root) if one.name == name), None)
    steps = parse_transforms({name: transforms.get(name, ())})[name].steps
    first = steps[0] if steps else None
    if field and isinstance(first, AsImage):
        decoder = array_decoder(field, first, ())
    elif field and isinstance(required(field.type), Image):
        decode = first if isinstance(first, Decode) else Decode()
        decoder = file_decoder(field._replace(type=required(field.type)), decode.replacing(mode="RGB"), ())
    else:
        raise UsageError(f"Buckets needs one image in each row, and {name!r} is {dataset.known_columns[name].type}")

    def compute() -> NDArray[Any]:
        numbers = decoded_numbers(rows, name, _core.header_decoder(decoder.source, []), np.uint32, skips)
        return np.ascontiguousarray(numbers.reshape(-1, 4)[:, 2:])

    turned = [decoder.source.get("exif"), decoder.source.get("axes"), decoder.options.max_pixels]
    return columns.remembered(dataset, ["image sizes", name, turned, skips], compute)
