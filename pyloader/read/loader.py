"""Shuffled, sharded, resumable batches on the device."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pyloader import _core
from pyloader._arguments import integer, one_of, paths
from pyloader.device.loops import DeviceIterable
from pyloader.device.target import DeviceLike, Target
from pyloader.errors import UsageError
from pyloader.order.epochs import Epochs
from pyloader.read.cores import usable_cores
from pyloader.read.dataset import Dataset
from pyloader.read.plan import BatchPlan

_MOST_COPY_THREADS = 8  # A few cores saturate the memory system.
_SMALL_QUEUE_BYTES = 2 << 20


class Loader(DeviceIterable):
    """Batches of a dataset, gathered by native threads. They are the same for any number of threads.

    Args:
        source: A `Dataset`, or what `Dataset` opens.
        batch_size: For each rank.
        shuffle: Whether each epoch has an order of its own, which depends on `seed` and the epoch alone.
        device: By default the current accelerator, else the CPU.
        drop_last: Whether to drop the last step if it has fewer samples than `batch_size` on all ranks.
        rank, world_size: By default from torch.distributed, else from torchrun's variables.
        columns: The fields to read, as dotted paths.
        keep_on_host: The fields that stay on the CPU.
        num_threads: By default this rank's share of the cores, up to 8.
        depth: How many batches are made ahead. With 0, the caller's thread makes each.
        order: "full" is a uniform shuffle.
        pad_last: Whether to fill every rank's last batch up to `batch_size` with repeated samples.
        mask_key: Adds a bool field of this name that is false for such fillers.
        index_key: Adds a field of this name with the rows' indices in the dataset.
    """

    def __init__(
        self,
        source: Dataset | str | os.PathLike[str],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        device: DeviceLike = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        columns: Iterable[str | int] | None = None,
        keep_on_host: Iterable[str | int] = (),
        num_threads: int | None = None,
        depth: int | None = None,
        order: str = "auto",
        pad_last: bool = False,
        mask_key: str | None = None,
        index_key: str | None = None,
    ) -> None:
        one_of("order", order, ("auto", "full"))
        if order != "auto" and not shuffle:
            raise UsageError(f"order={order!r} says how to shuffle: pass shuffle=True with it")
        if depth == 0 and num_threads:
            raise UsageError("with depth=0 the caller's thread makes the batches, so num_threads cannot apply")
        self.dataset = source if isinstance(source, Dataset) else Dataset(source)
        self.sampler = Epochs(
            len(self.dataset),
            self.dataset.identity,
            batch_size,
            order="full" if shuffle else "stored",
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            pad_last=pad_last,
        )
        self._num_threads = None if num_threads is None else integer("num_threads", num_threads, 1, 1024)
        self._depth = None if depth is None else integer("depth", depth, 0, 1 << 16)
        super().__init__(Target(device), "gather", "copy")
        self._make_plan = functools.partial(
            BatchPlan,
            self.dataset.schema.root,
            columns=None if columns is None else paths(columns),
            keep_on_host=paths(keep_on_host),
            index_key=index_key,
            mask_key=mask_key,
        )
        self._plan = self._make_plan()

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the next loop's epoch. Without it, a loop that reaches its end is followed by the next epoch."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over. Small, JSON-safe, and equal on all ranks."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a state saved at any world size, batch size or place of the same data."""
        self.sampler.load_state_dict(state)

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        self._target.resolve()
        return len(self.sampler)

    def _threads_and_depth(self) -> tuple[int, int]:
        threads = self._num_threads or min(usable_cores(), _MOST_COPY_THREADS)
        if self._depth is not None:
            return min(threads, self._depth), self._depth
        # Small batches queue deeper, so that threads are woken less often.
        batch_bytes = self.batch_size * self.dataset.nbytes // max(1, len(self.dataset))
        return threads, max(threads + 2, min(16, _SMALL_QUEUE_BYTES // max(1, batch_bytes)))

    def _loop(self, announce_last: Callable[[], None] | None) -> Iterator[Any]:
        threads, depth = self._threads_and_depth()
        outlet, copying = self._target.native().open_outlet(threads, depth)
        current = self.sampler.begin()
        loop = _core.Loop(self._plan.reading(self.dataset._source), current.schedule, outlet, threads, depth)

        def times() -> dict[str, float]:
            copy = copying.seconds
            return {
                "batches": current.done,
                "wait": loop.wait_seconds,
                "gather": loop.busy_seconds - copy,
                "copy": copy,
            }

        self._loops.add(loop)
        self._stopwatch.start(times)
        assemble, steps = self._plan.assemble, current.schedule.steps
        try:
            for step in range(1, steps + 1):
                batch = assemble(loop.next())
                if step == steps:  # Trainers stop at len(), and never ask for more.
                    loop.close()
                    if announce_last:
                        announce_last()
                current.done = step
                yield batch
                del batch  # If the user has dropped it too, its memory can hold the next one.
        finally:
            loop.close()
            self._stopwatch.stop(times)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_plan", "_around_loop")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plan = self._make_plan()
