"""Whatever makes a loop's items, and how it is stopped: by its loop, by its owner, or when the interpreter exits."""

from __future__ import annotations

import abc
import atexit
from typing import Any

from pyloader._util.weak_set import WeakSet

_everything: WeakSet[Producer] = WeakSet()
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


class LiveLoops(WeakSet[Producer]):
    def add(self, member: Producer) -> None:
        super().add(member)
        _everything.add(member)

    def close(self) -> None:
        for producer in self:
            producer.close()


@atexit.register
def _at_exit() -> None:
    """Our threads must be gone before Python and the device's runtime are."""
    global exiting
    exiting = True
    for producer in _everything:
        producer.close()
