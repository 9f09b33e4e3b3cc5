"""Shuffled, sharded, resumable batches on the device."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NoReturn

from torch.utils.data import IterableDataset

from pyloader import _core
from pyloader._util import randomness
from pyloader._util.arguments import byte_count, integer, one_of, paths
from pyloader._util.arrow import is_table
from pyloader.datasets.budget_sizes import check_batch, sizes_for
from pyloader.datasets.by_index import check_indexable
from pyloader.datasets.columns import time_type
from pyloader.datasets.concatenating import could_be_a_view, native_rows
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.loop_setup import LoopLimits, reading
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import NativeDataset, changes_samples, is_native
from pyloader.errors import SchemaError, UsageError
from pyloader.execution.choice import Run, Workers
from pyloader.execution.executor import Producer
from pyloader.execution.jobs.gathered import HostBatches
from pyloader.execution.jobs.job import Job, Slowest
from pyloader.execution.jobs.map_style import RequestedBatches, numbers_and_lists
from pyloader.execution.loop import DeviceIterable, Offers
from pyloader.execution.skipping import Skipped, note_skipped
from pyloader.execution.transfer.target import DeviceLike, Target
from pyloader.formats import hugging_face
from pyloader.formats.find import is_file_list
from pyloader.loaders.torch_arguments import NoBatchSampler, refuse_arguments
from pyloader.plan.batch_plan import BatchPlan, Request
from pyloader.plan.describe import describe
from pyloader.plan.sample_steps import SampleSteps
from pyloader.plan.table_steps import cleans
from pyloader.sampling.budgets import Budget, BudgetSampler
from pyloader.sampling.epoch_sampler import DatasetInfo, EpochPass, EpochSampler
from pyloader.schema.datetimes import time_codec
from pyloader.schema.projection import columns_of


class Loader(DeviceIterable):
    """Shuffles, shards and batches a dataset, and delivers the batches to a device.

    Native threads make the batches of pyloader's own datasets. Any other dataset, a `map` or a `collate_fn` selects the
    per-sample path, on which Python makes each sample. Both paths have the same order, state and transfer, and the
    batches do not depend on the number of threads or workers.

    Args:
        source: A `Dataset` or anything that it opens, a view, a `mix`, a `pack`, or any object that has `__len__` and
            `__getitem__`.
        batch_size: The samples in each rank's batch. A `Budget` in its place makes batches of like length.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides the order and all random draws. Give every rank the same.
        device: By default the current accelerator, else the CPU. Under torchrun, a rank that has selected no device
            gets that of `LOCAL_RANK`. The first loop fixes the choice, and a later change is an error. `len` starts no
            device, so a launcher may still fork after it.
        drop_last: Whether to drop an epoch's last step unless it is full on all ranks.
        rank: By default from torch.distributed, else from torchrun's `RANK`.
        world_size: By default from torch.distributed, else from torchrun's `WORLD_SIZE`.
        columns: The fields to read, as dotted paths such as "meta.scale". A tuple's fields are numbered.
        transforms: Maps a field's path to its steps: pyloader's, torchvision's, or functions of one row. The path of a
            sample that is one bare value is "value".
        keep_on_host: The fields that stay on the CPU.
        num_threads: By default this rank's share of the cores, up to 8, or up to 32 with images. The share respects the
            affinity mask, the cgroup's quota, and the ranks that torchrun, Slurm, Open MPI or Lightning put on the
            machine.
        depth: How many batches are made ahead. By default the threads plus 2, or up to 64 if those stay within 2 MB.
            With 0, your thread makes each batch, and no chunk is loaded ahead.
        order: "full" is a uniform shuffle. "windowed" reads a few chunks at a time, and mixes sorted data poorly.
            "auto" picks the second for URLs and compressed data that decode to more than 512 MB.
        lanes: How many chunks the windowed order reads at a time: a power of two up to 4,096. By default 32, or 16 if
            there are fewer than 128 chunks.
        pad_last: Whether to fill every rank's last batch up to `batch_size` with repeats of other samples.
        mask_key: Adds a bool field of this name that is false for such fillers. An unshuffled loader that needs
            fillers to give every rank a last batch is refused without this, `pad_last` or `drop_last`.
        index_key: Adds a field of this name with the rows' indices in the dataset.
        on_error: "raise", or "skip" to put a filler in a bad row's place and list the row in `skipped`.
        max_errors: More different bad rows than this are an error, even with "skip".
        num_workers: Runs your dataset and functions in this many processes. With 0 they run on threads, which share the
            GIL with your training.
        collate_fn: Joins a list of samples into a batch, as for torch's `DataLoader`.
        check_ranks: Whether to compare data, seed and batch size with the other ranks, if there is a process group.
        ahead_bytes: Lowers `depth`, though not below 2, so that the batches made ahead stay within this size.
        after_break: What a loop does if the one before it was left early: "restart" that epoch, or "continue" it. By
            default a shuffled loader continues, though a single look at one batch is free, and any other restarts.
        persistent_workers: Whether workers live until `close`. They then do not see later changes to the dataset.
        worker_init_fn: Is called with its number in each new worker, as for torch's `DataLoader`.
        batch_transforms: Functions of a whole batch. They run in order after the transfer, on your thread and your
            current stream.

    Attributes:
        skipped: The indices of the rows that `on_error="skip"` has left out. Each has a `reason`.
    """

    # Lightning and Accelerate read these from whatever they take for a DataLoader.
    batch_sampler, prefetch_factor = NoBatchSampler(), None

    def __init__(
        self,
        source: Any,
        batch_size: int | Budget,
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
        ahead_bytes: int | str = "1GB",
        after_break: str | None = None,
        persistent_workers: bool = False,
        worker_init_fn: Callable[[int], object] | None = None,
        batch_transforms: Iterable[Callable[[Any], Any]] | Callable[[Any], Any] = (),
        **refused: NoReturn,
    ) -> None:
        refuse_arguments(refused)
        columns = None if columns is None else paths(columns)
        native_options, steps = bool(transforms or num_threads), _steps(transforms)
        budget = self.budget = batch_size if isinstance(batch_size, Budget) else None
        measured = [budget.column] if budget and isinstance(budget.column, str) else []
        per_sample = collate_fn is not None or (bool(num_workers) and not native_options)
        if as_view := (native_options or measured or order == "windowed" or lanes is not None) and could_be_a_view(
            source
        ):
            self._data: Any = native_rows(source, "Loader")
        else:
            opened = columns and (*columns, *measured)
            self._data = _opened(source, opened, per_sample=per_sample, native_options=native_options)
        self.dataset = source if as_view or hugging_face.is_dataset(source) else self._data
        subject = _subject(self._data)
        if isinstance(batch_size, Budget):
            sizes = sizes_for(batch_size, self._data if self._stored is None else self._stored, steps)
            epochs: Callable[..., EpochSampler] = functools.partial(BudgetSampler, subject, batch_size, sizes)
        else:
            epochs = functools.partial(EpochSampler, subject, batch_size)
        self.sampler = epochs(
            shuffle=shuffle,
            order=order,
            lanes=lanes,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            pad_last=pad_last,
            check_ranks=check_ranks,
            after_break=after_break,
        )
        self.sampler.handles_fillers = mask_key is not None
        self._num_threads = None if num_threads is None else integer("num_threads", num_threads, 1, 1024)
        self._depth = None if depth is None else integer("depth", depth, 0, 1 << 16)
        self._ahead_bytes = byte_count("ahead_bytes", ahead_bytes)
        self.num_workers, self.collate_fn = integer("num_workers", num_workers, 0, 1024), collate_fn
        if not num_workers and (persistent_workers or worker_init_fn is not None):
            raise UsageError("persistent_workers and worker_init_fn cannot apply without num_workers")
        self._workers = Workers(self.num_workers, worker_init_fn, persistent=bool(persistent_workers))
        self._batch_transforms = (batch_transforms,) if callable(batch_transforms) else tuple(batch_transforms)
        for name, functions in (
            ("batch_transforms", self._batch_transforms),
            ("worker_init_fn", [worker_init_fn or id]),
        ):
            if strays := [function for function in functions if not callable(function)]:
                raise UsageError(f"{name} takes functions, not {strays[0]!r}")
        one_of("on_error", on_error, ("raise", "skip"))
        if on_error == "raise" and max_errors != 100:
            raise UsageError('max_errors only applies with on_error="skip"')
        self.skipped: list[Skipped] = []
        self._request = Request(
            columns,
            paths(keep_on_host),
            index_key,
            mask_key,
            steps,
            integer("max_errors", max_errors) if on_error == "skip" else None,
            _time_types(self._data, steps),
        )
        self._plan = self._new_plan()
        if num_threads and (num_workers or not self._plan):
            raise UsageError(
                "num_threads belongs to the native path. With another library's dataset, map, a subclass with a "
                "__getitem__ of its own, num_workers or a collate_fn, it cannot apply"
            )
        if depth == 0 and num_threads:
            raise UsageError("with depth=0 the caller's thread makes the batches, so num_threads cannot apply")
        if not self._plan:
            self._sample_steps()
        if self._stored is not None:
            self._stored._class_names(None if isinstance(self._data, Mapped) else columns)
        runs_python = not self._plan or bool(self._plan.functions)
        changes_rows = not is_native(self._data) or bool(self._plan and self._plan.functions)
        self._may_lengthen = bool(measured) and changes_rows
        if num_workers:
            stages = [*["gather"] * is_native(self._data), "source", "transport", "stage", "copy"]
        elif runs_python:
            stages = ["source", "stage", "copy"]
        else:
            stages = [*["load"] * bool(self._data._traits.loaded_bytes), "gather", "copy"]
        super().__init__(Target(device), *stages)
        self._stopwatch.slowest = Slowest() if runs_python else None

    def _new_plan(self) -> BatchPlan | None:
        """None if Python collates."""
        gathered = is_native(self._data) and self.collate_fn is None
        return BatchPlan(self._data.schema.root, self._request) if gathered else None

    def _sample_steps(self) -> SampleSteps:
        request, mapped = self._request, isinstance(self._data, Mapped)
        return SampleSteps(request.columns, request.transforms, mapped=mapped, collates=self.collate_fn is None)

    @property
    def _stored(self) -> NativeDataset | None:
        data = self._data.source if isinstance(self._data, Mapped) else self._data
        return data if isinstance(data, NativeDataset) else None

    @property
    def persistent_workers(self) -> bool:
        return self._workers.persistent

    def close(self) -> None:
        """Stops any loop in progress and any workers, and frees the memory kept for reuse. It can be used again."""
        super().close()
        self._workers.close()

    @property
    def batch_size(self) -> int | None:
        """None under a `Budget`."""
        return None if self.budget else self.sampler.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the next loop's epoch. Without it, a loop that reaches its end is followed by the next epoch."""
        self.sampler.set_epoch(epoch)

    def describe(self) -> str:
        """A line for each step, with where it runs: "native", "python" for each sample, or "device" for each batch."""
        plan = self._new_plan()
        return describe((plan or self._sample_steps()).places, self._batch_transforms, per_sample=plan is None)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over. Small, JSON-safe, and equal on all ranks."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, carry_over: bool = False) -> None:
        """Makes the next loop go on from a state saved at any world size, batch size or place of the same data.

        With `carry_over`, a named mix may have other weights, sources or length: each name goes on where it was.
        """
        self.sampler.load_state_dict(state, carry_over=carry_over)

    def __len__(self) -> int:
        """The steps of the next loop's whole epoch. Under a `Budget`, epochs differ a little."""
        self._target.check()
        return len(self.sampler)

    def _offers(self, announce_last: Callable[[], None] | None) -> Offers:
        self._target.resolve()
        # torchvision's objects may have been changed, as for a larger crop.
        lasts = self._plan and (self.persistent_workers or not (self._plan.has_images or self._plan.functions))
        plan, sampler = self._plan if lasts else self._new_plan(), self.sampler
        current = sampler.begin()
        producer: Producer | None = None

        def times() -> dict[str, float]:
            return {"batches": current.done, **(producer.seconds() if producer else {})}

        try:
            current.running = True
            with contextlib.ExitStack() as running:
                allowed = LoopLimits()
                if self._stored is not None:
                    setup = reading(self._stored, sampler.chunks_at_a_time(), sampler.order)
                    allowed = running.enter_context(setup)
                producer = self._producer(plan, current, allowed)
                running.callback(producer.close)
                self._loops.add(producer)
                self._stopwatch.start(times)
                steps, finish = current.schedule.steps, plan.assemble if plan else self._sample_steps().after_transfer
                for step in range(1, steps + 1):
                    batch, skipped = producer.take()
                    if skipped:
                        note_skipped(self.skipped, skipped, self._request.max_skipped or 0)
                    batch = finish(batch)
                    if self._may_lengthen and self.budget:
                        check_batch(self.budget, self._stored, batch)
                    if self._batch_transforms:
                        batch = self._transformed(batch, current, step)
                    if step == steps:  # Trainers stop at len(), and never ask for more.
                        running.close()
                        if announce_last:
                            announce_last()
                    sampler.before_batch(current)
                    yield batch, functools.partial(setattr, current, "done", step)
                    del batch  # If the user has dropped it too, its memory can hold the next one.
            sampler.after_batches(current)
        finally:
            current.running = False
            sampler.end(current)
            self._stopwatch.stop(times)

    def _transformed(self, batch: Any, current: EpochPass, step: int) -> Any:
        try:
            randomness.key_rng(self._key_at(current.epoch, current.schedule.position_after(step)))
            for function in self._batch_transforms:
                batch = function(batch)
            return batch
        finally:
            randomness.key_rng(None)

    def _key_at(self, epoch: int, position: int) -> int:
        return functools.reduce(_core.derive, (epoch, position, self.sampler.ranks.resolve()[0]), self.sampler.seed)

    def _producer(self, plan: BatchPlan | None, current: EpochPass, allowed: LoopLimits) -> Producer:
        slowest = self._stopwatch.slowest or Slowest()
        run = Run(self._stored, current, self._target, self._depth, self._ahead_bytes, allowed, slowest)
        data, collate, request = self._data, self.collate_fn, self._request
        job: Job
        if plan and not self.num_workers:
            return run.on_threads(plan, self.sampler.usual_rows, self._num_threads)
        if plan:
            job = HostBatches(data, plan, 1, self._ahead_bytes, in_loop=False)
            route = run.route(plan.on_host, checked=True)
        else:
            if collate is None and hugging_face.is_dataset(data) and data.format["type"] is None:
                collate = numbers_and_lists if hugging_face.library_decodes(data, request.columns) else None
            job = RequestedBatches(data, collate, request, self._sample_steps())
            route = run.route(request.keep_on_host, checked=False)
        if not self.num_workers:  # A collate_fn can return a buffer that it refills.
            return run.on_one_thread(job, route, copy=collate is not None)
        if self._workers.count != self.num_workers:
            self._workers = Workers(self.num_workers, self._workers.init, persistent=self._workers.persistent)
        return run.in_workers(job, route, self._workers, self._key_at(current.epoch, current.start) >> 2)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_around_loop": None}


