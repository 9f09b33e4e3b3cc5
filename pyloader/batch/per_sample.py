"""Batches of any map-style dataset, made by Python: in torch's worker processes, or on the prefetcher's thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from pyloader import _core
from pyloader._core import Form
from pyloader.base.arguments import join_path
from pyloader.base.ragged import Ragged
from pyloader.base.tree import lies_in
from pyloader.batch.field_steps import form_of
from pyloader.batch.image_fields import pixels_of
from pyloader.batch.plan import Request
from pyloader.datasets.native import NativeDataset
from pyloader.errors import CorruptDataError, UsageError
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Image, Struct, Tuple, Type

Hand = tuple[list[int], list[int], int]  # Indices, their variants, and how many are not fillers.


class Batches(torch.utils.data.Dataset[Any]):
    """A dataset of whole batches, indexed by hand."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, request: Request) -> None:
        self.dataset, self.collate_fn, self.request = dataset, collate_fn, request

    def loader(self, schedule: _core.Schedule, num_workers: int, seed: int) -> DataLoader[Any]:
        # A generator of its own keeps the global one untouched, and gives each rank's workers their own seeds.
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(
            self, None, sampler=_hands(schedule), num_workers=num_workers, collate_fn=_as_it_is, generator=generator
        )

    def __getitem__(self, hand: Hand) -> Any:
        """The batch, and the index of each row that gave way to a filler, with the reason."""
        indices, variants, real = hand
        request, mask = self.request, torch.arange(len(indices)) < real
        skipped: list[tuple[int, str]] = []
        if request.max_skipped is None:
            samples = self._fetch(indices, variants)
        else:
            samples = self._fetch_skipping(indices, variants, mask, skipped, request.max_skipped)
        batch = self._collate(samples)
        added = {request.index_key: torch.tensor(indices), request.mask_key: mask}
        for key, value in added.items():
            if key is not None:
                if not isinstance(batch, MutableMapping) or key in batch:
                    raise UsageError(
                        f"index_key and mask_key add a new key to a dict, and cannot add {key!r} to this batch"
                    )
                batch[key] = value
        return batch, skipped

    def _fetch(self, indices: list[int], variants: list[int]) -> list[Any]:
        dataset = self.dataset
        if isinstance(dataset, NativeDataset):
            return dataset._read(indices, variants)
        if callable(getattr(dataset, "__getitems__", None)):
            return list(dataset.__getitems__(indices))
        return [dataset[index] for index in indices]

    def _fetch_skipping(
        self, indices: list[int], variants: list[int], mask: torch.Tensor, skipped: list[tuple[int, str]], limit: int
    ) -> list[Any]:
        """Changes the indices and the mask where it puts a filler: the batch's first good row, else a later one."""
        good: dict[int, Any] = {}
        for row, index in enumerate(indices):
            try:
                good[index] = self._fetch([index], [variants[row]])[0]
            except Exception as error:
                skipped += [(index, f"sample {index}: {error!r}")] * bool(mask[row])
                mask[row] = False
        for index in range(indices[0] + 1, indices[0] + 1 + limit):
            if good:
                break
            with contextlib.suppress(Exception):
                good[index % len(self.dataset)] = self._fetch([index % len(self.dataset)], variants[:1])[0]
        if not good:
            raise CorruptDataError(
                f"no good sample is left to fill a batch with, near sample {indices[0]}: {skipped[:1]}"
            )
        indices[:] = [index if index in good else next(iter(good)) for index in indices]
        return [good[index] for index in indices]

    def _collate(self, samples: list[Any]) -> Any:
        columns = self.request.columns
        if self.collate_fn is None and isinstance(self.dataset, NativeDataset):
            return _select(_collate_by_schema(self.dataset.schema.root, samples), columns)
        return (self.collate_fn or default_collate)([_select(sample, columns) for sample in samples])


def _hands(schedule: _core.Schedule) -> Iterator[Hand]:
    return map(schedule.deal, range(schedule.steps))


def _as_it_is(batch: Any) -> Any:
    return batch


def _select(sample: Any, columns: Sequence[str] | None) -> Any:
    if columns is None:
        return sample
    found: set[str] = set()

    def keep(value: Any, path: str) -> Any:
        if path in columns:
            found.update(column for column in columns if lies_in(column, [path]))
            return value
        members = (
            value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
        )
        named = ((key, join_path(path, key), member) for key, member in members)
        kept = {key: keep(member, name) for key, name, member in named if any(lies_in(c, [name]) for c in columns)}
        return kept if isinstance(value, Mapping) else tuple(kept.values())

    selected = keep(sample, "")
    if missing := set(columns) - found:
        raise UsageError(f"columns names {min(missing)!r}, which a sample lacks")
    return selected


def _collate_by_schema(kind: Type, values: list[Any]) -> Any:
    """The same batch as the native path makes."""
    if isinstance(kind, Struct):
        return {key: _collate_by_schema(kind.fields[key], [value[key] for value in values]) for key in values[0]}
    if isinstance(kind, Tuple):
        return tuple(map(_collate_by_schema, kind.items, map(list, zip(*values, strict=True))))
    if isinstance(kind, Image):
        images = [pixels_of(image, kind.mode or "RGB") for image in values]
        return torch.stack(images) if kind.size else images
    node = lay_out(kind)
    form = form_of(node)
    if form == Form.objects:
        return values
    dtype = node.elements.dtype
    assert dtype
    convert = functools.partial(np.asarray, dtype=dtype.carrier)
    rows = [value if isinstance(value, torch.Tensor) else torch.from_numpy(convert(value)) for value in values]
    if form == Form.dense:
        return torch.stack(rows)
    return Ragged(torch.cat(rows), torch.tensor([0, *map(len, rows)]).cumsum(0))
