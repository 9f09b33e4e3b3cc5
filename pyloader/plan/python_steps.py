"""What the engine leaves of a field's steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pyloader._core import Form
from pyloader.errors import UsageError
from pyloader.plan.image_tail import Tail
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.dtypes import DType
from pyloader.schema.fields import Field, Padding
from pyloader.transforms.tensors import Pad

NATIVE, PYTHON, DEVICE = "native", "python", "device"


class PlacedStep(NamedTuple):
    """Where a step runs."""

    step: Any
    where: str
    view: int | None = None


@dataclass
class Remaining:
    of_rows: RowFunctions | None = None  # Before the transfer.
    of_tensors: list[Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=list)  # After it.
    tail: Tail | None = None  # Also after it.
    views: list[Remaining] | None = None  # If the field has an output for each.
    as_list: bool = False
    mask_key: str | None = None
    size_key: str | None = None
    places: list[PlacedStep] = field(default_factory=list)


def left_to(functions: RowFunctions | None, last: Callable[[torch.Tensor], torch.Tensor] | None) -> Remaining:
    remaining = Remaining(functions, [last] if last else [])
    if functions and functions.pad:
        remaining.mask_key, remaining.size_key = functions.pad.mask_key, functions.pad.size_key
    return remaining


def padded(target: Field, pad: Pad, dtype: DType, rank: int | None) -> Remaining:
    target.form = Form.padded
    target.padding = Padding(pad.element(dtype), pad.dimensions(rank), pad.multiple_of, pad.side == "left")
    return Remaining(mask_key=pad.mask_key, size_key=pad.size_key)


def stack(target: Field, dtype: DType) -> None:
    """Makes one tensor of a decoder's rows, which must then have one shape."""
    target.form, target.padding = Form.padded, Padding(bytes(dtype.size), [], 1, False)


def too_late(step: Any, name: str) -> UsageError:
    return UsageError(f"{step} works on a whole batch, so no step or function of a row of {name!r} can follow it")
