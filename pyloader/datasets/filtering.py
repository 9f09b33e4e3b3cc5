"""Finds the rows for which an expression of pyarrow's is true."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import numpy as np

from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa, pc
from pyloader._util.forks import without_forks
from pyloader.datasets.columns import decoded_values, time_type
from pyloader.datasets.native import NativeDataset
from pyloader.datasets.scanning import goes_by_chunk, scan
from pyloader.errors import UsageError
from pyloader.schema import datetimes
from pyloader.schema.arrow import arrow_type
from pyloader.schema.codecs import JSON_CODEC
from pyloader.schema.layout import lay_out
from pyloader.schema.misfit import sketch
from pyloader.schema.projection import Column, Indices, columns_of, narrowed
from pyloader.schema.types import Encoded, Type, members, required

_INDEX = "\0index"
_TEXTS = {JSON_CODEC, "pyloader.UUID", "pyloader.Path"}


def matching(dataset: NativeDataset, expression: Any) -> Indices:
    if not isinstance(expression, pc.Expression):
        raise UsageError(
            f'filter takes an expression such as pyarrow.compute.field("label") == 1, not {sketch(expression)}. '
            "For a test in Python, give select a mask that you make from column()"
        )
    text, known = str(expression), columns_of(dataset.schema.root)
    if re.search(r"(^|[( .])FieldPath\(\d", text):
        raise UsageError(f"filter goes by the names of fields, and {text} gives a number")
    # Only its text tells which fields it names. A word in a string that passes for one costs time, and nothing else.
    named = {
        path: column
        for path, column in known.items()
        if path in text and re.search(rf"(^|[( ]){re.escape(path)}($|[), ])", text)
    }
    dataset._class_names(list(named))
    kind, test = narrowed(dataset.schema.root, list(named.values())), _Test(dataset, expression, named)
    found = [test(np.empty(0, np.uint64), pa.nulls(0, arrow_type(lay_out(kind))))]  # Before anything is read.
    found += [test(indices, samples) for indices, samples in scan(dataset, kind)]
    return np.sort(np.concatenate(found)) if goes_by_chunk(dataset) else np.concatenate(found)


class _Test:
    def __init__(self, dataset: NativeDataset, expression: Any, named: dict[str, Column]) -> None:
        self._dataset, self._expression, self._named = dataset, expression, named
        self._time_types: dict[str, str | None] = {}
        self._zones: dict[str, str | None] = {}

    def __call__(self, indices: Indices, samples: pa.Array) -> Indices:
        failure = None
        for zone in (None, "UTC"):  # Timestamps in nanoseconds do not tell whether they had one.
            try:
                columns = {p: self._plain(one.of(samples), one.type, p, zone) for p, one in self._named.items()}
                with without_forks():
                    kept = pa.table({**columns, _INDEX: indices}).filter(self._expression)
                return np.asarray(kept[_INDEX].to_numpy(), np.uint64)
            except pa.ArrowException as error:
                failure = failure or str(error).partition("\n")[0]
        if unknown := re.match(r"No match for (.*?) in (\w*: |\0|$)", str(failure)):
            fields = ", ".join(list(columns_of(self._dataset.schema.root))[:50])
            name = ".".join(re.findall(r"FieldRef\.Name\((.*?)\)", unknown[1])) or unknown[1]
            raise UsageError(f"filter names {name!r}, which is not a field. The fields are: {fields}")
        raise UsageError(f"filter cannot compute {self._expression}: {failure}")

    def _plain(self, values: pa.Array, kind: Type, path: str, zone: str | None) -> pa.Array:
        """In the Arrow type that a user thinks of, where we store a codec's bytes."""
        kind = required(kind)
        if inner := members(kind):
            fields = zip(inner.items(), values.flatten(), strict=True)
            parts = [self._plain(part, member, join_path(path, key), zone) for (key, member), part in fields]
            return pa.StructArray.from_arrays(parts, list(inner), mask=values.is_null())
        if not isinstance(kind, Encoded):
            return values
        if kind.codec == "pyloader.Decimal":
            return _decimals(values.cast(pa.large_string()))
        if path not in self._time_types:
            self._time_types[path] = time_type(self._dataset, path)
            if kind.codec == "pyloader.datetime" and (
                first := next(decoded_values(self._dataset, path, kind.codec), None)
            ):
                self._zones[path] = first.tzinfo and "UTC"
        if (name := self._time_types[path]) is None:
            return values.view(pa.large_string()) if kind.codec in _TEXTS else values
        times = datetimes.to_numpy(values, kind, name, path)
        if name != "datetime64[D]":  # Arrow has no other unit above seconds.
            times = times.astype(np.promote_types(name, name.partition("[")[0] + "[s]"))
        found = pa.array(times)
        if kind.codec == "pyloader.time":
            return found.cast(pa.duration("us")).view(pa.time64("us"))
        if pa.types.is_timestamp(found.type):
            return found.view(pa.timestamp(found.type.unit, self._zones.get(path, zone)))
        return found


def _decimals(texts: pa.Array) -> pa.Array:
    """Arrow's arithmetic needs digits to spare, so the widest type is the last resort."""
    with contextlib.suppress(pa.ArrowInvalid):
        return texts.cast(pa.decimal256(37, 18))
    return texts.cast(pa.decimal256(76, 38))
