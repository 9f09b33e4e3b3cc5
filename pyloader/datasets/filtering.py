"""Finds the rows for which an expression of pyarrow's is true."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from pyloader._util.arguments import join_path
from pyloader._util.arrow import pa, pc
from pyloader._util.forks import without_forks
from pyloader.datasets.columns import decoded_values, time_type
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.retyping import with_keys
from pyloader.datasets.scanning import goes_by_chunk, scan
from pyloader.errors import UsageError
from pyloader.formats.provider import KEY
from pyloader.schema import datetimes
from pyloader.schema.arrow import arrow_type
from pyloader.schema.codecs import JSON_CODEC
from pyloader.schema.layout import lay_out
from pyloader.schema.mismatch import short_repr
from pyloader.schema.projection import Column, Indices, narrowed
from pyloader.schema.types import Encoded, Type, members, required

_INDEX = "\0index"
_TEXTS = {JSON_CODEC, "pyloader.UUID", "pyloader.Path"}


def matching(dataset: DatasetImpl, expression: Any) -> Indices:
    if not isinstance(expression, pc.Expression):
        raise UsageError(
            f'filter takes an expression such as pyarrow.compute.field("label") == 1, not {short_repr(expression)}. '
            "For a test in Python, give select a mask that you make from column()"
        )
    if re.search(r"(^|[( .])FieldPath\(\d", str(expression)):
        raise UsageError(f"filter goes by the names of fields, and {expression} gives a number")
    dataset = with_keys(dataset) if KEY in str(expression) else dataset
    test = _Test(dataset, expression)
    found = [np.empty(0, np.uint64)]
    found += [test(indices, samples) for indices, samples in scan(dataset, test.bind())]
    return np.sort(np.concatenate(found)) if goes_by_chunk(dataset) else np.concatenate(found)


class _NoSuchField(UsageError):
    """Holds Arrow's message."""


class _Test:
    """Computes an expression over pieces of a dataset."""

    def __init__(self, dataset: DatasetImpl, expression: Any) -> None:
        self._dataset, self._expression, self._known = dataset, expression, dataset.known_columns
        self._named: dict[str, Column] = {}
        self._time_type = functools.cache(functools.partial(time_type, dataset))
        self._first_value = functools.cache(lambda path, codec: next(decoded_values(dataset, path, codec), None))

    def bind(self) -> Type:
        """Finds the columns that the expression reads, and returns the part of the dataset's type that holds them.

        pyarrow does not list an expression's fields. But Arrow names the first that a table lacks, so this gives it an
        empty table, and adds each column that it asks for.
        """
        empty = functools.cache(lambda path, zone: self._plain_column(path, zone, None))
        while True:
            try:
                self._kept(np.empty(0, np.uint64), empty)
                break
            except _NoSuchField as error:
                path = self._missing(str(error))
            self._named[path] = self._known[path]
        self._dataset.class_names(list(self._named))
        return narrowed(self._dataset.schema.root, list(self._named.values()))

    def _missing(self, message: str) -> str:
        """The column that Arrow asks for. For a nested field, that is the outermost one."""
        reference = message.removeprefix("No match for ").removeprefix("FieldRef.Nested(")
        for path in self._known:
            if path not in self._named and reference.startswith(f"FieldRef.Name({path}) "):
                return path
        name = ".".join(re.findall(r"FieldRef\.Name\((.*?)\)", reference)) or reference.partition(" in ")[0]
        fields = ", ".join(list(self._known)[:50])
        raise UsageError(f"filter names {name!r}, which is not a field. The fields are: {fields}") from None

    def __call__(self, indices: Indices, samples: pa.Array) -> Indices:
        """The indices of the rows for which it is true."""
        return self._kept(indices, lambda path, zone: self._plain_column(path, zone, samples))

    def _kept(self, indices: Indices, column: Callable[[str, str | None], pa.Array]) -> Indices:
        failures = []
        for zone in (None, "UTC"):  # Timestamps in nanoseconds do not tell whether they had one.
            try:
                columns = {path: column(path, zone) for path in self._named}
                with without_forks():
                    kept = pa.table({**columns, _INDEX: indices}).filter(self._expression)
                return np.asarray(kept[_INDEX].to_numpy(), np.uint64)
            except pa.ArrowException as error:
                if str(error).startswith("No match for "):
                    raise _NoSuchField(str(error)) from None
                failures.append(str(error))
        raise UsageError(f"filter cannot compute {self._expression}: {failures[0].splitlines()[0]}")

    def _plain_column(self, path: str, zone: str | None, samples: pa.Array | None) -> pa.Array:
        """With no samples, it is empty."""
        field = self._named[path]
        values = pa.nulls(0, arrow_type(lay_out(field.type))) if samples is None else field.of(samples)
        return self._plain(values, field.type, path, zone)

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
        if (name := self._time_type(path)) is None:
            return values.view(pa.large_string()) if kind.codec in _TEXTS else values
        times = datetimes.to_numpy(values, kind, name, path)
        if name != "datetime64[D]":  # Arrow has no other unit above seconds.
            times = times.astype(np.promote_types(name, name.partition("[")[0] + "[s]"))
        found = pa.array(times)
        if kind.codec == "pyloader.time":
            return found.cast(pa.duration("us")).view(pa.time64("us"))
        if pa.types.is_timestamp(found.type):
            first = self._first_value(path, kind.codec) if kind.codec == "pyloader.datetime" else None
            return found.view(pa.timestamp(found.type.unit, (first.tzinfo and "UTC") if first else zone))
        return found


def _decimals(texts: pa.Array) -> pa.Array:
    """Arrow's arithmetic needs digits to spare, so the widest type is the last resort."""
    with contextlib.suppress(pa.ArrowInvalid):
        return texts.cast(pa.decimal256(37, 18))
    return texts.cast(pa.decimal256(76, 38))
