"""Infers a schema from samples.

Each value has a narrowest type, and `join` gives the narrowest type that holds the values of two others. `join` is
commutative and associative, so the result depends neither on the order of the samples nor on who saw which.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from pyloader.errors import SchemaError
from pyloader.schema.codecs import NUMPY_ARRAY, NUMPY_SCALAR, codec_for
from pyloader.schema.dtypes import DTYPES, find_dtype
from pyloader.schema.media import Media, media_of_value
from pyloader.schema.mismatch import ANY_ITEM, TypeMismatch, key_mismatch, short_repr
from pyloader.schema.operations import Place, map_leaves
from pyloader.schema.types import (
    MAX_NESTING,
    PYTHON_NUMBERS,
    Array,
    Bytes,
    Dict,
    Encoded,
    FreeDict,
    List,
    Nothing,
    Number,
    Optional,
    Struct,
    Text,
    Tuple,
    Type,
    check_count,
    required,
)

EXACT_IN_FLOAT = 2**53
MAX_VALUES = 2**31 - 1

_EMPTY_LIST = List(Nothing())
_ATOMS = {int, float, bool, str, bytes, type(None)}
_FEW_VALUES, _WORTH_REMEMBERING = 16, 4096


def type_of(value: Any) -> Type:
    return _Walk().type_of(value, 0)


def sentence(error: Exception) -> str:
    return str(error)[0].upper() + str(error)[1:]


def _leaf_type(value: Any) -> Type | None:
    if value is None:
        return Optional(Nothing())
    if codec := codec_for(type(value)):
        return Encoded(codec.name)
    if media := media_of_value(value):
        return media
    if isinstance(value, str):
        return Text()
    if isinstance(value, bytes | bytearray | memoryview):
        return Bytes()
    if isinstance(value, np.generic | np.ndarray) and not find_dtype(value.dtype) and not value.dtype.hasobject:
        return Encoded(NUMPY_ARRAY if isinstance(value, np.ndarray) else NUMPY_SCALAR)
    if isinstance(value, np.generic):
        dtype = find_dtype(value.dtype)
        return Number(dtype.name, python=False, wide=_is_wide(value)) if dtype else None
    if isinstance(value, np.ndarray | torch.Tensor):
        return _array_type(value)
    for kind, name in PYTHON_NUMBERS.items():
        if isinstance(value, kind):
            return Number(name, python=True, wide=_is_wide(value))
    return None


def _is_wide(value: Any) -> bool:
    return isinstance(value, int | np.integer) and abs(int(value)) > EXACT_IN_FLOAT


def _array_type(value: Any) -> Array | None:
    tensor = isinstance(value, torch.Tensor)
    dtype = find_dtype(value.dtype)
    if dtype is None or (tensor and (value.is_nested or value.layout != torch.strided)):
        return None
    return _array(dtype.name, value.shape, tensor, blank=0 in value.shape)


def _array(dtype: str, shape: Any, tensor: bool, *, blank: bool) -> Array:
    array = Array(dtype, shape, tensor=tensor)
    if blank:
        array.blank = True
    return array


class _Walk:
    """Finds the type of one sample. A container that it holds many times is visited once, and counted each time."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], tuple[Type, int, Any]] = {}  # By id and depth.
        self._values = 0

    def type_of(self, value: Any, depth: int) -> Type:
        if depth > MAX_NESTING:
            advice = "Flatten the value; it may contain itself"
            raise TypeMismatch(f"at most {MAX_NESTING} levels of nesting", "more", advice)
        try:
            return _leaf_type(value) or self._remembered(value, depth + 1)
        except SchemaError as error:
            raise TypeMismatch("a value that can be stored", short_repr(value), sentence(error)) from None

    def _remembered(self, value: Any, depth: int) -> Type:
        before = self._values
        if seen := self._seen.get((id(value), depth)):
            kind, self._values = seen[0], before + seen[1]
        else:
            kind = self._container_type(value, depth)
            self._values += len(value)
            if self._values - before > _WORTH_REMEMBERING:
                self._seen[id(value), depth] = kind, self._values - before, value
        if self._values > MAX_VALUES:
            raise SchemaError(f"a sample's lists, tuples and dicts may hold {MAX_VALUES} values at most")
        return kind

    def _container_type(self, value: Any, depth: int) -> Type:
        if isinstance(value, list):
            return List(self._common(range(len(value)), value, depth))
        if not isinstance(value, tuple | Mapping):
            advice = (
                "Convert it to numbers, str, bytes, dense arrays, lists, tuples or dicts, or call register_codec for it"
            )
            raise TypeMismatch("a value that can be stored", short_repr(value), advice)
        if isinstance(value, Mapping) and (isinstance(value, FreeDict) or not all(isinstance(k, str) for k in value)):
            return Dict(self._common(value, value.keys(), depth), self._common(value, value.values(), depth))
        check_count(len(value))
        if isinstance(value, tuple):
            return Tuple(_inside(number, self.type_of, item, depth) for number, item in enumerate(value))
        return Struct({key: _inside(key, self.type_of, item, depth) for key, item in value.items()})

    def _common(self, keys: Iterable[object], items: Collection[Any], depth: int) -> Type:
        kind: Type = Nothing()
        if len(items) > _FEW_VALUES and (classes := set(map(type, items))) <= _ATOMS:
            telling = [one() for one in classes - {int}]
            if int in classes:
                integers = items if len(classes) == 1 else [item for item in items if type(item) is int]
                telling += min(integers), max(integers)
            with contextlib.suppress(TypeMismatch):  # It is found again below, with its place.
                return functools.reduce(join, (self.type_of(item, depth) for item in telling))
        for key, item in zip(keys, items, strict=True):
            kind = _inside(key, join, kind, _inside(key, self.type_of, item, depth))
        return kind


