"""Keeps a fork from happening while another thread is inside pyarrow.

A child has only the thread that forked, so a lock that another thread held stays held for ever. pyarrow's S3 client
holds one for the whole of each request, and takes it to make the child's own client.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator

_TIMEOUT_SECONDS = 60  # Most children never touch pyarrow, so a stalled call must not keep them from starting.
_POLL_SECONDS = 0.001  # Ctrl-C can leave a `Condition` locked for good, so both sides poll.

_inside: set[int] = set()  # The threads that are inside `without_forks`.
_forks: list[None] = []  # An entry for each fork that is under way.


@contextlib.contextmanager
def without_forks() -> Iterator[None]:
    thread = threading.get_ident()
    if thread in _inside:
        yield
        return
    try:
        _inside.add(thread)
        while _forks:
            _inside.discard(thread)
            time.sleep(_POLL_SECONDS)
            _inside.add(thread)
        yield
    finally:
        _inside.discard(thread)


def _wait_for_others() -> None:
    end = time.monotonic() + _TIMEOUT_SECONDS
    while _inside - {threading.get_ident()} and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)


os.register_at_fork(before=_wait_for_others, after_in_child=_inside.clear)
# The hooks that are registered last run first. These are written in C, so no interrupt comes between them.
os.register_at_fork(
    before=functools.partial(_forks.append, None), after_in_parent=_forks.pop, after_in_child=_forks.clear
)
