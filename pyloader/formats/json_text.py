"""Parses JSON as people write it: one value, or the items of an array that may not fit in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from pyloader.errors import CorruptDataError, UsageError
from pyloader.formats.base import Samples
from pyloader.formats.json_shapes import SpelledFloat
from pyloader.formats.text_files import MAX_LINE, TextFile

_SPACE = re.compile(r"\s*")
_LAST_COMMA, _MOST_COMMAS = re.compile(r",\s*[]}]"), 20
_PIECE = 1 << 20


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        twice = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {twice!r} comes twice")
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)
SPELLING_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False, parse_float=SpelledFloat)


def parse_json(text: str, place: str, decoder: json.JSONDecoder = DECODER) -> Any:
    """Parses one value. It forgives a few commas after the last member of an object or list."""
    for _ in range(_MOST_COMMAS):
        try:
            return decoder.decode(text)
        except (ValueError, RecursionError) as error:
            failure = _invalid(error, place)
            comma = text.rfind(",", 0, getattr(error, "pos", -1) + 1)
            if comma < 0 or not (found := _LAST_COMMA.match(text, comma)) or found.end() <= error.pos:  # type: ignore[union-attr]
                break
            text = text[:comma] + text[comma + 1 :]
    raise failure


def _invalid(error: Exception, place: str) -> CorruptDataError:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return CorruptDataError(f"{place}: this is not one whole JSON value: {error.msg}, near {near!r}")
    return CorruptDataError(f"{place}: {'it is nested too deeply' if isinstance(error, RecursionError) else error}")


def is_one_array(file: TextFile) -> bool:
    """Whether the file is one array of samples, and not lines that are each a list."""
    with file.opened() as text:
        start = text.read(_PIECE)
    first, *rest = re.split(r"[\r\n]", start.strip(), maxsplit=1)
    return bool(re.match(r"\s*\[\s*[{\]]", start)) and not (rest and first.rstrip().endswith("]"))


class Document:
    """Reads the items of an array without holding them all.

    ijson would refuse the NaN that Python writes, keep the last of two equal keys, and name no line in an error.
    """

    def __init__(self, file: IO[str], path: Path, decoder: json.JSONDecoder) -> None:
        self._file, self._path, self._decoder = file, path, decoder
        self._text, self._at, self._line = "", 0, 1

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _more(self) -> bool:
        rest = self._text[self._at :]
        piece = self._file.read(max(_PIECE, len(rest))) if len(rest) < MAX_LINE else ""
        if piece:
            self._text, self._at = rest + piece, 0
        return bool(piece)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise CorruptDataError(f"{self._place}: expected one of {marks!r}, and found {mark or 'the end'!r}")
        self._at += 1
        return mark

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError) and self._more():
                    continue
                raise _invalid(error, self._place) from None
            if end + 4 < len(self._text) or not self._more():  # A number may go on in the next piece.
                self._move(end)
                return value

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of an array or object, for the caller to read it."""
        self._take(opening)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._take(",")
        self._take(closing)

    def _items(self) -> Samples:
        for _ in self._members("[", "]"):
            yield self._place, self._value()

    def array(self) -> Samples:
        yield from self._items()
        if self._peek():
            raise CorruptDataError(f"{self._place}: more follows the array")

    def records(self, path: str) -> Samples:
        """The items at this dotted path, in each of the file's objects."""
        while self._peek():
            yield from self._under(path)

    def _under(self, path: str) -> Samples:
        keys, found = [], False
        for _ in self._members("{", "}"):
            keys.append(key := self._value())
            self._take(":")
            if key == path or path.startswith(f"{key}."):
                found = True
                yield from self._items() if key == path else self._under(path.removeprefix(f"{key}."))
            else:
                self._value()
        if not found:
            raise UsageError(f"{self._place}: --records names {path!r}, and this object has the keys {keys[:20]}")
