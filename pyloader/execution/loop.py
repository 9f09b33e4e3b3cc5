"""What `Loader` and `prefetch` share: a device, running loops, and their statistics."""

from __future__ import annotations

import abc
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from pyloader import _core
from pyloader.errors import UsageError
from pyloader.execution.executor import LiveLoops
from pyloader.execution.stats import Stopwatch
from pyloader.execution.transfer.target import Target

# Runs one loop. If it is given a function, it calls that just before it yields its last batch.
RunLoop = Callable[[Callable[[], None] | None], Iterator[Any]]

# Each is a batch, and a function written in C that records its hand-over. If that gives False, another loop was first.
Offers = Generator[tuple[Any, Callable[[], object]], None, None]


class Loop(map):  # type: ignore[type-arg]
    """What `iter` gives. No bytecode runs between the record of a batch and its arrival, so no interrupt parts them."""

    _offers: Offers

    def __new__(cls, offers: Offers) -> Loop:
        loop = super().__new__(cls, _core.hand_over, itertools.repeat(offers))
        loop._offers = offers
        return loop

    def close(self) -> None:
        self._offers.close()


def is_prepared(loader: Any) -> bool:
    """Whether its loops tell Accelerate how far they are."""
    accelerates = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderStateMixin", ())
    return issubclass(type(loader), accelerates) or getattr(loader, "__dict__", {}).get("_around_loop") is not None


class DeviceIterable(abc.ABC):
    # Set by `prepare`, for a framework that must hear when a loop starts and ends.
    _around_loop: Callable[[RunLoop], Iterator[Any]] | None = None

    def __init__(self, target: Target, *stages: str) -> None:
        self._target, self._loops, self._stopwatch = target, LiveLoops(), Stopwatch(*stages)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate's `prepare` asks only for the class of an object that it does not know, and lets it pass."""
        caller = sys._getframe().f_back
        if (
            caller
            and (caller.f_globals.get("__name__"), caller.f_code.co_name) == ("accelerate.accelerator", "prepare")
            and caller.f_locals["self"].num_processes > 1
            and not is_prepared(self)
        ):
            raise UsageError(
                f"accelerator.prepare does not know a {type(self).__name__}, so schedulers and gather_for_metrics "
                "would be wrong. Call pyloader.prepare(..., accelerator=accelerator) with the same objects"
            )
        return type(self)

    @property
    def device(self) -> torch.device:
        """Where the batches go."""
        return self._target.resolve()

    def stats(self) -> dict[str, Any]:
        """Says where the time of all loops so far went.

        Of `elapsed_seconds` inside loops, your thread spent `wait_seconds` waiting for one of the `batches`. Waiting
        for the device to finish earlier steps does not count. If the wait is under 5%, faster input would gain nothing,
        and `bottleneck` is "consumer". Otherwise it names the stage with the most time, summed over threads:

        - `source_seconds`: inside your own code: the iterable, dataset, functions or `collate_fn`.
        - `transport_seconds`: stacking samples, seeding generators, and bringing batches from worker processes.
        - `stage_seconds`: taking items apart and copying them on the host.
        - `load_seconds`: held up by chunks that are being downloaded or decompressed.
        - `gather_seconds`: reading, checking and copying stored rows.
        - `copy_seconds`: held up by copies to the device.

        Where your code runs for each sample, `slowest` has the index and seconds of the ten that took longest. A sample
        from `__getitems__` or from an iterable has no time of its own.
        """
        return self._stopwatch.report()

    def close(self) -> None:
        """Stops any loop in progress and frees the memory kept for reuse. It can be used again."""
        self._loops.close()
        self._target.release()

    def __iter__(self) -> Iterator[Any]:
        return self._around_loop(self._loop) if self._around_loop else self._loop(None)

    def _loop(self, announce_last: Callable[[], None] | None) -> Iterator[Any]:
        return Loop(self._offers(announce_last))

    @abc.abstractmethod
    def _offers(self, announce_last: Callable[[], None] | None) -> Offers: ...
