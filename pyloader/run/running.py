"""The two ways in which a loader's loop makes batches: by the engine's threads, or by Python for each sample."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader.base import native
from pyloader.base.cores import MOST_COPY_THREADS, usable_cores
from pyloader.batch.functions import apply_in_threads
from pyloader.batch.per_sample import Batches
from pyloader.batch.plan import BatchPlan
from pyloader.datasets.native import NativeDataset
from pyloader.device.target import Target
from pyloader.device.threads import on_the_host
from pyloader.order.epochs import Pass
from pyloader.run.prefetcher import prefetch
from pyloader.run.shutdown import LiveLoops

_MOST_DECODE_THREADS = 32
_DOWNLOAD_THREADS = 8  # They mostly wait.
_DRAW_LABEL = 1 << 32
_SMALL_QUEUE_BYTES = 2 << 20
_DEEPEST_DEFAULT = 64

# A running loop: a function for its next batch, and one for the seconds that it has spent so far.
Running = tuple[Callable[[], Any], Callable[[], dict[str, float]]]


@dataclass(frozen=True)
class Run:
    """One loop."""

    current: Pass
    seed: int
    target: Target
    depth: int | None
    ahead_bytes: int
    loops: LiveLoops
    note_skipped: Callable[[list[tuple[int, str]]], None]

    @contextlib.contextmanager
    def native(
        self, dataset: NativeDataset, plan: BatchPlan, batch_size: int, threads: int | None
    ) -> Iterator[Running]:
        threads, depth = self._threads_and_depth(plan, threads, int(batch_size * dataset._traits.row_bytes))
        traffic = native.transfer().Traffic(depth, self.ahead_bytes)
        outlet = (Target("cpu") if plan.functions else self.target).native().open_outlet(traffic, threads)
        key = functools.reduce(_core.derive, (self.current.epoch, _DRAW_LABEL), self.seed)
        schedule = self.current.schedule
        loop = _core.Loop(
            plan.reading(dataset._source), schedule, outlet, threads, depth, key, self._load_threads(dataset)
        )
        self.loops.add(loop)
        skipped = loop.skipped

        def take() -> list[Any]:
            fields = loop.next()
            if skipped:
                self.note_skipped(skipped)
                skipped.clear()
            return fields

        def seconds() -> dict[str, float]:
            stages = {"copy": traffic.copy_seconds}
            if dataset._traits.loaded_bytes:
                stages["load"] = loop.load_seconds
            gather = loop.busy_seconds - traffic.held_seconds - sum(stages.values())
            return {"wait": loop.wait_seconds, "gather": max(0, gather), **stages}

        with contextlib.closing(loop):
            if not plan.functions:
                yield (lambda: plan.assemble(take())), seconds
                return
            device = self.target.resolve()
            source = _Once(apply_in_threads(take, schedule.steps, plan.apply_functions, min(threads, depth), device))
            with self._prefetched(source, ["stay"], copy=False) as (take_sorted, prefetch_seconds):
                yield (lambda: plan.assemble_sorted(take_sorted())), prefetch_seconds

    def _threads_and_depth(self, plan: BatchPlan, threads: int | None, batch_bytes: int) -> tuple[int, int]:
        threads = threads or min(usable_cores(), _MOST_DECODE_THREADS if plan.has_images else MOST_COPY_THREADS)
        if self.depth is not None:
            return threads, self.depth
        # Small batches queue deeper: threads are woken less often, and one that is held up does not stop the others.
        small = 0 if plan.has_images else min(_DEEPEST_DEFAULT, _SMALL_QUEUE_BYTES // max(1, batch_bytes))
        return threads, max(threads + 2, small)

    def _load_threads(self, dataset: NativeDataset) -> int:
        if self.depth == 0:
            return 0
        return _DOWNLOAD_THREADS if dataset._traits.remote else min(usable_cores(), MOST_COPY_THREADS)

    @contextlib.contextmanager
    def per_sample(self, batches: Batches, rank: int, num_workers: int) -> Iterator[Running]:
        current, dataset = self.current, batches.dataset
        seed = functools.reduce(_core.derive, (current.epoch, current.start, rank), self.seed)
        source = batches.loader(current.schedule, num_workers, seed)
        on_host = [f"0.{path}" for path in batches.request.keep_on_host]  # Each item is a batch and its skipped rows.
        # Only a user's collate_fn, in this process, can return a buffer that it refills.
        copy = batches.collate_fn is not None and not num_workers
        # Workers share what this process downloads, and not what it decodes.
        looks_ahead = isinstance(dataset, NativeDataset) and (dataset._traits.remote or not num_workers)
        with contextlib.ExitStack() as stack:
            take_pair, seconds = stack.enter_context(self._prefetched(source, on_host, copy=copy))

            @functools.cache
            def lookahead() -> _core.Lookahead:
                """Started after the first batch, so that no worker is forked in the middle of a download."""
                self.loops.add(made := _core.Lookahead(dataset._source, current.schedule, self._load_threads(dataset)))
                return stack.enter_context(contextlib.closing(made))

            def take() -> Any:
                batch, skipped = take_pair()
                self.note_skipped(skipped)
                if looks_ahead:
                    lookahead().advance()
                return batch

            yield take, seconds

    @contextlib.contextmanager
    def _prefetched(self, source: Iterable[Any], keep_on_host: list[str], *, copy: bool) -> Iterator[Running]:
        depth = 2 if self.depth is None else self.depth
        device = self.target.resolve()
        batches = prefetch(
            source, device, depth=depth, keep_on_host=keep_on_host, copy=copy, ahead_bytes=self.ahead_bytes
        )
        self.loops.add(batches)
        loop = iter(batches)
        assert isinstance(loop, Generator)

        def seconds() -> dict[str, float]:
            stats = batches.stats()
            return {name: stats[f"{name}_seconds"] for name in ("wait", "source", "stage", "copy")}

        def take() -> Any:
            with on_the_host():  # The first call starts the workers, and with depth=0 each call makes the batch.
                for batch in loop:
                    return batch
            raise RuntimeError("the dataset or collate_fn raised StopIteration in the middle of an epoch")

        with contextlib.closing(loop):
            yield take, seconds


class _Once:
    """Hides an iterator, which `prefetch` would keep open for a later loop."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterators = [iterator]

    def __iter__(self) -> Iterator[Any]:
        return self._iterators.pop()
