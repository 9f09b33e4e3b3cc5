"""Chooses and sets up the producer for one loop of a `Loader`. Each item's note is the rows that it skipped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from pyloader import _core
from pyloader.base.cores import MOST_COPY_THREADS, usable_cores
from pyloader.batch.host_batches import HostBatches
from pyloader.batch.per_sample import CollatedBatches
from pyloader.batch.plan import BatchPlan, Request
from pyloader.datasets.loop_setup import Allowed
from pyloader.datasets.native import NativeDataset
from pyloader.device.mover import check_paths
from pyloader.device.target import Target
from pyloader.device.threads import on_the_host
from pyloader.order.epochs import Pass
from pyloader.run.engine import Engine
from pyloader.run.feed import Feed, Work
from pyloader.run.producer import Producer

_MOST_DECODE_THREADS = 32
_DOWNLOAD_THREADS = 8  # They mostly wait.
_SMALL_QUEUE_BYTES = 2 << 20
_DEEPEST_DEFAULT = 64


@dataclass(frozen=True)
class Run:
    """One loop."""

    dataset: Any
    current: Pass
    target: Target
    depth: int | None
    ahead_bytes: int
    allowed: Allowed

    def on_threads(self, plan: BatchPlan, batch_size: int, threads: int | None) -> Producer:
        """The engine's threads; or, for a plan with the user's functions, Python's, which each gather too."""
        most = _MOST_DECODE_THREADS if plan.has_images else MOST_COPY_THREADS
        threads = threads or min(usable_cores(), most)
        threads = min(threads, self.allowed.most_threads or threads)
        # Small batches queue deeper: threads are woken less often, and one that is held up does not stop the others.
        batch_bytes = max(1, int(batch_size * self.dataset._traits.row_bytes))
        small = 0 if plan.has_images or plan.functions else min(_DEEPEST_DEFAULT, _SMALL_QUEUE_BYTES // batch_bytes)
        depth = max(threads + 2, small) if self.depth is None else self.depth
        limits = {"threads": threads, "depth": depth, "ahead_bytes": self.ahead_bytes}
        schedule = self.current.schedule
        if not plan.functions:
            return Engine(self.dataset, plan, schedule, self.target, **limits, load_threads=self.load_threads())
        work = _Steps(HostBatches(self.dataset, plan, depth, self.ahead_bytes), schedule, _on_host(plan))
        return _LoadingAhead(Feed(work, self.target, **limits), self, work.reader)

    def per_sample(
        self, plan: BatchPlan | None, request: Request, collate_fn: Any, num_workers: int, seed: int
    ) -> Producer:
        """One thread, which takes the batches from torch's worker processes if there are any."""
        batches: HostBatches | CollatedBatches
        if plan:
            batches, keep_on_host = HostBatches(self.dataset, plan, 1, self.ahead_bytes), _on_host(plan)
        else:
            batches, keep_on_host = CollatedBatches(self.dataset, collate_fn, request), list(request.keep_on_host)
        schedule = self.current.schedule
        # A generator of its own keeps the global one untouched, and gives each rank's workers their own seeds.
        generator = torch.Generator().manual_seed(seed)
        hands = map(schedule.deal, range(schedule.steps))
        with on_the_host():
            made = iter(
                DataLoader(
                    batches, None, sampler=hands, num_workers=num_workers, collate_fn=_as_it_is, generator=generator
                )
            )
        # Only a user's collate_fn, in this process, can return a buffer that it refills.
        work = _Collated(made, keep_on_host, checked=bool(plan), copy=collate_fn is not None and not num_workers)
        depth = 2 if self.depth is None else self.depth
        feed = Feed(work, self.target, threads=1, depth=depth, ahead_bytes=self.ahead_bytes)
        # Workers share what this process downloads, and not what it decodes.
        looks_ahead = isinstance(self.dataset, NativeDataset) and (self.dataset._traits.remote or not num_workers)
        return _LoadingAhead(feed, self, None) if looks_ahead else feed

    def load_threads(self) -> int:
        if self.depth == 0 or not self.allowed.loads_ahead:
            return 0
        return _DOWNLOAD_THREADS if self.dataset._traits.remote else min(usable_cores(), MOST_COPY_THREADS)


def _on_host(plan: BatchPlan) -> list[str]:
    return list(map(str, plan.compiled.on_host))


def _as_it_is(batch: Any) -> Any:
    return batch


class _Steps(Work):
    def __init__(self, batches: HostBatches, schedule: _core.Schedule, keep_on_host: Sequence[str]) -> None:
        self._batches, self._schedule, self.keep_on_host = batches, schedule, keep_on_host
        self.reader = batches.reader

    def make(self, number: int) -> tuple[Any, Any] | None:
        with on_the_host():
            return self._batches.of_step(self._schedule, number) if number < self._schedule.steps else None


class _Collated(Work):
    def __init__(self, made: Iterator[Any], keep_on_host: Sequence[str], *, checked: bool, copy: bool) -> None:
        self._made, self.keep_on_host, self._checked, self.copy = made, keep_on_host, checked, copy

    def make(self, number: int) -> tuple[Any, Any] | None:
        with on_the_host():
            made = next(self._made, None)
        if made and number == 0 and not self._checked:
            check_paths(made[0], self.keep_on_host)
        return made

    def rest(self) -> None:
        self._made = iter(())  # The workers end with it.


class _LoadingAhead(Producer):
    """A feed, with chunks loaded ahead of it as the engine's own threads have them."""

    def __init__(self, feed: Feed, run: Run, reader: _core.Reader | None) -> None:
        self._feed, self._reader = feed, reader
        self._lookahead = _core.Lookahead(run.dataset._source, run.current.schedule, run.load_threads())

    def take(self) -> tuple[Any, Any]:
        taken = self._feed.take()
        self._lookahead.advance()
        return taken

    def seconds(self) -> dict[str, float]:
        return self._feed.seconds()

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._feed.close()
        self._lookahead.close()
