"""What a `Loader` says to a program that takes it for a `DataLoader`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from pyloader.errors import UsageError


class NoBatchSampler:
    """Stops a tool that rebuilds a `DataLoader` from a loader's parts, as `skip_first_batches` does."""

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "a Loader cannot be rebuilt as a DataLoader, as skip_first_batches would. To go on from a checkpoint, save "
            "loader.state_dict() and call loader.load_state_dict: that reads none of the batches before it"
        )

    __len__ = __iter__


_INSTEAD = {
    "sampler": "it shards by itself: pass shuffle=True, and no DistributedSampler. For weights, use weighted or mix",
    "batch_sampler": "it makes batches by itself: pass batch_size and shuffle",
    "pin_memory": "it always copies through pinned memory: pass device, and keep_on_host for fields that stay",
    "pin_memory_device": "pass device",
    "prefetch_factor": "pass depth, or ahead_bytes",
    "generator": "pass seed",
    "in_order": "it always keeps the order, and its workers share a batch that is slow",
    "multiprocessing_context": "call torch.multiprocessing.set_start_method",
    "timeout": "it waits for as long as a sample takes",
    "keyed": "its draws are always keyed",
}


class _NoSuchArgument(UsageError, TypeError):
    pass


def refuse_arguments(names: Iterable[str]) -> None:
    for name in names:
        raise _NoSuchArgument(
            f"Loader has no {name}: {_INSTEAD[name]}. Or use pyloader.DataLoader, which takes all of torch's arguments"
            if name in _INSTEAD
            else f"Loader got an unexpected keyword argument {name!r}"
        )
