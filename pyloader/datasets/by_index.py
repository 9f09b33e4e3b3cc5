"""Keeps `mix` and `weighted` from loaders that read by index, which would get the rows of epoch 0 for ever."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from pyloader._util.torch_internals import FETCH_MODULE
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import NativeDataset, impl_of
from pyloader.errors import UsageError


def check_indexable(dataset: Any) -> None:
    """Raises if it draws other rows in each epoch, or is one of our or torch's wrappers around such a dataset."""
    waiting = [dataset]
    while waiting:
        one = waiting.pop()
        if isinstance(one, NativeDataset) and impl_of(one).redrawn_by:
            raise _refusal(impl_of(one).redrawn_by)
        if isinstance(one, Mapped):
            waiting.append(one.source)
        elif isinstance(one, Subset):
            waiting.append(getattr(one, "dataset", None))
        elif isinstance(one, ConcatDataset | StackDataset):
            parts = getattr(one, "datasets", ())
            waiting += parts.values() if isinstance(parts, dict) else parts


def check_caller(maker: str) -> None:
    """Raises inside a loader. The stack shows that through any wrapper, and torch's loader gives no other sign."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__reads_by_index__") or frame.f_globals.get("__name__") == FETCH_MODULE:
            raise _refusal(maker)
        frame = frame.f_back


def _refusal(maker: str) -> UsageError:
    return UsageError(
        f"{maker} draws other rows in each epoch. A DataLoader, or any dataset around it, reads it by index, and "
        f"would get the rows of epoch 0 for ever. Give it directly to a Loader: Loader({maker}(...), batch_size, "
        "shuffle=True), with .map(fn) for code of your own. To keep one draw for good, use save(dataset, path)"
    )
