"""The types that a schema is made of. Images and other media are in media/."""

from __future__ import annotations

import math
import types
import typing
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any

import numpy as np
import torch

from pyloader._util.tree import with_attributes
from pyloader.errors import SchemaError
from pyloader.schema.codecs import NUMPY_ARRAY, NUMPY_SCALAR, codec_for
from pyloader.schema.dtypes import DTYPES, find_dtype

MAX_NESTING = 32
MAX_FIELDS = 20_000
MAX_DIMENSIONS = 32
_MOST_ARROW_LEVELS = 64
MAX_FIXED_ELEMENTS = 2**31 - 1  # Arrow's limit on a list of fixed size.

PYTHON_NUMBERS: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Type:
    """A type of the schema. Immutable, and equal to any spelling of itself: `Number("int64", python=True) == int`."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Type):
            if not is_spec(other):
                return NotImplemented
            other = as_type(other)
        return self is other or (type(self) is type(other) and vars(self) == vars(other))

    def __hash__(self) -> int:
        return hash(type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)  # The `__new__` of List and Dict needs arguments.

    def children(self) -> Iterable[Type]:
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.children()))})"


class Nothing(Type):
    """The type of the items of a list that is always empty. A value that is always None is `Optional(Nothing())`."""


class Number(Type):
    """A Python number, or a numpy scalar. During inference, `wide` says that an integer beyond 2**53 was seen."""

    def __init__(self, dtype: str, *, python: bool, wide: bool = False) -> None:
        self.dtype, self.python, self.wide = dtype, python, wide

    @property
    def scalar_type(self) -> type:
        if self.python:
            return next(kind for kind, dtype in PYTHON_NUMBERS.items() if dtype == self.dtype)
        return typing.cast(type, DTYPES[self.dtype].carrier.type)

    def __repr__(self) -> str:
        return self.scalar_type.__name__ if self.python else f"np.{self.dtype}"


class Text(Type):
    def __repr__(self) -> str:
        return "str"


class Bytes(Type):
    def __repr__(self) -> str:
        return "bytes"


class Array(Type):
    """A numpy array, or a tensor if `tensor` is true or the dtype is torch's.

    None in `shape` stands for a dimension that varies, and `shape=None` for any number of dimensions.
    """

    # During inference: every array so far had no elements, so its dtype says little.
    blank = False

    def __init__(self, dtype: Any, shape: Iterable[int | None] | int | None = None, *, tensor: bool | None = None):
        found = find_dtype(dtype)
        if found is None:
            raise SchemaError(
                f"Array needs a dtype that a tensor can hold, not {dtype!r}. For others, declare np.ndarray"
            )
        self.dtype = found.name
        self.tensor = found.kind == "x" or (isinstance(dtype, torch.dtype) if tensor is None else bool(tensor))
        self.shape = None if shape is None else _checked_shape((shape,) if isinstance(shape, int) else tuple(shape))

    @property
    def fixed(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def ragged(self) -> bool:
        """Whether the first dimension varies, and no other."""
        return bool(self.shape and self.shape[0] is None and None not in self.shape[1:])

    def __repr__(self) -> str:
        return f"Array({'torch.' + self.dtype if self.tensor else repr(self.dtype)}, {self.shape})"


def _checked_shape(shape: tuple[Any, ...]) -> tuple[int | None, ...]:
    if any(size is not None and (not isinstance(size, int | np.integer) or size < 0) for size in shape):
        raise SchemaError(f"a shape holds sizes, and None for a dimension that varies, not {shape!r}")
    if len(shape) > MAX_DIMENSIONS or math.prod(int(size or 1) for size in shape) > MAX_FIXED_ELEMENTS:
        raise SchemaError(
            f"the shape {shape} is past the limit of {MAX_DIMENSIONS} dimensions and {MAX_FIXED_ELEMENTS} elements. "
            "Declare the large dimensions as None, or split the array over several samples"
        )
    return tuple(None if size is None else int(size) for size in shape)


class Encoded(Type):
    """Bytes made by the codec of this name. In a schema, the registered class stands for it."""

    def __init__(self, codec: str) -> None:
        self.codec = codec

    def __repr__(self) -> str:
        return f"Encoded({self.codec!r})"


class List(Type):
    """A list of any length: `List(int)`. Around values in a sample, `List([1, 2])` is that list."""

    # During inference: the type of the arrays that some samples had in a list's place.
    arrays: Array | None = None
    # Set for a field of `windows`, whose lists all have this length. It is not stored.
    window: int | None = None

    def __new__(cls, item: Any) -> Any:
        if is_spec(item) or isinstance(item, type | str | bytes | Mapping) or not isinstance(item, Iterable):
            return super().__new__(cls)
        return list(item)

    def __init__(self, item: Any) -> None:
        self.item = as_type(item)

    def children(self) -> Iterable[Type]:
        return (self.item,)


class FreeDict(dict[Any, Any]):
    """A dict in a sample whose keys are data, and not the names of fields."""


class Dict(Type):
    """A dict with any keys: `Dict(str, float)`. Around a mapping in a sample, `Dict({...})` marks it as one."""

    def __new__(cls, key: Any, value: Any = ...) -> Any:
        return FreeDict(key) if value is ... and isinstance(key, Mapping) else super().__new__(cls)

    def __init__(self, key: Any, value: Any = ...) -> None:
        if value is ...:
            raise SchemaError("Dict takes a key type and a value type, as in Dict(str, float), or one mapping")
        self.key, self.value = as_type(key), as_type(value)
        if not _hashable(self.key):
            raise SchemaError(f"a Dict's keys must be str, bytes, numbers, None or tuples of these, not {self.key}")

    def children(self) -> Iterable[Type]:
        return self.key, self.value


def _hashable(key: Type) -> bool:
    is_immutable = isinstance(key, Nothing | Number | Text | Bytes | Encoded | Tuple | Optional)
    return is_immutable and all(map(_hashable, key.children()))


class Struct(Type):
    """A dict with the same keys in every sample. Written as a plain dict of types."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        check_count(len(fields))
        for name in fields:
            if not isinstance(name, str) or not is_utf8(name):
                raise SchemaError(f"a field's name must be text, not {name!r}. For other keys, use Dict(key, value)")
        self.fields = {str.__str__(name): as_type(spec) for name, spec in fields.items()}
        check_count(count_fields(self))

    def replacing(self, fields: Mapping[str, Type]) -> Type:
        return with_attributes(self, {"fields": {**self.fields, **fields}})  # The fields are not checked again.

    def children(self) -> Iterable[Type]:
        return self.fields.values()

    def __repr__(self) -> str:
        return repr(self.fields)


