"""Types that are stored as bytes. A dataset holds only a codec's name: the code comes from the reading program."""

from __future__ import annotations

import datetime
import decimal
import io
import json
import os
import pathlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyloader.errors import SchemaError, UsageError


class Stored(bytes):
    """A value that is encoded already."""


@dataclass(frozen=True)
class Json:
    """Marks a value to be stored as JSON, in a field whose values differ in type. It reads back as the value."""

    value: Any


@dataclass(frozen=True)
class Codec:
    name: str
    kind: type
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


_BUILT_IN = "pyloader."
JSON_CODEC = _BUILT_IN + "json"
# For numpy's dtypes that no tensor holds: dates, strings, records, long doubles.
NUMPY_ARRAY, NUMPY_SCALAR = _BUILT_IN + "ndarray", _BUILT_IN + "generic"

_BY_NAME: dict[str, Codec] = {}
_BY_TYPE: dict[type, Codec] = {}
_NATIVE_TYPES = (object, bool, int, float, complex, str, bytes, list, tuple, dict, type(None))


def register_codec(
    kind: type, encode: Callable[[Any], bytes], decode: Callable[[bytes], Any], *, name: str | None = None
) -> None:
    """Lets samples hold instances of `kind` and its subclasses. A program that reads them registers the codec too.

    `name`, by default the class's own, is what the dataset records. Registering a name again replaces its codec.
    """
    if not isinstance(kind, type) or not callable(encode) or not callable(decode):
        raise UsageError("register_codec takes a class, a function from its instances to bytes, and the inverse")
    name = name or kind.__name__
    if kind in _NATIVE_TYPES or kind is np.ndarray or not isinstance(name, str) or name.startswith(_BUILT_IN):
        raise UsageError(f"{kind.__name__} is stored natively, or the name {name!r} is not free")
    install(Codec(name, kind, encode, decode))


def install(codec: Codec) -> None:
    if replaced := _BY_NAME.get(codec.name):
        _BY_TYPE.pop(replaced.kind, None)
    _BY_NAME[codec.name] = _BY_TYPE[codec.kind] = codec


def user_codecs() -> list[Codec]:
    return [codec for name, codec in _BY_NAME.items() if not name.startswith(_BUILT_IN)]


def codec_for(kind: type) -> Codec | None:
    return next((_BY_TYPE[base] for base in kind.__mro__ if base in _BY_TYPE), None)


def codec_named(name: str) -> Codec:
    if name not in _BY_NAME:
        raise SchemaError(f"this data needs the codec {name!r}. Call pyloader.register_codec for it first")
    return _BY_NAME[name]


def _save(value: Any) -> bytes:
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def _load(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _to_json(value: Any) -> bytes:
    text = json.dumps(value.value if isinstance(value, Json) else value)
    if not isinstance(value, Json) and json.loads(text) != value:
        raise ValueError("it would not read back from JSON as it is")
    return text.encode()


def _register_built_ins() -> None:
    def text(kind: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> None:
        name = _BUILT_IN + kind.__name__
        install(Codec(name, kind, lambda value: write(value).encode(), lambda data: read(data.decode())))

    def checked_isoformat(value: Any) -> str:
        if getattr(value, "nanosecond", 0):  # pandas' Timestamp.
            raise ValueError("a datetime holds no nanoseconds: use np.datetime64")
        return str(value.isoformat())

    for moment in (datetime.datetime, datetime.date, datetime.time):
        text(moment, checked_isoformat, moment.fromisoformat)
    tick = datetime.timedelta(microseconds=1)
    text(datetime.timedelta, lambda span: str(span // tick), lambda count: int(count) * tick)
    text(decimal.Decimal, str, decimal.Decimal)
    text(uuid.UUID, str, uuid.UUID)
    install(Codec(_BUILT_IN + "Path", pathlib.Path, os.fsencode, lambda data: pathlib.Path(os.fsdecode(data))))
    _BY_NAME[JSON_CODEC] = _BY_TYPE[Json] = Codec(JSON_CODEC, object, _to_json, json.loads)
    _BY_NAME[NUMPY_ARRAY] = Codec(NUMPY_ARRAY, np.ndarray, _save, _load)
    _BY_NAME[NUMPY_SCALAR] = Codec(NUMPY_SCALAR, np.generic, _save, lambda data: _load(data)[()])


_register_built_ins()
