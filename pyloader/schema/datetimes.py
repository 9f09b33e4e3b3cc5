"""Dates, times and durations as counts of a unit. A numpy dtype, such as datetime64[ms], names kind and unit."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa
from pyloader.schema.arrow import own_time_type
from pyloader.schema.arrow_inference import is_list
from pyloader.schema.codecs import NUMPY_SCALAR as NUMPY_SCALAR
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Cleaning, Field
from pyloader.schema.layout import lay_out
from pyloader.schema.projection import as_source
from pyloader.schema.types import Encoded, List, Optional, Type, required

METADATA_KEY = "time_units"
UNITS = ("W", "D", "h", "m", "s", "ms", "us", "ns")
_OF_CODEC = {
    "pyloader.datetime": "datetime64[us]",
    "pyloader.date": "datetime64[D]",
    "pyloader.time": "timedelta64[us]",
    "pyloader.timedelta": "timedelta64[us]",
    NUMPY_SCALAR: None,  # Each value says what it is, and most of its kinds are not times.
}


def time_codec(kind: Type) -> str | None:
    """The codec of a field that may hold dates, times or durations, or lists of them. None for any other."""
    kind = required(kind)
    if isinstance(kind, List):
        return time_codec(kind.item)
    return kind.codec if isinstance(kind, Encoded) and kind.codec in _OF_CODEC else None


def known_time_type(metadata: Mapping[str, Any], path: str, codec: str) -> str | None:
    noted = metadata.get(METADATA_KEY)
    noted = noted.get(path) if isinstance(noted, dict) else None
    return noted if is_time_type(noted) else _OF_CODEC[codec]


def is_time_type(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(rf"(datetime|timedelta)64\[({'|'.join(UNITS)})\]", name))


def finest(names: Iterable[str]) -> str:
    return max(names, key=lambda name: UNITS.index(unit_of(name)))


def unit_of(name: str) -> str:
    return np.datetime_data(np.dtype(name))[0]


def nanoseconds_in(unit: str) -> int:
    return int(np.timedelta64(1, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]


def as_metadata(schemas: Iterable[pa.Schema], names: Iterable[str]) -> dict[str, Any]:
    """The units of these columns of other programs' tables, where our own types do not imply them."""
    found: dict[str, set[str]] = {}
    unusual = set()
    for schema in schemas:
        for path, kind in (leaf for name in names for leaf in _leaves(name, schema.field(name).type)):
            if name := own_time_type(kind):
                found.setdefault(path, set()).add(name)
                unusual |= {path} if unit_of(name) != ("D" if pa.types.is_date(kind) else "us") else set()
    return {METADATA_KEY: {path: finest(found[path]) for path in found if path in unusual}} if unusual else {}


def _leaves(path: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(path, kind.storage_type)
    elif is_list(kind) or pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        yield from _leaves(path, kind.value_type)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(join_path(path, field.name), field.type)
    else:
        yield path, kind


def to_numpy(values: pa.Array, kind: Type, time_type: str, name: str) -> NDArray[Any]:
    """Dates or times as a numpy array, from the bytes that their codec stores. A null is NaT."""
    kind = Optional(kind)
    cleaning = Cleaning(DTYPES["int64"], unit_nanos=nanoseconds_in(unit_of(time_type)), fill=bytes(7) + b"\x80")
    plan = _core.Plan(lay_out(kind), None)
    plan.add(Field(name, _core.Form.dense, [], True, cleaning=cleaning))
    reader = _core.Reader(as_source(values, kind), plan, None)
    ticks: NDArray[Any] = reader.read(range(len(values)), (), len(values), (), False)[0][0]
    return ticks.view(time_type)
