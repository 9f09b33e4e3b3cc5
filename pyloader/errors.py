"""The errors that pyloader raises."""

from __future__ import annotations

import re
from typing import NoReturn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class PyloaderError(Exception):
    """The base of all our errors."""

    def __str__(self) -> str:
        """Escapes control codes, which a terminal would obey. Names of fields and files come from the data."""
        return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), super().__str__())


class UsageError(PyloaderError, ValueError):
    """An argument is out of range, or an option cannot apply."""


class StateError(UsageError):
    """A resume state is malformed, or belongs to other data or another order."""


class SchemaError(PyloaderError, ValueError):
    """A sample does not fit the schema, or a schema is invalid."""


class CorruptDataError(PyloaderError):
    """Stored data is missing or damaged."""


class FormatVersionError(PyloaderError):
    """A later release of pyloader wrote this data or state."""


class StorageError(PyloaderError, OSError):
    """The system refused to read or write."""


class DatasetNotFoundError(StorageError, FileNotFoundError):
    """There is no dataset at this path or URL."""


class DatasetExistsError(StorageError, FileExistsError):
    """There is already a dataset at this path or URL."""


class WorkerError(PyloaderError, RuntimeError):
    """A worker process died or hung, or the function given to `optimize` raised an exception."""


class TransformError(PyloaderError):
    """A function in `transforms` raised an exception, or its results cannot be stacked."""


class BuildError(PyloaderError, ImportError):
    """A native module is missing and could not be built."""


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 lacks this method, though other tools show the notes there too."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def raise_undecodable(cause: Exception, sample: int, field: str, file: str) -> NoReturn:
    """Called by the engine when stored bytes cannot be turned into their Python value. `file` may be empty."""
    if isinstance(cause, PyloaderError | MemoryError):
        raise cause
    place = f"sample {sample}, field {field}" if field else f"sample {sample}"
    raise CorruptDataError(f"{place}: {file or 'the stored value'} cannot be decoded: {cause}") from cause
