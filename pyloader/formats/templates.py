"""The templates of `files=`, such as "images/{id}.jpg": their syntax, and the types that files' extensions give."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from pyloader import _core
from pyloader.errors import UsageError
from pyloader.formats.webdataset import meaning_of
from pyloader.media.recording import Recording
from pyloader.schema.codecs import JSON_CODEC, NUMPY_ARRAY
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.media import Media, media_of_file
from pyloader.schema.projection import find_column
from pyloader.schema.types import (
    Array,
    Bytes,
    Encoded,
    List,
    Nothing,
    Number,
    Text,
    Type,
    as_type,
    members,
    required,
)

ANY_EXTENSION = ".*"
_TOKEN = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+?)(?::0(?P<digits>\d{1,2})d?)?\}|[^{}]+|.")
_TYPES = {
    "bytes": Bytes(),
    "text": Text(),
    "integer": as_type(int),
    "json": Encoded(JSON_CODEC),
    "npy": Encoded(NUMPY_ARRAY),
}


class Placeholder(NamedTuple):
    before: str  # The text since the previous one.
    column: str
    digits: int  # An integer gets leading zeros up to this many.


@dataclass(frozen=True)
class Template:
    """How the paths of one field's files are made of a row's values."""

    field: str
    placeholders: tuple[Placeholder, ...]
    end: str

    @classmethod
    def parse(cls, field: str, template: object) -> Template:
        example = f'as in files={{{field!r}: "images/{{id}}.jpg"}}'
        if not isinstance(template, str | os.PathLike):
            raise UsageError(f"files gives each field a template, {example}, and not {template!r}")
        placeholders, text = [], ""
        for token in _TOKEN.finditer(os.fsdecode(template)):
            if token["column"]:
                placeholders.append(Placeholder(text, token["column"], int(token["digits"] or 0)))
                text = ""
            elif token[0] in ("{", "}"):
                raise UsageError(f"the template of {field!r} has a stray {token[0]}. Double a brace that is in a name")
            else:
                text += {"{{": "{", "}}": "}"}.get(token[0], token[0])
        if not placeholders:
            raise UsageError(f"the template of {field!r} must name a column in braces, {example}")
        return cls(field, tuple(placeholders), text)

    @property
    def columns(self) -> list[str]:
        return [one.column for one in self.placeholders]

    @property
    def root(self) -> str:
        """The folders that all its paths start with, with the last slash."""
        start = self.placeholders[0].before
        return start[: start.rfind("/") + 1]

    def with_root(self, root: str) -> Template:
        first, *rest = self.placeholders
        return Template(self.field, (first._replace(before=root + first.before[len(self.root) :]), *rest), self.end)

    def fill(self, value: str) -> str:
        """The path for a row that has this value in all columns."""
        return "".join(one.before + value for one in self.placeholders) + self.end

    def gives_list(self, stored: Type) -> bool:
        """Whether one of its columns is a list. Refuses columns that cannot be part of a path."""
        lists = set()
        for _, column, digits in self.placeholders:
            whole = find_column(stored, column, f"the template of {self.field!r}").type
            kind = required(whole)
            if isinstance(kind, List):
                lists.add(column)
                kind = required(kind.item)
            if kind == Encoded(JSON_CODEC):
                raise UsageError(
                    f"the template of {self.field!r} names {column!r}, whose values are of several kinds. If some "
                    f"are lists, rewrite the file with each single path as a list of one. If they are numbers and "
                    f"text, pass types={{{column!r}: str}}"
                )
            is_integer = isinstance(kind, Number) and DTYPES[kind.dtype].kind in "iu"
            if not is_integer and not isinstance(kind, Nothing if digits else Text | Bytes | Nothing):
                needs = "integers, for its leading zeros" if digits else "text or integers, or a list of them"
                raise UsageError(f"the template of {self.field!r} needs {needs}, and {column!r} is {whole}")
        if len(lists) > 1:
            raise UsageError(f"the template of {self.field!r} may name one list, and names {sorted(lists)}")
        return bool(lists)

    def compiled(self, stored: Type, links: _core.Links | None, *, normalizes: bool) -> _core.PathTemplate:
        """For the engine. Without `links`, its field holds the paths themselves."""
        parts = []
        for before, column, digits in self.placeholders:
            kind, numbers = stored, []
            for key in find_column(stored, column, "files").keys:
                inside = members(required(kind)) or {}
                numbers.append(list(inside).index(key))
                kind = inside[key]
            parts.append((os.fsencode(before), numbers, digits))
        return _core.PathTemplate(self.field, parts, os.fsencode(self.end), links, normalizes)


def type_of_files(field: str, extensions: Collection[str]) -> Type:
    """The type that these extensions give, as in a tar."""
    kinds = {extension: _type_of(field, extension) for extension in sorted(extensions)}
    first, *others = kinds or [""]
    for other in others:
        if kinds[other] != kinds[first]:
            raise UsageError(
                f"the files of {field!r} have the extensions {first!r} and {other!r}, which give different types. "
                f"Say which is meant, as in types={{{field!r}: Image()}} or types={{{field!r}: bytes}}"
            )
    return kinds.get(first, Bytes())


def media_shown_by(name: str) -> type[Media] | None:
    """The type that a file's name gives its field. Video and audio are bytes, which their steps take as they are."""
    media = media_of_file(name)
    return None if media and issubclass(media, Recording) else media


def _type_of(field: str, extension: str) -> Type:
    if media := media_shown_by(f".{extension}"):
        return media()
    meaning = meaning_of(extension)
    if meaning not in _TYPES:
        why = "hold several arrays" if meaning == "npz" else "are pickled, and reading a pickle runs code"
        raise UsageError(
            f"the .{extension} files of {field!r} {why}. Pass types={{{field!r}: bytes}}, and load them in a function"
        )
    return _TYPES[meaning]


def of_one_file(kind: Type) -> Type:
    """Users may spell out the list or the null around a file's type, which the data decides."""
    kind = required(kind)
    return of_one_file(kind.item) if isinstance(kind, List) else kind


def check_file_type(field: str, kind: Type) -> None:
    """Refuses a type that no file is read as."""
    is_array = isinstance(kind, Array) and DTYPES[kind.dtype].kind != "x"
    if not (is_array or isinstance(kind, Media | Encoded) or kind in _TYPES.values()):
        raise UsageError(
            f"types gives the files of {field!r} the type {kind}. One file is an Image, Video, Audio, an Array, "
            "np.ndarray, str, int or bytes"
        )
