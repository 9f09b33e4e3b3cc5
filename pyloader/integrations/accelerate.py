"""What Accelerate must be told about a loader that it did not shard itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from pyloader.errors import UsageError
from pyloader.order.sampler_kinds import SamplerChain
from pyloader.run.data_loader import DataLoader
from pyloader.run.loader import Loader
from pyloader.run.loops import RunLoop

_BATCHING = ("batch_size", "drop_last", "sampler", "batch_sampler")


class _Progress:
    """What Accelerate's `GradientState` reads from the loader in use."""

    end_of_dataloader = False

    def __init__(self, remainder: int) -> None:
        self.remainder = remainder  # What `gather_for_metrics` keeps of the last batch, or -1 for all.


def announcing(gradient_state: Any, loop: RunLoop, remainder: int = -1) -> Iterator[Any]:
    """Runs `loop(announce_last)`, so that `accelerator.accumulate` steps on the last batch of a short window."""
    progress = _Progress(remainder)
    gradient_state._add_dataloader(progress)
    try:
        yield from loop(lambda: setattr(progress, "end_of_dataloader", True))
    finally:
        gradient_state._remove_dataloader(progress)


def sharded(loader: DataLoader[Any], accelerator: Any) -> DataLoader[Any]:
    """One of ours, with the batches that Accelerate gives this rank of torch's. A sampler that shards is left to."""
    if SamplerChain(loader._index_sampler).shards:
        loader._around_loop = functools.partial(announcing, accelerator.gradient_state)
        return loader
    if accelerator.dispatch_batches:
        raise UsageError("dispatch_batches has one rank load for all, which cannot apply to a pyloader.DataLoader")
    theirs = accelerator.prepare_data_loader(loader, device_placement=False)
    accelerator._dataloaders.pop()
    names = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "dataset", "shuffle", *_BATCHING}
    options = {name: getattr(loader, name) for name in names}
    if isinstance(theirs.dataset, IterableDataset):
        options |= {"batch_size": theirs.batch_size, "drop_last": theirs.drop_last}
    elif theirs.batch_sampler is None:
        options |= {"batch_size": None, "sampler": theirs.sampler}
    else:
        options["batch_sampler"] = theirs.batch_sampler
    ours: DataLoader[Any] = DataLoader(theirs.dataset, **options)
    ours._around_loop = functools.partial(
        _in_step, theirs, SamplerChain(ours._index_sampler), accelerator.gradient_state
    )
    ours.set_epoch = theirs.set_epoch
    return ours


def _in_step(theirs: Any, chain: SamplerChain, gradient_state: Any, loop: RunLoop) -> Iterator[Any]:
    """As Accelerate's own loader. But it sets the next epoch after a loop, since a state may have set this one."""
    from accelerate.utils import synchronize_rng_states

    if theirs.rng_types:
        synchronize_rng_states(theirs.rng_types, theirs.synchronized_generator)
    theirs.begin()  # It works out the remainder.
    theirs.end()
    epoch = theirs.iteration if chain.epoch is None else chain.epoch
    yield from announcing(gradient_state, loop, theirs.remainder)
    theirs.set_epoch(epoch + 1)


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
