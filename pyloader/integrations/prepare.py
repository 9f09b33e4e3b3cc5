"""Readies the objects of a training run in one call."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from pyloader.errors import UsageError
from pyloader.execution.loop import DeviceIterable, is_prepared
from pyloader.execution.transfer.target import DeviceLike
from pyloader.integrations.accelerate import adopt, extend, keep_in_checkpoints
from pyloader.integrations.double_sharding import hides_unsharded_loader, refuse_if_sharded
from pyloader.integrations.sharding import count_epochs, shard
from pyloader.loaders.data_loader import DataLoader as OurDataLoader
from pyloader.loaders.prefetch import Prefetcher, prefetch
from pyloader.sampling.sampler_chain import SamplerChain


def prepare(
    *objects: Any,
    device: DeviceLike = None,
    custom_classes: Iterable[type] | type = (),
    accelerator: Any = None,
    sharded: bool | None = None,
    **prefetch_options: Any,
) -> Any:
    """Returns the objects in order, with the loaders among them delivering to the device. One object comes back alone.

    With an `accelerator`:

    - A scheduler advances once for each optimizer step if its loader shards itself. With a `DataLoader` that is sharded
      here, it advances once for each rank, as under Accelerate. If a job has both kinds of loader, the one in use at
      the scheduler's first step decides.
    - With `use_stateful_dataloader`, `save_state` and `load_state` cover the loaders. Otherwise register them for
      checkpointing.
    - A `DataLoader` calls `set_epoch` on its sampler or dataset after each whole loop.
    - Rank 0 reads an `IterableDataset` for all ranks. With `dispatch_batches=False`, each rank reads its own copy; the
      copies must then have the same order, and each rank needs its own state.
    - A `DataLoader` inside `prefetch` cannot be sharded, so it needs a `DistributedSampler` or `sharded=True`.
    - `prefetch` does not read a prepared loader ahead, since that would announce the last batch too early.

    Args:
        *objects: pyloader's own loaders come back themselves. torch's `DataLoader`s are wrapped by `prefetch`. The rest
            pass through.
        device: By default the `accelerator`'s, else as for `prefetch`.
        custom_classes: Classes of your own iterables, which are also to be wrapped by `prefetch`.
        accelerator: Accelerate's. It gets the rest in one call, with torch's `DataLoader`s that are not sharded yet. A
            `pyloader.DataLoader` is sharded here in the same way. Other loaders are taken to be sharded already. Its
            schedulers and its `gather_for_metrics` then follow whichever kind of loader is in use.
        sharded: Whether the `DataLoader`s among the objects have only this rank's share of the data. By default those
            with a `DistributedSampler` or an `ElasticSampler` have, and any other that seems to is refused.
        **prefetch_options: Passed to `prefetch`.
    """
    classes = (custom_classes,) if isinstance(custom_classes, type) else tuple(custom_classes)
    if not all(isinstance(kind, type) for kind in classes):
        raise UsageError(f"custom_classes must hold classes, not {classes!r}")
    if not isinstance(sharded, bool | None):
        raise UsageError(f"sharded must be True, False or None, not {sharded!r}")
    hidden = any(map(hides_unsharded_loader, objects))
    if hidden and not sharded and accelerator is not None and accelerator.num_processes > 1:
        raise UsageError(
            "a DataLoader inside prefetch cannot be sharded, so every rank would get all the samples. Give prepare the "
            "DataLoader itself, and call prefetch on the result. If it has only this rank's share, pass sharded=True"
        )
    has_loader = hidden or any(isinstance(value, DataLoader) for value in objects)
    if sharded is not None and (accelerator is None or not has_loader):
        raise UsageError("sharded cannot apply without an accelerator and a DataLoader: nothing else is sharded here")
    if device is None and accelerator is not None:
        device = accelerator.device

    def needs_sharding(value: Any) -> bool:
        if accelerator is None or not isinstance(value, DataLoader) or is_prepared(value):
            return False
        if isinstance(value, classes) and not isinstance(value, OurDataLoader):
            return False
        return not (sharded or _sampler_shards(value, said=sharded))

    def is_wrapped(value: Any) -> bool:
        if isinstance(value, DeviceIterable | OurDataLoader) or (accelerator is not None and is_prepared(value)):
            return False
        return isinstance(value, (DataLoader, *classes)) and not needs_sharding(value)

    if prefetch_options and not any(map(is_wrapped, objects)):
        raise UsageError(f"{', '.join(prefetch_options)} cannot apply: none of these objects is wrapped by prefetch")
    if sharded is None and accelerator is not None and accelerator.num_processes > 1:
        caller = sys._getframe(1)
        site = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        for loader in filter(needs_sharding, objects):
            refuse_if_sharded(loader, accelerator.num_processes, site)
    if accelerator is not None:
        extend(accelerator, shards_a_loader=any(map(needs_sharding, objects)))
    results = [prefetch(value, device, **prefetch_options) if is_wrapped(value) else value for value in objects]
    others = []
    for number, value in enumerate(results):
        if not isinstance(value, DeviceIterable | OurDataLoader):
            others.append(number)
            continue
        if needs_sharding(value):
            value = results[number] = shard(value, accelerator)  # type: ignore[arg-type]
        if device is not None or value._target is None:
            value._deliver_to(device)
        source = value.source if isinstance(value, Prefetcher) else value
        if accelerator is not None and not (is_prepared(value) or is_prepared(source)):
            adopt(value, accelerator)
            if isinstance(source, DataLoader):
                count_epochs(value, source)
        if accelerator is not None and accelerator.use_stateful_dataloader:
            keep_in_checkpoints(value, accelerator)
        if accelerator is not None and isinstance(value, OurDataLoader):
            vars(value)["_is_accelerate_prepared"] = True  # So Accelerate's own `prepare` does not shard it again.
    if accelerator is not None and others:
        prepared = accelerator.prepare(*(results[number] for number in others))
        for number, value in zip(others, prepared if len(others) > 1 else [prepared], strict=True):
            results[number] = value
    return results[0] if len(results) == 1 else tuple(results)


def _sampler_shards(loader: DataLoader[Any], *, said: bool | None) -> bool:
    chain = SamplerChain(loader)
    if type(loader.sampler) is DistributedSampler and not isinstance(loader, OurDataLoader) and chain.ranks[1] == 1:
        return False  # It only shuffles.
    if chain.shards and said is False:
        raise UsageError("sharded=False cannot apply: the sampler of this DataLoader gives each rank its share")
    return chain.shards
