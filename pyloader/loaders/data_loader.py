"""torch's `DataLoader`, on our workers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data import IterableDataset

from pyloader._util.arguments import byte_count, has_state, paths
from pyloader.datasets.by_index import check_indexable
from pyloader.errors import StateError, UsageError
from pyloader.execution.executor import OpenLoops
from pyloader.execution.jobs.job import Slowest
from pyloader.execution.stats import Stopwatch
from pyloader.execution.transfer.target import DeviceLike, Target
from pyloader.loaders.data_loader_epoch import DataLoaderBase
from pyloader.loaders.data_loader_iterator import DataLoaderIterator
from pyloader.loaders.data_loader_state import EpochState
from pyloader.sampling.sampler_chain import SamplerChain

T_co = TypeVar("T_co", covariant=True)


class DataLoader(DataLoaderBase[T_co]):
    """Takes the arguments of torch's `DataLoader`, and yields the batches that it would. It can resume an epoch.

    It is a subclass of torch's. Under the same seed it gives the same indices, from the same workers, with the same
    random draws. It shards nothing by itself. After a resume, the draws are the same too if you have as many workers as
    before, or pass `keyed=True`.

    How a sampler resumes in mid-epoch:

    - torch's samplers and pyloader's run again up to the position, from the same random state. A checksum proves that
      they gave the same indices.
    - For your own sampler with a length, `state_dict` draws the rest of the epoch at once, and saves those indices.
      With over 4 million, the sampler runs again instead.
    - One with no length runs again. It must draw from generators that it holds, or use the global ones at no more than
      64 steps.
    - One with `state_dict` and `load_state_dict` runs again. If it then gives other indices, its own state must hold
      its position.

    An `IterableDataset` needs its own `state_dict` and `load_state_dict`. Each worker takes that state after every
    batch, so keep it small. A shuffled Hugging Face stream needs a `seed`, and a resume reads its earlier samples
    again, since its own state lacks its shuffle buffer.

    Another rank's state is accepted if the loader has a `DistributedSampler`, a sampler of pyloader's, no shuffle, or
    `shared_state=True`. The other ranks then draw new augmentations. To keep those too, pass `keyed=True` and a
    `generator` that has the same seed on every rank.

    Args:
        device: Where the batches go, through pinned memory and ahead of time. `pin_memory` is then not needed. By
            default they stay on the host as they are.
        keep_on_host: Dotted paths that stay on the host even with a `device`.
        keyed: Whether random draws depend on the sample, and not on the worker. Workers can then share a batch. The
            seed is drawn as torch draws its workers' seed: from `generator`, or else from the global one.
        ahead_bytes: Lowers the number of batches made ahead, as far as all workers still have work.
        shared_state: Says that one rank's state is right for every rank, since your sampler or iterable takes this
            rank's share by itself. A `DistributedSampler` is known to.
    """

    device: DeviceLike

    # Lightning reads this signature, and the attributes of the same names, to rebuild a loader around its own sampler.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: DeviceLike = None,
        keep_on_host: Iterable[str | int] = (),
        keyed: bool = False,
        ahead_bytes: int | str = "1GB",
        shared_state: bool = False,
    ) -> None:
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last,
            timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        if keyed and isinstance(dataset, IterableDataset):
            raise UsageError("keyed=True keys the draws to each sample's index, and cannot apply to an IterableDataset")
        check_indexable(dataset)
        self.keep_on_host, self.keyed, self.ahead_bytes = paths(keep_on_host), keyed, ahead_bytes
        self.shared_state = shared_state
        self._device, self._target = device, None if device is None else Target(device)
        if not hasattr(type(self), "device"):  # A subclass may have a `device` of its own.
            vars(self).setdefault("device", device)
        self._ahead_bytes = byte_count("ahead_bytes", ahead_bytes)
        self._open_loops, self._stopwatch = OpenLoops(), Stopwatch("source", "transport", "stage", "copy")
        self._stopwatch.slowest = Slowest()
        self._epoch_state = self._loaded = None
        if type(self) is DataLoader and _is_stateless(dataset):
            self.__class__ = StatelessDataLoader

    def _deliver_to(self, device: DeviceLike) -> None:
        """For `prepare`. With None, the batches go to the current accelerator."""
        if "device" in vars(self) and self.device is self._device:
            self.device = device
        self._device, self._target = device, Target(device)

    @functools.cached_property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's own `prepare` asks this before it rebuilds a loader as torch's, and shards it."""
        if self.keyed or SamplerChain(self).shards:
            harm = "lose keyed=True" if self.keyed else "shard it again, though its sampler has done that"
            raise UsageError(
                f"accelerator.prepare would rebuild this DataLoader as torch's, and {harm}. Call "
                "pyloader.prepare(..., accelerator=accelerator) with the same objects"
            )
        return False

    def _new_loop(self) -> Any:
        return torch.utils.data.DataLoader.__iter__(self)

    def _get_iterator(self) -> Any:
        if self.keep_on_host and self._target is None:
            raise UsageError("keep_on_host cannot apply without a device: the whole batch stays on the host")
        self.check_worker_number_rationality()
        return DataLoaderIterator(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over. It is this rank's own.

        It holds the states of the `generator`, the sampler and the dataset. Save the global generators yourself. A
        state from the last batch leads to the next epoch, and is accepted with any batch size and ranks.
        """
        if _is_stateless(self.dataset):
            raise _CannotResume(self.dataset)
        if self._loaded:
            return copy.deepcopy(dict(self._loaded))
        return (self._epoch_state or EpochState(self)).followed().state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next batch the one after that position, even in an open loop. No sample before it is loaded.

        A peek at one batch does not use the position up. The state sets the sampler's epoch; if you then call
        `set_epoch` with another epoch, that one starts from its beginning.
        """
        if _is_stateless(self.dataset):
            raise _CannotResume(self.dataset)
        position = EpochState(self)
        position.check(state, shared=self.shared_state)
        position.prepare(state)
        self._loaded = copy.deepcopy(state)

    def close(self) -> None:
        """Stops any loop in progress and any workers. It can be used again."""
        self._open_loops.close()
        if isinstance(self._iterator, DataLoaderIterator):
            self._iterator.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_epoch_state": None, "_around_loop": None}


def _is_stateless(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) and not has_state(dataset)


class _CannotResume(StateError, AttributeError):
    def __init__(self, dataset: Any) -> None:
        super().__init__(
            f"an IterableDataset resumes through its own state_dict() and load_state_dict(state), which this "
            f"{type(dataset).__name__} lacks"
        )


class StatelessDataLoader(DataLoader[T_co]):
    """For an iterable that cannot resume. Trainers look at a loader's class to see whether to save its state."""

    load_state_dict = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name == "load_state_dict":
            raise _CannotResume(self.dataset)
        return super().__getattribute__(name)
