"""What a stream needs of its shards."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pyloader.errors import CorruptDataError
from pyloader.storage.cancellation import IsCancelled

BLOCK_BYTES = 1 << 18
RECORD_BYTES = 64  # What any record counts for, beside its content.
NO_SAMPLE = object()  # For a record such as a blank line.
_BINARY_DISCOUNT = 16  # A group must hold enough images to shuffle, and is quickly decoded again.


class Block(NamedTuple):
    """Consecutive records of a shard. Lanes share it."""

    first: int
    end: int
    size: int = 0  # About its bytes in memory.
    # For each of these offsets: a record that is the caller's own, and its `weight`.
    pick: Callable[[list[int]], Iterable[tuple[Any, int]]] = lambda offsets: ()
    damage: CorruptDataError | None = None  # Why its records cannot be read.


class Shards(abc.ABC):
    """It must be picklable, since workers get a copy."""

    name: str
    names: Sequence[str]
    sizes: Sequence[int]  # All are 1 if any is unknown.
    identity: Any  # As JSON. It does not depend on where they lie.
    is_remote = False
    unit, first_number = "sample", 0  # How errors count its records.

    @abc.abstractmethod
    def blocks(self, shard: int, start: int, is_cancelled: IsCancelled) -> Iterator[Block]:
        """From the one that has record `start`, or from an earlier one. They are the same each time.

        Damage in the content is a block too. A failed read raises.
        """

    def sample(self, record: Any, place: str) -> Any:
        """Raises `CorruptDataError` for a bad record."""
        return record

    def place(self, shard: int, record: int) -> str:
        return f"{self.names[shard]}, {self.unit} {record + self.first_number}"


def damaged_from(record: int, error: CorruptDataError) -> Block:
    """The last block of a shard whose rest cannot be read."""
    return Block(record, 2**63, damage=error)


def weight(value: Any) -> int:
    """How much of a group a decoded sample fills. Stored states rely on it."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, bytes | bytearray):
        return len(value) // _BINARY_DISCOUNT
    if isinstance(value, Mapping):
        return sum(map(weight, value.values()))
    if isinstance(value, list | tuple):
        return 4 * len(value) if value and isinstance(value[0], int | float) else sum(map(weight, value))
    if value is None or isinstance(value, int | float):
        return 4
    return int(getattr(value, "nbytes", 1 << 16)) // _BINARY_DISCOUNT
