"""Collates by writing each sample's large tensors and arrays straight into their rows in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pyloader import _core
from pyloader._util.torch_internals import collate as torchs
from pyloader.execution import collation
from pyloader.execution.workers.serialization import LARGE_BYTES

_LEAST_ROW_BYTES = 2 << 10  # Smaller rows are stacked faster all at once.
_MOST_MEMBERS, _DEEPEST = 64, 8  # Beyond these, a container is left as it is.
_ARRAYS = (np.ndarray, np.memmap)


@dataclass(frozen=True)
class SharedTensor:
    """A tensor of the batch, in shared memory. In a sample, it stands for the value that was copied to its row."""

    offset: int
    dtype: Any  # torch's or numpy's
    shape: tuple[int, ...]  # Of all rows.


class SharedBatch:
    """One worker's view of the tensors of a batch that several workers may fill."""

    def __init__(self, slot: _core.WorkerSlot) -> None:
        self._slot, self._count, self._is_alone = slot, 0, False
        self._known: dict[tuple[Any, ...], tuple[SharedTensor, Any] | None] = {}  # By path.
        self._worthwhile = collation.has_torchs_rules()

    def store_early(self, sample: Any, row: int, rows: int) -> Any:
        if not self._worthwhile:
            return sample
        stored_early = _changed(sample, (), self._put, row, rows)
        self._worthwhile = any(self._known.values())
        return stored_early

    def _put(self, value: Any, path: tuple[Any, ...], row: int, rows: int) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            if value.requires_grad or value.layout is not torch.strided or value.is_nested or not value.is_cpu:
                return value
        elif kind not in _ARRAYS:
            return value
        if path not in self._known:
            self._known[path] = self._open(value, rows)
        if not (known := self._known[path]):
            return value
        column, memory = known
        if kind is not torch.Tensor and type(memory) is np.ndarray:
            if value.dtype == column.dtype and value.shape == column.shape[1:]:
                memory[row] = value
                return column
        elif value.dtype is column.dtype and value.shape == column.shape[1:]:
            memory[row].copy_(value)
            return column
        return value

    def _open(self, value: Any, rows: int) -> tuple[SharedTensor, Any] | None:
        is_tensor, dtype = type(value) is torch.Tensor, value.dtype
        stacks = not value.is_quantized if is_tensor else dtype.isnative and dtype.char in "?bBhHiIlLefdFD"
        if not stacks or value.nbytes < _LEAST_ROW_BYTES or value.nbytes * rows < LARGE_BYTES:
            return None
        slot, size = self._slot, value.nbytes
        offset = slot.allocate(size * rows) if self._is_alone else slot.column(self._count, size, rows)
        self._count += 1
        if offset is None:
            return None
        column = SharedTensor(offset, dtype, (rows, *value.shape))
        return column, self._view(column).unbind() if is_tensor else self._view(column)

    def _view(self, column: SharedTensor) -> Any:
        where = {"dtype": column.dtype, "count": math.prod(column.shape), "offset": column.offset}
        read: Any = torch.frombuffer if isinstance(column.dtype, torch.dtype) else np.frombuffer
        return read(self._slot.memory(), **where).reshape(column.shape)

    def collate(self, samples: Sequence[Any], *, stored_early: bool) -> Any:
        if not stored_early and type(samples) is list:
            self._known, self._worthwhile, self._is_alone = {}, collation.has_torchs_rules(), True
            samples = [self.store_early(sample, row, len(samples)) for row, sample in enumerate(samples)]
        if not (self._slot.has_columns if stored_early else any(self._known.values())):
            return collation.collate(samples)
        try:
            rules: Any = dict.fromkeys([SharedTensor, *torchs.default_collate_fn_map], self._join)
            return torchs.collate(samples, collate_fn_map=rules)
        except Exception:  # They differ in structure, and torch is to say what it makes of that.
            return collation.collate([_changed(one, (), self._take_back, row, 0) for row, one in enumerate(samples)])

    def _join(self, values: Sequence[Any], *, collate_fn_map: object) -> Any:
        if SharedTensor in map(type, values):
            if all(type(value) is SharedTensor for value in values) and values.count(values[0]) == len(values):
                return torch.as_tensor(self._view(values[0]))
            values = type(values)(self._take_back(value, (), row, 0) for row, value in enumerate(values))  # type: ignore[call-arg]
        return torchs.default_collate(values)

    def _take_back(self, value: Any, path: tuple[Any, ...], row: int, rows: int) -> Any:
        return self._view(value)[row] if type(value) is SharedTensor else value


def _changed(value: Any, path: tuple[Any, ...], change: Callable[..., Any], row: int, rows: int) -> Any:
    kind = type(value)
    if (kind is not tuple and kind is not dict and kind is not list) or len(value) > _MOST_MEMBERS:
        return change(value, path, row, rows)
    if len(path) == _DEEPEST:
        return value
    if kind is dict:
        return {key: _changed(member, (*path, key), change, row, rows) for key, member in value.items()}
    return kind([_changed(member, (*path, n), change, row, rows) for n, member in enumerate(value)])
