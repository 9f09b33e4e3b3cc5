"""What the engine is told about each field of a batch. csrc/gather/plan.h describes the forms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyloader._core import Form, RowDecoder, Slicing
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


@dataclass(frozen=True)
class Entries:
    """Has a decoder take each entry of a list, or of an array's first dimension, as a row."""

    path: list[int]
    share_draws: bool
    count: int | None  # In each row, if that is fixed.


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
    slicing: Slicing | None = None
    entries: Entries | None = None
    sources: Sequence[int] = ()  # How many indices each source of a mix has.
