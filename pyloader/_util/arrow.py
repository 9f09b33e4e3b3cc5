"""pyarrow, imported at first use. Importing it starts a thread, and neither prefetching nor mapped reading needs it."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def load(self) -> None:
        """Call this before forking or starting the threads that will use the module."""
        importlib.import_module(self._module)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(importlib.import_module(self._module), name))
        return found


if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
else:
    pa, pc, pq = map(_LazyModule, ("pyarrow", "pyarrow.compute", "pyarrow.parquet"))

__all__ = ["pa", "pc", "pq"]


def is_table(source: object) -> bool:
    return "pyarrow" in sys.modules and isinstance(source, pa.Table | pa.RecordBatch)
