"""What a kind of store must do. Each call is one attempt: `Store` retries."""

from __future__ import annotations

import abc
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from pyloader.errors import UsageError


class Readable(Protocol):
    def readinto(self, buffer: Any, /) -> int: ...
    def seek(self, position: int, whence: int = ..., /) -> int: ...
    def close(self) -> None: ...


class Stat(NamedTuple):
    size: int | None
    version: str | None = None  # It changes whenever the content does.
    modified: str | None = None  # It mostly does.
    redirect: str = ""  # The path that the name leads to. Versions of different paths cannot be compared.


class Busy(OSError):
    """The store has said how long to wait."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Backend(abc.ABC):
    """Names are relative to the store's URL. The empty name is that URL itself. By default it is read only."""

    _root: str  # The store's URL, as the backend writes it.
    _sizes: Mapping[str, int] = MappingProxyType({})
    serves_ranges = True  # Until an answer shows otherwise.

    def _path(self, name: str) -> str:
        return "/".join(filter(None, (self._root, name)))

    @abc.abstractmethod
    def open(self, name: str, expected: int = 0) -> tuple[Readable, int | None]:
        """The object, and its size if the store tells it. `expected` is that size, if the caller knows it."""

    def open_range(self, name: str, start: int, count: int) -> Readable:
        """The object from `start` on. No more than `count` bytes will be read."""
        file, _ = self.open(name)
        file.seek(start)
        return file

    def open_checked_range(self, name: str, start: int, count: int) -> Readable:
        """For a caller that has checksums. If the object was replaced, it may give any bytes."""
        return self.open_range(name, start, count)

    @abc.abstractmethod
    def stat(self, name: str) -> Stat: ...

    def listed_size(self, name: str) -> int | None:
        """An object's size, if the latest listing has told it."""
        return self._sizes.get(name)

    def recover(self, error: Exception) -> bool:
        """Whether it has changed something, so that the call which raised this may now succeed."""
        return False

    def names(self, *, below: bool = False) -> list[str]:
        """The objects directly under the URL, or also `below` that, if the store can list them."""
        return []

    def page_of_names(self, page: str | None, *, below: bool) -> tuple[list[str], str | None]:
        """Some of `names`, and the page that follows. A store that limits requests lists a page in each attempt."""
        return self.names(below=below), None

    def write(self, name: str, content: memoryview) -> None:
        """Readers see the old object or the whole new one."""
        self.delete(name)

    def delete(self, name: str) -> None:
        raise UsageError(f"{self._root} is read only. Write to a folder or an object store, and serve that")


_STATUS = re.compile(r"(?:HTTP status |HTTP Error |status_code=|status=)(\d{3})")
_WORDS = {
    404: ("NO_SUCH_KEY", "NO_SUCH_BUCKET", "RESOURCE_NOT_FOUND", "NoSuchBucket", "(NOT_FOUND"),
    403: ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "PERMISSION_DENIED", "ExpiredToken"),
    401: ("UNAUTHENTICATED", "MISSING_AUTHENTICATION_TOKEN"),
}


def status_of(error: Exception, path: str = "") -> int | None:
    """The HTTP status that an error stands for. pyarrow gives it only in words, among which is the object's `path`."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return 404
    if isinstance(error, PermissionError):
        return 403
    text = str(error)
    for misleading in filter(_status_in, path.split("/")):  # Such as the partition status=200.
        text = text.replace(misleading, "")
    return _status_in(text)


def _status_in(text: str) -> int | None:
    if found := _STATUS.search(text):
        return int(found[1])
    return next((status for status, words in _WORDS.items() if any(word in text for word in words)), None)
