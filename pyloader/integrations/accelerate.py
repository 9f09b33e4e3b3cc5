"""Keeps Accelerate's accumulation, schedulers and metrics right for a loader that it did not shard itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pyloader._util.arguments import has_state
from pyloader.errors import UsageError
from pyloader.execution.loop import NewLoop
from pyloader.integrations.real_rows import RealRows, gather_real_rows, real_rows_of
from pyloader.loaders.data_loader import DataLoader
from pyloader.loaders.data_loader_state import MIDDLE
from pyloader.loaders.loader import Loader


@dataclass(eq=False)
class Progress:
    """Stands for one of our loops in Accelerate's `GradientState`, and says whether it is at its last batch."""

    remainder: int = -1  # What Accelerate's `gather_for_metrics` keeps of the last batch, or -1 for all.
    own_length: bool = False  # Whether the loader's length was one rank's steps before it was prepared.
    # Gives the latest batch's real rows, if told whether that is the last. It replaces `remainder`.
    real_rows: Callable[[bool], RealRows | None] | None = None
    is_last: Callable[[], bool] | None = None  # Says that of the latest batch, for a loop that has no `is_over`.
    end_of_dataloader: bool = False


def announcing(accelerator: Any, start: NewLoop, **fields: Any) -> Iterator[Any]:
    """Runs a loop under a `Progress` with these fields, so that `accelerator.accumulate` steps on its last batch."""
    progress, gradient_state = Progress(**fields), accelerator.gradient_state
    gradient_state._add_dataloader(progress)
    try:
        loop = start()
        for batch in loop:
            progress.end_of_dataloader = progress.is_last() if progress.is_last else loop.is_over()
            if gradient_state.active_dataloader is not progress:  # Accelerate's own stay active after a `break`.
                gradient_state._remove_dataloader(progress)
                gradient_state._add_dataloader(progress)
            yield batch
            del batch  # If the user has dropped it too, its memory can hold the next one.
    finally:
        loop = None  # A traceback keeps this frame, and must not keep the workers.
        gradient_state._remove_dataloader(progress)


def adopt(loader: Any, accelerator: Any) -> None:
    """Makes a loader that shards itself report its loops to Accelerate."""
    real_rows = real_rows_of(loader)
    if isinstance(loader, Loader):
        check_sharding(loader, accelerator)
    loader._around_loop = functools.partial(announcing, accelerator, own_length=True, real_rows=real_rows)


def extend(accelerator: Any, *, shards_a_loader: bool) -> None:
    """Makes this accelerator's schedulers and `gather_for_metrics` right for our loaders. For its own, they stay."""
    if "_pyloader_shards" not in vars(accelerator):
        accelerator._pyloader_shards = False  # Whether it has sharded one of ours, which it keeps no list of.
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)
        accelerator.skip_first_batches = functools.partial(_skip_first_batches, accelerator)
        accelerator.prepare_scheduler = functools.partial(_prepare_scheduler, accelerator)
        for scheduler in accelerator._schedulers:
            _follow_loader(scheduler, accelerator)
    accelerator._pyloader_shards |= shards_a_loader


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    active = accelerator.gradient_state.active_dataloader
    real_rows = active.real_rows if isinstance(active, Progress) else None
    if active is None or real_rows:
        real = real_rows(active.end_of_dataloader) if real_rows else None
        return gather_real_rows(accelerator, input_data, real, as_objects=use_gather_object)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


def _skip_first_batches(accelerator: Any, dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, DataLoader) and dataloader._loaded and dataloader._loaded["phase"] == MIDDLE:
        raise UsageError(
            "this DataLoader has loaded its state, and goes on from there. skip_first_batches would rebuild it "
            "without that state: leave the call out"
        )
    return type(accelerator).skip_first_batches(accelerator, dataloader, num_batches)


def keep_in_checkpoints(loader: Any, accelerator: Any) -> None:
    """Has `save_state` and `load_state` cover a loader, as `use_stateful_dataloader` does for Accelerate's own."""
    kept = vars(accelerator).setdefault("_pyloader_kept", [])
    if not has_state(loader) or any(one is loader for one in kept):
        return
    name = f"pyloader_state_{len(kept)}.bin"
    kept.append(loader)

    def save(_models: Any, _weights: Any, folder: str) -> None:
        accelerator.save(loader.state_dict(), Path(folder, name))

    def load(_models: Any, folder: str) -> None:
        if Path(folder, name).exists():
            loader.load_state_dict(torch.load(Path(folder, name), weights_only=True))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _prepare_scheduler(accelerator: Any, scheduler: Any) -> Any:
    return _follow_loader(type(accelerator).prepare_scheduler(accelerator, scheduler), accelerator)


def _follow_loader(scheduler: Any, accelerator: Any) -> Any:
    if getattr(scheduler, "split_batches", None) is False:
        scheduler.split_batches = _StepsOnce(accelerator)
    return scheduler


class _StepsOnce:
    """A scheduler's `split_batches`, which decides whether it advances once a step, or once for each process.

    The answer goes by the loader that is trained from, and a job may have both kinds. So it waits for the first step.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._answer: bool | None = None

    def __bool__(self) -> bool:
        accelerator = self._accelerator
        if self._answer is None and (active := accelerator.gradient_state.active_dataloader) is not None:
            self._answer = isinstance(active, Progress) and active.own_length
        if self._answer is None:
            return not (accelerator._dataloaders or accelerator._pyloader_shards)
        return self._answer


def partners_of(accelerator: Any, tensor_parallel: int = 1) -> int:
    """How many neighbouring ranks need the same batches, under tensor and context parallelism."""
    config = getattr(accelerator, "parallelism_config", None)
    return int(max(tensor_parallel, getattr(config, "tp_size", 1)) * getattr(config, "cp_size", 1))


def check_sharding(loader: Loader, accelerator: Any, tensor_parallel: int = 1) -> None:
    """Refuses a `Loader` that would give different batches to ranks that share a model."""
    if (partners := partners_of(accelerator, tensor_parallel)) > 1:
        size = accelerator.num_processes // partners
        if loader.sampler.ranks.resolve()[1] != size:  # With the right size, its mesh may be another.
            loader.sampler.ranks.require_data_parallel(accelerator.process_index // partners, size)


def once_per_step(scheduler: Any) -> Any:
    """Makes a prepared scheduler advance once for each optimizer step, and returns it.

    Accelerate advances it once for each *process*, since its own loaders are measured before they are sharded.
    `pyloader.prepare` changes that for loaders that shard themselves. Call this if you measured a loader after
    Accelerate had sharded it, or if you count the steps yourself.
    """
    if not hasattr(scheduler, "split_batches"):
        raise UsageError(
            f"once_per_step takes a scheduler that Accelerate has prepared, not {type(scheduler).__name__}"
        )
    scheduler.split_batches = True
    return scheduler