class Tuple(Type):
    """Written as a plain tuple of types."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = tuple(map(as_type, items))
        check_count(count_fields(self))

    def children(self) -> Iterable[Type]:
        return self.items

    def __repr__(self) -> str:
        return repr(self.items)


class Optional(Type):
    """A value or None: `Optional(str)`."""

    def __init__(self, item: Any) -> None:
        self.item: Type = required(as_type(item))

    def children(self) -> Iterable[Type]:
        return (self.item,)


def required(kind: Type) -> Type:
    return kind.item if isinstance(kind, Optional) else kind


def members(kind: Type) -> dict[str, Type] | None:
    """The fields of a struct or tuple, by name. None for any other type."""
    if isinstance(kind, Tuple):
        return {str(number): item for number, item in enumerate(kind.items)}
    return kind.fields if isinstance(kind, Struct) else None


def is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def is_spec(spec: object) -> bool:
    """Whether this spells a type. An empty tuple does not, since `List(())` wraps no values."""
    try:
        return not (isinstance(spec, tuple) and not spec) and bool(as_type(spec))
    except SchemaError:
        return False


def as_type(spec: Any) -> Type:
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, Schema):
        return spec.root
    if isinstance(spec, Mapping):
        return Struct(spec)
    if isinstance(spec, tuple):
        return Tuple(spec)
    if typing.get_origin(spec):
        return _from_annotation(spec)
    if isinstance(spec, type) and spec in PYTHON_NUMBERS:
        return Number(PYTHON_NUMBERS[spec], python=True)
    if spec is str or spec is bytes:
        return Text() if spec is str else Bytes()
    is_numpy = isinstance(spec, np.dtype) or (isinstance(spec, type) and issubclass(spec, np.generic))
    if is_numpy and (dtype := find_dtype(spec)):
        return Number(dtype.name, python=False)
    if is_numpy or spec is np.ndarray:
        return Encoded(NUMPY_ARRAY if spec is np.ndarray else NUMPY_SCALAR)
    if isinstance(spec, type) and (codec := codec_for(spec)):
        return Encoded(codec.name)
    raise _not_a_type(spec)


def _from_annotation(spec: Any) -> Type:
    origin, arguments = typing.get_origin(spec), typing.get_args(spec)
    if origin is list and len(arguments) == 1:
        return List(as_type(arguments[0]))
    if origin is dict and len(arguments) == 2:
        return Dict(*arguments)
    if origin is tuple:
        return Tuple(arguments)
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and types.NoneType in arguments:
        return Optional(next(argument for argument in arguments if argument is not types.NoneType))
    raise _not_a_type(spec)


def _not_a_type(spec: object) -> SchemaError:
    return SchemaError(
        f"{spec if isinstance(spec, type | str) else type(spec)!r} is not a type that a schema can hold. Use int, "
        "float, bool, str, bytes, a numpy scalar type, Array, Image, List, Dict, Optional, a dict or tuple of these, "
        "or a class given to register_codec"
    )


def count_fields(kind: Type) -> int:
    children = list(required(kind).children())
    below = sum(count_fields(child) for child in children if list(child.children()))
    return len(children) + below


def check_count(fields: int) -> None:
    """Refuses too many fields. Each dict and tuple is checked as it is made, since shared children multiply fast."""
    if fields > MAX_FIELDS:
        raise SchemaError(f"a schema may have {MAX_FIELDS} fields at most. Use Dict(...) or an array for the rest")


def check_limits(root: Type, *, stored: bool = False) -> None:
    """Refuses a type that is too large or too deep. One to be `stored` must also keep to Arrow's limit on nesting."""
    level, fields = [root], 0
    for _ in range(MAX_NESTING + 1):
        level = [child for kind in level for child in required(kind).children()]
        check_count(fields := fields + len(level))
    if level:
        raise SchemaError(f"a schema may be nested {MAX_NESTING} levels deep at most")
    if stored and _arrow_levels(root) - (members(root) is not None) > _MOST_ARROW_LEVELS:
        raise SchemaError(
            f"a field may be nested {_MOST_ARROW_LEVELS} of Arrow's levels deep at most, and each Dict takes two"
        )


def _arrow_levels(kind: Type) -> int:
    kind = required(kind)
    if isinstance(kind, Array):
        lists = int(kind.ragged)
        return 1 + lists + bool((kind.shape or ())[lists:]) if kind.fixed or kind.ragged else 3
    return (2 if isinstance(kind, Dict) else 1) + max(map(_arrow_levels, kind.children()), default=0)


class Schema:
    """The type of a dataset's samples. For dict samples it reads like a dict of the fields' types."""

    def __init__(self, spec: Any) -> None:
        self.root: Type = as_type(spec)
        check_limits(self.root)

    def keys(self) -> KeysView[str]:
        return (members(self.root) or {}).keys()

    def __getitem__(self, name: str | int) -> Type:
        return (members(self.root) or {})[str(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __eq__(self, other: object) -> bool:
        return self.root == other

    def __hash__(self) -> int:
        return hash(self.root)

    def __repr__(self) -> str:
        return f"Schema({self.root})"
