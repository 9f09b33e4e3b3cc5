"""The iterator of a `DataLoader`. It starts each epoch with the draws that torch's makes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from pyloader._util import torch_internals
from pyloader.execution.loop import Loop, Offer, run_epoch
from pyloader.execution.workers.pool import Pool
from pyloader.loaders.data_loader_epoch import DataLoaderBase, DataLoaderEpoch, start_workers
from pyloader.loaders.data_loader_state import MIDDLE, EpochState
from pyloader.sampling.epoch_position import check_peeks


class DataLoaderIterator(Loop):
    """Like torch's, it goes on after an error, and starts over at each `iter` of a loader with persistent workers."""

    def __new__(cls, loader: DataLoaderBase[Any]) -> DataLoaderIterator:
        epochs = _Epochs(loader)
        return super().__new__(cls, epochs, epochs.is_over)  # type: ignore[return-value]

    def _reset(self, loader: DataLoaderBase[Any]) -> None:
        self._offers.begin(loader)

    # Programs use these two of torch's iterator, though they are private.
    _shutdown_workers = Loop.close

    @property
    def _workers(self) -> list[Any]:
        return list(self._offers.processes)

    def __len__(self) -> int:
        return len(self._offers.sampler)

    def __reduce__(self) -> Any:
        raise NotImplementedError("the iterator of a DataLoader cannot be pickled: save loader.state_dict()")


class _Epochs(Iterator[Offer]):
    """The offers of one epoch after another. No thread refers to it, so dropping the iterator stops its workers."""

    def __init__(self, loader: DataLoaderBase[Any]) -> None:
        self.sampler, self._loader = torch_internals.index_sampler(loader), weakref.ref(loader)
        self._stopwatch = loader._stopwatch
        self._offers: Generator[Offer, None, None] | None = None
        self.processes: list[Any] = []
        self.epoch: DataLoaderEpoch
        self._pool: Pool | None = None
        self._stop: Callable[[], object] = int
        is_pipe = isinstance(loader.dataset, IterDataPipe) and dist.is_available() and dist.is_initialized()
        self._group = dist.new_group(backend="gloo") if is_pipe else None
        self.begin(loader)

    def begin(self, loader: DataLoaderBase[Any]) -> None:
        try:
            self._begin(loader)
        except BaseException:
            self.close()
            raise

    def _begin(self, loader: DataLoaderBase[Any]) -> None:
        self._stop()
        self._offers = None
        state, saved, workers = EpochState(loader, begins=True), loader._loaded, loader.num_workers
        if before := loader._epoch_state:
            state.outer = next((one for one in (before, before.outer) if one and one.is_open), None)
            if saved is None and (saved := before.peeked_at()):
                state.outer, state.peeks = before.outer, before.peeks + 1
                check_peeks(state.peeks)
                state.prepare(saved)
        pool = self._pool if self._pool and self._pool.is_open and saved is None else None
        if pool:
            state.follow(self.epoch.state)
        pipe_seed = None
        options = {"keyed": loader.keyed, "persistent": loader.persistent_workers, "shared": loader.shared_state}
        if not (saved and state.resume(saved, **options)):
            if state.seed is None:
                pipe_seed = self._open(loader, state)
                state.seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
            if workers:
                later_seed = self._open(loader, state)
                pipe_seed = later_seed if pipe_seed is None else pipe_seed
        loader._epoch_state, loader._loaded = state, None
        if workers and not pool:
            self.close()
            pool = self._pool = start_workers(loader, state)
            self.processes = list(pool.processes)
        self.epoch = DataLoaderEpoch(loader, state, pool, pipe_seed)
        self._stop = self.epoch.stop = weakref.finalize(self, self.epoch.close)
        self.epoch.submit_first()

    def _open(self, loader: DataLoaderBase[Any], state: EpochState) -> int | None:
        if state.sampler:
            state.sampler.open()
        if not isinstance(loader.dataset, IterDataPipe):
            return None
        return int(torch_internals.share_pipe_seed(loader.generator, self._group))

    def close(self) -> None:
        self._stop()
        self._offers = None  # That stops its stopwatch.
        if self._pool:
            self._pool.close()

    def is_over(self) -> bool:
        return self.epoch.is_over()

    def __next__(self) -> Offer:
        try:
            loader = self._loader()
            if loader is not None and loader._loaded:
                self._take_up(loader, loader._loaded)
            elif loader is not None and self.epoch.is_open:
                loader._epoch_state = self.epoch.state  # Another loop may have run since its last batch.
            offers = self._offers
            if offers is None or offers.gi_frame is None:  # type: ignore[attr-defined]
                offers = self._offers = run_epoch(self.epoch, self._stopwatch)  # An error ends a loop, not its epoch.
            return next(offers)
        finally:
            # A traceback keeps this frame, and must not keep the workers.
            self = loader = offers = None  # type: ignore[assignment]

    def _take_up(self, loader: DataLoaderBase[Any], saved: Mapping[str, Any]) -> None:
        """A state that is loaded while the latest loop is open applies to that loop, which may be the only one."""
        state, latest = self.epoch.state, loader._epoch_state
        if not (self.epoch.is_open and latest and state in (latest, latest.outer)):
            return
        if saved["phase"] == MIDDLE or not state.settle().batches:
            self.begin(loader)
        else:
            state.finished = True  # The state leads to another epoch, which is the next loop's.
