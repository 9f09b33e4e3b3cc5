"""What the engine is told about each field of a batch. csrc/gather/plan.h describes the forms."""

from __future__ import annotations

from dataclasses import dataclass

from pyloader._core import Form, RowDecoder
from pyloader.schema.dtypes import DType


@dataclass
class Cleaning:
    """csrc/gather/cleaning.h describes it."""

    dtype: DType
    positions: list[tuple[bytes, int]] | None = None
    unknown: int | None = None
    unit_nanos: int = 0
    rounds: bool = False
    cast_from: DType | None = None
    fill: bytes | None = None


@dataclass
class Field:
    name: str
    form: Form
    path: list[int] | None  # Child numbers from the schema's root. None for a field that is not stored.
    on_host: bool
    cast: DType | None = None
    padding: bytes = b""  # One element, after the cast.
    multiple_of: int = 1
    pad_left: bool = False
    mask_on_host: bool | None = None  # None for no mask.
    decoder: RowDecoder | None = None
    cleaning: Cleaning | None = None
