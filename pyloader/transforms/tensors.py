"""Transforms of numbers, arrays and lists of numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pyloader._util.arguments import integer, one_of
from pyloader.errors import UsageError
from pyloader.schema.datetimes import UNITS
from pyloader.schema.dtypes import DTYPES, DType, find_dtype
from pyloader.transforms.step import Step


def can_cast(dtype: DType) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def as_element(value: Any, dtype: DType, what: str) -> bytes:
    try:
        element = torch.tensor([value], dtype=dtype.torch, device="cpu")
        fits = dtype.kind not in "biu" or element.item() == value
    except (RuntimeError, TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise UsageError(f"{dtype.name} cannot hold {what} {value!r}. Add a Cast to a type that can")
    return element.view(torch.uint8).numpy().tobytes()


@functools.cache
def _narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some values of the source lie outside the target's range."""
    if torch.bool in (source, target):
        return False
    if source.is_floating_point and not target.is_floating_point:
        return True
    given, held = (torch.finfo(one) if one.is_floating_point else torch.iinfo(one) for one in (source, target))
    return given.min < held.min or given.max > held.max


class Cast(Step):
    """Converts a field as `Tensor.to(dtype)` would. A value outside the dtype's range is an error.

    A float dtype rounds the values, and an integer dtype drops their fractions.

    Dates and timestamps count from 1970 in UTC, and a time of day from midnight. Python's types have the unit of
    microseconds, or of days for a `date`. Joined files have the finest of their units, but timestamps in nanoseconds
    join only each other.

    Args:
        dtype: A bool, an integer, or a real float of 16 bits or more.
        unit: For dates, times and durations: "W", "D", "h", "m", "s", "ms", "us" or "ns". They are counted in it,
            rounded down. By default they are counted in their own unit.
    """

    def __init__(self, dtype: Any, *, unit: str | None = None) -> None:
        one_of("unit", unit, (None, *UNITS))
        self.unit = unit
        found = find_dtype(dtype)
        if found is None or not can_cast(found):
            raise UsageError(
                f"Cast converts to bool, an integer type or a real float of 16 bits or more, not {dtype!r}"
            )
        self.dtype = found.name

    def convert(self, tensor: torch.Tensor) -> torch.Tensor:
        """Casts a tensor. Raises `OverflowError` for the values that the engine refuses: see csrc/chunk/cast.h."""
        dtype = DTYPES[self.dtype].torch
        assert dtype
        result = tensor.to(dtype)
        if tensor.is_complex() or not tensor.numel() or not _narrows(tensor.dtype, dtype):
            return result
        values = (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
        if dtype.is_floating_point:
            misfits = values[result.isinf().numpy(force=True) & np.isfinite(values)][:1].tolist()
        else:
            limits, ends = torch.iinfo(dtype), (values.min().item(), values.max().item())
            misfits = [end for end in ends if not limits.min - 1 < end < limits.max + 1]
        if misfits:
            raise OverflowError(
                f"it has the value {misfits[0]}, which {self.dtype} cannot hold. Cast it to a dtype that can"
            )
        return result


class Pad(Step):
    """Makes one tensor of lists, arrays or images that differ in size. It is as large as the batch's largest.

    Args:
        value: Fills the rest. With a `Cast`, it need only fit the new dtype.
        multiple_of: Rounds the size up.
        side: Where the padding goes: "right" or "left".
        mask_key: Adds a bool field beside this one that is false for the padding. It has the padded dimensions alone.
        length: The size to pad to in every batch, or one for each dimension. A larger row is an error.
        dim: The dimension of a row that varies, or several. An image is padded in its height and width.
        size_key: Adds an int64 field with each row's own size, or its sizes in several dimensions.
    """

    def __init__(
        self,
        value: float,
        *,
        multiple_of: int = 1,
        side: str = "right",
        mask_key: str | None = None,
        length: int | Sequence[int] | None = None,
        dim: int | Sequence[int] = 0,
        size_key: str | None = None,
    ) -> None:
        one_of("side", side, ("right", "left"))
        if not isinstance(value, int | float | complex | np.number | np.bool_):
            raise UsageError(f"Pad needs a number to pad with, not {value!r}")
        self.value = value.item() if isinstance(value, np.generic) else value
        self.multiple_of, self.side, self.mask_key = integer("multiple_of", multiple_of, 1, 2**24), side, mask_key
        self.dim, self.size_key = _one_or_more("dim", dim, -64, 63), size_key
        if mask_key is not None and mask_key == size_key:
            raise UsageError(f"Pad's mask_key and size_key are both {mask_key!r}")
        self.length = None if length is None else _one_or_more("length", length, 1, 2**40)
        if self.length and any(size % self.multiple_of for size in _as_tuple(self.length)):
            raise UsageError(f"Pad's length, {length}, is not a multiple of its multiple_of, {multiple_of}")

    def element(self, dtype: DType) -> bytes:
        return as_element(self.value, dtype, "the padding")

    def dimensions(self, rank: int | None = None) -> list[tuple[int, int]]:
        """Each padded dimension, with its length or -1. Given the rank of a row, none counts from the end."""
        given = _as_tuple(self.dim)
        lengths = self.length if isinstance(self.length, tuple) else (self.length or -1,) * len(given)
        if len(lengths) != len(given):
            raise UsageError(f"Pad has {len(lengths)} lengths for {len(given)} dimensions")
        numbers = [number + (rank or 0) * (number < 0) for number in given]
        if len(set(numbers)) < len(numbers) or (rank is not None and not all(0 <= n < rank for n in numbers)):
            raise UsageError(f"Pad's dim, {self.dim}, does not fit rows of {rank} dimensions")
        return sorted(zip(numbers, lengths, strict=True))

    def for_images(self, channels_last: bool = False) -> Pad:
        if self.dim not in (0, (1, 2), (-2, -1)):
            raise UsageError(f"an image is padded in its height and width, so Pad's dim={self.dim} cannot apply")
        return self.replacing(dim=(0, 1) if channels_last else (1, 2))


def _one_or_more(name: str, given: Any, lowest: int, highest: int) -> int | tuple[int, ...]:
    if isinstance(given, Sequence) and given:
        return tuple(integer(name, one, lowest, highest) for one in given)
    return integer(name, given, lowest, highest)


def _as_tuple(given: int | tuple[int, ...]) -> tuple[int, ...]:
    return given if isinstance(given, tuple) else (given,)


class AsList(Step):
    """Gives a list with one entry a row, instead of stacking them. For a function whose results differ in size."""
