"""Shuffled, sharded, resumable batches on the device."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import IterableDataset

from pyloader import _core
from pyloader._arguments import integer, one_of, paths
from pyloader.device.loops import DeviceIterable
from pyloader.device.prefetcher import prefetch
from pyloader.device.target import DeviceLike, Target
from pyloader.errors import UsageError
from pyloader.order.epochs import Epochs, Pass, Subject
from pyloader.read.cores import usable_cores
from pyloader.read.dataset import Dataset
from pyloader.read.functions import apply_in_threads
from pyloader.read.native import NativeDataset
from pyloader.read.per_sample import Batches
from pyloader.read.plan import BatchPlan, Request
from pyloader.read.skipping import Skipped, note_skipped

_MOST_COPY_THREADS = 8  # A few cores saturate the memory system.
_MOST_DECODE_THREADS = 32  # Each has a batch of its own in memory.
_DRAW_LABEL = 1 << 32
_SMALL_QUEUE_BYTES = 2 << 20
_DEEPEST_DEFAULT = 256

# A running loop: a function for its next batch, and one for the seconds that it has spent so far.
Running = tuple[Callable[[], Any], Callable[[], dict[str, float]]]


class Loader(DeviceIterable):
    """Batches of a dataset. They are the same for any number of threads or workers.

    Our datasets are gathered by native threads. Any other map-style dataset, a `collate_fn` or `num_workers` selects
    the per-sample path, which has the same order, state and transfer.

    Args:
        source: A `Dataset` or what it opens, a `mix`, a `pack`, or any object with `__len__` and `__getitem__`.
        batch_size: For each rank.
        shuffle: Whether each epoch has an order of its own, which depends on `seed` and the epoch alone.
        device: By default the current accelerator, else the CPU.
        drop_last: Whether to drop the last step if it has fewer samples than `batch_size` on all ranks.
        rank, world_size: By default from torch.distributed, else from torchrun's variables.
        columns: The fields to read, as dotted paths.
        transforms: For each field's path, a list of steps from `pyloader.transforms`, or functions of one row.
        keep_on_host: The fields that stay on the CPU.
        num_threads: By default this rank's share of the cores, up to 8, or 32 with images.
        depth: How many batches are made ahead. With 0, the caller's thread makes each.
        order: "full" is a uniform shuffle. "windowed" reads `lanes` chunks at a time, and is what "auto" picks for
            compressed data.
        pad_last: Whether to fill every rank's last batch up to `batch_size` with repeated samples.
        mask_key: Adds a bool field of this name that is false for such fillers.
        index_key: Adds a field of this name with the rows' indices in the dataset.
        on_error: "skip" puts a filler in a bad row's place, and lists the row in `skipped`, up to `max_errors` rows.
        num_workers, collate_fn: As for torch's `DataLoader`.
        check_ranks: Whether to compare data, seed and batch size with the other ranks, if there is a process group.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        device: DeviceLike = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        columns: Iterable[str | int] | None = None,
        transforms: Mapping[Any, Any] | None = None,
        keep_on_host: Iterable[str | int] = (),
        num_threads: int | None = None,
        depth: int | None = None,
        order: str = "auto",
        lanes: int | None = None,
        pad_last: bool = False,
        mask_key: str | None = None,
        index_key: str | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        check_ranks: bool = True,
    ) -> None:
        self.dataset = Dataset(source) if isinstance(source, str | os.PathLike) else source
        self.sampler = Epochs(
            _subject(self.dataset),
            batch_size,
            shuffle=shuffle,
            order=order,
            lanes=lanes,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            pad_last=pad_last,
            check_ranks=check_ranks,
        )
        self._num_threads = None if num_threads is None else integer("num_threads", num_threads, 1, 1024)
        self._depth = None if depth is None else integer("depth", depth, 0, 1 << 16)
        self.num_workers, self.collate_fn = integer("num_workers", num_workers, 0, 1024), collate_fn
        one_of("on_error", on_error, ("raise", "skip"))
        if on_error == "raise" and max_errors != 100:
            raise UsageError('max_errors only applies with on_error="skip"')
        self.skipped: list[Skipped] = []
        self._request = Request(
            None if columns is None else paths(columns),
            paths(keep_on_host),
            index_key,
            mask_key,
            _steps(transforms),
            integer("max_errors", max_errors) if on_error == "skip" else None,
        )
        native = isinstance(self.dataset, NativeDataset) and not num_workers and collate_fn is None
        if not native and (transforms or num_threads):
            raise UsageError(
                "transforms and num_threads belong to the native path. Another library's dataset, num_workers or "
                "collate_fn selects the per-sample path, where they cannot apply"
            )
        if depth == 0 and num_threads:
            raise UsageError("with depth=0 the caller's thread makes the batches, so num_threads cannot apply")
        self._plan = BatchPlan(self.dataset.schema.root, self._request) if native else None
        super().__init__(
            Target(device),
            *(("gather", "copy") if self._plan and not self._plan.functions else ("source", "stage", "copy")),
        )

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

    def _loop(self, announce_last: Callable[[], None] | None) -> Iterator[Any]:
        self._target.resolve()
        current = self.sampler.begin()
        if isinstance(self.dataset, NativeDataset):
            self.dataset._keep_in_memory(self.sampler.chunks_at_a_time())
        with contextlib.ExitStack() as timing, contextlib.ExitStack() as running:
            take, seconds = running.enter_context(
                self._native(self._plan, current) if self._plan else self._per_sample(current)
            )

            def times() -> dict[str, float]:
                return {"batches": current.done, **seconds()}

            self._stopwatch.start(times)
            timing.callback(self._stopwatch.stop, times)
            steps = current.schedule.steps
            for step in range(1, steps + 1):
                batch = take()
                if step == steps:  # Trainers stop at len(), and never ask for more.
                    running.close()
                    if announce_last:
                        announce_last()
                current.done = step
                yield batch
                del batch  # If the user has dropped it too, its memory can hold the next one.

    @contextlib.contextmanager
    def _native(self, plan: BatchPlan, current: Pass) -> Iterator[Running]:
        threads, depth = self._threads_and_depth(plan)
        outlet, copying = (Target("cpu") if plan.functions else self._target).native().open_outlet(threads, depth)
        key = functools.reduce(_core.derive, (current.epoch, _DRAW_LABEL), self.sampler.seed)
        loop = _core.Loop(plan.reading(self.dataset._source), current.schedule, outlet, threads, depth, key)
        self._loops.add(loop)
        skipped = loop.skipped

        def take() -> list[Any]:
            fields = loop.next()
            if skipped:
                self._note_skipped(skipped)
                skipped.clear()
            return fields

        def seconds() -> dict[str, float]:
            return {"wait": loop.wait_seconds, "gather": loop.busy_seconds - copying.seconds, "copy": copying.seconds}

        with contextlib.closing(loop):
            if not plan.functions:
                yield (lambda: plan.assemble(take())), seconds
                return
            with self._prefetched(
                _Once(apply_in_threads(take, current.schedule.steps, plan.apply_functions, threads)),
                ["stay"],
                copy=False,
            ) as (take_sorted, prefetch_seconds):
                yield (lambda: plan.assemble_sorted(take_sorted())), prefetch_seconds

    def _note_skipped(self, rows: list[tuple[int, str]]) -> None:
        note_skipped(self.skipped, rows, self._request.max_skipped or 0)

    def _threads_and_depth(self, plan: BatchPlan) -> tuple[int, int]:
        threads = self._num_threads or min(
            usable_cores(), _MOST_DECODE_THREADS if plan.has_images else _MOST_COPY_THREADS
        )
        if self._depth is not None:
            return min(threads, self._depth), self._depth
        if plan.has_images:
            return threads, threads + 2
        traits = self.dataset._traits
        batch_bytes = max(1, int(self.batch_size * traits.row_bytes))
        # Small batches queue deeper, so that threads are woken less often; and a chunk's worth hides its loading.
        small, loaded = (
            min(16, _SMALL_QUEUE_BYTES // batch_bytes),
            min(_DEEPEST_DEFAULT, traits.loaded_bytes // batch_bytes),
        )
        return threads, max(threads + 2, small, loaded)

    @contextlib.contextmanager
    def _per_sample(self, current: Pass) -> Iterator[Running]:
        seed = functools.reduce(
            _core.derive, (current.epoch, current.start, self.sampler.ranks.resolve()[0]), self.sampler.seed
        )
        source = Batches(self.dataset, self.collate_fn, self._request).loader(current.schedule, self.num_workers, seed)
        on_host = [f"0.{path}" for path in self._request.keep_on_host]  # Each item is a batch and its skipped rows.
        # Only a user's collate_fn, in this process, can return a buffer that it refills.
        with self._prefetched(source, on_host, copy=self.collate_fn is not None and not self.num_workers) as (
            take_pair,
            seconds,
        ):

            def take() -> Any:
                batch, skipped = take_pair()
                self._note_skipped(skipped)
                return batch

            yield take, seconds

    @contextlib.contextmanager
    def _prefetched(self, source: Iterable[Any], keep_on_host: list[str], *, copy: bool) -> Iterator[Running]:
        depth = 2 if self._depth is None else self._depth
        batches = prefetch(source, self.device, depth=depth, keep_on_host=keep_on_host, copy=copy)
        self._loops.add(batches)
        loop = iter(batches)
        assert isinstance(loop, Generator)

        def seconds() -> dict[str, float]:
            stats = batches.stats()
            return {name: stats[f"{name}_seconds"] for name in ("wait", "source", "stage", "copy")}

        def take() -> Any:
            for batch in loop:
                return batch
            raise RuntimeError("the dataset or collate_fn raised StopIteration in the middle of an epoch")

        with contextlib.closing(loop):
            yield take, seconds

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_around_loop": None}


class _Once:
    """Hides an iterator, which `prefetch` would keep open for a later loop."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterators = [iterator]

    def __iter__(self) -> Iterator[Any]:
        return self._iterators.pop()


def _subject(dataset: Any) -> Subject:
    if isinstance(dataset, NativeDataset):
        return dataset._subject()
    by_column = type(dataset).__module__.startswith("pyarrow") or hasattr(type(dataset), "iloc")
    if (
        by_column
        or isinstance(dataset, IterableDataset)
        or not isinstance(dataset, Sized)
        or not hasattr(dataset, "__getitem__")
    ):
        raise UsageError(
            f"Loader needs a dataset whose __len__ and __getitem__ go by sample, not {type(dataset).__name__}. "
            "For a plain iterable, use pyloader.prefetch; store a table with Writer.write_batch"
        )
    return Subject(len(dataset))


def _steps(transforms: Mapping[Any, Any] | None) -> dict[str, tuple[Any, ...]]:
    if transforms is not None and not isinstance(transforms, Mapping):
        raise UsageError('transforms maps a field to its steps, as in {"tokens": [Cast(torch.int64)]}')
    return {
        str(name): tuple(steps) if isinstance(steps, list | tuple) else (steps,)
        for name, steps in (transforms or {}).items()
    }