def _opened(source: Any, columns: Sequence[str] | None, *, per_sample: bool, native_options: bool) -> Any:
    """A `Dataset`, if that is how this source is best read. Else the source."""
    if isinstance(source, str | os.PathLike) or is_table(source) or (is_file_list(source) and not per_sample):
        return Dataset._for_columns(source, columns)
    if not hugging_face.is_dataset(source) or per_sample:
        return source
    if native_options:
        return Dataset._for_columns(source, columns)
    # A format such as "torch" has its own dtypes and shapes, which its user expects.
    if source.format["type"] is None and not hugging_face.needs_python(source, columns):
        with contextlib.suppress(SchemaError):
            return Dataset._for_columns(source, columns)
    return source


def _subject(dataset: Any) -> DatasetInfo:
    if isinstance(dataset, Mapped):
        return _subject(dataset.source)
    if isinstance(dataset, NativeDataset) and changes_samples(dataset) != "__len__":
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
            "For an IterableDataset, use pyloader.DataLoader, and for a plain iterable, use pyloader.prefetch; "
            "pass a data frame as an Arrow table"
        )
    check_indexable(dataset)
    return DatasetInfo(len(dataset))


def _time_types(data: Any, transforms: Mapping[str, Sequence[Any]]) -> dict[str, str | None]:
    known = columns_of(data.schema.root) if transforms and is_native(data) else {}
    cleaned = [name for name, steps in transforms.items() if name in known and cleans(known[name].type, steps)]
    return {name: time_type(data, name) for name in cleaned if time_codec(known[name].type)}


def _steps(transforms: Mapping[Any, Any] | None) -> dict[str, tuple[Any, ...]]:
    if transforms is not None and not isinstance(transforms, Mapping):
        raise UsageError('transforms maps a field to its steps, as in {"tokens": [Cast(torch.int64)]}')
    return {
        str(name): tuple(steps) if isinstance(steps, list | tuple) else (steps,)
        for name, steps in (transforms or {}).items()
    }
