"""Applies users' own functions to the rows of a field, and joins their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyloader._util.tree import Tree
from pyloader.errors import TransformError, UsageError
from pyloader.media.pillow_decoder import pixels_of
from pyloader.schema.dtypes import find_dtype
from pyloader.transforms.tensors import AsList, Cast, Pad

_UNTYPED = torch.empty(0, dtype=torch.bool, device="cpu")


@dataclass(frozen=True)
class RowFunctions:
    """The functions of one field, and how their results become a batch."""

    name: str
    steps: Sequence[Callable[[Any], Any]]
    as_list: bool = False
    cast: Cast | None = None
    pad: Pad | None = None
    channels_last: bool = False

    @classmethod
    def of_steps(cls, name: str, steps: Sequence[Any], channels_last: bool) -> RowFunctions:
        """`steps` are functions, and then any `Cast`, `Pad` or `AsList` for their results."""
        count = next((n for n, step in enumerate(steps) if type(step) in (AsList, Cast, Pad)), len(steps))
        joins = {type(step): step for step in steps[count:] if type(step) in (AsList, Cast, Pad)}
        strays = [step for step in steps[:count] if not callable(step)]
        strays += [step for step in steps[count:] if joins.get(type(step)) is not step or getattr(step, "unit", None)]
        if strays or (AsList in joins and len(joins) > 1):
            raise UsageError(
                f"{(strays or [joins[AsList]])[0]!r} cannot stand there: {name!r} takes a Decode first, then "
                "transforms and functions, then a Cast and a Pad or else AsList, then a Normalize"
            )
        return cls(name, steps[:count], AsList in joins, joins.get(Cast), joins.get(Pad), channels_last)

    def of_row(self, value: Any, index: Any) -> Any:
        try:
            for step in self.steps:
                value = step(value)
        except Exception as error:
            raise TransformError(f"sample {index}, field {self.name}: a transform raised {error!r}") from error
        return value

    def join(self, rows: list[Any], indices: Sequence[Any], collate: Callable[[list[Any]], Any]) -> Any:
        """Makes a batch of the rows' results. If its `Pad` adds keys, it gives a tuple with their values after that."""
        if self.as_list:
            return rows
        pad = self.pad
        # Before a Pad or a Cast, an image of one band stays a plain array, as a mask is.
        if all(isinstance(row, PIL.Image.Image) and (row.getbands()[1:] or not (pad or self.cast)) for row in rows):
            rows, pad = list(map(pixels_of, rows)), pad and pad.for_images()
        if pad or self.cast:
            tensors = [self._numbers(row, index) for row, index in zip(rows, indices, strict=True)]
            if pad:
                return self._padded(tensors, indices, pad)
            rows = list(tensors)
        try:
            batch = collate(rows)
        except (RuntimeError, TypeError, KeyError) as error:
            raise TransformError(
                f"samples {list(indices)}, field {self.name}: the function's results cannot be stacked: {error}. "
                "End the transforms with Pad or AsList if they differ in size"
            ) from error
        if not self.channels_last:
            return batch
        tree = Tree(batch)
        return tree.rebuild(map(_channels_last, tree.leaves))

    def _numbers(self, row: Any, index: Any) -> torch.Tensor:
        try:
            tensor = row if isinstance(row, torch.Tensor) else torch.from_numpy(np.array(row, order="C"))
        except (TypeError, ValueError):
            raise TransformError(
                f"sample {index}, field {self.name}: {self.pad or self.cast} needs numbers, in an array or in lists of "
                f"one length, and got the {type(row).__name__} {repr(row)[:100]}"
            ) from None
        if self.cast:
            try:
                return self.cast.convert(tensor)
            except OverflowError as error:
                raise TransformError(f"sample {index}, field {self.name}: {error}") from None
        # An empty list has no type, and must not turn the other rows' integers into floats.
        return _UNTYPED if isinstance(row, list | tuple) and not row else tensor

    def _padded(self, rows: list[torch.Tensor], indices: Sequence[Any], pad: Pad) -> Any:
        filled = [row for row in rows if row.shape != (0,)]
        typed = [row for row in rows if row is not _UNTYPED]
        dtype = (typed[0] if typed else torch.from_numpy(np.array(pad.value))).dtype
        model = (filled or rows)[0]
        try:
            lengths = dict(pad.dimensions(model.ndim))
        except UsageError as error:
            raise TransformError(f"sample {indices[0]}, field {self.name}: {error}") from None
        for row, index in zip(rows, indices, strict=True):
            if row.shape != (0,) and (problem := _why_not_paddable(tuple(row.shape), tuple(model.shape), lengths)):
                raise TransformError(f"sample {index}, field {self.name}: its shape is {tuple(row.shape)}, {problem}")
        for row in typed:
            dtype = dtype if row.dtype == dtype else torch.promote_types(dtype, row.dtype)
        if known := find_dtype(dtype):
            pad.element(known)
        sizes = [[0 if row.shape == (0,) else row.shape[number] for number in lengths] for row in rows]
        widths = {
            number: length if length > 0 else -(-max(own) // pad.multiple_of) * pad.multiple_of
            for (number, length), own in zip(lengths.items(), zip(*sizes, strict=True), strict=True)
        }
        shape = [widths.get(number, size) for number, size in enumerate(model.shape)]
        batch = torch.full((len(rows), *shape), pad.value, dtype=dtype)
        mask = torch.zeros(len(rows) * (pad.mask_key is not None), *widths.values(), dtype=torch.bool)
        for place, (row, own) in enumerate(zip(rows, sizes, strict=True)):
            ends = [slice(-size, None) if pad.side == "left" else slice(size) for size in own]
            spans = dict(zip(widths, ends, strict=True))
            if all(own):
                batch[place][tuple(spans.get(number, slice(None)) for number in range(model.ndim))] = row
                mask[(slice(place, place + 1), *spans.values())] = True
        added = [mask] * (pad.mask_key is not None) + [torch.tensor(sizes).squeeze(1)] * (pad.size_key is not None)
        return (batch, *added) if added else batch


def _why_not_paddable(shape: tuple[int, ...], model: tuple[int, ...], lengths: dict[int, int]) -> str:
    if len(shape) != len(model):
        return f"beside {model}. Pad needs rows with as many dimensions"
    for number, size in enumerate(shape):
        if number not in lengths and size != model[number]:
            return f"beside {model}. Add {number} to Pad's dim"
        if 0 < lengths.get(number, -1) < size:
            return f"and Pad's length is {lengths[number]}"
    return ""


def _channels_last(leaf: Any) -> Any:
    is_images = isinstance(leaf, torch.Tensor) and leaf.ndim == 4
    return leaf.contiguous(memory_format=torch.channels_last) if is_images else leaf
