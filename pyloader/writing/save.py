"""Stores the rows of a dataset as a new one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from typing import Any

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader._util.arrow import pa
from pyloader.datasets.columns import time_type
from pyloader.datasets.concatenating import native_rows
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.impl import OVERLAP_KEY, DatasetImpl
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import impl_of
from pyloader.datasets.scanning import goes_by_chunk, scan
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import MAX_SEED
from pyloader.schema import datetimes
from pyloader.schema.types import Nothing
from pyloader.storage.remote.urls import is_url, local_path
from pyloader.storage.writer import Writer, write_arrays
from pyloader.writing.external_sort import Sorter

_LABEL = 2**36


def save(
    dataset: Any, output: str | os.PathLike[str], *, shuffle: bool = False, seed: int = 0, **writer_options: Any
) -> Dataset:
    """Writes a dataset, a subset or a pack, with its schema and metadata, and opens the result.

    Further options are those of `Writer`.

    The temporary files of a shuffle lie in the output folder, or for a URL in `TMPDIR`.

    Args:
        dataset: Of a `mix` or of `weighted`, the draws of epoch 0 are saved.
        output: A folder or a URL.
        shuffle: Whether to put the rows in a uniformly random order.
        seed: With the number of rows, it decides that order.
    """
    if isinstance(dataset, Mapped):
        raise UsageError(
            "save stores rows as they are, and would ignore map. To store a function's results, use optimize"
        )
    rows, key = impl_of(native_rows(dataset, "save")), _core.derive(integer("seed", seed, 0, MAX_SEED), _LABEL)
    if seed and not shuffle:
        raise UsageError("seed says how to shuffle: pass shuffle=True with it")
    kind, options = rows.schema.root, dict(writer_options)
    if options.get("schema") is None and options.get("mode") != "append" and not isinstance(kind, Nothing):
        options["schema"] = kind
    options["metadata"] = {**_metadata(rows), **overlap_note(rows), **(options.get("metadata") or {})}
    folder = None if is_url(output) else str(local_path(output))
    with (
        Writer(output, **options) as writer,
        contextlib.closing(_in_order(rows, key if shuffle else None, folder)) as pieces,
    ):
        write_arrays(writer, pieces, kind)
    return Dataset(output, storage_options=options.get("storage_options"))


def overlap_note(dataset: DatasetImpl) -> dict[str, str]:
    """The metadata by which `split` knows that rows which were made from these share data."""
    return {OVERLAP_KEY: maker} if (maker := dataset.overlap_from) else {}


def _metadata(dataset: DatasetImpl) -> dict[str, Any]:
    """The dataset's metadata, with each time column's unit, also where the datasets behind it differ in that."""

    def is_noted(leaf: DatasetImpl, path: str) -> bool:
        noted = leaf.metadata.get(datetimes.METADATA_KEY)
        return isinstance(noted, dict) and path in noted

    has_units = any(datetimes.METADATA_KEY in leaf.metadata for leaf in dataset.leaves())
    paths = [
        path for path in dataset.known_columns if has_units and any(is_noted(*at) for at in dataset.stored_at(path))
    ]
    return dataset.metadata | ({datetimes.METADATA_KEY: {p: time_type(dataset, p) for p in paths}} if paths else {})


def _in_order(dataset: DatasetImpl, key: int | None, folder: str | None) -> Generator[pa.Array, None, None]:
    kind, size = dataset.schema.root, dataset.size
    with contextlib.closing(scan(dataset, kind)) as pieces:
        if key is None and not goes_by_chunk(dataset):
            yield from (samples for _, samples in pieces)
            return
        placed = pieces if key is None else ((_core.permute(size, key, rows), samples) for rows, samples in pieces)
        yield from Sorter(kind, folder).sorted(placed, range(size), size * (dataset.traits.row_bytes + 32))
