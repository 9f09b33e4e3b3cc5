"""The error for a value that does not fit its type, which says where and why."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyloader._util.arguments import join_path
from pyloader.errors import SchemaError

ANY_ITEM = "*"


class TypeMismatch(Exception):
    """A value that does not fit. Each container adds its key, and `at` makes a `SchemaError` that names the sample."""

    def __init__(self, expected: object, found: object, advice: str = "") -> None:
        super().__init__(str(expected), str(found), advice)
        self.path: list[object] = []

    def enclose(self, key: object) -> TypeMismatch:
        self.path.insert(0, key)
        return self

    @property
    def field(self) -> str:
        text = ""
        for key in self.path:
            text = join_path(text, key) if isinstance(key, str) else f"{text}[{key!r}]"
        return text

    def at(self, sample: str) -> SchemaError:
        expected, found, advice = self.args
        place = f"{sample}, field {self.field!r}" if self.path else sample
        advice = advice or "Convert the value, or pass a schema that has room for it"
        return SchemaError(f"{place}: expected {expected}, found {found}. {advice}.")


class _Glance(reprlib.Repr):
    """A short repr that is quick even for long bytes, a large dict, or a subclass of a container."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, bytes | bytearray):
            x = x[: 2 * self.maxother]
        elif isinstance(x, str):
            x = str.__str__(x[: 2 * self.maxstring])
        elif isinstance(x, Mapping):
            x = dict(itertools.islice(x.items(), self.maxdict + 1))
        elif isinstance(x, list | tuple | set | frozenset):
            plain = next(kind for kind in (list, tuple, set, frozenset) if isinstance(x, kind))
            x = plain(itertools.islice(x, self.maxlist + 1))
        return super().repr1(x, min(level, 3))


def short_repr(value: object) -> str:
    """A value's type, and a short look at it."""
    if value is None:
        return "None"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.layout != torch.strided:
            return "a nested or sparse tensor"
        return f"a tensor of {str(value.dtype).removeprefix('torch.')} with shape {tuple(value.shape)}"
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an int of {value.bit_length()} bits"
    return f"{type(value).__name__} {_Glance().repr(value)}"


def key_mismatch(expected: list[str], found: list[object]) -> TypeMismatch:
    """The error for dicts whose keys differ. It names the first key that does."""
    advice = "Give every sample the same keys, with None for a value that is absent; if the keys are data, use Dict"
    if missing := set(expected).difference(found):
        return TypeMismatch("this key", "it missing", advice).enclose(next(key for key in expected if key in missing))
    known = set(expected)
    extra = next(key for key in found if key not in known)
    return TypeMismatch(f"only the keys {reprlib.repr(expected)}", "this extra key", advice).enclose(extra)
