"""Samplers for torch's own DataLoader."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sized
from typing import Any

from torch.distributed.elastic.utils.data import elastic_distributed_sampler as torch_elastic
from torch.utils.data import Sampler

from pyloader._util import torch_internals
from pyloader._util.arguments import integer
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import DatasetInfo, EpochSampler


class ElasticSampler(EpochSampler, Sampler[list[int]]):
    """A `batch_sampler` with `Loader`'s full order, epochs and state. It needs no memory for any length.

    Give it to torch's `DataLoader`, and save `state_dict(steps_done=...)`. A batch of indices has no room for a mask,
    so drop the last `padding` results from an evaluation.
    """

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
        unknown = DatasetInfo(integer("dataset_or_length", size))
        info = getattr(dataset_or_length, "_info_for_sampler", lambda: unknown)()
        if info.redraws:
            raise UsageError(
                "mix and weighted draw other rows in each epoch, which indices cannot express: give it to a Loader"
            )
        if info.size != size:  # A subclass or a wrapper has a length of its own.
            info = unknown
        super().__init__(
            info, batch_size, shuffle=shuffle, order="full" if shuffle else "auto", seed=seed, rank=rank,
            world_size=world_size, drop_last=drop_last, check_ranks=check_ranks,
        )  # fmt: skip
        self.handles_fillers = True  # `padding` tells the user how many there are.
        self._drawing_thread = 0
        self._iter_not_started = False  # Whether the latest iterator has yet to be asked for its first batch.

    def __iter__(self) -> Iterator[list[int]]:
        self._iter_not_started = True
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        loop, self._iter_not_started = self.begin(), False
        loop.waiting, self._drawing_thread = torch_internals.outstanding_worker_tasks(), threading.get_ident()
        steps_per_call = max(1, 256 // self.batch_size)  # A call into the engine costs as much as a dozen indices.
        try:
            loop.running = True
            for first in range(0, loop.schedule.steps, steps_per_call):
                for indices in loop.schedule.indices(first, steps_per_call):
                    if loop.shared or loop is not self._tracker.loop:
                        self.before_batch(loop)
                    loop.done += 1
                    yield indices
            self.after_batches(loop)
        finally:
            loop.running = False
            self.end(loop)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position. Workers draw batches ahead, so with them pass `steps_done`: this loop's steps so far."""
        state, latest = super().state_dict(), self.latest_loop
        if steps_done is None:
            if latest and (latest.waiting or (latest.running and self._drawing_thread != threading.get_ident())):
                raise UsageError(
                    "workers or another thread have drawn batches ahead of your loop, so this state would skip their "
                    "samples. Call state_dict(steps_done=...) with the steps that this loop has taken, or use "
                    "pyloader.DataLoader and save its state_dict()"
                )
            return state
        loop = None if self._iter_not_started else self.latest_loop
        steps_done = integer("steps_done", steps_done, 0, loop.done if loop else 0)
        return {**state, "position": loop.schedule.position_after(steps_done)} if loop else state

    @property
    def padding(self) -> int:
        """How many repeated samples end this rank's epoch, in the latest loop or, before any, in the next."""
        schedule = (self.latest_loop or self._next_pass()).schedule
        if not schedule.steps:
            return 0
        indices, _, real = schedule.deal(schedule.steps - 1)
        return len(indices) - real


class ElasticDistributedSampler(torch_elastic.ElasticDistributedSampler[Any]):
    """Behaves as torch's class of this name, with the same indices, length, `set_epoch` and errors.

    Its `start_index` drops the *low indices*, not the samples already seen, so a shuffled resume repeats some samples
    and misses others. `ElasticSampler` resumes exactly.
    """
