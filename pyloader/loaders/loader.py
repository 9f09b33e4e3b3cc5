"""Shuffled, sharded, resumable batches on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from pyloader._util.arguments import byte_count, integer, one_of, paths
from pyloader.datasets.budget_sizes import sizes_for
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import impl_of, is_native
from pyloader.datasets.streams.stream import Stream
from pyloader.errors import UsageError
from pyloader.execution.choose import ExecutorChoice
from pyloader.execution.loop import DeviceIterable, Loop, run_epoch
from pyloader.execution.skipping import Skipped
from pyloader.execution.transfer.target import DeviceLike, Target
from pyloader.loaders.loader_epoch import LoaderEpoch
from pyloader.plan.batch_plan import BatchPlan
from pyloader.plan.bucketing import bucket_numbers
from pyloader.plan.field_plan import PlacedStep, describe
from pyloader.plan.request import Request
from pyloader.plan.resolve import resolve
from pyloader.sampling.buckets import Buckets, BucketSampler
from pyloader.sampling.budgets import Budget, BudgetSampler
from pyloader.sampling.epoch_sampler import EpochSampler
from pyloader.sampling.stream_sampler import PlainStreamSampler, StreamSampler

# What takes the place of each argument of torch's DataLoader.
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


class _NoBatchSampler:
    """Stops a tool that rebuilds a `DataLoader` from a loader's parts, as `skip_first_batches` does."""

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "a Loader cannot be rebuilt as a DataLoader, as skip_first_batches would. To go on from a checkpoint, save "
            "loader.state_dict() and call loader.load_state_dict: that reads none of the batches before it"
        )

    __len__ = __iter__


