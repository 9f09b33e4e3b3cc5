"""What the types `Video` and `Audio` share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pyloader.errors import UsageError
from pyloader.schema.media import Media, StoredField
from pyloader.schema.mismatch import TypeMismatch, short_repr
from pyloader.schema.types import Bytes, Optional, Text, members, required


class Recording(Media):
    """A value is the bytes of its file, until a step decodes it."""

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeMismatch(self, short_repr(value), "Pass a path, or the bytes of a file")
        try:
            return Path(value).read_bytes() if isinstance(value, str | os.PathLike) else bytes(value)
        except (OSError, ValueError) as error:
            raise TypeMismatch(self, repr(str(value)), f"It cannot be read: {error}") from None

    def decode(self, data: bytes, upright: bool = False) -> bytes:
        return data


def content_of(field: StoredField) -> StoredField | None:
    """The bytes of a field of `bytes` and `path`, as Hugging Face stores a file. They take the field's name."""
    inside = members(required(field.type)) or {}
    if set(inside) != {"bytes", "path"}:
        return None
    kind = Optional(inside["bytes"]) if isinstance(field.type, Optional) else inside["bytes"]
    return StoredField(field.name, kind, [*field.path, list(inside).index("bytes")])


def check_holds_files(field: StoredField, step: Any) -> None:
    kind, name = required(field.type), field.name
    if not isinstance(kind, Recording | Bytes):
        advice = f'. If it holds paths, pass files={{{name!r}: "{{{name}}}"}} to Dataset' * isinstance(kind, Text)
        raise UsageError(f"{step!r} needs the bytes of one file in each row, and {name!r} is {field.type}{advice}")
