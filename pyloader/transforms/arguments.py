"""Checks the arguments of steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyloader._util.arguments import integer, one_of
from pyloader.errors import UsageError

_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def number(name: str, value: Any, lowest: float = -1e6, highest: float = 1e6) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not lowest <= value <= highest:
        raise UsageError(f"{name} must be from {lowest:g} to {highest:g}, not {value!r}")
    return float(value)


def pair(name: str, value: Any, lowest: float = -1e6, highest: float = 1e6) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise UsageError(f"{name} must be a pair of numbers, not {value!r}")
    return number(name, value[0], lowest, highest), number(name, value[1], lowest, highest)


def interval(name: str, value: Any, lowest: float = -1e6, highest: float = 1e6) -> tuple[float, float]:
    ends = pair(name, value, lowest, highest)
    if not ends[0] <= ends[1] < math.inf:
        raise UsageError(f"{name} must be a (lowest, highest) pair, not {value!r}")
    return ends


def integers(name: str, value: Any, counts: tuple[int, ...], lowest: int, highest: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in counts:
        raise UsageError(f"{name} must be {' or '.join(map(str, counts))} integers, not {value!r}")
    return tuple(integer(name, one, lowest, highest) for one in values)


def colour(name: str, value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, Sequence) else (value,)
    whole = [int(one) if isinstance(one, float) and one.is_integer() else one for one in values]
    return integers(name, whole, (1, 2, 3, 4), 0, 255)


def filter_named(interpolation: Any, choices: Sequence[str]) -> str:
    name = getattr(interpolation, "value", interpolation)  # torchvision's and Pillow's are enumerations.
    name = _PILLOW_FILTERS.get(name, name)
    one_of("interpolation", name, choices)
    return str(name)