def _inside(key: object, function: Callable[..., Type], *arguments: Any) -> Type:
    try:
        return function(*arguments)
    except TypeMismatch as mismatch:
        raise mismatch.enclose(key) from None


def join(old: Type, new: Type) -> Type:
    """The narrowest type that holds the values of both without loss. Raises `TypeMismatch` if there is none."""
    if isinstance(old, Nothing) or isinstance(new, Nothing):
        return new if isinstance(old, Nothing) else old
    if isinstance(old, Optional) or isinstance(new, Optional):
        return Optional(join(required(old), required(new)))
    if old == new:
        return old
    match old, new:
        case Number(), Number():
            return _join_numbers(old, new)
        case Array(), Array():
            return _join_arrays(old, new)
        case (List() | Array(), List() | Array()):
            return _join_lists(old, new)
        case Media(), Media() if type(old) is type(new):
            return type(old)(**{name: one for name, one in old.arguments.items() if one == getattr(new, name)})
        case Dict(), Dict():
            return Dict(_inside(ANY_ITEM, join, old.key, new.key), _inside(ANY_ITEM, join, old.value, new.value))
        case (Dict() as free, Struct(fields=fields)) | (Struct(fields=fields), Dict() as free):
            if fields:
                raise TypeMismatch(old, new, "Wrap this value in Dict(...) in every sample, or in none")
            return free
        case Struct(), Struct():
            if old.fields.keys() != new.fields.keys():
                raise key_mismatch(list(old.fields), list(new.fields))
            return Struct({key: _inside(key, join, kind, new.fields[key]) for key, kind in old.fields.items()})
        case Tuple(), Tuple():
            if len(old.items) != len(new.items):
                advice = "A tuple has the same length in every sample: use a list"
                raise TypeMismatch(f"a tuple of {len(old.items)}", f"a tuple of {len(new.items)}", advice)
            return Tuple(_inside(n, join, *pair) for n, pair in enumerate(zip(old.items, new.items, strict=True)))
    raise TypeMismatch(old, new, "A field has one type in all samples: convert the value")


def _join_numbers(old: Number, new: Number) -> Number:
    wide = old.wide or new.wide
    if (old.dtype, old.python) == (new.dtype, new.python):
        return Number(old.dtype, python=old.python, wide=wide)
    kinds = {DTYPES[old.dtype].kind, DTYPES[new.dtype].kind}
    if "b" in kinds and len(kinds) > 1:
        raise TypeMismatch(old, new, "Booleans and numbers do not mix in one field: convert the value")
    if "uint64" in (old.dtype, new.dtype) and wide:
        raise TypeMismatch(old, new, "Convert all values of this field to np.uint64")
    if kinds <= set("biu"):
        return Number("bool" if "b" in kinds else "int64", python=True, wide=wide)
    if wide:
        raise TypeMismatch(old, new, "The field has integers beyond 2**53, which a float cannot hold: convert one kind")
    return Number("complex128" if "c" in kinds else "float64", python=True)


def _join_arrays(old: Array, new: Array) -> Array:
    if old.blank != new.blank:
        dtype, tensor = (new.dtype, new.tensor) if old.blank else (old.dtype, old.tensor)
    elif old.blank or old.dtype == new.dtype:
        dtype, tensor = min(old.dtype, new.dtype), old.tensor and new.tensor
    else:
        advice = "Arrays in one field have one dtype: convert them, or declare the wider one in a schema"
        raise TypeMismatch(old, new, advice)
    return _array(dtype, _join_shapes(old, new), tensor, blank=old.blank and new.blank)


def _join_shapes(old: Array, new: Array) -> tuple[int | None, ...] | None:
    one, other = old.shape, new.shape
    if one is None or other is None:
        return None
    # np.array([]) stands for no rows of any shape.
    if one == (0,) and other:
        one = (0, *other[1:])
    if other == (0,) and one:
        other = (0, *one[1:])
    if len(one) != len(other):
        return None
    return tuple(a if a == b else None for a, b in zip(one, other, strict=True))


def _join_lists(old: List | Array, new: List | Array) -> Type:
    for one, other in ((old, new), (new, old)):
        if isinstance(other, Array) and one == _EMPTY_LIST and other.shape != ():
            return _join_arrays(other, _array(other.dtype, (0,), other.tensor, blank=True))
    lists = [_as_list(kind) for kind in (old, new)]
    if lists[0] is None or lists[1] is None:
        raise TypeMismatch(old, new, "Only arrays of one dimension mix with lists: convert the value")
    joined = List(_inside(ANY_ITEM, join, lists[0].item, lists[1].item))
    if arrays := [kind.arrays for kind in lists if kind and kind.arrays]:
        joined.arrays = _join_arrays(arrays[0], arrays[-1])
    return joined


def _as_list(kind: List | Array) -> List | None:
    if isinstance(kind, List):
        return kind
    dtype = DTYPES[kind.dtype]
    if kind.shape is None or len(kind.shape) != 1 or dtype.kind == "x":
        return None
    if kind.blank:
        return _EMPTY_LIST
    listed = List(Number(kind.dtype, python=False, wide=dtype.kind in "iu" and dtype.size == 8))
    listed.arrays = Array(kind.dtype, (None,))
    return listed


def settle(kind: Type) -> Type:
    """The type as a manifest has it, without what only inference needs."""

    def settled(_: Place, leaf: Type) -> Type:
        if isinstance(leaf, Number):
            return Number(leaf.dtype, python=leaf.python)
        return Array(leaf.dtype, leaf.shape, tensor=leaf.tensor) if isinstance(leaf, Array) else leaf

    return map_leaves(kind, settled)
