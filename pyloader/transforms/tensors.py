"""Transforms of numbers, arrays and lists of numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pyloader.base.arguments import integer, one_of
from pyloader.errors import UsageError
from pyloader.schema.dtypes import DType, find_dtype
from pyloader.schema.moments import UNITS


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


class Cast:
    """Converts a field as `Tensor.to(dtype)` would: between booleans, integers, and real floats of 16 bits or more.

    Dates, times and durations are counted first: in their own unit, or rounded down to `unit`, such as "s" or "D".
    """

    unit: str | None = None

    def __init__(self, dtype: Any, *, unit: str | None = None) -> None:
        one_of("unit", unit, (None, *UNITS))
        self.unit = unit
        found = find_dtype(dtype)
        if found is None or not can_cast(found):
            raise UsageError(
                f"Cast converts to bool, an integer type or a real float of 16 bits or more, not {dtype!r}"
            )
        self.dtype = found.name

    def __repr__(self) -> str:
        return f"Cast(torch.{self.dtype}{f', unit={self.unit!r}' if self.unit else ''})"


class Pad:
    """Makes rows of unequal length one tensor, as wide as the batch's longest, rounded up to `multiple_of`.

    `mask_key` adds a bool field beside this one that is false for the padding.
    """

    def __init__(self, value: float, *, multiple_of: int = 1, side: str = "right", mask_key: str | None = None) -> None:
        one_of("side", side, ("right", "left"))
        if not isinstance(value, int | float | complex | np.number | np.bool_):
            raise UsageError(f"Pad needs a number to pad with, not {value!r}")
        self.value = value.item() if isinstance(value, np.generic) else value
        self.multiple_of, self.side, self.mask_key = integer("multiple_of", multiple_of, 1, 2**24), side, mask_key

    def element(self, dtype: DType) -> bytes:
        return as_element(self.value, dtype, "the padding")

    def __repr__(self) -> str:
        return f"Pad({self.value!r}, multiple_of={self.multiple_of}, side={self.side!r}, mask_key={self.mask_key!r})"


class AsList:
    """Gives a list with one entry a row, in place of stacking them. For a function whose results differ in size."""

    def __repr__(self) -> str:
        return "AsList()"
