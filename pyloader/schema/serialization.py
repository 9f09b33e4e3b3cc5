"""Types as JSON, for the manifest. docs/format.md specifies it."""

from __future__ import annotations

from typing import Any

from pyloader._util.tree import with_attributes
from pyloader.errors import SchemaError
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.media import MEDIA_TYPES, Media
from pyloader.schema.types import (
    MAX_NESTING,
    PYTHON_NUMBERS,
    Array,
    Bytes,
    Dict,
    Encoded,
    List,
    Nothing,
    Number,
    Optional,
    Struct,
    Text,
    Tuple,
    Type,
    as_type,
)

_FLAGS = ("wide", "blank", "upright")
_PLAIN: dict[str, Type] = {"str": Text(), "bytes": Bytes(), "nothing": Nothing()}
_PLAIN |= {kind.__name__: as_type(kind) for kind in PYTHON_NUMBERS}


def to_json(kind: Type) -> dict[str, Any]:
    """The type as JSON. A flag is written only if it is set, so a manifest has none that only inference needs."""
    data = _to_json(kind) | {flag: True for flag in _FLAGS if getattr(kind, flag, False)}
    return data | {"arrays": to_json(kind.arrays)} if isinstance(kind, List) and kind.arrays else data


def from_json(data: Any, depth: int = 0) -> Type:
    kind = _from_json(data, depth)
    flags = {flag: True for flag in _FLAGS if data.get(flag) and hasattr(kind, flag)}
    if flags:
        kind = with_attributes(kind, flags)
    if isinstance(kind, List) and "arrays" in data:
        arrays = from_json(data["arrays"], depth + 1)
        if isinstance(arrays, Array):
            kind.arrays = arrays
    return kind


def _to_json(kind: Type) -> dict[str, Any]:
    match kind:
        case Media():
            arguments = {name: list(one) if isinstance(one, tuple) else one for name, one in kind.arguments.items()}
            return {"type": kind.type_name, **arguments}
        case Encoded():
            return {"type": "encoded", "codec": kind.codec}
        case Number(python=False):
            return {"type": "scalar", "dtype": kind.dtype}
        case Number():
            return {"type": kind.scalar_type.__name__}
        case Array():
            shape = None if kind.shape is None else list(kind.shape)
            return {"type": "tensor" if kind.tensor else "array", "dtype": kind.dtype, "shape": shape}
        case List():
            return {"type": "list", "item": to_json(kind.item)}
        case Optional():
            return {"type": "optional", "item": to_json(kind.item)}
        case Dict():
            return {"type": "dict", "key": to_json(kind.key), "value": to_json(kind.value)}
        case Struct():
            return {"type": "struct", "fields": [[name, to_json(field)] for name, field in kind.fields.items()]}
        case Tuple():
            return {"type": "tuple", "items": [to_json(item) for item in kind.items]}
    return {"type": next(name for name, plain in _PLAIN.items() if plain == kind)}


def _from_json(data: Any, depth: int) -> Type:
    def inner(child: Any) -> Type:
        return from_json(child, depth + 1)

    if depth > 2 * MAX_NESTING + 1:  # Each level may be optional.
        raise SchemaError("it is nested too deeply")
    match data:
        case {"type": str(name)} if name in _PLAIN:
            return _PLAIN[name]
        case {"type": "scalar", "dtype": str(dtype)} if dtype in DTYPES and DTYPES[dtype].kind != "x":
            return Number(dtype, python=False)
        case {"type": "array" | "tensor", "dtype": str(dtype), "shape": list() | None as shape} if dtype in DTYPES:
            return Array(dtype, shape, tensor=data["type"] == "tensor")
        case {"type": str(name)} if name in MEDIA_TYPES:
            media = MEDIA_TYPES[name](**{key: data.get(key) for key in MEDIA_TYPES[name]().arguments})
            if _to_json(media).items() <= data.items():  # A constructor takes more spellings than the format has.
                return media
        case {"type": "encoded", "codec": str(codec)}:
            return Encoded(codec)
        case {"type": "list", "item": item}:
            return List(inner(item))
        case {"type": "optional", "item": item}:
            return Optional(inner(item))
        case {"type": "dict", "key": key, "value": value}:
            return Dict(inner(key), inner(value))
        case {"type": "struct", "fields": list(fields)} if _are_fields(fields):
            return Struct({name: inner(field) for name, field in fields})
        case {"type": "tuple", "items": list(items)}:
            return Tuple(map(inner, items))
    raise SchemaError(f"{str(data)[:100]} is not a type")


def _are_fields(fields: list[Any]) -> bool:
    pairs = all(isinstance(field, list) and len(field) == 2 and isinstance(field[0], str) for field in fields)
    return pairs and len({name for name, _ in fields}) == len(fields)
