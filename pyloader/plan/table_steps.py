"""Plans `FillNull`, `Lookup` and the `Cast` of dates and times, which the engine runs as one `Cleaning`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from pyloader.errors import UsageError
from pyloader.schema import datetimes
from pyloader.schema.dtypes import DTYPES, DType, find_dtype
from pyloader.schema.fields import Cleaning
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Array, Bytes, List, Nothing, Number, Text, Type, required
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import Cast, as_element, can_cast

Step = TypeVar("Step")

_INT64 = DTYPES["int64"]


def cleans(kind: Type, steps: Sequence[Any]) -> bool:
    timed = datetimes.time_codec(kind) is not None
    return any(
        isinstance(step, FillNull | Lookup) or (isinstance(step, Cast) and (timed or step.unit)) for step in steps
    )


def fit_cleaning(name: str, kind: Type, steps: Sequence[Any], time_type: str | None) -> tuple[Cleaning, Type]:
    """The engine's form of the steps, and the type that they make of the field."""
    fill, lookup, cast = _one(FillNull, steps), _one(Lookup, steps), _one(Cast, steps)
    if len(steps) > 3 - [fill, lookup, cast].count(None) or (
        cast and lookup and steps.index(cast) < steps.index(lookup)
    ):
        raise UsageError(f"{name!r} takes one FillNull, and one Lookup and then one Cast at most, not {list(steps)}")
    item, shape = _items(required(kind))
    cleaning, unit = Cleaning(_INT64), cast.unit if cast else None
    if lookup:
        cleaning.positions, cleaning.unknown = _positions(name, kind, item, lookup), lookup.unknown
    elif time_type and cast:
        cleaning.unit_nanos, cleaning.rounds = (
            datetimes.nanoseconds_in(unit or datetimes.unit_of(time_type)),
            bool(unit),
        )
    elif isinstance(item, Number | Array):
        cleaning.dtype = DTYPES[item.dtype]
    elif isinstance(item, Nothing) and fill:  # It holds nothing but nulls.
        cleaning.dtype = find_dtype(np.array(fill.value).dtype) or _INT64
    elif not isinstance(item, Nothing):
        advice = ". Add a Cast" if time_type else ". Add a Lookup" if isinstance(item, Text | Bytes) else ""
        raise UsageError(f"{steps[0]} cannot make a tensor of {name!r}, which is {kind}{advice}")
    if unit and not cleaning.unit_nanos and not isinstance(item, Nothing):
        raise UsageError(f"the unit of {cast} belongs to dates, times and durations, and {name!r} is {kind}")
    if cast and cast.dtype != cleaning.dtype.name:
        if not can_cast(cleaning.dtype):
            raise UsageError(f"{cast} needs real numbers, and {name!r} is {kind}")
        cleaning.cast_from, cleaning.dtype = cleaning.dtype, DTYPES[cast.dtype]
    cleaning.fill = _fill(steps, fill, lookup, cleaning.dtype)
    return cleaning, Array(cleaning.dtype.name, shape)


def _one(kind: type[Step], steps: Sequence[Any]) -> Step | None:
    return next((step for step in steps if isinstance(step, kind)), None)


def _items(kind: Type) -> tuple[Type, tuple[int | None, ...]]:
    """The numbers or values that a row is made of, and its shape."""
    item, outer = (required(kind.item), (None,)) if isinstance(kind, List) else (kind, ())
    if not isinstance(item, Array):
        return item, outer
    if item.fixed or (item.ragged and not outer):
        return item, (*outer, *(item.shape or ()))
    return List(item), ()  # Which no step takes.


def _positions(name: str, kind: Type, item: Type, lookup: Lookup) -> list[tuple[bytes, int]]:
    node = lay_out(item).elements
    is_integer = node.dtype is not None and node.dtype.kind in "biu" and not node.shape and not isinstance(item, List)
    if not is_integer and not isinstance(item, Text | Bytes | Nothing):
        raise UsageError(f"Lookup takes strings or integers, or lists of them, and {name!r} is {kind}")
    wanted = int if is_integer else str if isinstance(item, Text) else bytes if isinstance(item, Bytes) else object
    values = {value: position for value, position in lookup.positions.items() if value is not None}
    if strays := [value for value in values if not isinstance(value, wanted)]:
        raise UsageError(f"the Lookup of {name!r} has the value {strays[0]!r}, and that field is {kind}")
    if not is_integer:
        return [
            (v.encode(errors="surrogatepass") if wanted is str else v, n)
            for v, n in values.items()
            if wanted is not object
        ]
    lowest = 0 if node.dtype is DTYPES["uint64"] else -(2**63)
    return [((v % 2**64).to_bytes(8, "little"), n) for v, n in values.items() if lowest <= v < lowest + 2**64]


def _fill(steps: Sequence[Any], fill: FillNull | None, lookup: Lookup | None, dtype: DType) -> bytes | None:
    value = fill.value if fill else None
    if lookup:
        for number in (max(lookup.positions.values(), default=0), lookup.unknown or 0):
            as_element(number, dtype, "the position")
        if fill is None or steps.index(fill) < steps.index(lookup):
            value = lookup.positions.get(value, lookup.unknown)
            if value is None and fill:
                raise UsageError(
                    f"{fill} stands before a Lookup that lacks its value. To fill in a number, put it after"
                )
    if isinstance(value, str | bytes):
        raise UsageError(f"{fill} makes no number: put it before a Lookup that has its value")
    return None if value is None else as_element(value, dtype, "the filling")