class Loader(DeviceIterable):
    """Shuffles, shards and batches a dataset, and delivers the batches to a device.

    Native threads make the batches of pyloader's own datasets. Any other dataset, a `map` or a `collate_fn` selects the
    per-sample path, on which Python makes each sample. Both paths have the same order, state and transfer, and the
    batches do not depend on the number of threads or workers.

    **Peeks.** A loop that is left after one batch is a peek. At a shuffled loader, the first peek is free, and each
    further one in a row uses up its batch: they give the batches 0, 0, 1, 2 and so on. Peeks never use up a loaded
    position, so after `load_state_dict` they all give the same batch, and more than 100 are an error. To train by
    peeks, pass `after_break="continue"`.

    **Nested loops.** A loop inside another one over the same loader starts at the beginning of the epoch, or where the
    last inner loop was left. If it goes further than the outer loop, `state_dict` raises until the outer loop's next
    batch. Evaluate with a second loader.

    **Ranks.** The rank and the world size are fixed at the first `len` or loop. With a process group, ranks compare the
    loaders that were created on the same source line, through the group's store and with no collective. At a first
    loop, a rank waits up to 10 seconds for the others, and then warns and goes on. A loop does not give its last batch
    until all ranks have begun it.

    **Orders.** A pack of whole examples, and a Hugging Face dataset that was shuffled or sorted, keep the full order at
    any size if they are local and uncompressed.

    Args:
        source: A `Dataset` or anything that it opens, a subset, a `mix`, a `pack`, a `stream`, or any object that has
            `__len__` and `__getitem__`.
        batch_size: The samples in each rank's batch. Pass a `Budget` instead for batches of similar length, or
            `Buckets` for batches of one kind.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides the order and all random draws. Give every rank the same.
        device: By default the current accelerator, else the CPU. Under torchrun, a rank that has selected no device
            gets that of `LOCAL_RANK`. The first loop fixes the choice, and a later change is an error. `len` starts no
            device, so a launcher may still fork after it.
        drop_last: Whether to drop an epoch's last step unless it is full on all ranks.
        rank: By default from torch.distributed, else from torchrun's `RANK`.
        world_size: By default from torch.distributed, else from torchrun's `WORLD_SIZE`.
        columns: The fields to read, as dotted paths such as "meta.scale". A tuple's fields are numbered.
        transforms: Maps a field's path to its transforms: pyloader's, torchvision's, or functions of one row. The path
            of a sample that is one bare value is "value".
        keep_on_host: The fields that stay on the CPU.
        num_threads: By default this rank's share of the cores, up to 8, or up to 32 with images. The share respects the
            affinity mask, the cgroup's quota, and the ranks that torchrun, Slurm, Open MPI or Lightning put on the
            machine.
        depth: How many batches are made ahead. By default the threads plus 2, or up to 64 if those stay within 2 MB.
            With 0, your thread makes each batch, and no chunk is loaded ahead.
        order: "full" is a uniform shuffle. "striped" reads blocks from all over the data, and shuffles among them.
            "auto" picks it for stored data of more than 512 MB, unless each sample is a file or a long row on a local
            disk. "windowed" reads whole chunks, and mixes less well.
        lanes: How many blocks the striped order reads at a time: a power of two up to 4,096. By default as many as take
            512 MB, or fewer for small data. Streams have 64. For a dataset, passing it selects the striped order.
        pad_last: Whether to fill every rank's last batch up to `batch_size` with repeats of other samples.
        mask_key: Adds a bool field of this name that is false for such fillers. An unshuffled loader that needs fillers
            to give every rank a last batch is refused without this, `pad_last` or `drop_last`.
        index_key: Adds a field of this name with the rows' indices in the dataset.
        on_error: "raise", or "skip" to replace a bad row by a filler and list the row in `skipped`. The filler is the
            batch's next good row, or else the dataset's. On the per-sample path, any exception from the dataset makes a
            row bad.
        max_errors: More different bad rows than this are an error, even with "skip".
        num_workers: Runs your dataset and functions in this many processes. With 0 they run on threads, which share the
            GIL with your training.
        collate_fn: Joins a list of samples into a batch, as for torch's `DataLoader`.
        check_ranks: Whether to compare data, seed and batch size with the other ranks, if there is a process group.
        ahead_bytes: Lowers `depth`, though not below 2, so that the batches made ahead stay within this size.
        after_break: What a loop does if the one before it was left early: "restart" that epoch, or "continue" it. By
            default a shuffled loader continues, though a single look at one batch is free, and any other restarts.
        persistent_workers: Whether workers live until `close`. They then do not see later changes to the dataset. Those
            of a `repeat` or `mix` of streams always do.
        worker_init_fn: Is called with its number in each new worker, as for torch's `DataLoader`.
        batch_transforms: Functions of a whole batch. They run in order after the transfer, on your thread and your
            current stream. Their random draws belong to the batch, so they repeat only with the same ranks and batch
            size.

    Attributes:
        skipped: The indices of the rows that `on_error="skip"` has left out. Each has a `reason`.
    """

    # Lightning and Accelerate read these from whatever they take for a DataLoader.
    batch_sampler, prefetch_factor = _NoBatchSampler(), None

    def __init__(
        self,
        source: Any,
        batch_size: int | Budget | Buckets,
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
        _refuse_arguments(refused)
        one_of("on_error", on_error, ("raise", "skip"))
        if on_error == "raise" and max_errors != 100:
            raise UsageError('max_errors only applies with on_error="skip"')
        columns = None if columns is None else paths(columns)
        max_skipped = integer("max_errors", max_errors) if on_error == "skip" else None
        buckets = batch_size.sizes if isinstance(batch_size, Buckets) else ()
        request = Request(columns, paths(keep_on_host), index_key, mask_key, _steps(transforms), max_skipped, buckets)
        self.budget = batch_size if isinstance(batch_size, Budget | Buckets) else None
        resolved = self._resolved = resolve(source, request, collate_fn, self.budget)
        data, stored, streams = resolved.data, resolved.stored, resolved.streams
        self.dataset = resolved.shown
        if isinstance(batch_size, Budget):
            sizes = sizes_for(batch_size, resolved.measured, request.transforms, max_skipped is not None)
            sampler: Callable[..., EpochSampler] = functools.partial(BudgetSampler, resolved.info, batch_size, sizes)
        elif isinstance(batch_size, Buckets):
            numbers = bucket_numbers(batch_size, resolved.measured, request)
            sampler = functools.partial(BucketSampler, resolved.info, batch_size, numbers)
        else:
            kind = PlainStreamSampler if isinstance(data, Stream) else StreamSampler if streams else EpochSampler
            sampler = functools.partial(kind, resolved.info, batch_size)
        self.sampler = sampler(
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
        self.skipped: list[Skipped] = []
        self._batch_transforms = (batch_transforms,) if callable(batch_transforms) else tuple(batch_transforms)
        _check_functions("batch_transforms", self._batch_transforms)
        _check_functions("worker_init_fn", [] if worker_init_fn is None else [worker_init_fn])
        self._choice = ExecutorChoice(
            resolved,
            None if num_threads is None else integer("num_threads", num_threads, 1, 1024),
            integer("num_workers", num_workers, 0, 1024),
            None if depth is None else integer("depth", depth, 0, 1 << 16),
            byte_count("ahead_bytes", ahead_bytes),
            worker_init_fn,
            bool(persistent_workers),
        )
        if not num_workers and (persistent_workers or worker_init_fn is not None):
            raise UsageError("persistent_workers and worker_init_fn cannot apply without num_workers")
        self.num_workers = self._choice.num_workers
        plan = self._plan = resolved.plan()
        if num_threads and (num_workers or not (streams or isinstance(plan, BatchPlan))):
            raise UsageError(
                "num_threads belongs to the native path, and to streams. With another library's dataset, map, a "
                "subclass with a __getitem__ of its own, num_workers or a collate_fn, it cannot apply"
            )
        if depth == 0 and num_threads:
            raise UsageError("with depth=0 the caller's thread makes the batches, so num_threads cannot apply")
        if stored is not None:
            impl_of(stored).class_names(None if isinstance(data, Mapped) or streams else columns)
        runs_python = not isinstance(plan, BatchPlan) or bool(plan.functions)
        if num_workers and not streams:
            stages = [*["gather"] * is_native(data), "source", "transport", "stage", "copy"]
        elif runs_python:
            stages = ["source", "stage", "copy"]
        else:
            stages = [*["load"] * bool(impl_of(data).traits.loaded_bytes), "gather", "copy"]
        super().__init__(Target(device), *stages)
        self._stopwatch.slowest = self._choice.slowest if runs_python else None

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        return self._resolved.collate_fn

    @property
    def persistent_workers(self) -> bool:
        return self._choice.persistent_workers

    def close(self) -> None:
        """Stops any loop in progress and any workers, and frees the memory kept for reuse. It can be used again."""
        super().close()
        self._choice.close()

    @property
    def batch_size(self) -> int | None:
        """None under a `Budget` or `Buckets`."""
        return None if self.budget else self.sampler.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the next loop's epoch. Without it, a loop that reaches its end is followed by the next epoch.

        It starts that epoch anew, even if it is the current one. But it keeps a position that you have loaded for that
        epoch, and any position under `after_break="continue"`. If the loaded state is from the end of that epoch, the
        loop is empty.
        """
        self.sampler.set_epoch(epoch)

    def describe(self) -> str:
        """A line for each transform, with where it runs: "native", "python" for each sample, or "device" for each
        batch.
        """
        plan = self._resolved.plan()
        streams = {
            f"({one.shards.name})": [PlacedStep(step, step.where) for step in one.steps]
            for one in self._resolved.streams
        }
        stored = self._resolved.stored
        behind = dict.fromkeys(impl_of(stored).lineage()) if stored is not None else {}
        notes = [note for dataset in behind for note in dataset.notes()]
        return describe(
            streams | plan.places, self._batch_transforms, notes, per_sample=not isinstance(plan, BatchPlan)
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over. It is small and JSON-safe, and any rank's resumes all."""
        return self.sampler.state_dict()

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, carry_over: bool = False
    ) -> None:
        """Makes the next loop go on from a state that was saved on the same data, with any ranks and batch size.

        The state's seed, order and lanes replace the loader's. A state of other data is refused; of a dataset of your
        own, only the length can be compared.

        Args:
            state: From `state_dict`. For streams whose ranks had no process group, a list of all ranks' states resumes
                sooner.
            carry_over: Lets a named mix have other weights, sources or length. Each name goes on where it was, a new
                name starts at its beginning, and one that is left out keeps its position. A changed mix starts a whole
                epoch, which you may number with `set_epoch`.
        """
        self.sampler.load_state_dict(state, carry_over=carry_over)

    def __len__(self) -> int:
        """The steps of the next loop's whole epoch. Under a `Budget`, epochs differ a little."""
        self._target.check()
        return len(self.sampler)

    def __bool__(self) -> bool:
        return not self.sampler.has_length or len(self) > 0

    def _new_loop(self) -> Loop:
        plan = self._plan
        if not isinstance(plan, BatchPlan) or ((plan.has_decoders or plan.functions) and not self.persistent_workers):
            plan = self._resolved.plan()  # torchvision's objects may have changed, as for a larger crop.
        self._choice.num_workers = self.num_workers  # Users set it, as on torch's DataLoader.
        epoch = LoaderEpoch(
            self._choice, plan, self.sampler, self._batch_transforms, self._target, self._open_loops, self.skipped
        )
        return Loop(run_epoch(epoch, self._stopwatch), epoch.is_over)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_around_loop": None}


def _check_functions(option: str, functions: Iterable[Any]) -> None:
    for function in functions:
        if not callable(function):
            raise UsageError(f"{option} takes functions, not {function!r}")


def _steps(transforms: Mapping[Any, Any] | None) -> dict[str, tuple[Any, ...]]:
    if transforms is not None and not isinstance(transforms, Mapping):
        raise UsageError('transforms maps a field to its transforms, as in {"tokens": [Cast(torch.int64)]}')
    given = (transforms or {}).items()
    return {str(name): tuple(steps) if isinstance(steps, list | tuple) else (steps,) for name, steps in given}


class _NoSuchArgument(UsageError, TypeError):
    pass


def _refuse_arguments(names: Iterable[str]) -> None:
    for name in names:
        raise _NoSuchArgument(
            f"Loader has no {name}: {_INSTEAD[name]}. Or use pyloader.DataLoader, which takes all of torch's arguments"
            if name in _INSTEAD
            else f"Loader got an unexpected keyword argument {name!r}"
        )
