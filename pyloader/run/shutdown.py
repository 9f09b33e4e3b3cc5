"""Stops the loops that are still running when their owner closes or the interpreter exits."""

from __future__ import annotations

import atexit
import weakref
from typing import Any, Protocol


class Closable(Protocol):
    def close(self) -> None: ...


_everything: weakref.WeakSet[Closable] = weakref.WeakSet()
exiting = False


class LiveLoops:
    def __init__(self) -> None:
        self._loops: weakref.WeakSet[Closable] = weakref.WeakSet()

    def add(self, loop: Closable) -> None:
        self._loops.add(loop)
        _everything.add(loop)

    def close(self) -> None:
        _close_all(self._loops)

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveLoops, ()


def _close_all(loops: weakref.WeakSet[Closable]) -> None:
    for loop in list(loops):
        loop.close()


@atexit.register
def _at_exit() -> None:
    """Our threads must be gone before Python and the device's runtime are."""
    global exiting
    exiting = True
    _close_all(_everything)
