"""What is known about one of torch's samplers, or one of the user's, and those that it wraps."""

from __future__ import annotations

import copy
from collections.abc import Sized
from typing import Any

from torch.utils import data

from pyloader._util.arguments import has_state
from pyloader.sampling.epoch_sampler import EpochPass, EpochSampler
from pyloader.sampling.ranks import Ranks
from pyloader.sampling.samplers import ElasticDistributedSampler, ElasticSampler

_EACH_ONCE = (range, data.BatchSampler, data.SequentialSampler, data.DistributedSampler)
_EACH_ONCE_OURS = (ElasticSampler, ElasticDistributedSampler)
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_DEEPEST = 8


class SamplerChain:
    def __init__(self, sampler: Any) -> None:
        self.outermost, self._all = sampler, [sampler]
        for one in self._all:
            inner = [getattr(one, name, None) for name in ("batch_sampler", "sampler")]
            self._all += [each for each in inner if each is not None and len(self._all) < _DEEPEST]
        self._stateful = next(filter(has_state, self._all), None)
        counting = (one for one in self._all if hasattr(one, "set_epoch") and type(getattr(one, "epoch", None)) is int)
        self._counting = next(counting, None)

    @property
    def replays(self) -> bool:
        """Whether a pass is known to follow from the epoch, and from the generators' states at its first batch."""
        return all(type(one) in (*_EACH_ONCE, *_EACH_ONCE_OURS, *_RANDOM) for one in self._all)

    @property
    def is_fixed(self) -> bool:
        """Whether a pass is known to follow from the epoch alone."""
        return all(type(one) in _EACH_ONCE for one in self._all)

    @property
    def gives_each_once(self) -> bool:
        return all(
            type(one) in (*_EACH_ONCE, *_EACH_ONCE_OURS)
            or (type(one) is data.RandomSampler and not one.replacement and len(one) <= len(one.data_source))
            for one in self._all
        )

    @property
    def shards(self) -> bool:
        """Whether it is known to give each rank a share of its own."""
        kinds = (data.DistributedSampler, ElasticSampler)
        return any(isinstance(one, kinds) or type(one).__name__ == "BatchSamplerShard" for one in self._all)

    @property
    def ranks(self) -> tuple[int, int]:
        for one in self._all:
            if isinstance(one, data.DistributedSampler):
                return one.rank, one.num_replicas
            if isinstance(one, ElasticSampler):
                return one.ranks.resolve()
        return Ranks(None, None).resolve()

    @property
    def is_sized(self) -> bool:
        return all(isinstance(one, Sized) for one in self._all)

    @property
    def epoch(self) -> int | None:
        return None if self._counting is None else int(self._counting.epoch)

    def set_epoch(self, epoch: int | None) -> None:
        if self._counting is not None and epoch is not None:
            self._counting.set_epoch(epoch)

    @property
    def is_stateful(self) -> bool:
        return self._stateful is not None

    @property
    def latest_loop(self) -> EpochPass | None:
        """That of an `ElasticSampler`."""
        return self._stateful.latest_loop if isinstance(self._stateful, EpochSampler) else None

    def own_state(self) -> Any:
        if isinstance(self._stateful, EpochSampler):  # A copy is where the next loop would start.
            return copy.copy(self._stateful).state_dict()
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def load_own_state(self, state: Any) -> None:
        if self._stateful is not None and state is not None:
            self._stateful.load_state_dict(copy.deepcopy(state))


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None
