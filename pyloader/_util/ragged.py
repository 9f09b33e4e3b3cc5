"""A batch of rows that differ in length."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, overload

import torch

from pyloader._util.arguments import integer
from pyloader.errors import UsageError

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Ragged:
    """Rows of different lengths, laid end to end: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    It has a `len`, and can be indexed, sliced and looped over. A loader also keeps the offsets on the host, so that
    padding and slicing need not wait for the device.
    """

    __slots__ = ("_host_offsets", "offsets", "values")

    def __init__(self, values: torch.Tensor, offsets: torch.Tensor, host_offsets: torch.Tensor | None = None) -> None:
        self.values, self.offsets, self._host_offsets = values, offsets, host_offsets

    @property
    def host_offsets(self) -> torch.Tensor:
        return self.offsets.cpu() if self._host_offsets is None else self._host_offsets

    @property
    def knows_offsets(self) -> bool:
        """Whether `host_offsets` can be read without waiting for the device."""
        return self._host_offsets is not None or self.offsets.is_cpu

    @property
    def lengths(self) -> torch.Tensor:
        """Each row's length."""
        return self.offsets.diff()

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def longest(self) -> int:
        """The length of the longest row."""
        return int(self.host_offsets.diff().max()) if len(self) else 0

    def to_padded(self, value: float = 0, length: int | None = None) -> torch.Tensor:
        """Pads the rows to one length, and stacks them into one tensor.

        Args:
            value: Fills the end of each row.
            length: By default the longest row's. A smaller one is an error.
        """
        longest = self.longest()
        length = longest if length is None else integer("length", length)
        if length < longest:
            raise UsageError(f"cannot pad to {length}: a row has {longest} items. To cut it, slice the padded tensor")
        values, device = self.values, self.device
        padded = values.new_full((len(self), length, *values.shape[1:]), value)
        rows = torch.repeat_interleave(self.lengths.to(device), output_size=len(values))
        columns = torch.arange(len(values), device=device) - self.offsets.to(device)[rows]
        if values.requires_grad or values.is_complex():
            padded[rows, columns] = values
        else:  # torch cannot index into every dtype.
            bits = _SAME_SIZE[values.element_size()]
            padded.view(bits)[rows, columns] = values.view(bits)
        return padded

    def to_nested(self) -> torch.Tensor:
        """A nested tensor with the jagged layout, which shares the values."""
        return torch.nested.nested_tensor_from_jagged(self.values, self.offsets, max_seqlen=self.longest())

    def tolist(self) -> list[list[Any]]:
        """The values as Python lists, one for each row."""
        values = self.values.tolist()
        return [values[start:end] for start, end in itertools.pairwise(self.host_offsets.tolist())]

    def to(self, *args: Any, **options: Any) -> Ragged:
        """Converts the values as `Tensor.to` does. The offsets follow them to their device."""
        values = self.values.to(*args, **options)
        offsets = self.offsets.to(values.device, non_blocking=options.get("non_blocking", False))
        return Ragged(values, offsets, self.offsets if self.offsets.is_cpu else self._host_offsets)

    def pin_memory(self) -> Ragged:
        return Ragged(self.values.pin_memory(), self.offsets.pin_memory())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> torch.Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Ragged: ...
    def __getitem__(self, index: int | slice) -> torch.Tensor | Ragged:
        """A view of one row, or of a run of rows."""
        host = self.host_offsets
        if not isinstance(index, slice):
            row = range(len(self))[operator.index(index)]
            return self.values[int(host[row]) : int(host[row + 1])]
        start, stop, step = index.indices(len(self))
        if step != 1:
            raise UsageError("a Ragged can only be sliced with a step of 1")
        run = slice(start, max(start, stop) + 1)
        first, last = int(host[start]), int(host[run.stop - 1])
        return Ragged(self.values[first:last], self.offsets[run] - first, host[run] - first)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self.values[start:end] for start, end in itertools.pairwise(self.host_offsets.tolist()))

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values={tuple(self.values.shape)}, {self.dtype}, {self.device})"
