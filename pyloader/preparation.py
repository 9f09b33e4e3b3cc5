"""Readies the objects of a training run in one call."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from pyloader.device.target import DeviceLike, Target
from pyloader.errors import UsageError
from pyloader.integrations.accelerate import announcing, check_sharding, sharded
from pyloader.order.samplers import ElasticDistributedSampler, ElasticSampler
from pyloader.run.data_loader import DataLoader as OurDataLoader
from pyloader.run.loader import Loader
from pyloader.run.loops import DeviceIterable
from pyloader.run.prefetcher import prefetch


def prepare(
    *objects: Any,
    device: DeviceLike = None,
    custom_classes: Iterable[type] | type = (),
    accelerator: Any = None,
    **prefetch_options: Any,
) -> Any:
    """Returns the objects in order, with the loaders among them delivering to the device. One object comes back alone.

    Args:
        *objects: pyloader's own loaders come back themselves. torch's `DataLoader`s are wrapped by `prefetch`. The rest
            pass through.
        device: By default the `accelerator`'s, else as for `prefetch`.
        custom_classes: Classes of your own iterables, which are also to be wrapped by `prefetch`.
        accelerator: Accelerate's. It gets the rest, and torch's `DataLoader`s unless they have a sampler of pyloader's,
            all in one call. What it does not get is taken to be sharded already; only a `pyloader.DataLoader` is
            sharded here, as Accelerate shards torch's, unless its sampler does that.
        **prefetch_options: Passed to `prefetch`.
    """
    classes = (custom_classes,) if isinstance(custom_classes, type) else tuple(custom_classes)
    if not all(isinstance(kind, type) for kind in classes):
        raise UsageError(f"custom_classes must hold classes, not {classes!r}")
    if device is None and accelerator is not None:
        device = accelerator.device

    def is_wrapped(value: Any) -> bool:
        if isinstance(value, DeviceIterable | OurDataLoader):
            return False
        if not isinstance(value, DataLoader) or isinstance(value, classes):
            return isinstance(value, classes)
        samplers = value.sampler, value.batch_sampler, getattr(value.batch_sampler, "sampler", None)
        return accelerator is None or any(
            isinstance(one, ElasticSampler | ElasticDistributedSampler) for one in samplers
        )

    if prefetch_options and not any(map(is_wrapped, objects)):
        raise UsageError(f"{', '.join(prefetch_options)} cannot apply: none of these objects is wrapped by prefetch")
    results = [prefetch(value, device, **prefetch_options) if is_wrapped(value) else value for value in objects]
    others = []
    for number, value in enumerate(results):
        if isinstance(value, OurDataLoader):
            results[number] = loader = value if accelerator is None else sharded(value, accelerator)
            if device is not None or loader._target is None:
                loader.device, loader._target = device, Target(device)
            continue
        if not isinstance(value, DeviceIterable):
            others.append(number)
            continue
        if device is not None:
            value._target = Target(device)
        if accelerator is not None:
            if isinstance(value, Loader):
                check_sharding(value, accelerator)
            value._around_loop = functools.partial(announcing, accelerator.gradient_state)
    if accelerator is not None and others:
        prepared = accelerator.prepare(*(results[number] for number in others))
        for number, value in zip(others, prepared if len(others) > 1 else [prepared], strict=True):
            results[number] = value
    return results[0] if len(results) == 1 else tuple(results)
