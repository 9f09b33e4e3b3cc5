"""The one loop that hands an executor's batches to the user, and the base of the loaders that run it."""

from __future__ import annotations

import abc
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from pyloader import _core
from pyloader.errors import UsageError
from pyloader.execution.executor import Entry, Executor, OpenLoops
from pyloader.execution.stats import Stopwatch
from pyloader.execution.transfer.target import DeviceLike, Target

# A batch, and the function that records its hand-over. That function is written in C, so that Ctrl-C cannot come
# between the record and the batch's arrival. If it gives False, another loop has taken the batch first.
Offer = tuple[Any, Callable[[], object]]
NewLoop = Callable[[], Any]  # Starts a loop of a loader.


class Epoch(abc.ABC):
    """What differs between the loaders: which batches a loop has, and how the state records their hand-over."""

    shares_executor = True  # Whether earlier loops may have used its executor.
    closings = 0  # The executor's, when this loop began.
    mark_stopped: Callable[[], object] = object  # The first thing to run when the loop stops. It too is written in C.

    @abc.abstractmethod
    def start(self) -> Executor: ...

    def has_next(self) -> bool:
        """Whether to ask the executor for another entry."""
        return True

    @abc.abstractmethod
    def offer(self, entry: Entry) -> Offer:
        """Readies a batch for the user, or raises the error that took its place."""

    def is_over(self) -> bool:
        """Whether the last batch has been handed over. For an iterable, this waits for the next one."""
        return not self.has_next()

    @abc.abstractmethod
    def finish(self, final: Entry | None) -> None:
        """The batches have run out. `final` is the executor's last entry, if it was the executor that said so."""

    def leave(self) -> None:  # noqa: B027
        """Cleans up, however the loop has stopped."""


def run_epoch(epoch: Epoch, stopwatch: Stopwatch) -> Generator[Offer, None, None]:
    batches, entry = 0, None

    def totals() -> dict[str, float]:
        return {"batches": batches} | {name: total - before.get(name, 0) for name, total in executor.seconds().items()}

    try:
        executor = epoch.start()
        before = executor.seconds() if epoch.shares_executor else {}
        stopwatch.start(totals)
        while epoch.has_next():
            entry = executor.peek(epoch.closings)
            if entry.final:
                break
            if entry.pending_copy:
                entry.pending_copy.receive()
            offers = [epoch.offer(entry)]
            batches, entry = batches + 1, None
            yield offers.pop()  # This frame keeps no reference, so the user's alone decides when the memory is reused.
        epoch.finish(entry)
        if entry and entry.error:
            raise entry.error
    finally:
        epoch.mark_stopped()
        entry = None  # Its error's traceback holds this frame.
        stopwatch.stop(totals)
        epoch.leave()


class Loop(map):  # type: ignore[type-arg]
    """What `iter(loader)` gives. It is a `map`, so that no bytecode runs after a hand-over has been recorded."""

    _offers: Any
    is_over: Callable[[], bool]

    def __new__(cls, offers: Iterator[Offer], is_over: Callable[[], bool]) -> Loop:
        loop = super().__new__(cls, _core.hand_over, itertools.repeat(offers))
        loop._offers, loop.is_over = offers, is_over
        return loop

    def close(self) -> None:
        self._offers.close()


class LoopOwner:
    """The base of `Loader`, `DataLoader` and the result of `prefetch`."""

    _open_loops: OpenLoops
    _stopwatch: Stopwatch
    # Set by `prepare`, for a framework that must hear when a loop starts and ends.
    _around_loop: Callable[[NewLoop], Iterator[Any]] | None = None

    def _new_loop(self) -> Iterator[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self._around_loop(self._new_loop) if self._around_loop else self._new_loop()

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


def is_prepared(loader: Any) -> bool:
    """Whether its loops tell Accelerate how far they are."""
    accelerates = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderStateMixin", ())
    return issubclass(type(loader), accelerates) or getattr(loader, "__dict__", {}).get("_around_loop") is not None


class DeviceIterable(LoopOwner):
    """A loader that always has a device: `Loader`, or the result of `prefetch`."""

    def __init__(self, target: Target, *stages: str) -> None:
        self._target, self._open_loops, self._stopwatch = target, OpenLoops(), Stopwatch(*stages)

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

    def _deliver_to(self, device: DeviceLike) -> None:
        self._target = Target(device)

    def close(self) -> None:
        """Stops any loop in progress and frees the memory kept for reuse. It can be used again."""
        self._open_loops.close()
        self._target.release()
