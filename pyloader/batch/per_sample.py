"""Batches that Python collates: of another library's dataset, or by a `collate_fn`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from pyloader import _core
from pyloader.base.arguments import join_path
from pyloader.base.tree import lies_in
from pyloader.batch.plan import Request
from pyloader.batch.skipping import SkippedRows
from pyloader.datasets.native import is_native
from pyloader.errors import UsageError

Hand = tuple[list[int], list[int], int]  # Indices, their variants, and how many are not fillers.


class CollatedBatches(torch.utils.data.Dataset[Any]):
    """A dataset of whole batches, indexed by hand."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, request: Request) -> None:
        self._dataset, self._collate, self._request = dataset, collate_fn or default_collate, request

    def __getitem__(self, hand: Hand) -> tuple[Any, SkippedRows]:
        indices, variants, real = hand
        request, mask = self._request, torch.arange(len(indices)) < real
        skipped: SkippedRows = []
        if request.max_skipped is None:
            samples = self._fetch(indices, variants)
        else:
            fillers = _core.Fillers(*hand, len(self._dataset), request.max_skipped)
            indices, samples = self._fetch_skipping(fillers, len(indices))
            mask, skipped = torch.tensor(fillers.mask, dtype=torch.bool), fillers.skipped
        batch = self._collate([_select(sample, request.columns) for sample in samples])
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
        dataset = self._dataset
        if is_native(dataset):
            return dataset._read(indices, variants)
        if callable(getattr(dataset, "__getitems__", None)):
            return list(dataset.__getitems__(indices))
        return [dataset[index] for index in indices]

    def _fetch_skipping(self, fillers: _core.Fillers, count: int) -> tuple[list[int], list[Any]]:
        indices: list[int] = []
        samples: list[Any] = []
        while (row := len(samples)) < count:
            index, variant = fillers.row(row)
            try:
                samples.append(self._fetch([index], [variant])[0])
                indices.append(index)
            except Exception as error:
                fillers.replace(row, f"sample {index}: {error!r}".encode(errors="backslashreplace"))
        return indices, samples


def numbers_and_lists(samples: list[Any]) -> dict[str, Any]:
    """Collates dicts that hold another library's objects: a field of numbers as a tensor, and any other as a list."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: default_collate(values) if all(isinstance(value, int | float) for value in values) else values
        for key, values in columns.items()
    }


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
