"""Shards a `pyloader.DataLoader` as Accelerate shards torch's, and keeps its epoch in its state."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe

from pyloader._util.arguments import has_state
from pyloader.errors import UsageError
from pyloader.execution.loop import NewLoop
from pyloader.integrations.accelerate import announcing
from pyloader.integrations.dispatching import Dispatcher, StatelessDispatcher
from pyloader.loaders.data_loader import DataLoader
from pyloader.loaders.data_loader_state import MIDDLE
from pyloader.sampling.epoch_sampler import EpochSampler
from pyloader.sampling.sampler_chain import SamplerChain

_BATCHING = ("batch_size", "drop_last", "sampler", "batch_sampler")


def shard(loader: DataLoader[Any], accelerator: Any) -> Any:
    """Returns a new `pyloader.DataLoader` that has only this rank's batches."""
    names = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "dataset", "shuffle", *_BATCHING}
    options = {name: getattr(loader, "_device" if name == "device" else name) for name in names}
    # A DataPipe needs all ranks to start a loop.
    is_stream = isinstance(loader.dataset, IterableDataset) and not isinstance(loader.dataset, IterDataPipe)
    if accelerator.dispatch_batches and not is_stream:
        raise UsageError("dispatch_batches can apply to a pyloader.DataLoader only if that reads an IterableDataset")
    batching: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    ours: Any
    around_loop: Callable[[NewLoop], Iterator[Any]]
    if is_stream and accelerator.num_processes == 1:
        ours = DataLoader(loader.dataset, **options, **batching)
        around_loop = functools.partial(announcing, accelerator)
    elif is_stream and accelerator.dispatch_batches is not False:
        kind = Dispatcher if has_state(loader.dataset) else StatelessDispatcher
        ours = kind(loader.dataset, accelerator, **options, **batching)
        around_loop = ours.in_step
    else:
        twin = copy.copy(loader)
        twin._is_accelerate_prepared = False
        lender = copy.copy(accelerator)  # It neither keeps the twin, nor gives that a state of its own.
        lender.dataloader_config = replace(accelerator.dataloader_config, use_stateful_dataloader=False)
        lender._dataloaders = []
        theirs = lender.prepare_data_loader(twin, device_placement=False)
        if isinstance(theirs.dataset, IterableDataset):
            options |= {"batch_size": theirs.batch_size, "drop_last": theirs.drop_last}
            if theirs.dataset is not loader.dataset and not hasattr(theirs.dataset, "epoch"):
                vars(theirs.dataset)["epoch"] = 0  # Accelerate's wrapper seeds the dataset's generator with it.
        elif theirs.batch_sampler is None:
            options |= {"batch_size": None, "sampler": theirs.sampler}
        else:
            options["batch_sampler"] = theirs.batch_sampler
        ours = DataLoader(theirs.dataset, **options)
        around_loop = functools.partial(_in_step, theirs, accelerator)
    _EpochCounter(ours, ours, around_loop)
    if loader._loaded:
        ours.load_state_dict(loader._loaded)
    return ours


def _in_step(theirs: Any, accelerator: Any, start: NewLoop) -> Iterator[Any]:
    """Runs a loop as Accelerate's loader `theirs` would: with the ranks' generators in step, and its remainder."""
    from accelerate.utils import synchronize_rng_states

    if theirs.rng_types:
        synchronize_rng_states(theirs.rng_types, theirs.synchronized_generator)
    theirs.begin()  # It works out the remainder.
    theirs.end()
    return announcing(accelerator, start, remainder=theirs.remainder)


def count_epochs(loader: Any, source: Any) -> None:
    """Makes a `DataLoader` that shards itself go on to the next epoch after a whole loop, as Accelerate's do."""
    parts = _with_epochs(source)
    if parts and not any(isinstance(part, EpochSampler) for part in parts) and not hasattr(source, "set_epoch"):
        _EpochCounter(loader, source, loader._around_loop)


def _with_epochs(source: Any) -> list[Any]:
    parts = [*SamplerChain(source).samplers, source.dataset]
    return [part for part in parts if hasattr(part, "set_epoch")]


class _EpochCounter:
    """Attaches itself to a loader, and calls `set_epoch` on its sampler and dataset after each whole loop.

    Accelerate does that before a loop, which would undo a loaded state. If no sampler counts epochs, this also adds
    the epoch to the loader's state.
    """

    def __init__(self, loader: Any, source: Any, around_loop: Callable[[NewLoop], Iterator[Any]]) -> None:
        """`loader` is the `DataLoader` in `source`, or `prefetch` of it."""
        self._loader, self._around_loop, self._parts = loader, around_loop, _with_epochs(source)
        self._chain, self._dataset = SamplerChain(source), source.dataset
        self._epoch = self._latest = 0  # Of the next loop, and of the latest.
        self._has_begun = False  # Whether a loop has, since the epoch was set.
        self._loaded: Mapping[str, Any] | None = None
        loader._around_loop, loader.set_epoch = self._loop, self.set_epoch
        if self._parts and self._chain.epoch is None and loader is source and hasattr(loader, "load_state_dict"):
            loader.state_dict, loader.load_state_dict = self.state_dict, self.load_state_dict

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._has_begun = epoch, False
        for part in self._parts:
            part.set_epoch(epoch)

    def _loop(self, start: NewLoop) -> Iterator[Any]:
        told = (self._chain.epoch, getattr(self._dataset, "epoch", None), self._epoch)
        epoch = self._epoch = self._latest = next(one for one in told if type(one) is int)
        loaded, self._loaded, self._has_begun = self._loaded, None, True
        if loaded and loaded["phase"] == MIDDLE and loaded["epoch"] != epoch:  # The user has picked another.
            self._load({**loaded, "phase": "between epochs", "pass": ()})
        if not (loaded and loaded["epoch_is_done"] and loaded["epoch"] == epoch):
            yield from self._around_loop(start)
        if self._loaded is None or self._loaded["phase"] == MIDDLE:  # A state may have been loaded during the loop.
            self._loaded = None
            self.set_epoch(self._latest + 1)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = type(self._loader).state_dict(self._loader)
        if self._loaded:
            return state | {key: self._loaded[key] for key in ("epoch", "epoch_is_done")}
        if state["phase"] == MIDDLE:
            return state | {"epoch": self._latest}
        return state | {"epoch": self._epoch, "epoch_is_done": self._has_begun}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or type(state.get("epoch")) is not int:
            self._loaded = None
            type(self._loader).load_state_dict(self._loader, state)
            return
        self._load(state)
        self.set_epoch(state["epoch"] + state["epoch_is_done"])
        self._loaded, self._latest = state, state["epoch"]

    def _load(self, state: Mapping[str, Any]) -> None:
        type(self._loader).load_state_dict(self._loader, {**state, "epoch": None})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_around_loop": None}
