"""Batches of any map-style dataset, made by Python: in torch's worker processes, or on the prefetcher's thread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from pyloader import _core
from pyloader._arguments import join_path
from pyloader._core import Form
from pyloader.errors import UsageError
from pyloader.read.native import NativeDataset
from pyloader.read.plan import Request, form_of
from pyloader.read.ragged import Ragged
from pyloader.schema.layout import Node, lay_out
from pyloader.tree import lies_in

Hand = tuple[list[int], list[int], int]  # Indices, their variants, and how many are not fillers.


class Batches(torch.utils.data.Dataset[Any]):
    """A dataset of whole batches, indexed by hand."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, request: Request) -> None:
        self._dataset, self._collate_fn, self._request = dataset, collate_fn, request

    def loader(self, schedule: _core.Schedule, num_workers: int, seed: int) -> DataLoader[Any]:
        # A generator of its own keeps the global one untouched, and gives each rank's workers their own seeds.
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(
            self, None, sampler=_hands(schedule), num_workers=num_workers, collate_fn=_as_it_is, generator=generator
        )

    def __getitem__(self, hand: Hand) -> Any:
        indices, variants, real = hand
        request, dataset = self._request, self._dataset
        if isinstance(dataset, NativeDataset):
            samples = dataset._read(indices, variants)
        elif callable(getattr(dataset, "__getitems__", None)):
            samples = dataset.__getitems__(indices)
        else:
            samples = [dataset[index] for index in indices]
        if request.columns is not None:
            samples = [_select(sample, request.columns) for sample in samples]
        batch = self._collate(samples)
        added = {request.index_key: torch.tensor(indices), request.mask_key: torch.arange(len(indices)) < real}
        for key, value in added.items():
            if key is not None:
                if not isinstance(batch, MutableMapping) or key in batch:
                    raise UsageError(
                        f"index_key and mask_key add a new key to a dict, and cannot add {key!r} to this batch"
                    )
                batch[key] = value
        return batch

    def _collate(self, samples: list[Any]) -> Any:
        if self._collate_fn is None and isinstance(self._dataset, NativeDataset):
            return _collate_by_schema(lay_out(self._dataset.schema.root), samples)
        return (self._collate_fn or default_collate)(samples)


def _hands(schedule: _core.Schedule) -> Iterator[Hand]:
    return map(schedule.deal, range(schedule.steps))


def _as_it_is(batch: Any) -> Any:
    return batch


def _select(sample: Any, columns: Sequence[str]) -> Any:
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


def _collate_by_schema(node: Node, values: list[Any]) -> Any:
    """The same batch as the native path makes."""
    if node.kind == "struct" and not node.optional:
        children = dict(zip(node.keys, node.children, strict=True))
        return {key: _collate_by_schema(children[key], [value[key] for value in values]) for key in values[0]}
    if node.kind == "tuple" and not node.optional:
        return tuple(map(_collate_by_schema, node.children, map(list, zip(*values, strict=True))))
    form = form_of(node)
    if form == Form.objects:
        return values
    dtype = (node if form == Form.dense else node.children[0]).dtype
    assert dtype
    convert = functools.partial(np.asarray, dtype=dtype.carrier)
    rows = [value if isinstance(value, torch.Tensor) else torch.from_numpy(convert(value)) for value in values]
    if form == Form.dense:
        return torch.stack(rows)
    return Ragged(torch.cat(rows), torch.tensor([0, *map(len, rows)]).cumsum(0))
