"""Times the start of an epoch, and checks what it delivered."""

from __future__ import annotations

import time
import warnings
from typing import Any

import numpy as np

from benchmarks.cold.page_cache import bytes_read
from benchmarks.cold.readers import opener
from benchmarks.cold.rows import ROW_BYTES, check_content, check_numbers, numbers_in

EARLY = 0.02  # Of an epoch. Until then, a full shuffle finds little of what it has read before.
_CHECKED_EVERY = 101


def take(
    name: str, workload: str, place: str, setting: dict[str, Any], rows: int, share: float, limit: float
) -> dict[str, Any]:
    """Opens the data and takes this share of its rows, or what comes within `limit` seconds of the first batch.

    The clock runs from the opening, but for a run that is cut short from the first batch: a slow start would weigh
    too much there. Every sample's number is checked, and the content of one batch in a hundred.
    """
    warnings.filterwarnings("ignore", "This DataLoader will create")
    open_loader, numbers, kept, count, early = opener(name, workload), [], [], 0, None
    before, start = bytes_read(), time.perf_counter()

    def figures(since: float) -> dict[str, float]:
        seconds, delivered = time.perf_counter() - since, count * ROW_BYTES[workload]
        return {"speed": delivered / seconds, "read": (bytes_read() - before) / delivered, "share": count / rows}

    loop = iter(loader := open_loader(place, **setting))
    for step, batch in enumerate(loop):
        now = time.perf_counter()
        if not step:
            first = now
        if not step % _CHECKED_EVERY:
            kept.append(batch)
        numbers.append(numbers_in(workload, batch))
        count += len(numbers[-1])
        if early is None and count >= EARLY * rows:
            early = figures(start)
        if count >= share * rows or now - first > limit:
            break
    is_cut = now - first > limit
    result = figures(first if is_cut else start) | {"first": first - start}
    check_numbers(np.concatenate(numbers), rows)
    if not is_cut and count < share * rows // setting.get("world_size", 1):
        raise AssertionError(f"the epoch ended after {count} samples")
    for batch in kept:
        check_content(workload, batch)
    return result | {"early": early, "order": order_of(loader) if name in ("pyloader", "full") else ""}


def order_of(loader: Any) -> str:
    state = loader.state_dict()
    return state["order"] + (f", {state['lanes']} lanes" if state["lanes"] else "")


def middle(runs: list[dict[str, Any]], by: str) -> dict[str, Any]:
    return sorted(runs, key=lambda run: run[by])[(len(runs) - 1) // 2]


def spread(runs: list[dict[str, Any]], key: str) -> str:
    """The middle run's ratio, and the range of all."""
    values = [run[key] for run in runs]
    return f"{middle(runs, key)[key]:.3f}x" + (f" ({min(values):.2f} to {max(values):.2f})" if runs[1:] else "")


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'MISSED'}"
