"""Lets a download or a wait end early, once its loop has been closed."""

import random
import time
from collections.abc import Callable

IsCancelled = Callable[[], bool]
_jitter = random.SystemRandom()  # Leaves the user's generator alone, and differs between forked ranks.


class Cancelled(Exception):
    """Nobody wants the object any more."""


def never() -> bool:
    return False


def pause(seconds: float, is_cancelled: IsCancelled, more: float = 0) -> None:
    end = time.monotonic() + more + seconds * _jitter.uniform(0.5, 1)
    while not is_cancelled():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.05))
    raise Cancelled
