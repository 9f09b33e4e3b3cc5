"""Steps that keep a part of an array or a list."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pyloader import _core
from pyloader._util.arguments import integer, one_of
from pyloader._util.randomness import sample_key
from pyloader.errors import UsageError
from pyloader.transforms.step import Step

_LONGEST = 2**56
patch_notes: contextvars.ContextVar[_core.PatchNotes | None] = contextvars.ContextVar("patch notes", default=None)


@contextlib.contextmanager
def one_sample(notes: _core.PatchNotes | None = None) -> Iterator[None]:
    """Within it, the patches and clips that Python cuts are checked against each other, and against the engine's."""
    token = patch_notes.set(notes or _core.PatchNotes())
    try:
        yield
    finally:
        patch_notes.reset(token)


class Slice(Step):
    label = 0  # With a sample's key, it seeds the draws.
    sharers: Sequence[str] = ()  # The fields that get this place, if there are several.

    def slicing(self) -> _core.Slicing:
        raise NotImplementedError

    def sizes(self, rank: int) -> dict[int, int]:
        """For each dimension that it cuts of a row of this rank: the most that is left."""
        raise NotImplementedError

    def of_row(self, value: Any) -> Any:
        """Does in Python what the engine would."""
        if isinstance(value, list | tuple):
            box = self.slicing().of_array(self._shape_of(value), sample_key(), patch_notes.get())
            return _cut_lists(value, box)
        if not isinstance(value, np.ndarray | torch.Tensor):
            raise UsageError(f"{self!r} takes an array or a list, and got the {type(value).__name__}")
        part = value[tuple(self.slicing().of_array(value.shape, sample_key(), patch_notes.get()))]
        return (
            part.clone() if isinstance(part, torch.Tensor) else np.array(part, part.dtype.newbyteorder("="), order="C")
        )

    def _shape_of(self, items: Sequence[Any]) -> Sequence[int]:
        return [len(items)]


def stackable(part: Any) -> Any:
    """torch would collate lists item by item, across the rows."""
    if isinstance(part, list | tuple) and (part := np.array(part)).dtype.kind not in "biufc":
        raise UsageError("its part is a list of other things than numbers. End the transforms with AsList")
    return part


def _cut_lists(items: Any, box: Sequence[slice]) -> Any:
    return [_cut_lists(item, box[1:]) for item in items[box[0]]] if box[1:] else items[box[0]]


class RandomPatch(Slice):
    """Cuts a part out of an array or a list, at random offsets. Only that part is read.

    Fields with patches of one size get the same offsets, such as a volume and its labels. They must then be equally
    large in those dimensions. A row that is smaller than the patch is an error.

    A member of a tar, and a file at a URL, are read whole. A field's .npy files need one dtype, unless a `Cast`
    follows. They must also agree in the dimensions that are not cut, unless `Pad` or `AsList` follows.

    Args:
        size: The size in the last dimension, or a tuple of sizes for the last few.
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        sides = tuple(size) if isinstance(size, Sequence) and size else (size,)
        self.size = tuple(integer("size", side, 1, _LONGEST) for side in sides)

    def slicing(self) -> _core.Slicing:
        return _core.Slicing(_core.Keep.random, self.size, self.label, " and ".join(map(repr, self.sharers)).encode())

    def sizes(self, rank: int) -> dict[int, int]:
        return dict(zip(range(rank - len(self.size), rank), self.size, strict=True))

    def _shape_of(self, items: Sequence[Any]) -> Sequence[int]:
        is_nested = any(isinstance(item, list | np.ndarray | torch.Tensor) for item in items[:1])
        return np.shape(items) if is_nested else [len(items)]


class Truncate(Slice):
    """Keeps the "first" or the "last" items of a list, or of an array's first dimension. A shorter row stays whole.

    A `Budget` counts what is left. Give it to each field that must stay aligned, such as `input_ids` and `labels`.
    """

    def __init__(self, length: int, keep: str = "first") -> None:
        one_of("keep", keep, ("first", "last"))
        self.length, self.keep = integer("length", length, 1, _LONGEST), keep

    def slicing(self) -> _core.Slicing:
        return _core.Slicing(_core.Keep.first if self.keep == "first" else _core.Keep.last, [self.length], 0, b"")

    def sizes(self, rank: int) -> dict[int, int]:
        return {0: self.length}
