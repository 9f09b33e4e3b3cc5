"""What the engine is told about each field of a batch. csrc/gather/plan.h describes the forms."""

from __future__ import annotations

from dataclasses import dataclass

from pyloader._core import Form, RowDecoder
from pyloader.schema.dtypes import DType


@dataclass
class Cleaning:
    """A field's `FillNull`, `Lookup` and `Cast`, as csrc/gather/table_steps.h takes them."""

    dtype: DType
    positions: list[tuple[bytes, int]] | None = None
    unknown: int | None = None
    unit_nanos: int = 0
    rounds: bool = False
    cast_from: DType | None = None
    fill: bytes | None = None


@dataclass
class Padding:
    element: bytes  # After the cast.
    dimensions: list[tuple[int, int]]  # The number of each, and its length or -1.
    multiple_of: int
    left: bool
    sizes_on_host: bool | None = None  # None for no sizes.


@dataclass
class Field:
    name: str
    form: Form
    path: list[int] | None  # Child numbers from the schema's root. None for a field that is not stored.
    on_host: bool
    cast: DType | None = None
    padding: Padding | None = None
    mask_on_host: bool | None = None  # None for no mask.
    decoder: RowDecoder | None = None
    cleaning: Cleaning | None = None
