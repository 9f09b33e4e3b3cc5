"""Makes the values of Lightning's `self.log` exact when the ranks' batches differ in size, or are fillers."""

from __future__ import annotations

from typing import Any

import torch

from pyloader._util.ragged import Ragged
from pyloader._util.torch_internals import tree_iter


class ExactLogs:
    """Replaces two methods of the collection in which one of Lightning's loops keeps what is logged."""

    def __init__(self, results: Any, world_size: int) -> None:
        self._results, self._world_size = results, world_size
        self.is_filler = False  # Whether the latest batch has no row of this rank's own.
        results.update_metrics, results._extract_batch_size = self._update, self._batch_size

    def _batch_size(self, metric: Any, given: int | None, meta: Any) -> Any:
        """Lightning would take the length of a `Ragged`'s first row for the batch's size."""
        results = self._results
        if given is None and results.batch_size is None and meta.on_epoch:
            first = next((leaf for leaf in tree_iter(results.batch) if isinstance(leaf, torch.Tensor | Ragged)), None)
            if isinstance(first, Ragged):
                results.batch_size = len(first)
        return type(results)._extract_batch_size(results, metric, given, meta)

    def _update(self, key: str, value: Any, batch_size: int) -> None:
        results, metric = self._results, self._results[key]
        update = type(results).update_metrics
        if self.is_filler and results.batch is not None and metric.is_tensor and metric.meta.on_epoch:
            before = metric.value
            update(results, key, value, 0)  # It cannot be skipped, since the ranks may meet in it.
            metric.value = before
        else:  # Lightning truncates the mean of the ranks' weights. These leave no remainder.
            update(results, key, value, batch_size * self._world_size if metric.meta.sync.should else batch_size)
