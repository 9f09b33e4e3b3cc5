"""Batches that the engine gathers on a thread or in a process of Python's, so that Python can go on with them there."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pyloader import _core
from pyloader.base import native
from pyloader.batch.per_sample import Hand
from pyloader.batch.plan import BatchPlan
from pyloader.batch.skipping import SkippedRows
from pyloader.datasets.native import NativeDataset
from pyloader.schema.dtypes import TORCH_DTYPES


class HostBatches(torch.utils.data.Dataset[Any]):
    """Gives the plan's outputs after the user's functions, on the host. Each batch is made by the thread that asks."""

    def __init__(self, dataset: NativeDataset, plan: BatchPlan, at_once: int, ahead_bytes: int) -> None:
        self._dataset, self._plan, self._limits = dataset, plan, (at_once, ahead_bytes)

    @functools.cached_property
    def reader(self) -> _core.Reader:
        """Opened at first use, and so in the worker process if there is one."""
        transfer = native.transfer()
        outlet = transfer.Target(torch.device("cpu"), TORCH_DTYPES).open_outlet(transfer.Traffic(*self._limits), 1)
        return _core.Reader(self._dataset._source, self._plan.compiled, outlet)

    def __getitem__(self, hand: Hand) -> tuple[list[Any], SkippedRows]:
        outputs, skipped = self.reader.read(*hand)
        return self._plan.apply_functions(outputs), skipped

    def of_step(self, schedule: _core.Schedule, step: int) -> tuple[list[Any], SkippedRows]:
        outputs, skipped = self.reader.read_step(schedule, step)
        return self._plan.apply_functions(outputs), skipped
