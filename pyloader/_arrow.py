"""pyarrow, imported at first use. Importing it starts a thread, and neither prefetching nor mapped reading needs it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any


class _Deferred:
    def load(self) -> None:
        """Call this before forking or starting the threads that will use it."""
        importlib.import_module("pyarrow")

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(importlib.import_module("pyarrow"), name))
        return found


if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = _Deferred()

__all__ = ["pa"]
