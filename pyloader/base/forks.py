"""Keeps a fork from happening while another thread is inside pyarrow.

A child has only the thread that forked, so a lock that another thread held stays held for ever. pyarrow's S3 client
holds one for the whole of each request, and takes it to make the child's own client.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 60  # Most children never touch pyarrow, so a stalled call must not keep them from starting.


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._forks = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._inside:
            yield
            return
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._forks)
                self._inside.add(thread)
            yield
        finally:
            with self._changed:
                self._inside.discard(thread)
                self._changed.notify_all()

    def before(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside <= {threading.get_ident()}, _PATIENCE_SECONDS)

    def after(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_gate = _Gate()
os.register_at_fork(before=_gate.before, after_in_parent=_gate.after, after_in_child=lambda: _Gate.__init__(_gate))
without_forks = _gate.held
