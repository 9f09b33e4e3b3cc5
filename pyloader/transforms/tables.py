"""Steps that make tensors of a table's nulls and categories."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from pyloader._util.arguments import integer
from pyloader.errors import UsageError
from pyloader.transforms.step import Step


class FillNull(Step):
    """Replaces each null by a value: a number, or before a `Lookup` one of its values.

    `mask_key` adds a bool field beside this one that is false where there was a null.

    NaN is no null. A null list becomes empty, and a null array of fixed shape is filled with the value.
    """

    def __init__(self, value: Any, *, mask_key: str | None = None) -> None:
        self.value, self.mask_key = _plain(value), mask_key
        if not isinstance(self.value, int | float | complex | str | bytes):
            raise UsageError(f"FillNull needs a number, or one of a Lookup's values, not {value!r}")


class Lookup:
    """Turns strings or integers into their `int64` positions among `values`. None may be one of them.

    Any other value is an error, unless `unknown` gives its number, or names the value that it counts as.
    """

    def __init__(self, values: Iterable[Any], *, unknown: int | str | None = None) -> None:
        if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
            raise UsageError(f"Lookup takes its values in order, as a list, not a {type(values).__name__}")
        self.positions: dict[Any, int] = {}
        for position, value in enumerate(map(_plain, values.tolist() if hasattr(values, "tolist") else values)):
            value = None if isinstance(value, float) and math.isnan(value) else value  # As pandas lists a null.
            if not isinstance(value, int | str | bytes | None):
                raise UsageError(f"Lookup takes strings or integers, and its value {position} is {value!r}")
            if self.positions.setdefault(value, position) != position:
                raise UsageError(f"Lookup has the value {value!r} twice")
        if isinstance(unknown, str) and unknown not in self.positions:
            raise UsageError(f"unknown is {unknown!r}, which is not among the values of its Lookup")
        number = self.positions[unknown] if isinstance(unknown, str) else unknown
        self.unknown = None if number is None else integer("unknown", number, -(2**63))

    def __repr__(self) -> str:
        shown = repr(list(self.positions)[:5])[:-1] + (", ...]" if len(self.positions) > 5 else "]")
        return f"Lookup({shown}, unknown={self.unknown})"


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_ | np.character) and value.dtype.kind != "m" else value
