"""Progress bars."""

from __future__ import annotations

import sys
from typing import Any

from tqdm.auto import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread is not safe across a fork.


def progress_bar(total: int | None, unit: str, *, shown: bool = True, **options: Any) -> Any:
    """A tqdm bar. When stderr is not a terminal, it prints only every ten seconds."""
    interval = 0.1 if sys.stderr and sys.stderr.isatty() else 10
    return _Bar(total=total, unit=unit, disable=not shown, mininterval=interval, **options)
