"""Whatever makes a loop's items, and how it is stopped: by its loop, by its owner, or when the interpreter exits."""

from __future__ import annotations

import abc
import atexit
import weakref
from typing import Any

_everything: set[weakref.ref[Producer]] = set()
exiting = False


class Producer(abc.ABC):
    """An item that has been made waits in one queue, and in no other."""

    @abc.abstractmethod
    def take(self) -> tuple[Any, Any]:
        """The next item, on the device, and the note that came with it. An error arrives in its item's place."""

    @abc.abstractmethod
    def seconds(self) -> dict[str, float]:
        """What the consumer has waited so far, and what each stage has taken."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops its threads. A loop that still uses it then fails."""


class LiveLoops:
    """It holds plain weak references: a `WeakSet` runs Python as they die, which would swallow an interrupt."""

    def __init__(self) -> None:
        self._producers: set[weakref.ref[Producer]] = set()

    def add(self, producer: Producer) -> None:
        for live in (self._producers, _everything):
            live.add(weakref.ref(producer, live.discard))

    def close(self) -> None:
        _close_all(self._producers)

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveLoops, ()


def _close_all(live: set[weakref.ref[Producer]]) -> None:
    for reference in live.copy():
        if producer := reference():
            producer.close()


@atexit.register
def _at_exit() -> None:
    """Our threads must be gone before Python and the device's runtime are."""
    global exiting
    exiting = True
    _close_all(_everything)
