"""A file that is decoded a part at a time."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any

from pyloader._util.arrow import pa
from pyloader.schema.types import Type
from pyloader.storage.remote.store import IsCancelled, never


class PartedFile(abc.ABC):
    name: str
    schema: pa.Schema
    type: Type
    parts: list[tuple[int, int]]  # The rows of each, and about its bytes in memory.
    fingerprint: str
    _stamp: object = None  # What shows a change more cheaply. It is not pickled, since a copy of the file has another.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stamp": None}

    @abc.abstractmethod
    def read(self, part: int, columns: list[str], is_cancelled: IsCancelled = never) -> pa.Table: ...

    def stream(self, part: int, columns: list[str]) -> Iterator[pa.Table]:
        """The same, in pieces of a modest size if the format allows."""
        yield self.read(part, columns)

    def count(self, part: int, column: str) -> int | None:
        """The items of a list column, if they are known without reading it."""
        return None
