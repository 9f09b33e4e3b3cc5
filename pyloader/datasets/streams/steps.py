"""What a stream does to each group of its samples."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyloader.errors import CorruptDataError, UsageError


class Item(NamedTuple):
    """A sample on its way through the steps."""

    sample: Any
    place: str  # Its shard and line.
    record: int  # A number that stands for that place.
    key: int  # Of its random draws.
    number: int = 0  # Its place in its shuffled group.


class StepContext(abc.ABC):
    """What a step needs of the lane that runs it."""

    @abc.abstractmethod
    def call_each(self, function: Callable[[Any], Any], items: list[Item]) -> list[tuple[Item, Any]]:
        """Calls the user's function with keyed draws. Items that are skipped are left out."""

    @abc.abstractmethod
    def bad(self, record: int, error: Exception) -> None:
        """Raises the error of a bad record, unless those are skipped."""

    def field(self, item: Item, name: str) -> Any:
        """None if the sample is bad, since it has no such value."""
        if isinstance(item.sample, Mapping) and item.sample.get(name) is not None:
            return item.sample[name]
        has = ", ".join(map(str, item.sample))[:500] if isinstance(item.sample, Mapping) else type(item.sample)
        self.bad(item.record, CorruptDataError(f"{item.place} has no value in {name!r}. It has: {has}"))
        return None


class Step(abc.ABC):
    where = "python"  # As `Loader.describe` says it.

    def definition(self) -> Any:
        """As JSON: what a state must have been saved with. A function is checked by its results."""
        return None

    @abc.abstractmethod
    def apply(self, items: list[Item], context: StepContext) -> list[Item]: ...


@dataclass(frozen=True, repr=False)
class _FunctionStep(Step):
    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"a stream's map and filter take a function of one sample, not {self.function!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({getattr(self.function, '__qualname__', self.function)})"


class Map(_FunctionStep):
    def apply(self, items: list[Item], context: StepContext) -> list[Item]:
        results = context.call_each(self.function, items)
        for item in (item for item, sample in results if sample is None):
            raise UsageError(f"{self} gave None for {item.place}. Return the sample; to leave one out, use filter")
        return [item._replace(sample=sample) for item, sample in results]


class Filter(_FunctionStep):
    def apply(self, items: list[Item], context: StepContext) -> list[Item]:
        return [item for item, is_kept in context.call_each(self.function, items) if is_kept]
