"""Checks of users' arguments and environment variables."""

from __future__ import annotations

import inspect
import operator
import os
import re
from collections.abc import Collection, Iterable
from typing import Any

from pyloader.errors import UsageError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def integer(name: str, value: Any, lowest: int = 0, highest: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not lowest <= operator.index(value) <= highest:
        raise UsageError(f"{name} must be an integer from {lowest} to {highest}, not {value!r}")
    return operator.index(value)


def variable(name: str) -> int | None:
    """Reads an integer from an environment variable, such as torchrun's RANK. None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(f"the environment variable {name} must be an integer, not {text!r}") from None


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def byte_count(name: str, value: int | float | str) -> int:
    """Reads 64_000_000, 64e6, "64MB" or "61 MiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", value.lower())
        if not match:
            raise UsageError(f'{name} must be a number of bytes or a size such as "64MB" or "1GiB", not {value!r}')
        value = int(float(match[1]) * _UNITS[match[2]])
    return integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def paths(value: str | int | Iterable[str | int]) -> tuple[str, ...]:
    """Turns one dotted path to a field, or several, into a tuple of them."""
    return (str(value),) if isinstance(value, str | int) else tuple(map(str, value))


def join_path(parent: str, key: object) -> str:
    return f"{parent}.{key}" if parent else str(key)


def overridden(value: object, package: str, methods: tuple[str, ...]) -> str:
    """The first of these methods that an object's class has overridden outside `package`, or "" if none."""
    for name in methods:
        owner = next((base for base in type(value).__mro__ if name in vars(base)), None)
        if owner is not None and owner.__module__.partition(".")[0] != package:
            return name
    return ""


def has_state(value: Any) -> bool:
    """Whether it has `load_state_dict`, and a `state_dict` that needs no argument (some ask for the steps done)."""
    try:
        inspect.signature(value.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return callable(getattr(value, "load_state_dict", None))
