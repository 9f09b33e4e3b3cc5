"""Carries an exception from a worker, with its type, its attributes, its traceback and its sample."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from pyloader.errors import WorkerError


class _Text(str):
    def __repr__(self) -> str:  # A KeyError shows the repr of its argument, which would be one long line.
        return str(self)


class Failure(NamedTuple):
    """Each part is pickled by itself, since any of them may fail to go or to arrive."""

    text: str
    kinds: list[tuple[bytes, str]]  # Its class, and then those that it derives from: each pickled, and its `_tag`.
    attributes: bytes
    whole: bytes

    @classmethod
    def of(cls, error: BaseException, place: str) -> Failure:
        lines = "".join(traceback.format_exception(error)).rstrip()
        kinds = [(_pickled(kind), _tag(kind)) for kind in type(error).__mro__ if issubclass(kind, Exception)]
        attributes = {**vars(error), "errno": error.errno} if isinstance(error, OSError) else vars(error)
        message = error.args[0] if type(error) is KeyError and len(error.args) == 1 else error
        return cls(f"{message!s}\n\nThis was raised {place}:\n{lines}", kinds, _pickled(attributes), _pickled(error))

    def error(self) -> BaseException:
        """As torch's, its message has the traceback. If its class makes a message of its own, its cause has."""
        kind: Any = next(filter(None, (_unpickled(pickled) or _inherited(tag) for pickled, tag in self.kinds)))
        whole = _unpickled(self.whole)
        try:
            error: BaseException = kind.__new__(kind)
            error.args = (_Text(self.text),)
            for name, value in (_unpickled(self.attributes) or {}).items():
                setattr(error, name, value)
        except Exception:
            error = WorkerError(self.text) if whole is None else whole
        with contextlib.suppress(Exception):
            if "\nThis was raised " in str(error):
                return error
        error = whole if type(whole) is kind else error
        error.__cause__ = WorkerError(self.text)
        return error


def _tag(kind: type) -> str:
    return f"{kind.__qualname__} {id(kind)}"


def _inherited(tag: str) -> type | None:
    """A class that no import leads to is still the one that a forked worker has."""
    kinds: list[type] = [Exception]
    for kind in kinds:
        if _tag(kind) == tag:
            return kind
        kinds += type.__subclasses__(kind)
    return None


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""


def _unpickled(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return None
