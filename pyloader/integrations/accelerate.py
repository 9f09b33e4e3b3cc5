"""Tells Accelerate when a loader that it did not prepare hands over its last batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pyloader.device.loops import RunLoop


class _Progress:
    """What Accelerate's `GradientState` reads from the loader in use."""

    end_of_dataloader = False
    remainder = -1  # Nothing was added for `gather_for_metrics` to cut off.


def announcing(gradient_state: Any, loop: RunLoop) -> Iterator[Any]:
    """Runs `loop(announce_last)`, so that `accelerator.accumulate` steps on the last batch of a short window."""
    progress = _Progress()
    gradient_state._add_dataloader(progress)
    try:
        yield from loop(lambda: setattr(progress, "end_of_dataloader", True))
    finally:
        gradient_state._remove_dataloader(progress)
