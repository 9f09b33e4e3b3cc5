"""Samplers for torch's own DataLoader."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sized
from types import FrameType
from typing import Any

from torch.distributed.elastic.utils.data import elastic_distributed_sampler as torch_elastic
from torch.utils.data import Sampler
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from pyloader._util.arguments import integer
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import DatasetInfo, EpochSampler


class ElasticSampler(EpochSampler, Sampler[list[int]]):
    """A `batch_sampler` with `Loader`'s full order, epochs and state. It needs no memory for any length."""

    def __init__(
        self,
        dataset_or_length: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        check_ranks: bool = True,
    ) -> None:
        size = len(dataset_or_length) if isinstance(dataset_or_length, Sized) else dataset_or_length
        info = getattr(dataset_or_length, "_subject", lambda: DatasetInfo(integer("dataset_or_length", size)))()
        if info.redraws:
            raise UsageError(
                "mix and weighted draw other rows in each epoch, which indices cannot express: give it to a Loader"
            )
        super().__init__(
            info, batch_size, shuffle=shuffle, order="full" if shuffle else "auto", seed=seed, rank=rank,
            world_size=world_size, drop_last=drop_last, check_ranks=check_ranks,
        )  # fmt: skip
        self.handles_fillers = True  # `padding` counts them.
        self._drawing_thread = 0
        self._unbound = False  # A loop exists that has not yet asked for its first batch.

    def __iter__(self) -> Iterator[list[int]]:
        self._unbound = True
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        current, self._unbound = self.begin(), False
        current.waiting, self._drawing_thread = _tasks_of_workers(), threading.get_ident()
        at_once = max(1, 256 // self.batch_size)  # A call costs as much as a dozen indices.
        try:
            current.running = True
            for first in range(0, current.schedule.steps, at_once):
                for indices in current.schedule.indices(first, at_once):
                    if current.shared or current is not self._pass:
                        self.before_batch(current)
                    current.done += 1
                    yield indices
            self.after_batches(current)
        finally:
            current.running = False
            self.end(current)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """A `DataLoader` with workers draws batches ahead, and so needs `steps_done`: the steps of this loop so far."""
        state, latest = super().state_dict(), self._pass
        if steps_done is None:
            if latest and (latest.waiting or (latest.running and self._drawing_thread != threading.get_ident())):
                raise UsageError(
                    "workers or another thread have drawn batches ahead of your loop, so this state would skip their "
                    "samples. Call state_dict(steps_done=...) with the steps that this loop has taken, or use "
                    "pyloader.DataLoader and save its state_dict()"
                )
            return state
        current = None if self._unbound else self._pass
        steps_done = integer("steps_done", steps_done, 0, current.done if current else 0)
        return {**state, "position": current.schedule.position_after(steps_done)} if current else state

    @property
    def padding(self) -> int:
        """The number of fillers that end this rank's epoch: the latest loop's, or else the next one's."""
        schedule = self._pass.schedule if self._pass else self._next_pass().schedule
        if not schedule.steps:
            return 0
        indices, _, real = schedule.deal(schedule.steps - 1)
        return len(indices) - real


def _tasks_of_workers() -> Sized:
    """If torch's `DataLoader` is drawing for its workers: its own record of the batches that it has not handed over."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _MultiProcessingDataLoaderIter._try_put_index.__code__:
        frame = frame.f_back
    return frame.f_locals["self"]._task_info if frame else ()


class ElasticDistributedSampler(torch_elastic.ElasticDistributedSampler[Any]):
    """torch's class of this name: the same indices, length, `set_epoch` and errors.

    Its `start_index` drops the *low indices*, not the samples already seen, so a shuffled resume repeats some samples
    and misses others. `ElasticSampler` resumes exactly.
    """
