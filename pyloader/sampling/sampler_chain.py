"""Inspects a `DataLoader`'s sampler, together with the samplers that it wraps."""

from __future__ import annotations

import copy
from collections.abc import Sized
from typing import Any

from torch.utils import data

from pyloader._util.arguments import has_state
from pyloader._util.torch_internals import index_sampler
from pyloader.sampling.epoch_sampler import EpochPass, EpochSampler
from pyloader.sampling.ranks import Ranks
from pyloader.sampling.samplers import ElasticDistributedSampler, ElasticSampler

_FIXED = {range, data.BatchSampler, data.SequentialSampler, data.DistributedSampler}
_EACH_ONCE = {*_FIXED, ElasticSampler, ElasticDistributedSampler}
_REPLAYED = {*_EACH_ONCE, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler}
_MAX_SAMPLERS = 8


class SamplerChain:
    """The sampler that a loader draws from, and those that it wraps. An `IterableDataset` has None in its place.

    Attributes:
        replays: Whether a pass is known to depend only on the epoch and on the generators' states at its first batch.
        is_fixed: Whether a pass is known to depend on the epoch alone.
    """

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.outermost: Any = None if isinstance(loader.dataset, data.IterableDataset) else index_sampler(loader)
        self.samplers = [self.outermost]  # The list runs from the outermost inwards.
        for outer in self.samplers:
            inner = [getattr(outer, name, None) for name in ("batch_sampler", "sampler")]
            self.samplers += [each for each in inner if each is not None and len(self.samplers) < _MAX_SAMPLERS]
        self._stateful = next(filter(has_state, self.samplers), None)
        self.is_stateful = self._stateful is not None
        self._with_epoch = next(filter(_counts_epochs, self.samplers), None)
        self.is_sized = all(isinstance(each, Sized) for each in self.samplers)
        self.replays = all(type(each) in _REPLAYED for each in self.samplers)
        self.is_fixed = all(type(each) in _FIXED for each in self.samplers)

    @property
    def gives_each_once(self) -> bool:
        return all(
            type(each) in _EACH_ONCE
            or (type(each) is data.RandomSampler and not each.replacement and len(each) <= len(each.data_source))
            for each in self.samplers
        )

    @property
    def shards(self) -> bool:
        """Whether the chain is known to give each rank a share of its own."""
        kinds = (data.DistributedSampler, ElasticSampler)
        return any(isinstance(each, kinds) or type(each).__name__ == "BatchSamplerShard" for each in self.samplers)

    @property
    def ranks(self) -> tuple[int, int]:
        for sampler in self.samplers:
            if isinstance(sampler, data.DistributedSampler):
                return sampler.rank, sampler.num_replicas
            if isinstance(sampler, ElasticSampler):
                return sampler.ranks.resolve()
        return Ranks(None, None).resolve()

    @property
    def epoch(self) -> int | None:
        return None if self._with_epoch is None else int(self._with_epoch.epoch)

    def set_epoch(self, epoch: int | None) -> None:
        if self._with_epoch is not None and epoch is not None:
            self._with_epoch.set_epoch(epoch)

    @property
    def latest_loop(self) -> EpochPass | None:
        """The latest loop of the chain's `ElasticSampler`, if it has one."""
        return self._stateful.latest_loop if isinstance(self._stateful, EpochSampler) else None

    def own_state(self) -> Any:
        if isinstance(self._stateful, EpochSampler):  # A copy's state says where the next loop would start.
            return copy.copy(self._stateful).state_dict()
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def load_own_state(self, state: Any) -> None:
        if self._stateful is not None and state is not None:
            self._stateful.load_state_dict(copy.deepcopy(state))


def _counts_epochs(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and type(getattr(sampler, "epoch", None)) is int


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None
