"""What Accelerate must be told about a loader that it did not shard itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pyloader.errors import UsageError
from pyloader.run.loader import Loader
from pyloader.run.loops import RunLoop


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


def check_sharding(loader: Loader, accelerator: Any, tensor_parallel: int = 1) -> None:
    """Under tensor and context parallelism, neighbouring ranks are partners."""
    config = getattr(accelerator, "parallelism_config", None)
    partners = max(tensor_parallel, getattr(config, "tp_size", 1)) * getattr(config, "cp_size", 1)
    if partners > 1:
        size = accelerator.num_processes // partners
        if loader.sampler.ranks.resolve()[1] != size:  # With the right size, its mesh may be another.
            loader.sampler.ranks.require_data_parallel(accelerator.process_index // partners, size)


def once_per_step(scheduler: Any) -> Any:
    """Makes a prepared scheduler advance once for each optimizer step, and returns it.

    Accelerate advances it once for each *process*, since its own loaders are measured before they are sharded. The
    length of ours is the steps of one rank already, and a count of steps also holds on another number of ranks.
    """
    if not hasattr(scheduler, "split_batches"):
        raise UsageError(
            f"once_per_step takes a scheduler that Accelerate has prepared, not {type(scheduler).__name__}"
        )
    scheduler.split_batches = True
    return scheduler
